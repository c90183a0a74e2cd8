//! The checks between a peer and a region's memory.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use selvedge_base::error::Error;
use selvedge_domain::{Atomic, AtomicOp, Datatype, Domain, Extent, Region, RegionCache, Rights};
use selvedge_test_kit::keep;

const KEY: u64 = 7;
const ADD: Atomic = Atomic { op: AtomicOp::Sum, datatype: Datatype::U32 };

fn leaked(len: u8) -> Extent {
    let bytes = keep((0..len).collect::<Vec<_>>());
    Extent::host(bytes.as_mut_ptr(), bytes.len())
}

fn table(memory: &[Extent], base: u64, rights: Rights) -> Domain {
    let regions = Domain::default();
    // SAFETY: the tests name only memory that is never freed.
    unsafe { regions.register(KEY, Region { memory: memory.to_vec(), base, rights, ..Region::default() }) }.unwrap();
    regions
}

fn read(regions: &Domain, key: u64, address: u64, len: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    // SAFETY: it only reads.
    unsafe { regions.access(key, address, len, Rights::READ, |buffer| buffer.read_now(0, len, &mut bytes)) }??;
    Ok(bytes)
}

#[test]
fn key_bounds_and_rights_are_checked() {
    let regions = table(&[leaked(16)], 1000, Rights::READ);
    assert_eq!(read(&regions, KEY, 1014, 2), Ok(vec![14, 15]));
    assert_eq!(read(&regions, KEY, 1016, 0), Ok(vec![]));
    assert_eq!(read(&regions, KEY + 1, 1000, 1), Err(Error::WrongKey));
    for (address, len) in [(999, 1), (1014, 3), (1017, 0), (u64::MAX, 2), (1001, usize::MAX)] {
        assert_eq!(read(&regions, KEY, address, len), Err(Error::OutOfBounds), "{len} at {address}");
    }
    // SAFETY: it does nothing.
    assert_eq!(unsafe { regions.access(KEY, 1000, 1, Rights::WRITE, |_| ()) }, Err(Error::NotAllowed));
    // SAFETY: there is no memory.
    assert_eq!(unsafe { regions.register(KEY, Region::default()) }, Err(Error::KeyInUse));
    regions.deregister(KEY);
    assert_eq!(read(&regions, KEY, 1000, 1), Err(Error::WrongKey));
}

#[test]
fn segments_are_laid_end_to_end() {
    let regions = table(&[leaked(3), leaked(0), leaked(2), leaked(4)], 0, Rights::READ);
    assert_eq!(read(&regions, KEY, 2, 5), Ok(vec![2, 0, 1, 0, 1]));
    assert_eq!(read(&regions, KEY, 5, 5), Err(Error::OutOfBounds));
}

#[test]
fn a_region_may_be_the_whole_address_space() {
    let regions = table(&[Extent::host(std::ptr::null(), usize::MAX)], 0, Rights::READ);
    assert_eq!(read(&regions, KEY, leaked(4).start as u64 + 1, 2), Ok(vec![1, 2]));
    for (address, len) in [(0, 1), (u64::MAX, 1), (8, usize::MAX - 8)] {
        assert_eq!(read(&regions, KEY, address, len), Err(Error::OutOfBounds));
    }
}

#[test]
fn a_bad_atomic_changes_nothing() {
    let regions = Arc::new(table(&[leaked(8)], 0, Rights::READ | Rights::WRITE));
    let mut cache = RegionCache::new(regions.clone());
    let mut run = |atomic, count, operand, compare| cache.atomic(KEY, 0, atomic, count, operand, compare, None);
    let meaningless = Atomic { op: AtomicOp::BitOr, datatype: Datatype::F32 };
    let swap = Atomic { op: AtomicOp::SwapIfEqual, ..ADD };
    for result in [run(meaningless, 1, &[1; 4], &[]), run(ADD, 2, &[1; 4], &[]), run(swap, 1, &[1; 4], &[1; 3])] {
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
    assert_eq!(run(ADD, 3, &[1; 12], &[]), Err(Error::OutOfBounds));
    assert_eq!(run(ADD, usize::MAX, &[], &[]), Err(Error::OutOfBounds));
    assert_eq!(read(&regions, KEY, 0, 8), Ok((0..8).collect()));
}

#[test]
fn an_atomic_needs_read_to_fetch_and_write_to_change() {
    let allowed = |rights, op, fetches: bool| {
        let (atomic, mut fetched) = (Atomic { op, ..ADD }, Vec::new());
        let operand: &[u8] = if atomic.has_operand() { &[1; 4] } else { &[] };
        let mut cache = RegionCache::new(table(&[leaked(4)], 0, rights).into());
        cache.atomic(KEY, 0, atomic, 1, operand, &[], fetches.then_some(&mut fetched)).is_ok()
    };
    assert!(allowed(Rights::WRITE, AtomicOp::Sum, false) && allowed(Rights::READ, AtomicOp::Read, true));
    assert!(!allowed(Rights::WRITE, AtomicOp::Sum, true) && !allowed(Rights::WRITE, AtomicOp::Read, true));
    assert!(!allowed(Rights::READ, AtomicOp::Sum, false) && !allowed(Rights::READ, AtomicOp::Sum, true));
}

#[test]
fn an_observer_hears_only_of_its_own_region() {
    let (regions, heard) = (table(&[leaked(4)], 0, Rights::READ), Arc::new(Mutex::new(Vec::new())));
    let log = heard.clone();
    regions.set_observer(KEY, Arc::new(move |access| log.lock().unwrap().push(access))).unwrap();
    regions.observe(KEY, Rights::READ);
    regions.observe(KEY + 1, Rights::WRITE);
    regions.deregister(KEY);
    regions.observe(KEY, Rights::WRITE);
    assert_eq!(*heard.lock().unwrap(), [Rights::READ]);
}

#[test]
fn deregistering_waits_for_an_access() {
    let (regions, inside, done) = (table(&[leaked(4)], 0, Rights::READ), Barrier::new(2), AtomicBool::new(false));
    let dawdle = |_: &mut _| {
        inside.wait();
        std::thread::sleep(std::time::Duration::from_millis(20));
        done.store(true, SeqCst);
    };
    std::thread::scope(|scope| {
        // SAFETY: it does not use the buffer.
        scope.spawn(|| unsafe { regions.access(KEY, 0, 4, Rights::READ, dawdle) }.unwrap());
        inside.wait();
        regions.deregister(KEY);
        assert!(done.load(SeqCst));
    });
}
