//! Reads and writes: their keys, their order, and the ports that they use.

use selvedge_base::settings::Path::{self, Efa, Mlx5, Rc};
use selvedge_base::settings::Settings;
use selvedge_domain::{Domain, Extent, Region, Rights};
use selvedge_test_kit::keep;
use selvedge_wire::{Keys, Purpose, Span};

use crate::card::{INFINIBAND, SoftCard, TWIN};
use crate::pair::{ACCESS, LINK, Pair, bytes, extent};

const COPYING: [(Path, &str); 3] = [(Rc, "soft_ib"), (Mlx5, "soft_ib"), (Efa, "soft_efa")];
const KEY: u64 = 1;

/// A region of `a`, and the keys that `b` would get.
pub struct Published {
    pub domain: Domain,
    pub memory: Extent,
    pub keys: Keys,
}

impl Published {
    pub fn new(pair: &mut Pair, len: usize, rights: Rights) -> Self {
        let (domain, memory) = (Domain::default(), extent(keep(bytes(len, 9))));
        let region = Region { memory: vec![memory], base: 0, rights, observer: None, mappable: None };
        // SAFETY: the memory is never freed.
        let keys = unsafe {
            domain.register(KEY, region).unwrap();
            pair.a.adapters.pin(LINK, memory, &domain.pinnable(KEY).unwrap().handle, rights).unwrap()
        };
        Self { domain, memory, keys }
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the memory is never freed, and no copy is under way.
        unsafe { std::slice::from_raw_parts(self.memory.pointer(), self.memory.len) }.to_vec()
    }

    pub fn span(&self, local: Extent, offset: usize) -> Span<'_> {
        Span { local, keys: &self.keys, offset: offset as u64 }
    }
}

#[test]
fn a_key_gives_only_the_offered_range_and_rights_and_nothing_once_it_is_revoked() {
    let Some(card) = SoftCard::start() else { return };
    let memory: &[u8] = &keep(bytes(3000, 0))[1000..2000];
    for (path, device) in COPYING {
        let settings = Settings { direct_threshold: Some(1), ..card.settings(device) };
        for (revoked, len) in [(false, 1001), (true, 1000)] {
            let mut pair = Pair::on(path, &settings);
            let (_, keys) = pair.offer(memory).unwrap();
            assert_eq!(pair.pull(&keys, 1000).as_deref(), Some(memory));
            if revoked {
                pair.a.adapters.revoke(LINK);
            }
            assert_eq!(pair.pull(&keys, len), None);
            assert!(pair.stream() > 0, "a refusal ends nothing else");
        }
        for (room, writable) in [(999, true), (1000, false)].into_iter().filter(|_| path != Efa || card.efa_writes()) {
            assert_eq!(Pair::on(path, &settings).push(memory, room, writable), None);
        }
    }
}

#[test]
fn a_closed_region_fails_its_accesses_and_those_that_wait_for_them_and_no_others() {
    let Some(card) = SoftCard::start() else { return };
    for (path, device) in COPYING.into_iter().filter(|&(path, _)| path != Efa || card.efa_writes()) {
        let mut pair = Pair::on(path, &card.settings(device));
        let [closed, open] = [(); 2].map(|()| Published::new(&mut pair, 4096, Rights::READ | Rights::WRITE));
        let (source, before) = (extent(keep(bytes(1024, 1))), closed.bytes());
        assert!(pair.copy(true, &[open.span(source, 0)]));
        closed.domain.deregister(KEY);
        let transfers = [
            pair.start(ACCESS, true, None, &[closed.span(source, 0)]),
            pair.start(ACCESS, true, None, &[open.span(source, 1024)]),
            pair.start(Purpose::Access { waits: true }, true, None, &[open.span(source, 2048)]),
        ];
        assert_eq!(transfers.each_ref().map(|transfer| pair.finish(transfer)), [false, true, false], "{path}");
        assert!(
            closed.bytes() == before && open.bytes() == [&bytes(1024, 1), &bytes(1024, 1), &before[2048..]].concat()
        );
    }
}

#[test]
fn relaxed_writes_are_settled_though_a_later_one_meets_a_closed_region() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    let [closed, open] = [(); 2].map(|()| Published::new(&mut pair, 1024, Rights::READ | Rights::WRITE));
    let source = extent(keep(bytes(1024, 1)));
    assert!(pair.copy(true, &[closed.span(source, 0)]));
    closed.domain.deregister(KEY);
    let transfers = [&open, &closed].map(|region| pair.start(ACCESS, true, None, &[region.span(source, 0)]));
    assert_eq!(transfers.each_ref().map(|transfer| pair.finish(transfer)), [true, false]);
    assert!(open.bytes() == bytes(1024, 1));
}

#[test]
fn relaxed_writes_are_in_memory_and_in_order_when_they_end() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    let region = Published::new(&mut pair, 100_000, Rights::READ | Rights::WRITE);
    card.controls.relaxed_writes.take();
    let sources = [1, 2].map(|seed| extent(keep(bytes(100_000, seed))));
    let transfers =
        sources.map(|source| pair.start(Purpose::Access { waits: true }, true, None, &[region.span(source, 0)]));
    assert!(transfers.iter().all(|transfer| pair.finish(transfer)));
    assert!(card.controls.relaxed_writes.get() >= 2 && region.bytes() == bytes(100_000, 2));
}

#[test]
fn closing_a_region_cuts_off_the_transfer_that_serves_it() {
    let Some(card) = SoftCard::start() else { return };
    for (path, device) in COPYING {
        let mut pair = Pair::on(path, &card.settings(device));
        let (name, keys) = pair.offer(keep(bytes(1 << 19, 3))).unwrap();
        pair.pull(&keys, 1).unwrap();
        let region = Published::new(&mut pair, 1 << 19, Rights::WRITE);
        let (local, handle) = region.domain.lend_to_nic(KEY, 0, 1 << 19, Rights::WRITE).unwrap();
        let held = card.hold();
        let transfer =
            pair.start(Purpose::Serving(name), false, Some(&handle), &[Span { local, keys: &keys, offset: 0 }]);
        pair.b.adapters.advance_transfers(LINK);
        region.domain.deregister(KEY);
        drop(held);
        assert!(!pair.finish(&transfer) && region.bytes() == bytes(1 << 19, 9), "{path}");
    }
}

/// Reads a region until each of `ports` has carried some of one transfer, and no other port has.
fn read_through(pair: &mut Pair, region: &Published, ports: &[&str]) {
    let (deadline, target) = (std::time::Instant::now() + crate::pair::PATIENCE, keep(vec![0; region.memory.len]));
    loop {
        target.fill(0);
        pair.b.carried.clear();
        if pair.copy(false, &[region.span(extent(target), 0)]) {
            assert!(target == region.bytes());
            pair.step();
            if pair.b.carried.iter().eq(ports) {
                return;
            }
        }
        assert!(std::time::Instant::now() < deadline, "{:?} carried it, and not {ports:?}", pair.b.carried);
    }
}

#[test]
fn a_long_transfer_uses_both_ports_and_outlives_the_loss_of_one() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib,soft_twin"));
    let ports = ["soft_ib:1", "soft_twin:1"];
    let home = usize::from(pair.b.adapters.nic_of(LINK).unwrap());
    let region = Published::new(&mut pair, 8 << 20, Rights::READ);
    read_through(&mut pair, &region, &ports);

    let target = keep(vec![0; 8 << 20]);
    let held = card.hold();
    let transfer = pair.start(ACCESS, false, None, &[region.span(extent(target), 0)]);
    pair.b.adapters.advance_transfers(LINK);
    card.take_down([TWIN, INFINIBAND][home]);
    drop(held);
    assert!(pair.finish(&transfer) && target == region.bytes());
    read_through(&mut pair, &region, &ports[home..=home]);
    card.take_down(0);
    read_through(&mut pair, &region, &ports);
}
