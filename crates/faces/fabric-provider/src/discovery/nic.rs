//! `struct fid_nic`: the NIC that an endpoint would use. Another libfabric copies and frees it through its operations.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use crate::abi::*;
use crate::call::declined;
use selvedge_base::error::Result;
use selvedge_base::settings::Settings;

use super::info::{Heap, read_name, read_prefix};

static OPS: fi_ops = fi_ops { size: size_of::<fi_ops>(), close, control, bind, ops_open, tostr, ops_set };

declined! {
    fn bind(fid_t, fid_t, u64) -> c_int;
    fn ops_open(fid_t, *const c_char, u64, *mut *mut c_void, *mut c_void) -> c_int;
    fn ops_set(fid_t, *const c_char, u64, *mut c_void, *mut c_void) -> c_int;
    fn tostr(*const fid, *mut c_char, usize) -> c_int;
}

/// The attributes' pointers to names are null here.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    name: Option<CString>,
    network: Option<CString>,
    bus: fi_bus_attr,
    link: fi_link_attr,
}

impl Nic {
    /// The best RDMA port that the settings allow, if there is one.
    pub(crate) fn best(settings: &Settings) -> Option<Self> {
        let port = selvedge_worker::best_device(settings)?;
        // MPICH crashes on an address that is not on the bus, as in a container that hides it.
        let is_on_bus = |address: &&str| std::path::Path::new("/sys/bus/pci/devices").join(address).exists();
        let pci = port.site.pci_address().filter(is_on_bus).and_then(|address| {
            let mut numbers = address.split([':', '.']).map(|number| u16::from_str_radix(number, 16).ok());
            let mut next = || numbers.next()?;
            Some(fi_pci_attr {
                domain_id: next()?,
                bus_id: next()? as u8,
                device_id: next()? as u8,
                function_id: next()? as u8,
            })
        });
        let bus = pci.map(|pci| fi_bus_attr { bus_type: FI_BUS_PCI, pci }).unwrap_or_default();
        let speed = port.site.rate as usize * 1_000_000_000;
        let link = fi_link_attr { mtu: port.mtu, speed, state: FI_LINK_UP, ..Default::default() };
        let network =
            [c"EFA", c"InfiniBand", c"Ethernet"].get(usize::from(port.site.network)).map(|&name| name.to_owned());
        Some(Self { name: CString::new(port.name).ok(), network, bus, link })
    }

    /// # Safety
    /// `nic` is null or valid.
    pub(crate) unsafe fn read(nic: *const fid_nic) -> Option<Self> {
        // SAFETY: the caller's promise covers each member.
        unsafe {
            let nic = nic.as_ref()?;
            let link = read_prefix(nic.link_attr, size_of::<fi_link_attr>());
            Some(Self {
                name: read_name(read_prefix(nic.device_attr, size_of::<fi_device_attr>()).name),
                network: read_name(link.network_type),
                bus: read_prefix(nic.bus_attr, size_of::<fi_bus_attr>()),
                link: fi_link_attr { address: ptr::null_mut(), network_type: ptr::null_mut(), ..link },
            })
        }
    }

    pub(super) fn to_c(&self, heap: &mut Heap) -> Result<*mut fid_nic> {
        let device = fi_device_attr { name: heap.name(&self.name)?, ..Default::default() };
        let link = fi_link_attr { network_type: heap.name(&self.network)?, ..self.link };
        let nic = fid_nic {
            fid: fid { fclass: FI_CLASS_NIC, context: ptr::null_mut(), ops: &raw const OPS },
            device_attr: heap.record(device)?,
            bus_attr: heap.record(self.bus)?,
            link_attr: heap.record(link)?,
            prov_attr: ptr::null_mut(),
        };
        heap.record(nic)
    }

    /// Has a NIC's description free itself, whoever made it.
    ///
    /// # Safety
    /// `nic` is null or valid, and nobody uses it again.
    pub(crate) unsafe fn free(nic: *mut fid_nic) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(ops) = nic.as_ref().and_then(|nic| nic.fid.ops.as_ref()) {
                (ops.close)(nic.cast());
            }
        }
    }
}

unsafe extern "C" fn close(object: fid_t) -> c_int {
    // SAFETY: only what `to_c` has made has these operations.
    unsafe {
        let fid_nic { device_attr, bus_attr, link_attr, .. } = *object.cast::<fid_nic>();
        let names = [(*device_attr).name.cast(), (*link_attr).network_type.cast()];
        let records = [device_attr.cast(), bus_attr.cast(), link_attr.cast(), object.cast()];
        names.into_iter().chain(records).for_each(|block| libc::free(block));
    }
    0
}

unsafe extern "C" fn control(object: fid_t, command: c_int, argument: *mut c_void) -> c_int {
    if command != FI_DUP as c_int || argument.is_null() {
        return -libc::ENOSYS;
    }
    let mut heap = Heap::default();
    // SAFETY: the object is one of ours, and `FI_DUP` takes the place for the copy.
    unsafe {
        let Some(Ok(copy)) = Nic::read(object.cast()).map(|nic| nic.to_c(&mut heap)) else { return -libc::ENOMEM };
        *argument.cast::<*mut fid_nic>() = copy;
    }
    heap.hand_over();
    0
}
