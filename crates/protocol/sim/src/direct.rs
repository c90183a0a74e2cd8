//! One end's part in direct copies, where both sides claim chunks of one transfer.

use std::collections::BTreeMap;
use std::ops::Range;

struct Transfer {
    ticket: u64,
    unclaimed: Range<usize>,
}

#[derive(Default)]
pub struct Direct {
    /// Whether it copies nothing any more, as a NIC after a revocation.
    pub halted: bool,
    /// The last name that is revoked.
    revoked: u64,
    exposed: BTreeMap<u64, *const [u8]>,
    /// The copy into this end's memory.
    open: Option<Transfer>,
    names: u64,
}

impl Direct {
    pub fn expose(&mut self, bytes: &[u8]) -> u64 {
        self.names += 1;
        self.exposed.insert(self.names, bytes);
        self.names
    }

    pub fn revoke(&mut self) {
        (self.revoked, self.open) = (self.names, None);
    }

    pub fn is_revoked(&self, name: u64) -> bool {
        name <= self.revoked
    }

    pub fn conceal(&mut self, name: u64) {
        assert!(self.exposed.remove(&name).is_some(), "something was concealed that is not exposed");
    }

    pub fn exposes_nothing(&self) -> bool {
        self.exposed.is_empty()
    }

    pub fn exposed(&self, name: u64) -> &[u8] {
        // SAFETY: exposed bytes stay valid until they are concealed or revoked, and the caller checks the latter.
        unsafe { &**self.exposed.get(&name).expect("what is pulled is exposed") }
    }

    pub fn grant(&mut self, len: usize) -> u64 {
        assert!(self.open.is_none(), "a second direct copy was opened");
        self.names += 1;
        self.open = Some(Transfer { ticket: self.names, unclaimed: 0..len });
        self.names
    }

    pub fn ticket(&self) -> Option<u64> {
        self.open.as_ref().map(|open| open.ticket)
    }

    /// The next chunk of the open copy, if one is left.
    pub fn claim(&mut self, most: usize) -> Option<Range<usize>> {
        let unclaimed = &mut self.open.as_mut().expect("a direct copy is open").unclaimed;
        let chunk = unclaimed.start..unclaimed.end.min(unclaimed.start + most);
        unclaimed.start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    }

    pub fn close(&mut self) {
        self.open = None;
    }
}
