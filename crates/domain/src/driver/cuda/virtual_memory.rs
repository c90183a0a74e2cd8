//! Shares one piece of CUDA's virtual memory, by a fabric handle or a descriptor. A context must be current.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use selvedge_base::error::{Error, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::api::*;
use crate::device::{Claim, LentDescriptor, Process};
use crate::driver::library::pointer;
use crate::driver::{self, Handle};

/// The byte of a handle that has its type. It is zero for plain memory.
const TYPE_AT: usize = size_of::<CUmemFabricHandle>();

pub fn has_made(handle: &Handle) -> bool {
    handle[TYPE_AT] != 0
}

/// `allowed` has the types of handle that the piece was made for. A fabric handle needs no right to trace us.
pub fn export(api: &Api, start: usize, allowed: u32) -> Result<(Handle, Option<LentDescriptor>)> {
    let types = [CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR];
    let kind = types.into_iter().find(|kind| allowed & kind != 0).ok_or(Error::Device("the memory has no handle"))?;
    let mut shared = [0i32; TYPE_AT / size_of::<i32>()];
    // SAFETY: there is room for a handle of either type.
    unsafe {
        let piece: u64 = query!(api, |out| cuMemRetainAllocationHandle?(out, pointer(start)))?;
        let exported = call!(api, cuMemExportToShareableHandle?(shared.as_mut_ptr().cast(), piece, kind, 0));
        _ = call!(api, cuMemRelease(piece));
        exported?;
    }
    let (mut handle, descriptor) = if kind == CU_MEM_HANDLE_TYPE_FABRIC {
        (driver::handle(&[shared.as_bytes()]), None)
    } else {
        // SAFETY: the driver has made this descriptor for us.
        let descriptor = LentDescriptor::new(unsafe { OwnedFd::from_raw_fd(shared[0]) })?;
        (driver::handle(&[descriptor.claim().as_bytes()]), Some(descriptor))
    };
    handle[TYPE_AT] = kind as u8;
    Ok((handle, descriptor))
}

/// Maps a piece so that the device with this index can read it.
pub fn import(api: &Api, handle: &Handle, len: usize, sender: Process, index: u32) -> Result<usize> {
    let (kind, mut bytes) = (u32::from(handle[TYPE_AT]), *handle);
    let descriptor = match kind {
        CU_MEM_HANDLE_TYPE_FABRIC => None,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR => {
            Some(sender.take(Claim::read_from_prefix(handle).expect("a handle is longer than a claim").0)?)
        }
        _ => return Err(Error::Malformed("a handle is of no known type")),
    };
    // A descriptor is passed in the place of a pointer.
    let shared = descriptor.as_ref().map_or(bytes.as_mut_ptr().cast(), |fd| pointer(fd.as_raw_fd() as usize));
    let access =
        CUmemAccessDesc { location: [CU_MEM_LOCATION_TYPE_DEVICE, index], flags: CU_MEM_ACCESS_FLAGS_PROT_READ };
    // SAFETY: the pointers are to locals, and the driver checks the handle and the length.
    unsafe {
        let piece: u64 = query!(api, |out| cuMemImportFromShareableHandle(out, shared, kind))?;
        let mapped = query!(api, |out| cuMemAddressReserve(out, len, 0, 0, 0)).and_then(|address: usize| {
            call!(api, cuMemMap(address, len, 0, piece, 0))
                .inspect_err(|_| _ = call!(api, cuMemAddressFree(address, len)))?;
            call!(api, cuMemSetAccess(address, len, &access, 1)).inspect_err(|_| _ = unmap(api, address, len))?;
            Ok(address)
        });
        // The mapping keeps the memory.
        _ = call!(api, cuMemRelease(piece));
        mapped
    }
}

/// # Safety
/// The range came from [`import`], and is not used again.
pub unsafe fn unmap(api: &Api, address: usize, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(api, cuMemUnmap(address, len)).and_then(|()| call!(api, cuMemAddressFree(address, len))) }
}
