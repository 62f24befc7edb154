//! The functions that the agent and the Python package call, besides the C interface.

mod calls;
mod listing;
mod tensors;
