//! Reading and writing a peer's memory.

use selvedge_worker::{Batch, RemoteRange};

use crate::buffer::{lend, lend_mut};
use crate::operation::State;
use crate::slots::Party;
use crate::{Endpoint, Key, KeyRange, Level, Next, Operation, Options, Peer, Sink, Source};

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

/// One more than a batch may have is enough for the engine to refuse it.
fn collect(ranges: impl IntoIterator<Item = KeyRange>) -> Vec<RemoteRange> {
    ranges.into_iter().take(crate::BATCH_MAX + 1).map(|range| range.0).collect()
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
        let notice = options.data;
        let is_plain = options.allows_fast_path(Level::Delivery) && notice.is_none();
        let bytes = buffer.host().filter(|_| is_plain);
        if bytes.is_some_and(|bytes| self.by_shortcut(to, |it, to| it.write(to, key.at(offset), bytes))) {
            return Operation::new(self, buffer, State::Done);
        }
        Operation::start_apart(self, buffer, move |buffer: &mut B| {
            let (mut session, to) = self.enter_for(to)?;
            if is_plain && buffer.host().is_some_and(|bytes| session.try_write(to, key.at(offset), bytes)) {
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

    /// Writes `buffer` across up to [`BATCH_MAX`](crate::BATCH_MAX) ranges of a peer's regions, in their order.
    ///
    /// The ranges must add up to the buffer. The batch has one outcome, and with [`Options::data`] one notice, which
    /// comes only if every range was written.
    ///
    /// ```
    /// use selvedge::{Endpoint, Options, Rights};
    ///
    /// let (owner, other) = (Endpoint::open()?, Endpoint::open()?);
    /// let region = owner.expose(vec![b'.'; 8], Rights::READ | Rights::WRITE)?;
    ///
    /// let (peer, key) = (other.connect(owner.address())?, region.key());
    /// other.write_batch(peer, [key.range(6, 2), key.range(0, 2)], Options::new(), "edge").wait()?;
    /// assert_eq!(region.read(0, 8)?, b"ge....ed");
    /// assert_eq!(other.read_batch(peer, [key.range(7, 1), key.range(0, 3)], vec![0; 4]).wait()?, b"dge.");
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    pub fn write_batch<B: Source>(
        &self,
        to: Peer,
        ranges: impl IntoIterator<Item = KeyRange>,
        options: Options,
        buffer: B,
    ) -> Operation<'_, B> {
        let ranges = collect(ranges);
        Operation::start(self, buffer, |buffer: &mut B| {
            let (mut session, to) = self.enter_for(to)?;
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend(buffer) }?;
            let (batch, how) = (Batch { ranges: &ranges, context: 0 }, options.how(Level::Delivery));
            Ok(State::posting(&mut session, Party::To(to), |session, token| {
                session.write_batch(to, batch, lent, options.data, how, token)
            }))
        })
    }

    /// Fills `buffer` from ranges of a peer's regions, as [`write_batch`](Self::write_batch) takes them.
    pub fn read_batch<B: Sink>(
        &self,
        from: Peer,
        ranges: impl IntoIterator<Item = KeyRange>,
        buffer: B,
    ) -> Operation<'_, B> {
        let ranges = collect(ranges);
        Operation::start(self, buffer, |buffer| {
            let (mut session, from) = self.enter_for(from)?;
            // SAFETY: the operation keeps the buffer until the engine reports its token.
            let lent = unsafe { lend_mut(buffer) }?;
            let (batch, how) = (Batch { ranges: &ranges, context: 0 }, Options::new().how(Level::Delivery));
            Ok(State::posting(&mut session, Party::To(from), |session, token| {
                session.read_batch(from, batch, lent, how, token)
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
