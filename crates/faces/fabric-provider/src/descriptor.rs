//! What `fi_mr_desc` gives. A descriptor is a number and not a pointer, since callers need pass none and so pass
//! anything.

use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::abi::*;
use selvedge_base::system::PerProcess;
use selvedge_worker::{Place, Registration};
use slab::Slab;

use crate::call::*;

const INDEX_BITS: u32 = 26;
const SERIAL_BITS: u32 = 30;
const ON_DEVICE: u64 = 1 << 63;
/// The seven bits above the serial number.
const MARK: u64 = 0x5e;

/// From the bottom: an index, a serial number that tells it from stale and foreign ones, [`MARK`] and [`ON_DEVICE`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Descriptor(u64);

impl Descriptor {
    #[inline(always)]
    pub fn of(pointer: *mut c_void) -> Self {
        Self(pointer.addr() as u64)
    }

    pub fn to_pointer(self) -> *mut c_void {
        ptr::without_provenance_mut(self.0 as usize)
    }

    /// Whether it may stand for device memory. Null does not.
    #[inline(always)]
    pub fn claims_device(self) -> bool {
        self.0 & ON_DEVICE != 0
    }

    #[inline]
    pub fn is_marked(self) -> bool {
        (self.0 & !ON_DEVICE) >> (INDEX_BITS + SERIAL_BITS) == MARK
    }

    fn index(self) -> usize {
        self.0 as usize % (1 << INDEX_BITS)
    }
}

/// What a descriptor stands for.
#[derive(Clone)]
pub struct Described {
    pub place: Place,
    pub registration: Registration,
}

/// The descriptors of a domain's open regions.
#[derive(Default)]
pub struct Descriptors {
    open: PerProcess<Mutex<Slab<(Descriptor, Described)>>>,
    count: AtomicUsize,
}

impl Descriptors {
    pub fn open(&self, described: Described) -> Result<Descriptor> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut open = lock(self.open.get());
        if open.vacant_key() >> INDEX_BITS != 0 {
            return refuse(FI_ENOMEM, "the domain has too many regions");
        }
        let serial = MADE.fetch_add(1, Relaxed) % (1 << SERIAL_BITS);
        let device = if described.place.is_host() { 0 } else { ON_DEVICE };
        let descriptor = Descriptor(device | (MARK << SERIAL_BITS | serial) << INDEX_BITS | open.vacant_key() as u64);
        open.insert((descriptor, described));
        self.count.store(open.len(), Relaxed);
        Ok(descriptor)
    }

    pub fn close(&self, descriptor: Descriptor) -> Option<Registration> {
        let mut open = lock(self.open.get());
        let (_, described) = open.try_remove(descriptor.index())?;
        self.count.store(open.len(), Relaxed);
        Some(described.registration)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    #[inline]
    pub fn find(&self, descriptor: Descriptor) -> Option<Described> {
        if !descriptor.is_marked() {
            return None;
        }
        let open = lock(self.open.get());
        open.get(descriptor.index()).filter(|(known, _)| *known == descriptor).map(|(_, it)| it.clone())
    }
}
