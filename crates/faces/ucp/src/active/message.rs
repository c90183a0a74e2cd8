//! Active messages that have arrived. Each counts against the receiver's budget until it is released.

use selvedge_worker::{Active, MessageId};

use crate::fault::Status;
use crate::worker::Worker;

pub struct ActiveMessage {
    pub active: Active,
    /// The payload, if the engine's is not aligned: the bytes from an offset on.
    copy: Option<(Vec<u8>, usize)>,
}

impl From<Active> for ActiveMessage {
    #[inline]
    fn from(active: Active) -> Self {
        Self { active, copy: None }
    }
}

impl ActiveMessage {
    /// The message to receive, if the payload is still with its sender.
    #[inline]
    pub fn announced(&self) -> Option<MessageId> {
        self.active.pending
    }

    /// The payload. Its address is stable, and no other active message has it, even if it is empty.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.copy.as_ref().map_or(self.active.payload(), |(bytes, offset)| &bytes[*offset..])
    }

    /// Moves the payload if it does not lie at a multiple of `alignment`, a power of two.
    #[inline]
    pub fn align(&mut self, alignment: usize) -> Option<()> {
        if self.payload().as_ptr().addr() & (alignment - 1) != 0 && self.announced().is_none() {
            let (mut bytes, offset) = room(self.active.len, alignment)?;
            bytes[offset..].copy_from_slice(self.payload());
            self.copy = Some((bytes, offset));
        }
        Some(())
    }

    /// Has the engine get an announced payload. The message then arrives again.
    pub fn fetch(self, worker: &Worker) {
        if let Ok(mut session) = worker.engine.enter() {
            session.fetch_active(self.active);
        }
    }

    /// Drops the message. A sender that still has the payload completes with `verdict`.
    #[inline]
    pub fn release(self, worker: &Worker, verdict: Status) {
        if let Ok(mut session) = worker.engine.enter() {
            if let Some(message) = self.announced() {
                session.discard(message, verdict.into());
            }
            session.recycle(self.active);
        }
    }

    /// Drops a message whose payload has been dealt with.
    pub fn recycle(self, worker: &Worker) {
        if let Ok(mut session) = worker.engine.enter() {
            session.recycle(self.active);
        }
    }
}

/// A vector that has `len` bytes from an aligned offset on, and that offset.
#[cold]
fn room(len: usize, alignment: usize) -> Option<(Vec<u8>, usize)> {
    let mut bytes = Vec::<u8>::new();
    bytes.try_reserve_exact(len.checked_add(alignment)?).ok()?;
    let offset = bytes.as_ptr().align_offset(alignment);
    bytes.resize(offset + len, 0);
    Some((bytes, offset))
}
