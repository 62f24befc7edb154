//! Small traces with known contents, for the tests of `summary`, `plot` and `table`.

use std::path::Path;

use poolscope_schema::note::{Ending, Pool, Process};
use poolscope_schema::{
    Body, Event, Fact, FactNote, Kind, Note, PoolId, Shape, Totals, TraceWriter,
};

pub const MIB: u64 = 1 << 20;

/// Writes a trace in which each event takes a millisecond, and pools reserve 64 MiB.
pub struct Script {
    writer: TraceWriter<Vec<u8>>,
    totals: Vec<Totals>,
    pub seq: u64,
}

impl Script {
    pub fn new(pools: &[&str], process: Process) -> Script {
        let opening = Totals { reserved_bytes: Some(64 * MIB), ..Totals::default() };
        let writer = TraceWriter::new(Vec::new()).with_chunk_events(4);
        let mut script = Script { writer, totals: vec![opening; pools.len()], seq: 0 };
        script.note(Body::Process(Box::new(process)));
        for (name, id) in pools.iter().zip(0..) {
            let (id, name) = (PoolId(id), name.to_string());
            let pool = Pool { id, name, opening, has_request_sizes: true, ..Pool::default() };
            script.note(Body::Pool(Box::new(pool)));
        }
        script
    }

    pub fn note(&mut self, body: Body) -> &mut Script {
        let time_us = Some(self.seq.saturating_mul(1000));
        self.writer.note(&Note { seq: self.seq, time_us, thread: Some(7), body }).unwrap();
        self
    }

    pub fn fact(&mut self, fact: Fact) -> &mut Script {
        self.writer.fact(&FactNote::at(self.seq, fact)).unwrap();
        self
    }

    pub fn event(&mut self, pool: u8, kind: Kind, size_bytes: u64) -> &mut Script {
        let shape = Shape::new(PoolId(pool), kind, size_bytes);
        let totals = &mut self.totals[usize::from(pool)];
        *totals = totals.after(&shape);
        let event = Event {
            seq: self.seq,
            shape,
            totals: *totals,
            address: Some(size_bytes | 0x1000),
            time_us: Some(self.seq.saturating_mul(1000).min(u64::MAX - 1)),
            thread: Some(7),
            ..Event::default()
        };
        self.writer.event(&event).unwrap();
        self.seq += 1;
        self
    }

    pub fn begin(&mut self, id: u64, name: &str, step: Option<u64>) -> &mut Script {
        self.note(Body::SpanBegin { id, name: name.to_owned(), step, thread_only: false })
    }

    pub fn end(&mut self, id: u64) -> &mut Script {
        self.note(Body::SpanEnd { id })
    }

    pub fn save(mut self, ending: Option<Ending>, path: impl AsRef<Path>) {
        if let Some(ending) = ending {
            self.note(Body::Ending(ending));
        }
        std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
        std::fs::write(path, self.writer.finish().unwrap()).unwrap();
    }
}

pub const SUCCESS: Option<Ending> = Some(Ending::Exited { code: 0 });

/// One `heap` allocation, then two steps on `gpu:0`. Step `n` allocates `n + 1` and 4 times `scale`
/// MiB in `forward` and frees the latter in `backward`, which is left open in the last step.
pub fn training(rank: Option<u32>, scale: u64) -> Script {
    let process = Process {
        command: ["python", "train.py", "--name", "it's big"].map(String::from).to_vec(),
        labels: vec![("model".into(), "=small".into())],
        pid: Some(100 + rank.unwrap_or(0)),
        rank,
        ..Process::default()
    };
    let mut script = Script::new(&["heap", "gpu:0"], process);
    script.event(0, Kind::Allocate, 500 * MIB);
    for step in 0..2 {
        script.begin(1, "step", Some(step)).begin(2, "forward", None);
        script.event(1, Kind::Allocate, (step + 1) * MIB).event(1, Kind::Allocate, 4 * scale * MIB);
        script.end(2).begin(3, "backward", None).event(1, Kind::Free, 4 * scale * MIB);
        if step == 0 {
            script.end(3).end(1);
        }
    }
    script
}

/// A directory that holds [`training`] as `t.pscope`.
pub fn directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    training(None, 1).save(SUCCESS, directory.path().join("t.pscope"));
    directory
}

/// Runs `poolscope` with the words of `line`.
pub fn run(directory: impl AsRef<Path>, line: &str) -> crate::Outcome {
    crate::poolscope(directory, line.split(' '))
}

pub fn read(directory: impl AsRef<Path>, name: &str) -> String {
    std::fs::read_to_string(directory.as_ref().join(name)).unwrap()
}

#[track_caller]
pub fn assert_holds(text: &str, parts: &[&str]) {
    for part in parts {
        let words = text.lines().filter(|line| !line.starts_with('<'));
        assert!(text.contains(part), "no {part:?} in:\n{}", words.collect::<Vec<_>>().join("\n"));
    }
}
