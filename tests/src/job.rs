//! A made-up training job whose every figure is known, as a trace.
//!
//! It holds weights, and each step allocates activations in `forward` and gradients in `backward`,
//! then frees both.

use std::fs::File;
use std::path::Path;

use poolscope_schema::note::{
    DeviceSample, Ending, Frame, FrameRef, Gap, Pool, Process, Sample, Stack, StackMode,
};
use poolscope_schema::{Body, Event, Kind, Note, PoolId, Shape, StackId, Totals, TraceWriter};

pub const MIB: u64 = 1 << 20;
pub const WEIGHTS_BYTES: u64 = 100 * MIB;
pub const GRADIENTS_BYTES: u64 = 20 * MIB;
pub const STEP_US: u64 = 100_000;
/// Reserved, before any growth.
pub const RESERVED_BYTES: u64 = 600 * MIB;

#[derive(Clone)]
pub struct Job {
    pub steps: u64,
    pub activations_bytes: u64,
    /// Each step adds these: live data that is never freed, reserved memory, and memory outside the pool.
    pub leak_bytes: u64,
    pub idle_bytes: u64,
    pub outside_bytes: u64,
    /// Each step's activations are larger by a random amount up to this.
    pub jitter_bytes: u64,
    /// Where the source was, and how many lines were added at its top.
    pub directory: &'static str,
    pub line_shift: u32,
    pub pool: &'static str,
    pub executable: &'static str,
    pub host: &'static str,
    pub rank: Option<u32>,
    pub has_gap: bool,
    /// The last step's `backward` asks for a GiB, fails, and ends the job.
    pub fails: bool,
}

impl Default for Job {
    fn default() -> Job {
        Job {
            steps: 100,
            activations_bytes: 50 * MIB,
            leak_bytes: 0,
            idle_bytes: 0,
            outside_bytes: 0,
            jitter_bytes: 0,
            directory: "/src",
            line_shift: 0,
            pool: "gpu:0",
            executable: "",
            host: "node-a",
            rank: None,
            has_gap: false,
            fails: false,
        }
    }
}

const SITES: [(&str, u32); 5] =
    [("main", 90), ("build", 10), ("forward", 20), ("backward", 30), ("remember", 40)];

struct Recording {
    writer: TraceWriter<File>,
    seq: u64,
    time_us: u64,
    totals: Totals,
    next_address: u64,
}

impl Recording {
    fn note(&mut self, body: Body) {
        let note = Note { seq: self.seq, time_us: Some(self.time_us), thread: None, body };
        self.writer.note(&note).unwrap();
    }

    fn begin(&mut self, id: u64, name: &str, step: Option<u64>) {
        self.note(Body::SpanBegin { id, name: name.into(), step, thread_only: false });
    }

    fn event(&mut self, kind: Kind, bytes: u64, address: Option<u64>, site: Option<u32>) {
        let shape = Shape::new(PoolId(0), kind, bytes);
        self.totals = self.totals.after(&shape);
        self.time_us += 1000;
        let (seq, totals, time_us) = (self.seq, self.totals, Some(self.time_us));
        let stack = site.map(StackId);
        let event = Event { seq, shape, totals, address, time_us, stack, ..Default::default() };
        self.writer.event(&event).unwrap();
        self.seq += 1;
    }

    fn allocate(&mut self, site: u32, bytes: u64) -> (u64, u64) {
        self.event(Kind::Allocate, bytes, Some(self.next_address), Some(site));
        self.next_address += bytes;
        (self.next_address - bytes, bytes)
    }
}

impl Job {
    pub fn write(&self, path: impl AsRef<Path>) {
        std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
        let writer = TraceWriter::new(File::create(path).unwrap()).with_chunk_events(37);
        let totals = Totals { reserved_bytes: Some(RESERVED_BYTES), ..Default::default() };
        let mut out = Recording { writer, seq: 0, time_us: 0, totals, next_address: 1 << 40 };
        out.note(Body::Process(Box::new(Process {
            run_id: "007".into(),
            command: ["python", "train.py", "--name", "a b"].map(String::from).into(),
            executable: self.executable.into(),
            host: self.host.into(),
            pid: Some(4242),
            rank: self.rank,
            labels: vec![("model".into(), "small".into())],
            ..Default::default()
        })));
        let (name, stacks) = (self.pool.into(), StackMode::All);
        out.note(Body::Pool(Box::new(Pool {
            name,
            opening: totals,
            stacks,
            ..Default::default()
        })));
        for (id, (function, line)) in (0..).zip(SITES) {
            let (file, line) = (format!("{}/train.py", self.directory), line + self.line_shift);
            out.note(Body::Frame(Frame { id, function: function.into(), file, line: Some(line) }));
            let frames = vec![FrameRef::Source(id), FrameRef::Source(0)];
            out.note(Body::Stack(Stack { id: StackId(id), frames, truncated: false }));
        }

        out.allocate(1, WEIGHTS_BYTES);
        out.note(Body::Mark { name: "built".into() });
        let mut random = 1u64;
        for step in 0..self.steps {
            out.time_us = (step + 1) * STEP_US;
            let reserved_bytes = RESERVED_BYTES + step * self.idle_bytes;
            out.totals.reserved_bytes = Some(reserved_bytes);
            out.begin(1, "step", Some(step));
            let used_bytes = reserved_bytes + 300 * MIB + step * self.outside_bytes;
            let devices = vec![DeviceSample { index: 0, used_bytes, total_bytes: 4096 * MIB }];
            let rss_bytes = Some(900 * MIB + step * self.outside_bytes.max(1));
            let machine_total_bytes = (self.pool == "heap").then_some(1 << 36);
            out.note(Body::Sample(Box::new(Sample {
                rss_bytes,
                machine_total_bytes,
                devices,
                ..Default::default()
            })));
            out.begin(2, "forward", None);
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let jitter_bytes = (random >> 33) % (self.jitter_bytes + 1);
            let activations = out.allocate(2, self.activations_bytes + jitter_bytes);
            if self.leak_bytes > 0 {
                out.allocate(4, self.leak_bytes);
            }
            out.note(Body::SpanEnd { id: 2 });
            out.begin(3, "backward", None);
            let gradients = out.allocate(3, GRADIENTS_BYTES);
            if self.fails && step + 1 == self.steps {
                out.event(Kind::Failed, 1024 * MIB, None, Some(3));
                let (type_name, message) = ("OutOfMemoryError".into(), "out of memory".into());
                out.note(Body::Error { type_name, message, span: None });
                break;
            }
            for (address, bytes) in [activations, gradients] {
                out.event(Kind::Free, bytes, Some(address), None);
            }
            out.note(Body::SpanEnd { id: 3 });
            out.note(Body::SpanEnd { id: 1 });
            if self.has_gap && step == self.steps / 2 {
                out.note(Body::Gap(Gap { events: Some(6), cause: "the ring was full".into() }));
                out.seq += 6;
            }
        }
        out.note(Body::Ending(Ending::Exited { code: self.fails.into() }));
        out.writer.finish().unwrap();
    }
}
