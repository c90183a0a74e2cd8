//! One run of a case: its size, its direction, and buffers that show any stray byte.

use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use selvedge::{Key, Limits, Memory, Message, Part, Place, Region, Rights, Sink};

use super::catalog::{Case, Profile};
use super::{Plan, exit_early};
use crate::pair::{Pair, Role};
use crate::pattern;

/// The zero bytes on each side of a buffer. Buffers of odd size also start at an odd address.
const MARGIN: usize = 16;
/// The seeds that one trial may use.
const SALTS: u64 = 256;

/// A range in the middle of some memory.
pub type Guarded = Part<Memory>;
pub type Scattered = (Guarded, (Vec<u8>, Guarded));

pub struct Trial<'a> {
    pair: &'a Pair,
    pub place: Place,
    /// Whether this side starts the operation under test.
    pub leads: bool,
    pub size: usize,
    /// The same on both sides, and different for each trial. It also serves as a tag.
    pub seed: u64,
}

pub fn run(pair: &Pair, place: Place, plan: &Plan, profile: &Profile, case: Case, number: usize) -> Result<()> {
    let max_size = plan.max_size.0.min(profile.max_size);
    let mut trial = Trial { pair, place, leads: false, size: 0, seed: (number as u64) << 32 };
    let (check, sizes) = match case {
        Case::Sized(check) => (check, agree_on_sizes(pair, max_size)?),
        Case::Once(check) => (check, vec![max_size.min(1 << 20)]),
        Case::ExitEarly(departure) => {
            for size in departure.sizes(max_size) {
                (trial.size, trial.seed) = (size, trial.seed + SALTS);
                exit_early::run(&trial, departure, &plan.placement).with_context(|| format!("{size} bytes"))?;
            }
            return pair.sync();
        }
    };
    for size in sizes {
        for (leader, direction) in [(Role::Client, "client to server"), (Role::Server, "server to client")] {
            (trial.leads, trial.size, trial.seed) = (pair.role == leader, size, trial.seed + SALTS);
            check(&trial).with_context(|| format!("{size} bytes, {direction}"))?;
        }
    }
    pair.sync()
}

/// The sizes on each side of every threshold of the client's link.
fn agree_on_sizes(pair: &Pair, max_size: usize) -> Result<Vec<usize>> {
    if pair.role == Role::Server {
        return pair.hear();
    }
    let Limits { inline, zero_copy, rendezvous, direct, .. } = pair.endpoint.limits(pair.peer).unwrap_or_default();
    let around = |edge: usize| [edge.saturating_sub(1), edge, edge.saturating_add(1)];
    let mut sizes = vec![0, 1, 8, 40, 41, 64, 1000, 20_011, 100_003, max_size.min(1 << 20)];
    sizes.extend([inline, zero_copy, rendezvous, direct].into_iter().flat_map(around));
    sizes.retain(|&size| size <= max_size);
    sizes.sort_unstable();
    sizes.dedup();
    pair.tell(&sizes)?;
    Ok(sizes)
}

impl Deref for Trial<'_> {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        self.pair
    }
}

impl Trial<'_> {
    /// The trial's own payload.
    pub fn payload(&self) -> Vec<u8> {
        pattern::bytes(self.seed, self.size)
    }

    /// A buffer that holds `bytes`.
    pub fn holding(&self, bytes: &[u8]) -> Result<Guarded> {
        let start = MARGIN + bytes.len() % 2;
        let whole = [&[0; MARGIN + 1][..start], bytes, &[0; MARGIN]].concat();
        Ok(Part::new(Memory::from_vec(self.place, whole)?, start..start + bytes.len())?)
    }

    /// A buffer that holds the trial's payload.
    pub fn source(&self) -> Result<Guarded> {
        self.holding(&self.payload())
    }

    /// A buffer of `len` zeros.
    pub fn blank(&self, len: usize) -> Result<Guarded> {
        self.holding(&vec![0; len])
    }

    /// Checks that `buffer` starts with `expected`, and that nothing else in or around it was written.
    pub fn check(&self, buffer: Guarded, expected: &[u8]) -> Result<()> {
        let start = buffer.range().start;
        let whole = buffer.into_inner().to_vec()?;
        let (before, rest) = whole.split_at(start);
        let (got, after) = rest.split_at(expected.len());
        pattern::compare(got, expected)?;
        ensure!([before, after].concat() == vec![0; before.len() + after.len()], "bytes beside the data were changed");
        Ok(())
    }

    /// Checks that `message` is the trial's payload, from the other side.
    pub fn check_message(&self, message: Message<Guarded>) -> Result<()> {
        let Message { header, buffer } = message;
        ensure!((header.from, header.len) == (self.peer, self.size), "the message came with {header:?}");
        self.check(buffer, &self.payload())
    }

    /// Three buffers that hold `bytes` between them. The middle one is always on the host.
    pub fn scatter(&self, bytes: &[u8]) -> Result<Scattered> {
        let [first, second, third] = self.thirds(bytes);
        Ok((self.holding(first)?, (second.to_vec(), self.holding(third)?)))
    }

    pub fn check_scattered(&self, (first, (second, third)): Scattered, expected: &[u8]) -> Result<()> {
        let expected = self.thirds(expected);
        self.check(first, expected[0]).context("first piece")?;
        pattern::compare(&second, expected[1]).context("second piece")?;
        self.check(third, expected[2]).context("third piece")
    }

    /// The two sides cut in different places.
    fn thirds<'b>(&self, bytes: &'b [u8]) -> [&'b [u8]; 3] {
        let (first, rest) = bytes.split_at(bytes.len() / if self.leads { 3 } else { 7 });
        let (second, third) = rest.split_at(rest.len() / 2);
        [first, second, third]
    }

    /// Opens `buffer` to the other side, which must call [`key`](Self::key).
    pub fn offer<B: Sink>(&self, buffer: B, rights: Rights) -> Result<Region<B>> {
        let region = self.endpoint.expose(buffer, rights)?;
        self.tell(&region.key())?;
        Ok(region)
    }

    pub fn key(&self) -> Result<Key> {
        self.hear()
    }
}
