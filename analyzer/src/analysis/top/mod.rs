//! Who holds a pool's memory at a moment, or what grew between two.

mod by_property;
mod by_site;
mod live;

use std::cmp::Reverse;

use poolscope_schema::note::StackMode;
use poolscope_schema::{Columns, PoolId};
use serde::Serialize;

use self::live::Live;
use super::moment::{Moment, Position};
use super::sites::{Grouping, Site, Weight};
use super::state::{Caveat, Selection, sum};
use crate::trace::Trace;
use crate::{Error, Result, units};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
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
}

impl Default for Request {
    fn default() -> Request {
        let selection = Selection::default();
        Request { at: Moment::Peak, since: None, by: None, selection, limit: usize::MAX }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Top {
    pub pool: String,
    pub by: By,
    pub at: Position,
    pub filter: Option<String>,
    /// The pool's own total.
    pub allocated_bytes: u64,
    /// The selected blocks, exact even where the rows are estimates.
    pub live_bytes: u64,
    pub live_blocks: u64,
    /// Active bytes in blocks whose allocation the trace does not hold.
    pub unlisted_bytes: u64,
    /// The rows rest on sampled stacks, or on a budget's totals by call site.
    pub estimated: bool,
    /// They rest on those totals, so they may be biased.
    #[serde(skip)]
    pub in_doubt: bool,
    /// Live bytes in those totals, which the filter can neither take nor refuse.
    pub undecided_bytes: u64,
    pub since: Option<Since>,
    /// Largest first. With `since`, those that grew, and their `bytes` are the growth.
    pub sites: Vec<Row>,
    /// The rows beyond the limit.
    pub other_sites: usize,
    pub other_bytes: u64,
    pub remarks: Vec<String>,
}

/// The earlier of two moments.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Since {
    pub at: Position,
    pub allocated_bytes: u64,
    pub live_bytes: u64,
    pub live_blocks: u64,
    /// How far [`Top::unlisted_bytes`] has fallen since. A site that replaced those blocks seems to
    /// have grown.
    pub unlisted_freed_bytes: u64,
    /// The rows that hold less than they did, whose `bytes` are the fall. Largest first.
    pub shrunk: Vec<Row>,
}

/// A call site, or another group of blocks, which then has no frames.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub site: Site,
    /// What was asked for, where the pool says; the rest of `bytes` is rounding.
    pub requested_bytes: Option<u64>,
    #[serde(flatten)]
    pub change: Option<Change>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Change {
    pub before_bytes: u64,
    pub before_blocks: u64,
    pub after_bytes: u64,
    pub after_blocks: u64,
}

/// One row's memory at both moments. With one moment, `before` is nothing.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    before: Weight,
    after: Weight,
    error_bytes: Option<u64>,
}

impl Tally {
    fn growth(&self) -> i128 {
        i128::from(self.after.bytes()) - i128::from(self.before.bytes())
    }
}

/// The rows of a report.
#[derive(Default)]
struct Ranking {
    grown: Vec<Row>,
    shrunk: Vec<Row>,
    other_sites: usize,
    other_bytes: u64,
    estimated: bool,
    in_doubt: bool,
    remarks: Vec<String>,
}

impl Ranking {
    /// Orders the tallies, and describes only those that are shown.
    fn of<K>(
        mut tallies: Vec<(K, Tally)>,
        request: &Request,
        describe: impl Fn(&K) -> Site,
    ) -> Ranking {
        let compares = request.since.is_some();
        let row = |(key, tally): &(K, Tally)| {
            let Tally { before, after, error_bytes } = *tally;
            let (less, more) = if tally.growth() < 0 { (after, before) } else { (before, after) };
            let (bytes, blocks) =
                (more.bytes() - less.bytes(), more.blocks().saturating_sub(less.blocks()));
            let change = Change {
                before_bytes: before.bytes(),
                before_blocks: before.blocks(),
                after_bytes: after.bytes(),
                after_blocks: after.blocks(),
            };
            let site = Site { bytes, blocks, error_bytes, ..describe(key) };
            let requested = more.requested_bytes().zip(less.requested_bytes());
            let requested_bytes = requested.map(|(more, less)| more.saturating_sub(less));
            Row { site, requested_bytes, change: compares.then_some(change) }
        };
        tallies.retain(|(_, tally)| !compares || tally.growth() != 0);
        tallies.sort_by_key(|(_, tally)| Reverse(tally.growth()));
        let (grown, shrunk) = tallies.split_at(tallies.partition_point(|t| t.1.growth() >= 0));
        let (shown, others) = grown.split_at(grown.len().min(request.limit));
        Ranking {
            grown: shown.iter().map(row).collect(),
            shrunk: shrunk.iter().rev().take(request.limit).map(row).collect(),
            other_sites: others.len(),
            other_bytes: sum(others.iter().map(|(_, tally)| tally.growth() as u64)),
            ..Default::default()
        }
    }
}

impl Top {
    pub fn of(trace: &Trace, pool: PoolId, request: &Request) -> Result<Top> {
        let at = request.at.resolve(trace, pool)?;
        let since = request.since.as_ref().map(|since| since.resolve(trace, pool)).transpose()?;
        if let Some(since) = since.as_ref().filter(|since| since.next_seq > at.next_seq) {
            return Err(Error::usage(
                format!("{} comes after {}", since.description, at.description),
                "give the earlier moment to --since, and the later one to --at",
            ));
        }
        let (by, fallback) = match (request.by, check(trace, pool, request.by.unwrap_or(By::Site)))
        {
            (by, Ok(())) => (by.unwrap_or(By::Site), None),
            (Some(_), Err(error)) => return Err(error),
            (None, Err(error)) => (By::Size, Some(error)),
        };
        let live_at = |at: &Position| Live::at(trace, pool, at.next_seq, by, request);
        let (earlier, before) = since.as_ref().map(live_at).transpose()?.unzip();
        let before = before.unwrap_or_else(|| Live::nothing(trace, pool));
        let (state, after) = live_at(&at)?;

        let mut remarks: Vec<String> = state.caveats.iter().map(Caveat::to_string).collect();
        let older = earlier.iter().flat_map(|earlier| &earlier.caveats);
        let older = older.filter(|caveat| !state.caveats.contains(caveat));
        remarks.extend(older.map(|caveat| format!("at the earlier moment, {caveat}")));
        remarks
            .extend(fallback.map(|e| format!("{e}, so blocks are grouped by size: {}", e.help())));

        let undecided_bytes = request.selection.description().map_or(0, |_| state.summed_bytes());
        if undecided_bytes > 0 {
            let bytes = units::size(undecided_bytes);
            remarks.push(format!("the filter cannot be applied to the {bytes} in those totals, so they are not counted"));
        }
        let unlisted_freed_bytes = earlier
            .as_ref()
            .map_or(0, |earlier| earlier.unlisted_bytes.saturating_sub(state.unlisted_bytes));
        if unlisted_freed_bytes > 0 {
            remarks.push(format!(
                "{} of unlisted blocks were freed between the moments: a site that replaced them seems to have grown",
                units::size(unlisted_freed_bytes)
            ));
        }

        let sites = |grouping| by_site::rank(trace, pool, grouping, [&before, &after], request);
        let mut ranking = match by {
            By::Site => sites(Grouping::OwnLine),
            By::Stack => sites(Grouping::Stack),
            property => by_property::rank(trace, property, [&before, &after], request),
        };
        remarks.extend(ranking.remarks);
        let declared = trace.meta().pool(pool).cloned().unwrap_or_default();
        for row in ranking.grown.iter_mut().chain(&mut ranking.shrunk) {
            row.requested_bytes = row.requested_bytes.filter(|_| declared.has_request_sizes);
        }
        Ok(Top {
            pool: declared.name,
            by,
            at,
            filter: request.selection.description().map(str::to_owned),
            allocated_bytes: state.totals.allocated_bytes,
            live_bytes: after.bytes,
            live_blocks: after.blocks,
            unlisted_bytes: state.unlisted_bytes,
            estimated: ranking.estimated,
            in_doubt: ranking.in_doubt,
            undecided_bytes,
            since: since.zip(earlier).map(|(at, earlier)| Since {
                at,
                allocated_bytes: earlier.totals.allocated_bytes,
                live_bytes: before.bytes,
                live_blocks: before.blocks,
                unlisted_freed_bytes,
                shrunk: ranking.shrunk,
            }),
            sites: ranking.grown,
            other_sites: ranking.other_sites,
            other_bytes: ranking.other_bytes,
            remarks,
        })
    }

    /// True if the pool's peak lies between the two moments, and most of the rise to it is gone.
    pub fn misses_growth(&self, trace: &Trace, pool: PoolId) -> bool {
        let peak = trace.pool_summary(pool).map(|own| own.peak_allocated);
        self.since.as_ref().zip(peak).is_some_and(|(since, peak)| {
            let rise = |bytes: u64| bytes.saturating_sub(since.allocated_bytes);
            (since.at.next_seq..self.at.next_seq).contains(&peak.seq)
                && rise(self.allocated_bytes) < rise(peak.bytes) / 2
        })
    }
}

/// Refuses a grouping that the trace has nothing for.
fn check(trace: &Trace, pool: PoolId, by: By) -> Result<()> {
    let meta = trace.meta();
    let declared = meta.pool(pool).cloned().unwrap_or_default();
    let has_stacks =
        !meta.stacks.is_empty() || matches!(declared.stacks, StackMode::Sampled { .. });
    let has_spans = |steps: bool| meta.spans.iter().any(|span| span.step.is_some() == steps);
    let (needed, help) = match by {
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
        By::Thread if !trace.has(Columns::THREAD) => ("thread ids", "use --by site or --by size"),
        _ => return Ok(()),
    };
    Err(Error::lacks(trace.path(), needed, help))
}
