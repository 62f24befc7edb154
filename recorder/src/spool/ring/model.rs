//! The ring's protocol under loom, which tries the interleavings and reorderings that the memory
//! model allows.

use std::sync::Arc;

use loom::sync::atomic::AtomicU64 as LoomWord;
use loom::thread;

use super::*;

implement_word!(LoomWord);

/// Looks once more, then gives up. Loom tries the sealer before, between and after.
struct Impatient;

impl Sealing for Impatient {
    fn is_only_writer(&self) -> bool {
        false
    }

    fn wake(&self) {}

    fn wait(&self, has_room: &dyn Fn() -> bool) -> bool {
        has_room()
    }
}

fn spool(slots: usize) -> Arc<Vec<LoomWord>> {
    let words: Vec<_> = (0..HEADER_WORDS + 2 * slots).map(|_| LoomWord::new(0)).collect();
    Ring::new(&words).unwrap().initialize();
    Arc::new(words)
}

/// A slot whose two words can be checked against each other.
fn slot(value: u64) -> Slot {
    Slot { data: value, tag: value << 8 }
}

/// Writes records of `count` slots, and returns the values of those that were not dropped.
fn write(words: &[LoomWord], values: &[u64], count: u64) -> Vec<u64> {
    let ring = Ring::new(words).unwrap();
    // A ring of 16 slots has stretches of one slot, so a writer's second record lies beyond its own.
    let mut stretch = (ring.capacity() == 16).then(|| ring.calm_stretch()).flatten();
    let written = values.iter().copied().filter(|&value| {
        let claim = match stretch.as_ref().map(|own| (own, own.take(false))) {
            Some((own, position)) if own.publish(position, slot(value)) => return true,
            Some((_, position)) => {
                stretch = None;
                ring.claim_taken(position, 1, &Impatient)
            }
            None => ring.claim(count, &Impatient),
        };
        let Some(claim) = claim else { return false };
        ring.publish(&claim, slot(value), std::iter::repeat(slot(value)));
        ring.pace(claim, &Impatient);
        true
    });
    written.collect()
}

/// Seals what has been published, and checks that no record is torn.
fn seal(ring: &Ring<LoomWord>, count: u64, position: &mut u64, sealed: &mut Vec<u64>) {
    while let Some(first) = ring.read(*position) {
        for offset in 0..count {
            let found =
                ring.read(*position + offset).expect("a record is whole once its first slot shows");
            assert_eq!((found.data, found.tag >> 8), (first.data, first.data));
        }
        sealed.push(first.data);
        *position += count;
        ring.seal(*position);
    }
    ring.resume();
}

/// Two writers race the sealer. Returns what each wrote, and what was sealed.
fn race(
    slots: usize,
    count: u64,
    values: [&'static [u64]; 2],
    check: fn(bool, &[Vec<u64>], &[u64]),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let words = spool(slots);
        let writers = values.map(|values| {
            let words = words.clone();
            thread::spawn(move || write(&words, values, count))
        });
        let ring = Ring::new(&words).unwrap();
        let (mut position, mut sealed) = (ring.capacity(), Vec::new());
        seal(&ring, count, &mut position, &mut sealed);
        let written = writers.map(|writer| writer.join().unwrap());
        seal(&ring, count, &mut position, &mut sealed);
        check(
            Word::load(ring.word(word::DROPPING), Relaxed) == DropCause::Overrun as u64,
            &written,
            &sealed,
        );
    });
}

fn all_sealed_in_order(written: &[Vec<u64>], sealed: &[u64]) {
    for own in written {
        assert_eq!(
            &sealed.iter().copied().filter(|value| own.contains(value)).collect::<Vec<_>>(),
            own
        );
    }
    assert_eq!(sealed.len(), written.concat().len());
}

#[test]
fn every_published_record_is_sealed_once_and_whole() {
    race(8, 2, [&[1, 2], &[3]], |_, written, sealed| {
        assert_eq!(written.concat(), [1, 2, 3]);
        all_sealed_in_order(written, sealed);
    });
}

#[test]
fn records_inside_and_beyond_a_calm_stretch_are_sealed_once() {
    race(16, 1, [&[1, 2], &[3]], |_, written, sealed| {
        assert_eq!(written.concat(), [1, 2, 3]);
        all_sealed_in_order(written, sealed);
    });
}

#[test]
fn a_full_ring_drops_records_and_overwrites_none() {
    race(2, 1, [&[1, 2], &[3, 4]], |overrun, written, sealed| {
        if overrun {
            // The hole stops the sealer. What it has is still what was written.
            assert!(sealed.iter().all(|value| written.concat().contains(value)));
        } else {
            all_sealed_in_order(written, sealed);
        }
    });
}

#[test]
fn a_free_is_numbered_before_the_allocation_that_reuses_its_address() {
    loom::model(|| {
        let (words, released) = (spool(4), Arc::new(LoomWord::new(0)));
        let freeing = thread::spawn({
            let (words, released) = (words.clone(), released.clone());
            move || {
                write(&words, &[1], 1);
                Word::store(&*released, 1, Release);
            }
        });
        let reused = Word::load(&*released, Acquire) == 1;
        write(&words, &[2], 1);
        freeing.join().unwrap();
        let mut sealed = Vec::new();
        seal(&Ring::new(&words).unwrap(), 1, &mut 4, &mut sealed);
        assert!(sealed == [1, 2] || (!reused && sealed == [2, 1]));
    });
}
