//! Messages that the program sees before it chooses a buffer: probed, claimed and active ones.

use std::fmt;

use selvedge_worker::MessageId;

use crate::buffer::{lend, lend_mut};
use crate::completion_table::Session;
use crate::operation::State;
use crate::slots::{Ended, Party};
use crate::{Endpoint, Error, Filter, Header, Level, Message, Next, Operation, Options, Peer, Result, Sink, Source};

/// A message that no receive can match any more. Dropping it discards the message.
pub struct Claimed<'a> {
    /// Its sender, tag and length.
    pub header: Header,
    endpoint: &'a Endpoint,
    /// Until it is received or discarded.
    id: Option<MessageId>,
}

/// An active message: a number, a short header and a payload. Dropping it discards the payload.
///
/// A large payload stays with its sender until [`recv`](Self::recv) asks for it.
pub struct Active<'a> {
    endpoint: &'a Endpoint,
    from: Peer,
    /// Until it is dropped.
    message: Option<selvedge_worker::Active>,
}

impl Endpoint {
    /// Waits until a message that `filter` matches has arrived, and leaves it for a receive.
    pub fn probe(&self, filter: Filter) -> Next<'_, Header> {
        Next::fallible(self, move |session| Some(self.peek(session, filter)?.map(|(_, header)| header)))
    }

    /// Waits for a message that `filter` matches, and reserves it for the caller, who can then size a buffer for it.
    ///
    /// ```
    /// # use selvedge::{Endpoint, Filter};
    /// # let endpoint = Endpoint::open()?;
    /// # endpoint.send(endpoint.connect(endpoint.address())?, "of any length").wait()?;
    /// let claimed = endpoint.claim(Filter::plain()).wait()?;
    /// let buffer = vec![0; claimed.header.len];
    /// assert_eq!(claimed.recv(buffer).wait()?.buffer, b"of any length");
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    pub fn claim(&self, filter: Filter) -> Next<'_, Claimed<'_>> {
        Next::fallible(self, move |session| {
            Some(self.peek(session, filter)?.map(|(id, header)| {
                session.claim(id);
                Claimed { header, endpoint: self, id: Some(id) }
            }))
        })
    }

    fn peek(&self, session: &mut Session, filter: Filter) -> Option<Result<(MessageId, Header)>> {
        let pattern = match filter.pattern(self) {
            Ok(pattern) => pattern,
            Err(error) => return Some(Err(error)),
        };
        match session.peek(self.shared.queue, pattern) {
            Some((id, message)) => Some(Ok((id, session.face().describe(&message).header?))),
            None => session.peer_error(pattern.from?).map(Err),
        }
    }

    /// Sends an active message. It needs no receive: the peer gets it from [`next_active`](Self::next_active).
    /// `id` is the program's own, such as the number of a handler. `header` is copied, and holds at most
    /// [`ACTIVE_HEADER_MAX`](crate::ACTIVE_HEADER_MAX) bytes.
    #[inline]
    pub fn send_active<B: Source>(&self, to: Peer, id: u64, header: &[u8], payload: B) -> Operation<'_, B> {
        Operation::start(self, payload, |payload: &mut B| {
            let (mut session, to) = self.enter_for(to)?;
            if payload.host().is_some_and(|bytes| session.try_send_active(to, id, header, bytes)) {
                return Ok(State::Done);
            }
            // SAFETY: the operation keeps the payload until the engine reports its token.
            let lent = unsafe { lend(payload) }?;
            let how = Options::new().how(Level::Inject);
            Ok(State::posting(&mut session, Party::To(to), |session, token| {
                session.send_active(to, id, header, lent, how, token)
            }))
        })
    }

    /// The next active message. Those of one peer come in the order in which they were sent.
    pub fn next_active(&self) -> Next<'_, Active<'_>> {
        Next::new(self, |session| {
            let message = session.next_active()?;
            Some(Active { endpoint: self, from: session.face().peer(message.source.peer), message: Some(message) })
        })
    }

    fn recv_claimed<B: Sink>(&self, id: MessageId, buffer: B) -> Operation<'_, Message<B>> {
        Operation::start(self, buffer, |buffer| {
            let mut session = self.enter()?;
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend_mut(buffer) }.inspect_err(|_| session.discard(id, 0))?;
            let token = session.face().slots.open(Party::Anyone);
            let answer = session.receive_claimed(id, lent, token);
            Ok(State::receiving(&mut session, token, answer))
        })
    }
}

impl<'a> Claimed<'a> {
    /// Receives the message.
    pub fn recv<B: Sink>(mut self, buffer: B) -> Operation<'a, Message<B>> {
        self.endpoint.recv_claimed(self.id.take().expect("only a drop takes the message otherwise"), buffer)
    }
}

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id
            && let Ok(mut session) = self.endpoint.enter()
        {
            session.discard(id, 0);
        }
    }
}

impl<'a> Active<'a> {
    /// The sender. Send to it in order to reply.
    pub fn sender(&self) -> Peer {
        self.from
    }

    /// The number that the sender gave.
    pub fn id(&self) -> u64 {
        self.message().word
    }

    /// The header that the sender gave.
    pub fn header(&self) -> &[u8] {
        self.message().header()
    }

    /// The number of bytes in the payload.
    pub fn payload_len(&self) -> usize {
        self.message().len
    }

    /// Receives the payload.
    pub fn recv<B: Sink>(mut self, buffer: B) -> Operation<'a, Message<B>> {
        if let Some(id) = self.message.as_mut().and_then(|message| message.pending.take()) {
            return self.endpoint.recv_claimed(id, buffer);
        }
        let payload = self.message().payload();
        Operation::start(self.endpoint, buffer, |buffer| {
            // SAFETY: this closure drops what is lent, once its copies have settled.
            let mut lent = unsafe { lend_mut(buffer) }?;
            lent.write(0, payload);
            lent.settle_now()?;
            let result = if payload.len() > lent.len() { Err(Error::Truncated) } else { Ok(()) };
            let header = Header { from: self.from, tag: 0, data: None, len: payload.len() };
            Ok(State::ended(&mut self.endpoint.enter()?, Ended { result, header: Some(header) }))
        })
    }

    fn message(&self) -> &selvedge_worker::Active {
        self.message.as_ref().expect("only a drop takes the message")
    }
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        if let Some(mut message) = self.message.take()
            && let Ok(mut session) = self.endpoint.enter()
        {
            if let Some(id) = message.pending.take() {
                session.discard(id, 0);
            }
            session.recycle(message);
        }
    }
}

impl fmt::Debug for Claimed<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Claimed").field(&self.header).finish()
    }
}

impl fmt::Debug for Active<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Active").field("sender", &self.from).field("id", &self.id()).finish_non_exhaustive()
    }
}
