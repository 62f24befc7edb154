//! `poolscope top --by role` and `--by module`.

use poolscope_schema::PoolId;

use super::context::Context;
use crate::analysis::roles::{Breakdown, Grouping, Roles};
use crate::analysis::top::{By, Request};
use crate::diagnose::role_advice::{Advice, advice};
use crate::trace::Trace;
use crate::{Error, Result, render};

#[derive(Debug, clap::Args)]
#[group(id = "modules")]
pub struct Args {
    /// With --by module: how many parts of a module's path to keep; 0 for all
    #[arg(long, value_name = "N", default_value_t = Grouping::USUAL_DEPTH)]
    depth: usize,
    /// With --by module: give each repeated layer a row of its own
    #[arg(long)]
    each_layer: bool,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    breakdown: &'a Breakdown,
    advice: &'a [Advice],
}

impl Args {
    /// `None` if blocks are grouped in another way.
    pub fn grouping(&self, by: Option<By>) -> Option<Grouping> {
        let depth = if self.depth == 0 { usize::MAX } else { self.depth };
        match by? {
            By::Role => Some(Grouping::Role),
            By::Module => Some(Grouping::Module { depth, joins_layers: !self.each_layer }),
            _ => None,
        }
    }
}

pub fn run(
    (trace, pool): (&Trace, PoolId),
    grouping: Grouping,
    request: &Request,
    json: bool,
    context: &Context,
) -> Result<()> {
    let at = request.at.resolve(trace, pool)?;
    let since = request.since.as_ref().map(|since| since.resolve(trace, pool)).transpose()?;
    if let Some(since) = since.as_ref().filter(|since| since.next_seq > at.next_seq) {
        return Err(Error::usage(
            format!("{} comes after {}", since.description, at.description),
            "give the earlier moment to --since, and the later one to --at",
        ));
    }
    let breakdown = context.with_progress("Following blocks", |_| {
        let roles = Roles::of(trace, pool)?;
        Breakdown::of(&roles, grouping, (since, at), &request.selection, request.limit)
    })?;
    breakdown.remarks.iter().for_each(|remark| context.remark(remark));
    let advice = advice(&breakdown.roles);
    if json {
        return context.print_json(&Report { breakdown: &breakdown, advice: &advice });
    }
    let shown = if grouping == Grouping::Role { &advice[..] } else { &[] };
    context.print(render::roles::breakdown(&breakdown, shown))
}
