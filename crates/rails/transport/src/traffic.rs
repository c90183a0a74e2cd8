//! Counts what is carried.

/// What a rail or a path has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
// Counts that rise together lie apart, or the compiler would spend six vector instructions on two additions.
#[repr(C)]
pub struct Traffic {
    /// The frames sent.
    pub frames_sent: u64,
    /// The frames received.
    pub frames_received: u64,
    /// The links that have been made.
    pub peers: u64,
    /// The bytes of payload sent, without those that the receiver copied directly.
    pub bytes_sent: u64,
    /// The bytes of payload received.
    pub bytes_received: u64,
    /// The bytes, among those received, that were copied directly.
    pub bytes_direct: u64,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn sent(&mut self, new_frame: bool, bytes: usize) {
        self.frames_sent += u64::from(new_frame);
        self.bytes_sent += bytes as u64;
    }

    #[inline(always)]
    pub(crate) fn received(&mut self, new_frame: bool, bytes: usize) {
        self.frames_received += u64::from(new_frame);
        self.bytes_received += bytes as u64;
    }

    /// Adds what one rail has carried. A link counts with the `first` of its rails.
    pub(crate) fn add(&mut self, rail: &Self, first: bool) {
        self.peers += u64::from(first);
        self.frames_sent += rail.frames_sent;
        self.bytes_sent += rail.bytes_sent;
        self.frames_received += rail.frames_received;
        self.bytes_received += rail.bytes_received;
        self.bytes_direct += rail.bytes_direct;
    }
}
