//! Plain and tagged messages.

use crate::buffer::{lend, lend_mut};
use crate::operation::State;
use crate::slots::{Ended, Party};
use crate::{Endpoint, Filter, Level, Operation, Options, Outcome, Peer, Sink, Source};

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The sender. Send to it in order to reply.
    pub from: Peer,
    /// The tag, or 0 if there is none.
    pub tag: u64,
    /// The word that the sender added with [`Options::data`].
    pub data: Option<u64>,
    /// The number of bytes.
    pub len: usize,
}

/// A message that was received whole.
#[derive(Debug)]
pub struct Message<B> {
    /// Its sender, tag and length.
    pub header: Header,
    /// The buffer that was given to the receive. The message is at its start.
    pub buffer: B,
}

impl<B: AsRef<[u8]>> Message<B> {
    /// The bytes of the message.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.header.len]
    }
}

impl Message<Vec<u8>> {
    /// The buffer, cut to the length of the message.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.buffer.truncate(self.header.len);
        self.buffer
    }
}

impl<B: Sink> Outcome for Message<B> {
    type Buffer = B;

    #[inline]
    fn from_success(buffer: B, ended: &Ended) -> Self {
        Self { header: ended.header.expect("a receive that succeeds has matched a message"), buffer }
    }
}

impl Endpoint {
    /// Sends a message without a tag. It ends when the buffer is free, which for a large one needs a matching receive.
    #[inline(always)]
    pub fn send<B: Source>(&self, to: Peer, buffer: B) -> Operation<'_, B> {
        self.send_with(to, Options::new(), buffer)
    }

    /// Sends a message with a tag.
    #[inline(always)]
    pub fn send_tagged<B: Source>(&self, to: Peer, tag: u64, buffer: B) -> Operation<'_, B> {
        self.send_with(to, Options::new().tag(tag), buffer)
    }

    /// Sends a message as `options` say.
    #[inline(always)]
    pub fn send_with<B: Source>(&self, to: Peer, options: Options, buffer: B) -> Operation<'_, B> {
        let bytes = buffer.host().filter(|_| options.allows_fast_path(Level::Inject));
        if bytes.is_some_and(|bytes| self.by_shortcut(to, |it, to| it.send(to, options.envelope(), bytes))) {
            return Operation::new(self, buffer, State::Done);
        }
        Operation::start_apart(self, buffer, move |buffer| self.start_send(to, options, buffer))
    }

    fn start_send<B: Source>(&self, to: Peer, options: Options, buffer: &mut B) -> crate::Result<State> {
        let (mut session, to) = self.enter_for(to)?;
        if options.allows_fast_path(Level::Inject)
            && buffer.host().is_some_and(|bytes| session.try_send(to, options.envelope(), bytes))
        {
            return Ok(State::Done);
        }
        // SAFETY: the operation keeps the buffer until the engine reports its token.
        let lent = unsafe { lend(buffer) }?;
        let how = options.how(Level::Inject);
        Ok(State::posting(&mut session, Party::To(to), |session, token| {
            session.send(to, options.envelope(), lent, how, token)
        }))
    }

    /// Receives the next message without a tag, from any peer.
    /// One that is longer than `buffer` gives [`Error::Truncated`](crate::Error::Truncated).
    #[inline(always)]
    pub fn recv<B: Sink>(&self, buffer: B) -> Operation<'_, Message<B>> {
        self.recv_with(Filter::plain(), buffer)
    }

    /// Receives the next message with `tag`, from any peer.
    #[inline(always)]
    pub fn recv_tagged<B: Sink>(&self, tag: u64, buffer: B) -> Operation<'_, Message<B>> {
        self.recv_with(Filter::tagged(tag), buffer)
    }

    /// Receives the next message that `filter` matches. Receives match in the order in which they were started.
    #[inline(always)]
    pub fn recv_with<B: Sink>(&self, filter: Filter, mut buffer: B) -> Operation<'_, Message<B>> {
        match self.post_by_shortcut(filter, &mut buffer) {
            Some(state) => Operation::new(self, buffer, state),
            None => Operation::start_apart(self, buffer, move |buffer| self.start_receive(filter, buffer)),
        }
    }

    #[inline(always)]
    fn post_by_shortcut<B: Sink>(&self, filter: Filter, buffer: &mut B) -> Option<State> {
        let (pattern, mut shortcut) = (filter.pattern(self).ok()?, self.shared.worker.shortcut()?);
        // SAFETY: the operation keeps the buffer until the engine reports its token.
        let (lent, token) = (unsafe { lend_mut(buffer) }.ok()?, shortcut.face().slots.open(Party::Anyone));
        let posted = shortcut.post(self.shared.queue, pattern, lent, || Some(token));
        if posted.is_none() {
            shortcut.face().slots.close(token);
        }
        posted.map(|(receive, _)| State::posted(token, receive))
    }

    fn start_receive<B: Sink>(&self, filter: Filter, buffer: &mut B) -> crate::Result<State> {
        let (pattern, mut session) = (filter.pattern(self)?, self.enter()?);
        // SAFETY: the operation keeps the buffer until the engine reports its token.
        let lent = unsafe { lend_mut(buffer) }?;
        let token = session.face().slots.open(Party::Anyone);
        let answer = session.receive(self.shared.queue, pattern, lent, token);
        Ok(State::receiving(&mut session, token, answer))
    }
}
