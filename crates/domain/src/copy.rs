//! The copies that move payloads, each chosen from the processor's features.

use std::sync::LazyLock;

/// From this size up, a loop of our own may beat the C library's copy.
const LONG: usize = 2048;

#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has several ways to copy"))]
struct Processor {
    has_vectors: bool,
    /// The C library makes long copies with `rep movsb`, which AMD's processors before Zen 5 run at half the speed of a
    /// vector loop when the target is not in their own cache.
    prefers_vectors: bool,
    /// Whether `rep movsb` moves whole lines, without first reading the target.
    has_fast_strings: bool,
    /// A message this long would push out of the last cache both its own start and everything else.
    uncached_from: usize,
}

static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    let (has_vectors, has_strings, has_slow_strings) =
        (is_x86_feature_detected!("avx"), is_x86_feature_detected!("ermsb"), is_amd_before_zen_5());
    #[cfg(not(target_arch = "x86_64"))]
    let (has_vectors, has_strings, has_slow_strings) = (false, false, false);
    // The figure may be that of all chiplets together, of which a core reaches one.
    let last_cache = cache_size(libc::_SC_LEVEL3_CACHE_SIZE).unwrap_or(usize::MAX).clamp(8 << 20, 32 << 20);
    Processor {
        has_vectors,
        prefers_vectors: has_vectors && has_slow_strings,
        has_fast_strings: has_strings && !has_slow_strings,
        uncached_from: last_cache / 2,
    }
});

#[cfg(target_arch = "x86_64")]
fn is_amd_before_zen_5() -> bool {
    use std::arch::x86_64::__cpuid;
    let family = (__cpuid(1).eax >> 8 & 0xF) + (__cpuid(1).eax >> 20 & 0xFF);
    __cpuid(0).ebx.to_le_bytes() == *b"Auth" && family < 0x1A
}

/// The bytes in the cache that `sysconf` knows by `name`.
pub fn cache_size(name: libc::c_int) -> Option<usize> {
    // SAFETY: it only reads a figure, which is zero or negative if unknown.
    usize::try_from(unsafe { libc::sysconf(name) }).ok().filter(|&size| size > 0)
}

/// The most bytes that [`copy_short`] takes.
pub const SHORT_COPY_MAX: usize = 32;

/// Copies one to two words with two moves that may overlap, if `from` has that many bytes and `to` as many.
#[inline(always)]
fn both_ends<W>(to: &mut [u8], from: &[u8]) -> bool {
    let last = from.len().wrapping_sub(size_of::<W>());
    let fits = last <= size_of::<W>() && to.len() == from.len();
    if fits {
        // SAFETY: both words lie in both slices.
        unsafe {
            let (from, to) = (from.as_ptr(), to.as_mut_ptr());
            to.cast::<W>().write_unaligned(from.cast::<W>().read_unaligned());
            to.add(last).cast::<W>().write_unaligned(from.add(last).cast::<W>().read_unaligned());
        }
    }
    fits
}

/// Copies `from` to the start of `to` without a call, unless it is longer than that or than [`SHORT_COPY_MAX`].
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) -> bool {
    let Some(to) = to.get_mut(..from.len()) else { return false };
    both_ends::<u64>(to, from) || {
        std::hint::cold_path();
        from.is_empty()
            || both_ends::<u32>(to, from)
            || both_ends::<u128>(to, from)
            || both_ends::<u16>(to, from)
            || both_ends::<u8>(to, from)
    }
}

/// Copies `from` to the start of `to`.
///
/// # Panics
/// If `to` is shorter than `from`.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    let to = &mut to[..from.len()];
    if from.len() <= SHORT_COPY_MAX {
        copy_short(to, from);
    } else if from.len() <= 2 * SHORT_COPY_MAX {
        let last = from.len() - SHORT_COPY_MAX;
        to[..SHORT_COPY_MAX].copy_from_slice(&from[..SHORT_COPY_MAX]);
        to[last..][..SHORT_COPY_MAX].copy_from_slice(&from[last..]);
    } else {
        copy_longer(to, from);
    }
}

#[inline(never)]
fn copy_longer(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= LONG && PROCESSOR.prefers_vectors {
        // SAFETY: the processor has the feature.
        return unsafe { by_vectors::<false>(to, from) };
    }
    to.copy_from_slice(from);
}

/// As [`copy`], but past the cache where the processor can. A release store after it publishes the bytes.
pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= 64 && PROCESSOR.has_vectors {
        // SAFETY: the processor has the feature.
        return unsafe { by_vectors::<true>(&mut to[..from.len()], from) };
    }
    #[cfg(target_arch = "aarch64")]
    if from.len() >= 64 {
        return by_pairs(&mut to[..from.len()], from);
    }
    copy(to, from);
}

/// Copies whole lines of the target with non-temporal stores. The slices are equally long, and at least a line.
#[cfg(target_arch = "aarch64")]
fn by_pairs(to: &mut [u8], from: &[u8]) {
    let skipped = to.as_ptr().addr().wrapping_neg() % 64;
    let ((head, to), (first, from)) = (to.split_at_mut(skipped), from.split_at(skipped));
    let ((lines, tail), (sources, last)) = (to.as_chunks_mut::<64>(), from.as_chunks::<64>());
    head.copy_from_slice(first);
    for (line, source) in lines.iter_mut().zip(sources) {
        // SAFETY: it copies one array to the other. Unlike x86's, these stores are ordered by a later release.
        unsafe {
            std::arch::asm!(
                "prfm pldl1strm, [{from}, #1024]",
                "ldp {a:q}, {b:q}, [{from}]",
                "ldp {c:q}, {d:q}, [{from}, #32]",
                "stnp {a:q}, {b:q}, [{to}]",
                "stnp {c:q}, {d:q}, [{to}, #32]",
                from = in(reg) source.as_ptr(),
                to = in(reg) line.as_mut_ptr(),
                a = out(vreg) _, b = out(vreg) _, c = out(vreg) _, d = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
    }
    tail.copy_from_slice(last);
}

/// Copies one piece of a transfer of `whole` bytes.
#[inline]
pub(crate) fn copy_piece(to: &mut [u8], from: &[u8], whole: usize) {
    if from.len() >= LONG && whole >= PROCESSOR.uncached_from { copy_past_cache(to, from) } else { copy(to, from) }
}

/// Copies to an aligned target and stores no byte twice, or says that the processor cannot.
/// The slices are equally long, and whole lines.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn copy_lines(to: &mut [u8], from: &[u8]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if PROCESSOR.has_vectors {
        let long = from.len() >= PROCESSOR.uncached_from;
        if !long && from.len() >= LONG && PROCESSOR.has_fast_strings {
            by_string(to, from);
            return true;
        }
        // SAFETY: the processor has the feature.
        unsafe { if long { by_vectors::<true>(to, from) } else { by_vectors::<false>(to, from) } };
        return true;
    }
    false
}

#[cfg(target_arch = "x86_64")]
fn by_string(to: &mut [u8], from: &[u8]) {
    let to = to[..from.len()].as_mut_ptr();
    // SAFETY: it copies from one slice to the other, which is as long.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rdi") to => _,
            inout("rsi") from.as_ptr() => _,
            inout("rcx") from.len() => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Copies whole lines of the target with aligned stores. The slices are equally long, and at least a line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn by_vectors<const PAST_CACHE: bool>(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    /// The processor's own read-ahead stops at the end of each page.
    const READ_AHEAD: usize = 1024;

    let skipped = to.as_ptr().addr().wrapping_neg() % 64;
    let ((head, to), (first, from)) = (to.split_at_mut(skipped), from.split_at(skipped));
    let ((lines, tail), (sources, last)) = (to.as_chunks_mut::<64>(), from.as_chunks::<64>());
    head.copy_from_slice(first);
    for (line, source) in lines.iter_mut().zip(sources) {
        _mm_prefetch::<_MM_HINT_T0>(source.as_ptr().wrapping_add(READ_AHEAD).cast());
        let (line, source) = (line.as_mut_ptr().cast::<__m256i>(), source.as_ptr().cast::<__m256i>());
        // SAFETY: both halves lie in their arrays, and the target is aligned. A fence follows streaming stores.
        // The others are volatile, or the compiler would turn the loop back into a call of the C library.
        unsafe {
            for (half, value) in [0, 1].map(|half| (line.add(half), _mm256_loadu_si256(source.add(half)))) {
                if PAST_CACHE { _mm256_stream_si256(half, value) } else { half.write_volatile(value) }
            }
        }
    }
    tail.copy_from_slice(last);
    if PAST_CACHE {
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_length_is_copied_and_nothing_more() {
        let from: Vec<u8> = (1..=70).collect();
        for len in 0..from.len() {
            let mut to = [0; 80];
            super::copy(&mut to, &from[..len]);
            assert_eq!(to[..len], from[..len]);
            assert!(to[len..].iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn long_copies_are_exact_at_every_alignment() {
        let from: Vec<u8> = (0..5000u32).map(|at| (at % 251) as u8 + 1).collect();
        for copy in [super::copy, super::copy_past_cache] {
            for (skip, len) in (0..130).flat_map(|skip| [63, 64, 127, 2048, 4099].map(|len| (skip, len))) {
                let (mut to, from) = (vec![0; 5000], &from[skip * 7 % 64..][..len]);
                copy(&mut to[skip..], from);
                assert_eq!(&to[skip..][..len], from);
                assert!(to[..skip].iter().chain(&to[skip + len..]).all(|&byte| byte == 0));
            }
        }
    }
}
