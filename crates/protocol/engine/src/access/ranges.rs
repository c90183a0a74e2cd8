//! The ranges of a peer's write or read: how far it has come, and which of them have failed.

use selvedge_base::error::{Error, Result};

use crate::frame::{self, Failed, Listing};
use crate::{Remote, RemoteRange};

enum Shape {
    One { range: [RemoteRange; 1], notice: Option<u64> },
    List(Vec<RemoteRange>, Listing),
}

pub struct Ranges {
    shape: Shape,
    pub context: u16,
    len: usize,
    /// The bytes that have been dealt with, the range that is next, and how many of them are its.
    done: usize,
    index: usize,
    within: usize,
    failed: Failed,
    /// The last failure. A region that has been closed explains the earlier ones too.
    status: Result<()>,
}

impl Ranges {
    pub fn one(remote: Remote, len: usize, notice: Option<u64>) -> Self {
        Self::new(Shape::One { range: [remote.range(len)], notice }, remote.context, len)
    }

    /// Those in the body of a frame.
    pub fn list(body: &[u8], context: u16, listing: Listing) -> Result<Self> {
        let (ranges, len) = frame::ranges_of(body)?;
        Ok(Self::new(Shape::List(ranges, listing), context, len))
    }

    fn new(shape: Shape, context: u16, len: usize) -> Self {
        Self { shape, context, len, done: 0, index: 0, within: 0, failed: Failed::default(), status: Ok(()) }
    }

    #[inline]
    pub fn all(&self) -> &[RemoteRange] {
        match &self.shape {
            Shape::One { range, .. } => range,
            Shape::List(ranges, _) => ranges,
        }
    }

    pub fn listing(&self) -> Option<Listing> {
        if let Shape::List(_, listing) = self.shape { Some(listing) } else { None }
    }

    /// That of a lone range.
    pub fn notice(&self) -> Option<u64> {
        if let Shape::One { notice, .. } = self.shape { notice } else { None }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn done(&self) -> usize {
        self.done
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.len - self.done
    }

    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// The range that is next, and how much of it is done. After the end, it is the last.
    #[inline]
    pub fn current(&self) -> (RemoteRange, usize) {
        (self.all()[self.index], self.within)
    }

    /// What is left of that range.
    #[inline]
    pub fn rest(&self) -> RemoteRange {
        let (range, within) = self.current();
        RemoteRange { key: range.key, address: range.address.wrapping_add(within as u64), len: range.len - within }
    }

    /// The whole ranges after it, up to the first that has failed.
    #[inline]
    pub fn following(&self) -> impl Iterator<Item = RemoteRange> + Clone {
        (self.index + 1..self.all().len()).take_while(|&at| !self.failed.contains(at)).map(|at| self.all()[at])
    }

    #[inline]
    pub fn advance(&mut self, len: usize) {
        (self.done, self.within) = (self.done + len, self.within + len);
        while self.index + 1 < self.all().len() && self.within >= self.all()[self.index].len {
            (self.within, self.index) = (self.within - self.all()[self.index].len, self.index + 1);
        }
    }

    /// Whether the range that is next has failed.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.contains(self.index)
    }

    pub fn fail(&mut self, index: usize, error: Error) {
        self.failed.insert(index);
        self.status = Err(error);
    }

    /// Fails every range that is not done.
    pub fn fail_rest(&mut self, error: Error) {
        for index in self.index..self.all().len() {
            self.fail(index, error);
        }
    }

    pub fn status(&self) -> Result<()> {
        self.status
    }

    /// The ranges that have not failed.
    pub fn succeeded(&self) -> impl Iterator<Item = RemoteRange> {
        (0..self.all().len()).filter(|&at| !self.failed.contains(at)).map(|at| self.all()[at])
    }

    /// The body of its acknowledgement.
    pub fn failures(&self) -> &[u8] {
        let is_told = self.status.is_err() && self.listing() == Some(Listing::Gathered);
        if is_told { zerocopy::IntoBytes::as_bytes(&self.failed) } else { &[] }
    }
}
