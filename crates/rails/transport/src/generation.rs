//! Names for exposed memory, which a revocation makes stale. A name is an address, with a generation above it.

const ADDRESS_BITS: u32 = 48;
/// No name has this generation. A link that reaches it exposes nothing more, so that no stale name passes again.
const LAST: u32 = (1 << (u64::BITS - ADDRESS_BITS)) - 1;

#[derive(Default)]
pub struct Generation {
    number: u32,
    /// Whether any name has it.
    used: bool,
}

impl Generation {
    /// A name that is never current.
    pub const STALE: u64 = 0;
    /// A name for `bytes`. It is never zero.
    pub fn name(&mut self, bytes: &[u8]) -> Option<u64> {
        let address = bytes.as_ptr().expose_provenance() as u64;
        if self.number == LAST || address >> ADDRESS_BITS != 0 {
            return None;
        }
        self.used = true;
        Some(u64::from(self.number + 1) << ADDRESS_BITS | address)
    }

    /// Makes every name so far stale, and returns the new number.
    pub fn advance(&mut self) -> u32 {
        self.number += u32::from(std::mem::take(&mut self.used));
        self.number
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether `name` is of the generation with this `number`.
    pub fn is_current(name: u64, number: u32) -> bool {
        name >> ADDRESS_BITS == u64::from(number) + 1
    }

    pub fn address(name: u64) -> u64 {
        name & ((1 << ADDRESS_BITS) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_name_never_passes_again() {
        let (mut generation, mut count) = (Generation::default(), 1);
        let first = generation.name(&[]).unwrap();
        while !Generation::is_current(first, generation.advance())
            && let Some(name) = generation.name(&[])
        {
            assert!(Generation::is_current(name, generation.number()));
            count += 1;
        }
        assert_eq!(count, LAST);
        assert!(!Generation::is_current(first, generation.advance()) && !Generation::is_current(0, LAST));
    }
}
