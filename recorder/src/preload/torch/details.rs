//! What the trace tracker knows of a block and the profiler's report does not: its stream, its
//! request size and whether its free is pending. The tracker's entry waits here for the report.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Body, Flags, Kind};

use super::trace_state::private_pool_id;
use crate::writer::Session;

pub static IS_ATTACHED: AtomicBool = AtomicBool::new(false);

pub fn is_attached() -> bool {
    IS_ATTACHED.load(Relaxed)
}

/// The start of `TraceEntry`. Older versions have their time in place of the pool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Entry {
    pub action: c_int,
    pub device: i8,
    pub address: u64,
    context: [usize; 2],
    pub stream: u64,
    pub size_bytes: u64,
}

pub mod action {
    pub const ALLOC: i32 = 0;
    pub const FREE_REQUESTED: i32 = 1;
    pub const FREE_COMPLETED: i32 = 2;
    pub const SEGMENT_ALLOC: i32 = 3;
    pub const SEGMENT_FREE: i32 = 4;
    pub const SEGMENT_MAP: i32 = 5;
    pub const SEGMENT_UNMAP: i32 = 6;
    pub const OOM: i32 = 8;
}

/// What the tracker has said of one device that its reports still need.
pub struct Details {
    pub waiting: Option<(Entry, [u64; 2])>,
    /// The sizes of the blocks whose free has not completed, by address.
    pub pending: BTreeMap<u64, u64>,
}

impl Details {
    pub const NONE: Details = Details { waiting: None, pending: BTreeMap::new() };

    pub fn complete(&mut self, event: &mut RawEvent, session: Option<&Session>) {
        let is_same = |(entry, _): &(Entry, _)| match event.shape.kind {
            Kind::Failed => entry.action == action::OOM,
            _ => entry.address == event.address && entry.size_bytes <= event.shape.block_bytes,
        };
        let Some((entry, pool_id)) = self.waiting.take().filter(is_same) else {
            IS_ATTACHED.store(false, Relaxed);
            let Some(session) = session else { return };
            session.amend(event.shape.pool, |pool| pool.has_request_sizes = false);
            let text =
                "exact recording ends here: this PyTorch's trace entries do not match its reports";
            session.note(None, Body::Remark { text: text.to_owned() });
            return;
        };
        (event.stream, event.private_pool) =
            (Some(entry.stream), session.and_then(|session| private_pool_id(session, pool_id)));
        match entry.action {
            action::ALLOC => event.shape.size_bytes = entry.size_bytes,
            action::FREE_REQUESTED => {
                event.shape.flags = Flags::PENDING;
                self.pending.insert(event.address, event.shape.block_bytes);
            }
            _ => {}
        }
    }
}
