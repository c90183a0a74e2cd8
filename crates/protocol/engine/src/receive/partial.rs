//! A message on its way into a bounce buffer.

use crate::Active;
use crate::ids::MatcherId;
use crate::receive::bounce::BounceBuffer;
use crate::receive::matching::Summary;

/// A message that nobody expects yet. It takes no part in matching until it is whole.
pub struct PartialMessage {
    pub summary: Summary,
    /// [`MatcherId::NONE`] for an active message.
    pub matcher: MatcherId,
    pub bounce: BounceBuffer,
    pub header_len: usize,
    filled: usize,
}

impl PartialMessage {
    #[inline]
    pub fn new(summary: Summary, matcher: MatcherId, bounce: BounceBuffer, header_len: usize) -> Self {
        Self { summary, matcher, bounce, header_len, filled: 0 }
    }

    /// The run of the bounce buffer that the next bytes go to.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        let range = match self.filled.checked_sub(self.header_len) {
            None => self.filled..self.header_len,
            Some(filled) => {
                let start =
                    if self.matcher == MatcherId::NONE { Active::payload_at(&self.bounce, self.header_len) } else { 0 };
                start + filled..start + self.summary.len
            }
        };
        &mut self.bounce.0[range]
    }

    /// Notes that `len` bytes were placed in its [`room`](Self::room).
    pub fn advance(&mut self, len: usize) {
        self.filled += len;
    }

    #[inline]
    pub fn fill(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = self.room();
            let (now, later) = bytes.split_at(bytes.len().min(room.len()));
            selvedge_domain::copy(room, now);
            self.filled += now.len();
            bytes = later;
        }
    }
}
