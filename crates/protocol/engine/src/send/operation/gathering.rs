//! Whether a queued operation takes company, and how long it waits for it.

/// Another thread may make progress between two posts, so a list that has just grown lets this many turns pass.
const PATIENCE: u8 = 3;

pub struct Gathering {
    is_open: bool,
    /// How many more turns it lets pass while it waits for those that were promised.
    patience: u8,
}

impl Gathering {
    pub const CLOSED: Self = Self { is_open: false, patience: 0 };

    /// Whether later operations may join it while it is queued.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline(always)]
    pub fn set_open(&mut self, is_open: bool) {
        self.is_open = is_open;
    }

    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.patience > 0
    }

    /// Starts the wait afresh, or ends it.
    #[inline(always)]
    pub fn set_waiting(&mut self, waits: bool) {
        self.patience = if waits { PATIENCE } else { 0 };
    }

    /// It must be [waiting](Self::is_waiting).
    #[inline(always)]
    pub fn pass_turn(&mut self) {
        self.patience -= 1;
    }
}
