//! The binary interface of libfabric 2.6, under its C names.
//!
//! C enums are plain integers here, because a caller may pass any value. A union is declared as its widest member.
//! Error numbers are positive, as in C: a call returns their negation.

#![allow(non_camel_case_types)]

mod enums;
mod errno;
mod flags;
mod objects;
mod ops;
mod records;

pub use enums::*;
pub use errno::*;
pub use flags::*;
pub use libc::iovec;
pub use objects::*;
pub use ops::*;
pub use records::*;

pub type fi_addr_t = u64;
pub type fid_t = *mut fid;

/// `FI_VERSION(major, minor)`.
pub const fn api_version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The newest interface that these declarations describe.
pub const API_VERSION: u32 = api_version(FI_MAJOR_VERSION, FI_MINOR_VERSION);
