//! What to change in a training job, going by what its memory is for.

use serde::Serialize;

use crate::analysis::moment::Moment;
use crate::analysis::roles::{Role, Roles, Split};
use crate::units::size;

/// Advice is given only where it could save this part of the memory.
const LEAST_SHARE: u64 = 20;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Advice {
    /// `kept`, `accumulate` or `optimizer`.
    pub kind: &'static str,
    /// About what it would save at this moment.
    pub saved_bytes: u64,
    pub text: String,
}

/// A moment's roles, and what follows from them.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Usage {
    pub pool: String,
    /// The moment, in words.
    pub moment: String,
    #[serde(flatten)]
    pub split: Split,
    /// The largest saving first.
    pub advice: Vec<Advice>,
}

impl Usage {
    /// `None` if too little of the memory has a known role.
    pub fn at(roles: &Roles, moment: &Moment) -> Option<Usage> {
        let at = moment.resolve(roles.trace, roles.pool).ok()?;
        let split = Split::at(roles, at.next_seq).ok().filter(Split::is_telling)?;
        Some(Usage {
            pool: roles.pool_name(),
            moment: at.description,
            advice: advice(&split),
            split,
        })
    }
}

pub fn advice(split: &Split) -> Vec<Advice> {
    let bytes = &split.bytes;
    let site = split.piled_site.as_ref().map(|site| format!(", most of it made at {site}"));
    let (piled, site) = (size(split.piled_bytes), site.unwrap_or_default());
    let kept = if split.piles_graphs {
        format!(
            "Earlier forward passes have left {piled}{site}. A tensor is probably kept with its \
             graph: keep `loss.item()` or `output.detach()` instead, and evaluate under \
             `torch.no_grad()`. If it is detached already, keep less of it."
        )
    } else {
        format!(
            "The results of earlier batches hold {piled}{site}. Keep only what you need of each, \
             such as its score or `logits.argmax(-1)`."
        )
    };
    let fresh = bytes[Role::Activations].saturating_sub(if split.piles_graphs {
        split.piled_bytes
    } else {
        0
    });
    let further = match bytes[Role::Temporaries] > fresh / 2 {
        true => {
            " The temporaries usually shrink too, and `poolscope fit` predicts the whole saving."
        }
        false => "",
    };
    let state = bytes[Role::Optimizer];
    let all = [
        ("kept", split.piled_bytes, kept),
        (
            "accumulate",
            fresh / 2,
            format!(
                "Halve the batch and accumulate the gradients of two, to save about {} of \
                 activations.{further} Activation checkpointing (`torch.utils.checkpoint`) can \
                 save more of the {}, at the cost of a second forward pass.",
                size(fresh / 2),
                size(fresh)
            ),
        ),
        (
            "optimizer",
            state / 2,
            format!(
                "The optimizer's state is {}. An 8-bit optimizer or Adafactor saves over half of \
                 it, and so does sharding it over two or more GPUs (FSDP or ZeRO).",
                size(state)
            ),
        ),
    ];
    let worthwhile = all.into_iter().filter(|own| own.1 > bytes.total() / LEAST_SHARE);
    let mut advice: Vec<Advice> =
        worthwhile.map(|(kind, saved_bytes, text)| Advice { kind, saved_bytes, text }).collect();
    advice.sort_by_key(|own| std::cmp::Reverse(own.saved_bytes));
    advice
}
