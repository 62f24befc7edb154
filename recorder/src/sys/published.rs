//! A shared reference that is set without a lock. Unlike `OnceLock`, it cannot be inherited across
//! `fork` in the middle of being set. What it points at is never freed.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub struct Published<T: Sync + 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T: Sync> Published<T> {
    pub const fn empty() -> Published<T> {
        Published(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or came from a `&'static T`. Acquire pairs with the stores.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null(), ptr::from_ref).cast_mut(), Release);
    }

    /// Sets the reference unless it is set, and returns the one that stands.
    pub fn publish(&self, own: &'static T) -> &'static T {
        let _ = self.0.compare_exchange(
            ptr::null_mut(),
            ptr::from_ref(own).cast_mut(),
            AcqRel,
            Acquire,
        );
        self.get().unwrap_or(own)
    }

    /// Sets the reference to `new` if it is still `old`. False if another thread was first.
    pub fn replace_if(&self, old: Option<&'static T>, new: &'static T) -> bool {
        let old = old.map_or(ptr::null(), ptr::from_ref).cast_mut();
        self.0.compare_exchange(old, ptr::from_ref(new).cast_mut(), AcqRel, Acquire).is_ok()
    }

    /// If several threads race, one wins and the others' values are leaked.
    pub fn get_or_publish(&self, make: impl FnOnce() -> T) -> &'static T {
        self.get().unwrap_or_else(|| self.publish(Box::leak(Box::new(make()))))
    }
}
