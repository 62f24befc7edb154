//! Feeds bytes to the importers, and decodes the trace that comes out.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use crate::binary;
use poolscope_schema::chunk::ChunkDecoder;
use poolscope_schema::live::LiveSet;
use poolscope_schema::note::{CheckpointReason, FrameRef, Point, Pool, Process};
use poolscope_schema::record::{FILE_HEADER_BYTES, Header, RECORD_HEADER_BYTES, RecordKind};
use poolscope_schema::{Body, Columns, Event, Note, StackId, Summary, decode_notes};
use serde_json::Value;

pub const MIB: u64 = 1 << 20;

/// Runs `poolscope` with `input` on a pipe to its standard input.
pub fn piped(input: &[u8], args: &[&str]) -> Output {
    let mut command = Command::new(binary("poolscope"));
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        // A refusal closes the pipe early.
        scope.spawn(move || pipe.write_all(input));
        child.wait_with_output().unwrap()
    });
    let remarks = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(0 | 2 | 3)), "{}: {remarks}", output.status);
    output
}

pub fn convert(input: impl AsRef<[u8]>, args: &[&str]) -> Output {
    piped(input.as_ref(), &[&["convert", "-", "-o", "-"], args].concat())
}

#[track_caller]
pub fn import(input: impl AsRef<[u8]>, args: &[&str]) -> Contents {
    let output = convert(input, args);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Contents::of(&output.stdout)
}

/// Checks that `input` is refused, with a next step and with `cause` in the message.
#[track_caller]
pub fn refused(input: impl AsRef<[u8]>, args: &[&str], cause: &str) {
    let output = convert(input, args);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(message.contains(cause) && message.contains("\nhelp: "), "no {cause:?} in: {message}");
    assert!(output.stdout.is_empty());
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Pickles as PyTorch's C++ writer does: protocol 2, and each container's items under one mark.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn write(value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::Null => out.push(b'N'),
            Value::Bool(truth) => out.push(if *truth { 0x88 } else { 0x89 }),
            Value::Number(number) => match number.as_i128() {
                Some(integer) => out.extend([&[0x8a, 9], &integer.to_le_bytes()[..9]].concat()),
                None => out.extend([&b"G"[..], &number.as_f64().unwrap().to_be_bytes()].concat()),
            },
            Value::String(text) => {
                out.extend(
                    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat(),
                );
            }
            Value::Array(items) => {
                out.extend(b"](");
                items.iter().for_each(|item| write(item, out));
                out.push(b'e');
            }
            Value::Object(pairs) => {
                out.extend(b"}(");
                for (key, item) in pairs {
                    write(&key.as_str().into(), out);
                    write(item, out);
                }
                out.push(b'u');
            }
        }
    }
    let mut out = vec![0x80, 2];
    write(value, &mut out);
    out.push(b'.');
    out
}

#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub events: Vec<Event>,
    pub outlines: Vec<Summary>,
    pub notes: Vec<Note>,
}

impl Contents {
    pub fn of(trace: &[u8]) -> Contents {
        let (mut contents, mut decoder) = (Contents::default(), ChunkDecoder::default());
        let mut rest = &trace[FILE_HEADER_BYTES..];
        while !rest.is_empty() {
            let header = Header::parse(rest).unwrap();
            let payload;
            (payload, rest) = rest[RECORD_HEADER_BYTES..].split_at(header.payload_bytes);
            match header.kind {
                RecordKind::CHUNK => {
                    contents.events.extend(decoder.decode(payload, Columns::ALL).unwrap().events());
                }
                RecordKind::OUTLINE => contents.outlines.push(Summary::decode(payload).unwrap()),
                RecordKind::END => assert!(rest.is_empty()),
                kind => contents.notes.extend(decode_notes(kind, payload).unwrap()),
            }
        }
        contents
    }

    pub fn pick<'a, T>(&'a self, pick: impl Fn(&'a Note, &'a Body) -> Option<T>) -> Vec<T> {
        self.notes.iter().filter_map(|note| pick(note, &note.body)).collect()
    }

    pub fn pools(&self) -> Vec<&Pool> {
        self.pick(|_, body| if let Body::Pool(pool) = body { Some(&**pool) } else { None })
    }

    pub fn process(&self) -> &Process {
        self.pick(|_, body| if let Body::Process(own) = body { Some(&**own) } else { None })[0]
    }

    pub fn remarks(&self) -> String {
        self.pick(|_, body| if let Body::Remark { text } = body { Some(&**text) } else { None })
            .join("\n")
    }

    /// Each gap's place and count, in order.
    pub fn gaps(&self) -> Vec<(u64, Option<u64>)> {
        let mut gaps =
            self.pick(
                |note, body| {
                    if let Body::Gap(gap) = body { Some((note.seq, gap.events)) } else { None }
                },
            );
        gaps.sort();
        gaps
    }

    pub fn marks(&self) -> Vec<(Option<u64>, &str)> {
        self.pick(
            |note, body| {
                if let Body::Mark { name } = body { Some((note.time_us, &**name)) } else { None }
            },
        )
    }

    /// Each span as `NAME#STEP@THREAD FROM..TO`, without the parts that it lacks.
    pub fn spans(&self) -> Vec<String> {
        let part =
            |sign, number: Option<u64>| number.map_or(String::new(), |n| format!("{sign}{n}"));
        self.pick(|note, body| {
            let Body::SpanBegin { id, name, step, thread_only } = body else { return None };
            let end = self.notes.iter().find(|end| end.body == Body::SpanEnd { id: *id });
            let thread = note.thread.filter(|_| *thread_only).map(u64::from);
            let (step, thread, end) =
                (part("#", *step), part("@", thread), part("", end.map(|e| e.seq)));
            Some(format!("{name}{step}{thread} {}..{end}", note.seq))
        })
    }

    pub fn series(&self) -> Vec<(&str, &[Point])> {
        self.pick(|_, body| match body {
            Body::Series { name, points } => Some((&**name, &**points)),
            _ => None,
        })
    }

    /// The sizes of the main series.
    pub fn sizes(&self) -> Vec<u64> {
        let parts = self.series();
        let main = parts.iter().filter(|part| part.0 == parts[0].0);
        main.flat_map(|part| part.1).map(|point| point.bytes).collect()
    }

    /// A stack's frames as `FUNCTION FILE LINE`, innermost first.
    pub fn frames(&self, stack: Option<StackId>) -> Vec<String> {
        let own = self.pick(|_, body| match body {
            Body::Stack(own) if Some(own.id) == stack => Some(&own.frames),
            _ => None,
        });
        let describe = |wanted: &FrameRef| {
            self.pick(|_, body| match body {
                Body::Frame(frame) if FrameRef::Source(frame.id) == *wanted => {
                    let line = frame.line.map_or(String::new(), |line| line.to_string());
                    Some(format!("{} {} {line}", frame.function, frame.file).trim().to_owned())
                }
                _ => None,
            })
        };
        own.into_iter().flatten().flat_map(describe).collect()
    }

    /// The checkpoints of this reason at `seq`, joined.
    pub fn checkpoint(&self, reason: CheckpointReason, seq: u64) -> LiveSet {
        let mut live = LiveSet::default();
        for note in self.notes.iter().filter(|note| note.seq == seq) {
            match &note.body {
                Body::Checkpoint(part) if part.reason == reason => live.restore(part),
                _ => {}
            }
        }
        live
    }

    pub fn allocated(&self) -> Vec<u64> {
        self.events.iter().map(|event| event.totals.allocated_bytes).collect()
    }
}
