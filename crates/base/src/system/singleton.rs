//! One value for the whole process, which exists only while somebody uses it.

use std::sync::{Arc, Mutex, Weak};

use crate::system::{lock, process};

/// The child of a `fork` makes a value of its own.
pub struct Singleton<T> {
    /// A child must not find a lock that another thread held at the fork, so each life has its own.
    lives: [Mutex<(u32, Weak<T>)>; 8],
}

impl<T> Singleton<T> {
    /// It has no value yet.
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self { lives: [const { Mutex::new((0, Weak::new())) }; 8] }
    }

    /// The value that is in use, or else a new one.
    pub fn get_or_make<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let life = process::life();
        let mut known = lock(&self.lives[life as usize % self.lives.len()]);
        if known.0 == life
            && let Some(value) = known.1.upgrade()
        {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        *known = (life, Arc::downgrade(&value));
        Ok(value)
    }
}
