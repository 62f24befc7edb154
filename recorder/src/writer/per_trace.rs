//! State that a higher layer keeps for each trace, without the session knowing of it.

use std::ptr;

use super::session::Session;
use crate::sys::Published;

/// A `T` for each session. A forked child has a new session, so it starts with a fresh value and
/// never meets a lock that its parent held.
pub struct PerTrace<T: Sync + 'static> {
    latest: Published<Entry<T>>,
}

struct Entry<T: 'static> {
    /// Sessions are never freed, so an address names one for good.
    session: usize,
    value: T,
    earlier: Option<&'static Entry<T>>,
}

impl<T: Sync + Default> PerTrace<T> {
    pub const fn new() -> PerTrace<T> {
        PerTrace { latest: Published::empty() }
    }

    #[inline]
    pub fn of(&self, session: &Session) -> &'static T {
        let session = ptr::from_ref(session).addr();
        match self.latest.get() {
            Some(entry) if entry.session == session => &entry.value,
            _ => self.find_or_add(session),
        }
    }

    #[cold]
    fn find_or_add(&self, session: usize) -> &'static T {
        loop {
            let earlier = self.latest.get();
            let mut entries = std::iter::successors(earlier, |entry| entry.earlier);
            if let Some(entry) = entries.find(|entry| entry.session == session) {
                return &entry.value;
            }
            let entry = Box::leak(Box::new(Entry { session, value: T::default(), earlier }));
            self.latest.replace_if(earlier, entry);
        }
    }
}
