//! How outcomes leave the engine.

use selvedge_base::error::{Error, Result};
use selvedge_domain::Rights;
use selvedge_wire::{PeerId, PeerInfo, PortId};

/// The label of a peer that the face has not labelled.
pub const NO_LABEL: u64 = u64::MAX;

/// Takes the engine's outcomes to a queue, a counter, a callback list or a future.
///
/// Calls may come from the service thread. They only record: they never enter the worker or run a user's code.
pub trait Face: Send + 'static {
    /// What the face attaches to an operation.
    type Token: Copy + Send;

    /// What inspection calls the interface.
    const NAME: &str = "";
    /// Whether a peer's goodbye fails the receives that are directed at it, as its death does.
    const GOODBYE_FAILS_RECEIVES: bool = false;
    /// Whether its callers can act on any peer's failure, so that none need be [watched](crate::Engine::watch).
    const WATCHES_EVERY_PEER: bool = false;

    /// A send, write, read, atomic or flush has ended.
    fn sent(&mut self, token: Self::Token, result: Result<()>);

    /// A receive has ended, or one piece of a buffer for many messages has.
    fn received(&mut self, token: Self::Token, message: &Received);

    /// An operation that has no request to carry its failure has failed. Its channel's next flush fails too.
    fn lost(&mut self, _loss: &Loss) {}

    /// The name by which [`Engine::cancel_named`](crate::Engine::cancel_named) finds a receive, and
    /// [`Engine::cancel_queued`](crate::Engine::cancel_queued) an operation.
    fn name_of(_token: &Self::Token) -> u64 {
        0
    }

    /// A peer has finished a write, read or atomic on our memory.
    fn accessed(&mut self, _access: &Access) {}

    /// Whether it must hear of every access through a port, and not only of notices. Then no peer maps a region.
    fn counts_accesses(&mut self, _port: PortId) -> bool {
        false
    }

    /// Whether the devices of local peers may copy to and from regions through a port.
    fn shares_devices(&mut self, _port: PortId) -> bool {
        true
    }

    /// A link to the peer has been made, by either side. This comes before anything that the peer does.
    fn peer_up(&mut self, _event: &PeerEvent) {}

    /// The peer is gone, or was never reached. Its operations have failed already.
    fn peer_down(&mut self, _event: &PeerEvent, _error: Error) {}

    /// How many completions that peers caused nobody has read. They count against the budget for headers.
    fn unread(&self) -> usize {
        0
    }
}

/// Who did something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// The port that the peer belongs to.
    pub port: PortId,
    /// The peer.
    pub peer: PeerId,
    /// The face's own word for the peer, or [`NO_LABEL`].
    pub label: u64,
}

/// The kind of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Work {
    Send,
    Write,
    Read,
    Atomic,
    Flush,
}

impl Work {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Write => "write",
            Self::Read => "read",
            Self::Atomic => "atomic",
            Self::Flush => "flush",
        }
    }
}

/// The failure of an operation that was complete when it was posted.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// The peer that it was for.
    pub source: Source,
    /// What it was.
    pub work: Work,
    /// Why it failed.
    pub error: Error,
}

/// A peer has come or gone.
#[derive(Clone, Copy, Debug)]
pub struct PeerEvent<'a> {
    /// The peer.
    pub source: Source,
    /// What is known of it, if it has been up.
    pub info: Option<&'a PeerInfo>,
    /// What came with the acceptance or rejection of a connection.
    pub data: &'a [u8],
}

/// What a peer did to our memory.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// The peer.
    pub source: Source,
    /// Whether it read, wrote or did both.
    pub rights: Rights,
    /// Whether it was an atomic.
    pub atomic: bool,
    /// The number of bytes.
    pub len: usize,
    /// The address, as the peer named it.
    pub address: u64,
    /// The receive context that it was aimed at.
    pub context: u16,
    /// The word that came with a write.
    pub notice: Option<u64>,
}

/// The outcome of a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Success, truncation, cancellation, or why the message did not arrive.
    pub result: Result<()>,
    /// The sender, unless the receive was cancelled.
    pub source: Option<Source>,
    /// The message's tag.
    pub tag: u64,
    /// The word that came with the message.
    pub data: Option<u64>,
    /// The bytes placed.
    pub len: usize,
    /// The length of the message.
    pub full_len: usize,
    /// Where the message lies in a buffer for many.
    pub offset: usize,
    /// Whether the token is finished. Only a buffer for many messages has pieces that are not the last.
    pub last: bool,
}

impl Received {
    /// A receive that took no message.
    pub const CANCELLED: Self = Self {
        result: Err(Error::Cancelled),
        source: None,
        tag: 0,
        data: None,
        len: 0,
        full_len: 0,
        offset: 0,
        last: true,
    };
}
