//! Memory regions (`fi_mr(3)`).

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::discovery::{limits, read_prefix};
use selvedge_domain::{OpenRegion, RegionMemory};
use selvedge_worker::{Device, Error, Extent, Kind, Path, Place, Region, Registration, Rights};

use crate::call::*;
use crate::counter::{Counter, Tally};
use crate::descriptor::{Described, Descriptor};
use crate::domain::Domain;
use crate::endpoint::Handle;
use crate::object::*;
use crate::transfer::Locator;

/// A flag of our own: the region's memory is to be allocated, so that local peers can map it.
const SELVEDGE_MR_ALLOCATE: u64 = 1 << 60;
/// The name under which `fi_get_val` gives the address of that memory.
const SELVEDGE_MR_ADDRESS: c_int = c_int::MIN | 1;

struct MemoryRegion {
    domain: Arc<Domain>,
    descriptor: Descriptor,
    base: u64,
    key: u64,
    /// Only regions that peers may reach are in the domain's table, and so need keys of their own.
    remote: Option<OpenRegion>,
    counters: Mutex<Vec<(Arc<Tally>, Rights)>>,
    allocated: Option<RegionMemory>,
}

impl MemoryRegion {
    fn count_on(&self, counter: &Counter, rights: Rights) -> Result {
        self.domain.check_same(&counter.domain)?;
        let mut counters = lock(&self.counters);
        counters.push((counter.attach_all(), rights));
        if self.remote.is_some() {
            let counters = counters.clone();
            let observer = move |access: Rights| {
                let kind = if access.contains(Rights::WRITE) { Rights::WRITE } else { Rights::READ };
                counters.iter().filter(|(_, rights)| rights.contains(kind)).for_each(|(tally, _)| tally.record(true));
            };
            self.domain.regions.set_observer(self.key, Arc::new(observer))?;
        }
        Ok(())
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.remote = None;
        if let Some(registration) = self.domain.descriptors.close(self.descriptor).filter(Registration::is_carried) {
            // Work moves from the scheduler to a worker, and never back.
            self.domain.scheduler.cancel_carriers(&registration);
            self.domain.regions.close_registration(&registration);
        }
    }
}

impl Object for MemoryRegion {
    type Head = fid_mr;
    const CLASSES: &[usize] = &[FI_CLASS_MR];

    fn bind(self: &Arc<Self>, other: AnyObject, flags: u64) -> Result {
        // Every endpoint of the domain serves every region.
        if let Some(handle) = other.downcast::<Handle>() {
            return self.domain.check_same(&handle.endpoint.domain);
        }
        if flags & !(FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
            return refuse(FI_EBADFLAGS, "a region counts only remote reads and writes");
        }
        self.count_on(other.expect::<Counter>()?, rights(flags))
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        match command {
            // Nothing is pinned, so a region is live from the start and follows its pages.
            FI_ENABLE | FI_REFRESH => Ok(()),
            FI_GET_RAW_MR => {
                // SAFETY: the argument is null or an `fi_mr_raw_attr`.
                let attr = unsafe { required(argument.cast::<fi_mr_raw_attr>()) }?;
                // SAFETY: `raw_key` has room for `*key_size` bytes.
                unsafe { OutBuffer::new(attr.raw_key.cast(), attr.key_size) }.fill(&self.key.to_le_bytes())?;
                // SAFETY: `base_addr` is null or writable.
                *unsafe { required_mut(attr.base_addr) }? = self.base;
                Ok(())
            }
            FI_GET_VAL => {
                // SAFETY: the argument is null or an `fi_fid_var`.
                let variable = unsafe { required(argument.cast::<fi_fid_var>()) }?;
                let Some(memory) = self.allocated.as_ref().filter(|_| variable.name == SELVEDGE_MR_ADDRESS) else {
                    return refuse(FI_EINVAL, "a region has only SELVEDGE_MR_ADDRESS, and only if it was allocated");
                };
                // SAFETY: this variable's value is a pointer.
                *unsafe { required_mut(variable.val.cast::<*mut u8>()) }? = memory.extent().pointer();
                Ok(())
            }
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

pub unsafe fn map_raw_key(map: &fi_mr_map_raw) -> Result {
    // SAFETY: `raw_key` has `key_size` bytes.
    let Ok(bytes) = unsafe { array(map.raw_key, map.key_size, limits::MR_KEY_SIZE) }?.try_into() else {
        return refuse(FI_EINVAL, "a raw key has 8 bytes");
    };
    // SAFETY: `key` is null or writable.
    *unsafe { required_mut(map.key) }? = u64::from_le_bytes(bytes);
    Ok(())
}

fn rights(access: u64) -> Rights {
    let granted = |flag, right| if access & flag != 0 { right } else { Rights::NONE };
    granted(FI_REMOTE_READ, Rights::READ) | granted(FI_REMOTE_WRITE, Rights::WRITE)
}

/// The ranges of a region, as if they were on the host.
unsafe fn extents(attr: &fi_mr_attr, flags: u64) -> Result<Vec<Extent>> {
    Ok(if flags & FI_MR_DMABUF != 0 {
        // SAFETY: with this flag, the array holds `iov_count` dma-bufs.
        let parts = unsafe { array(attr.mr_iov.cast::<fi_mr_dmabuf>(), attr.iov_count, limits::MR_IOV_LIMIT) }?.iter();
        parts
            .map(|part| Extent::host(part.base_addr.wrapping_byte_add(part.offset as usize).cast(), part.len))
            .collect()
    } else {
        // SAFETY: the array holds `iov_count` ranges.
        let parts = unsafe { array(attr.mr_iov, attr.iov_count, limits::MR_IOV_LIMIT) }?.iter();
        parts.map(|part| Extent::host(part.iov_base.cast(), part.iov_len)).collect()
    })
}

fn place_of(locator: Locator, attr: &fi_mr_attr, first: Option<&Extent>) -> Result<Place> {
    let kind = match (attr.iface, first) {
        // `fi_mr_reg` has no way to name a device.
        (FI_HMEM_SYSTEM, Some(first)) if locator == Locator::Driver => {
            return Ok(Place::of(ptr::with_exposed_provenance(first.start)));
        }
        (FI_HMEM_SYSTEM, _) => return Ok(Place::Host),
        (FI_HMEM_CUDA, _) => Kind::Cuda,
        (FI_HMEM_ZE, _) => Kind::Ze,
        (FI_HMEM_ROCR, _) => Kind::Rocm,
        _ => return refuse(FI_ENOSYS, "the kind of device memory is not supported"),
    };
    // `fi_mr(3)` lets callers leave out a ROCm device.
    match first.map(|first| Place::of(ptr::with_exposed_provenance(first.start))) {
        Some(found @ Place::Device(Device { kind: Kind::Rocm, .. })) if kind == Kind::Rocm => Ok(found),
        _ => Ok(Place::Device(Device { kind, index: attr.device as u32 })),
    }
}

fn allocate(domain: &Domain, wanted: &[Extent], place: Place, rights: Rights) -> Result<RegionMemory> {
    let (&[Extent { start: 0, len, .. }], Place::Host) = (wanted, place) else {
        return refuse(FI_EINVAL, "SELVEDGE_MR_ALLOCATE takes one range of host memory, whose address is null");
    };
    Ok(RegionMemory::new(&domain.regions, len, rights, domain.settings.transports.contains(Path::Shm))?)
}

/// Puts a region in the domain's table.
///
/// # Safety
/// As [`OpenRegion::new`].
unsafe fn open_to_peers(domain: &Domain, region: Region, requested_key: u64) -> Result<OpenRegion> {
    if domain.info.domain.mr_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) == 0 {
        if requested_key == FI_KEY_NOTAVAIL {
            return refuse(FI_EKEYREJECTED, "this key stands for no key");
        }
        // SAFETY: the caller's promise.
        return Ok(unsafe { OpenRegion::new(&domain.regions, requested_key, region) }?);
    }
    loop {
        let key = selvedge_base::system::random::<u64>()? >> 1;
        // SAFETY: the caller's promise.
        match unsafe { OpenRegion::new(&domain.regions, key, region.clone()) } {
            Err(Error::KeyInUse) => {}
            result => return Ok(result?),
        }
    }
}

unsafe fn register(domain: fid_t, attr: &fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> Result {
    const HINTS: u64 = FI_RMA_EVENT | FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC | FI_MR_SINGLE_USE;
    // SAFETY: the domain is null or open, and `out` is null or writable.
    let (domain, out) = unsafe { (expect::<Domain>(domain.cast())?, required_mut(out)?) };
    if flags & !(HINTS | FI_MR_DMABUF | SELVEDGE_MR_ALLOCATE) != 0 {
        return refuse(FI_EBADFLAGS, "the region has a flag that is not supported");
    }
    if attr.offset != 0 {
        return refuse(FI_EINVAL, "a region's offset is reserved, and must be zero");
    }
    // SAFETY: `auth_key` has `auth_key_size` bytes.
    let key = unsafe { array(attr.auth_key, attr.auth_key_size, limits::MAX_AUTH_KEY_SIZE) }?;
    if !key.is_empty() && Some(key) != domain.info.domain_key.as_deref() {
        return refuse(FI_ENOSYS, "a region cannot have an auth_key other than its domain's");
    }
    // SAFETY: `flags` says what the attributes' array holds.
    let mut memory = unsafe { extents(attr, flags) }?;
    let on_host = flags & FI_HMEM_HOST_ALLOC != 0;
    let place = if on_host { Place::Host } else { place_of(domain.locator, attr, memory.first())? };
    memory.iter_mut().for_each(|extent| extent.place = place);
    let rights = rights(attr.access);
    let allocated =
        (flags & SELVEDGE_MR_ALLOCATE != 0).then(|| allocate(domain, &memory, place, rights)).transpose()?;
    if let Some(allocated) = &allocated {
        memory = vec![allocated.extent()];
    }
    if domain.locator != Locator::Host {
        memory.iter().try_for_each(|extent| extent.verify())?;
    }
    let by_address = domain.info.domain.mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0;
    let base = memory.first().filter(|_| by_address).map_or(0, |first| first.start as u64);
    let registration = Registration::new(memory.clone());
    let opened = allocated.as_ref().map_or(Region { memory, base, rights, ..Region::default() }, |it| it.region(base));
    let descriptor = domain.descriptors.open(Described { place, registration })?;
    let (key, counters) = (attr.requested_key, Mutex::default());
    let mut region = MemoryRegion { domain: domain.clone(), descriptor, base, key, remote: None, counters, allocated };
    if rights != Rights::NONE {
        // SAFETY: the memory is ours or the caller's until the region closes, which drops `remote` first.
        region.key = region.remote.insert(unsafe { open_to_peers(domain, opened, key) }?).key();
    }
    let fid = fid_for::<MemoryRegion>(FI_CLASS_MR, attr.context);
    *out = publish(fid_mr { fid, mem_desc: descriptor.to_pointer(), key: region.key }, Arc::new(region));
    Ok(())
}

pub static OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

unsafe extern "C" fn reg(
    domain: fid_t,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let part = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the vector has the one part, and the rest of the contract is the same.
    unsafe { regv(domain, &part, 1, access, offset, requested_key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: fid_t,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: the attributes hold the caller's vector, and no other array.
    status(|| unsafe { register(domain, &attr, flags, out) })
}

unsafe extern "C" fn regattr(domain: fid_t, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
    status(|| {
        non_null(attr)?;
        // SAFETY: the domain is null or open.
        let owner = unsafe { expect::<Domain>(domain.cast()) }?;
        let len = match owner.locator {
            _ if owner.fabric.api_version < api_version(1, 5) => offset_of!(fi_mr_attr, auth_key_size),
            Locator::Host => offset_of!(fi_mr_attr, iface),
            Locator::Descriptor | Locator::Driver => offset_of!(fi_mr_attr, hmem_data),
        };
        // SAFETY: the caller's version of the attributes has `len` bytes, and its arrays are valid.
        unsafe { register(domain, &read_prefix(attr, len), flags, out) }
    })
}
