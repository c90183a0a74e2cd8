//! The right to reach a region.

use std::fmt;
use std::str::FromStr;

use selvedge_worker::{Remote, RemoteRange};

use crate::{Error, Result};

/// What a peer needs in order to reach a [`Region`](crate::Region). It prints as `HEX/SIZE`; `{:?}` hides the secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) secret: u64,
    size: u64,
}

/// A range of a peer's region, from [`Key::range`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyRange(pub(crate) RemoteRange);

impl fmt::Debug for KeyRange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("KeyRange").field("offset", &self.0.address).field("len", &self.0.len).finish_non_exhaustive()
    }
}

impl Key {
    /// The length of the stored form.
    pub const LEN: usize = 16;

    pub(crate) fn random(size: usize) -> Result<Self> {
        Ok(Self { secret: selvedge_base::system::random()?, size: size as u64 })
    }

    pub(crate) fn at(self, offset: usize) -> Remote {
        Remote { key: self.secret, address: offset as u64, context: 0 }
    }

    /// The range of `len` bytes at `offset` in the region, for a batch.
    #[inline]
    pub fn range(self, offset: usize, len: usize) -> KeyRange {
        KeyRange(self.at(offset).range(len))
    }

    /// The bytes in the region.
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// The stored form.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        (u128::from(self.size) << 64 | u128::from(self.secret)).to_le_bytes()
    }

    /// Reads the stored form from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let both = u128::from_le_bytes(*bytes.first_chunk().ok_or(Error::Invalid("the key is cut off"))?);
        Ok(Self { secret: both as u64, size: (both >> 64) as u64 })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:016x}/{}", self.secret, self.size)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Key").field("size", &self.size).finish_non_exhaustive()
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (secret, size) = text.trim().split_once('/').filter(|(secret, _)| secret.len() == 16)?;
            Some(Self { secret: u64::from_str_radix(secret, 16).ok()?, size: size.parse().ok()? })
        };
        parse().ok_or(Error::Invalid("a key is 16 hexadecimal digits, a slash and a size"))
    }
}

crate::serde_as_text!(Key);
