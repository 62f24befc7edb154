//! The fields that we use of one element of `traceEvents`, in whatever order they come.

use std::io::Read;

use crate::input::fault::Result;
use crate::input::json::{Json, JsonType};
use crate::input::text::number::{self, Decimal};

/// As the file has them; empty where absent. The buffers serve one element after another.
#[derive(Default)]
pub struct Fields {
    pub ph: Vec<u8>,
    pub cat: Vec<u8>,
    pub name: Vec<u8>,
    pub pid: Vec<u8>,
    pub tid: Vec<u8>,
    pub ts: Vec<u8>,
    pub dur: Vec<u8>,
    pub bytes: Vec<u8>,
    pub address: Vec<u8>,
    pub allocated: Vec<u8>,
    pub reserved: Vec<u8>,
    pub device_type: Vec<u8>,
    pub device_id: Vec<u8>,
    /// Paddle's name for the device.
    pub place: Vec<u8>,
    pub event_index: Vec<u8>,
    pub call_stack: Vec<u8>,
    key: Vec<u8>,
}

impl Fields {
    /// Reads the object that comes next.
    pub fn read(&mut self, json: &mut Json<impl Read>) -> Result<()> {
        let Fields { ph, cat, name, pid, tid, ts, dur, bytes, address, allocated, .. } = self;
        [ph, cat, name, pid, tid, ts, dur, bytes, address, allocated]
            .into_iter()
            .for_each(Vec::clear);
        let Fields { reserved, device_type, device_id, place, event_index, call_stack, .. } = self;
        [reserved, device_type, device_id, place, event_index, call_stack]
            .into_iter()
            .for_each(Vec::clear);

        json.enter()?;
        while json.next_member(&mut self.key)? {
            let field = match &self.key[..] {
                b"ph" => &mut self.ph,
                b"cat" => &mut self.cat,
                b"name" => &mut self.name,
                b"pid" => &mut self.pid,
                b"tid" => &mut self.tid,
                b"ts" => &mut self.ts,
                b"dur" => &mut self.dur,
                b"args" if json.shape()? == JsonType::Object => {
                    self.read_arguments(json)?;
                    continue;
                }
                _ => {
                    json.skip()?;
                    continue;
                }
            };
            json.scalar(field)?;
        }
        Ok(())
    }

    fn read_arguments(&mut self, json: &mut Json<impl Read>) -> Result<()> {
        json.enter()?;
        while json.next_member(&mut self.key)? {
            let field = match &self.key[..] {
                b"Bytes" | b"increase_bytes" => &mut self.bytes,
                b"Addr" | b"addr" => &mut self.address,
                b"Total Allocated" | b"current_allocated" => &mut self.allocated,
                b"Total Reserved" | b"current_reserved" => &mut self.reserved,
                b"Device Type" => &mut self.device_type,
                b"Device Id" => &mut self.device_id,
                b"place" => &mut self.place,
                b"Ev Idx" => &mut self.event_index,
                b"Call stack" => &mut self.call_stack,
                _ => {
                    json.skip()?;
                    continue;
                }
            };
            json.scalar(field)?;
        }
        Ok(())
    }
}

/// A whole number, even if a tool that rewrote the file made it `512.0`.
pub fn integer(field: &[u8]) -> Option<i128> {
    let text = str::from_utf8(field).ok()?;
    text.parse().ok().or_else(|| {
        let (amount, unit) = number::parse(text, Some(Decimal::Point)).ok()?;
        (unit.is_empty() && amount.is_whole()).then(|| amount.to_f64() as i128)
    })
}

/// Microseconds as nanoseconds. A float would lose the last digits of an epoch time.
pub fn nanoseconds(field: &[u8]) -> Option<i64> {
    let text = str::from_utf8(field).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if let Ok(whole) = whole.parse::<u64>()
        && fraction.bytes().all(|digit| digit.is_ascii_digit())
    {
        let digits = fraction.bytes().chain([b'0'; 3]).take(3);
        let fraction = digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
        return (i128::from(whole) * 1000 + fraction).try_into().ok();
    }
    let nanoseconds = text.parse::<f64>().ok()? * 1000.0;
    (nanoseconds.abs() < i64::MAX as f64).then(|| nanoseconds.round() as i64)
}
