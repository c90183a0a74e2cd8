//! Where the pages of a batch lie in a region.

use selvedge::{Key, KeyRange};

/// No two are neighbours, and they come in no order, as in a cache that has been in use.
pub struct Pages {
    size: usize,
    offsets: Vec<usize>,
}

impl Pages {
    pub fn new(size: usize, count: usize) -> Self {
        let mut offsets: Vec<_> = (0..count).map(|page| 2 * page * size).collect();
        fastrand::Rng::with_seed(count as u64).shuffle(&mut offsets);
        Self { size, offsets }
    }

    /// The contents of a region that holds `payload` in these pages, and zeros between them.
    pub fn scatter(&self, payload: &[u8]) -> Vec<u8> {
        let mut region = vec![0; 2 * payload.len()];
        for (page, &offset) in payload.chunks(self.size.max(1)).zip(&self.offsets) {
            region[offset..][..self.size].copy_from_slice(page);
        }
        region
    }

    pub fn ranges(&self, key: Key) -> impl Iterator<Item = KeyRange> {
        self.offsets.iter().map(move |&offset| key.range(offset, self.size))
    }
}
