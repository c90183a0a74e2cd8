//! Moves what waits for a peer into its link. Whatever finds no room keeps its place and resumes there.

use selvedge_base::error::{Error, Result};
use selvedge_wire::{Head, LinkId, Outbox};

use crate::frame::{Flow, Frame};
use crate::ids::OperationId;
use crate::{Engine, Face};

/// One call sends at most this many frames to a peer, so that arrivals and other peers get their turn.
const FRAMES_IN_A_ROW: usize = 256;

/// The frame that a link has taken a part of.
#[derive(Default)]
pub enum OpenFrame {
    #[default]
    Nothing,
    /// It lacks `left` more bytes of an operation.
    Operation { id: OperationId, left: usize },
    /// It lacks `left` more bytes of the read that is first among the streams.
    Read { left: usize },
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
    /// The request lets this turn pass, in case more join it.
    Gathering,
}

impl<F: Face> Engine<F> {
    /// Returns whether more is ready to go.
    pub(crate) fn send_frames(&mut self, out: &mut impl Outbox, link: LinkId, moved: &mut bool) -> bool {
        for _ in 0..FRAMES_IN_A_ROW {
            if !self.peers[link].link.outgoing.is_between_frames() && !self.continue_frame(out, link, moved) {
                return true;
            }
            if self.peers[link].link.reach.as_ref().is_some_and(|it| it.has_untold()) && !self.tell_keys(out, link) {
                return true;
            }
            *moved |= self.send_replies(out, link);
            let peer = &self.peers[link];
            if !peer.link.outgoing.replies.is_empty() {
                return true;
            }
            let step = match (peer.sends.has_unsent(), !peer.link.outgoing.streams.is_empty()) {
                (false, false) => return false,
                (true, false) => self.start_request(out, link),
                (false, true) => self.start_stream(out, link),
                // Streams and requests take turns, also across calls that find room for one frame.
                (true, true) => self.start_either(out, link),
            };
            if step != Step::Moved {
                // Nothing will announce that its patience is over, so nobody may sleep.
                *moved |= step == Step::Gathering;
                return step != Step::Idle;
            }
            *moved = true;
        }
        self.work.keep_polling();
        true
    }

    fn start_either(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        let streams_turn = !self.peers[link].link.outgoing.requests_turn;
        let mut start = |stream| if stream { self.start_stream(out, link) } else { self.start_request(out, link) };
        let step = start(streams_turn);
        match step {
            Step::Idle => return start(!streams_turn),
            // A buffer that is not ready holds up only its own queue.
            Step::Unready => return if start(!streams_turn) == Step::Moved { Step::Moved } else { Step::Unready },
            Step::Gathering => return if start(!streams_turn) == Step::Moved { Step::Moved } else { step },
            _ => {}
        }
        self.peers[link].link.outgoing.requests_turn ^= step == Step::Moved;
        step
    }

    /// Sends the replies that the link takes, unless a frame is open.
    pub(crate) fn send_replies(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let peer = &mut self.peers[link];
        let between_frames = peer.link.outgoing.is_between_frames() && peer.link.parking().may_send();
        !peer.link.outgoing.replies.is_empty() && between_frames && peer.link.outgoing.replies.send(out, link)
    }

    /// Returns whether the open frame is finished.
    fn continue_frame(&mut self, out: &mut impl Outbox, link: LinkId, moved: &mut bool) -> bool {
        loop {
            let open_frame = &mut self.peers[link].link.outgoing.open_frame;
            let taken = match open_frame {
                OpenFrame::Nothing => return true,
                &mut OpenFrame::Operation { id, left } => {
                    let taken = self.sender.operations[id].extend_frame(out, left, self.peers[link].limits().zero_copy);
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
    pub(super) fn detach_open_frame(&mut self, link: LinkId) {
        let open_frame = &mut self.peers[link].link.outgoing.open_frame;
        let remains = match *open_frame {
            OpenFrame::Read { left } => vec![0; left],
            OpenFrame::Operation { id, left } => {
                let (operation, mut remains) = (&mut self.sender.operations[id], Vec::with_capacity(left));
                while remains.len() < left {
                    let before = remains.len();
                    remains.extend_from_slice(operation.next_bytes(left - before));
                    operation.cursor.advance(remains.len() - before);
                }
                remains
            }
            _ => return,
        };
        *open_frame = OpenFrame::Remains(remains.into(), 0);
    }

    /// Opens a frame that carries the operation's next `head.len` bytes.
    pub(super) fn open_frame(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        id: OperationId,
        head: &Head,
    ) -> Option<usize> {
        let (operation, len, zero_copy) =
            (&mut self.sender.operations[id], head.len as usize, self.peers[link].limits().zero_copy);
        if !operation.lends(len, zero_copy) {
            return out.begin(link, head, operation.next_bytes(len));
        }
        out.begin(link, head, &[]).map(|_| operation.extend_frame(out, len, zero_copy))
    }

    /// Notes that the link took `taken` of the `left` bytes that an operation's frame lacked.
    pub(super) fn took(&mut self, link: LinkId, id: OperationId, taken: usize, left: usize) {
        let operation = &mut self.sender.operations[id];
        operation.cursor.advance(taken);
        let left = left - taken;
        self.peers[link].link.outgoing.open_frame =
            if left > 0 { OpenFrame::Operation { id, left } } else { OpenFrame::Nothing };
        if left == 0 {
            self.frame_sent(link, id);
        }
    }

    /// Notes that the link has all of one of an operation's frames.
    pub(super) fn frame_sent(&mut self, link: LinkId, id: OperationId) {
        let operation = &self.sender.operations[id];
        if operation.cursor.is_at_end() {
            self.all_sent(id);
        } else if operation.is_paused() {
            self.peers[link].link.outgoing.streams.pop_front();
        }
    }

    /// Sends the next fragment of a long write or of a pulled message.
    pub(super) fn send_data(&mut self, out: &mut impl Outbox, link: LinkId, id: OperationId, flow: Flow) -> Step {
        let operation = &mut self.sender.operations[id];
        let most = operation.cursor.allowed().min(self.sender.fragment);
        let ready = if operation.aborted {
            Err(Error::Cancelled)
        } else {
            operation.buffer.fetch_step(operation.cursor.moved(), most)
        };
        match ready {
            Ok((0, _)) => self.wait_for_device(),
            Ok((len, ends_element)) => {
                let head = Frame::Data { flow, offset: operation.cursor.moved() as u64, ends_element }.head(len);
                let Some(taken) = self.open_frame(out, link, id, &head) else { return Step::Blocked };
                self.took(link, id, taken, len);
                Step::Moved
            }
            Err(error) => {
                if !(Frame::Abort { flow, error }).put(out, link, &[]) {
                    return Step::Blocked;
                }
                // The receiver's acknowledgement may be on its way, so the operation must stay to take it.
                if flow != Flow::Write && operation.awaits_ack() && operation.result.is_none() {
                    self.all_sent(id);
                    self.sender.operations[id].result = Some(Err(error));
                    return Step::Moved;
                }
                self.fail_unsent(id, Err(error))
            }
        }
    }

    pub(super) fn wait_for_device(&mut self) -> Step {
        self.work.keep_polling();
        Step::Unready
    }

    pub(super) fn fail_unsent(&mut self, id: OperationId, result: Result<()>) -> Step {
        self.finish(id, result);
        Step::Moved
    }
}
