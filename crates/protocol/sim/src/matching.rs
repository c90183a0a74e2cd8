//! The reference model of matching: two lists, searched from the front. It learns of messages from the frames.

use std::collections::{BTreeSet, VecDeque};

use selvedge_base::error::Error;
use selvedge_engine::{Active, MessageId, Pattern, frame};
use selvedge_wire::LinkId;

use crate::coverage::Seen;
use crate::messages::{Fate, Message, TAG_BITS};
use crate::receives::Due;
use crate::transcript::Piece;
use crate::world::{Worker, World};

/// What one worker should hold. The numbers are those of the world's receives and messages.
#[derive(Default)]
pub struct Matching {
    pub posted: Vec<usize>,
    pub unexpected: Vec<usize>,
    /// Messages that are out of matching, and payloads of active messages that their senders still have.
    pub claimed: Vec<(usize, MessageId)>,
    /// Those of one link are handled in this order.
    pub actives: VecDeque<usize>,
    /// Active messages that their handlers have asked to be fetched.
    pub fetching: BTreeSet<usize>,
    /// Active messages whose handlers have kept them.
    pub lent: Vec<(usize, Active)>,
}

impl World {
    /// Follows a delivery.
    pub fn observe(&mut self, endpoint: usize, link: LinkId, piece: &Piece) {
        match piece.head.kind {
            frame::MESSAGE | frame::ANNOUNCE => {}

            frame::WINDOW => return self.note(Seen::Window),
            frame::WRITE_LIST if piece.head.flags & frame::LIST_PART == 0 => return self.note(Seen::GatheredWrites),
            frame::READ_LIST if piece.head.flags & frame::LIST_PART == 0 => return self.note(Seen::GatheredReads),
            _ => return,
        }
        let (number, worker) = ((piece.head.words[0] >> TAG_BITS) as usize, self.endpoints[endpoint].worker);
        if piece.first {
            self.message_begins(number, endpoint, link, piece);
        }
        if self.messages[number].fate != Fate::Arriving {
            return;
        }
        let active = self.messages[number].header.is_some();
        // A message can match when it begins, and then not until it is whole.
        let matched = !active && (piece.first || piece.last) && self.offer(worker, number);
        if matched || !piece.last {
            return;
        }
        self.messages[number].fate = Fate::Kept;
        let matching = &mut self.workers[worker].matching;
        if active { matching.actives.push_back(number) } else { matching.unexpected.push(number) }
    }

    fn message_begins(&mut self, number: usize, endpoint: usize, link: LinkId, piece: &Piece) {
        let (message, at) = (&mut self.messages[number], self.endpoints[endpoint]);
        let name = &mut self.names[message.name];
        assert!(
            name.last_arrived.insert(endpoint, number) < Some(number),
            "message {number} came out of order, or twice"
        );
        assert_eq!(name.slot, at.slot, "message {number} came to the wrong address slot");
        (message.at, message.announced) = (Some((endpoint, link)), piece.head.kind == frame::ANNOUNCE);
        let queue = self.workers[at.worker].queues.get(usize::from(message.envelope.context));
        message.misdirected = message.header.is_none() && !matches!(queue, Some(Some(_)));
        let refused = message.misdirected || self.workers[at.worker].engine.is_leaving(link);
        message.fate = if refused { Fate::Dropped } else { Fate::Arriving };
        if refused {
            self.refused.insert(self.slots_of(self.messages[number].name));
        }
        if self.messages[number].announced {
            self.note(if piece.head.flags & frame::SHORT_OF_CREDIT != 0 {
                Seen::ShortOfCredit
            } else {
                Seen::Announcement
            });
        }
    }

    fn takes(&self, worker: usize, context: usize, pattern: &Pattern, message: usize) -> bool {
        let Message { envelope, at, .. } = &self.messages[message];
        (usize::from(envelope.context), envelope.class) == (context, pattern.class)
            && (envelope.tag ^ pattern.tag) & !pattern.ignore == 0
            && pattern.from.is_none_or(|from| self.workers[worker].engine.link_of(from) == at.map(|(_, link)| link))
    }

    /// The oldest unexpected message that a pattern takes.
    pub fn first_match(&self, worker: usize, context: usize, pattern: &Pattern) -> Option<usize> {
        let mut unexpected = self.workers[worker].matching.unexpected.iter().copied();
        unexpected.find(|&message| self.takes(worker, context, pattern, message))
    }

    /// Gives a message to the oldest posted receive that takes it, if there is one.
    fn offer(&mut self, worker: usize, message: usize) -> bool {
        let found = self.workers[worker].matching.posted.iter().copied().find(|&receive| {
            self.takes(worker, self.receives[receive].context, &self.receives[receive].pattern, message)
        });
        found.inspect(|&receive| self.pair(receive, message)).is_some()
    }

    /// Lets a new receive take what has come.
    pub fn post(&mut self, number: usize) {
        let receive = &mut self.receives[number];
        let (worker, context, pattern) = (receive.worker, receive.context, receive.pattern);
        receive.posted = true;
        self.workers[worker].matching.posted.push(number);
        while self.receives[number].posted
            && let Some(message) = self.first_match(worker, context, &pattern)
        {
            self.pair(number, message);
        }
    }

    pub fn pair(&mut self, number: usize, message: usize) {
        let (receive, found) = (&mut self.receives[number], &mut self.messages[message]);
        (found.fate, found.faulty) = (Fate::Matched, found.faulty | receive.faulty);
        let len = found.bytes.len().min(receive.block.len() - receive.used);
        receive.due.push(Due::Message { message, offset: receive.used, len });
        receive.used += len;
        receive.posted &= receive.min_free.is_some_and(|least| receive.block.len() - receive.used >= least.max(1));
        let matching = &mut self.workers[receive.worker].matching;
        matching.posted.retain(|&other| other != number || receive.posted);
        matching.unexpected.retain(|&other| other != message);
    }

    pub fn withdraw(&mut self, number: usize) {
        self.fail_receive(number, Error::Cancelled);
    }

    /// The posted receives that only the peer on `link` can match.
    pub fn directed_at(&self, worker: usize, link: LinkId) -> Vec<usize> {
        let Worker { engine, matching, .. } = &self.workers[worker];
        let directed =
            |&number: &usize| self.receives[number].pattern.from.and_then(|it| engine.link_of(it)) == Some(link);
        matching.posted.iter().copied().filter(directed).collect()
    }

    pub fn fail_receive(&mut self, number: usize, error: Error) {
        let receive = &mut self.receives[number];
        receive.posted = false;
        receive.due.push(Due::Failure(error));
        self.workers[receive.worker].matching.posted.retain(|&other| other != number);
    }

    /// Follows a merger, after which directed receives may take messages that they could not before.
    pub fn match_again(&mut self, worker: usize) {
        for message in self.workers[worker].matching.unexpected.clone() {
            self.offer(worker, message);
        }
    }

    /// Drops the unmatched messages at a worker that `doomed` picks.
    pub fn forget(&mut self, worker: usize, doomed: impl Fn(&Message) -> bool) {
        let unexpected = &mut self.workers[worker].matching.unexpected;
        for number in unexpected.extract_if(.., |number| doomed(&self.messages[*number])).collect::<Vec<_>>() {
            self.messages[number].fate = Fate::Dropped;
        }
        for message in &mut self.messages {
            let here = message.at.is_some_and(|(endpoint, _)| self.endpoints[endpoint].worker == worker);
            if here && message.fate == Fate::Arriving && doomed(message) {
                message.fate = Fate::Dropped;
            }
        }
    }

    /// Drops the half-arrived messages of a link.
    pub fn forget_incomplete(&mut self, worker: usize, link: LinkId) {
        self.forget(worker, |it| it.at.is_some_and(|at| at.1 == link) && it.fate == Fate::Arriving);
    }

    /// Drops the unmatched messages that the engine has given up. That is right only for one that its sender has
    /// withdrawn, or whose bytes could not be had. Which of them were fetched in time is the engine's affair.
    pub fn forget_lost(&mut self, worker: usize, only: Option<LinkId>) {
        let doubtful = |&number: &usize| {
            let message = &self.messages[number];
            let cut_off = || message.faulty || self.is_disturbed(message.name);
            (message.aborted || message.announced && cut_off())
                && only.is_none_or(|link| message.at.is_some_and(|at| at.1 == link))
        };
        let mut doubtful: Vec<_> = self.workers[worker].matching.unexpected.iter().copied().filter(doubtful).collect();
        if doubtful.is_empty() {
            return;
        }
        let kept: BTreeSet<_> = self.workers[worker].engine.unexpected_tags().collect();
        doubtful.retain(|&number| !kept.contains(&self.messages[number].envelope.tag));
        self.workers[worker].matching.unexpected.retain(|number| !doubtful.contains(number));
        for number in doubtful {
            self.messages[number].fate = Fate::Dropped;
            if self.messages[number].aborted {
                self.note(Seen::Withdrawn);
            }
        }
    }

    pub fn forget_messages_for(&mut self, endpoint: usize) {
        let (worker, doomed) =
            (self.endpoints[endpoint].worker, |it: &Message| it.at.is_some_and(|at| at.0 == endpoint));
        self.forget(worker, doomed);
        let matching = &mut self.workers[worker].matching;
        matching.actives.retain(|&number| !doomed(&self.messages[number]));
        matching.claimed.retain(|&(number, _)| !doomed(&self.messages[number]));
    }

    pub fn close_queue(&mut self, worker: usize, context: usize) {
        let Some(queue) = self.workers[worker].queues[context].take() else { return };
        trace!(self, "worker {worker} closes queue {context}");
        for receive in self.workers[worker].matching.posted.clone() {
            if self.receives[receive].context == context {
                self.withdraw(receive);
            }
        }
        let in_queue = |it: &Message| it.header.is_none() && usize::from(it.envelope.context) == context;
        self.forget(worker, in_queue);
        for message in self.messages.iter_mut().filter(|it| it.fate == Fate::Dropped && in_queue(it)) {
            message.misdirected = true;
        }
        self.workers[worker].engine.close_queue(queue);
        self.check_events(worker);
    }
}
