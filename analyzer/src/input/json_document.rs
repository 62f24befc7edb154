//! One JSON value, which is either a profiler's trace or holds a series of sizes.

use super::fault::{Fault, Result};
use super::json::{self, Json, JsonType};
use super::options::Options;
use super::profiler::Profile;
use super::series::json::{SHARD_PEAKS, Search};
use super::sink::Sink;
use super::source::Source;
use super::text::records;

/// A log with an object on each line is left to the tables. Joined documents are not such a log.
pub fn recognises(source: &Source, _: &Options) -> bool {
    let head = source.head();
    (json::recognises(head) || json::wrapper_line(head).is_some())
        && (!records::recognises(head)
            || source.head_has("traceEvents")
            || source.head_has(SHARD_PEAKS))
}

/// The key that tells the two apart can come last, so the file is read as both at once.
pub fn import(source: Source, options: &Options, sink: &mut Sink) -> Result<()> {
    if let Some(line) = json::wrapper_line(source.head()) {
        let cause = "the JSON has a comment or a code fence around it".to_owned();
        return Err(Fault::Line { line, cause, help: "remove what is not JSON".to_owned() });
    }
    let (mut json, mut profile, mut series) =
        (Json::new(source), Profile::new(), Search::new(options)?);
    if json.shape()? == JsonType::Array {
        profile.read_events(&mut json)?;
    } else {
        let mut key = Vec::new();
        json.enter()?;
        while json.next_member(&mut key)? {
            if key == b"device_traces" {
                let help = "give the pickle that torch.cuda.memory._dump_snapshot() wrote";
                return Err(Fault::OtherFormat {
                    what: "a memory snapshot turned into JSON",
                    help,
                });
            }
            if !profile.read_key(&key, &mut json)? {
                series.visit(&key, &mut json)?;
            }
        }
    }
    json.finish()?;
    if profile.is_found() { profile.write(sink) } else { series.write(sink) }
}
