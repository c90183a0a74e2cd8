//! The copy of the fast path.

/// Copies `from` to the start of `to`, without a call for up to 32 bytes.
///
/// # Panics
/// If `to` is shorter than `from`.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    /// Covers `N..=2N` bytes with two moves that may overlap.
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..last + N].copy_from_slice(&from[last..]);
    }
    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => both_ends::<8>(to, from),
        0 => {}
        4..8 => both_ends::<4>(to, from),
        17..=32 => both_ends::<16>(to, from),
        _ => to.copy_from_slice(from),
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
}
