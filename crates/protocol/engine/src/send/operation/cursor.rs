//! How far an operation's bytes have moved.

use std::ops::Range;

pub struct Cursor {
    /// The bytes of the prefix that the open frame still has to carry.
    prefix_left: usize,
    /// The bytes of the buffer that have moved, and how many must.
    moved: usize,
    wanted: usize,
    /// How many may have moved before the receiver asks for more.
    window: usize,
}

impl Cursor {
    #[inline(always)]
    pub fn new(wanted: usize) -> Self {
        Self { prefix_left: 0, moved: 0, wanted, window: usize::MAX }
    }

    #[inline(always)]
    pub fn prefix_left(&self) -> usize {
        self.prefix_left
    }

    #[inline(always)]
    pub fn moved(&self) -> usize {
        self.moved
    }

    #[inline(always)]
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// The part of the buffer that has yet to move.
    #[inline(always)]
    pub fn rest(&self) -> Range<usize> {
        self.moved..self.wanted
    }

    /// How many more bytes may move before the receiver asks.
    #[inline(always)]
    pub fn allowed(&self) -> usize {
        self.wanted.min(self.window) - self.moved
    }

    #[inline(always)]
    pub fn is_at_end(&self) -> bool {
        self.moved == self.wanted
    }

    #[inline(always)]
    pub fn is_at_window(&self) -> bool {
        self.moved == self.window
    }

    /// Makes the next frame begin with this many bytes of the prefix.
    #[inline(always)]
    pub fn set_prefix_left(&mut self, len: usize) {
        self.prefix_left = len;
    }

    /// Notes that the link took bytes: of the prefix while any is left, and then of the buffer.
    #[inline]
    pub fn advance(&mut self, taken: usize) {
        if self.prefix_left > 0 {
            self.prefix_left -= taken;
        } else {
            self.moved += taken;
        }
    }

    /// Counts the buffer's bytes before `offset` as moved.
    #[inline(always)]
    pub fn seek(&mut self, offset: usize) {
        self.moved = offset;
    }

    /// Follows a buffer that has grown or shrunk in the queue.
    #[inline(always)]
    pub fn resize(&mut self, wanted: usize) {
        self.wanted = wanted;
    }

    /// Starts a stream of what the receiver wants. Nothing may move until the window is [widened](Self::widen).
    #[inline(always)]
    pub fn begin_stream(&mut self, wanted: usize) {
        self.wanted = wanted;
        self.window = 0;
    }

    #[inline(always)]
    pub fn widen(&mut self, window: usize) {
        self.window = self.window.max(window);
    }
}
