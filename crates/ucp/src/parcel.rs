//! Active messages that have arrived. Each counts against the receiver's budget until it is released.

use selvedge_endpoint::{Active, MessageId, Posted, Receiving};
use selvedge_memory::Buffer;
use selvedge_ucp_abi::*;

use crate::fault::Status;
use crate::worker::Worker;

pub struct Parcel {
    pub active: Active,
    /// The payload, if it is not the engine's: the bytes from an offset on.
    copy: Option<(Vec<u8>, usize)>,
}

impl From<Active> for Parcel {
    #[inline]
    fn from(active: Active) -> Self {
        Self { active, copy: None }
    }
}

impl Parcel {
    /// The message to receive, if the payload is still with its sender.
    #[inline]
    pub fn announced(&self) -> Option<MessageId> {
        self.active.pending.filter(|_| self.copy.is_none())
    }

    /// The payload. Its address is stable, and no other parcel has it, even if it is empty.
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

    /// Receives an announced payload into memory of ours, and then runs `then`, perhaps at once.
    pub fn fetch(mut self, worker: &Worker, then: impl FnOnce(&Worker, Result<Parcel, Status>) + 'static) {
        let Some(message) = self.announced() else { return then(worker, Ok(self)) };
        let Some((mut bytes, offset)) = room(self.active.len, 1) else {
            self.release(worker, UCS_ERR_NO_MEMORY);
            return then(worker, Err(UCS_ERR_NO_MEMORY));
        };
        // SAFETY: the parcel keeps the bytes until the receive has ended.
        let buffer = unsafe { Buffer::host(bytes[offset..].as_mut_ptr(), self.active.len) };
        self.copy = Some((bytes, offset));
        worker.post_internal(
            |session, request| match session.receive_claimed(message, buffer, request)? {
                Receiving::Done(message) => message.result.map(|()| Posted::Done),
                Receiving::Pending(_) => Ok(Posted::Pending),
            },
            move |worker, status| match status {
                UCS_OK => then(worker, Ok(self)),
                failure => {
                    self.recycle(worker);
                    then(worker, Err(failure));
                }
            },
        );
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
