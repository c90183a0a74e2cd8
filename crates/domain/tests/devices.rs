//! The three back ends and the pipeline above them, on the fake drivers of `tests/gpu/fakes`.

use std::ffi::{CStr, CString, c_char, c_int, c_long};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::task::Poll;

use libloading::Library;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use selvedge_base::error::Error;
use selvedge_domain::*;

const MIB: usize = 1 << 20;

struct Fake {
    kind: Kind,
    library: Library,
}

impl Fake {
    fn device(&self, position: usize) -> Device {
        self.kind.available().unwrap()[position].device
    }

    fn memory(&self, position: usize, bytes: &[u8]) -> DeviceMemory {
        let mut memory = DeviceMemory::new(self.device(position), bytes.len()).unwrap();
        memory.write(0, bytes).unwrap();
        memory
    }

    /// One of the functions of control.h.
    ///
    /// # Safety
    /// `F` is its type.
    unsafe fn control<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller's promise.
        unsafe { *self.library.get::<F>(format!("fake_gpu_{name}").as_bytes()).unwrap() }
    }

    /// Memory on device 0 that is never freed, and that the library has not seen.
    fn allocate_from(&self, allocator: &CStr, len: usize) -> Extent {
        type Allocate = extern "C" fn(*const c_char, c_int, usize) -> *const u8;
        // SAFETY: the type is that in control.h.
        let start = unsafe { self.control::<Allocate>("alloc_from") }(allocator.as_ptr(), 0, len);
        Extent::new(start, len, self.device(0).into())
    }

    fn copy(&self, function: &str, to: Extent, bytes: &[u8]) {
        // SAFETY: the type is that in control.h.
        let copy = unsafe { self.control::<extern "C" fn(*mut u8, *const u8, usize)>(function) };
        copy(to.pointer(), bytes.as_ptr(), bytes.len());
    }

    fn switch(&self, function: &str, value: c_int) {
        // SAFETY: the type is that in control.h.
        (unsafe { self.control::<extern "C" fn(c_int)>(function) })(value);
    }

    fn fail(&self, steps: &str) {
        let steps = CString::new(steps).unwrap();
        // SAFETY: the type is that in control.h.
        unsafe { self.library.get::<unsafe extern "C" fn(*const c_char)>(b"fake_gpu_fail").unwrap()(steps.as_ptr()) }
    }

    fn count(&self, step: &str) -> c_long {
        type Count = unsafe extern "C" fn(*const c_char) -> c_long;
        let step = CString::new(step).unwrap();
        // SAFETY: the type is that in control.h.
        unsafe { self.library.get::<Count>(b"fake_gpu_count").unwrap()(step.as_ptr()) }
    }
}

/// Runs `test` on each fake, one test at a time. Once loaded, a fake answers to its driver's name.
fn on_each_fake(test: impl Fn(&Fake)) {
    static FAKES: LazyLock<Mutex<[Fake; 3]>> = LazyLock::new(|| {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
        let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/fakes");
        let built = Command::new("make").args(["-s", "-C", root, "fakes", &format!("FAKES={folder}")]).status();
        assert!(built.unwrap().success());
        let files = ["libcuda.so.1", "libze_loader.so.1", "libhsa-runtime64.so.1"];
        Mutex::new(Kind::ALL.map(|kind| {
            let path = format!("{folder}/{}", files[kind as usize]);
            // SAFETY: it is our own library.
            Fake { kind, library: unsafe { Library::new(path) }.unwrap() }
        }))
    });
    for fake in FAKES.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        println!("on {}", fake.kind);
        fake.fail("");
        test(fake);
    }
}

fn on_fake(kind: Kind, test: impl Fn(&Fake)) {
    on_each_fake(|fake| _ = (fake.kind == kind).then(|| test(fake)));
}

fn read(extent: Extent) -> Vec<u8> {
    let mut bytes = Vec::new();
    buffer(&[extent]).read_now(0, extent.len, &mut bytes).unwrap();
    bytes
}

fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn contents(memory: &DeviceMemory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

fn buffer(extents: &[Extent]) -> Buffer {
    // SAFETY: each test drops its buffers before its memory.
    unsafe { Buffer::extents(extents) }.unwrap()
}

#[test]
fn every_device_knows_its_own_memory() {
    on_each_fake(|fake| {
        let numbers: Vec<_> = fake.kind.available().unwrap().iter().map(|info| info.device.index).collect();
        assert_eq!(numbers, if fake.kind == Kind::Ze { &[0, 1, 0x1_0000, 0x1_0001][..] } else { &[0, 1] });
        for position in 0..numbers.len() {
            let memory = fake.memory(position, &pattern(1000));
            let inner = Extent::of(memory.as_ptr().wrapping_add(10), 20);
            assert_eq!(inner.place, Place::Device(fake.device(position)));
            assert_eq!(contents(&memory), pattern(1000));
        }
        assert_eq!(Place::of(numbers.as_ptr().cast()), Place::Host);
        assert_eq!(Place::of(std::ptr::null()), Place::Host);
    });
}

#[test]
fn a_wrong_description_is_refused() {
    on_each_fake(|fake| {
        let (memory, host) = (fake.memory(0, &[1; 100]), [0u8; 100]);
        let right = memory.extent();
        let wrong = [
            Extent { place: fake.device(1).into(), ..right },
            Extent { place: Device { kind: fake.kind, index: 7 }.into(), ..right },
            Extent { len: 101, ..right },
            Extent { len: usize::MAX, ..right },
            Extent::new(host.as_ptr(), 100, right.place),
        ];
        for extent in wrong {
            // SAFETY: the buffer and the region are not used.
            unsafe {
                assert!(matches!(Buffer::extent(extent), Err(Error::Invalid(_))), "{extent:?}");
                let region = Region { memory: vec![extent], ..Region::default() };
                assert!(Domain::default().register(0, region).is_err(), "{extent:?}");
            }
        }
        assert!(Extent { place: Place::Host, ..right }.verify().is_err());
    });
}

#[test]
fn any_mix_of_places_behaves_as_one_array() {
    let length = || prop_oneof![0..40usize, 0..20_000usize, 0..700_000usize];
    let layouts = prop::collection::vec((0..3usize, length()), 1..5);
    on_each_fake(|fake| {
        let config = Config { cases: 40, failure_persistence: None, ..Config::default() };
        let mut runner = TestRunner::new_with_rng(config, TestRunner::deterministic().new_rng());
        let outcome = runner.run(&(&layouts, 500..300_000usize, length()), |(layout, fragment, skip)| {
            let (mut hosts, mut devices, mut extents) = (Vec::new(), Vec::new(), Vec::new());
            for (place, len) in layout {
                if place == 2 {
                    let host = hosts.push_mut(vec![0u8; len]);
                    extents.push(Extent::host(host.as_mut_ptr(), len));
                } else {
                    extents.push(devices.push_mut(DeviceMemory::new(fake.device(place), len).unwrap()).extent());
                }
            }
            let mut whole = buffer(&extents);
            let bytes = pattern(whole.len());
            for (index, piece) in bytes.chunks(fragment).enumerate() {
                whole.write(index * fragment, piece);
            }
            whole.settle_now()?;

            let mut pieces = Vec::new();
            for extent in &extents {
                buffer(&[*extent]).read_now(0, extent.len, &mut pieces)?;
            }
            prop_assert!(pieces == bytes);
            let (skip, mut rest) = (skip.min(bytes.len()), Vec::new());
            // SAFETY: the part is dropped at once.
            unsafe { whole.part(skip, bytes.len() - skip) }.read_now(0, bytes.len() - skip, &mut rest)?;
            prop_assert!(rest == bytes[skip..]);
            Ok(())
        });
        outcome.unwrap();
    });
}

#[test]
fn a_slow_device_blocks_nobody_and_gets_a_bounded_window() {
    on_each_fake(|fake| {
        let memory = fake.memory(0, &pattern(4 * MIB));
        let (mut source, mut target) = (buffer(&[memory.extent()]), buffer(&[memory.extent()]));
        let before = fake.count("start");
        fake.fail("finish");
        let fetched: Vec<_> = (0..10).map(|_| source.fetch(0, 4 * MIB)).collect();
        let started = fake.count("start") - before;
        target.write(3 * MIB, &[7; 100]);
        let settled: Vec<_> = (0..10).map(|_| target.settle()).collect();
        fake.fail("");
        assert_eq!((fetched, settled, started), (vec![Ok(0); 10], vec![Poll::Pending; 10], 8));
        assert_eq!(target.settle_now(), Ok(()));
        assert_eq!(contents(&memory)[3 * MIB..][..100], [7; 100]);
    });
}

#[test]
fn a_failed_copy_fails_its_own_operation_alone() {
    on_each_fake(|fake| {
        let bytes = pattern(3 * MIB);
        let mut memory = fake.memory(0, &bytes);
        let own_step = ["cuEventRecord:2", "zeEventHostReset:2", "hsa_amd_memory_async_copy:2"][fake.kind as usize];
        for step in ["start:1", "start:11", "copy:1", "copy:12", own_step] {
            fake.fail(step);
            assert!(matches!(memory.write(0, &bytes), Err(Error::Device(_))), "{step}");
            memory.write(0, &bytes).unwrap();
            fake.fail(step);
            assert!(matches!(memory.read(0, &mut vec![0; bytes.len()]), Err(Error::Device(_))), "{step}");
            assert!(contents(&memory) == bytes, "{step}");
        }
    });
}

#[test]
fn a_pull_is_one_copy_and_checks_its_offer() {
    on_each_fake(|fake| {
        let (from, to) = (fake.memory(0, &pattern(MIB)), fake.memory(0, &vec![0; MIB]));
        let mut source = buffer(&[Extent { start: from.extent().start + 5, len: MIB - 5, ..from.extent() }]);
        let offer = source.as_staged().unwrap().offer(256).unwrap().to_vec();
        let mut target = buffer(&[to.extent()]);
        let staged = target.as_staged().unwrap();
        assert!(!staged.pull(&offer, MIB - 4) && !staged.pull(&offer[1..], 1));
        let before = fake.count("start");
        assert!(staged.pull(&offer, MIB - 5));
        assert_eq!((target.settle_now(), fake.count("start") - before), (Ok(()), 1));
        assert!(contents(&to)[..MIB - 5] == pattern(MIB)[5..]);

        let mut source = buffer(&[from.extent()]);
        source.set_passage(Passage::Host);
        target.set_passage(Passage::Host);
        assert!(source.as_staged().unwrap().offer(256).is_none() && !target.as_staged().unwrap().pull(&offer, 1));
    });
}

#[test]
fn racing_atomics_on_a_device_lose_nothing() {
    on_each_fake(|fake| {
        let memory = fake.memory(1, &[0; 16]);
        let regions = Arc::new(Domain::default());
        let region =
            Region { memory: vec![memory.extent()], rights: Rights::READ | Rights::WRITE, ..Region::default() };
        // SAFETY: the table is dropped before the memory.
        unsafe { regions.register(0, region) }.unwrap();
        let add_often = || {
            let (sum, mut fetched) = (Atomic { op: AtomicOp::Sum, datatype: Datatype::U64 }, Vec::new());
            let mut cache = RegionCache::new(regions.clone());
            for _ in 0..300 {
                cache.atomic(0, 8, sum, 1, &1u64.to_ne_bytes(), &[], Some(&mut fetched)).unwrap();
            }
            fetched
        };
        let fetched = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(add_often)).map(|it| it.join().unwrap()));
        let mut seen: Vec<_> = fetched.concat().as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        seen.sort();
        assert!(seen.into_iter().eq(0..900));
        assert_eq!(contents(&memory), [0, 900].map(u64::to_ne_bytes).concat());
    });
}

#[test]
fn a_dma_buf_holds_the_extent_at_its_offset() {
    on_each_fake(|fake| {
        let memory = fake.memory(1, &pattern(10_000));
        let DmaBuf { fd, offset } = Extent::of(memory.as_ptr().wrapping_add(100), 5000).dma_buf().unwrap();
        let mut bytes = [0; 5000];
        File::from(fd).read_exact_at(&mut bytes, offset).unwrap();
        assert!(bytes == pattern(10_000)[100..5100]);
    });
}

#[test]
fn a_pools_dma_buf_is_not_taken_for_an_allocations() {
    on_fake(Kind::Ze, |fake| {
        for len in [64, 100_000, 2 * MIB - 4096] {
            assert!(matches!(fake.allocate_from(c"pool", len).dma_buf(), Err(Error::Device(_))), "{len}");
        }
        assert!(fake.allocate_from(c"pool", 3 * MIB).dma_buf().is_ok());
    });
}

#[test]
fn a_nic_is_not_given_managed_memory() {
    on_each_fake(|fake| {
        assert!(fake.allocate_from(c"plain", 100).check_pinnable().is_ok());
        assert!(fake.kind == Kind::Rocm || fake.allocate_from(c"managed", 100).check_pinnable().is_err());
    });
}

#[test]
fn a_copy_of_the_programs_that_has_returned_is_never_missed() {
    on_fake(Kind::Cuda, |fake| {
        for (failing, waits) in [("", Some(1)), ("cuCtxSetFlags", None)] {
            fake.switch("reset", 0);
            fake.fail(failing);
            let before = fake.count("default_stream");
            for allocator in [c"plain", c"virtual", c"pool"] {
                let memory = fake.allocate_from(allocator, 1000);
                for byte in 1..3 {
                    fake.copy("copy_lazily", memory, &[byte; 1000]);
                    assert_eq!(read(memory), [byte; 1000], "{allocator:?} {failing}");
                }
            }
            assert!(waits.is_none_or(|waits| fake.count("default_stream") - before == waits));
        }
        fake.switch("reset", 0);
    });
}

#[test]
fn a_buffer_may_span_pieces_of_virtual_memory_and_is_known_by_them_all() {
    on_each_fake(|fake| {
        if fake.kind == Kind::Ze {
            return;
        }
        let whole = fake.allocate_from(c"virtual", 6 * MIB);
        fake.copy("copy", whole, &pattern(6 * MIB));
        let inner = Extent { start: whole.start + MIB, len: 4 * MIB, ..whole };
        assert!(read(inner) == pattern(5 * MIB)[MIB..]);
        assert!(Extent { len: 6 * MIB + 1, ..whole }.verify().is_err());
        assert_eq!(fake.count("retained"), 0);

        let before = inner.allocation();
        // SAFETY: the type is that in control.h.
        (unsafe { fake.control::<extern "C" fn(usize)>("replace") })(whole.start + 4 * MIB);
        assert!(if fake.kind == Kind::Rocm { before.is_err() } else { before.is_ok_and(|(it, _)| it == whole) });
        assert!(before.is_err() || inner.allocation() != before);
    });
}

#[test]
fn a_graph_that_is_being_captured_is_left_whole() {
    on_fake(Kind::Cuda, |fake| {
        fake.switch("reset", 0);
        fake.switch("capture", 1);
        assert!(contents(&fake.memory(0, &pattern(MIB))) == pattern(MIB));
        fake.switch("capture", 0);
    });
}

#[test]
fn a_device_works_after_a_reset() {
    on_fake(Kind::Cuda, |fake| {
        let lost = fake.memory(0, &pattern(MIB));
        fake.switch("reset", 0);
        let memory = fake.memory(0, &pattern(MIB));
        drop(lost);
        assert!(contents(&memory) == pattern(MIB));
    });
}

#[test]
fn a_damaged_offer_never_reaches_outside_its_allocation() {
    on_each_fake(|fake| {
        // Within one process an address is checked with the driver alone, so no other allocation may be able to hold it.
        let bytes = pattern(MIB + 5000);
        let (from, to) = (fake.memory(0, &bytes), fake.memory(0, &vec![0; bytes.len()]));
        let offer = buffer(&[from.extent()]).as_staged().unwrap().offer(256).unwrap().to_vec();
        // The fake aborts if it does. The first bytes name the owner, and a stranger's handle is refused.
        for (at, flip) in (24..offer.len()).flat_map(|at| [(at, 1), (at, 0x80)]) {
            let mut damaged = offer.clone();
            damaged[at] ^= flip;
            let mut target = buffer(&[to.extent()]);
            let is_taken = target.as_staged().unwrap().pull(&damaged, bytes.len());
            assert!(!is_taken || target.settle_now().is_ok() && contents(&to) == bytes, "byte {at}");
        }
    });
}

#[test]
fn closing_a_region_ends_its_region_pins_after_their_copies() {
    on_each_fake(|fake| {
        let (memory, regions) = (fake.memory(0, &vec![0; MIB]), Domain::default());
        let region = Region { memory: vec![memory.extent()], rights: Rights::WRITE, ..Region::default() };
        // SAFETY: the region is closed before the memory is freed.
        unsafe { regions.register(0, region) }.unwrap();
        assert_eq!(regions.region_pin([(0, 1, MIB)], Rights::WRITE).err(), Some(Error::OutOfBounds));
        let region_pin = regions.region_pin([(0, 0, MIB)], Rights::WRITE).unwrap().unwrap();
        // SAFETY: it was pinned for writing.
        unsafe { region_pin.with(|target| target.write(0, &pattern(MIB))) }.unwrap();
        regions.deregister(0);
        assert!(!region_pin.is_open());
        assert!(contents(&memory) == pattern(MIB));
    });
}
