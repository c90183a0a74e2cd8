//! Hands one message straight to the caller that polls, past the face's own queues.

use selvedge_domain::SHORT_COPY_MAX;
use selvedge_wire::Arrival;

use crate::credit::cost;
use crate::ids::MatcherId;
use crate::receive::matching::{Body, Summary, TINY, Unexpected};
use crate::receive::post::Unfilled;
use crate::{Engine, Face, Pattern, QueueId, Received, frame};

/// Tells the caller of a receive's outcome, past the face's queues. If it gives nothing, it has done nothing.
pub trait Tell<F: Face, R>: FnOnce(&mut F, F::Token, &Received) -> Option<R> {}

impl<F: Face, R, T: FnOnce(&mut F, F::Token, &Received) -> Option<R>> Tell<F, R> for T {}

/// An active message of fewer than [`ShortActive::LIMIT`] bytes, which lie where they arrived. It holds no budget.
#[derive(Clone, Copy)]
pub struct ShortActive<'a> {
    /// What the sender attached.
    pub word: u64,
    /// The header.
    pub header: &'a [u8],
    /// The payload.
    pub payload: &'a [u8],
}

impl ShortActive<'_> {
    /// Header and payload together are shorter than this.
    pub const LIMIT: usize = TINY;
}

/// What became of a message.
pub enum Taken<R, A> {
    /// It has completed a receive, and the caller has made this of that.
    Received(R),
    /// The caller has accepted it as an active message, and made this of it.
    Active(A),
    /// It waits for its receive.
    Held,
}

impl<F: Face> Engine<F> {
    /// Copies a short message to the oldest receive, if that takes it and nothing is owed for it, or else does nothing.
    /// `tell` gets the outcome just before, and may decline too. A burst for several receives is left to a delivery.
    #[inline(always)]
    pub fn take_expected<R>(&mut self, arrival: Arrival, tell: impl Tell<F, R>) -> Option<R> {
        const { assert!(SHORT_COPY_MAX < TINY, "a short message costs no bytes") };
        let Arrival { link, head, payload, is_answer } = arrival;
        if !frame::is_simple_message(head) || payload.len() > SHORT_COPY_MAX {
            return None;
        }
        let peer = self.peers.get_mut(link).filter(|peer| peer.link.receive_credit.has_slack_for(0))?;
        let posted = &mut self.receiver.matchers.get_mut(peer.matchers().for_class(frame::class_of(head)))?.posted;
        if !posted.is_unhashed() || !is_answer && posted.order.len != 1 {
            return None;
        }
        self.receiver.receives.forget_first(
            &mut posted.order,
            #[inline(always)]
            |receive| {
                if !receive.filter.matches(link, head.words[0]) {
                    std::hint::cold_path();
                    return None;
                }
                let room = receive.buffer.borrowed_mut(payload.len())?;
                let message = Summary::simple(link, head, payload.len()).received(peer.source(), payload.len());
                let told = tell(&mut self.face, receive.token, &message)?;
                peer.link.receive_credit.charge(0);
                selvedge_domain::copy_short(room, payload);
                Some(told)
            },
        )
    }

    /// Copies the message that a receive would take to `room`, if it is whole, fits and needs no answer, or else does
    /// nothing. `tell` gets the outcome just before, and may decline too.
    #[inline(always)]
    pub fn take_early<R>(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        room: &mut [u8],
        tell: impl FnOnce(&mut F, &Received) -> Option<R>,
    ) -> Option<R> {
        let filter = self.filter_of_live(pattern)?;
        let matcher = self.receiver.matchers.get_mut(MatcherId::of(queue, pattern.class))?;
        let index = matcher.unexpected.find(&self.receiver.unexpected, self.receiver.seed, filter)?;
        matcher.unexpected.forget(
            &mut self.receiver.unexpected,
            index,
            #[inline(always)]
            |Unexpected { summary, body, .. }| {
                let bytes = match &*body {
                    Body::Tiny(bytes) => &bytes[..],
                    Body::Buffered(bounce) => &bounce.0[..],
                    _ => return None,
                };
                let bytes = bytes.get(..summary.len).filter(|it| it.len() <= room.len() && !summary.ack.is_wanted())?;
                let peer = self.peers.get_mut(summary.link).filter(|peer| peer.outlasts_a_reference())?;
                let told = tell(&mut self.face, &summary.received(peer.source(), summary.len))?;
                selvedge_domain::copy(room, bytes);
                peer.drop_spare_reference();
                peer.messages.held -= 1;
                self.budget.remove_held(1);
                if let Body::Buffered(bounce) = body {
                    self.receiver.bounce_buffers.give_back(std::mem::take(bounce));
                }
                Some(told)
            },
        )
    }

    /// Deals with any message for which nothing is owed, or else does nothing. Bursts are left to a delivery, except
    /// those of active messages. `tell` gets a receive's outcome.
    #[inline(always)]
    pub fn take<R, A>(
        &mut self,
        Arrival { link, head, payload: bytes, is_answer }: Arrival,
        tell: impl FnOnce(&mut F, F::Token, &Received) -> R,
        accept: impl FnOnce(ShortActive) -> Option<A>,
    ) -> Option<Taken<R, A>> {
        let cost = cost(bytes.len());
        let peer = self.peers.get_mut(link).filter(|peer| peer.link.receive_credit.has_slack_for(cost))?;
        let taken = if frame::is_simple_message(head) {
            let matcher = self.receiver.matchers.get_mut(peer.matchers().for_class(frame::class_of(head)))?;
            if !is_answer && matcher.posted.order.len != 1 {
                return None;
            }
            match self.fill_receive(link, head, bytes) {
                Ok(filled) => Taken::Received(tell(&mut self.face, filled.token, &filled.message)),
                Err(Unfilled::Unexpected) if is_answer => {
                    self.hold_simple(link, &{ *head }, bytes).map(|()| Taken::Held)?
                }
                Err(_) => return None,
            }
        } else {
            let (header, payload) = bytes.split_at_checked(frame::simple_active_header(head)?.into())?;
            let peer = &self.peers[link];
            let is_next = !self.has_active() && peer.messages.backlog.is_empty() && !peer.link.is_closing();
            let active = ShortActive { word: head.words[0], header, payload };
            Taken::Active(Some(active).filter(|_| is_next && bytes.len() < ShortActive::LIMIT).and_then(accept)?)
        };
        self.peers[link].link.receive_credit.charge(cost);
        Some(taken)
    }
}
