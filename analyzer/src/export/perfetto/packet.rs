//! The part of Perfetto's `perfetto_trace.proto` that we write. A trace is its packets, joined.

use prost::Message;

pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;
pub const COUNTER: i32 = 4;
pub const UNIT_SIZE_BYTES: i32 = 3;

#[derive(Message)]
pub struct Envelope {
    #[prost(message, optional, tag = "1")]
    pub packet: Option<Packet>,
}

#[derive(Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp_ns: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    pub track: Option<Track>,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(int32, tag = "9")]
    pub kind: i32,
    #[prost(uint64, tag = "11")]
    pub track: u64,
    #[prost(string, optional, tag = "23")]
    pub name: Option<String>,
    #[prost(int64, optional, tag = "30")]
    pub counter_value: Option<i64>,
}

#[derive(Message)]
pub struct Annotation {
    #[prost(uint64, optional, tag = "3")]
    pub number: Option<u64>,
    #[prost(string, optional, tag = "6")]
    pub text: Option<String>,
    #[prost(string, tag = "10")]
    pub name: String,
}

#[derive(Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(uint64, optional, tag = "5")]
    pub parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<Counter>,
}

#[derive(Message)]
pub struct Process {
    #[prost(int32, tag = "1")]
    pub pid: i32,
    #[prost(string, repeated, tag = "2")]
    pub command: Vec<String>,
    #[prost(string, tag = "6")]
    pub name: String,
}

#[derive(Message)]
pub struct Counter {
    #[prost(int32, tag = "3")]
    pub unit: i32,
    /// Counters with the same key are drawn on one scale.
    #[prost(string, optional, tag = "7")]
    pub scale: Option<String>,
}
