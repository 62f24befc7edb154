//! Gives the owners of resident memory their names: call sites, files, and the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use poolscope_schema::fact::RegionKind;
use poolscope_schema::note::StackMode;
use poolscope_schema::{PoolId, StackId};
use serde::Serialize;

use super::parts::Part;
use super::tally::{Amounts, Owner, Tally, shares};
use crate::analysis::sites::{Group, Grouping, Site, Stacks, Weight, Weights};
use crate::analysis::state::sum;
use crate::trace::Trace;

/// Sampled stacks may stand for this much more than they are expected to, before the rest of the
/// blocks without a stack get a row of their own.
const MOST_STRETCH: f64 = 1.5;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Holder {
    /// Its `bytes` are resident. It has no frames unless it is a call site.
    #[serde(flatten)]
    pub site: Site,
    pub part: Part,
    /// The pool whose blocks it holds.
    pub pool: Option<String>,
    /// How much more it has allocated or mapped, and never touched.
    pub untouched_bytes: u64,
}

/// One holder at two moments.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Change {
    pub holder: Holder,
    pub before_bytes: u64,
    pub after_bytes: u64,
}

/// Matches holders by their part and name. What grew most comes first, and what shrank most last.
pub fn compare(before: &[Holder], after: &[Holder]) -> Vec<Change> {
    let mut changes: BTreeMap<(Part, &str), Change> = BTreeMap::new();
    for (holders, is_after) in [(after, true), (before, false)] {
        for holder in holders {
            let new = || Change { holder: holder.clone(), before_bytes: 0, after_bytes: 0 };
            let change = changes.entry((holder.part, &holder.site.name)).or_insert_with(new);
            let bytes = if is_after { &mut change.after_bytes } else { &mut change.before_bytes };
            *bytes = bytes.saturating_add(holder.site.bytes);
        }
    }
    let mut changes: Vec<Change> = changes.into_values().collect();
    changes.sort_by_key(|own| i128::from(own.before_bytes) - i128::from(own.after_bytes));
    changes
}

pub(super) fn stack_ids(tally: &Tally) -> impl Iterator<Item = StackId> {
    tally.0.iter().filter_map(|(owner, amounts)| match owner {
        Owner::Blocks { stack, .. } if amounts.resident > 0 || amounts.untouched > 0 => *stack,
        _ => None,
    })
}

/// The resident bytes of each stack. Call [`share_out_unsampled`] first.
pub(super) fn stack_weights(tally: &Tally) -> Weights {
    let mut weights = Weights::default();
    for (owner, amounts) in &tally.0 {
        if let Owner::Blocks { stack: stack @ Some(_), .. } = owner {
            weights.add_weight(*stack, &Weight::exact(0, amounts.resident));
        }
    }
    weights
}

/// Largest first. Their bytes add up to the tally's. Call [`share_out_unsampled`] first.
pub(super) fn holders(
    trace: &Trace,
    stacks: &Stacks,
    tally: &Tally,
    grouping: Grouping,
) -> Vec<Holder> {
    let mut holders = Vec::new();
    let mut sites: HashMap<_, Vec<(StackId, &Amounts)>> = HashMap::default();
    for (owner, amounts) in tally.0.iter().filter(|own| own.1.resident > 0 || own.1.untouched > 0) {
        if let Owner::Blocks { pool, stack: Some(stack), part } = *owner
            && stacks.own(Some(stack)).is_some()
        {
            let key = stacks.key(Some(stack), grouping);
            sites.entry((pool, part, key)).or_default().push((stack, amounts));
            continue;
        }
        let (name, pool) = match *owner {
            Owner::Blocks { pool, stack, .. } if stacks.is_unfocused(stack) => {
                (stacks.name(stack), pool_name(trace, pool))
            }
            Owner::Blocks { pool, .. } => (name(trace, owner), pool_name(trace, pool)),
            _ => (name(trace, owner), None),
        };
        let site = Site { name, bytes: amounts.resident, ..Default::default() };
        match holders
            .iter_mut()
            .rev()
            .take(1)
            .find(|last: &&mut Holder| last.site.name == site.name && last.part == owner.part())
        {
            Some(last) => {
                (last.site.bytes, last.untouched_bytes) = (
                    last.site.bytes + site.bytes,
                    last.untouched_bytes.saturating_add(amounts.untouched),
                )
            }
            None => holders.push(Holder {
                site,
                part: owner.part(),
                pool,
                untouched_bytes: amounts.untouched,
            }),
        }
    }
    for ((pool, part, _), members) in sites {
        let total =
            |figure: fn(&Amounts) -> f64| members.iter().map(|own| figure(own.1)).sum::<f64>();
        let blocks = total(|own| own.sum.blocks + own.sum.other_blocks).round() as u64;
        let error_bytes = total(resident_variance).sqrt().round() as u64;
        let group = Group {
            leader: members
                .iter()
                .max_by_key(|own| (own.1.resident, own.1.untouched))
                .map(|own| own.0),
            members: members.iter().map(|own| Some(own.0)).collect(),
            weight: Weight::exact(blocks, sum(members.iter().map(|own| own.1.resident))),
            grouping,
        };
        holders.push(Holder {
            site: Site {
                error_bytes: (error_bytes > 0).then_some(error_bytes),
                ..group.site(stacks)
            },
            part,
            pool: pool_name(trace, pool),
            untouched_bytes: sum(members.iter().map(|own| own.1.untouched)),
        });
    }
    holders.sort_by_cached_key(|own| {
        (Reverse((own.site.bytes, own.untouched_bytes)), own.site.name.clone(), own.part)
    });
    holders
}

fn resident_variance(amounts: &Amounts) -> f64 {
    let resident = amounts.resident as f64 / (amounts.sum.bytes + amounts.sum.other_bytes).max(1.0);
    amounts.sum.variance.max(0.0) * resident.min(1.0).powi(2)
}

/// Gives the resident bytes of the blocks that have no stack to the sampled ones that stand for them.
pub(super) fn share_out_unsampled(trace: &Trace, tally: &mut Tally) {
    trace.meta().all_pools().for_each(|pool| share_out_in(tally, pool.id));
}

fn share_out_in(tally: &mut Tally, pool: PoolId) {
    let unsampled = Owner::Blocks { pool, stack: None, part: Part::Live };
    let (bytes, untouched) =
        tally.0.get(&unsampled).map_or((0, 0), |own| (own.resident, own.untouched));
    let is_sampled = |owner: &Owner| matches!(owner, Owner::Blocks { pool: own, stack: Some(_), .. } if *own == pool);
    let mut sampled: Vec<&mut Amounts> =
        tally.0.iter_mut().filter(|own| is_sampled(own.0)).map(|own| own.1).collect();
    let mut share_out = |bytes: u64, field: fn(&mut Amounts) -> &mut u64| {
        let weight = |own: &mut &mut Amounts| {
            *field(own) as f64 * (own.sum.other_bytes / own.sum.bytes.max(1.0)).max(0.0)
        };
        let weights: Vec<f64> = sampled.iter_mut().map(weight).collect();
        let given = bytes.min((weights.iter().sum::<f64>() * MOST_STRETCH) as u64);
        sampled
            .iter_mut()
            .zip(shares(given, &weights))
            .for_each(|(own, share)| *field(own) += share);
        bytes - given
    };
    let left =
        (share_out(bytes, |own| &mut own.resident), share_out(untouched, |own| &mut own.untouched));
    let amounts = tally.of(unsampled);
    (amounts.resident, amounts.untouched) = left;
}

fn pool_name(trace: &Trace, pool: PoolId) -> Option<String> {
    trace.meta().pool(pool).map(|pool| pool.name.clone())
}

/// The name of an owner that has no call site.
fn name(trace: &Trace, owner: &Owner) -> String {
    let base = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    match owner {
        Owner::Blocks { pool, .. } => {
            let (meta, name) = (trace.meta(), pool_name(trace, *pool).unwrap_or_default());
            let why = match meta.pool(*pool).map(|pool| pool.stacks) {
                Some(StackMode::Off) | None => "stacks were not recorded",
                _ if !meta.process.forked_from.is_empty() => {
                    "inherited from the parent, or with no stack"
                }
                _ if meta.is_attached() => "from before the recording, or with no stack",
                Some(StackMode::Sampled { .. }) => "blocks with no sampled stack",
                Some(StackMode::All) => "no stack",
            };
            format!("({name}: {why})")
        }
        Owner::Idle => "(idle heap: free, but not given back to the kernel)".to_owned(),
        Owner::FreedTensors => "(idle heap: freed tensors that malloc has kept)".to_owned(),
        Owner::UnrecordedHeap => {
            "(heap that was not recorded; `record --pools heap,tensors` follows it)".to_owned()
        }
        Owner::OlderHeap => "(heap from before the recording, or idle)".to_owned(),
        Owner::Unknown => "(anonymous memory whose mapping was not seen)".to_owned(),
        Owner::Uncounted => "(counted by the kernel, but found by no census)".to_owned(),
        Owner::Region { kind, name } => match kind {
            RegionKind::Module => format!("(code and data of {})", base(name)),
            RegionKind::StaticData => format!("(global variables of {})", base(name)),
            RegionKind::File => format!("(file {name})"),
            RegionKind::SharedMemory => format!("(shared memory {name})"),
            RegionKind::MainStack => "(the main thread's stack)".to_owned(),
            RegionKind::ThreadStack => "(other threads' stacks)".to_owned(),
            RegionKind::Recorder => "(poolscope's recorder)".to_owned(),
            RegionKind::Break => "(heap below the program break)".to_owned(),
            _ if name.is_empty() => "(anonymous mappings)".to_owned(),
            _ => format!("(mapping {name})"),
        },
    }
}
