//! Addresses that no driver can map a device at: the program's image, its heap, and its first stack.
//!
//! Any other host memory may be unmapped unseen, so a driver must be asked about it each time.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::driver;

/// Linux maps nothing within 128 MiB of the top of the first stack.
const STACK: usize = 64 << 20;
/// Linux starts the heap at most 1 GiB after the image. A program that its loader started has them far apart.
const HEAP_GAP: usize = 2 << 30;

unsafe extern "C" {
    /// The C library's word for where the heap ends now.
    safe static __curbrk: AtomicUsize;
}

/// Addresses that are the host's for as long as the process lasts.
#[derive(Clone, Copy)]
pub struct Lasting {
    image_start: usize,
    stack_start: usize,
}

impl Lasting {
    /// Its stack is at addresses that are the kernel's.
    pub const NONE: Self = Self { image_start: usize::MAX, stack_start: 0usize.wrapping_sub(STACK) };

    /// Those of this process, unless no device memory can exist here, so that every address is the host's.
    /// It initialises only Level Zero, which has no other way to tell.
    #[inline]
    pub fn beside_devices() -> Option<Self> {
        static FOUND: LazyLock<Option<Lasting>> = LazyLock::new(|| driver::any_installed().then(Lasting::survey));
        *FOUND
    }

    /// Whether no driver need be asked about `pointer`.
    #[inline(always)]
    pub fn holds(&self, pointer: *const u8) -> bool {
        let address = pointer.addr();
        if address < __curbrk.load(Relaxed) {
            address >= self.image_start
        } else {
            address.wrapping_sub(self.stack_start) < STACK
        }
    }

    fn survey() -> Self {
        // SAFETY: neither call changes anything.
        let (stack_top, heap_end) = unsafe { (libc::getauxval(libc::AT_RANDOM) as usize, libc::sbrk(0).addr()) };
        let image = image();
        let is_joined = heap_start(heap_end).checked_sub(image.end).is_some_and(|gap| gap < HEAP_GAP);
        Self {
            image_start: if is_joined { image.start } else { Self::NONE.image_start },
            stack_start: stack_top.checked_sub(STACK).unwrap_or(Self::NONE.stack_start),
        }
    }
}

fn heap_start(heap_end: usize) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let start = maps.lines().find(|line| line.ends_with("[heap]")).and_then(|line| line.split_once('-'));
    start.and_then(|(start, _)| usize::from_str_radix(start, 16).ok()).unwrap_or(heap_end).min(heap_end)
}

fn image() -> Range<usize> {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `found` is the range below.
        let (base, headers, found) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr, headers, &mut *found.cast::<Range<usize>>())
        };
        for segment in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
            let start = (base + segment.p_vaddr) as usize;
            *found = found.start.min(start)..found.end.max(start + segment.p_memsz as usize);
        }
        1
    }
    let mut found = Range { start: usize::MAX, end: 0 };
    // SAFETY: the callback takes this argument. The program is the first object.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found
}

#[test]
fn only_what_cannot_be_unmapped_is_lasting() {
    static DATA: AtomicUsize = AtomicUsize::new(0);
    let lasting = Lasting::survey();
    let holds = |address| lasting.holds(std::ptr::without_provenance(address));
    let (mapped, on_thread) = (vec![0u8; 64 << 20], 0);
    // SAFETY: it only reads a value that the kernel left.
    let on_first_stack = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize - 4096;
    assert!(holds(DATA.as_ptr().addr()) && holds(on_first_stack) && holds(__curbrk.load(Relaxed) - 1));
    let others = [0, mapped.as_ptr().addr(), (&raw const on_thread).addr(), 0x2_0000_0000, 0xff00 << 48];
    assert_eq!(others.map(holds), [false; 5]);
}
