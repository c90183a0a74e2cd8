//! A matched receive, from the match until its bytes are in place.

use std::task::Poll;

use selvedge_error::{Error, Result};
use selvedge_memory::Buffer;
use selvedge_wire::{LinkId, Name, Outbox, Pulled, Transfer};
use zerocopy::IntoBytes;

use crate::fetch::{Fetch, Next};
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

impl<T> Target<T> {
    fn with<U>(self, token: U) -> (Target<U>, T) {
        (Target { token, buffer: self.buffer, pool: self.pool, offset: self.offset }, self.token)
    }
}

/// Who gets a landing's bytes.
pub enum Sink<T> {
    Receive(T),
    Fetch(Box<Fetch<T>>),
    /// Its receive was cancelled.
    Nobody,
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
    Direct { from: Name, by: Option<Copier> },
    /// By a device's copy from the sender's device, which it exposed under a name.
    Device(Name),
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
    pub target: Target<Sink<T>>,
    pub summary: Summary,
    pub way: Way,
    /// The bytes that the buffer gets, how many have come, and how many may have.
    pub len: usize,
    pub filled: usize,
    pub window: usize,
    pub sequence: u64,
}

impl<T> Landing<T> {
    /// The buffer of the receive that waits for it, if one does.
    pub fn receive(&self) -> Option<&Buffer> {
        match &self.target.token {
            Sink::Receive(_) => Some(&self.target.buffer),
            Sink::Fetch(fetch) => {
                if let Next::Deliver(target) = &fetch.next {
                    Some(&target.buffer)
                } else {
                    None
                }
            }
            Sink::Nobody => None,
        }
    }

    /// Changes what becomes of a payload that is being fetched.
    pub fn redirect(&mut self, next: Next<T>) -> Next<T> {
        let Sink::Fetch(fetch) = &mut self.target.token else { unreachable!("it fetches a kept message") };
        std::mem::replace(&mut fetch.next, next)
    }

    /// How many bytes may have come before the buffer has to catch up.
    fn limit(&mut self) -> usize {
        self.filled.saturating_add(self.target.buffer.appetite()).clamp(self.window, self.len)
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

    /// Starts to get the bytes of an announced message. Returns the outcome if there are none to get.
    pub(crate) fn receive_announced(
        &mut self,
        mut target: Target<F::Token>,
        summary: Summary,
        offer: &Offer,
    ) -> Option<Received> {
        if summary.len.min(target.buffer.len()) == 0 {
            return Some(self.conclude(target, &summary, Ok(())));
        }
        let way = self.choose_way(&mut target.buffer, &summary, offer);
        self.start_landing(target, summary, way);
        None
    }

    /// The best way that both buffers allow. A device starts to copy.
    pub(crate) fn choose_way(&self, buffer: &mut Buffer, summary: &Summary, offer: &Offer) -> Way {
        let (peer, len) = (&self.peers[summary.link], summary.len.min(buffer.len()));
        let on_device = peer.limits.local && !offer.device.is_empty();
        if len == 0 {
            Way::Settling
        } else if on_device && buffer.as_staged().is_some_and(|memory| memory.pull(&offer.device, len)) {
            Way::Device(offer.exposed)
        } else if summary.flags & frame::EXPOSED != 0 && len >= peer.limits.direct {
            Way::Direct { from: offer.exposed, by: None }
        } else {
            Way::Stream
        }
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
        let sink = Sink::Receive(target.token);
        self.add_landing(target.with(sink).0, summary, way)
    }

    pub(crate) fn add_landing(&mut self, target: Target<Sink<F::Token>>, summary: Summary, way: Way) -> u32 {
        let peer = &mut self.peers[summary.link];
        peer.references += 1;
        if peer.epoch == summary.epoch {
            peer.pings.begin();
        }
        let (sequence, len) = (self.next_sequence(), summary.len.min(target.buffer.len()));
        let id = self.landings.insert(Landing { target, summary, way, len, filled: 0, window: 0, sequence });
        self.enlist(id);
        id
    }

    fn enlist(&mut self, id: u32) {
        let landing = &mut self.landings[id];
        let (link, way) = (landing.summary.link, landing.way);
        if way == Way::Stream {
            landing.summary.flags &= !frame::ACK_MATCH;
            landing.window = landing.limit();
            let pull = frame::head(frame::PULL, landing.summary.id, [id.into(), landing.len as u64]);
            let window = landing.window as u64;
            self.reply(link, pull, window.as_bytes());
            self.throttle(id);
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
        if landing.filled < landing.len {
            self.throttle(id);
        } else {
            match landing.target.buffer.settle() {
                Poll::Ready(result) => self.end_landing(id, result),
                Poll::Pending => self.change_way(id, Way::Settling),
            }
        }
    }

    /// Has the window of a stream looked at, if it holds its sender back.
    fn throttle(&mut self, id: u32) {
        let Landing { summary: Summary { link, .. }, window, len, .. } = self.landings[id];
        if window < len && !self.peers[link].throttled.contains(&id) {
            self.peers[link].throttled.push(id);
            self.mark_dirty(link);
        }
    }

    /// Lets senders go on as far as their buffers have caught up. Returns whether any sender has to wait.
    pub(crate) fn widen_windows(&mut self, link: LinkId) -> bool {
        let mut throttled = std::mem::take(&mut self.peers[link].throttled);
        throttled.retain(|&id| {
            let landing = &mut self.landings[id];
            let window = landing.limit();
            let waits = window == landing.filled;
            if std::mem::replace(&mut landing.window, window) < window {
                let head = frame::head(frame::WINDOW, landing.summary.id, [id.into(), window as u64]);
                self.reply(link, head, &[]);
            }
            waits
        });
        let any = !throttled.is_empty();
        (self.peers[link].throttled, self.restless) = (throttled, self.restless | any);
        any
    }

    /// Cancels the receive of a landing. Bytes that are on their way are dropped as they come.
    pub(crate) fn abort_landing(&mut self, out: &mut impl Outbox, id: u32) {
        let landing = &mut self.landings[id];
        let (link, summary) =
            (landing.summary.link, Summary { flags: landing.summary.flags & !frame::ACK, ..landing.summary });
        let target = match (&landing.target.token, landing.way) {
            (Sink::Fetch(_), _) => match landing.redirect(Next::Drop) {
                Next::Deliver(target) => target,
                _ => unreachable!("a receive waits for it"),
            },
            (&Sink::Receive(token), Way::Frame | Way::Stream) => {
                let nothing = Target { token: Sink::Nobody, buffer: Buffer::default(), pool: NONE, offset: 0 };
                std::mem::replace(&mut landing.target, nothing).with(token).0
            }
            (_, way) => {
                if let Way::Direct { by: Some(_), .. } = way {
                    out.revoke(link);
                    // The link closes its copy when it finds it revoked.
                    self.poll_direct(out, id);
                    self.mark_dirty(link);
                }
                return self.end_landing(id, Err(Error::Cancelled));
            }
        };
        self.report_received(target, &summary, Err(Error::Cancelled));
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
        if id == NONE {
            return moved;
        }
        match self.poll_direct(out, id) {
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

    fn poll_direct(&mut self, out: &mut impl Outbox, id: u32) -> Pulled {
        let Landing { target, summary, way, len, .. } = &mut self.landings[id];
        match *way {
            Way::Direct { by: Some(Copier::Card), .. } => out.poll_transfer(summary.link, Transfer::Message),
            Way::Direct { from, .. } => out.pull(summary.link, &mut target.buffer.run_mut(0)[..*len], from),
            _ => unreachable!("it is listed as direct"),
        }
    }

    /// Opens the first direct landing, and invites the sender to help. Those that cannot be opened become streams.
    fn open_direct(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        loop {
            let id = self.peers[link].direct.first;
            let Some(landing) = self.landings.get_mut(id) else { break };
            let Way::Direct { from, by: None } = landing.way else { break };
            let (len, buffer) = (landing.len, &landing.target.buffer);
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
        let Landing { target, summary, sequence, .. } = self.landings.remove(id);
        let link = summary.link;
        self.peers[link].throttled.retain(|&other| other != id);
        let (target, sink) = target.with(());
        match sink {
            Sink::Receive(token) => self.report_received(target.with(token).0, &summary, result),
            Sink::Fetch(fetch) => {
                drop(target);
                self.end_fetch(*fetch, summary, result);
            }
            Sink::Nobody => self.acknowledge(&summary, Err(Error::Cancelled)),
        }
        if self.peers[link].epoch == summary.epoch {
            self.peers[link].pings.end(sequence);
            self.answer_pings(link);
        }
        self.drop_reference(link);
    }

    pub(crate) fn report_received(&mut self, target: Target<F::Token>, summary: &Summary, result: Result<()>) {
        let token = target.token;
        let received = self.conclude(target, summary, result);
        self.face.received(token, &received);
    }

    /// Lets go of the buffer, answers the sender, and returns what the receiver is to be told.
    #[inline]
    pub(crate) fn conclude(&mut self, target: Target<F::Token>, summary: &Summary, result: Result<()>) -> Received {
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
