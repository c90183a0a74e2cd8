//! Payloads that a receiver can check from a seed.

use std::sync::LazyLock;

use anyhow::{Result, bail};

/// A prime, so that bytes which land a power of two away from their place differ from those that belong there.
const PERIOD: usize = 65521;

/// Random bytes, none of them zero, so that a byte which never arrives is noticed.
static TILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    // The generator is spelt out because every build on every host must make the same bytes.
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| ((state >> 56) as u8).max(1)).take(PERIOD).collect()
});

/// The `len` bytes of the payload that `seed` stands for.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    let mut start = (seed % PERIOD as u64) as usize * 251 % PERIOD;
    while bytes.len() < len {
        bytes.extend_from_slice(&TILE[start..PERIOD.min(start + len - bytes.len())]);
        start = 0;
    }
    bytes
}

/// Checks that `got` is the start of the payload of `seed`.
pub fn verify(seed: u64, got: &[u8]) -> Result<()> {
    compare(got, &bytes(seed, got.len()))
}

/// Names the first byte that differs.
pub fn compare(got: &[u8], expected: &[u8]) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    let mut wrong = got.iter().zip(expected).enumerate().filter(|(_, (got, expected))| got != expected);
    match wrong.next() {
        Some((at, (got, expected))) => {
            bail!("wrong data: byte {at} is {got:#04x}, not {expected:#04x}, and {} more differ", wrong.count())
        }
        None => bail!("wrong data: {} bytes, not {}", got.len(), expected.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_of_every_kind_is_noticed() {
        let good = bytes(7, 200_000);
        verify(7, &good).unwrap();
        assert!(verify(8, &good).is_err(), "another message");
        assert!(verify(7, &good[4096..]).is_err(), "shifted");
        for at in [0, PERIOD, 199_999] {
            let mut holed = good.clone();
            holed[at] = 0;
            assert!(verify(7, &holed).unwrap_err().to_string().contains(&format!("byte {at} is 0x00")));
        }
    }
}
