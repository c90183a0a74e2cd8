//! The ways in which a link or a peer may still reach an operation's buffer.

use selvedge_wire::{Loan, Name};

pub struct Lending {
    exposed: Option<Name>,
    loan: Option<Loan>,
}

impl Lending {
    pub const NONE: Self = Self { exposed: None, loan: None };

    /// Whether the link must be revoked before the buffer is given back early.
    #[inline(always)]
    pub fn is_reachable(&self) -> bool {
        self.exposed.is_some() || self.loan.is_some()
    }

    /// The name under which the buffer is exposed or offered to the peer.
    #[inline(always)]
    pub fn exposed(&self) -> Option<Name> {
        self.exposed
    }

    #[inline(always)]
    pub fn set_exposed(&mut self, name: Option<Name>) {
        self.exposed = name;
    }

    /// The last of its bytes that the link has borrowed.
    #[inline(always)]
    pub fn loan(&self) -> Option<Loan> {
        self.loan
    }

    /// Loans end in their order, so the newest stands for all.
    #[inline(always)]
    pub fn add_loan(&mut self, loan: Option<Loan>) {
        self.loan = loan.or(self.loan);
    }

    /// The link has let go of the bytes.
    #[inline(always)]
    pub fn end_loan(&mut self) {
        self.loan = None;
    }
}
