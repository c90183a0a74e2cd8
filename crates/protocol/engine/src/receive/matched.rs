//! A matched receive, from the match until its bytes are in place.

use std::task::Poll;

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_wire::{LinkId, Name, Outbox};

use crate::access::nic::NicCopy;
use crate::collections::slab::{List, Slab};
use crate::frame::Frame;
use crate::ids::{MatchedId, PoolId, UnexpectedId};
use crate::receive::bounce::BounceBuffer;
use crate::receive::matching::{Offer, Summary};
use crate::{Engine, Face, Received, Source};

/// Where a matched message goes.
pub struct Target<T> {
    pub token: T,
    pub buffer: Buffer,
    /// The pool that the buffer is a piece of, or [`PoolId::NONE`], and its place there.
    pub pool: PoolId,
    pub offset: usize,
}

impl<T> Target<T> {
    fn with<U>(self, token: U) -> (Target<U>, T) {
        (Target { token, buffer: self.buffer, pool: self.pool, offset: self.offset }, self.token)
    }
}

/// Who gets a matched receive's bytes.
pub enum Sink<T> {
    Receive(T),
    Fetch(Box<Fetch<T>>),
    /// Its receive was cancelled.
    Nobody,
}

/// A payload on its way into a bounce buffer.
pub struct Fetch<T> {
    pub bounce: BounceBuffer,
    pub next: Next<T>,
}

/// What becomes of a fetched payload.
pub enum Next<T> {
    /// It is this unexpected message's.
    Keep(UnexpectedId),
    /// A receive has matched the message meanwhile.
    Deliver(Target<T>),
    Drop,
}

/// How a matched receive's bytes come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// In the frame that is arriving.
    Frame,
    /// In the frames that a pull has asked for.
    Stream,
    /// By a direct copy from what the sender exposed.
    Direct {
        from: Name,
        is_open: bool,
    },
    /// By our NICs, from what the sender offered: until they have been asked, and then.
    Offered,
    Nic,
    /// By a device's copy from the sender's device, which it exposed under a name.
    Device(Name),
    /// They have come, and a device is storing them.
    Settling,
}

type Matched<T> = Slab<MatchedId, MatchedReceive<T>>;

pub struct MatchedReceive<T> {
    pub target: Target<Sink<T>>,
    pub summary: Summary,
    pub method: Method,
    pub nic: NicCopy,
    /// The bytes that the buffer gets, how many have come, and how many may have.
    pub len: usize,
    pub filled: usize,
    pub window: usize,
    pub sequence: u64,
}

impl<T> MatchedReceive<T> {
    /// The token and the buffer of the receive that waits for it, if one does.
    pub fn receive(&self) -> Option<(&T, &Buffer)> {
        match &self.target.token {
            Sink::Receive(token) => Some((token, &self.target.buffer)),
            Sink::Fetch(fetch) => match &fetch.next {
                Next::Deliver(target) => Some((&target.token, &target.buffer)),
                Next::Keep(_) | Next::Drop => None,
            },
            Sink::Nobody => None,
        }
    }

    /// Changes what becomes of a payload that is being fetched.
    pub fn redirect(&mut self, next: Next<T>) -> Next<T> {
        let Sink::Fetch(fetch) = &mut self.target.token else { unreachable!("it fetches an unexpected message") };
        std::mem::replace(&mut fetch.next, next)
    }

    pub fn keep_keys(&mut self, offer: &Offer) {
        self.nic = NicCopy::new((self.method == Method::Offered).then_some(offer.exposed), &offer.device);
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
            data: self.has_data.then_some(self.data),
            len: self.len.min(room),
            full_len: self.len,
            offset: 0,
            last: true,
        }
    }
}

impl<F: Face> Engine<F> {
    /// Places a whole message. Returns the outcome, unless a device must finish first, for which a slot is reserved.
    #[inline]
    pub(super) fn deliver(&mut self, mut target: Target<F::Token>, summary: Summary, bytes: &[u8]) -> Option<Received> {
        target.buffer.write_elements(0, bytes);
        match target.buffer.settle() {
            Poll::Ready(result) => Some(self.conclude(target, &summary, result)),
            Poll::Pending => {
                self.start_matched(target, summary, Method::Settling);
                None
            }
        }
    }

    pub(super) fn deliver_and_report(&mut self, target: Target<F::Token>, summary: Summary, bytes: &[u8]) {
        let token = target.token;
        if let Some(received) = self.deliver(target, summary, bytes) {
            self.face.received(token, &received);
        }
    }

    /// Starts to get the bytes of an announced message. Returns the outcome if there are none to get.
    pub(super) fn receive_announced(
        &mut self,
        mut target: Target<F::Token>,
        summary: Summary,
        offer: &Offer,
    ) -> Option<Received> {
        if summary.len.min(target.buffer.len()) == 0 {
            return Some(self.conclude(target, &summary, Ok(())));
        }
        let method = self.choose_method(&mut target.buffer, &summary, offer);
        let id = self.start_matched(target, summary, method);
        self.receiver.matched[id].keep_keys(offer);
        None
    }

    /// The best method that both buffers allow. A device starts to copy.
    pub(super) fn choose_method(&self, buffer: &mut Buffer, summary: &Summary, offer: &Offer) -> Method {
        let (peer, len) = (&self.peers[summary.link], summary.len.min(buffer.len()));
        let on_device = peer.limits().local && !offer.device.is_empty();
        if len == 0 {
            Method::Settling
        } else if on_device && buffer.as_staged().is_some_and(|memory| memory.pull(&offer.device, len)) {
            Method::Device(offer.exposed)
        } else if !offer.readable || len < peer.limits().direct && !buffer.needs_nic() {
            Method::Stream
        } else if peer.limits().local {
            Method::Direct { from: offer.exposed, is_open: false }
        } else {
            Method::Offered
        }
    }

    /// Why the sender of an announced message can no longer be asked for it.
    fn sender_error(&self, summary: &Summary) -> Option<Error> {
        let peer = &self.peers[summary.link];
        if peer.epoch() != summary.epoch {
            return Some(self.peer_error(peer.id()).unwrap_or(Error::PeerDied));
        }
        peer.link.is_closing().then_some(Error::Cancelled)
    }

    /// Takes the slot that was reserved.
    pub(super) fn start_matched(&mut self, target: Target<F::Token>, summary: Summary, method: Method) -> MatchedId {
        let sink = Sink::Receive(target.token);
        self.add_matched(target.with(sink).0, summary, method)
    }

    pub(super) fn add_matched(
        &mut self,
        target: Target<Sink<F::Token>>,
        summary: Summary,
        method: Method,
    ) -> MatchedId {
        let peer = &mut self.peers[summary.link];
        peer.add_reference();
        if peer.epoch() == summary.epoch {
            peer.link.incoming.pings.begin();
        }
        let (sequence, len) = (self.next_sequence(), summary.len.min(target.buffer.len()));
        let id = self.receiver.matched.insert(MatchedReceive {
            target,
            summary,
            method,
            nic: NicCopy::Unused,
            len,
            filled: 0,
            window: 0,
            sequence,
        });
        self.link_matched(id);
        id
    }

    fn link_matched(&mut self, id: MatchedId) {
        let matched = &mut self.receiver.matched[id];
        let (link, method) = (matched.summary.link, matched.method);
        if method == Method::Stream {
            matched.summary.ack.on_match = false;
            matched.window = matched.limit();
            let (operation, receive) = (matched.summary.operation, id.into());
            let pull = Frame::Pull { operation, receive, len: matched.len, window: matched.window };
            self.reply(link, pull);
            self.throttle(id);
        } else if let Method::Direct { .. } | Method::Offered = method {
            self.work.mark_dirty(link);
        }
        let (matched, list) = self.list_of(id);
        matched.push(list, id);
    }

    fn unlink_matched(&mut self, id: MatchedId) {
        let (matched, list) = self.list_of(id);
        matched.unlink(list, id);
    }

    /// All matched receives, and the list for the method of this one.
    fn list_of(&mut self, id: MatchedId) -> (&mut Matched<F::Token>, &mut List<MatchedId>) {
        let MatchedReceive { summary: Summary { link, .. }, method, .. } = self.receiver.matched[id];
        let incoming = &mut self.peers[link].link.incoming;
        let list = match method {
            Method::Frame | Method::Stream => &mut incoming.framed,
            Method::Direct { .. } => &mut incoming.direct,
            Method::Offered => &mut incoming.offered,
            Method::Nic => &mut incoming.by_nic,
            Method::Device(_) | Method::Settling => &mut self.receiver.settling,
        };
        (&mut self.receiver.matched, list)
    }

    pub(super) fn change_method(&mut self, id: MatchedId, method: Method) {
        self.unlink_matched(id);
        self.receiver.matched[id].method = method;
        self.link_matched(id);
    }

    /// Notes that a frame for the matched receive has ended.
    pub(super) fn frame_received(&mut self, id: MatchedId) {
        let matched = &mut self.receiver.matched[id];
        if matched.filled < matched.len {
            self.throttle(id);
        } else {
            match matched.target.buffer.settle() {
                Poll::Ready(result) => self.end_matched(id, result),
                Poll::Pending => self.change_method(id, Method::Settling),
            }
        }
    }

    /// Has the window of a stream looked at, if it holds its sender back.
    fn throttle(&mut self, id: MatchedId) {
        let MatchedReceive { summary: Summary { link, .. }, window, len, .. } = self.receiver.matched[id];
        if window < len && !self.peers[link].link.incoming.throttled.contains(&id) {
            self.peers[link].link.incoming.throttled.push(id);
            self.work.mark_dirty(link);
        }
    }

    /// Lets senders go on as far as their buffers have caught up. Returns whether any sender has to wait.
    pub(crate) fn widen_windows(&mut self, link: LinkId) -> bool {
        let mut throttled = std::mem::take(&mut self.peers[link].link.incoming.throttled);
        throttled.retain(|&id| {
            let matched = &mut self.receiver.matched[id];
            let window = matched.limit();
            let waits = window == matched.filled;
            if std::mem::replace(&mut matched.window, window) < window {
                let operation = matched.summary.operation;
                self.reply(link, Frame::Window { operation, receive: id.into(), window });
            }
            waits
        });
        let any = !throttled.is_empty();
        self.peers[link].link.incoming.throttled = throttled;
        if any {
            self.work.keep_polling();
        }
        any
    }

    /// Cancels a matched receive. Bytes that are on their way are dropped as they come.
    pub(super) fn abort_matched(&mut self, out: &mut impl Outbox, id: MatchedId) {
        let matched = &mut self.receiver.matched[id];
        let (link, summary) = (matched.summary.link, matched.summary.without_ack());
        let target = match (&matched.target.token, matched.method) {
            (Sink::Fetch(_), _) => match matched.redirect(Next::Drop) {
                Next::Deliver(target) => target,
                _ => unreachable!("a receive waits for it"),
            },
            (&Sink::Receive(token), Method::Frame | Method::Stream) => {
                let nothing = Target { token: Sink::Nobody, buffer: Buffer::default(), pool: PoolId::NONE, offset: 0 };
                std::mem::replace(&mut matched.target, nothing).with(token).0
            }
            (_, method) => {
                if method == Method::Nic {
                    out.revoke(link);
                } else if let Method::Direct { is_open: true, .. } = method {
                    out.revoke(link);
                    // The link closes its copy when it finds it revoked.
                    self.poll_direct(out, id);
                    self.work.mark_dirty(link);
                }
                return self.end_matched(id, Err(Error::Cancelled));
            }
        };
        self.report_received(target, &summary, Err(Error::Cancelled));
    }

    /// Ends the matched receives whose devices have finished.
    pub(crate) fn settle(&mut self, out: &mut impl Outbox) -> bool {
        let (mut next, mut any) = (self.receiver.settling.first, false);
        while next != MatchedId::NONE {
            let id = next;
            next = self.receiver.matched.after(&self.receiver.settling, id);
            let Poll::Ready(result) = self.receiver.matched[id].target.buffer.settle() else { continue };
            any = true;
            let MatchedReceive { method, summary, .. } = &self.receiver.matched[id];
            match (*method, self.sender_error(summary)) {
                // The sender may have reused its buffer during the copy.
                (Method::Device(_), Some(error)) => self.end_matched(id, Err(error)),
                (Method::Device(name), None) if result.is_err() || out.is_revoked(summary.link, name) => {
                    self.change_method(id, Method::Stream)
                }
                _ => self.end_matched(id, result),
            }
        }
        any
    }

    /// Gives a matched receive its one outcome.
    pub(super) fn end_matched(&mut self, id: MatchedId, result: Result<()>) {
        self.unlink_matched(id);
        let MatchedReceive { target, summary, sequence, method, window, len, .. } = self.receiver.matched.remove(id);
        let link = summary.link;
        if method == Method::Stream && window < len && self.peers[link].link.is_closing() && self.peers[link].is_up() {
            // A sender that is closing too would wait for the window, and each goodbye for the other.
            self.reply(link, Frame::Window { operation: summary.operation, receive: id.into(), window: len });
        }
        self.peers[link].link.incoming.throttled.retain(|&other| other != id);
        let (target, sink) = target.with(());
        match sink {
            Sink::Receive(token) => self.report_received(target.with(token).0, &summary, result),
            Sink::Fetch(fetch) => {
                drop(target);
                self.end_fetch(*fetch, summary, result);
            }
            Sink::Nobody => self.acknowledge(&summary, Err(Error::Cancelled)),
        }
        if self.peers[link].epoch() == summary.epoch {
            self.peers[link].link.incoming.pings.end(sequence);
            self.answer_pings(link);
        }
        self.drop_reference(link);
    }

    pub(super) fn report_received(&mut self, target: Target<F::Token>, summary: &Summary, result: Result<()>) {
        let token = target.token;
        let received = self.conclude(target, summary, result);
        self.face.received(token, &received);
    }

    /// Lets go of the buffer, answers the sender, and returns what the receiver is to be told.
    #[inline]
    pub(super) fn conclude(&mut self, target: Target<F::Token>, summary: &Summary, result: Result<()>) -> Received {
        let Target { buffer, pool, offset, .. } = target;
        let mut received = Received { offset, ..summary.received(self.peers[summary.link].source(), buffer.len()) };
        drop(buffer);
        if result.is_err() {
            received.result = result;
            received.len = 0;
        }
        received.last = pool == PoolId::NONE || self.release_pool(pool);
        self.acknowledge(summary, result);
        received
    }
}
