//! Buffers that take many messages, end to end.

use selvedge_base::error::Result;
use selvedge_domain::Buffer;

use crate::ids::{MatcherId, PoolId};
use crate::receive::matched::Target;
use crate::receive::matching::Receive;
use crate::receive::post::NO_QUEUE;
use crate::{Engine, Face, Pattern, QueueId, Received};

/// A buffer that takes many messages, end to end.
pub struct Pool {
    pub buffer: Buffer,
    pub used: usize,
    pub min_free: usize,
    /// Its unfinished pieces, and one more while it is posted.
    pub holds: usize,
}

impl Pool {
    /// Cuts the piece for a message of `len` bytes, and says whether the pool is used up.
    pub fn cut<T>(&mut self, token: T, pool: PoolId, len: usize) -> (Target<T>, bool) {
        let (offset, len) = (self.used, len.min(self.buffer.len() - self.used));
        self.used += len;
        let used_up = self.buffer.len() - self.used < self.min_free.max(1);
        self.holds += usize::from(!used_up);
        // SAFETY: the piece has a hold on the pool, so the pool's buffer outlives it.
        let buffer = unsafe { self.buffer.part(offset, len) };
        (Target { token, buffer, pool, offset }, used_up)
    }
}

impl<F: Face> Engine<F> {
    /// Receives messages end to end in one buffer, until fewer than `min_free` bytes are left.
    pub fn receive_many(
        &mut self,
        queue: QueueId,
        pattern: Pattern,
        buffer: Buffer,
        min_free: usize,
        token: F::Token,
    ) -> Result<()> {
        let (matcher, filter) = (MatcherId::of(queue, pattern.class), self.filter(pattern)?);
        if !self.receiver.matchers.is_open(matcher) {
            return Err(NO_QUEUE);
        }
        self.receiver.receives.reserve().and(self.receiver.pools.reserve())?;
        let pool = self.receiver.pools.insert(Pool { buffer, used: 0, min_free, holds: 1 });
        while let Some(index) =
            self.receiver.matchers[matcher].unexpected.find(&self.receiver.unexpected, self.receiver.seed, filter)
        {
            if let Err(error) = self.receiver.matched.reserve() {
                let last = self.release_pool(pool);
                self.face.received(token, &Received { result: Err(error), last, ..Received::CANCELLED });
                return Ok(());
            }
            let (target, used_up) =
                self.receiver.pools[pool].cut(token, pool, self.receiver.unexpected[index].summary.len);
            if let Some(received) = self.take_into(index, target) {
                self.face.received(token, &received);
            }
            if used_up {
                return Ok(());
            }
        }
        let sequence = self.next_sequence();
        // A buffer that is owned takes no message by a shortcut, not even an empty one.
        let receive = Receive { filter, token, buffer: Vec::new().into(), sequence, matcher, pool };
        let id = self.receiver.receives.append(&mut self.receiver.matchers[matcher].posted.order, receive);
        if let Some(error) = pattern.from.and_then(|from| self.peer_error(from)).filter(|&it| Self::fails_receives(it))
        {
            self.fail_receive(id, error);
        }
        Ok(())
    }

    /// Drops a hold on a pool, and says whether it was the last.
    pub(super) fn release_pool(&mut self, pool: PoolId) -> bool {
        self.receiver.pools[pool].holds -= 1;
        let last = self.receiver.pools[pool].holds == 0;
        if last {
            self.receiver.pools.remove(pool);
        }
        last
    }
}
