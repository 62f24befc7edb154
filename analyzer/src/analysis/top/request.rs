//! What `top` is asked.

use poolscope_schema::note::StackMode;
use poolscope_schema::{Columns, PoolId};
use serde::Serialize;

use crate::analysis::moment::{Moment, Position};
use crate::analysis::sites::Splits;
use crate::analysis::state::{Selection, nearest_with_sites};
use crate::trace::Trace;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum By {
    /// The innermost line of your own code
    Site,
    /// The whole call stack
    Stack,
    /// The phase in which a block was allocated
    Phase,
    /// The step in which a block was allocated
    Step,
    /// The thread that allocated a block
    Thread,
    /// The block's exact size
    Size,
    /// These two are the work of `analysis::roles`.
    Role,
    Module,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub at: Moment,
    pub since: Option<Moment>,
    /// `None` is by site, or by size where there are no stacks.
    pub by: Option<By>,
    pub selection: Selection,
    /// The most rows in each list.
    pub limit: usize,
    /// Also count each site's calls up to `at`, and its blocks' lifetimes.
    pub counts_calls: bool,
    /// The sites to split into finer rows. `None` splits one that holds most of the memory.
    pub splits: Option<Splits>,
}

impl Default for Request {
    fn default() -> Request {
        let (since, by, selection, counts_calls, splits) = Default::default();
        Request { at: Moment::Peak, since, by, selection, limit: usize::MAX, counts_calls, splits }
    }
}

impl Request {
    /// The earlier moment, if there is one, and the later.
    pub(super) fn moments(
        &self,
        trace: &Trace,
        pool: PoolId,
    ) -> Result<(Option<Position>, Position)> {
        let find = |moment| nearest_with_sites(trace, pool, moment);
        let (at, since) = (find(&self.at)?, self.since.as_ref().map(find).transpose()?);
        if let Some(since) = since.as_ref().filter(|since| since.next_seq > at.next_seq) {
            return Err(Error::usage(
                format!("{} comes after {}", since.description, at.description),
                "give the earlier moment to --since, and the later one to --at",
            ));
        }
        Ok((since, at))
    }
}

impl By {
    pub(super) fn uses_stacks(self) -> bool {
        matches!(self, By::Site | By::Stack)
    }

    /// Refuses a grouping that the trace has nothing for.
    pub(super) fn check(self, trace: &Trace, pool: PoolId) -> Result<()> {
        let meta = trace.meta();
        let declared = meta.pool(pool).cloned().unwrap_or_default();
        let has_stacks =
            !meta.stacks.is_empty() || matches!(declared.stacks, StackMode::Sampled { .. });
        let has_spans = |steps: bool| meta.spans.iter().any(|span| span.step.is_some() == steps);
        let (needed, help) = match self {
            By::Site | By::Stack if !has_stacks && meta.process.trace_id == 0 => (
                "call stacks",
                "for a PyTorch snapshot, call `torch.cuda.memory._record_memory_history()` before \
             allocating; otherwise use `poolscope record --stacks sampled`",
            ),
            By::Site | By::Stack if !has_stacks => {
                ("call stacks", "record with `--stacks sampled` or `--stacks all`")
            }
            By::Phase if !has_spans(false) => {
                ("phases", "mark them in the program, as `record_function` does; or use --by site")
            }
            By::Step if !has_spans(true) => ("steps", "mark them in the program, or use --by site"),
            By::Thread if !trace.has(Columns::THREAD) => {
                ("thread ids", "use --by site or --by size")
            }
            _ => return Ok(()),
        };
        Err(Error::lacks(trace.path(), needed, help))
    }
}
