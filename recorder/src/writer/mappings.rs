//! The process's mappings, as the blocks of two pools: the program's own, and its allocator's.
//!
//! The kernel lets a program unmap or replace any part of a mapping, but an event frees a whole
//! block. So the process keeps a table of its mappings, and records a cut as a free of the block and
//! an allocation of what is left. The table also tells a forked child what it inherited.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use poolscope_schema::spool::RawEvent;
use poolscope_schema::{Flags, Kind, PoolId, Shape, StackId};

use super::pools;
use super::session::Session;
use crate::sys::{self, Published};

/// A garbage collector may stop the thread that holds the table, and then map memory itself. So
/// nobody waits for the table for longer than this, which is more than a wait for the sealer takes.
const LOCK_TIMEOUT_US: u64 = 3_000_000;

static TABLE: Published<Shared> = Published::empty();

#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    /// The id of the thread that holds the table, or 0.
    holder: AtomicU32,
    /// A wait has timed out, and nobody has had the table since.
    is_stuck: AtomicBool,
}

#[derive(Default)]
struct Table {
    by_start: BTreeMap<u64, Mapped>,
    /// The address of a session that knows every entry, or 0.
    known_to: usize,
}

#[derive(Clone, Copy)]
struct Mapped {
    end: u64,
    pool: PoolId,
    stack: Option<StackId>,
    /// The address of the session that has its allocation, or 0.
    known_to: usize,
}

/// The table, held by one thread, and the trace to which its changes go.
pub struct Mappings<'a> {
    shared: &'static Shared,
    table: MutexGuard<'static, Table>,
    session: Option<&'a Session>,
    thread: u32,
    may_wait: bool,
}

/// Tells a new trace of the mappings that are there already.
pub fn restate(session: &Session, was_forked: bool) {
    match TABLE.get() {
        // The thread that was changing it at the fork does not exist here.
        Some(shared) if was_forked && shared.table.try_lock().is_err() => TABLE.set(None),
        Some(_) => drop(Mappings::lock(Some(session), true)),
        None => {}
    }
}

/// Empties the table, after a time in which the hooks did not see every change.
pub fn forget() {
    match TABLE.get().map(|shared| shared.table.try_lock()) {
        Some(Ok(mut table)) => *table = Table::default(),
        _ => TABLE.set(None),
    }
}

impl<'a> Mappings<'a> {
    /// `None` if the table cannot be had, which counts as a lost event. A caller inside another hook
    /// may hold a place in the spool that the sealer cannot pass, and so may not wait for the sealer.
    pub fn lock(session: Option<&'a Session>, may_wait: bool) -> Option<Mappings<'a>> {
        let (shared, thread) = (TABLE.get_or_publish(Shared::default), sys::thread_id());
        let Some(table) = shared.acquire(thread) else {
            session?.output.lose(Shape::new(pools::MAPPED, Kind::Allocate, 0));
            return None;
        };
        let mut mappings = Mappings { shared, table, session, thread, may_wait };
        mappings.catch_up();
        Some(mappings)
    }

    fn reader(&self) -> usize {
        self.session.map_or(0, |session| ptr::from_ref(session).addr())
    }

    fn catch_up(&mut self) {
        let reader = self.reader();
        if std::mem::replace(&mut self.table.known_to, reader) == reader || reader == 0 {
            return;
        }
        let mut by_start = std::mem::take(&mut self.table.by_start);
        for (&start, mapped) in by_start.iter_mut().filter(|(_, own)| own.known_to != reader) {
            // A stack's id means nothing in another trace.
            (mapped.stack, mapped.known_to) = (None, reader);
            self.write(Kind::Allocate, Flags::NONE, start, mapped);
        }
        self.table.by_start = by_start;
    }

    /// Adds a mapping, in place of whatever was at its addresses.
    pub fn add(&mut self, range: Range<u64>, pool: PoolId, stack: Option<StackId>, flags: Flags) {
        self.remove(range.clone(), Flags::NONE);
        self.insert(
            range.start,
            Mapped { end: range.end, pool, stack, known_to: self.reader() },
            flags,
        );
    }

    pub fn remove(&mut self, range: Range<u64>, flags: Flags) {
        while let Some((&start, &mapped)) = self.table.by_start.range(..range.end).next_back()
            && mapped.end > range.start
            && !range.is_empty()
        {
            self.table.by_start.remove(&start);
            let is_cut = start < range.start || range.end < mapped.end;
            self.write(Kind::Free, flags.with(Flags::REALLOC, is_cut), start, &mapped);
            self.insert(start, Mapped { end: range.start, ..mapped }, Flags::REALLOC);
            self.insert(range.end, mapped, Flags::REALLOC);
        }
    }

    /// Records a request that the kernel had no room for.
    pub fn refuse(&self, bytes: u64, pool: PoolId, stack: Option<StackId>) {
        self.write(Kind::Failed, Flags::NONE, 0, &Mapped { end: bytes, pool, stack, known_to: 0 });
    }

    /// The addresses of the mapping that begins at `start`.
    pub fn starting_at(&self, start: u64) -> Option<Range<u64>> {
        self.table.by_start.get(&start).map(|mapped| start..mapped.end)
    }

    fn insert(&mut self, start: u64, mapped: Mapped, flags: Flags) {
        if start < mapped.end {
            self.table.by_start.insert(start, mapped);
            self.write(Kind::Allocate, flags, start, &mapped);
        }
    }

    fn write(&self, kind: Kind, flags: Flags, start: u64, mapped: &Mapped) {
        let Some(session) = self.session else { return };
        session.declare(mapped.pool);
        let event = RawEvent {
            shape: Shape { flags, ..Shape::new(mapped.pool, kind, mapped.end - start) },
            address: start,
            time_us: session.now_us(),
            thread: self.thread,
            stack: mapped.stack.filter(|_| kind != Kind::Free),
            ..Default::default()
        };
        let output = &session.output;
        if !(if self.may_wait {
            output.write_event(&event)
        } else {
            output.write_event_at_once(&event)
        }) {
            output.lose(event.shape);
        }
    }
}

impl Drop for Mappings<'_> {
    fn drop(&mut self) {
        self.shared.holder.store(0, Relaxed);
    }
}

impl Shared {
    fn acquire(&'static self, thread: u32) -> Option<MutexGuard<'static, Table>> {
        /// The table is mostly held for less time than it takes to fall asleep.
        const SPINS: usize = 200;
        let mut since_us = None;
        loop {
            for _ in 0..SPINS {
                if let Ok(table) = self.table.try_lock() {
                    self.holder.store(thread, Relaxed);
                    self.is_stuck.store(false, Relaxed);
                    return Some(table);
                }
                std::hint::spin_loop();
            }
            // The holder is this thread if a signal handler has interrupted it.
            if self.is_stuck.load(Relaxed) || self.holder.load(Relaxed) == thread {
                return None;
            }
            let now_us = sys::monotonic_us();
            if now_us - *since_us.get_or_insert(now_us) > LOCK_TIMEOUT_US {
                self.is_stuck.store(true, Relaxed);
            }
            sys::futex_wait(&AtomicU64::new(0), 0, Duration::from_micros(50));
        }
    }
}
