//! A frame's head as packets carry it. Each field takes only the bytes that its value needs.
//!
//! The kind and the flags come first, and then a byte with two bits for the width of each field.

use selvedge_wire::Head;

/// For the length with the context above it, the id, and the two words.
const WIDTHS: [[usize; 4]; 4] = [[1, 2, 3, 5], [0, 1, 2, 4], [0, 2, 4, 8], [0, 2, 4, 8]];
const LEN_BITS: u32 = 24;

pub(crate) struct ShortHead {
    bytes: [u8; Self::ROOM],
    len: usize,
}

impl ShortHead {
    /// The longest, with room to store the last field as a whole word.
    pub const ROOM: usize = 32;

    #[inline]
    pub fn new(head: &Head) -> Self {
        let mut bytes = [0; _];
        Self { len: Self::write(head, &mut bytes), bytes }
    }

    /// Starts `bytes` with one, and says how long it is. The bytes after it may change too.
    #[inline(always)]
    pub fn write(head: &Head, bytes: &mut [u8; Self::ROOM]) -> usize {
        let (mut len, mut codes) = (3, 0);
        let sized = u64::from(head.len) | u64::from(head.context) << LEN_BITS;
        for (index, value) in [sized, head.id.into(), head.words[0], head.words[1]].into_iter().enumerate() {
            let exceeds = |code: usize| usize::from(value >> (8 * WIDTHS[index][code]) != 0);
            let code = if exceeds(0) == 0 { 0 } else { 1 + exceeds(1) + exceeds(2) };
            codes |= (code as u8) << (2 * index);
            bytes[len..][..8].copy_from_slice(&value.to_le_bytes());
            len += WIDTHS[index][code];
        }
        (bytes[0], bytes[1], bytes[2]) = (head.kind, head.flags, codes);
        len
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// The head with which `bytes` start, and what follows it.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<(Head, &[u8])> {
        let (&[kind, flags, codes], mut rest) = bytes.split_first_chunk()?;
        let mut values = [0; 4];
        for (index, value) in values.iter_mut().enumerate() {
            let field = rest.split_off(..WIDTHS[index][usize::from(codes >> (2 * index) & 3)])?;
            *value = field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        }
        let [sized, id, first, second] = values;
        let (len, context) = (sized as u32 & ((1 << LEN_BITS) - 1), (sized >> LEN_BITS) as u16);
        Some((Head { link: 0, kind, flags, context, len, id: id as u32, words: [first, second] }, rest))
    }
}

#[cfg(test)]
mod tests {
    use selvedge_wire::FRAME_MAX;

    use super::*;

    #[test]
    fn every_width_comes_back_and_a_cut_head_does_not() {
        for bits in 0..=64 {
            let value = u64::MAX.checked_shr(bits).unwrap_or(0);
            let (len, context) = ((value as usize).min(FRAME_MAX) as u32, (value >> 40) as u16);
            let head = Head { link: 0, kind: 7, flags: 9, context, len, id: value as u32, words: [value, !value] };
            let short = ShortHead::new(&head);
            assert_eq!(ShortHead::read(&[short.bytes(), &[5]].concat()), Some((head, &[5][..])));
            assert!((0..short.len).all(|len| ShortHead::read(&short.bytes[..len]).is_none()));
        }
    }

    #[test]
    fn eight_bytes_with_any_tag_and_data_fit_in_32() {
        let head = Head { kind: 1, len: 8, id: u32::MAX, words: [u64::MAX; 2], ..Head::default() };
        assert_eq!(ShortHead::new(&head).len + 8, 32);
    }
}
