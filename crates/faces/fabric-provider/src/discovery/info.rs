//! `struct fi_info` as a Rust value, and its conversions for every version of the binary interface.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::offset_of;
use std::{ptr, slice};

use crate::abi::*;
use selvedge_base::error::{Error, Result};
use selvedge_wire::Address;

use crate::discovery::address::Format;
use crate::discovery::nic::Nic;

/// The versions of the binary interface in which a struct grew (`fabric(7)`, "ABI changes").
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abi {
    V1_0,
    V1_1,
    V1_2,
    V1_3,
    V1_7,
    V1_8,
    V1_9,
}

impl Abi {
    /// The least that a caller's structs hold, if it asks for this version of the API.
    pub fn of_api(version: u32) -> Self {
        match (version >> 16, version & 0xFFFF) {
            (0, _) | (1, ..5) => Self::V1_0,
            (1, ..7) => Self::V1_1,
            (1, ..9) => Self::V1_2,
            (1, ..20) => Self::V1_3,
            (1, _) => Self::V1_7,
            (2, ..5) => Self::V1_8,
            _ => Self::V1_9,
        }
    }

    pub(crate) fn info_len(self) -> usize {
        if self < Self::V1_2 { offset_of!(fi_info, nic) } else { size_of::<fi_info>() }
    }

    pub(crate) fn tx_len(self) -> usize {
        if self < Self::V1_3 { offset_of!(fi_tx_attr, tclass) } else { size_of::<fi_tx_attr>() }
    }

    pub(crate) fn ep_len(self) -> usize {
        if self < Self::V1_1 { offset_of!(fi_ep_attr, auth_key_size) } else { size_of::<fi_ep_attr>() }
    }

    /// The bytes of `fi_fabric_attr` that the version has.
    pub fn fabric_len(self) -> usize {
        if self < Self::V1_1 { offset_of!(fi_fabric_attr, api_version) } else { size_of::<fi_fabric_attr>() }
    }

    pub(crate) fn domain_len(self) -> usize {
        match self {
            Self::V1_0 => offset_of!(fi_domain_attr, cntr_cnt),
            Self::V1_1 | Self::V1_2 => offset_of!(fi_domain_attr, tclass),
            Self::V1_3 => offset_of!(fi_domain_attr, max_ep_auth_key),
            Self::V1_7 => offset_of!(fi_domain_attr, max_group_id),
            Self::V1_8 => offset_of!(fi_domain_attr, max_cntr_value),
            Self::V1_9 => size_of::<fi_domain_attr>(),
        }
    }
}

/// One `fi_info` with all that it owns. What the caller's struct lacks is zero.
///
/// The attributes' pointers to names and keys are null here: those live in fields of their own.
#[derive(Clone, Debug, Default)]
pub struct Info {
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addr: Option<Vec<u8>>,
    pub dest_addr: Option<Vec<u8>>,
    pub handle: fid_t,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub ep_key: Option<Vec<u8>>,
    pub domain: fi_domain_attr,
    pub domain_name: Option<CString>,
    pub domain_key: Option<Vec<u8>>,
    pub fabric: fi_fabric_attr,
    pub fabric_name: Option<CString>,
    pub prov_name: Option<CString>,
    pub nic: Option<Nic>,
}

// SAFETY: the pointers that remain are handles, which `Info` never follows.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// Copies one entry. A null pointer, to it or to a member, reads as zeros.
    ///
    /// # Safety
    /// `info` is null, or a valid `fi_info` of version `abi` or later.
    pub unsafe fn read(info: *const fi_info, abi: Abi) -> Self {
        // SAFETY: the caller's promise covers each member.
        unsafe {
            let info = read_prefix(info, abi.info_len());
            let ep = read_prefix(info.ep_attr, abi.ep_len());
            let domain = read_prefix(info.domain_attr, abi.domain_len());
            let fabric = read_prefix(info.fabric_attr, abi.fabric_len());
            Self {
                caps: info.caps,
                mode: info.mode,
                addr_format: info.addr_format,
                src_addr: read_bytes(info.src_addr.cast(), info.src_addrlen),
                dest_addr: read_bytes(info.dest_addr.cast(), info.dest_addrlen),
                handle: info.handle,
                tx: read_prefix(info.tx_attr, abi.tx_len()),
                rx: read_prefix(info.rx_attr, size_of::<fi_rx_attr>()),
                ep: fi_ep_attr { auth_key: ptr::null_mut(), ..ep },
                ep_key: read_bytes(ep.auth_key, ep.auth_key_size),
                domain: fi_domain_attr { name: ptr::null_mut(), auth_key: ptr::null_mut(), ..domain },
                domain_name: read_name(domain.name),
                domain_key: read_bytes(domain.auth_key, domain.auth_key_size),
                fabric: fi_fabric_attr { name: ptr::null_mut(), prov_name: ptr::null_mut(), ..fabric },
                fabric_name: read_name(fabric.name),
                prov_name: read_name(fabric.prov_name),
                nic: Nic::read(info.nic),
            }
        }
    }

    /// The format of the addresses.
    pub fn format(&self) -> Result<Format> {
        Format::from_c(self.addr_format).ok_or(Error::Invalid("the address format is not one of ours"))
    }

    /// The source address, if there is one.
    pub fn source(&self) -> Result<Option<Address>> {
        self.src_addr.as_deref().map(|bytes| self.format()?.decode(bytes)).transpose()
    }

    /// The destination address, if there is one.
    pub fn destination(&self) -> Result<Option<Address>> {
        self.dest_addr.as_deref().map(|bytes| self.format()?.decode(bytes)).transpose()
    }

    /// A copy for C, of the newest version, with every member from `malloc`.
    pub fn to_c(&self) -> Result<*mut fi_info> {
        let mut heap = Heap::default();
        let ep = fi_ep_attr { auth_key: heap.bytes(self.ep_key.as_deref())?, ..self.ep };
        let domain = fi_domain_attr {
            name: heap.name(&self.domain_name)?,
            auth_key: heap.bytes(self.domain_key.as_deref())?,
            ..self.domain
        };
        let fabric = fi_fabric_attr {
            name: heap.name(&self.fabric_name)?,
            prov_name: heap.name(&self.prov_name)?,
            ..self.fabric
        };
        let info = fi_info {
            next: ptr::null_mut(),
            caps: self.caps,
            mode: self.mode,
            addr_format: self.addr_format,
            src_addrlen: self.src_addr.as_ref().map_or(0, Vec::len),
            dest_addrlen: self.dest_addr.as_ref().map_or(0, Vec::len),
            src_addr: heap.bytes(self.src_addr.as_deref())?.cast(),
            dest_addr: heap.bytes(self.dest_addr.as_deref())?.cast(),
            handle: self.handle,
            tx_attr: heap.record(self.tx)?,
            rx_attr: heap.record(self.rx)?,
            ep_attr: heap.record(ep)?,
            domain_attr: heap.record(domain)?,
            fabric_attr: heap.record(fabric)?,
            nic: self.nic.as_ref().map_or(Ok(ptr::null_mut()), |nic| nic.to_c(&mut heap))?,
        };
        let info = heap.record(info)?;
        heap.hand_over();
        Ok(info)
    }

    /// `fi_freeinfo`: frees a whole list.
    ///
    /// # Safety
    /// `list` is null, or a list of version `abi` or later whose members came from `malloc`. Nobody uses it again.
    pub unsafe fn free(mut list: *mut fi_info, abi: Abi) {
        while !list.is_null() {
            // SAFETY: the caller's promise.
            unsafe {
                let info = read_prefix(list, abi.info_len());
                let ep = read_prefix(info.ep_attr, abi.ep_len());
                let domain = read_prefix(info.domain_attr, abi.domain_len());
                let fabric = read_prefix(info.fabric_attr, abi.fabric_len());
                let blocks: [*mut c_void; _] = [
                    ep.auth_key.cast(),
                    domain.name.cast(),
                    domain.auth_key.cast(),
                    fabric.name.cast(),
                    fabric.prov_name.cast(),
                    info.src_addr,
                    info.dest_addr,
                    info.tx_attr.cast(),
                    info.rx_attr.cast(),
                    info.ep_attr.cast(),
                    info.domain_attr.cast(),
                    info.fabric_attr.cast(),
                    list.cast(),
                ];
                blocks.into_iter().for_each(|block| libc::free(block));
                Nic::free(info.nic);
                list = info.next;
            }
        }
    }
}

/// Reads a C struct of which the caller has only the first `len` bytes. The rest is zero, and all of it for null.
///
/// # Safety
/// `from` is null or has `len` readable bytes, and any bytes are a valid `T`.
pub unsafe fn read_prefix<T: Copy + Default>(from: *const T, len: usize) -> T {
    let mut value = T::default();
    if !from.is_null() {
        // SAFETY: the caller's promise; no more than a `T` is written.
        unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), (&raw mut value).cast(), len.min(size_of::<T>())) };
    }
    value
}

/// # Safety
/// `from` is null or has `len` readable bytes.
unsafe fn read_bytes(from: *const u8, len: usize) -> Option<Vec<u8>> {
    // A size of `FI_AV_AUTH_KEY` is a mark and not a length.
    // SAFETY: the caller's promise.
    (!from.is_null() && len <= isize::MAX as usize).then(|| unsafe { slice::from_raw_parts(from, len) }.to_vec())
}

/// # Safety
/// `from` is null or a C string.
pub(crate) unsafe fn read_name(from: *const c_char) -> Option<CString> {
    // SAFETY: the caller's promise.
    (!from.is_null()).then(|| unsafe { CStr::from_ptr(from) }.to_owned())
}

/// Blocks from `calloc`, which are freed unless they are taken out first.
#[derive(Default)]
pub(super) struct Heap(Vec<*mut c_void>);

impl Heap {
    pub fn hand_over(mut self) {
        self.0.clear();
    }
    fn zeroed(&mut self, len: usize) -> Result<*mut c_void> {
        // SAFETY: `calloc` takes any size.
        let block = unsafe { libc::calloc(len.max(1), 1) };
        self.0.push(block);
        if block.is_null() { Err(Error::OutOfMemory) } else { Ok(block) }
    }

    /// A newer libfabric that loads us as a plugin reads fields that we do not know, so zeros follow the record.
    pub fn record<T>(&mut self, value: T) -> Result<*mut T> {
        let block = self.zeroed(2 * size_of::<T>())?.cast::<T>();
        // SAFETY: the block is large enough, and aligned for any C type.
        unsafe { block.write(value) };
        Ok(block)
    }

    fn bytes(&mut self, bytes: Option<&[u8]>) -> Result<*mut u8> {
        let Some(bytes) = bytes else { return Ok(ptr::null_mut()) };
        let block = self.zeroed(bytes.len())?.cast();
        // SAFETY: the block is new and large enough.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), block, bytes.len()) };
        Ok(block)
    }

    pub fn name(&mut self, name: &Option<CString>) -> Result<*mut c_char> {
        Ok(self.bytes(name.as_deref().map(CStr::to_bytes_with_nul))?.cast())
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: each block came from `calloc`, and nobody else has it.
        self.0.iter().for_each(|&block| unsafe { libc::free(block) });
    }
}
