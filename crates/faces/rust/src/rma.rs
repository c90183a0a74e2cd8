//! Reading and writing a peer's memory.

use crate::buffer::{lend, lend_mut};
use crate::operation::State;
use crate::slots::Party;
use crate::{Endpoint, Key, Level, Next, Operation, Options, Peer, Sink, Source};

/// Tells the owner of a region that a write with [`Options::data`] has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// The writer.
    pub from: Peer,
    /// The word that the writer added.
    pub data: u64,
    /// Where in the region the bytes start.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Endpoint {
    /// Writes `buffer` into a peer's region, at `offset`. It ends when the bytes are in place.
    #[inline]
    pub fn write<B: Source>(&self, to: Peer, key: Key, offset: usize, buffer: B) -> Operation<'_, B> {
        self.write_with(to, key, offset, Options::new(), buffer)
    }

    /// Writes as `options` say. With [`Level::Inject`], only a later [`flush`](Self::flush) reports a refusal.
    #[inline]
    pub fn write_with<B: Source>(
        &self,
        to: Peer,
        key: Key,
        offset: usize,
        options: Options,
        buffer: B,
    ) -> Operation<'_, B> {
        Operation::start(self, buffer, |buffer: &mut B| {
            let (mut session, to) = self.enter_for(to)?;
            let notice = options.data;
            if options.allows_fast_path(Level::Delivery)
                && notice.is_none()
                && buffer.host().is_some_and(|bytes| session.try_write(to, key.at(offset), bytes))
            {
                return Ok(State::Done);
            }
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend(buffer) }?;
            let how = options.how(Level::Delivery);
            Ok(State::posting(&mut session, Party::To(to), |session, token| {
                session.write(to, key.at(offset), lent, notice, how, token)
            }))
        })
    }

    /// Fills `buffer` from a peer's region, from `offset`. It sees every earlier write to that peer.
    #[inline]
    pub fn read<B: Sink>(&self, from: Peer, key: Key, offset: usize, buffer: B) -> Operation<'_, B> {
        Operation::start(self, buffer, |buffer| {
            let (mut session, from) = self.enter_for(from)?;
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend_mut(buffer) }?;
            let how = Options::new().how(Level::Delivery);
            Ok(State::posting(&mut session, Party::To(from), |session, token| {
                session.read(from, key.at(offset), lent, how, token)
            }))
        })
    }

    /// Ends when every earlier operation to `peer` is done there, with the first error among them that is unreported.
    ///
    /// It does not wait for a large send that no receive has matched.
    pub fn flush(&self, peer: Peer) -> Operation<'_, ()> {
        Operation::start(self, (), |_| {
            let (mut session, peer) = self.enter_for(peer)?;
            Ok(State::posting(&mut session, Party::Flushed(peer), |session, token| session.flush(peer, token)))
        })
    }

    /// The next write with data to land in one of this endpoint's regions. Unread notices hold writers back in the end.
    pub fn next_notice(&self) -> Next<'_, Notice> {
        Next::new(self, |session| session.face().notices.pop_front())
    }
}
