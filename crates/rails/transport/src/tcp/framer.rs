//! Cuts a rail's stream into frames.

use selvedge_base::error::{Error, Result};
use selvedge_wire::replay::{OWN, padding};
use selvedge_wire::{FRAME_MAX, HEAD_LEN, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::FromBytes;

use crate::Traffic;

/// After a payload this long, one of the next few is likely to be long too.
const LONG: usize = 32 << 10;
const NEXT_FEW: u8 = 4;

/// Where a delivery goes, and what counts it.
pub struct Target<'a, I> {
    pub link: LinkId,
    pub inbox: I,
    pub traffic: &'a mut Traffic,
}

#[derive(Default)]
pub struct Framer {
    /// The start of a short frame, or of a long one's head.
    partial: Vec<u8>,
    /// The payload that the open frame still lacks, and the padding that follows.
    left: usize,
    skip: usize,
    /// Within how many frames a long one is expected.
    long_within: u8,
}

/// How much of a frame must have come before it is delivered, as far as its first `bytes` tell.
#[inline]
fn first_part(bytes: &[u8]) -> Result<usize> {
    let Ok((head, _)) = Head::read_from_prefix(bytes) else { return Ok(HEAD_LEN) };
    match head.len as usize {
        len if len > FRAME_MAX => Err(Error::Malformed("a frame has the wrong length")),
        len => Ok(HEAD_LEN + padding(len).0 + if len <= WHOLE_MAX { len } else { 0 }),
    }
}

impl Framer {
    /// The payload that the open frame still lacks.
    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// If a long payload is about to come: the bytes that are known to lie before it.
    #[inline]
    pub fn before_long(&self) -> Option<usize> {
        let lacking = || first_part(&self.partial).unwrap_or(0).saturating_sub(self.partial.len());
        (self.long_within > 0).then(|| self.left + lacking())
    }

    /// Notes that some of that payload has gone straight to its place.
    #[inline]
    pub fn note_landed(&mut self, len: usize, to: &mut Target<impl Inbox>) {
        self.left -= len;
        to.traffic.received(false, len);
    }

    /// Takes the next bytes of the stream.
    #[inline]
    pub fn feed(&mut self, mut bytes: &[u8], to: &mut Target<impl Inbox>) -> Result<()> {
        if !self.partial.is_empty() {
            self.finish_partial(&mut bytes, to)?;
        }
        if self.left > 0 && !bytes.is_empty() {
            let part = self.take_payload(&mut bytes);
            to.traffic.received(false, part.len());
            to.inbox.more(to.link, part)?;
        }
        while !bytes.is_empty() {
            let skipped = self.skip.min(bytes.len());
            (self.skip, bytes) = (self.skip - skipped, &bytes[skipped..]);
            if bytes.len() < first_part(bytes)? {
                self.partial.extend_from_slice(bytes);
                break;
            }
            self.deliver(&mut bytes, to)?;
        }
        Ok(())
    }

    fn finish_partial(&mut self, bytes: &mut &[u8], to: &mut Target<impl Inbox>) -> Result<()> {
        while let lacking @ 1.. = first_part(&self.partial)? - self.partial.len() {
            if bytes.is_empty() {
                return Ok(());
            }
            let part;
            (part, *bytes) = bytes.split_at(bytes.len().min(lacking));
            self.partial.extend_from_slice(part);
        }
        let partial = std::mem::take(&mut self.partial);
        let result = self.deliver(&mut &partial[..], to);
        self.partial = partial;
        self.partial.clear();
        result
    }

    /// Delivers the frame whose [`first_part`] is at the start of `bytes`.
    #[inline]
    fn deliver(&mut self, bytes: &mut &[u8], to: &mut Target<impl Inbox>) -> Result<()> {
        let (head, _) = Head::read_from_prefix(bytes).expect("the first part holds the head");
        let len = head.len as usize;
        let (before, after) = padding(len);
        *bytes = &bytes[HEAD_LEN + before..];
        (self.left, self.skip) = (len, after);
        self.long_within = if len >= LONG { NEXT_FEW } else { self.long_within.saturating_sub(1) };
        let part = self.take_payload(bytes);
        to.traffic.received(head.kind != OWN, part.len());
        to.inbox.frame(to.link, &head, part)
    }

    #[inline]
    fn take_payload<'a>(&mut self, bytes: &mut &'a [u8]) -> &'a [u8] {
        let part;
        (part, *bytes) = bytes.split_at(bytes.len().min(self.left));
        self.left -= part.len();
        part
    }
}
