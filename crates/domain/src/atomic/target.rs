//! Keeps the update of each element atomic, wherever the element lies.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use selvedge_base::error::{Error, Result};
use selvedge_base::system::{PerProcess, lock};

use super::{Atomic, AtomicOp, Datatype};
use crate::Buffer;

const LARGEST_ELEMENT: usize = 32;

/// For elements that the processor cannot update at once, by address. Domain may overlap, so these are not theirs.
static STRIPES: PerProcess<[Mutex<()>; 32]> = PerProcess::new();

/// Held from the moment a device's elements are read until they are back.
static STAGED: PerProcess<Mutex<()>> = PerProcess::new();

/// Element `index` of `bytes`, or nothing if the operation has no such input.
#[inline]
fn nth(bytes: &[u8], index: usize, size: usize) -> &[u8] {
    bytes.get(index * size..(index + 1) * size).unwrap_or_default()
}

impl Atomic {
    /// Updates every element of `target`. The inputs have passed [`check`](Self::check).
    #[inline]
    pub(crate) fn apply(
        self,
        target: &mut Buffer,
        operand: &[u8],
        compare: &[u8],
        mut fetched: Option<&mut Vec<u8>>,
    ) -> Result<()> {
        // One aligned integer, and an operation that the processor has, make one instruction.
        macro_rules! at_once {
            ($atomic:ty, $word:ty) => {
                if let Some(bytes) = target.contiguous_mut().filter(|bytes| bytes.len() == size_of::<$word>())
                    && bytes.as_ptr().cast::<$atomic>().is_aligned()
                {
                    // SAFETY: the element is aligned, and other workers update it atomically too.
                    let cell = unsafe { <$atomic>::from_ptr(bytes.as_mut_ptr().cast()) };
                    let word = |bytes: &[u8]| bytes.try_into().map_or(0, <$word>::from_ne_bytes);
                    let before = match self.op {
                        AtomicOp::Sum => Some(cell.fetch_add(word(operand), SeqCst)),
                        AtomicOp::Difference => Some(cell.fetch_sub(word(operand), SeqCst)),
                        AtomicOp::Read => Some(cell.load(SeqCst)),
                        AtomicOp::Write => Some(cell.swap(word(operand), SeqCst)),
                        AtomicOp::SwapIfEqual => Some(
                            cell.compare_exchange(word(compare), word(operand), SeqCst, SeqCst).unwrap_or_else(|it| it),
                        ),
                        _ => None,
                    };
                    if let Some(before) = before {
                        if let Some(fetched) = &mut fetched {
                            fetched.extend_from_slice(&before.to_ne_bytes());
                        }
                        return Ok(());
                    }
                }
            };
        }
        match self.datatype {
            Datatype::I64 | Datatype::U64 => at_once!(AtomicU64, u64),
            Datatype::I32 | Datatype::U32 => at_once!(AtomicU32, u32),
            _ => {}
        }
        self.apply_each(target, operand, compare, fetched)
    }

    fn apply_each(
        self,
        target: &mut Buffer,
        operand: &[u8],
        compare: &[u8],
        mut fetched: Option<&mut Vec<u8>>,
    ) -> Result<()> {
        let (size, combine) = (self.size(), self.arithmetic());
        let update = |index, element: &mut [u8]| {
            combine(self.op, element, nth(operand, index, size), nth(compare, index, size));
        };
        if let Some(fetched) = &mut fetched {
            fetched.try_reserve(target.len()).map_err(|_| Error::OutOfMemory)?;
        }
        if target.as_staged().is_some() {
            return update_staged(target, size, &update, fetched);
        }
        for index in 0..target.len() / size {
            let mut before = [0; LARGEST_ELEMENT];
            update_host(target, index * size, &mut before[..size], |element| update(index, element));
            if let Some(fetched) = &mut fetched {
                fetched.extend_from_slice(&before[..size]);
            }
        }
        Ok(())
    }
}

/// Updates the element at `offset`, and leaves its old value in `before`. An unchanged element is not written.
#[inline]
fn update_host(target: &mut Buffer, offset: usize, before: &mut [u8], update: impl Fn(&mut [u8])) {
    let size = before.len();
    let run = target.run_mut(offset);
    let (start, whole) = (run.as_mut_ptr(), run.len() >= size);
    macro_rules! exchange {
        ($atomic:ty, $word:ty) => {{
            // SAFETY: the element is aligned and lies in the target, and other workers update it in the same way.
            let cell = unsafe { <$atomic>::from_ptr(start.cast()) };
            let (Ok(old) | Err(old)) = cell.try_update(SeqCst, SeqCst, |old| {
                let mut element = old.to_ne_bytes();
                update(&mut element);
                Some(<$word>::from_ne_bytes(element)).filter(|&new| new != old)
            });
            before.copy_from_slice(&old.to_ne_bytes());
        }};
    }
    match (size, whole && start.addr() & (size - 1) == 0) {
        (8, true) => exchange!(AtomicU64, u64),
        (4, true) => exchange!(AtomicU32, u32),
        (2, true) => exchange!(AtomicU16, u16),
        (1, true) => exchange!(AtomicU8, u8),
        _ => update_locked(target, offset, before, &update),
    }
}

fn update_locked(target: &mut Buffer, offset: usize, before: &mut [u8], update: &dyn Fn(&mut [u8])) {
    let stripe = target.run(offset, 1).as_ptr().addr() / LARGEST_ELEMENT % STRIPES.get().len();
    let _held = lock(&STRIPES.get()[stripe]);
    let mut done = 0;
    while done < before.len() {
        let run = target.run(offset + done, before.len() - done);
        before[done..][..run.len()].copy_from_slice(run);
        done += run.len();
    }
    let after = &mut [0; LARGEST_ELEMENT][..before.len()];
    after.copy_from_slice(before);
    update(after);
    if after != before {
        target.write(offset, after);
    }
}

#[cold]
fn update_staged(
    target: &mut Buffer,
    size: usize,
    update: &dyn Fn(usize, &mut [u8]),
    fetched: Option<&mut Vec<u8>>,
) -> Result<()> {
    let _held = lock(STAGED.get());
    let mut before = Vec::new();
    target.read_now(0, target.len(), &mut before)?;
    let mut after = before.clone();
    after.chunks_exact_mut(size).enumerate().for_each(|(index, element)| update(index, element));
    if after != before {
        target.write(0, &after);
        target.settle_now()?;
    }
    if let Some(fetched) = fetched {
        fetched.append(&mut before);
    }
    Ok(())
}
