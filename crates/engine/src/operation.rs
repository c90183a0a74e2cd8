//! A send, write, read, atomic or flush, from its acceptance to its outcome.

use selvedge_error::Result;
use selvedge_memory::Buffer;
use selvedge_wire::{Head, LinkId};

use crate::credit::cost;
use crate::peer::Peer;
use crate::{Protocol, frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// In the queue, and nothing has left.
    Queued,
    /// First in the queue, and partly sent.
    Started,
    /// First in the queue, while the peer reads this write from its buffer. Later requests must not pass it.
    Offered,
    /// All sent, and waiting for the peer's verdict.
    Sent,
    /// Waiting for a receive to match it.
    Announced,
    /// Matched, and its bytes go as a stream to the receiver's landing of this number.
    Streaming(u32),
}

/// The bytes that go between a request's head and its buffer. Short ones need no allocation.
pub enum Prefix {
    Short(u8, [u8; Prefix::SHORT]),
    Long(Box<[u8]>),
}

impl Prefix {
    const SHORT: usize = 30;
    pub const EMPTY: Self = Self::Short(0, [0; Self::SHORT]);

    pub fn new(parts: &[&[u8]]) -> Self {
        if parts.iter().map(|part| part.len()).sum::<usize>() > Self::SHORT {
            return Self::Long(parts.concat().into());
        }
        let (mut bytes, mut len) = ([0; Self::SHORT], 0);
        for part in parts {
            selvedge_memory::copy(&mut bytes[len..], part);
            len += part.len();
        }
        Self::Short(len as u8, bytes)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(len, bytes) => &bytes[..usize::from(*len)],
            Self::Long(bytes) => bytes,
        }
    }
}

pub struct Operation<T> {
    /// `None` once the caller has been told that it is done. It must then leave even if the port closes.
    pub token: Option<T>,
    pub link: LinkId,
    pub sequence: u64,
    /// The head of its first frame, without length and id.
    pub head: Head,
    pub prefix: Prefix,
    /// The source of a send or write, or the target of a read or atomic.
    pub buffer: Buffer,
    pub stage: Stage,
    /// The bytes of the prefix that the open frame still has to carry.
    pub prefix_left: usize,
    /// The bytes of the buffer that have moved, and how many must.
    pub moved: usize,
    pub wanted: usize,
    /// How many requests had been sent when it had.
    pub requests: u64,
    pub fence: bool,
    pub protocol: Protocol,
    pub exposed: Option<u64>,
    /// A verdict that came while the link still held the buffer, or our own failure while the peer's is on its way.
    pub verdict: Option<Result<()>>,
}

impl<T> Operation<T> {
    #[inline]
    pub fn new(token: T, head: Head, prefix: Prefix, buffer: Buffer) -> Self {
        Self {
            token: Some(token),
            link: 0,
            sequence: 0,
            head,
            prefix,
            wanted: buffer.len(),
            buffer,
            stage: Stage::Queued,
            prefix_left: 0,
            moved: 0,
            requests: 0,
            fence: false,
            protocol: Protocol::Auto,
            exposed: None,
            verdict: None,
        }
    }

    pub fn awaits_verdict(&self) -> bool {
        self.head.flags & frame::ACK != 0
    }

    /// Whether the buffer is read rather than written.
    pub fn sends_buffer(&self) -> bool {
        matches!(self.head.kind, frame::MESSAGE | frame::WRITE | frame::WRITE_OPEN)
    }

    /// Whether a send or write would, if it left now, leave whole in one frame that the link copies.
    pub fn is_one_put(&self, peer: &Peer) -> bool {
        let len = self.prefix.bytes().len() + self.buffer.len();
        let eager = self.protocol == Protocol::Eager && peer.queue.is_empty() && peer.allowance.bytes >= cost(len);
        len <= peer.limits.inline
            && self.buffer.contiguous().is_some()
            && (self.head.kind == frame::WRITE || self.head.kind == frame::MESSAGE && eager)
    }

    /// The next bytes of an open frame that still lacks `left`.
    #[inline]
    pub fn next_bytes(&self, left: usize) -> &[u8] {
        let prefix = self.prefix.bytes();
        if self.prefix_left > 0 {
            &prefix[prefix.len() - self.prefix_left..]
        } else {
            self.buffer.run(self.moved, left)
        }
    }

    /// Notes that the link took some of the [`next_bytes`](Self::next_bytes).
    #[inline]
    pub fn advance(&mut self, taken: usize) {
        if self.prefix_left > 0 {
            self.prefix_left -= taken;
        } else {
            self.moved += taken;
        }
    }

    /// Replaces the caller's buffer with a copy.
    pub fn own_buffer(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.buffer.read_now(0, self.buffer.len(), &mut bytes)?;
        self.buffer = bytes.into();
        Ok(())
    }
}
