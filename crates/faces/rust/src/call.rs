//! A request with its reply. Replies have a queue of their own, so that no receive of the program's can take one.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use selvedge_worker::{Envelope, Pattern};

use crate::buffer::{lend, lend_mut};
use crate::operation::State;
use crate::slots::Party;
use crate::{Endpoint, Error, Failure, Header, Level, Message, Operation, Options, OwnedOperation, Peer, Protocol};
use crate::{Sink, Source};

/// The context of the queue for replies.
const REPLIES: u16 = 1;

/// A request that waits for its reply. It borrows nothing. [`wait`](Self::wait) for it, or `.await` it.
///
/// It ends with the request's buffer and the reply, or with a [`Failure`] that has both buffers.
#[must_use = "a call reports its errors only if it is waited for or awaited"]
pub struct Call<B: Source, S: Sink> {
    request: Request<B>,
    /// Until the call has ended.
    reply: Option<OwnedOperation<Message<S>>>,
}

enum Request<B: Source> {
    Sending(OwnedOperation<B>),
    Sent(Option<B>),
}

type Ending<B, S> = Result<(B, Message<S>), Failure<(B, S)>>;

impl Endpoint {
    /// Sends `request` as a message with `tag`, and receives what the peer gives to [`reply`](Self::reply) for it.
    ///
    /// Any number of calls may be under way, and their replies may come in any order. The peer's death ends them.
    ///
    /// ```
    /// use selvedge::Endpoint;
    ///
    /// let (server, client) = (Endpoint::open()?, Endpoint::open()?);
    /// let call = client.call(client.connect(server.address())?, 7, "ping", vec![0; 64]);
    /// let request = server.recv_tagged(7, vec![0; 64]).wait()?;
    /// server.reply(&request.header, "pong").wait()?;
    /// assert_eq!(call.wait()?.1.bytes(), b"pong");
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    pub fn call<B: Source, S: Sink>(&self, to: Peer, tag: u64, request: B, room: S) -> Call<B, S> {
        let number = self.shared.calls.fetch_add(1, Relaxed);
        let reply = Operation::start(self, room, |room| {
            let ((mut session, from), replies) = (self.enter_for(to)?, self.shared.replies);
            // A reply's receive is always there first, so one that waits is for a call that was given up.
            while let Some((late, _)) = session.peek(replies, Pattern::tagged(0, !0)) {
                session.claim(late);
                session.discard(late, 0);
            }
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend_mut(room) }?;
            let token = session.face().slots.open(Party::Anyone);
            let answer =
                session.receive(replies, Pattern { from: Some(from), ..Pattern::tagged(number, 0) }, lent, token);
            Ok(State::receiving(&mut session, token, answer))
        });
        let request = self.send_with(to, Options::new().tag(tag).data(number), request);
        Call { request: Request::Sending(request.aborting().into_owned()), reply: Some(reply.aborting().into_owned()) }
    }

    /// Answers the request that came with `header`. It does not wait for a caller that has given up.
    pub fn reply<B: Source>(&self, header: &Header, buffer: B) -> Operation<'_, B> {
        Operation::start(self, buffer, |buffer: &mut B| {
            let number = header.data.ok_or(Error::Invalid("the message did not come from a call"))?;
            let (mut session, to) = self.enter_for(header.from)?;
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend(buffer) }?;
            let envelope = Envelope { context: REPLIES, ..Envelope::tagged(number) };
            let how = Options::new().protocol(Protocol::Eager).how(Level::Inject);
            Ok(State::posting(&mut session, Party::To(to), |session, token| {
                session.send(to, envelope, lent, how, token)
            }))
        })
    }
}

impl<B: Source, S: Sink> Call<B, S> {
    /// Ends the call with [`Error::TimedOut`] once `limit` has passed from now. A request that has not left by then is
    /// withdrawn, and a later reply is dropped.
    pub fn timeout(self, limit: Duration) -> Self {
        let request = match self.request {
            Request::Sending(send) => Request::Sending(send.timeout(limit)),
            sent => sent,
        };
        Self { request, reply: self.reply.map(|reply| reply.timeout(limit)) }
    }

    /// Blocks this thread until the call ends.
    pub fn wait(mut self) -> Ending<B, S> {
        match std::mem::replace(&mut self.request, Request::Sent(None)) {
            Request::Sending(send) => self.note_sent(send.wait())?,
            sent => self.request = sent,
        }
        let outcome = self.take_reply().wait();
        self.end(outcome)
    }

    fn take_reply(&mut self) -> OwnedOperation<Message<S>> {
        self.reply.take().expect("a call was polled after it had ended")
    }

    fn note_sent(&mut self, outcome: Result<B, Failure<B>>) -> Result<(), Failure<(B, S)>> {
        outcome.map(|request| self.request = Request::Sent(Some(request))).map_err(
            |Failure { error, buffer, .. }| {
                let room = self.take_reply().abort().map_or_else(|failure| failure.buffer, |reply| Some(reply.buffer));
                Failure { error, buffer: buffer.zip(room), header: None }
            },
        )
    }

    fn end(&mut self, outcome: Result<Message<S>, Failure<S>>) -> Ending<B, S> {
        let Request::Sent(Some(request)) = std::mem::replace(&mut self.request, Request::Sent(None)) else {
            unreachable!("the request has been sent")
        };
        match outcome {
            Ok(reply) => Ok((request, reply)),
            Err(Failure { error, buffer, header }) => {
                Err(Failure { error, buffer: buffer.map(|it| (request, it)), header })
            }
        }
    }
}

impl<B: Source, S: Sink> Future for Call<B, S> {
    type Output = Ending<B, S>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        if let Request::Sending(send) = &mut self.request {
            let outcome = ready!(Pin::new(send).poll(context));
            self.note_sent(outcome)?;
        }
        let mut reply = self.take_reply();
        let Poll::Ready(outcome) = Pin::new(&mut reply).poll(context) else {
            self.reply = Some(reply);
            return Poll::Pending;
        };
        Poll::Ready(self.end(outcome))
    }
}

impl<B: Source, S: Sink> fmt::Debug for Call<B, S> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Call").finish_non_exhaustive()
    }
}
