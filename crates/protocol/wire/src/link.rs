//! The calls between the engine and its links. A link is a reliable, ordered stream of frames to one peer.

use std::num::NonZeroU64;

use selvedge_base::error::Result;
use selvedge_domain::{Extent, MappedRegion, Registration, RemoteKey, Rights, Room};

use selvedge_base::settings::Path;

use crate::{Copying, Head, Keys, Name, Transfer};

/// Names a link. It is the index of its peer.
pub type LinkId = u32;

/// The sizes at which a link changes protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Payloads up to this size go in one piece. It is at most [`INLINE_MAX`](crate::INLINE_MAX).
    pub inline: usize,
    /// Payloads from this size up go from the user's memory without a copy, on paths that can do that.
    pub zero_copy: usize,
    /// Messages from this size up are announced, and move once they are matched.
    pub rendezvous: usize,
    /// Announced messages from this size up are copied directly, on paths that can do that.
    pub direct: usize,
    /// Whether the peer is on this host.
    pub local: bool,
}

/// Names bytes that a link sends from the caller's memory, and holds until the peer has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loan(pub NonZeroU64);

/// When a link lets go of a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    /// It has, and of every earlier one.
    Returned,
    /// It will if it is asked a few more times.
    Soon,
    /// Its rail must first take the bytes.
    Later,
}

/// Where a direct copy stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulled {
    /// A chunk was copied, and there may be more.
    Some,
    /// Only the peer or a device has work left.
    Waiting,
    /// All bytes are in place.
    All,
    /// The copy is over and nothing touches the buffer. The bytes must come as frames.
    Failed,
}

/// A whole frame that a link lends for a moment.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    /// The link.
    pub link: LinkId,
    /// Its head.
    pub head: &'a Head,
    /// Its payload.
    pub payload: &'a [u8],
    /// Whether it seems to answer a frame of ours, so that no other follows soon.
    pub is_answer: bool,
}

/// The links, as the engine sends on them.
///
/// The unsafe calls let a device or a peer use memory after they return. Whatever else ends that use, so does
/// [revoking](Self::revoke) the link, or hearing that it is down.
pub trait Outbox {
    /// Sends a frame that arrives in one piece, or returns false and sends nothing.
    /// The payload is `first` and then `second`: `head.len` bytes, at most [`WHOLE_MAX`](crate::WHOLE_MAX).
    fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool;

    /// Sends a frame that may arrive in pieces, if the link can copy all of it now. False means that it sent nothing.
    fn put_in_pieces(&mut self, _link: LinkId, _head: &Head, _payload: &[u8]) -> bool {
        false
    }

    /// Starts a frame that may arrive in pieces, and says how many bytes of `part` it took. `None` means busy.
    /// Until `head.len` bytes are taken, the engine sends on this link only by [`extend`](Self::extend) and
    /// [`lend`](Self::lend).
    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Option<usize>;

    /// Continues the open frame, and says how many bytes of `part` it took.
    fn extend(&mut self, link: LinkId, part: &[u8]) -> usize;

    /// As [`extend`](Self::extend), for bytes that the link may go on using until it returns the loan.
    ///
    /// # Safety
    /// The bytes must stay readable until then.
    unsafe fn lend(&mut self, link: LinkId, part: &[u8]) -> (usize, Option<Loan>) {
        (self.extend(link, part), None)
    }

    /// Asks for a loan back. If the peer is slow to acknowledge, or at once if `urgent`, the link keeps a copy.
    fn recall(&mut self, _link: LinkId, _loan: Loan, _urgent: bool) -> Recall {
        Recall::Returned
    }

    /// Whether the peer of a link that has ended may be tried afresh.
    fn may_redial(&self, _link: LinkId) -> bool {
        false
    }

    /// Lets go of the link's rail, on which neither end will send more.
    fn park(&mut self, _link: LinkId) {}

    /// Gets a rail for a parked link. The engine is told later that it has one, or that the peer is down.
    fn wake(&mut self, _link: LinkId) {}

    /// Asks for the link to be made. The engine is told later that the peer is up or down.
    fn dial(&mut self, link: LinkId);

    /// Ends the link, or the dialling of it, once what it has taken has left. The engine is told later that it is down.
    fn hang_up(&mut self, link: LinkId);

    /// Lets the peer copy `bytes` directly, and returns the name under which it may [`pull`](Self::pull) them.
    fn expose(&mut self, _link: LinkId, _bytes: &[u8]) -> Option<Name> {
        None
    }

    /// Maps a region that a local peer has allocated.
    fn map(&mut self, _key: RemoteKey) -> Option<MappedRegion> {
        None
    }

    /// Lets the peer's NICs read `memory`, or write it, if that pays. Returns the name for its transfer.
    ///
    /// # Safety
    /// The memory must stay valid for that until it is [concealed](Self::conceal).
    unsafe fn offer(
        &mut self,
        _link: LinkId,
        _memory: Extent,
        _: Option<&Registration>,
        _writable: bool,
    ) -> Option<Name> {
        None
    }

    /// The keys to what is offered as `name`. There are none once its rail has gone.
    fn keys(&mut self, _link: LinkId, _name: Name) -> Keys {
        Keys::default()
    }

    /// Lets the peer's NICs reach a region until its handle ends.
    ///
    /// # Safety
    /// The memory must stay valid until then, for what the rights allow.
    unsafe fn pin(&mut self, _link: LinkId, _memory: Extent, _: &Registration, _: Rights) -> Option<Keys> {
        None
    }

    /// Says that transfers may follow, so that the first needs nothing of the peer.
    fn prepare_transfers(&mut self, _link: LinkId) {}

    /// Takes a transfer, if the link has NICs that may make it.
    ///
    /// # Safety
    /// Our memory must stay valid until the transfer has an outcome, or the handle of a serving one ends.
    unsafe fn start_transfer(&mut self, _link: LinkId, _: Copying) -> Option<Transfer> {
        None
    }

    /// Gives the NICs what they have room for of the transfers so far. Returns whether that has ended any.
    fn advance_transfers(&mut self, _link: LinkId) -> bool {
        false
    }

    /// Undoes [`expose`](Self::expose) or [`offer`](Self::offer).
    fn conceal(&mut self, _link: LinkId, _name: Name) {}

    /// Opens a direct copy of `len` bytes from the peer, and returns the ticket with which the peer may help.
    /// A link has one such copy at a time, which ends when [`pull`](Self::pull) says so.
    /// In an exchange, a long message is on its way to the peer too.
    ///
    /// # Safety
    /// The target whose address the peer is told must stay writable until the copy ends.
    unsafe fn grant(&mut self, _link: LinkId, _len: usize, _is_exchange: bool) -> Option<u64> {
        None
    }

    /// Copies one chunk of the open direct copy from what the peer exposed as `from`.
    fn pull(&mut self, _link: LinkId, _to: &mut [u8], _from: Name) -> Pulled {
        Pulled::Failed
    }

    /// Copies one chunk of a direct copy that the peer granted, to its address `to`. False means that none is left.
    ///
    /// # Safety
    /// The ticket and the address must be those that the peer sent, since it may be this very process.
    unsafe fn push(&mut self, _link: LinkId, _ticket: u64, _from: &[u8], _to: u64) -> bool {
        false
    }

    /// Returns every loan, and ends the transfers and direct copies so far, both ways. When it returns, the peer writes
    /// nothing more for what was granted, and trusts nothing that it reads of what was exposed or offered. Later ones
    /// work as usual.
    fn revoke(&mut self, _link: LinkId) {}

    /// Whether the peer has revoked `name`, so that it may have reused memory that a device has just copied from.
    fn is_revoked(&mut self, _link: LinkId, _name: Name) -> bool {
        false
    }
}

/// The engine, as links deliver to it. After an error a link delivers nothing more, and reports the peer down.
pub trait Inbox {
    /// A link has a rail, its first or another. This comes before the rail's first frame.
    fn rail_up(&mut self, _link: LinkId, _path: Path, _limits: Limits) {}

    /// A frame has arrived, with all its payload or the first piece.
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()>;

    /// As [`frame`](Self::frame). True means that later frames had better wait for the next poll, if they can.
    #[inline(always)]
    fn frame_or_pause(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<bool> {
        self.frame(link, head, part).map(|()| false)
    }

    /// The next piece of the open frame has arrived.
    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()>;

    /// Lets `fill` place the next bytes of the open frame where they belong, and say how many it placed.
    /// Returns false, without calling `fill`, if they must come through [`more`](Self::more).
    fn land(&mut self, _link: LinkId, _fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        false
    }
}
