//! The state, checked against a plain [`LiveSet`].
