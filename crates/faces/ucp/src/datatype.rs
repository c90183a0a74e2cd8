//! Datatypes: how a pointer and a count become a buffer.

use std::ptr;

use crate::abi::*;
use selvedge_domain::Buffer;
use selvedge_worker::SHORT_MAX;

use crate::export::Record;
use crate::fault::{Fault, Result, Status, invalid, unsupported};
use crate::generic::{Generic, Pass};
use crate::memory::Memory;
use crate::operation::Param;
use crate::place::Hint;
use crate::request::Request;
use crate::worker::Worker;

pub const BYTES: u64 = contiguous(1);

pub const fn contiguous(element: usize) -> u64 {
    (element as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// The bytes in an element, if `datatype` is contiguous.
#[inline(always)]
pub fn element_size(datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG).then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// A pointer and a count, as the caller passed them.
#[derive(Clone, Copy)]
pub struct Data {
    start: *mut u8,
    count: usize,
}

impl Data {
    /// # Safety
    /// They must describe memory, in the datatype of the operation that gets them, that is valid until it completes.
    #[inline(always)]
    pub unsafe fn new(start: Opaque, count: usize) -> Self {
        Self { start: start.cast(), count }
    }

    pub fn is_empty(self) -> bool {
        self.count == 0
    }

    /// The start and length, if the data is one range. Anything doubtful is left to the general path to explain.
    #[inline(always)]
    pub fn range(self, param: Param) -> Option<(*mut u8, usize)> {
        self.plain_range(param, 0)
    }

    /// As [`range`](Self::range), if the call [has a fast path](Worker::has_fast_path).
    #[inline(always)]
    pub fn host_range(self, worker: &Worker, param: Param) -> Option<(*mut u8, usize)> {
        self.range(param).filter(|&(start, _)| worker.has_fast_path(start, param))
    }

    /// The bytes of the [`host_range`](Self::host_range).
    #[inline(always)]
    pub fn host_bytes<'a>(self, worker: &Worker, param: Param<'a>) -> Option<&'a [u8]> {
        // SAFETY: the type's contract.
        self.host_range(worker, param).map(|(start, len)| unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The bytes, if they are one range that may go by a shortcut, which gives the caller no request.
    /// The worker then needs no lock.
    #[inline(always)]
    pub fn short_bytes<'a>(self, worker: &Worker, param: Param<'a>) -> Option<&'a [u8]> {
        let len = self.len(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE)?;
        if len > SHORT_MAX || self.start.is_null() || !worker.has_shortcut(self.start) {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: the type's contract.
        Some(unsafe { std::slice::from_raw_parts(self.start, len) })
    }

    /// As [`range`](Self::range), unless the mask has any `unusual` bit.
    #[inline(always)]
    pub fn plain_range(self, param: Param, unusual: u32) -> Option<(*mut u8, usize)> {
        let len = self.len(param, unusual)?;
        (!self.start.is_null() && len as isize >= 0).then_some((self.start, len))
    }

    /// Plain bytes cost one test.
    #[inline(always)]
    fn len(self, param: Param, unusual: u32) -> Option<usize> {
        if !param.has(unusual | UCP_OP_ATTR_FIELD_DATATYPE) {
            return Some(self.count);
        }
        self.count.checked_mul(element_size(param.datatype())?).filter(|_| !param.has(unusual))
    }

    /// What to send from.
    pub fn source(self, param: Param) -> Result<Typed> {
        let (buffer, pass) = match param.generic()? {
            // SAFETY: the type's contract, and a `Typed` gives its pass to the request that its buffer is posted with.
            Some(generic) => unsafe { generic.source(self.start, self.count) }?,
            None => (self.buffer(param)?, None),
        };
        Ok(Typed { buffer, pass })
    }

    /// What to receive into.
    pub fn target(self, param: Param) -> Result<Typed> {
        let Some(generic) = param.generic()? else {
            return Ok(Typed { buffer: self.buffer(param)?, pass: None });
        };
        // SAFETY: as in `source`.
        let (buffer, pass) = unsafe { generic.target(self.start, self.count) };
        Ok(Typed { buffer, pass: Some(pass) })
    }

    /// The buffer for a contiguous or vector datatype.
    pub fn buffer(self, param: Param) -> Result<Buffer> {
        let hint = Hint::of(param)?;
        let buffer = if let Some(element) = element_size(param.datatype()) {
            let len = self.count.checked_mul(element).ok_or(invalid("the count is too large"))?;
            // SAFETY: the type's contract.
            unsafe { hint.buffer(self.start, len) }?
        } else if param.datatype() == UCP_DATATYPE_IOV {
            let extents = self.vector()?.iter().map(|piece| hint.extent(piece.buffer, piece.length));
            let extents: Vec<_> = extents.collect::<Result<_>>()?;
            // SAFETY: the type's contract.
            unsafe { Buffer::extents(&extents) }?
        } else {
            return Err(unsupported("the operation does not support this datatype"));
        };
        let memh = given!(param.memh, UCP_OP_ATTR_FIELD_MEMH);
        // SAFETY: the field is a memory handle.
        Ok(unsafe { registered(buffer, memh) })
    }

    /// The description and the count of data whose datatype is a scatter-gather list.
    pub fn list(self) -> Result<(Record<ucp_dt_local_sgl_t>, usize)> {
        // SAFETY: the type's contract.
        Ok((unsafe { Record::new(self.start.cast()) }.ok_or(Fault::Null("buffer"))?, self.count))
    }

    fn vector<'a>(self) -> Result<&'a [ucp_dt_iov_t]> {
        match (self.start.is_null(), self.count) {
            (_, 0) => Ok(&[]),
            (true, _) => Err(Fault::Null("buffer")),
            // SAFETY: the type's contract.
            (false, count) => Ok(unsafe { std::slice::from_raw_parts(self.start.cast(), count) }),
        }
    }
}

/// A buffer, and the pass over generic data that it needs. Fields drop in order.
pub struct Typed {
    pub buffer: Buffer,
    pass: Option<Pass>,
}

impl Typed {
    /// The buffer, for the operation that has this request.
    pub fn for_request(self, request: Request) -> Buffer {
        if let Some(pass) = self.pass {
            pass.attach(request);
        }
        self.buffer
    }
}

/// Makes unmapping `memh` cancel the buffer's operation.
///
/// # Safety
/// `memh` must be null or a memory handle.
pub unsafe fn registered(mut buffer: Buffer, memh: Option<Opaque>) -> Buffer {
    // SAFETY: the caller's promise.
    if let Some(memory) = memh.and_then(|memh| unsafe { memh.cast::<Memory>().as_ref() }) {
        buffer.carry(&memory.registration);
    }
    buffer
}

impl Param<'_> {
    fn generic(self) -> Result<Option<Generic>> {
        // SAFETY: the contract of `Param` covers its datatype.
        unsafe { Generic::of(self.datatype()) }
    }
}

/// # Safety
/// As [`Generic::of`].
unsafe fn packed_size(datatype: u64, data: Data) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = match (element_size(datatype), unsafe { Generic::of(datatype) }?) {
        (Some(element), _) => element.checked_mul(data.count),
        // SAFETY: the contract of `Data`.
        (_, Some(generic)) => Some(unsafe { generic.packed_size(data.start, data.count) }),
        _ if datatype == UCP_DATATYPE_IOV => {
            data.vector()?.iter().try_fold(0, |size: usize, piece| size.checked_add(piece.length))
        }
        _ => return Err(unsupported("the datatype is not contiguous, a vector or generic")),
    };
    size.ok_or(invalid("the count is too large"))
}

exports! {
    fn ucp_dt_query(datatype: u64, attr: Record<ucp_datatype_attr_t>) -> Status {
        let start = given!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or(ptr::null()).cast_mut();
        let data = Data { start, count: given!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1) };
        // SAFETY: the datatype is the caller's.
        answer!(attr.packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, unsafe { packed_size(datatype, data) }?);
        Ok(UCS_OK)
    }
}
