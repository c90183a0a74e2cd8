//! How to send, and what to receive.

use selvedge_worker::{Envelope, How, Pattern};

use crate::{Endpoint, Level, Peer, Protocol, Result};

/// The less common choices for [`Endpoint::send_with`] and [`Endpoint::write_with`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    tag: Option<u64>,
    pub(crate) data: Option<u64>,
    level: Option<Level>,
    protocol: Protocol,
    fence: bool,
}

impl Options {
    /// The choices of a plain send or write.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a message tagged. Only tagged receives match it. A write has no tag.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Adds a word for the peer, who finds it in a [`Header`](crate::Header) or a [`Notice`](crate::Notice).
    #[inline]
    pub fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Says how far the bytes must get before the operation ends.
    /// The default is [`Level::Inject`] for a message and [`Level::Delivery`] for a write.
    #[inline]
    pub fn level(self, level: Level) -> Self {
        Self { level: Some(level), ..self }
    }

    /// Asks for a protocol, whatever the size. The endpoint may overrule it.
    #[inline]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Starts the operation only once all earlier ones to the peer have ended.
    #[inline]
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }

    #[inline]
    pub(crate) fn envelope(self) -> Envelope {
        Envelope { data: self.data, ..self.tag.map_or(Envelope::plain(), Envelope::tagged) }
    }

    #[inline]
    pub(crate) fn how(self, default: Level) -> How {
        let level = self.level.unwrap_or(default);
        How { level, fence: self.fence, protocol: self.protocol, queue: true, ..How::default() }
    }

    /// Whether the operation is over once its bytes are in the link.
    #[inline]
    pub(crate) fn allows_fast_path(self, default: Level) -> bool {
        matches!((self.level.unwrap_or(default), self.protocol), (Level::Inject, Protocol::Auto | Protocol::Eager))
            && !self.fence
    }
}

/// Which messages a receive matches.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Filter {
    tag: Option<u64>,
    ignore: u64,
    from: Option<Peer>,
}

impl Filter {
    /// Messages without a tag.
    #[inline]
    pub fn plain() -> Self {
        Self { tag: None, ignore: 0, from: None }
    }

    /// Messages with this tag.
    #[inline]
    pub fn tagged(tag: u64) -> Self {
        Self { tag: Some(tag), ..Self::plain() }
    }

    /// Lets the tag differ in these bits. `!0` matches every tag.
    #[inline]
    pub fn ignore(self, bits: u64) -> Self {
        Self { ignore: bits, ..self }
    }

    /// Only messages from `peer`. Once it is gone and no message of its matches, the receive fails with the cause.
    #[inline]
    pub fn from(self, peer: Peer) -> Self {
        Self { from: Some(peer), ..self }
    }

    #[inline]
    pub(crate) fn pattern(self, endpoint: &Endpoint) -> Result<Pattern> {
        let from = self.from.map(|peer| endpoint.id_of(peer)).transpose()?;
        Ok(Pattern { from, ..self.tag.map_or(Pattern::plain(), |tag| Pattern::tagged(tag, self.ignore)) })
    }
}
