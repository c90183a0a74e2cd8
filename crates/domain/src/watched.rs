//! Puts and gets: copies to and from memory that its owner may be using meanwhile.
//!
//! An ordinary copy covers odd lengths with stores that overlap. The second of those could undo what the owner did on
//! seeing the first, such as resetting a flag.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};
use std::{ptr, slice};

/// The longest put or get that is one access, if it is aligned.
pub const WORD_MAX: usize = 8;
const LINE: usize = 64;

/// Copies `len` bytes, and stores none of them twice. An aligned word of 1, 2, 4 or 8 bytes is one store.
/// Whoever sees any of it also sees what this thread wrote before.
///
/// # Safety
/// As [`ptr::copy`].
#[inline(always)]
pub unsafe fn put(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if !put_word(from, to, len) {
            put_apart(from, to, len);
        }
    }
}

/// As [`put`], if the target is an aligned word. Says whether it is.
///
/// # Safety
/// As [`ptr::copy`].
#[inline(always)]
pub unsafe fn put_word(from: *const u8, to: *mut u8, len: usize) -> bool {
    fence(Release);
    // SAFETY: the caller's promise.
    is_word(to, len).then(|| unsafe { store_word(from, to, len) }).is_some()
}

/// Copies `len` bytes. An aligned word of 1, 2, 4 or 8 bytes is one load. Later reads come after it.
///
/// # Safety
/// As [`ptr::copy`].
#[inline(always)]
pub unsafe fn get(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and a word is aligned.
    unsafe {
        match len {
            _ if !is_word(from, len) => ptr::copy(from, to, len),
            8 => to.cast::<u64>().write_unaligned(from.cast::<u64>().read_volatile()),
            4 => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_volatile()),
            2 => to.cast::<u16>().write_unaligned(from.cast::<u16>().read_volatile()),
            _ => to.write(from.read_volatile()),
        }
    }
    fence(Acquire);
}

#[inline(always)]
fn is_word(at: *const u8, len: usize) -> bool {
    matches!(len, 1 | 2 | 4 | 8) && at.addr() & (len - 1) == 0
}

/// # Safety
/// As [`ptr::copy`], and the target is a word.
#[inline(always)]
unsafe fn store_word(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            8 => AtomicU64::from_ptr(to.cast()).store(from.cast::<u64>().read_unaligned(), Relaxed),
            4 => AtomicU32::from_ptr(to.cast()).store(from.cast::<u32>().read_unaligned(), Relaxed),
            2 => AtomicU16::from_ptr(to.cast()).store(from.cast::<u16>().read_unaligned(), Relaxed),
            _ => AtomicU8::from_ptr(to).store(from.read(), Relaxed),
        }
    }
}

/// # Safety
/// As [`ptr::copy`].
#[inline(never)]
unsafe fn put_apart(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. The three parts lie end to end, and the slices do not overlap.
    unsafe {
        if from.addr().abs_diff(to.addr()) < len {
            std::hint::cold_path();
            return put_apart(slice::from_raw_parts(from, len).to_vec().as_ptr(), to, len);
        } else if len < 2 * LINE {
            return by_words(from, to, len);
        }
        let head = to.addr().wrapping_neg() % LINE;
        let lines = (len - head) / LINE * LINE;
        by_words(from, to, head);
        let (from, to) = (from.add(head), to.add(head));
        if !crate::copy::copy_lines(slice::from_raw_parts_mut(to, lines), slice::from_raw_parts(from, lines)) {
            for at in (0..lines).step_by(size_of::<u128>()) {
                to.add(at).cast::<u128>().write_volatile(from.add(at).cast::<u128>().read_unaligned());
            }
        }
        by_words(from.add(lines), to.add(lines), len - head - lines);
    }
}

/// Stores the longest aligned words that fit, from the lowest address up.
///
/// # Safety
/// As [`ptr::copy_nonoverlapping`].
#[inline]
unsafe fn by_words(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Each word below lies in the range, and is aligned.
    let store = |at: &mut usize, size| unsafe {
        store_word(from.add(*at), to.add(*at), size);
        *at += size;
    };
    let mut at = 0;
    for size in [1, 2, 4] {
        if (to.addr() + at) & size != 0 && len - at >= size {
            store(&mut at, size);
        }
    }
    while len - at >= WORD_MAX {
        store(&mut at, WORD_MAX);
    }
    for size in [4, 2, 1] {
        if len - at >= size {
            store(&mut at, size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_is_exact_even_with_overlap() {
        let start: Vec<u8> = (0..1000u32).map(|at| (at % 251) as u8).collect();
        for copy in [put, get] {
            for (to, len) in (300..370).flat_map(|to| (0..20).chain([63, 127, 128, 259]).map(move |len| (to, len))) {
                for from in [0, 3, 296, 372] {
                    let (mut bytes, mut expected) = (start.clone(), start.clone());
                    expected.copy_within(from..from + len, to);
                    let base = bytes.as_mut_ptr();
                    // SAFETY: both ranges lie in the vector.
                    unsafe { copy(base.add(from), base.add(to), len) };
                    assert!(bytes == expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
