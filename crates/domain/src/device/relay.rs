//! Device memory of our own, through which bytes reach a peer that cannot map the memory that they lie in.
//!
//! CUDA's default pool for asynchronous allocations has no handles, and nor has managed memory. An exportable pool must
//! not free what a peer still maps, which rules out keeping the mapping.

use selvedge_base::error::{Error, Result};
use selvedge_base::system::lock;

use super::gpu::Gpu;
use crate::Extent;
use crate::driver::Direction;

const SHORTEST: usize = 2 << 20;
/// The most on one device. Freeing may wait for the program's kernels, so relays are kept.
const TOTAL_MAX: usize = 256 << 20;

/// A device's relays.
#[derive(Default)]
pub(super) struct Relays {
    /// The address and size of each that is not in use.
    idle: Vec<(usize, usize)>,
    total: usize,
}

pub(super) struct Relay {
    gpu: &'static Gpu,
    start: usize,
    size: usize,
    len: usize,
}

impl Relay {
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let mut relays = lock(&gpu.relays);
        let fitting = relays.idle.iter().enumerate().filter(|(_, (_, size))| *size >= len);
        let (start, size) = match fitting.min_by_key(|(_, (_, size))| *size) {
            Some((index, _)) => relays.idle.swap_remove(index),
            None => {
                let size = len.next_power_of_two().max(SHORTEST).min(TOTAL_MAX - relays.total);
                if size < len {
                    return Err(Error::Device("the relays are used up"));
                }
                let start = gpu.context().allocate(size)?;
                relays.total += size;
                (start, size)
            }
        };
        Ok(Self { gpu, start, size, len })
    }

    pub fn extent(&self) -> Extent {
        Extent { start: self.start, len: self.len, place: self.gpu.device.into() }
    }

    /// Copies `sources` into it, end to end, and waits for that.
    ///
    /// # Safety
    /// They lie on its device, and are valid.
    pub unsafe fn fill(&mut self, sources: &[Extent]) -> Result<()> {
        let mut rest = self.extent();
        let copy = |source: &Extent| {
            let target = rest.take(source.len);
            // SAFETY: the caller's promise, and the copy ends here.
            unsafe { self.gpu.copy(Direction::FromDevice, target.start, source.start, target.len) }
        };
        sources.iter().map(copy).collect::<Result<Vec<_>>>()?.iter_mut().try_for_each(|flight| flight.wait())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        lock(&self.gpu.relays).idle.push((self.start, self.size));
    }
}
