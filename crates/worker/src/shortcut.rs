//! The way of a small message on shm. Each step does the usual case without a call, or else does nothing.
//!
//! So a face's entry point can be a leaf that needs no stack, and that jumps to its general twin when a step declines.

use std::sync::atomic::Ordering::Relaxed;

use selvedge_domain::Buffer;
use selvedge_engine::{
    ChannelId, Engine, Envelope, Face, Pattern, QueueId, ReceiveId, Received, Remote, ShortActive, Taken, Tell,
};
use selvedge_transport::{Owed, Polled, SHORT_MAX};
use selvedge_wire::{Arrival, PeerId};

use crate::Worker;
use crate::gate::{Gate, Passage};
use crate::state::State;

/// A short turn of a worker's usual owner. Nobody sleeps on such a worker, so there is nobody to wake.
pub struct Shortcut<'a, F: Face> {
    gate: &'a Gate<State<F>>,
    state: Passage<'a, State<F>>,
}

impl<F: Face> Worker<F> {
    /// As [`enter`](Self::enter), if that needs no lock.
    #[inline(always)]
    pub fn shortcut(&self) -> Option<Shortcut<'_, F>> {
        let gate = &self.shared.gate;
        Some(Shortcut { gate, state: gate.pass()? })
    }

    /// As [`shortcut`](Self::shortcut), for a worker that is known to be [`serial`](Self::serial). Any other has none.
    #[inline(always)]
    pub fn serial_shortcut(&self) -> Option<Shortcut<'_, F>> {
        let gate = &self.shared.gate;
        Some(Shortcut { gate, state: gate.pass_as_any_caller()? })
    }

    /// What any thread may call to make the next [`Shortcut::poll_expected`] decline.
    pub fn interrupter(&self) -> impl Fn() + Send + Sync + use<F> {
        let mailbox = self.shared.mailbox.clone();
        move || mailbox.ask_for_housekeeping()
    }

    /// Pays what a shortcut's send has [owed](Owed::Bell).
    pub fn ring(&self, peer: PeerId) {
        if let Ok(mut session) = self.enter() {
            session.state().links.ring(peer.index);
        }
    }
}

impl<F: Face> Shortcut<'_, F> {
    /// The face.
    #[inline(always)]
    pub fn face(&mut self) -> &mut F {
        &mut self.state.engine.face
    }

    /// Sends a message.
    #[inline(always)]
    pub fn send(&mut self, peer: PeerId, envelope: Envelope, bytes: &[u8]) -> Option<Owed> {
        let State { engine, links, .. } = &mut *self.state;
        let len = Some(bytes.len()).filter(|&len| len <= SHORT_MAX)?;
        engine.send_by(
            peer,
            envelope,
            len,
            #[inline(always)]
            |link, head| links.put_short(link, head, bytes, &[]),
        )
    }

    /// Sends an active message.
    #[inline(always)]
    pub fn send_active(&mut self, peer: PeerId, word: u64, header: &[u8], bytes: &[u8]) -> Option<Owed> {
        let State { engine, links, .. } = &mut *self.state;
        let len = Some(header.len() + bytes.len()).filter(|&len| len <= SHORT_MAX)?;
        engine.send_active_by(
            peer,
            word,
            (header.len(), len),
            #[inline(always)]
            |link, head| links.put_short(link, head, header, bytes),
        )
    }

    /// Sends a write, whose failure is a [`Loss`](crate::Loss).
    #[inline(always)]
    pub fn write(&mut self, channel: impl Into<ChannelId>, remote: Remote, bytes: &[u8]) -> Option<Owed> {
        let State { engine, links, .. } = &mut *self.state;
        let len = Some(bytes.len()).filter(|&len| len <= SHORT_MAX)?;
        engine.write_by(
            channel.into(),
            remote,
            len,
            #[inline(always)]
            |link, head| links.put_short(link, head, bytes, &[]),
        )
    }

    /// Posts a receive, if no message waits for one. `claim` gives its token once that is certain.
    #[inline(always)]
    pub fn post(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        claim: impl FnOnce() -> Option<F::Token>,
    ) -> Option<(ReceiveId, F::Token)> {
        self.state.engine.post_at_once(queue, pattern, buffer, claim)
    }

    /// Receives a message that waits whole. `tell` gets the outcome just before, and may decline.
    #[inline(always)]
    pub fn take_early<R>(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        room: &mut [u8],
        tell: impl FnOnce(&mut F, &Received) -> Option<R>,
    ) -> Option<R> {
        self.state.engine.take_early(queue, pattern, room, tell)
    }

    /// Takes one short message that the oldest receive waits for, if nothing has happened since the last
    /// [`poll`](Self::poll) but shortcuts. `tell` gets the outcome just before, in place of the face, and may decline.
    #[inline(always)]
    pub fn poll_expected<R>(&mut self, tell: impl Tell<F, R>) -> Polled<R> {
        if !self.state.is_calm || self.state.links.has_rung() {
            return Polled::More;
        }
        self.take_one::<true, _>(
            #[inline(always)]
            |engine, arrival| engine.take_expected(arrival, tell),
        )
    }

    /// As [`poll_expected`](Self::poll_expected), for any one message. `accept` may take a short active one.
    /// The caller has no outcomes or active messages waiting, apart from those in the engine.
    #[inline(always)]
    pub fn poll<R, A>(
        &mut self,
        tell: impl FnOnce(&mut F, F::Token, &Received) -> R,
        accept: impl FnOnce(ShortActive) -> Option<A>,
    ) -> Polled<Taken<R, A>> {
        let State { engine, links, is_calm, .. } = &mut *self.state;
        *is_calm = !(links.has_slow_work() | engine.has_work() | engine.has_active());
        if !*is_calm {
            return Polled::More;
        }
        self.take_one::<false, _>(
            #[inline(always)]
            |engine, arrival| engine.take(arrival, tell, accept),
        )
    }

    #[inline(always)]
    fn take_one<const SHORT: bool, T>(&mut self, take: impl FnOnce(&mut Engine<F>, Arrival) -> Option<T>) -> Polled<T> {
        let State { engine, links, pace, .. } = &mut *self.state;
        self.gate.polled.store(true, Relaxed);
        let polled = links.take_one::<SHORT, T>(
            #[inline(always)]
            |arrival| take(engine, arrival),
        );
        match polled {
            Polled::Nothing if !pace.idle_quietly() => return Polled::More,
            Polled::Taken(_) => pace.worked = true,
            _ => {}
        }
        polled
    }
}
