//! Values that later layers work out once for a trace, and keep with it.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

/// At most one value of each type.
#[derive(Default)]
pub(super) struct Derived(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Derived {
    /// `make` runs without the lock, so that it may use rayon. Two threads may then both run it.
    pub fn get_or_make<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let values = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = values().iter().find_map(|value| Arc::clone(value).downcast().ok());
        known.unwrap_or_else(|| {
            let made = Arc::new(make());
            values().push(made.clone());
            made
        })
    }
}
