//! Writes a made-up history of PyTorch's caching allocator, for the benchmark of `replay`.
//!
//!     made_history FILE EVENTS LIVE_BLOCKS random|layers
//!
//! Sizes are spread evenly over the powers of two from 512 B to 32 MiB. With `random`, any live
//! block may be the next to go, which no processor cache can foresee. With `layers`, as in
//! training, half the blocks stay and the others are allocated in a row and freed in reverse.

use std::error::Error;
use std::fs::File;
use std::io::BufWriter;

use poolscope::replay::caching::{Caching, DriverCall, Settings, TieBreak};
use poolscope::replay::policy::{Lane, Policy, Request};
use poolscope::schema::note::Pool;
use poolscope::schema::{Body, Event, Flags, Kind, Note, PoolId, Shape, Totals, TraceWriter};

fn hash(number: u64) -> u64 {
    let mixed = (number ^ number >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

fn size_bytes(number: u64) -> u64 {
    let (power, eighths) = (hash(number) % 16, hash(!number) % 8);
    (64 << power) * (8 + eighths)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, events, blocks, pattern] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: made_history FILE EVENTS LIVE_BLOCKS random|layers".into());
    };
    let (events, blocks): (u64, u64) = (events.parse()?, blocks.parse::<u64>()?.max(2));
    let mut totals = Totals { reserved_bytes: Some(0), ..Default::default() };
    let mut writer = TraceWriter::new(BufWriter::new(File::create(path)?));
    let pool = Pool {
        name: "gpu:0".into(),
        allocator: "pytorch-caching".into(),
        opening: totals,
        has_request_sizes: true,
        ..Default::default()
    };
    writer.note(&Note::at(0, Body::Pool(Box::new(pool))))?;
    let mut model = Caching::new(Settings::default(), TieBreak::default());
    model.add_lane(Lane::default());
    model.take_journal();

    // Each turn allocates in its slot if that is empty, and frees otherwise.
    for turn in 0u64.. {
        if writer.next_seq() >= events {
            break;
        }
        let (slot, size_bytes) = match turn.checked_sub(blocks) {
            None => (turn, size_bytes(turn)),
            Some(turn) if pattern == "random" => {
                (hash(turn / 2) % blocks, size_bytes(blocks + turn))
            }
            Some(turn) => {
                let (half, place) = (blocks / 2, turn % (blocks / 2 * 2));
                let slot =
                    if place < half { blocks - 1 - place } else { blocks - 2 * half + place };
                (slot, size_bytes(slot))
            }
        };
        let slot = slot as u32;
        let mut happened = Vec::new();
        if let Some((address, block_bytes)) = model.block(slot) {
            model.free(slot);
            happened.push((address, Shape::new(PoolId(0), Kind::Free, block_bytes)));
        } else {
            model.allocate(slot, Request { size_bytes, lane: 0 });
            for call in model.take_journal() {
                let DriverCall::Reserve(extent) = call else {
                    return Err("the device is full".into());
                };
                let shape = Shape::new(PoolId(0), Kind::SegmentReserved, extent.size_bytes);
                happened.push((
                    extent.address,
                    Shape { flags: Flags::NONE.with(Flags::SMALL, extent.small), ..shape },
                ));
            }
            let (address, block_bytes) = model.block(slot).ok_or("the device is full")?;
            happened.push((
                address,
                Shape { block_bytes, ..Shape::new(PoolId(0), Kind::Allocate, size_bytes) },
            ));
        }
        for (address, shape) in happened {
            totals = totals.after(&shape);
            let (seq, address) = (writer.next_seq(), Some(address));
            writer.event(&Event {
                seq,
                shape,
                totals,
                address,
                stream: Some(0),
                ..Default::default()
            })?;
        }
    }
    writer.finish()?;
    Ok(())
}
