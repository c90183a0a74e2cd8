//! A matched receive, from the match until its bytes are in place.

use std::task::Poll;

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::{LinkId, Outbox, Pulled, Transfer};
use zerocopy::IntoBytes;

use crate::matching::{Offer, Summary};
use crate::slab::NONE;
use crate::{Engine, Face, Received, Source, frame};

/// Where a matched message goes.
pub struct Target<T> {
    pub token: T,
    pub buffer: Buffer,
    /// The pool that the buffer is a piece of, or [`NONE`], and its place there.
    pub pool: u32,
    pub offset: usize,
}

/// A buffer that takes many messages, end to end.
pub struct Pool {
    pub buffer: Buffer,
    pub used: usize,
    pub min_free: usize,
    /// Its unfinished pieces, and one more while it is posted.
    pub holds: usize,
}

/// How a landing's bytes come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// In the frame that is arriving.
    Frame,
    /// In the frames that a pull has asked for.
    Stream,
    /// By a direct copy from what the sender exposed.
    Direct { from: u64, by: Option<Copier> },
    /// By a device's copy from the sender's device, which it exposed under a name.
    Device(u64),
    /// They have come, and a device is storing them.
    Settling,
}

/// Who makes a direct copy that is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copier {
    Processors,
    Card,
}

pub struct Landing<T> {
    pub target: Target<T>,
    pub summary: Summary,
    pub way: Way,
    pub filled: usize,
    pub sequence: u64,
}

impl<T> Landing<T> {
    /// The bytes that the buffer gets.
    pub fn len(&self) -> usize {
        self.summary.len.min(self.target.buffer.len())
    }
}

impl Summary {
    /// What a receive with `room` bytes learns of the message.
    #[inline(always)]
    pub fn received(&self, source: Source, room: usize) -> Received {
        Received {
            result: if room < self.len { Err(Error::Truncated) } else { Ok(()) },
            source: Some(source),
            tag: self.tag,
            data: (self.flags & frame::HAS_DATA != 0).then_some(self.data),
            len: self.len.min(room),
            full_len: self.len,
            offset: 0,
            last: true,
        }
    }
}

impl Pool {
    /// Cuts the piece for a message of `len` bytes, and says whether the pool is used up.
    pub fn cut<T>(&mut self, token: T, pool: u32, len: usize) -> (Target<T>, bool) {
        let (offset, len) = (self.used, len.min(self.buffer.len() - self.used));
        self.used += len;
        let used_up = self.buffer.len() - self.used < self.min_free.max(1);
        self.holds += usize::from(!used_up);
        // SAFETY: the piece has a hold on the pool, so the pool's buffer outlives it.
        let buffer = unsafe { self.buffer.part(offset, len) };
        (Target { token, buffer, pool, offset }, used_up)
    }
}

impl<F: Face> Engine<F> {
    /// Places a whole message. Returns the outcome, unless a device must finish first. A landing is reserved.
    #[inline]
    pub(crate) fn deliver(&mut self, mut target: Target<F::Token>, summary: Summary, bytes: &[u8]) -> Option<Received> {
        target.buffer.write(0, bytes);
        match target.buffer.settle() {
            Poll::Ready(result) => Some(self.conclude(target, &summary, result)),
            Poll::Pending => {
                self.start_landing(target, summary, Way::Settling);
                None
            }
        }
    }

    pub(crate) fn deliver_and_report(&mut self, target: Target<F::Token>, summary: Summary, bytes: &[u8]) {
        let token = target.token;
        if let Some(received) = self.deliver(target, summary, bytes) {
            self.face.received(token, &received);
        }
    }

    /// Starts to get the bytes of an announced message, in the best way that both buffers allow.
    /// Returns the outcome if there are none to get.
    pub(crate) fn fetch_announced(
        &mut self,
        mut target: Target<F::Token>,
        summary: Summary,
        offer: &Offer,
    ) -> Option<Received> {
        let (peer, len) = (&self.peers[summary.link], summary.len.min(target.buffer.len()));
        let lost = self.lost(&summary);
        if lost.is_some() || len == 0 {
            return Some(self.conclude(target, &summary, lost.map_or(Ok(()), Err)));
        }
        let on_device = peer.limits.local && !offer.device.is_empty();
        let direct = summary.flags & frame::EXPOSED != 0 && len >= peer.limits.direct;
        let way = if on_device && target.buffer.as_staged().is_some_and(|memory| memory.pull(&offer.device, len)) {
            Way::Device(offer.exposed)
        } else if direct {
            Way::Direct { from: offer.exposed, by: None }
        } else {
            Way::Stream
        };
        self.start_landing(target, summary, way);
        None
    }

    /// Why the sender of an announced message can no longer be asked for it.
    fn lost(&self, summary: &Summary) -> Option<Error> {
        let peer = &self.peers[summary.link];
        if peer.epoch != summary.epoch {
            return Some(self.peer_error(peer.id).unwrap_or(Error::PeerDied));
        }
        peer.closing.then_some(Error::Cancelled)
    }

    /// Takes the landing that was reserved.
    pub(crate) fn start_landing(&mut self, target: Target<F::Token>, summary: Summary, way: Way) -> u32 {
        self.peers[summary.link].references += 1;
        let sequence = self.next_sequence();
        let id = self.landings.insert(Landing { target, summary, way, filled: 0, sequence });
        self.enlist(id);
        id
    }

    fn enlist(&mut self, id: u32) {
        let landing = &mut self.landings[id];
        let (link, way) = (landing.summary.link, landing.way);
        if way == Way::Stream {
            landing.summary.flags &= !frame::ACK_MATCH;
            let pull = frame::head(frame::PULL, landing.summary.id, [id.into(), landing.len() as u64]);
            self.reply(link, pull, &[]);
        } else if let Way::Direct { .. } = way {
            self.mark_dirty(link);
        }
        match way {
            Way::Frame | Way::Stream => self.landings.push(&mut self.peers[link].landings, id),
            Way::Direct { .. } => self.landings.push(&mut self.peers[link].direct, id),
            Way::Device(_) | Way::Settling => self.landings.push(&mut self.settling, id),
        }
    }

    fn delist(&mut self, id: u32) {
        let Landing { summary: Summary { link, .. }, way, .. } = self.landings[id];
        match way {
            Way::Frame | Way::Stream => self.landings.unlink(&mut self.peers[link].landings, id),
            Way::Direct { .. } => self.landings.unlink(&mut self.peers[link].direct, id),
            Way::Device(_) | Way::Settling => self.landings.unlink(&mut self.settling, id),
        }
    }

    fn change_way(&mut self, id: u32, way: Way) {
        self.delist(id);
        self.landings[id].way = way;
        self.enlist(id);
    }

    /// Notes that a frame for the landing has ended.
    pub(crate) fn frame_landed(&mut self, id: u32) {
        let landing = &mut self.landings[id];
        if landing.filled >= landing.len() {
            match landing.target.buffer.settle() {
                Poll::Ready(result) => self.end_landing(id, result),
                Poll::Pending => self.change_way(id, Way::Settling),
            }
        }
    }

    /// Ends the landings whose devices have finished.
    pub(crate) fn settle(&mut self, out: &mut impl Outbox) -> bool {
        let (mut next, mut any) = (self.settling.first, false);
        while next != NONE {
            let id = next;
            next = self.landings.after(&self.settling, id);
            let Poll::Ready(result) = self.landings[id].target.buffer.settle() else { continue };
            any = true;
            let Landing { way, summary, .. } = &self.landings[id];
            match (*way, self.lost(summary)) {
                // The sender may have reused its buffer during the copy.
                (Way::Device(_), Some(error)) => self.end_landing(id, Err(error)),
                (Way::Device(name), None) if result.is_err() || out.is_revoked(summary.link, name) => {
                    self.change_way(id, Way::Stream)
                }
                _ => self.end_landing(id, result),
            }
        }
        any
    }

    /// Copies one chunk of the peer's first direct landing.
    pub(crate) fn copy_directly(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let moved = self.open_direct(out, link);
        let id = self.peers[link].direct.first;
        let Some(landing) = self.landings.get_mut(id) else { return moved };
        let (Way::Direct { from, by }, len) = (landing.way, landing.len()) else { unreachable!("it is listed so") };
        let pulled = match by {
            Some(Copier::Card) => out.poll_transfer(link, Transfer::Message),
            _ => out.pull(link, &mut landing.target.buffer.run_mut(0)[..len], from),
        };
        match pulled {
            Pulled::Some => return true,
            Pulled::Waiting => {
                self.restless = true;
                return moved;
            }
            Pulled::All => self.end_landing(id, Ok(())),
            Pulled::Failed => self.change_way(id, Way::Stream),
        }
        self.open_direct(out, link);
        true
    }

    /// Opens the first direct landing, and invites the sender to help. Those that cannot be opened become streams.
    fn open_direct(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        loop {
            let id = self.peers[link].direct.first;
            let Some(landing) = self.landings.get_mut(id) else { break };
            let Way::Direct { from, by: None } = landing.way else { break };
            let (len, buffer) = (landing.len(), &landing.target.buffer);
            if buffer.as_extent(len).and_then(|to| out.start_transfer(link, Transfer::Message, to, from)).is_some() {
                landing.way = Way::Direct { from, by: Some(Copier::Card) };
                break;
            }
            let Some(ticket) = buffer.contiguous().and_then(|_| out.grant(link, len)) else {
                self.change_way(id, Way::Stream);
                continue;
            };
            landing.way = Way::Direct { from, by: Some(Copier::Processors) };
            let to = landing.target.buffer.run_mut(0).as_mut_ptr().expose_provenance() as u64;
            let share = frame::head(frame::SHARE, landing.summary.id, [ticket, to]);
            self.reply(link, share, (len as u64).as_bytes());
        }
        self.send_replies(out, link)
    }

    /// Gives a landing its one outcome.
    pub(crate) fn end_landing(&mut self, id: u32, result: Result<()>) {
        self.delist(id);
        let Landing { target, summary, .. } = self.landings.remove(id);
        let token = target.token;
        let received = self.conclude(target, &summary, result);
        self.face.received(token, &received);
        self.drop_reference(summary.link);
    }

    /// Lets go of the buffer, answers the sender, and returns what the receiver is to be told.
    #[inline]
    fn conclude(&mut self, target: Target<F::Token>, summary: &Summary, result: Result<()>) -> Received {
        let Target { buffer, pool, offset, .. } = target;
        let mut received = Received { offset, ..summary.received(self.peers[summary.link].source(), buffer.len()) };
        drop(buffer);
        if result.is_err() {
            (received.result, received.len) = (result, 0);
        }
        received.last = pool == NONE || self.release_pool(pool);
        self.acknowledge(summary, result);
        received
    }

    /// Drops a hold on a pool, and says whether it was the last.
    pub(crate) fn release_pool(&mut self, pool: u32) -> bool {
        self.pools[pool].holds -= 1;
        let last = self.pools[pool].holds == 0;
        if last {
            self.pools.remove(pool);
        }
        last
    }
}
