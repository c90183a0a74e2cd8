//! Frames as a stream of bytes that is cut into packets anywhere but inside a head.

use std::collections::VecDeque;

use selvedge_base::error::{Error, Result};
use selvedge_wire::{FRAME_MAX, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::head::ShortHead;
use crate::copies::Control;
use crate::datagram::{Header, Recovery, Sender};
use crate::device::Packet;
use crate::memory::Span;
use crate::pool::{Pool, Slot};

/// The kind of a frame that holds a [`Control`].
const CONTROL: u8 = 0;
/// More of those than a peer that keeps the rules can have waiting.
const CONTROLS_MAX: usize = 1024;
/// The most packets that a link keeps.
const WINDOW: usize = 256;
/// A link may always hold this many packets, whatever the others hold.
const SHARE: usize = 16;
pub(crate) const PREFIX_LEN: usize = size_of::<Prefix>();

/// Names the receiving end of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Ticket {
    pub link: U32,
    /// Random and told only to the peer. It keeps out strangers, and packets for an earlier user of the queue.
    pub secret: U64,
}

/// The start of every packet, except on a connection.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Prefix {
    pub ticket: Ticket,
    pub header: Header,
}

/// Cuts frames into packets, and keeps those until they have arrived.
pub(crate) struct Writer {
    pub sender: Sender<Packet>,
    /// The longest packet that both ends take.
    pub packet: usize,
    /// The bytes that each packet leaves for its [`Prefix`].
    pub prefix: usize,
    /// What is missing of the open frame.
    left: usize,
    /// What waits for that, or for room.
    controls: VecDeque<Control>,
}

impl Writer {
    pub fn new(recovery: Recovery, packet: usize, prefix: usize) -> Self {
        Self { sender: Sender::new(recovery, WINDOW, 0), packet, prefix, left: 0, controls: VecDeque::new() }
    }

    /// Whether `count` more packets may be started.
    #[inline(always)]
    fn admits(&self, count: usize, pool: &mut Pool) -> bool {
        let room = self.sender.room();
        room >= count && (WINDOW - room < SHARE || pool.has_plenty()) && pool.reserve(count)
    }

    /// Starts a packet, which must have been admitted.
    #[inline]
    fn start(&mut self, pool: &mut Pool) {
        let slot = pool.take().expect("the slot was reserved");
        self.sender.push(Packet { len: self.prefix as u32, ..Self::empty(slot) });
    }

    #[inline]
    fn empty(slot: Slot) -> Packet {
        Packet { slot, len: 0, lent: None, sequence: 0, word: 0, wake: false, is_awaited: false }
    }

    /// How many bytes the last packet can still take.
    #[inline]
    fn space(&mut self) -> usize {
        let tail = self.sender.unsent_tail().filter(|tail| tail.lent.is_none());
        tail.map_or(0, |tail| self.packet - tail.len as usize)
    }

    /// Adds bytes for which there is space.
    #[inline]
    fn append(&mut self, bytes: &[u8], pool: &mut Pool) {
        let tail = self.sender.unsent_tail().expect("there is space");
        pool.bytes(tail.slot)[tail.len as usize..][..bytes.len()].copy_from_slice(bytes);
        self.left -= bytes.len();
        tail.len += bytes.len() as u32;
        tail.wake |= self.left == 0;
    }

    /// Sends a packet with nothing in it.
    pub fn greet(&mut self, pool: &mut Pool) {
        if self.left == 0 && self.admits(1, pool) {
            self.start(pool);
            self.append(&[], pool);
        }
    }

    /// Sends a message about a lane before the next frame.
    pub fn tell(&mut self, control: Control, pool: &mut Pool) -> Result<()> {
        if self.controls.len() == CONTROLS_MAX {
            return Err(Error::Malformed("the peer asks for lanes, and takes no answer"));
        }
        self.controls.push_back(control);
        self.put_controls(pool);
        Ok(())
    }

    /// Says whether none is left.
    #[inline]
    pub fn put_controls(&mut self, pool: &mut Pool) -> bool {
        let head = Head { kind: CONTROL, len: size_of::<Control>() as u32, ..Head::default() };
        while let Some(&control) = self.controls.front() {
            if self.left > 0 || !self.put_whole(&head, control.as_bytes(), pool) {
                return false;
            }
            self.controls.pop_front();
        }
        true
    }

    /// Takes a whole frame or nothing.
    #[inline]
    pub fn put(&mut self, head: &Head, payload: &[u8], pool: &mut Pool) -> bool {
        self.put_controls(pool) && self.put_whole(head, payload, pool)
    }

    /// Makes a packet of one whole frame, which the caller must give to the sender.
    #[inline(always)]
    pub fn pack_alone(&mut self, head: &Head, payload: &[u8], pool: &mut Pool) -> Option<Packet> {
        let fits = self.prefix + ShortHead::ROOM + payload.len() <= self.packet;
        let slot = (fits && self.controls.is_empty() && self.admits(1, pool)).then(|| pool.take())??;
        let bytes = &mut pool.bytes(slot)[self.prefix..];
        let len = ShortHead::write(head, bytes.first_chunk_mut().expect("it fits"));
        selvedge_domain::copy(&mut bytes[len..], payload);
        Some(Packet { len: (self.prefix + len + payload.len()) as u32, wake: true, ..Self::empty(slot) })
    }

    #[inline]
    fn put_whole(&mut self, head: &Head, payload: &[u8], pool: &mut Pool) -> bool {
        let space = self.space();
        if space == 0
            && let Some(packet) = self.pack_alone(head, payload, pool)
        {
            self.sender.push(packet);
            return true;
        }
        let short = ShortHead::new(head);
        let len = short.bytes().len() + payload.len();
        if space < len && !self.admits(len.div_ceil(self.packet - self.prefix), pool) {
            return false;
        }
        self.open(short.bytes(), payload.len(), pool);
        self.copy(payload, pool, |_, _| true);
        true
    }

    /// Opens a frame whose payload follows, or says that there is no room.
    pub fn begin(&mut self, head: &Head, pool: &mut Pool) -> bool {
        let short = ShortHead::new(head);
        let fits = self.put_controls(pool) && (self.space() >= short.bytes().len() || self.admits(1, pool));
        if fits {
            self.open(short.bytes(), head.len as usize, pool);
        }
        fits
    }

    #[inline]
    fn open(&mut self, head: &[u8], len: usize, pool: &mut Pool) {
        if self.space() < head.len() {
            self.start(pool);
        }
        self.left = head.len() + len;
        self.append(head, pool);
    }

    /// Copies as much of the open frame's payload as there is room for.
    pub fn extend(&mut self, part: &[u8], pool: &mut Pool) -> usize {
        self.copy(part, pool, |writer, pool| writer.admits(1, pool))
    }

    #[inline]
    fn copy(&mut self, part: &[u8], pool: &mut Pool, may_start: impl Fn(&Self, &mut Pool) -> bool) -> usize {
        let mut done = 0;
        while done < part.len() {
            match self.space().min(part.len() - done) {
                0 if may_start(self, pool) => self.start(pool),
                0 => break,
                len => {
                    self.append(&part[done..done + len], pool);
                    done += len;
                }
            }
        }
        done
    }

    /// Makes one packet refer to the start of `span`, and says how many bytes that is.
    pub fn lend(&mut self, span: Span, pool: &mut Pool) -> Option<usize> {
        if self.space() == 0 {
            self.admits(1, pool).then(|| self.start(pool))?;
        }
        let len = self.space().min(span.len as usize);
        let tail = self.sender.unsent_tail()?;
        self.left -= len;
        tail.lent = Some(Span { len: len as u32, ..span });
        tail.wake |= self.left == 0;
        Some(len)
    }
}

/// Finds the frames in the payloads of packets. Those up to [`WHOLE_MAX`] come in one piece.
#[derive(Default)]
pub(crate) struct Reader {
    /// What is missing of the open frame.
    left: usize,
    /// The open frame, if it has to be gathered.
    whole: Option<Head>,
    gathered: Vec<u8>,
    /// The messages about lanes that have come.
    pub controls: Vec<Control>,
}

impl Reader {
    /// Delivers the next bytes of the stream.
    #[inline]
    pub fn read(&mut self, link: LinkId, mut bytes: &[u8], inbox: &mut dyn Inbox) -> Result<()> {
        if self.left > 0 && !bytes.is_empty() {
            bytes = self.resume(link, bytes, inbox)?;
        }
        while !bytes.is_empty() {
            let (head, rest) = ShortHead::read(bytes).ok_or(Error::Malformed("a packet ends inside a head"))?;
            let (len, whole) = (head.len as usize, head.len as usize <= WHOLE_MAX);
            if len > FRAME_MAX || head.kind == CONTROL && len != size_of::<Control>() {
                return Err(Error::Malformed("a frame has the wrong length"));
            }
            let part;
            (part, bytes) = rest.split_at(len.min(rest.len()));
            self.left = len - part.len();
            if whole && self.left > 0 {
                self.whole = Some(head);
                self.gathered.clear();
                self.gathered.extend_from_slice(part);
            } else {
                deliver(link, &head, part, &mut self.controls, inbox)?;
            }
        }
        Ok(())
    }

    /// Continues the open frame, and returns what follows it.
    fn resume<'a>(&mut self, link: LinkId, bytes: &'a [u8], inbox: &mut dyn Inbox) -> Result<&'a [u8]> {
        let (part, rest) = bytes.split_at(self.left.min(bytes.len()));
        self.left -= part.len();
        if self.whole.is_none() {
            return inbox.more(link, part).map(|()| rest);
        }
        self.gathered.extend_from_slice(part);
        if let Some(head) = self.whole.take_if(|_| self.left == 0) {
            deliver(link, &head, &self.gathered, &mut self.controls, inbox)?;
        }
        Ok(rest)
    }
}

#[inline]
fn deliver(link: LinkId, head: &Head, part: &[u8], controls: &mut Vec<Control>, inbox: &mut dyn Inbox) -> Result<()> {
    if head.kind != CONTROL {
        return inbox.frame(link, head, part);
    }
    controls.extend(Control::read_from_bytes(part).ok());
    Ok(())
}
