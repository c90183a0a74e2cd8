//! A send, write, read, atomic or flush, from its acceptance to its outcome.

mod cursor;
mod gathering;
mod lending;
mod route;

use selvedge_base::error::Result;
use selvedge_domain::Buffer;
use selvedge_wire::{LinkId, Outbox};
use zerocopy::IntoBytes;

use crate::collections::slab::Slab;
use crate::frame::{Ack, Frame, MessageHead, Origin, Update};
use crate::ids::{MatchedId, OperationId, WireId};
use crate::machine::{Machine, Transitions};
use crate::send::channel::Membership;
use crate::send::list::List;
use crate::{Completion, Protocol, Remote, Work, frame};

pub use cursor::Cursor;
pub use gathering::Gathering;
pub use lending::Lending;
pub use route::{Pull, Route};

/// The shortest run of a long transfer that is worth a loan.
pub const LENT_RUN_MIN: usize = 2048;

pub type Operations<T> = Slab<OperationId, Operation<T>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// In the queue, and nothing has left.
    #[default]
    Queued,
    /// First in the queue, and partly sent.
    Started,
    /// First in the queue, while the peer reads this write from its buffer. Later requests must not pass it.
    Offered,
    /// Our NICs move its bytes.
    OneSided,
    /// All sent, and waiting for the peer's acknowledgement.
    Sent,
    /// Waiting for a receive to match it.
    Announced,
    /// Matched, and the receiver is copying it directly.
    Shared,
    /// Matched, and its bytes go as a stream to the receiver's matched receive of this number.
    Streaming(WireId<MatchedId>),
    /// Over, but the link still holds its buffer.
    Returning,
}

impl Transitions for Stage {
    /// An operation may also end in any stage.
    fn may_become(self, next: Self) -> bool {
        use Stage::{Announced, Offered, OneSided, Queued, Returning, Sent, Shared, Started, Streaming};
        match self {
            Queued => matches!(next, Started | Offered | Announced | OneSided),
            OneSided => matches!(next, Queued | Sent),
            // The peer's NIC or device could not read it, so it goes as frames.
            Offered => matches!(next, Started),
            Announced => matches!(next, Shared | Streaming(_)),
            Shared => matches!(next, Streaming(_)),
            Started | Streaming(_) => matches!(next, Sent | Returning),
            Sent => matches!(next, Returning),
            Returning => false,
        }
    }
}

/// What an operation asks of the peer.
#[derive(Clone, Copy)]
pub enum Request {
    Message(MessageHead),
    /// In one frame.
    Write {
        remote: Remote,
    },
    OpenWrite {
        remote: Remote,
        notice: Option<u64>,
    },
    Read {
        remote: Remote,
    },
    /// Each of these has a [`List`].
    WriteList,
    ReadList,
    Atomic {
        remote: Remote,
        update: Update,
    },
    Ping,
}

/// What an operation waits for before it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    None,
    /// The answers to earlier requests, unless they wait for a receive.
    Answers,
    /// Those, and the sends that a receive has matched.
    Everything,
}

/// The bytes that a request carries beside its buffer: a header, or an atomic's inputs.
/// Short ones need no allocation.
pub enum Prefix {
    Short(u8, [u8; Prefix::INLINE]),
    Long(Box<[u8]>),
}

impl Prefix {
    const INLINE: usize = 30;
    pub const EMPTY: Self = Self::Short(0, [0; Self::INLINE]);

    pub fn new(parts: &[&[u8]]) -> Self {
        if parts.iter().map(|part| part.len()).sum::<usize>() > Self::INLINE {
            return Self::Long(parts.concat().into());
        }
        let (mut bytes, mut len) = ([0; Self::INLINE], 0);
        for part in parts {
            selvedge_domain::copy(&mut bytes[len..], part);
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
    pub completion: Completion<T>,
    /// `None` once its outcome is reported, and for a fence's ping.
    pub membership: Option<Membership>,
    /// Whether it was ended early. It then has no buffer.
    pub aborted: bool,
    /// What it has taken from the budget for copies.
    pub copied: usize,
    pub link: LinkId,
    pub sequence: u64,
    pub request: Request,
    pub ack: Ack,
    pub prefix: Prefix,
    pub list: Option<Box<List<T>>>,
    pub gathering: Gathering,
    /// The source of a send or write, or the target of a read or atomic.
    pub buffer: Buffer,
    /// Only [`Sends::set_stage`](super::queue::Sends::set_stage) changes it.
    pub stage: Machine<Stage>,
    pub cursor: Cursor,
    /// How many requests had been sent when it had.
    pub requests: u64,
    pub fence: Fence,
    /// How many fences of the whole engine had come before it, with wrapping.
    pub fences: u32,
    pub route: Route,
    pub pull: Pull,
    pub protocol: Protocol,
    pub lending: Lending,
    /// An outcome that is known early: the peer's while the link holds the buffer, or our own failure while the
    /// peer's answer is on its way.
    pub result: Option<Result<()>>,
}

impl<T> Operation<T> {
    #[inline]
    pub fn new(completion: Completion<T>, request: Request, ack: Ack, prefix: Prefix, buffer: Buffer) -> Self {
        Self {
            completion,
            membership: None,
            aborted: false,
            copied: 0,
            link: 0,
            sequence: 0,
            request,
            ack,
            prefix,
            list: None,
            gathering: Gathering::CLOSED,
            cursor: Cursor::new(buffer.len()),
            buffer,
            stage: Machine::default(),
            requests: 0,
            fence: Fence::None,
            fences: 0,
            route: Route::Open,
            pull: Pull::None,
            protocol: Protocol::Auto,
            lending: Lending::NONE,
            result: None,
        }
    }

    #[inline(always)]
    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    /// How many bytes of its buffer must move.
    #[inline(always)]
    pub fn wanted(&self) -> usize {
        self.cursor.wanted()
    }

    pub fn work(&self) -> Work {
        match self.request {
            Request::Message(_) => Work::Send,
            Request::Write { .. } | Request::OpenWrite { .. } | Request::WriteList => Work::Write,
            Request::Read { .. } | Request::ReadList => Work::Read,
            Request::Atomic { .. } => Work::Atomic,
            Request::Ping => Work::Flush,
        }
    }

    /// Whether its caller has been told that it is done. It must then leave even if the port closes.
    pub fn must_leave(&self) -> bool {
        matches!(self.completion, Completion::Nobody) && !self.aborted && self.work() != Work::Flush
    }

    /// Its first frame, unless that is an announcement.
    #[inline]
    pub fn first_frame(&self, id: OperationId) -> Frame {
        let (operation, len, offer) = (id.into(), self.wanted(), self.lending.exposed());
        let origin = match self.membership {
            Some(membership) if !self.awaits_ack() => Origin::Channel(membership.channel),
            _ => Origin::Operation(operation, self.ack),
        };
        match self.request {
            Request::Message(message) => Frame::Message { origin, message },
            Request::Write { remote } => Frame::Write { origin, remote },
            Request::OpenWrite { remote, notice } => {
                Frame::OpenWrite { origin, remote, len, notice, offer, placed: false }
            }
            Request::Read { remote } => Frame::Read { operation, remote, len, offer },
            Request::Atomic { remote, update } => Frame::Atomic { origin, remote, update },
            Request::Ping => Frame::Ping { operation },
            Request::WriteList | Request::ReadList => {
                let List { context, listing, .. } = *self.list.as_deref().expect("it has a list");
                match self.request {
                    Request::WriteList => Frame::WriteList { origin, context, listing, placed: false },
                    _ => Frame::ReadList { operation, context, listing },
                }
            }
        }
    }

    /// The body of a first frame that has nothing of its buffer.
    pub fn short_body(&self) -> &[u8] {
        self.list.as_ref().map_or(self.prefix.bytes(), |list| list.ranges.as_bytes())
    }

    /// Whether it has left, and no receive is known to have matched it.
    pub fn awaits_match(&self) -> bool {
        self.stage() == Stage::Announced || self.stage() == Stage::Sent && self.ack.on_match
    }

    /// Whether the peer will answer it whatever its program does.
    pub fn answer_is_due(&self) -> bool {
        self.stage() == Stage::Sent && !self.awaits_match()
    }

    /// Whether it waits for the receiver to ask for more.
    pub fn is_paused(&self) -> bool {
        matches!(self.stage(), Stage::Streaming(_)) && self.cursor.is_at_window()
    }

    /// Whether later writes could change what it reads.
    pub fn is_long_read(&self) -> bool {
        self.work() == Work::Read && (self.wanted() > frame::SHORT_READ || self.list.is_some())
    }

    pub fn awaits_ack(&self) -> bool {
        self.ack.is_wanted()
    }

    /// Whether the buffer is read rather than written.
    pub fn sends_buffer(&self) -> bool {
        matches!(self.work(), Work::Send | Work::Write)
    }

    /// The next bytes of an open frame that still lacks `left`.
    #[inline]
    pub fn next_bytes(&self, left: usize) -> &[u8] {
        let prefix = self.prefix.bytes();
        if self.cursor.prefix_left() > 0 {
            &prefix[prefix.len() - self.cursor.prefix_left()..]
        } else {
            self.buffer.run(self.cursor.moved(), left)
        }
    }

    /// Whether the next bytes of a frame that lacks `left` are worth lending to the link, and stay where they are.
    #[inline]
    pub fn lends(&mut self, left: usize, zero_copy: usize) -> bool {
        // The runs of a vector share one system call.
        let shortest = if self.buffer.contiguous().is_some() { zero_copy } else { zero_copy.min(LENT_RUN_MIN) };
        self.wanted() >= zero_copy
            && self.cursor.prefix_left() == 0
            && self.buffer.as_staged().is_none()
            && self.next_bytes(left).len() >= shortest
    }

    /// Gives the link what it takes of the next bytes, and says how many that is.
    pub fn extend_frame(&mut self, out: &mut impl Outbox, left: usize, zero_copy: usize) -> usize {
        if !self.lends(left, zero_copy) {
            return out.extend(self.link, self.next_bytes(left));
        }
        // SAFETY: an operation does not end while it has a loan.
        let (taken, loan) = unsafe { out.lend(self.link, self.next_bytes(left)) };
        self.lending.add_loan(loan);
        taken
    }

    /// Replaces the caller's buffer with a copy, and says what that costs.
    pub fn own_buffer(&mut self) -> Result<usize> {
        let mut bytes = Vec::new();
        self.buffer.read_now(0, self.buffer.len(), &mut bytes)?;
        self.buffer = bytes.into();
        self.copied = self.buffer.len() + size_of::<Self>();
        Ok(self.copied)
    }
}
