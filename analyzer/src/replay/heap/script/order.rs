//! Puts a short stretch of operations in an order that needs few changes of thread.
//!
//! Threads that ran side by side alternate at almost every event, and the player would spend its time
//! handing over. So each thread's operations are moved together, as far as a block's allocation
//! stays before its free. A stretch is so small that this hardly moves the peak.

use foldhash::HashMap;

use crate::replay::heap::op::Op;

/// With no more changes of thread than this, a stretch keeps its order.
const FEW_SWITCHES: usize = 16;

/// Each operation comes with its thread's seat.
pub fn gather(ops: &mut Vec<(u32, Op)>) {
    if ops.windows(2).filter(|pair| pair[0].0 != pair[1].0).count() <= FEW_SWITCHES {
        return;
    }
    // A thread goes on in its round until it needs a block that another thread used in that round.
    let mut rounds = HashMap::<u32, u32>::default();
    let mut last_uses = HashMap::<u32, (u32, u32)>::default();
    let place = |&(seat, op): &(u32, Op)| {
        let round = rounds.entry(seat).or_default();
        if let Some(slot) = op.slot() {
            if let Some(&(other, used)) = last_uses.get(&slot) {
                *round = (*round).max(used + u32::from(other != seat));
            }
            last_uses.insert(slot, (seat, *round));
        }
        (*round, seat, op)
    };
    let mut placed: Vec<_> = ops.iter().map(place).collect();
    placed.sort_by_key(|&(round, seat, _)| (round, seat));
    ops.clear();
    ops.extend(placed.into_iter().map(|(_, seat, op)| (seat, op)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::replay::heap::op::Call;

    fn numbered(uses: impl IntoIterator<Item = (u32, u32)>) -> Vec<(u32, Op)> {
        let ask = |slot, bytes| Op::Ask { call: Call::Realloc, slot, bytes, touches: true };
        uses.into_iter().zip(0..).map(|((seat, slot), number)| (seat, ask(slot, number))).collect()
    }

    #[test]
    fn a_producer_and_its_consumer_hand_over_once() {
        let mut ops = numbered((0..500).flat_map(|slot| [(1, slot), (0, slot)]));
        gather(&mut ops);
        assert_eq!(ops.chunk_by(|a, b| a.0 == b.0).count(), 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_thread_and_each_block_keeps_its_order(uses in prop::collection::vec((0..4u32, 0..30u32), 0..200)) {
            let before = numbered(uses);
            let mut after = before.clone();
            gather(&mut after);
            for number in 0..30 {
                let of_seat = |own: &&(u32, Op)| own.0 == number;
                let of_slot = |own: &&(u32, Op)| own.1.slot() == Some(number);
                prop_assert!(after.iter().filter(of_seat).eq(before.iter().filter(of_seat)));
                prop_assert!(after.iter().filter(of_slot).eq(before.iter().filter(of_slot)));
            }
        }
    }
}
