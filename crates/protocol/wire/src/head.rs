//! The fixed start of every frame.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of a [`Head`].
pub const HEAD_LEN: usize = size_of::<Head>();
/// The longest payload that [`Outbox::put`](crate::Outbox::put) takes: an announcement with the longest header.
pub const WHOLE_MAX: usize = 8192 + 320;
/// The longest message or write that goes in one piece.
pub const INLINE_MAX: usize = 4096;
/// The longest payload of any frame.
pub const FRAME_MAX: usize = 4 << 20;

const _: () = assert!(cfg!(target_endian = "little"), "frames are little-endian");

/// The start of a frame. A transport reads `len` and owns `link`; the rest is the engine's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    /// Free for the transport. The engine writes zero and never reads it.
    pub link: u32,
    /// What the frame is. It is never zero, so a transport may use that for its own frames.
    pub kind: u8,
    /// Bits whose meaning depends on the kind.
    pub flags: u8,
    /// The receive context that the frame is for.
    pub context: u16,
    /// The length of the payload.
    pub len: u32,
    /// The operation that the frame belongs to.
    pub id: u32,
    /// Two words whose meaning depends on the kind.
    pub words: [u64; 2],
}
