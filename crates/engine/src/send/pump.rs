//! Moves what waits for a peer into its link. Whatever finds no room keeps its place and resumes there.

use selvedge_error::{Error, Result};
use selvedge_memory::STAGED_WHOLE;
use selvedge_wire::{FRAME_MAX, Head, LinkId, Outbox};

use crate::credit::cost;
use crate::frame::{Ack, Announcement, Flow, Frame, MessageHead};
use crate::ids::OperationId;
use crate::peer::park::Parking;
use crate::send::operation::{Fence, Request, Stage};
use crate::{Engine, Face, Protocol, Work, frame};

/// One call sends at most this many frames to a peer, so that arrivals and other peers get their turn.
const FRAMES_IN_A_ROW: usize = 256;

/// The frame that a link has taken a part of.
pub enum OpenFrame {
    Nothing,
    /// It lacks `left` more bytes of an operation.
    Operation {
        id: OperationId,
        left: usize,
    },
    /// It lacks `left` more bytes of the read that is first among the streams.
    Read {
        left: usize,
    },
    /// Its source is gone, and these bytes, from an offset, finish it.
    Remains(Box<[u8]>, usize),
}

/// What came of an attempt to send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Moved,
    /// There is nothing to send, or it waits for a frame from the peer.
    Idle,
    /// The link has no room.
    Blocked,
    /// The bytes to send are not on the host yet.
    Unready,
}

impl<F: Face> Engine<F> {
    /// Sends what waits, and advances copies. Returns whether anything moved.
    #[inline(always)]
    pub fn flush(&mut self, out: &mut impl Outbox) -> bool {
        let pending =
            self.dirty.len() | self.needs_credit.len() | self.settling.len as usize | self.unanswered.wanted();
        pending != 0 && self.flush_all(out)
    }

    /// Whether the last [`flush`](Self::flush) left work that no event will announce, so that sleep must be short.
    pub fn needs_polling(&self) -> bool {
        !self.settling.is_empty() || self.must_poll && !self.dirty.is_empty()
    }

    #[inline(never)]
    fn flush_all(&mut self, out: &mut impl Outbox) -> bool {
        self.must_poll = false;
        let mut moved = !self.settling.is_empty() && self.settle(out);
        if self.unanswered.wanted() > 0 {
            moved |= self.start_fetches() | self.overdraw_for_actives();
        }
        if !self.needs_credit.is_empty() {
            self.grant_credit();
        }
        for (link, name) in self.to_conceal.drain(..) {
            out.conceal(link, name);
        }
        // Peers that stay dirty go to the end again.
        let count = self.dirty.len();
        for at in 0..count {
            let link = self.dirty[at];
            self.peers[link].dirty = false;
            moved |= self.pump(out, link);
        }
        self.dirty.drain(..count);
        moved
    }

    #[inline]
    pub(crate) fn mark_dirty(&mut self, link: LinkId) {
        if !std::mem::replace(&mut self.peers[link].dirty, true) {
            self.dirty.push(link);
        }
    }

    pub(crate) fn pump(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        if !self.peers[link].is_up() || self.peers[link].said_goodbye {
            return false;
        }
        let mut moved = false;
        let throttled = !self.peers[link].throttled.is_empty() && self.widen_windows(link);
        let mut more = throttled | (self.peers[link].parking.may_send() && self.send_frames(out, link, &mut moved));
        if !self.peers[link].returning.is_empty() {
            moved |= self.recall_loans(out, link);
            more |= !self.peers[link].returning.is_empty();
        }
        let peer = &self.peers[link];
        if peer.shared_copy.is_some() || !peer.direct.is_empty() {
            moved |= self.copy_directly(out, link) | self.copy_share(out, link);
            more = true;
        }
        if self.peers[link].has_transfers() {
            moved |= self.advance_transfers(out, link);
            more = true;
        }
        if self.peers[link].parking != Parking::No {
            more |= self.advance_parking(out, link);
        }
        let peer = &mut self.peers[link];
        if peer.closing && peer.parking.may_send() && !more && peer.queue.is_empty() && peer.waiting.is_empty() {
            peer.said_goodbye = Frame::Goodbye { served: peer.served }.put(out, link, &[]);
            (moved, more) = (moved | peer.said_goodbye, !peer.said_goodbye);
            if peer.said_goodbye {
                out.hang_up(link);
            }
        }
        peer.update_fast_path();
        if more {
            self.mark_dirty(link);
        }
        moved
    }

    /// Returns whether more is ready to go.
    fn send_frames(&mut self, out: &mut impl Outbox, link: LinkId, moved: &mut bool) -> bool {
        for _ in 0..FRAMES_IN_A_ROW {
            if !matches!(self.peers[link].open_frame, OpenFrame::Nothing) && !self.continue_frame(out, link, moved) {
                return true;
            }
            *moved |= self.send_replies(out, link);
            let peer = &self.peers[link];
            if !peer.replies.is_empty() {
                return true;
            }
            let step = match (peer.queue.is_empty(), peer.streams.is_empty()) {
                (true, true) => return false,
                (false, true) => self.start_request(out, link),
                (true, false) => self.start_stream(out, link),
                // Streams and requests take turns, also across calls that find room for one frame.
                (false, false) => self.start_either(out, link),
            };
            if step != Step::Moved {
                return step != Step::Idle;
            }
            *moved = true;
        }
        self.must_poll = true;
        true
    }

    fn start_either(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        let streams_turn = self.peers[link].streams_turn;
        let mut start = |stream| if stream { self.start_stream(out, link) } else { self.start_request(out, link) };
        let step = start(streams_turn);
        match step {
            Step::Idle => return start(!streams_turn),
            // A buffer that is not ready holds up only its own queue.
            Step::Unready => return if start(!streams_turn) == Step::Moved { Step::Moved } else { Step::Unready },
            _ => {}
        }
        self.peers[link].streams_turn ^= step == Step::Moved;
        step
    }

    /// Sends the replies that the link takes, unless a frame is open.
    pub(crate) fn send_replies(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let peer = &mut self.peers[link];
        let between_frames = matches!(peer.open_frame, OpenFrame::Nothing) && peer.parking.may_send();
        !peer.replies.is_empty() && between_frames && peer.replies.send(out, link)
    }

    /// Returns whether the open frame is finished.
    fn continue_frame(&mut self, out: &mut impl Outbox, link: LinkId, moved: &mut bool) -> bool {
        loop {
            let open_frame = &mut self.peers[link].open_frame;
            let taken = match open_frame {
                OpenFrame::Nothing => return true,
                &mut OpenFrame::Operation { id, left } => {
                    let taken = self.operations[id].extend_frame(out, left, self.peers[link].limits.zero_copy);
                    self.took(link, id, taken, left);
                    taken
                }
                &mut OpenFrame::Read { left } => self.continue_read(out, link, left),
                OpenFrame::Remains(bytes, at) => {
                    let taken = out.extend(link, &bytes[*at..]);
                    *at += taken;
                    if *at == bytes.len() {
                        *open_frame = OpenFrame::Nothing;
                    }
                    taken
                }
            };
            if taken == 0 {
                return false;
            }
            *moved = true;
        }
    }

    /// Copies what the open frame still needs from memory that is about to be given back.
    pub(crate) fn detach_open_frame(&mut self, link: LinkId) {
        let open_frame = &mut self.peers[link].open_frame;
        let remains = match *open_frame {
            OpenFrame::Read { left } => vec![0; left],
            OpenFrame::Operation { id, left } => {
                let (operation, mut remains) = (&mut self.operations[id], Vec::with_capacity(left));
                while remains.len() < left {
                    let before = remains.len();
                    remains.extend_from_slice(operation.next_bytes(left - before));
                    operation.advance(remains.len() - before);
                }
                remains
            }
            _ => return,
        };
        *open_frame = OpenFrame::Remains(remains.into(), 0);
    }

    /// Opens a frame that carries the operation's next `head.len` bytes.
    pub(crate) fn open_frame(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        id: OperationId,
        head: &Head,
    ) -> Option<usize> {
        let (operation, len, zero_copy) =
            (&mut self.operations[id], head.len as usize, self.peers[link].limits.zero_copy);
        if !operation.lends(len, zero_copy) {
            return out.begin(link, head, operation.next_bytes(len));
        }
        out.begin(link, head, &[]).map(|_| operation.extend_frame(out, len, zero_copy))
    }

    /// Notes that the link took `taken` of the `left` bytes that an operation's frame lacked.
    pub(crate) fn took(&mut self, link: LinkId, id: OperationId, taken: usize, left: usize) {
        let operation = &mut self.operations[id];
        operation.advance(taken);
        let left = left - taken;
        self.peers[link].open_frame = if left > 0 { OpenFrame::Operation { id, left } } else { OpenFrame::Nothing };
        if left == 0 {
            self.frame_sent(link, id);
        }
    }

    /// Notes that the link has all of one of an operation's frames.
    pub(crate) fn frame_sent(&mut self, link: LinkId, id: OperationId) {
        let operation = &self.operations[id];
        if operation.moved == operation.wanted {
            self.all_sent(id);
        } else if operation.is_paused() {
            self.peers[link].streams.pop_front();
        }
    }

    /// Sends the next frame of the operation that is first in the queue.
    fn start_request(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        let peer = &mut self.peers[link];
        let id = peer.queue.first;
        let operation = &mut self.operations[id];
        if operation.stage == Stage::Started {
            return self.send_data(out, link, id, Flow::Write);
        }
        if peer.send_credit.frames == 0 || operation.stage == Stage::Offered {
            return Step::Idle;
        } else if operation.fence != Fence::None
            && let Some(step) = self.pass_fence(out, link, id)
        {
            return step;
        }
        let operation = &mut self.operations[id];
        if operation.work() != Work::Send && operation.offer(out, &self.peers[link]) {
            return self.send_offer(out, link, id);
        }
        match operation.request {
            Request::Message(message) => self.start_message(out, link, id, message),
            Request::Write { .. } => self.send_whole(out, link, id, 0),
            _ => self.send_short(out, link, id),
        }
    }

    /// Sends a request whose first frame has nothing of its buffer.
    pub(crate) fn send_short(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId) -> Step {
        let (peer, operation) = (&mut self.peers[link], &mut self.operations[id]);
        if !operation.first_frame(id).put(out, link, operation.prefix.bytes()) {
            return Step::Blocked;
        }
        peer.send_credit.spend(0);
        if operation.work() == Work::Flush {
            peer.send_credit.uncount();
        }
        operation.stage = Stage::Started;
        if operation.work() != Work::Write || operation.wanted == 0 {
            self.all_sent(id);
        }
        Step::Moved
    }

    fn start_message(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, message: MessageHead) -> Step {
        let (peer, operation) = (&self.peers[link], &mut self.operations[id]);
        let len = operation.prefix.bytes().len() + operation.wanted;
        let most = if operation.buffer.as_staged().is_some() { STAGED_WHOLE } else { FRAME_MAX };
        let eager = match operation.protocol {
            Protocol::Auto => len < peer.limits.rendezvous,
            wish => wish != Protocol::Rendezvous,
        };
        if !eager || len > most {
            self.announce(out, id, message, eager, false)
        } else if peer.send_credit.covers(cost(len)) {
            self.send_whole(out, link, id, cost(len))
        } else if peer.send_credit.worth_waiting_for(cost(len)) {
            Step::Idle
        } else {
            self.announce(out, id, message, eager, true)
        }
    }

    /// Sends a message or a write as one frame.
    fn send_whole(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, cost: i32) -> Step {
        let operation = &mut self.operations[id];
        match operation.buffer.fetch(0, operation.wanted) {
            Ok(ready) if ready == operation.wanted => {}
            Ok(_) => return self.wait_for_device(),
            Err(error) => return self.fail(id, Err(error)),
        }
        let prefix = operation.prefix.bytes();
        let len = prefix.len() + operation.wanted;
        let head = operation.first_frame(id).head(len);
        match operation.buffer.contiguous().filter(|_| len <= self.peers[link].limits.inline) {
            Some(bytes) if out.put(link, &head, prefix, bytes) => {
                self.peers[link].send_credit.spend(cost);
                operation.stage = Stage::Started;
                self.all_sent(id);
            }
            Some(_) => return Step::Blocked,
            None => {
                operation.prefix_left = prefix.len();
                let Some(taken) = self.open_frame(out, link, id, &head) else { return Step::Blocked };
                self.peers[link].send_credit.spend(cost);
                self.operations[id].stage = Stage::Started;
                self.took(link, id, taken, len);
            }
        }
        Step::Moved
    }

    /// `eager` says that it would have gone whole, if it could.
    fn announce(
        &mut self,
        out: &mut impl Outbox,
        id: OperationId,
        message: MessageHead,
        eager: bool,
        short_of_credit: bool,
    ) -> Step {
        let operation = &mut self.operations[id];
        let (link, peer) = (operation.link, &mut self.peers[operation.link]);
        let eager = eager && !operation.ack.on_match;
        // What a socket has taken may still be lost with its process, and no ping need follow it.
        let ack_arrival = operation.ack.on_arrival || !peer.limits.local;
        if !operation.offer(out, peer) && operation.wanted >= peer.limits.direct.max(1) && !peer.closing {
            operation.exposed = operation.buffer.contiguous().and_then(|bytes| out.expose(link, bytes));
        }
        let offer = operation.buffer.as_staged().filter(|_| peer.limits.local).and_then(|memory| memory.offer());
        if offer.is_some() && operation.exposed.is_none() {
            // The name leads to no bytes. It lets the receiver ask whether the offer has been revoked.
            operation.exposed = out.expose(link, &[]);
        }
        let readable = operation.exposed.is_some() && !(peer.limits.local && operation.buffer.contiguous().is_none());
        let announcement = Announcement {
            operation: id.into(),
            message,
            len: operation.wanted,
            exposed: operation.exposed.unwrap_or_default(),
            readable,
            ack_arrival,
            eager: eager && operation.protocol != Protocol::Paced,
            short_of_credit,
        };
        self.scratch.clear();
        self.scratch.extend_from_slice(operation.prefix.bytes());
        if let Some(offer) = offer.filter(|offer| offer.len() <= frame::OFFER_MAX) {
            self.scratch.extend(offer);
        }
        if !Frame::Announce(announcement).put(out, link, &self.scratch) {
            return Step::Blocked;
        }
        // A pull shows that the message is matched.
        operation.ack = Ack { on_arrival: ack_arrival, on_match: false };
        (operation.stage, operation.prefix_left) = (Stage::Announced, 0);
        peer.send_credit.spend(0);
        self.operations.unlink(&mut peer.queue, id);
        self.operations.push(&mut peer.waiting, id);
        if !eager {
            self.exempt_from_flushes(id);
        }
        Step::Moved
    }

    /// Sends the next fragment of a long write or of a pulled message.
    pub(crate) fn send_data(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, flow: Flow) -> Step {
        let operation = &mut self.operations[id];
        let most = (operation.wanted.min(operation.window) - operation.moved).min(self.fragment);
        let ready =
            if operation.aborted { Err(Error::Cancelled) } else { operation.buffer.fetch(operation.moved, most) };
        match ready {
            Ok(0) => self.wait_for_device(),
            Ok(len) => {
                let head = Frame::Data { flow, offset: operation.moved as u64 }.head(len);
                let Some(taken) = self.open_frame(out, link, id, &head) else { return Step::Blocked };
                self.took(link, id, taken, len);
                Step::Moved
            }
            Err(error) => {
                if !(Frame::Abort { flow, error }).put(out, link, &[]) {
                    return Step::Blocked;
                }
                // A receiver that owes an acknowledgement may have sent it already, so the operation must stay to take it.
                if flow != Flow::Write && operation.awaits_ack() && operation.result.is_none() {
                    self.all_sent(id);
                    self.operations[id].result = Some(Err(error));
                    return Step::Moved;
                }
                self.fail(id, Err(error))
            }
        }
    }

    fn wait_for_device(&mut self) -> Step {
        self.must_poll = true;
        Step::Unready
    }

    fn fail(&mut self, id: OperationId, result: Result<()>) -> Step {
        self.finish(id, result);
        Step::Moved
    }
}
