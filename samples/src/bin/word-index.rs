//! Indexes the words of a generated text on two threads: `word-index [LINES] [TRACE_DIR]`.
//!
//! Its global allocator is wrapped, so it records itself: by a call if `TRACE_DIR` is given, or
//! when `POOLSCOPE_DIR` is set. It also runs under `poolscope record`.

use std::alloc::System;
use std::collections::BTreeMap;
use std::error::Error;
use std::sync::mpsc;

use poolscope_recorder::{Options, Recorded, phase};

#[global_allocator]
static ALLOCATOR: Recorded = Recorded::new(System);

type Index = BTreeMap<String, Vec<u64>>;

fn write_line(number: u64) -> String {
    let word = |place: u64| format!("w{:x}", (number * 31 + place).pow(2) % (7 + place * 997));
    (0..5 + number % 9).map(word).collect::<Vec<_>>().join(" ")
}

fn build_index(lines: u64) -> Index {
    let (sender, receiver) = mpsc::sync_channel(64);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            (0..lines).try_for_each(|number| sender.send((number, write_line(number))))
        });
        let mut index = Index::new();
        for (number, line) in receiver {
            line.split(' ').for_each(|word| index.entry(word.to_owned()).or_default().push(number));
        }
        index
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let lines = arguments.next().map_or(Ok(20_000), |lines| lines.parse())?;
    let _recording = arguments
        .next()
        .map(|directory| poolscope_recorder::start(Options::new(directory)))
        .transpose()?;

    let mut index = {
        let _phase = phase("index");
        build_index(lines)
    };
    {
        let _phase = phase("prune");
        index.retain(|_, lines| lines.len() > 20);
        index.values_mut().for_each(Vec::shrink_to_fit);
    }
    println!("{} common words in {lines} lines", index.len());
    Ok(())
}
