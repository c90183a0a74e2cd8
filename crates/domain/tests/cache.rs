//! A cache gives the table's answers, and closing a region stops it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use selvedge_base::error::Error;
use selvedge_domain::{Atomic, AtomicOp, Datatype, Domain, Extent, Region, RegionCache, Rights};
use selvedge_test_kit::keep;

/// More than it takes for a region to be copied.
const OFTEN: u64 = 200;

fn open(regions: &Domain, key: u64, cell: &'static AtomicU64, rights: Rights) {
    let region = Region { memory: vec![Extent::host(cell.as_ptr().cast(), 8)], base: 100, rights, ..Region::default() };
    // SAFETY: the cell lives for ever.
    unsafe { regions.register(key, region) }.unwrap();
}

fn add_one(cache: &mut RegionCache, key: u64) -> Result<(), Error> {
    let sum = Atomic { op: AtomicOp::Sum, datatype: Datatype::U64 };
    cache.atomic(key, 100, sum, 1, &1u64.to_ne_bytes(), &[], None)
}

#[test]
fn hot_regions_keep_their_own_memory_bounds_and_rights() {
    let mut cache = RegionCache::new(Arc::default());
    let cells: Vec<&AtomicU64> = (0..20).map(|_| &keep(vec![AtomicU64::new(0)])[0]).collect();
    for (key, cell) in (0..).zip(&cells) {
        open(cache.regions(), key, cell, Rights::WRITE);
    }
    for _ in 0..OFTEN {
        for key in 0..20 {
            add_one(&mut cache, key).unwrap();
            assert_eq!(cache.check(key, 101, 8, Rights::WRITE), Err(Error::OutOfBounds));
            assert_eq!(cache.check(key, 99, 1, Rights::WRITE), Err(Error::OutOfBounds));
            assert_eq!(cache.check(key, 100, 8, Rights::READ), Err(Error::NotAllowed));
        }
    }
    assert!(cells.iter().all(|cell| cell.load(SeqCst) == OFTEN));
}

#[test]
fn a_reused_key_names_the_new_region() {
    static CELLS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let mut cache = RegionCache::new(Arc::default());
    for cell in &CELLS {
        open(cache.regions(), 7, cell, Rights::WRITE);
        (0..OFTEN).for_each(|_| add_one(&mut cache, 7).unwrap());
        cache.regions().deregister(7);
        assert_eq!(add_one(&mut cache, 7), Err(Error::WrongKey));
    }
    assert!(CELLS.iter().all(|cell| cell.load(SeqCst) == OFTEN));
}

#[test]
fn closing_waits_for_a_cached_access() {
    static CELL: AtomicU64 = AtomicU64::new(0);
    let regions = Arc::<Domain>::default();
    open(&regions, 7, &CELL, Rights::WRITE);
    let mut cache = RegionCache::new(regions.clone());
    (0..OFTEN).for_each(|_| add_one(&mut cache, 7).unwrap());
    let closed = AtomicBool::new(false);
    thread::scope(|scope| {
        let close_meanwhile = |_: &mut _| {
            scope.spawn(|| {
                regions.deregister(7);
                closed.store(true, SeqCst);
            });
            // A slow machine can only hide a failure here, never cause one.
            thread::sleep(std::time::Duration::from_millis(50));
            closed.load(SeqCst)
        };
        // SAFETY: it does not use the buffer.
        assert_eq!(unsafe { cache.access(7, 100, 8, Rights::WRITE, close_meanwhile) }, Ok(false));
    });
    assert_eq!(add_one(&mut cache, 7), Err(Error::WrongKey));
}
