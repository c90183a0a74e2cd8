//! Lets one function run under libFuzzer, from `fuzz/`, and on seeded inputs in `cargo test`.

use std::panic::catch_unwind;

use fastrand::Rng;

/// Drives one parser.
pub struct Harness {
    /// Takes any bytes, and panics if the code under test breaks a promise.
    pub run: fn(&[u8]),
    /// Inputs that get far, for a search to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

impl Harness {
    /// Runs the samples, and then `rounds` damaged copies.
    pub fn check(&self, rounds: u64) {
        let samples = (self.samples)();
        let damaged = (0..rounds).map(|seed| damage(&samples, &mut Rng::with_seed(seed)));
        for input in samples.iter().cloned().chain(damaged) {
            let result = catch_unwind(|| (self.run)(&input));
            assert!(result.is_ok(), "it failed on b\"{}\"", input.escape_ascii());
        }
    }
}

fn damage(samples: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = samples[rng.usize(..samples.len())].clone();
    for _ in 0..rng.u8(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..3));
        let other = &samples[rng.usize(..samples.len())];
        match rng.u8(..8) {
            0 => bytes.truncate(start),
            1 | 2 => drop(bytes.splice(start..end, other.iter().copied().skip(rng.usize(..=other.len())).take(8))),
            _ => bytes[start..end].fill(rng.u8(..) >> rng.u8(..8)),
        }
    }
    bytes
}

/// Random bytes.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The samples of a harness that reads its input as choices, so that any bytes get far.
pub fn noises() -> Vec<Vec<u8>> {
    (0..64).map(|seed| noise(seed, 16 << (seed % 8))).collect()
}

/// An input as a series of choices. Past its end, each is the first.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(len.min(self.0.len()));
        taken
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let bytes = self.bytes(N);
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    /// A number below `bound`, from as few bytes as it needs.
    pub fn below(&mut self, bound: usize) -> usize {
        let len = (usize::BITS - (bound - 1).leading_zeros()).div_ceil(8);
        self.bytes(len as usize).iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)) % bound
    }

    /// True for one byte in `count`, and not for zero.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Any number, but mostly one at or beside one of `edges`.
    pub fn near(&mut self, edges: &[u64]) -> u64 {
        match self.below(8) {
            7 => u64::from_le_bytes(self.array()),
            6 => self.pick(edges).wrapping_add(self.byte() as i8 as u64),
            _ => self.pick(edges),
        }
    }
}
