//! Brings a pool's live blocks up to date. A program that outruns this has to wait for it.
//!
//! What is at an address depends only on the last allocation or free there, and allocators reuse
//! addresses all the time. So most events can be passed over.

use std::ops::Range;

use poolscope_schema::live::LiveSet;
use poolscope_schema::{Batch, Event, Flags, Kind, PoolId, Shape, StackId};

use super::site_history::Sums;
use crate::sys;

const SEEN_ENTRIES: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    OtherPool,
    /// It overrides all that happened at its address before.
    Settles,
    Other,
}

/// Gives `live` the blocks and segments that applying each of these events would. It does not keep
/// count of the frees that match no block. `sums` keep in step with `live`.
pub fn follow(
    live: &mut LiveSet,
    sums: &mut Sums,
    batch: &Batch,
    pool: PoolId,
    indexes: Range<usize>,
) {
    let (mut thread, mut stream) = (batch.thread.cursor(), batch.stream.cursor());
    let (mut stack, mut private_pool) = (batch.stack.cursor(), batch.private_pool.cursor());
    for index in lasting(batch, pool, indexes).into_iter().rev().map(usize::from) {
        let address = batch.addresses()[index];
        live.block(address).inspect(|block| sums.count(block, -1));
        live.apply(&Event {
            seq: batch.seq(index),
            shape: *batch.shape(index),
            address: Some(address).filter(|&address| address != 0),
            thread: thread.at(index).map(|id| id as u32),
            stream: stream.at(index),
            stack: stack.at(index).map(|id| StackId(id as u32)),
            private_pool: private_pool.at(index).map(|id| id as u32),
            ..Default::default()
        });
        live.block(address).inspect(|block| sums.count(block, 1));
    }
}

/// From last to first, the pool's events that are not known to be overridden.
fn lasting(batch: &Batch, pool: PoolId, indexes: Range<usize>) -> Vec<u16> {
    let role = |shape: &Shape| match shape.kind {
        _ if shape.pool != pool => Role::OtherPool,
        Kind::Allocate | Kind::FreeCompleted => Role::Settles,
        Kind::Free if !shape.flags.has(Flags::PENDING) => Role::Settles,
        _ => Role::Other,
    };
    let roles: Vec<Role> = batch.shapes().iter().map(role).collect();
    // Some of the addresses that are settled later, each in the one place that it can have.
    let mut seen = vec![0; SEEN_ENTRIES];
    let (mut kept, mut count) = (vec![0; indexes.len()], 0);
    let events = batch.codes().iter().zip(batch.addresses()).enumerate();
    for (index, (&code, &address)) in events.take(indexes.end).skip(indexes.start).rev() {
        let seen = &mut seen[sys::mix(address) as usize % SEEN_ENTRIES];
        kept[count] = index as u16;
        count += usize::from(match roles[usize::from(code)] {
            Role::Settles => std::mem::replace(seen, address) != address,
            role => role == Role::Other,
        });
    }
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use poolscope_schema::chunk::BatchBuilder;
    use poolscope_schema::note::CheckpointReason;

    use super::*;

    #[test]
    fn passing_over_events_changes_nothing() {
        let (mut fast, mut plain, pool) = (LiveSet::default(), LiveSet::default(), PoolId(1));
        let (mut builder, mut sums) = (BatchBuilder::default(), Sums::of(&fast, None));
        for (round, addresses) in [3, 40, 5000, 100_000, 40].into_iter().enumerate() {
            builder.clear();
            for index in 0..10_000 {
                let random = |salt: u64, below: u64| {
                    sys::mix(sys::mix((round as u64) << 40 | salt << 20 | index)) % below
                };
                let kind = Kind::ALL[[random(0, 2), random(0, 6)][random(1, 2) as usize] as usize];
                let shape = Shape {
                    flags: Flags::NONE.with(Flags::PENDING, random(2, 4) == 0),
                    ..Shape::new(PoolId(random(3, 5).min(1) as u8), kind, 1 + random(4, 9))
                };
                builder.push(&Event {
                    shape,
                    address: Some(16 * random(5, addresses)),
                    thread: Some(random(6, 3) as u32),
                    stream: Some(random(7, 2)),
                    stack: (random(8, 2) == 0).then_some(StackId(random(9, 7) as u32)),
                    private_pool: (random(10, 2) == 0).then_some(1),
                    ..Default::default()
                });
            }
            let batch = builder.batch();
            for indexes in [0..0, 0..777, 777..10_000] {
                for event in batch.events().take(indexes.end).skip(indexes.start) {
                    if event.shape.pool == pool {
                        plain.apply(&event);
                    }
                }
                follow(&mut fast, &mut sums, batch, pool, indexes);
                assert_eq!(sums.totals(), Sums::of(&plain, None).totals());
                let whole =
                    |live: &LiveSet| live.checkpoint(pool, CheckpointReason::Budget, |_| true);
                assert!(whole(&fast) == whole(&plain), "round {round}");
            }
        }
        assert!(plain.blocks().len() > 1000 && plain.segments().len() > 100);
    }
}
