//! From a caller's pointers and descriptors to a buffer.

use std::ffi::c_void;

use selvedge_endpoint::{Buffer, Extent, Place};
use selvedge_fabric_abi::*;
use selvedge_fabric_info::{Info, limits};
use smallvec::SmallVec;

use crate::call::*;

/// How a domain learns where memory lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locator {
    /// It is all on the host, and descriptors are ignored.
    Host,
    /// `FI_MR_HMEM`: memory without a descriptor is on the host.
    Descriptor,
    /// The drivers are asked about memory without a descriptor.
    Driver,
}

impl Locator {
    pub fn new(info: &Info) -> Self {
        match (info.caps & FI_HMEM, info.domain.mr_mode & FI_MR_HMEM) {
            (0, _) => Self::Host,
            (_, 0) => Self::Driver,
            _ => Self::Descriptor,
        }
    }
}

/// How an endpoint makes buffers.
#[derive(Clone, Copy)]
pub struct Memory {
    pub locator: Locator,
    /// Whether a local peer may copy straight from a device.
    pub peer_copy: bool,
}

impl Memory {
    #[inline(always)]
    pub fn reads_descriptors(self) -> bool {
        self.locator != Locator::Host
    }

    /// A buffer for an `iovec` array.
    #[inline]
    pub unsafe fn vector(self, parts: *const iovec, count: usize, descriptors: *mut *mut c_void) -> Outcome<Buffer> {
        let parts = array(parts, count, limits::IOV_LIMIT)?;
        self.gather(parts.iter().map(|part| (part.iov_base, part.iov_len)), descriptors)
    }

    /// A buffer for an `fi_ioc` array, whose elements have `size` bytes.
    pub unsafe fn elements(
        self,
        parts: *const fi_ioc,
        count: usize,
        descriptors: *mut *mut c_void,
        size: usize,
    ) -> Outcome<Buffer> {
        let parts = array(parts, count, limits::IOV_LIMIT)?;
        self.gather(parts.iter().map(|part| (part.addr, part.count.saturating_mul(size))), descriptors)
    }

    #[inline]
    unsafe fn gather(
        self,
        mut parts: impl ExactSizeIterator<Item = (*mut c_void, usize)>,
        descriptors: *mut *mut c_void,
    ) -> Outcome<Buffer> {
        let extent = |at: usize, (start, len): (*mut c_void, usize)| {
            if start.is_null() && len > 0 {
                return refuse(FI_EINVAL, "a buffer is null");
            }
            if len > limits::MAX_MSG_SIZE / limits::IOV_LIMIT {
                return refuse(FI_EMSGSIZE, "a buffer is longer than any memory");
            }
            let described = self.reads_descriptors() && !descriptors.is_null();
            Ok(match described.then(|| descriptors.add(at).read().cast::<Place>().as_ref()).flatten() {
                Some(&place) if len > 0 => Extent::new(start.cast(), len, place),
                None if self.locator == Locator::Driver => Extent::of(start.cast(), len),
                _ => Extent::host(start.cast(), len),
            })
        };
        let mut buffer = match (parts.len(), parts.next()) {
            (_, None) => Buffer::default(),
            (1, Some(only)) => Buffer::extent(extent(0, only)?)?,
            (_, Some(first)) => {
                let extents = std::iter::once(first).chain(parts).enumerate().map(|(at, part)| extent(at, part));
                Buffer::extents(&extents.collect::<Outcome<SmallVec<[_; limits::IOV_LIMIT]>>>()?)?
            }
        };
        if !self.peer_copy {
            buffer.forbid_peer_copy();
        }
        Ok(buffer)
    }
}

pub fn one_part(start: *const c_void, len: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: len }
}
