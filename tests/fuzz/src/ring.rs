//! Makes what a killed process leaves: a trace with no end, and its spool.

use poolscope::schema::note::Process;
use poolscope::schema::spool::{self, Control, Progress, RawEvent, Slot, word};
use poolscope::schema::{Body, Note, PoolId, StackId, record};

use crate::dice::Dice;
use crate::story;

pub const SPOOL_NAME: &str = "spool";
const SLOTS: u64 = *spool::SLOTS.start();

/// The bytes of the trace, and of the spool.
pub fn left_behind(dice: &mut Dice) -> (Vec<u8>, Vec<u8>) {
    let process = Process { spool_path: SPOOL_NAME.to_owned(), ..Default::default() };
    let mut trace = Vec::new();
    record::append_file_header(&mut trace);
    record::append_notes(&mut trace, &[Note::at(0, Body::Process(Box::new(process)))]);
    let start = dice.pick(&[SLOTS, 2 * SLOTS - 3]);
    if start > SLOTS {
        let pool = story::pool(dice, 0);
        let (position, next_seq, time_us) = (dice.or_wild(start), dice.id(), dice.size());
        let totals = vec![(pool.id, pool.opening)];
        record::append_notes(&mut trace, &[Note::at(0, Body::Pool(Box::new(pool)))]);
        Progress { position, next_seq, time_us, totals, ..Default::default() }.append(&mut trace);
    }

    let mut words = vec![0; spool::file_bytes(SLOTS) as usize / 8];
    (words[word::MAGIC], words[word::SLOTS]) = (spool::MAGIC, SLOTS);
    for index in [word::SEALED, word::DROPPING, word::LOST_EVENTS, word::LOST_NOTES] {
        words[index] = dice.id();
    }
    (words[word::LOST_BYTES], words[word::ENDING]) = (dice.size(), dice.id() << 32);
    let (beyond, mut head, mut live) = (dice.id(), start, Vec::new());
    while !dice.is_spent() {
        for slot in slots(dice, &mut live) {
            let at = spool::HEADER_WORDS + 2 * (head % SLOTS) as usize;
            let tag = slot.tag | Slot::lap(head, SLOTS);
            (words[at], words[at + 1]) = (dice.or_wild(slot.data), dice.or_wild(tag));
            head += 1;
        }
    }
    words[word::HEAD] = head.wrapping_add(beyond);
    (trace, words.into_iter().map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened())
}

/// What one call of a writer puts in the ring.
fn slots(dice: &mut Dice, live: &mut Vec<(poolscope::schema::Shape, u64)>) -> Vec<Slot> {
    let carried = |control, payload: &[u8]| {
        [Slot::control(control)].into_iter().chain(Slot::continuations(payload)).collect()
    };
    let control = match dice.below(12) {
        0 => Control::Void,
        1 => Control::Tick { time_us: dice.size() },
        2 => Control::Reserved {
            pool: PoolId(dice.id() as u8),
            change: dice.size(),
            late: dice.flip(),
        },
        3 => Control::Stack(StackId(dice.id() as u32)),
        choice @ 4..=6 => {
            let body = match choice {
                4 => Body::Pool(Box::new(story::pool(dice, live.len() as u8 % 2))),
                _ => story::body(dice),
            };
            let note = Note { time_us: dice.maybe(Dice::size), ..Note::at(0, body) };
            let payload = spool::encode_note(&note);
            return carried(Control::Note { bytes: payload.len() }, &payload);
        }
        choice => {
            let (shape, address) = story::call(dice, live);
            if let Some(slot) = Slot::compact(&shape, address, 1).filter(|_| choice > 8) {
                return vec![slot];
            }
            let event = RawEvent {
                shape,
                address,
                time_us: dice.size(),
                allocated_bytes: dice.flip().then(|| dice.size()),
                reserved_bytes: dice.flip().then(|| dice.size()),
                ..Default::default()
            };
            let mut buffer = [0; RawEvent::MAX_BYTES];
            let payload = event.encode(&mut buffer);
            return carried(Control::Event { bytes: payload.len() }, payload);
        }
    };
    vec![Slot::control(control)]
}
