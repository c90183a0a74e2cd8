//! Gives the log to a rail that takes frames, and not bytes.

use crate::{HEAD_LEN, Head, WHOLE_MAX};
use zerocopy::FromBytes;

use crate::replay::{KEPT_MAX, LINE, Replay, SHORT, padding, span};

/// A rail that lays frames out in its own way. Its calls are those of [`Outbox`](crate::Outbox).
pub trait FrameRail {
    /// Sends a frame that arrives in one piece, or returns false.
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool;
    /// Starts a frame, and says how many bytes of `part` it took. If the frame is `stable`, each part stays as it is
    /// until it is taken or the rail has let go.
    fn begin(&mut self, head: &Head, part: &[u8], stable: bool) -> Option<usize>;
    /// Continues the open frame, and says how many bytes of `part` it took.
    fn extend(&mut self, part: &[u8]) -> usize;
}

/// The frame that the rail has taken a part of.
#[derive(Default)]
pub struct Feed {
    left: usize,
    /// The padding after it.
    tail: usize,
}

impl Replay {
    /// Gives `rail` what it takes, and says whether it took anything.
    pub fn feed(&mut self, rail: &mut impl FrameRail) -> bool {
        let Some(attached) = self.rail else { return false };
        let greets = attached.resumption_sent < LINE;
        if greets {
            let (head, _) = Head::read_from_prefix(&attached.resumption).expect("a line holds a head");
            if !rail.put(&head, &[]) {
                return false;
            }
            self.advance(LINE);
        }
        let before = self.sent;
        while attached.resumed && self.sent < self.log.end() && self.feed_once(rail) {}
        self.log.release(self.sent);
        greets || self.sent > before
    }

    /// Adds a short frame that `send` has given to the rail. That is asked only if nothing must go before the frame.
    #[inline(always)]
    pub fn put_through(&mut self, head: &Head, payload: &[u8], send: impl FnOnce() -> bool) -> bool {
        let is_ready = self.rail.as_ref().is_some_and(|rail| rail.resumed && rail.resumption_sent == LINE);
        let is_next = is_ready && self.sent == self.log.end() && !self.receiver.is_half_due();
        let is_sent = is_next && payload.len() <= SHORT && self.log.copied() < KEPT_MAX && send();
        if is_sent {
            self.add_short(head, payload, &[], false);
            self.sent = self.last_frame;
        }
        is_sent
    }

    fn feed_once(&mut self, rail: &mut impl FrameRail) -> bool {
        if self.feed.left > 0 {
            let (run, _) = self.log.run_at(self.sent);
            let taken = rail.extend(&run[..run.len().min(self.feed.left)]);
            self.note_fed(taken);
            return taken > 0;
        }
        let head = Head { link: 0, ..self.log.head_at(self.sent).expect("a frame starts here") };
        let (len, (before, tail)) = (head.len as usize, padding(head.len as usize));
        let payload = self.sent + (HEAD_LEN + before) as u64;
        if len <= WHOLE_MAX {
            let whole = self.log.run_at(self.sent).0.get(..span(len) as usize);
            let taken = whole.is_some_and(|frame| rail.put(&head, &frame[HEAD_LEN + before..][..len]));
            self.advance(if taken { span(len) as usize } else { 0 });
            return taken;
        }
        let (run, borrowed) = self.log.run_at(payload);
        // The log's own bytes may move as it grows, so only a frame that is all borrowed is stable.
        let (part, stable) = (&run[..run.len().min(len)], borrowed && run.len() >= len);
        let Some(taken) = (!part.is_empty()).then(|| rail.begin(&head, part, stable)).flatten() else { return false };
        self.feed = Feed { left: len, tail };
        self.advance(HEAD_LEN + before);
        self.note_fed(taken);
        true
    }

    fn note_fed(&mut self, taken: usize) {
        self.feed.left -= taken;
        self.advance(taken + if self.feed.left == 0 { self.feed.tail } else { 0 });
    }
}
