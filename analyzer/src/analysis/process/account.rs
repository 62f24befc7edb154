//! A process's resident memory at one moment: its parts, and who holds them.

use poolscope_schema::fact::{Census, HighWater, Occasion};
use poolscope_schema::note::Basis;
use serde::Serialize;

use super::book::Detail;
use super::censuses::{self, Taken, high_water, peak_rss};
use super::estimate;
use super::holders::{Holder, holders, share_out_unsampled, stack_ids, stack_weights};
use super::join::{Between, join};
use super::ledger::Ledger;
use super::parts::Parts;
use super::tally::Tally;
use crate::Result;
use crate::analysis::moment::{Moment, Position};
use crate::analysis::outcome::main_pool;
use crate::analysis::sites::{Grouping, Splits, Stacks};
use crate::trace::{State, Trace};
use crate::units::{duration, percent, size};

/// A census within this share of the kernel's peak stands for the peak.
const NEAR_SHARE: f64 = 0.98;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Account {
    pub at: Position,
    pub time_us: u64,
    pub rss_bytes: u64,
    /// They add up to `rss_bytes`.
    pub parts: Parts,
    /// Largest first. They add up to `rss_bytes` too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
    /// The same, with a call site that holds most of the memory split into its parts.
    #[serde(skip)]
    pub rows: Vec<Holder>,
    #[serde(skip)]
    pub splits: Splits,
    /// What the census on which this rests saw; 0 if there was none before the moment.
    pub census_rss_bytes: u64,
    /// What that census cost the sealer.
    pub census_cpu_us: u64,
    /// How much was filled in from the events, because RSS rose after that census.
    pub estimated_bytes: u64,
    /// The kernel's figure for the whole run.
    pub peak_rss_bytes: Option<u64>,
    /// Swapped out, and so no part of `rss_bytes`.
    pub swapped_bytes: u64,
    /// The part of `rss_bytes` that is in huge pages.
    pub huge_bytes: u64,
    /// The part that other processes have too, where that was measured.
    pub shared_bytes: Option<u64>,
    pub remarks: Vec<String>,
}

enum Source {
    Census(Taken),
    /// With its place among the events.
    Mark(HighWater, u64),
}

impl Account {
    /// The peak is that of RSS, and the end is the exit or the kill. Any other moment gets the census
    /// that is nearest to it.
    pub fn at(trace: &Trace, moment: &Moment) -> Result<Account> {
        Account::grouped(trace, moment, Grouping::OwnLine, None)
    }

    /// Two accounts whose rows can be compared.
    pub fn pair(sides: [(&Trace, &Moment); 2], grouping: Grouping) -> Result<[Account; 2]> {
        let make = |side: usize, splits: Option<&Splits>| {
            Account::grouped(sides[side].0, sides[side].1, grouping, splits)
        };
        Splits::alike(make, |account| &account.splits)
    }

    pub fn grouped(
        trace: &Trace,
        moment: &Moment,
        grouping: Grouping,
        splits: Option<&Splits>,
    ) -> Result<Account> {
        Account::in_detail(trace, moment, grouping, splits, Detail::All)
    }

    pub(super) fn in_detail(
        trace: &Trace,
        moment: &Moment,
        grouping: Grouping,
        splits: Option<&Splits>,
        detail: Detail,
    ) -> Result<Account> {
        let all = Taken::all(trace);
        let (source, what) = choose(trace, &all, moment)?;
        let (seq, time_us, mut tally, census, estimated_bytes) = match source {
            Source::Census(taken) => {
                (taken.seq, taken.time_us, counted(trace, &taken, detail), taken.census, 0)
            }
            Source::Mark(mark, seq) => {
                let own = estimate::at_mark(trace, &mark, seq, &all, detail);
                let census = own.before.map(|before| before.census).unwrap_or_default();
                (own.seq, mark.by_us, own.tally, census, own.filled_bytes)
            }
        };
        let (parts, mut stacks) = (tally.parts(), Stacks::resolve(trace, stack_ids(&tally)));
        share_out_unsampled(trace, &mut tally);
        match splits {
            _ if grouping == Grouping::Stack => {}
            Some(splits) => stacks.split_like(splits),
            None => stacks.split(&stack_weights(&tally)),
        }
        let whole = holders(trace, &stacks, &tally, grouping);
        let mut account = Account {
            at: Position { next_seq: seq, description: format!("{what} ({})", duration(time_us)) },
            time_us,
            rss_bytes: parts.total(),
            parts,
            rows: match stacks.is_split() {
                true => holders(trace, &stacks, &tally, Grouping::Row),
                false => whole.clone(),
            },
            holders: whole,
            splits: stacks.splits(),
            census_rss_bytes: census.rss_bytes,
            census_cpu_us: census.cpu_us,
            estimated_bytes,
            peak_rss_bytes: peak_rss(trace).map(|peak| peak.bytes),
            swapped_bytes: census.swapped_bytes,
            huge_bytes: census.huge_bytes,
            shared_bytes: census.sharing.map(|sharing| sharing.shared_bytes),
            remarks: stacks.remarks().to_vec(),
        };
        account.remark(trace, &census);
        Ok(account)
    }

    /// How near the census was to the kernel's peak, or how much is an estimate, as a sentence.
    pub fn nearness(&self) -> String {
        let of_peak = |peak: u64| {
            let share = percent((self.rss_bytes as f64 / peak.max(1) as f64).min(1.0));
            format!("This census saw {share} of the kernel's peak RSS, {}.", size(peak))
        };
        match (self.estimated_bytes, self.peak_rss_bytes) {
            (0, Some(peak)) => of_peak(peak),
            (0, None) => "The kernel's peak RSS is not known.".to_owned(),
            (bytes, _) => format!(
                "No census caught this moment. The total comes from the kernel, and the holders of {} of it are estimated from the events.",
                size(bytes)
            ),
        }
    }

    fn remark(&mut self, trace: &Trace, census: &Census) {
        let (meta, seq) = (trace.meta(), self.at.next_seq);
        let is_outlined = trace.detail_begins().is_some_and(|begins| seq < begins);
        let lacks_blocks = is_outlined && !trace.checkpoints().iter().any(|own| own.seq == seq);
        let is_light = meta.pools_where(|own| own.sampling().is_some()).next().is_some();
        let has_former_heap =
            !is_light && meta.pools.iter().any(|pool| pool.basis == Basis::UntilTensors);
        let remarks = [
            (meta.is_from_outside(), "no recorder was inside this process, so its memory is known by mapping, without call sites".to_owned()),
            (meta.is_attached() && !meta.is_from_outside(), "the process was running before the recording began, and its memory from that time has no call sites".to_owned()),
            (meta.is_attached() && is_light, "the frees of that memory are not seen, so the heap's own total can be too high".to_owned()),
            (lacks_blocks, "the size budget took this moment's events, so the parts are estimates without call sites; `--at peak` and `--at end` have theirs".to_owned()),
            (is_light, "the heap is light, so the split of its pages into live and idle is an estimate, and so are its call sites".to_owned()),
            (has_former_heap, "the heap was recorded only until tensors appeared, and its blocks of that time are taken to be still live".to_owned()),
            (meta.gaps.iter().any(|(at, _)| at.seq <= seq), "events were lost before this moment, so some bytes may have the wrong holder".to_owned()),
            (census.swapped_bytes > 0, format!("{} more was swapped out", size(census.swapped_bytes))),
            (census.hugetlb_bytes > 0, format!("{} more is in hugetlbfs pages, which RSS leaves out", size(census.hugetlb_bytes))),
        ];
        self.remarks.extend(remarks.into_iter().filter_map(|(holds, text)| holds.then_some(text)));
        let closed = censuses::refusal(trace).map(|cause| {
            format!("censuses stopped when the process's pages could no longer be read ({cause})")
        });
        self.remarks.extend(closed);
    }
}

fn counted(trace: &Trace, taken: &Taken, detail: Detail) -> Tally {
    let mut tally = Tally::default();
    Ledger::walk(trace, &[taken.seq], detail, |_, ledger| {
        tally = join(trace, &ledger.layers(), &taken.pages(trace), &Between::default());
    });
    tally.top_up(taken.census.rss_bytes);
    tally
}

/// What to build the account from, and the moment in words.
fn choose(trace: &Trace, all: &[Taken], moment: &Moment) -> Result<(Source, String)> {
    let highest = all.iter().max_by_key(|own| own.census.rss_bytes);
    let (highest, last) = highest.zip(all.last()).ok_or_else(|| censuses::lacking(trace))?;
    let or_mark = |taken: &Taken, mark: Option<HighWater>| {
        let is_missed =
            |mark: &HighWater| (taken.census.rss_bytes as f64) < mark.bytes as f64 * NEAR_SHARE;
        mark.filter(is_missed).map_or(Source::Census(*taken), |mark| {
            Source::Mark(mark, estimate::place_of(trace, &mark))
        })
    };
    Ok(match moment {
        Moment::Peak | Moment::PeakReserved => {
            let source = match or_mark(highest, high_water(trace)) {
                Source::Census(taken) => when_needed(trace, taken),
                mark => mark,
            };
            (source, "the peak of RSS".to_owned())
        }
        Moment::End if last.census.occasion == Occasion::Exit => {
            (Source::Census(*last), "the exit".to_owned())
        }
        Moment::End => {
            // A process that was killed as it grew ended at its high-water mark.
            let last_seen_us =
                trace.meta().samples.last().and_then(|own| own.0.time_us).unwrap_or(0);
            let mark = high_water(trace).filter(|mark| {
                mark.by_us > last.time_us && mark.by_us.saturating_add(100_000) > last_seen_us
            });
            let source = or_mark(last, mark);
            let is_over = trace.state() != State::Running && matches!(source, Source::Mark(..));
            (source, if is_over { "the end" } else { "the last census" }.to_owned())
        }
        Moment::Start => (Source::Census(all[0]), "the first census".to_owned()),
        _ => {
            let time_us = time_of(trace, moment)?;
            let nearest =
                all.iter().min_by_key(|own| own.time_us.abs_diff(time_us)).unwrap_or(last);
            (Source::Census(*nearest), format!("the census nearest to {}", moment.name_in(trace)))
        }
    })
}

/// The highest census, or the earlier moment at which its pages were in use.
fn when_needed(trace: &Trace, highest: Taken) -> Source {
    let bytes = highest.census.rss_bytes;
    let from_us = censuses::last_below_us(trace, (bytes as f64 * NEAR_SHARE) as u64);
    estimate::fuller_before(trace, from_us, &highest).map_or(Source::Census(highest), |seq| {
        // A census that was taken while those blocks were still being filled comes before the peak.
        let meanwhile = Taken::all(trace).into_iter().filter(|own| own.seq == seq);
        let event_us = trace.time_of(seq.saturating_sub(1)).unwrap_or(from_us);
        let by_us = meanwhile.map(|own| own.time_us).fold(event_us, u64::max);
        Source::Mark(HighWater { bytes, after_us: by_us, by_us, is_final: false }, seq)
    })
}

fn time_of(trace: &Trace, moment: &Moment) -> Result<u64> {
    if let Some(time_us) = moment.time_us(trace)? {
        return Ok(time_us);
    }
    let pool = main_pool(trace).map(|pool| pool.id).unwrap_or_default();
    let seq = moment.resolve(trace, pool)?.next_seq.saturating_sub(1);
    let piece = trace.pieces().iter().find(|piece| seq < piece.seqs.end);
    Ok(trace
        .time_of(seq)
        .or(piece.and_then(|piece| piece.time_us).map(|times| times.0))
        .unwrap_or(0))
}
