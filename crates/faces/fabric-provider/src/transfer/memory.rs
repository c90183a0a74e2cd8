//! From a caller's pointers and descriptors to a buffer.

use std::ffi::c_void;
use std::sync::Arc;

use crate::abi::*;
use crate::discovery::{Info, limits};
use selvedge_worker::{Buffer, Extent, Passage, Registration};
use smallvec::SmallVec;

use crate::call::*;
use crate::descriptor::{Descriptor, Descriptors};

/// How a domain learns where memory lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locator {
    /// It is all on the host.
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
#[derive(Clone)]
pub struct Memory {
    pub locator: Locator,
    pub passage: Passage,
    pub descriptors: Arc<Descriptors>,
}

impl Memory {
    /// One of a call's array of descriptors, or null.
    ///
    /// # Safety
    /// `array` has a descriptor at this index, unless it is null, a descriptor itself, or no address at all. It may be
    /// anything in a domain that has only host memory and no regions.
    #[inline(always)]
    pub unsafe fn descriptor(&self, array: *mut *mut c_void, at: usize) -> Descriptor {
        // SAFETY: the caller's promise.
        if array.is_null() { Descriptor::default() } else { unsafe { self.read_descriptor(array, at) } }
    }

    /// Callers that need no descriptors leave the array unset, or pass a descriptor in its place.
    ///
    /// # Safety
    /// As [`descriptor`](Self::descriptor).
    unsafe fn read_descriptor(&self, array: *mut *mut c_void, at: usize) -> Descriptor {
        const ADDRESSES: std::ops::Range<usize> = 4096..1 << 56;
        let matters = self.locator != Locator::Host || !self.descriptors.is_empty();
        // The top byte of an Arm pointer may be a tag.
        let address = if cfg!(target_arch = "aarch64") { array.addr() % ADDRESSES.end } else { array.addr() };
        match Descriptor::of(array.cast()) {
            itself if itself.is_marked() => itself,
            _ if matters && array.is_aligned() && ADDRESSES.contains(&address) => {
                // SAFETY: the caller's promise, whose exceptions were just ruled out.
                Descriptor::of(unsafe { array.add(at).read() })
            }
            _ => Descriptor::default(),
        }
    }

    /// A buffer for an `iovec` array.
    ///
    /// # Safety
    /// `parts` is null or has `count` ranges, and the rest is as [`gather`](Self::gather) asks.
    #[inline]
    pub unsafe fn vector(&self, parts: *const iovec, count: usize, descriptors: *mut *mut c_void) -> Result<Buffer> {
        // SAFETY: the array has `count` parts.
        let parts = unsafe { array(parts, count, limits::IOV_LIMIT) }?;
        // SAFETY: the caller's promise.
        unsafe { self.gather(parts.iter().map(|part| (part.iov_base, part.iov_len)), descriptors) }
    }

    /// A buffer for an `fi_ioc` array, whose elements have `size` bytes.
    ///
    /// # Safety
    /// As [`vector`](Self::vector).
    pub unsafe fn elements(
        &self,
        parts: *const fi_ioc,
        count: usize,
        descriptors: *mut *mut c_void,
        size: usize,
    ) -> Result<Buffer> {
        // SAFETY: the array has `count` parts.
        let parts = unsafe { array(parts, count, limits::IOV_LIMIT) }?;
        // SAFETY: the caller's promise.
        unsafe { self.gather(parts.iter().map(|part| (part.addr, part.count.saturating_mul(size))), descriptors) }
    }

    /// # Safety
    /// Each part outlasts the buffer, as [`Buffer::host`] asks, and has a [descriptor](Self::descriptor).
    #[inline]
    unsafe fn gather(
        &self,
        mut parts: impl ExactSizeIterator<Item = (*mut c_void, usize)>,
        descriptors: *mut *mut c_void,
    ) -> Result<Buffer> {
        let mut named = SmallVec::<[Registration; limits::IOV_LIMIT]>::new();
        let mut extent = |at: usize, (start, len): (*mut c_void, usize)| {
            if start.is_null() && len > 0 {
                return refuse(FI_EINVAL, "a buffer is null");
            }
            if len > limits::MAX_MSG_SIZE / limits::IOV_LIMIT {
                return refuse(FI_EMSGSIZE, "a buffer is longer than any memory");
            }
            // SAFETY: `at` is the index of a part.
            let descriptor = unsafe { self.descriptor(descriptors, at) };
            if let Some(described) = self.descriptors.find(descriptor).filter(|_| len > 0) {
                if !named.contains(&described.registration) {
                    named.push(described.registration);
                }
                return Ok(Extent::new(start.cast(), len, described.place));
            }
            // A stale or foreign descriptor may still come with device memory.
            let in_doubt = self.locator == Locator::Descriptor && descriptor.claims_device();
            let locate = if in_doubt || self.locator == Locator::Driver { Extent::of } else { Extent::host };
            Ok(locate(start.cast(), len))
        };
        let mut buffer = match (parts.len(), parts.next()) {
            (_, None) => Buffer::default(),
            // SAFETY: the part outlasts the buffer.
            (1, Some(only)) => unsafe { Buffer::extent(extent(0, only)?) }?,
            (_, Some(first)) => {
                let extents = std::iter::once(first).chain(parts).enumerate().map(|(at, part)| extent(at, part));
                // SAFETY: the parts outlast the buffer.
                unsafe { Buffer::extents(&extents.collect::<Result<SmallVec<[_; limits::IOV_LIMIT]>>>()?) }?
            }
        };
        match &named[..] {
            [] => {}
            [only] => buffer.carry(only),
            several => buffer.carry(&Registration::joint(several.to_vec())),
        }
        buffer.set_passage(self.passage);
        Ok(buffer)
    }
}

pub fn one_part(start: *const c_void, len: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: len }
}
