//! Which pins are kept, and when they go.

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use selvedge_base::settings::Path::Rc;
use selvedge_base::settings::Settings;
use selvedge_domain::{Extent, Registration};

use crate::card::SoftCard;
use crate::pair::{LINK, Pair};

const LEN: usize = 1 << 19;

fn map(at: usize, flags: MapFlags) -> Extent {
    let flags = flags | if at == 0 { MapFlags::empty() } else { MapFlags::FIXED };
    // SAFETY: it replaces nothing but what an earlier call has mapped.
    let start = unsafe { mm::mmap_anonymous(at as _, LEN, ProtFlags::READ | ProtFlags::WRITE, flags) };
    Extent::host(start.unwrap().cast(), LEN)
}

/// How many registrations it takes to offer `memory`.
fn cost(card: &SoftCard, pair: &mut Pair, memory: Extent, handle: Option<&Registration>) -> usize {
    card.controls.registrations.take();
    // SAFETY: the offer ends at once.
    let offer = unsafe { pair.a.adapters.offer(LINK, memory, handle, false) };
    pair.a.adapters.conceal(LINK, offer.unwrap());
    card.controls.registrations.take()
}

#[test]
fn a_handle_keeps_its_pin_with_no_monitor_and_ends_it() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &Settings { rdma_cache: false, ..card.settings("soft_ib") });
    let (mut memory, regions) = (map(0, MapFlags::PRIVATE), card.controls.regions.get());
    assert_eq!([(); 2].map(|()| cost(&card, &mut pair, memory, None)), [1, 1]);
    let handle = Registration::new(vec![memory]);
    assert_eq!([(); 3].map(|()| cost(&card, &mut pair, memory.take(LEN / 4), Some(&handle))), [1, 0, 0]);
    assert_eq!(card.controls.regions.get(), regions + 1);
    drop(handle);
    assert_eq!(card.controls.regions.get(), regions);
}

#[test]
#[ignore = "needs userfaultfd; `make test-rdma` runs it"]
fn watched_memory_stays_pinned_until_its_pages_change() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    let memory = map(0, MapFlags::PRIVATE);
    let (start, half) = (memory.pointer().cast(), { memory }.take(LEN / 2));
    // SAFETY: each touches only this test's mappings.
    let changes: [&dyn Fn(); 4] = unsafe {
        [
            &|| mm::madvise(start, 4096, Advice::LinuxDontNeed).unwrap(),
            &|| _ = map(memory.start, MapFlags::PRIVATE),
            &|| {
                _ = mm::mremap_fixed(map(0, MapFlags::PRIVATE).pointer().cast(), LEN, LEN, MremapFlags::MAYMOVE, start)
                    .unwrap()
            },
            // Only half of it is pinned, and that must not have split it.
            &|| {
                let elsewhere = map(0, MapFlags::PRIVATE).pointer().cast();
                mm::mremap_fixed(start, LEN, LEN, MremapFlags::MAYMOVE, elsewhere).unwrap();
                mm::mremap_fixed(elsewhere, LEN, LEN, MremapFlags::MAYMOVE, start).unwrap();
            },
        ]
    };
    let regions = card.controls.regions.get();
    for change in changes {
        assert_eq!([(); 2].map(|()| cost(&card, &mut pair, half, None)), [1, 0]);
        change();
        assert_eq!(cost(&card, &mut pair, half, None), 1);
        change();
        pair.until(|pair| pair.a.adapters.arm() && card.controls.regions.get() == regions);
    }
    let shared = map(0, MapFlags::SHARED);
    assert_eq!([(); 2].map(|()| cost(&card, &mut pair, shared, None)), [1, 1], "another process can free its pages");
}
