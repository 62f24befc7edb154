//! What a stack says of the part of a training job that it belongs to. It is all that an imported
//! snapshot has to go by.

use foldhash::HashMap;
use poolscope_schema::StackId;
use poolscope_schema::note::{Frame, FrameRef};

use crate::trace::Meta;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A module is built, moved or loaded.
    Model,
    /// A batch is loaded.
    Data,
    Forward,
    Backward,
    /// An optimizer does its arithmetic. It keeps none of what that allocates.
    Update,
    /// Anything else in an optimizer.
    Optimizer,
}

pub fn of_stacks(meta: &Meta) -> HashMap<StackId, Origin> {
    let frames: HashMap<u32, Origin> =
        meta.frames.iter().filter_map(|(&id, frame)| Some((id, of_frame(frame)?))).collect();
    let of_stack = |places: &[FrameRef]| {
        let origins = || {
            places.iter().filter_map(|place| match place {
                FrameRef::Source(id) => frames.get(id).copied(),
                FrameRef::Code { .. } => None,
            })
        };
        // Checkpointing calls modules inside the backward pass, and data sets call their transforms.
        let outer = origins().find(|origin| matches!(origin, Origin::Backward | Origin::Data));
        outer.or_else(|| origins().next())
    };
    meta.stacks.iter().filter_map(|(&id, stack)| Some((id, of_stack(&stack.frames)?))).collect()
}

fn of_frame(frame: &Frame) -> Option<Origin> {
    let file = frame.file.replace('\\', "/");
    let function = frame.function.rsplit('.').next().unwrap_or_default();
    let is_in = |folder: &str| file.contains(folder);
    Some(match function {
        _ if frame.function.contains("autograd::Engine::") => Origin::Backward,
        "backward" | "_engine_run_backward" if is_in("torch/autograd/") => Origin::Backward,
        "_call_impl" | "_wrapped_call_impl" => Origin::Forward,
        "_apply" | "__init__" | "load_state_dict" if is_in("torch/nn/") => Origin::Model,
        "__deepcopy__" if is_in("torch/nn/") => Origin::Model,
        "from_pretrained" => Origin::Model,
        "_prepare_input" | "send_to_device" => Origin::Data,
        _ if is_in("torch/utils/data/") => Origin::Data,
        _ if !is_in("torch/optim/") => return None,
        _ if function.contains("_tensor_") && !function.contains("sgd") => Origin::Update,
        _ => Origin::Optimizer,
    })
}
