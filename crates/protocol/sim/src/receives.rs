//! Receives, peeks, cancels and handles, and compares each outcome with the model's.

use selvedge_base::error::{Error, Result};
use selvedge_domain::Buffer;
use selvedge_engine::{Class, Fetched, MessageId, Pattern, ReceiveId, Received, Receiving};

use crate::coverage::Seen;
use crate::memory::{Block, Lent, lend};
use crate::messages::{Fate, Message, TAG_BITS};
use crate::recorder::Token;
use crate::scenario::Dice;
use crate::world::{Life, Name, World};

/// An outcome that a receive is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Message {
        message: usize,
        offset: usize,
        len: usize,
    },
    /// It ends with no message: it was cancelled, or the peer at which it was directed has gone.
    Failure(Error),
}

pub struct Receive {
    pub worker: usize,
    pub context: usize,
    pub pattern: Pattern,
    pub block: Block,
    pub faulty: bool,

    /// Set if it takes many messages.
    pub min_free: Option<usize>,
    pub used: usize,
    pub posted: bool,
    pub due: Vec<Due>,
    pub id: Option<ReceiveId>,
}

/// Whether a link that ends with `error` takes the receives that are directed at its peer with it.
pub fn fails_receives(error: Error) -> bool {
    !matches!(error, Error::Cancelled | Error::PeerClosed)
}

impl World {
    /// A context whose queue is open, and a pattern.
    fn draw_pattern(&mut self, worker: usize) -> (usize, Pattern) {
        let context = usize::from(self.rng.percent(15) && self.workers[worker].queues[1].is_some());
        let usable = |name: &Name| {
            let owner = &self.endpoints[name.owner];
            !name.released && owner.worker == worker && owner.life == Life::Open
        };
        let from = self.rng.index_where(&self.names, usable).filter(|_| self.rng.percent(35));
        let ignore = u64::MAX << TAG_BITS | self.rng.pick(&[0, 0, 0, 1, 6, u64::MAX]);
        let pattern = if self.rng.percent(75) { Pattern::tagged(self.rng.u64(..6), ignore) } else { Pattern::plain() };
        (context, Pattern { from: from.map(|name| self.names[name].peer), ..pattern })
    }

    fn new_receive(&mut self, worker: usize, context: usize, pattern: Pattern, len: usize) -> (usize, Buffer) {
        let block = self.arena.blank(len);
        // SAFETY: the arena outlives the engines.
        let Lent { buffer, faulty } = unsafe { lend(block, &self.scenario, &mut self.rng) };
        trace!(self, "worker {worker} makes receive {}: {len} bytes in {context}, {pattern:?}", self.receives.len());
        self.receives.push(Receive {
            worker,
            context,
            pattern,
            block,
            faulty,
            min_free: None,
            used: 0,
            posted: false,
            due: Vec::new(),
            id: None,
        });
        (self.receives.len() - 1, buffer)
    }

    /// Room for a message of `len` bytes, or sometimes not.
    fn draw_room(&mut self, len: usize) -> usize {
        if self.rng.percent(85) { len + self.rng.usize(..2) } else { self.scenario.len(&mut self.rng) }
    }

    pub fn receive(&mut self, worker: usize, many: bool) {
        let (context, pattern) = self.draw_pattern(worker);
        if !many {
            return self.receive_with(worker, context, pattern);
        }
        let len = self.rng.usize(..=3 * self.scenario.longest);
        let min_free = self.scenario.len(&mut self.rng);
        let (number, buffer) = self.new_receive(worker, context, pattern, len);
        self.receives[number].min_free = Some(min_free);
        self.post(number);
        let queue = self.workers[worker].queues[context].unwrap();
        self.workers[worker].engine.receive_many(queue, pattern, buffer, min_free, Token::Receive(number)).unwrap();
        self.fail_if_sender_has_gone(number);
        self.check_events(worker);
    }

    pub fn receive_with(&mut self, worker: usize, context: usize, pattern: Pattern) {
        let found = self.first_match(worker, context, &pattern);
        let len = self.draw_room(found.map_or(self.scenario.longest, |message| self.messages[message].bytes.len()));
        let (number, mut buffer) = self.new_receive(worker, context, pattern, len);
        self.post(number);
        let (queue, token) = (self.workers[worker].queues[context].unwrap(), Token::Receive(number));
        let (engine, mut out) = self.engine(worker);
        let by_shortcut = buffer.borrowed_mut(len).filter(|_| number % 2 == 0).and_then(|room| {
            // SAFETY: the arena outlives the engines.
            let same = unsafe { Buffer::host(room.as_mut_ptr(), len) };
            let posted = engine.post_at_once(queue, pattern, same, || Some(token));
            posted.map(|(id, _)| (Receiving::Pending(id), Seen::PostedByShortcut)).or_else(|| {
                engine.take_early(queue, pattern, room, |_, it| Some((Receiving::Done(*it), Seen::ReceivedByShortcut)))
            })
        });
        let receiving = match by_shortcut {
            Some((receiving, seen)) => {
                self.note(seen);
                Ok(receiving)
            }
            None => engine.receive(&mut out, queue, pattern, buffer, token),
        };
        self.fail_if_sender_has_gone(number);
        self.accepted(number, receiving);
    }

    fn fail_if_sender_has_gone(&mut self, number: usize) {
        let Receive { worker, pattern, posted, .. } = self.receives[number];
        let error = pattern.from.and_then(|from| self.workers[worker].engine.peer_error(from));
        if let Some(error) = error.filter(|&error| posted && fails_receives(error)) {
            self.fail_receive(number, error);
        }
    }

    fn accepted(&mut self, number: usize, receiving: Result<Receiving>) {
        match receiving.expect("a sound receive is accepted") {
            Receiving::Done(received) => self.receive_ended(number, &received),
            Receiving::Pending(id) => self.receives[number].id = Some(id),
        }
        self.check_events(self.receives[number].worker);
    }

    pub fn peek(&mut self, worker: usize) {
        let (context, pattern) = self.draw_pattern(worker);
        let (expected, queue) = (self.first_match(worker, context, &pattern), self.workers[worker].queues[context]);
        let found = self.workers[worker].engine.peek(queue.unwrap(), pattern);
        assert_eq!(found.map(|(_, seen)| (seen.tag >> TAG_BITS) as usize), expected, "a peek found the wrong message");
        let (Some((id, seen)), Some(message)) = (found, expected) else { return };
        self.check_envelope(message, &seen);
        if self.rng.bool() {
            trace!(self, "worker {worker} claims message {message}");
            self.note(Seen::Claim);
            let worker = &mut self.workers[worker];
            worker.engine.claim(id);
            worker.matching.unexpected.retain(|&other| other != message);
            worker.matching.claimed.push((message, id));
        }
    }

    /// Receives or discards a claimed message, if there is one.
    pub fn take_claimed(&mut self, worker: usize) -> bool {
        let claimed = &mut self.workers[worker].matching.claimed;
        let Some(at) = self.rng.choice(0..claimed.len()) else { return false };
        let (message, id) = claimed.swap_remove(at);
        if self.rng.percent(25) {
            self.discard(worker, message, id);
            return true;
        }
        let len = self.draw_room(self.messages[message].bytes.len());
        let (number, buffer) = self.new_receive(worker, 0, Pattern::plain(), len);
        self.pair(number, message);
        let (engine, mut out) = self.engine(worker);
        let receiving = engine.receive_claimed(&mut out, id, buffer, Token::Receive(number));
        let again = engine.receive_claimed(&mut out, id, Buffer::default(), Token::Receive(number));
        assert!(again.is_err(), "message {message} was taken twice");
        self.accepted(number, receiving);
        true
    }

    fn discard(&mut self, worker: usize, message: usize, id: MessageId) {
        let code = self.rng.pick(&[0, -7]);
        trace!(self, "worker {worker} discards message {message} with {code}");
        self.note(Seen::Discard);
        self.messages[message].fate = Fate::Discarded(code);
        self.workers[worker].engine.discard(id, code);
        self.check_events(worker);
    }

    /// Cancels a receive, which may have been matched or have ended long ago.
    pub fn cancel(&mut self, worker: usize) {
        let only_posted = self.rng.bool();
        let wanted = |receive: &Receive| receive.worker == worker && (receive.posted || !only_posted);
        let Some(number) = self.rng.index_where(&self.receives, wanted) else { return };
        let (Receive { posted, id, context, .. }, owner) = (&self.receives[number], &mut self.workers[worker]);
        let cancelled = match (id.filter(|_| self.rng.bool()), owner.queues[*context]) {
            (Some(id), _) => owner.engine.cancel(id),
            (None, Some(queue)) => owner.engine.cancel_named(queue, number as u64),
            (None, None) => false,
        };
        trace!(self, "worker {worker} cancels receive {number}: {cancelled}");
        assert_eq!(cancelled, *posted, "receive {number} can be cancelled if and only if it is unmatched");
        if cancelled {
            self.note(Seen::Cancel);
            self.withdraw(number);
        }
        self.check_events(worker);
    }

    /// Takes the next active message, or gives one back. Returns whether there was one.
    pub fn handle_active(&mut self, worker: usize) -> bool {
        let owner = &mut self.workers[worker];
        let lent = &mut owner.matching.lent;
        if !lent.is_empty() && (owner.matching.actives.is_empty() || self.rng.bool()) {
            let (number, active) = lent.swap_remove(self.rng.usize(..lent.len()));
            let message = &self.messages[number];
            assert!(Some(active.header()) == message.header, "active message {number} has the wrong header");
            let absent = active.pending.is_some() || active.fetched == Fetched::Failed;
            assert!(absent || active.payload() == message.bytes, "active message {number} has wrong bytes");
            owner.engine.recycle(active);
            return true;
        }
        let Some(active) = owner.engine.next_active() else { return false };
        let (number, actives) = ((active.word >> TAG_BITS) as usize, &mut owner.matching.actives);
        let oldest = actives.iter().position(|&other| self.messages[other].at == self.messages[number].at);
        // One that a handler has asked to be fetched has lost its place.
        let refetched = owner.matching.fetching.remove(&number);
        assert!(
            refetched || oldest.and_then(|at| actives.remove(at)) == Some(number),
            "active messages came out of order"
        );
        let message = &mut self.messages[number];
        assert_eq!(active.len, message.bytes.len());
        assert_eq!(active.pending.is_some() || active.fetched != Fetched::No, message.announced);
        match (active.pending, active.fetched) {
            (Some(_), _) if self.rng.percent(30) => {
                owner.matching.fetching.insert(number);
                owner.engine.fetch_active(active);
                return true;
            }
            (Some(id), _) => {
                assert!(!message.whole, "active message {number} was to come whole");
                owner.matching.claimed.push((number, id));
            }
            (None, Fetched::Failed) => {
                message.fate = Fate::Dropped;
                let Message { name, faulty, aborted, .. } = *message;
                assert!(faulty || aborted || self.is_disturbed(name), "active message {number} was lost");
            }
            (None, fetched) => {
                message.fate = Fate::Received;
                if fetched == Fetched::Yes {
                    self.note(Seen::Fetched);
                }
            }
        }
        self.workers[worker].matching.lent.push((number, active));
        self.note(Seen::ActiveMessage);
        true
    }

    fn check_envelope(&self, number: usize, received: &Received) {
        let Message { envelope, bytes, header, at, .. } = &self.messages[number];
        let (endpoint, link) = at.expect("it has arrived");
        let source = received.source.map(|source| (source.port, source.peer.index));
        assert_eq!(source, Some((self.endpoints[endpoint].port, link)), "message {number} has the wrong source");
        assert_eq!((received.tag, received.full_len), (envelope.tag, bytes.len()), "message {number}");
        if header.is_none() {
            assert_eq!(received.data, envelope.data, "message {number}");
        }
    }

    pub fn receive_ended(&mut self, number: usize, received: &Received) {
        let receive = &mut self.receives[number];
        let found = received.source.map(|_| (received.tag >> TAG_BITS) as usize);
        let is_its = |due: &Due| match *due {
            Due::Message { message, .. } => found == Some(message),
            Due::Failure(error) => received.result == Err(error) && received.tag == receive.pattern.tag,
        };
        // A pattern's tag looks like that of the first message, but no message comes with the receive's own failure.
        let is_failure = |due: &Due| matches!(due, Due::Failure(_)) && received.full_len == 0 && is_its(due);
        let at = receive.due.iter().position(is_failure).or_else(|| receive.due.iter().position(is_its));
        let Some(at) = at else { panic!("receive {number} got message {found:?}, and was owed {:?}", receive.due) };
        let (due, block, used) = (receive.due.remove(at), receive.block, receive.used);
        assert_eq!(received.last, !receive.posted && receive.due.is_empty(), "receive {number} is wrong about its end");
        match due {
            Due::Failure(Error::Cancelled) => assert!(received.source.is_none(), "a cancelled receive has a sender"),
            Due::Failure(_) => self.note(Seen::DirectedFailure),
            Due::Message { message, offset, len } => {
                assert_eq!(received.offset, offset, "receive {number} put message {message} in the wrong place");
                self.check_message(number, message, block.part(offset, len), received);
            }
        }
        if received.last {
            let rest = block.part(used, block.len() - used);
            assert!(self.arena.is_blank(rest), "receive {number} was written past its message");
            self.arena.retire(rest);
        } else {
            self.note(Seen::PieceOfMany);
        }
    }

    fn check_message(&mut self, receive: usize, number: usize, place: Block, received: &Received) {
        self.check_envelope(number, received);
        let Message { name, bytes, faulty, aborted, .. } = self.messages[number];
        let expected = if place.len() < bytes.len() { Err(Error::Truncated) } else { Ok(()) };
        self.messages[number].fate = if received.result == expected { Fate::Received } else { Fate::Dropped };
        match received.result {
            result if result == expected => {
                assert_eq!(received.len, place.len(), "receive {receive} has the wrong length");
                assert!(
                    self.arena.holds(place, &bytes[..place.len()]),
                    "receive {receive} has wrong bytes of message {number}"
                );
                self.note(if result.is_ok() { Seen::MessageReceived } else { Seen::Truncation });
            }
            Err(Error::Device(_)) if faulty => self.note(Seen::DeviceFailure),
            Err(Error::Cancelled | Error::PeerClosed) if aborted => {}
            Err(error) if self.fault_explains(name, error) => {}
            result => panic!("receive {receive} of message {number} ended with {result:?}"),
        }
        self.arena.retire(place);
    }

    /// Posts a receive that takes a worker's oldest unexpected message, if there is one.
    pub fn receive_oldest(&mut self, worker: usize) -> bool {
        let Some(&message) = self.workers[worker].matching.unexpected.first() else { return false };
        let envelope = self.messages[message].envelope;
        let pattern = if envelope.class == Class::Plain { Pattern::plain() } else { Pattern::tagged(envelope.tag, 0) };
        self.receive_with(worker, envelope.context.into(), pattern);
        true
    }
}
