//! What a training program's tensors are for, as the program's own objects showed it.

use serde::{Deserialize, Serialize};

use super::description::Space;

/// What a tensor is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The parameters and buffers of modules.
    Parameters,
    Gradients,
    /// An optimizer's state.
    Optimizer,
    /// Made in the forward pass and kept for the backward pass.
    Activations,
    Temporaries,
    Inputs,
    Other,
}

impl Role {
    /// Every role, in the order of their numbers.
    pub const ALL: [Role; 7] = [
        Role::Parameters,
        Role::Gradients,
        Role::Optimizer,
        Role::Activations,
        Role::Temporaries,
        Role::Inputs,
        Role::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Role::Parameters => "parameters",
            Role::Gradients => "gradients",
            Role::Optimizer => "optimizer",
            Role::Activations => "activations",
            Role::Temporaries => "temporaries",
            Role::Inputs => "inputs",
            Role::Other => "other",
        }
    }
}

/// The tensors that had one role at an instant. The list of [`Role::Activations`] has everything
/// that autograd had saved, which may include inputs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorList {
    pub role: Role,
    /// A long list takes several facts. This is true for all but the first.
    pub continues: bool,
    pub tensors: Vec<Tensor>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tensor {
    pub space: Space,
    /// Where its first element is. Several tensors may lie in one block.
    pub address: u64,
    pub bytes: u64,
    /// Its type and shape, such as `float32[768, 3072]`.
    pub form: String,
    /// The path of the module that it belongs to. The model itself has an empty path.
    pub module: Option<String>,
    /// Its name in that module, such as `weight`; empty if it has none.
    pub name: String,
}
