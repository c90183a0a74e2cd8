//! Memory handles: registering memory, and allocating it.

use std::ptr;
use std::sync::Arc;

use rustix::mm::{mlock, munlock};

use crate::abi::*;
use selvedge_base::error::Error;
use selvedge_base::settings::Path;
use selvedge_domain::{Allocation, Domain, Extent, OpenRegion, Region, Registration, RemoteKey, Rights, Spot};

use crate::context::Context;
use crate::export::{Out, Record};
use crate::fault::{Result, Status, invalid, unsupported};
use crate::place::{self, Hint};

const ALL_RIGHTS: u32 = UCP_MEM_MAP_PROT_REMOTE_READ | UCP_MEM_MAP_PROT_REMOTE_WRITE;

/// `ucp_mem_t`. Peers may reach its extent until it is dropped.
pub struct Memory {
    regions: Arc<Domain>,
    pub registration: Registration,
    pub extent: Extent,
    region: Option<OpenRegion>,
    allocation: Option<Allocation>,
    locked: bool,
}

/// The parameters of `ucp_mem_map`, with their defaults.
pub struct MapParams {
    pub address: *mut u8,
    pub len: usize,
    pub flags: u32,
    pub prot: u32,
    pub memory_type: Option<u32>,
}

impl MapParams {
    pub fn allocation(len: usize, memory_type: u32) -> Self {
        let (address, memory_type) = (ptr::null_mut(), Some(memory_type));
        Self { address, len, flags: UCP_MEM_MAP_ALLOCATE, prot: ALL_RIGHTS, memory_type }
    }

    fn read(params: &Record<ucp_mem_map_params_t>) -> Result<Self> {
        if params.has(UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) {
            return Err(unsupported("exported memory handles are not supported"));
        }
        let read = Self {
            address: given!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or(ptr::null_mut()),
            len: given!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH).ok_or(invalid("`length` is required"))?,
            flags: given!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0),
            prot: given!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT).unwrap_or(ALL_RIGHTS),
            memory_type: given!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE),
        };
        let on_a_page = !read.address.is_null() && read.address.addr().is_multiple_of(rustix::param::page_size());
        if read.has(UCP_MEM_MAP_FIXED) && !(read.has(UCP_MEM_MAP_ALLOCATE) && on_a_page) {
            return Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page"));
        }
        if read.has(UCP_MEM_MAP_LOCK) && read.has(UCP_MEM_MAP_NONBLOCK) {
            return Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"));
        }
        Ok(read)
    }

    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn rights(&self) -> Rights {
        let grant = |bit, right| if self.prot & bit != 0 { right } else { Rights::NONE };
        grant(UCP_MEM_MAP_PROT_REMOTE_READ, Rights::READ) | grant(UCP_MEM_MAP_PROT_REMOTE_WRITE, Rights::WRITE)
    }
}

impl Memory {
    /// # Safety
    /// Memory to register must be valid until the handle is dropped, and nothing may use a fixed address.
    pub unsafe fn map(context: &Context, params: &MapParams) -> Result<Self> {
        let key = selvedge_base::system::random::<u64>()?.max(1);
        let (regions, extent) = (Arc::clone(&context.regions), Extent::host(params.address, 0));
        let mut memory = Self {
            regions,
            registration: Registration::new(Vec::new()),
            extent,
            region: None,
            allocation: None,
            locked: false,
        };
        match (params.len, params.has(UCP_MEM_MAP_ALLOCATE)) {
            (0, _) => {}
            (len, false) => memory.extent = Hint::of_type(params.memory_type)?.extent(params.address, len)?,
            (_, true) => {
                // SAFETY: the caller's promise.
                memory.extent = memory.allocation.insert(unsafe { allocate(context, params, key) }?).extent();
            }
        }
        if params.has(UCP_MEM_MAP_LOCK) && memory.extent.place.is_host() {
            // SAFETY: locking changes no memory.
            unsafe { mlock(memory.address().cast(), memory.extent.len) }.map_err(Error::system("lock memory"))?;
            memory.locked = true;
        }
        memory.registration = Registration::new(vec![memory.extent]);
        let (base, rights) = (memory.extent.start as u64, params.rights());
        let region = Region { memory: vec![memory.extent], base, rights, ..Region::default() };
        // SAFETY: the memory is the caller's or the handle's, and dropping the handle deregisters it first.
        memory.region = Some(unsafe { OpenRegion::new(&memory.regions, key, region) }?);
        Ok(memory)
    }

    fn address(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.extent.start)
    }

    pub fn remote_key(&self) -> RemoteKey {
        let (key, exporter) =
            (self.region.as_ref().map_or(0, OpenRegion::key), self.allocation.as_ref().and_then(Allocation::exporter));
        RemoteKey { key, start: self.extent.start as u64, len: self.extent.len as u64, exporter }
    }
}

/// # Safety
/// Nothing may use a fixed address.
unsafe fn allocate(context: &Context, params: &MapParams, key: u64) -> Result<Allocation> {
    let spot = Spot { address: params.address, fixed: params.has(UCP_MEM_MAP_FIXED) };
    match place::allocate(params.memory_type.unwrap_or(UCS_MEMORY_TYPE_HOST), params.len)? {
        Some(_) if spot.fixed => Err(unsupported("device memory cannot be allocated at a fixed address")),
        Some(device) => Ok(Allocation::device(&context.regions, device)),
        None => {
            // Nobody checks a peer's loads and stores, so only memory with every right may be mapped.
            let open = params.prot & ALL_RIGHTS == ALL_RIGHTS && context.settings.transports.contains(Path::Shm);
            // SAFETY: the caller's promise.
            Ok(unsafe { Allocation::host(&context.regions, params.len, spot, open.then_some(key)) }?)
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.region = None;
        self.regions.close_registration(&self.registration);
        if self.locked {
            // SAFETY: unlocking changes no memory.
            let _ = unsafe { munlock(self.address().cast(), self.extent.len) };
        }
    }
}

exports! {
    fn ucp_mem_map(context: &Context, params: Record<ucp_mem_map_params_t>, memh_p: Out<Box<Memory>>) -> Status {
        // SAFETY: `ucp.h` asks that of the caller.
        memh_p.set(Box::new(unsafe { Memory::map(context, &MapParams::read(&params)?) }?));
        Ok(UCS_OK)
    }

    fn ucp_mem_unmap(_context: Opaque, memh: Box<Memory>) -> Status {
        drop(memh);
        Ok(UCS_OK)
    }

    fn ucp_mem_query(memh: &Memory, attr: Record<ucp_mem_attr_t>) -> Status {
        // As in UCX, memory of no length has no address.
        let address = if memh.extent.len == 0 { std::ptr::null_mut() } else { memh.address() };
        answer!(attr.address, UCP_MEM_ATTR_FIELD_ADDRESS, address);
        answer!(attr.length, UCP_MEM_ATTR_FIELD_LENGTH, memh.extent.len);
        answer!(attr.mem_type, UCP_MEM_ATTR_FIELD_MEM_TYPE, place::memory_type(memh.extent.place));
        Ok(UCS_OK)
    }

    fn ucp_mem_advise(_context: &Context, memh: &Memory, params: Record<ucp_mem_advise_params_t>) -> Status {
        let missing = invalid("`address`, `length` and `advice` are required");
        let address = given!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS).ok_or(missing)?;
        let len = given!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH).ok_or(missing)?;
        let advice = given!(params.advice, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE).ok_or(missing)?;
        let end = address.addr().checked_sub(memh.extent.start).and_then(|offset| offset.checked_add(len));
        if end.is_none_or(|end| end > memh.extent.len) {
            return Err(invalid("the range lies outside the handle's memory"));
        }
        // Nothing is pinned, so there is nothing to do ahead of time.
        match advice {
            UCP_MADV_NORMAL | UCP_MADV_WILLNEED => Ok(UCS_OK),
            _ => Err(invalid("`advice` is not a kind of advice")),
        }
    }
}
