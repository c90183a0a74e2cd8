//! The memory that holds payloads until somebody wants them.

use selvedge_base::error::{Error, Result};
use zerocopy::FromZeros;

const SMALLEST: usize = 64;
/// The most that spare bounce buffers may hold. Reusing them spares the allocator and its page faults.
const SPARE_MAX: usize = 4 << 20;

/// Initialised bytes at a stable address, at least as many as were asked for.
#[derive(Default)]
pub struct BounceBuffer(pub Box<[u8]>);

#[derive(Default)]
pub struct BounceBuffers {
    /// By size class.
    spare: Vec<Vec<BounceBuffer>>,
    spare_bytes: usize,
    /// The bytes in bounce buffers that are in use.
    pub held: usize,
}

/// The size class that holds `len` bytes, and its size. There are four for each power of two.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let last = len.max(SMALLEST) - 1;
    let shift = last.ilog2() as usize - 2;
    let quarters = (last >> shift) + 1;
    (4 * shift + quarters - 20, quarters << shift)
}

impl BounceBuffers {
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<BounceBuffer> {
        let (class, size) = class_of(len);
        let bounce = match self.spare.get_mut(class).and_then(Vec::pop) {
            Some(bounce) => {
                self.spare_bytes -= size;
                bounce
            }
            None => allocate(size)?,
        };
        self.held += size;
        Ok(bounce)
    }

    #[inline(always)]
    pub fn give_back(&mut self, bounce: BounceBuffer) {
        let (class, size) = class_of(bounce.0.len());
        self.held -= size;
        if self.spare_bytes + size <= SPARE_MAX {
            if self.spare.len() <= class {
                self.spare.resize_with(class + 1, Vec::new);
            }
            self.spare[class].push(bounce);
            self.spare_bytes += size;
        }
    }
}

#[cold]
fn allocate(size: usize) -> Result<BounceBuffer> {
    <[u8]>::new_box_zeroed_with_elems(size).map(BounceBuffer).map_err(|_| Error::OutOfMemory)
}

#[cfg(test)]
mod tests {
    use super::class_of;

    #[test]
    fn a_class_holds_its_lengths_and_wastes_at_most_a_quarter() {
        assert_eq!(class_of(0), (0, 64));
        for len in 65..20_000 {
            let (class, size) = class_of(len);
            assert!((len..=len + len / 4).contains(&size));
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class_of(size + 1).0, class + 1);
        }
    }
}
