//! Datatypes: how a pointer and a count become a buffer.

use std::ptr;

use selvedge_error::Error;
use selvedge_memory::Buffer;
use selvedge_ucp_abi::*;

use crate::export::{Out, Record};
use crate::fault::{Fault, Result, Status, invalid, unsupported};
use crate::operation::Param;
use crate::place::Hint;
use crate::request::Request;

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

    /// The start and length, if the data is one range. Anything doubtful is left to the general path to explain.
    #[inline(always)]
    pub fn range(self, param: Param) -> Option<(*mut u8, usize)> {
        let len = match param.has(UCP_OP_ATTR_FIELD_DATATYPE) {
            true => self.count.checked_mul(element_size(param.datatype())?)?,
            false => self.count,
        };
        (!self.start.is_null() && len as isize >= 0).then_some((self.start, len))
    }

    /// The bytes, if the data is one range. The caller knows that it is host memory.
    #[inline(always)]
    pub fn bytes<'a>(self, param: Param<'a>) -> Option<&'a [u8]> {
        // SAFETY: the type's contract.
        self.range(param).map(|(start, len)| unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The buffer to send from. A generic datatype is packed now.
    pub fn source(self, param: Param) -> Result<Buffer> {
        match Generic::of(param.datatype())? {
            Some(generic) => generic.start(generic.start_pack, self).pack().map(Buffer::from),
            None => self.buffer(param),
        }
    }

    /// The buffer to receive into, and for a generic datatype what must happen afterwards.
    pub fn target(self, param: Param) -> Result<(Buffer, Option<Unpacking>)> {
        let Some(generic) = Generic::of(param.datatype())? else { return Ok((self.buffer(param)?, None)) };
        let cursor = generic.start(generic.start_unpack, self);
        let (len, mut staging) = cursor.room()?;
        // SAFETY: the request keeps the allocation until the receive has ended.
        let buffer = unsafe { Buffer::host(staging.as_mut_ptr(), len) };
        Ok((buffer, Some(Unpacking { cursor, staging, len })))
    }

    /// The buffer for a contiguous or vector datatype.
    pub fn buffer(self, param: Param) -> Result<Buffer> {
        let hint = Hint::of(param)?;
        if let Some(element) = element_size(param.datatype()) {
            let len = self.count.checked_mul(element).ok_or(invalid("the count is too large"))?;
            // SAFETY: the type's contract.
            return unsafe { hint.buffer(self.start, len) };
        }
        if param.datatype() != UCP_DATATYPE_IOV {
            return Err(unsupported("the operation does not support this datatype"));
        }
        let extents = self.vector()?.iter().map(|piece| hint.extent(piece.buffer, piece.length));
        let extents: Vec<_> = extents.collect::<Result<_>>()?;
        // SAFETY: the type's contract.
        Ok(unsafe { Buffer::extents(&extents) }?)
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

type Start = unsafe extern "C" fn(Opaque, *const u8, usize) -> Opaque;

/// A datatype whose bytes the caller's own functions pack and unpack.
#[derive(Clone, Copy)]
struct Generic {
    context: Opaque,
    start_pack: Start,
    start_unpack: Start,
    packed_size: unsafe extern "C" fn(Opaque) -> usize,
    pack: unsafe extern "C" fn(Opaque, usize, *mut u8, usize) -> usize,
    unpack: unsafe extern "C" fn(Opaque, usize, *const u8, usize) -> Status,
    finish: unsafe extern "C" fn(Opaque),
}

impl Generic {
    fn new(ops: &ucp_generic_dt_ops_t, context: Opaque) -> Option<Self> {
        Some(Self {
            context,
            start_pack: ops.start_pack?,
            start_unpack: ops.start_unpack?,
            packed_size: ops.packed_size?,
            pack: ops.pack?,
            unpack: ops.unpack?,
            finish: ops.finish?,
        })
    }

    /// A generic datatype is the address of its description, with the class in the low bits.
    fn pointer(datatype: u64) -> Result<Option<*mut Self>> {
        match (datatype & UCP_DATATYPE_CLASS_MASK, datatype & !UCP_DATATYPE_CLASS_MASK) {
            (UCP_DATATYPE_GENERIC, 0) => Err(invalid("the generic datatype was never created")),
            (UCP_DATATYPE_GENERIC, address) => Ok(Some(ptr::with_exposed_provenance_mut(address as usize))),
            _ => Ok(None),
        }
    }

    fn of(datatype: u64) -> Result<Option<Self>> {
        // SAFETY: the caller passes only datatypes that it has created and not destroyed.
        Ok(Self::pointer(datatype)?.map(|generic| unsafe { *generic }))
    }

    fn start(self, start: Start, data: Data) -> Cursor {
        // SAFETY: the function gets the context and data that it was given for.
        Cursor { state: unsafe { start(self.context, data.start, data.count) }, generic: self }
    }
}

/// One pass over generic data. Its state is what the caller's functions expect, until it is dropped.
struct Cursor {
    generic: Generic,
    state: Opaque,
}

impl Cursor {
    fn size(&self) -> usize {
        // SAFETY: the type's contract.
        unsafe { (self.generic.packed_size)(self.state) }
    }

    /// The packed size, and an empty vector with that much room.
    fn room(&self) -> Result<(usize, Vec<u8>)> {
        let (len, mut room) = (self.size(), Vec::new());
        room.try_reserve_exact(len).map_err(|_| Error::OutOfMemory)?;
        Ok((len, room))
    }

    fn pack(self) -> Result<Vec<u8>> {
        let (len, mut packed) = self.room()?;
        packed.resize(len, 0);
        let mut done = 0;
        while let rest @ [_, ..] = &mut packed[done..] {
            // SAFETY: the type's contract, and the room is as long as it is said to be.
            let step = unsafe { (self.generic.pack)(self.state, done, rest.as_mut_ptr(), rest.len()) };
            if step == 0 || step > rest.len() {
                return Err(invalid("the datatype's `pack` disagrees with its `packed_size`"));
            }
            done += step;
        }
        Ok(packed)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: the type's contract.
        unsafe { (self.generic.finish)(self.state) }
    }
}

/// Packed bytes on their way to generic data.
pub struct Unpacking {
    cursor: Cursor,
    staging: Vec<u8>,
    len: usize,
}

impl Unpacking {
    /// Unpacks what `request` receives, just before it completes.
    pub fn attach(self, request: Request) {
        request.set_epilogue(move |_, request, status| self.finish(request.info.get().length, status));
    }

    fn finish(self, received: usize, status: Status) -> Status {
        let len = received.min(self.len);
        if len == 0 || !matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED) {
            return status;
        }
        // SAFETY: the cursor's contract, and the receive has filled this much.
        match unsafe { (self.cursor.generic.unpack)(self.cursor.state, 0, self.staging.as_ptr(), len) } {
            failure @ ..0 => failure,
            _ => status,
        }
    }
}

fn packed_size(datatype: u64, data: Data) -> Result<usize> {
    let size = match (element_size(datatype), Generic::of(datatype)?) {
        (Some(element), _) => element.checked_mul(data.count),
        (_, Some(generic)) => Some(generic.start(generic.start_pack, data).size()),
        _ if datatype == UCP_DATATYPE_IOV => {
            data.vector()?.iter().try_fold(0, |size: usize, piece| size.checked_add(piece.length))
        }
        _ => return Err(unsupported("the datatype is not contiguous, a vector or generic")),
    };
    size.ok_or(invalid("the count is too large"))
}

exports! {
    fn ucp_dt_create_generic(ops: &ucp_generic_dt_ops_t, context: Opaque, datatype_p: Out<u64>) -> Status {
        let generic = Generic::new(ops, context).ok_or(invalid("a function of the datatype is null"))?;
        datatype_p.set(Box::into_raw(Box::new(generic)).expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
        Ok(UCS_OK)
    }

    fn ucp_dt_destroy(datatype: u64) {
        // SAFETY: the caller gives back what it was given. Operations have their own copies.
        drop(Generic::pointer(datatype)?.map(|generic| unsafe { Box::from_raw(generic) }));
        Ok(())
    }

    fn ucp_dt_query(datatype: u64, attr: Record<ucp_datatype_attr_t>) -> Status {
        let start = given!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or(ptr::null()).cast_mut();
        let data = Data { start, count: given!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1) };
        answer!(attr.packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, packed_size(datatype, data)?);
        Ok(UCS_OK)
    }
}
