//! A list that only grows, and that is read without a lock.

use std::sync::OnceLock;

/// The first item lies in place, since there is seldom a second.
pub struct Chain<T>(OnceLock<(T, Box<Chain<T>>)>);

impl<T> Default for Chain<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> Chain<T> {
    /// The item, if there is exactly one.
    #[inline(always)]
    pub fn only(&self) -> Option<&T> {
        self.0.get().filter(|(_, rest)| rest.0.get().is_none()).map(|(item, _)| item)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        std::iter::successors(self.0.get(), |(_, rest)| rest.0.get()).map(|(item, _)| item)
    }

    pub fn push(&self, item: T) {
        let (mut end, mut link) = (self, (item, Box::default()));
        while let Err(back) = end.0.set(link) {
            (end, link) = (&end.0.wait().1, back);
        }
    }
}
