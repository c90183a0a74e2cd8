//! Keeps a connection within its share of the receiver's buffers, since a packet that finds none stalls it.
//!
//! Each packet has a word beside it that says up to which packet the other end may send.

/// The sender has used up its window.
const STARVED: u32 = 1 << 31;
/// The packet carries only its word, and counts in no window.
const ALONE: u32 = 1 << 30;
const COUNT: u32 = ALONE - 1;
const LARGEST: u32 = 256;
/// Words that come alone need buffers too. One leaves for each half of a window.
const BESIDE: usize = 2;

pub(crate) struct Window {
    sent: u32,
    allowed: u32,
    received: u32,
    /// The limit that the peer has been told.
    told: u32,
    size: u32,
    first_size: u32,
    is_tight: bool,
}

/// How far `to` is ahead of `from`, or zero.
#[inline]
fn ahead(from: u32, to: u32) -> u32 {
    Some(to.wrapping_sub(from) & COUNT).filter(|&count| count <= COUNT / 2).unwrap_or(0)
}

impl Window {
    /// Lets the peer send `size` packets.
    pub fn new(size: u16) -> Self {
        let size = size.into();
        Self { sent: 0, allowed: 0, received: 0, told: size, size, first_size: size, is_tight: false }
    }

    /// Takes the peer's first window.
    pub fn open(&mut self, size: u16) {
        self.allowed = size.max(1).into();
    }

    #[inline]
    pub fn room(&self) -> usize {
        ahead(self.sent, self.allowed) as usize
    }

    /// Counts a packet that leaves, and returns its word.
    #[inline(always)]
    pub fn send(&mut self) -> u32 {
        self.sent = self.sent.wrapping_add(1);
        self.tell() | if self.room() == 0 { STARVED } else { 0 }
    }

    /// The word of a packet that has nothing else, and the place of the packet before it.
    pub fn send_alone(&mut self) -> (u32, u32) {
        (self.tell() | ALONE, self.sent.wrapping_sub(1))
    }

    #[inline(always)]
    fn tell(&mut self) -> u32 {
        self.told = self.told.wrapping_add(self.untold());
        self.told & COUNT
    }

    #[inline(always)]
    fn untold(&self) -> u32 {
        ahead(self.told, self.received.wrapping_add(self.size))
    }

    /// Takes a packet's word, and returns its place in the stream if it has one.
    #[inline]
    pub fn receive(&mut self, word: u32) -> Option<u32> {
        self.allowed = self.allowed.wrapping_add(ahead(self.allowed, word));
        self.is_tight |= word & STARVED != 0;
        (word & ALONE == 0).then(|| {
            self.received = self.received.wrapping_add(1);
            self.received.wrapping_sub(1)
        })
    }

    /// Whether the peer should hear of its room before the next packet leaves.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.untold() >= self.size.div_ceil(2)
    }

    /// How many buffers the peer may fill.
    pub fn buffers(&self) -> usize {
        self.size as usize + BESIDE
    }

    /// Doubles it if the peer has used it up, and `stock` finds so many more buffers.
    #[inline]
    pub fn grow(&mut self, stock: impl FnOnce(usize) -> bool) {
        if std::mem::take(&mut self.is_tight) && self.size < LARGEST && stock(self.size as usize) {
            self.size *= 2;
        }
    }

    /// Goes back to the first size, and says how many buffers that frees.
    pub fn shrink(&mut self) -> usize {
        (std::mem::replace(&mut self.size, self.first_size) - self.first_size) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_never_stalls_or_exceeds_the_buffers_while_counts_wrap() {
        for (size, start) in [(1, 0), (2, COUNT - 50), (16, u32::MAX - 500)] {
            let [mut sender, mut receiver] = [size; 2].map(Window::new);
            (receiver.received, receiver.told) = (start, start.wrapping_add(size.into()));
            (sender.sent, sender.allowed) = (start, receiver.told);
            let mut next = start;
            for round in 0..40 {
                let words: Vec<_> = (0..sender.room()).map(|_| sender.send()).collect();
                assert!(!words.is_empty() && words.len() < receiver.buffers());
                for word in words {
                    assert_eq!(receiver.receive(word), Some(next));
                    next = next.wrapping_add(1);
                }
                receiver.grow(|_| round % 2 == 0);
                if round == 30 {
                    assert_eq!(receiver.shrink(), (LARGEST - u32::from(size)) as usize);
                }
                assert!(receiver.is_due() && sender.receive(receiver.send_alone().0).is_none());
            }
        }
    }
}
