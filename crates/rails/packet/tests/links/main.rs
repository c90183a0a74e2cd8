//! Links on UDP's loopback and on the software card. The ignored tests need a real one: see `make test-rdma`.

mod card;
mod costs;
mod pair;
mod pins;
mod transfers;
use std::time::Duration;

use card::SoftCard;
use pair::{LINK, PATIENCE, Pair, bytes, pieces, whole};
use selvedge_base::error::Error;
use selvedge_base::settings::Path::{self, Efa, Mlx5, Rc, Tcp, Ud, Udp};
use selvedge_base::settings::Settings;
use selvedge_test_kit::keep;

const DEVICES: [(Path, &str); 8] = [
    (Mlx5, "soft_ib"),
    (Mlx5, "soft_roce"),
    (Rc, "soft_ib"),
    (Rc, "soft_roce"),
    (Ud, "soft_ib"),
    (Ud, "soft_roce"),
    (Efa, "soft_efa"),
    (Efa, "soft_old_efa"),
];

fn cramped(settings: Settings) -> Settings {
    Settings { rdma_queue_depth: 2, zero_copy_threshold: Some(900), ..settings }
}

#[test]
fn frames_arrive_in_order_on_udp() {
    Pair::on(Udp, &Settings::default()).stream();
}

#[test]
fn frames_and_reads_arrive_in_order_on_every_device() {
    let Some(card) = SoftCard::start() else { return };
    card.controls.reordered.take();
    for (path, device) in DEVICES {
        for settings in [card.settings(device), cramped(card.settings(device))] {
            let read = Pair::on(path, &settings).stream();
            assert_eq!(read > 0, path.on_wire() == Rc || device == "soft_efa", "{path} on {device}");
            assert_eq!(card.controls.regions.get(), 0, "{path} on {device} leaves memory registered");
        }
        assert_eq!(card.controls.reordered.take() > 0, path == Efa, "{path} on {device}");
    }
}

#[test]
fn mlx5_talks_to_rc_and_is_used_only_if_it_is_named() {
    let Some(card) = SoftCard::start() else { return };
    let with = |paths: &str| Settings { transports: paths.parse().unwrap(), ..card.settings("soft_ib") };
    for named in ["mlx5", "all,mlx5"] {
        let mut pair = Pair::meet([&with(named), &with("all")], &[Rc]);
        assert_eq!((pair.a.path, pair.b.path), (Some(Mlx5), Some(Rc)));
        assert!(pair.stream() > 0);
        pair.turn();
        assert!(pair.stream() > 0);
    }
    // SAFETY: this process runs one test, and the card's thread reads no variable.
    unsafe { std::env::set_var("MLX5_QP_SIGNATURE", "1") };
    assert_eq!(Pair::meet([&with("rc,mlx5"); 2], &[Rc]).a.path, Some(Rc));
}

#[test]
fn mlx5_works_without_blueflame_and_with_other_completions() {
    let Some(card) = SoftCard::start() else { return };
    for (name, value) in [("MLX5_CQE_SIZE", "128"), ("MLX5_SCATTER_TO_CQE", "0"), ("MLX5_SHUT_UP_BF", "1")] {
        // SAFETY: as above.
        unsafe { std::env::set_var(name, value) };
        assert!(Pair::on(Mlx5, &card.settings("soft_ib")).stream() > 0, "{name}");
    }
}

#[test]
fn efa_works_without_interrupts_or_writes() {
    let Some(card) = SoftCard::start() else { return };
    for lacks in [card::INTERRUPTS, card::WRITES] {
        card.controls.efa_lacks.set(lacks);
        let mut pair = Pair::on(Efa, &Settings { direct_threshold: Some(1), ..card.settings("soft_efa") });
        assert!(pair.stream() > 0);
        let rights = selvedge_domain::Rights::READ | selvedge_domain::Rights::WRITE;
        let region = transfers::Published::new(&mut pair, 4096, rights);
        assert_eq!(pair.pull(&region.keys, 4096), Some(region.bytes()));
        assert_eq!(pair.push(&[1; 99], 99, true).is_some(), card.efa_writes());
    }
}

#[test]
fn lost_datagrams_are_sent_again() {
    let Some(card) = SoftCard::start() else { return };
    card.controls.loss_percent.set(5);
    Pair::on(Ud, &card.settings("soft_ib")).stream();
}

#[test]
fn efa_backs_off_from_a_peer_without_buffers() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(
        Efa,
        &Settings { rdma_queue_depth: 2, zero_copy_threshold: Some(usize::MAX), ..card.settings("soft_efa") },
    );
    card.controls.refused.take();
    pair.b.stopped = true;
    let payloads = [bytes(100_001, 1)];
    pair.send(&payloads[0]);
    pair.until(|_| card.controls.refused.get() >= 3);
    pair.b.stopped = false;
    pair.expect(&payloads);
}

/// Sends three fragments without a copy to a sleeping peer, and says whether that wakes it.
/// With `completion` the sender polls until they have arrived. Without, it never calls again.
fn wakes_a_sleeper(path: Path, settings: Settings, completion: bool, within: Duration) -> bool {
    let mut pair = Pair::on(path, &Settings { zero_copy_threshold: Some(1), ..settings });
    assert!(pair.b.adapters.arm() && !pair.b.wakes(Duration::ZERO));
    pair.b.stopped = true;
    let payload: &[u8] = keep(bytes(20_001, 0));
    if completion {
        pair.send(payload);
    } else {
        // SAFETY: the payload is never freed.
        assert_eq!(unsafe { pair.a.adapters.begin(LINK, &pieces(payload.len()), payload, true) }, Some(0));
        pair.a.adapters.dispatch(LINK);
    }
    pair.b.wakes(within)
}

#[test]
fn the_last_fragment_wakes_a_peer_that_sleeps_on_solicited_events() {
    let Some(card) = SoftCard::start() else { return };
    for path in [Rc, Mlx5] {
        card.controls.ignore_solicited.set(0);
        for completion in [true, false] {
            assert!(wakes_a_sleeper(path, card.settings("soft_ib"), completion, Duration::from_secs(30)));
        }
        card.controls.ignore_solicited.set(1);
        let wakes = wakes_a_sleeper(path, card.settings("soft_ib"), true, Duration::from_millis(50));
        assert!(!wakes, "it wakes without the flag too");
    }
}

#[test]
fn what_was_taken_arrives_after_leaving_though_the_network_loses_everything() {
    let Some(card) = SoftCard::start() else { return };
    for (path, device) in DEVICES {
        card.controls.cut.set(0);
        let mut pair = Pair::on(path, &cramped(card.settings(device)));
        card.controls.cut.set(1);
        let payloads = [bytes(10, 0), bytes(30_001, 1)];
        pair.send(&payloads[0]);
        let mut lent = payloads[1].clone();
        // SAFETY: the memory outlives the call to `leave`, and after that every call copies.
        unsafe {
            let mut taken = pair.a.adapters.begin(LINK, &pieces(lent.len()), &lent, true).unwrap();
            pair.a.adapters.dispatch(LINK);
            pair.a.adapters.leave(LINK);
            lent.fill(0);
            while taken < lent.len() {
                taken += pair.a.adapters.extend(LINK, &payloads[1][taken..]);
            }
        }
        pair.b.stopped = true;
        pair.until(|pair| pair.a.adapters.is_drained(LINK));
        pair.a.adapters.remove(LINK);
        pair.b.stopped = false;
        pair.expect(&payloads);
    }
}

#[test]
fn a_silent_path_is_an_error_once_the_peer_is_known_to_run() {
    let Some(card) = SoftCard::start() else { return };
    for (path, device) in [(Rc, "soft_ib"), (Mlx5, "soft_ib"), (Ud, "soft_ib"), (Efa, "soft_efa")] {
        card.controls.cut.set(0);
        let network_timeout = Duration::from_millis(8);
        let mut pair = Pair::on(path, &Settings { network_timeout: Some(network_timeout), ..card.settings(device) });
        card.controls.cut.set(1);
        pair.b.stopped = true;
        pair.send(&[0; 8]);
        for _ in 0..8 {
            std::thread::sleep(network_timeout / 2);
            pair.step();
        }
        assert_eq!(pair.a.error, None, "a stopped peer is not dead on {path}");
        pair.b.stopped = false;
        pair.until(|pair| pair.a.error.is_some());
        assert_eq!(pair.a.error, Some(Error::NetworkSilent), "{path}");
    }
}

#[test]
fn after_a_failed_probe_the_next_ports_are_tried() {
    let Some(card) = SoftCard::start() else { return };
    card.controls.isolated.set(1);
    for only in ["soft_ib", "soft_twin"] {
        let mut pair = Pair::meet([&card.settings("soft_ib,soft_twin"), &card.settings(only)], &[Rc]);
        let card = pair.a.adapters.nic_of(LINK).unwrap();
        assert_eq!(pair.a.adapters.nic_name(card), Some(&*format!("{only}:1")));
        assert!(pair.stream() > 0);
    }
}

#[test]
fn packets_are_marked_and_partitions_chosen_as_the_settings_say() {
    let Some(card) = SoftCard::start() else { return };
    for (rdma_traffic_class, rdma_service_level, marks) in [(None, 0, [106, 0]), (Some(96), 3, [96, 3])] {
        Pair::on(Rc, &Settings { rdma_traffic_class, rdma_service_level, ..card.settings("soft_roce") });
        assert_eq!([card.controls.traffic_class.get(), card.controls.service_level.get()], marks);
        assert!(card.controls.hop_limit.get() > 1, "routers pass them");
    }
    let with = |pkey| Settings { rdma_pkey: Some(pkey), ..card.settings("soft_ib") };
    assert!(Pair::on(Rc, &with(0x12)).stream() > 0);
    assert_eq!(Pair::meet([&with(0xffff); 2], &[Rc, Tcp]).a.path, Some(Tcp), "both are limited members");
    assert!(selvedge_packet::usable_paths(&with(0x8034)).iter().all(|path| path != Rc));
}

#[test]
fn a_closed_connection_is_destroyed_after_its_last_event() {
    let Some(card) = SoftCard::start() else { return };
    let mut pair = Pair::on(Rc, &card.settings("soft_ib"));
    card.controls.destroyed_early.take();
    pair.a.adapters.remove(LINK);
    while card.controls.pairs.get() > 1 {
        pair.a.adapters.tend();
        pair.step();
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(card.controls.destroyed_early.get(), 0);
}

#[test]
fn the_best_path_that_both_can_set_up_is_chosen() {
    let Some(card) = SoftCard::start() else { return };
    let chosen = |devices: [&str; 2], shared: &[Path]| {
        let pair = Pair::meet(devices.map(|device| card.settings(device)).each_ref(), shared);
        assert_eq!(pair.a.path, pair.b.path);
        pair.a.path
    };
    // With another path left, a first packet has two seconds. Only a machine that stalls for longer takes that one.
    let soon = |devices, shared, path| (0..5).any(|_| chosen(devices, shared) == Some(path));
    assert!(soon(["auto"; 2], &[Udp, Tcp, Ud, Rc, Efa], Efa));
    assert!(soon(["auto", "soft_ib"], &[Udp, Tcp, Ud, Rc, Efa], Rc));
    assert_eq!(chosen(["soft_roce", "soft_ib"], &[Udp, Tcp, Ud, Rc]), Some(Tcp));
    assert_eq!(chosen(["soft_down", "soft_ib"], &[Udp, Ud, Rc]), Some(Udp));
    assert_eq!(chosen(["soft_down", "soft_ib"], &[Rc]), None);
    card.controls.cut.set(1);
    assert_eq!(chosen(["soft_ib"; 2], &[Tcp, Rc]), Some(Tcp), "devices with no network between them");
}

#[test]
fn a_broken_connection_goes_on_over_tcp_if_that_is_allowed() {
    let Some(card) = SoftCard::start() else { return };
    let settings = card.settings("soft_ib");
    let mut pairs = (0..5).map(|_| Pair::meet([&settings; 2], &[Rc, Tcp]));
    let mut pair = pairs.find(|pair| pair.a.path == Some(Rc)).unwrap();
    card.controls.cut.set(1);
    let payloads = [bytes(8, 0), bytes(3_000_001, 1), bytes(8, 2)];
    payloads.iter().for_each(|payload| pair.send(payload));
    pair.expect(&payloads);
    assert!(pair.b.spilled > 0 && pair.a.error.is_none());
}

#[test]
fn a_frame_that_breaks_the_rules_ends_the_link() {
    let mut pair = Pair::on(Udp, &Settings::default());
    assert!(pair.a.adapters.put(LINK, &selvedge_wire::Head { kind: 0, ..whole(0) }, &[]));
    pair.a.adapters.dispatch(LINK);
    pair.until(|pair| pair.b.error.is_some());
    assert!(matches!(pair.b.error, Some(Error::Malformed(_))));
}

#[test]
fn devices_are_listed_best_first_with_their_faults() {
    let Some(card) = SoftCard::start() else { return };
    let list =
        |settings| selvedge_packet::devices(&settings).unwrap().iter().map(|it| it.to_string()).collect::<Vec<_>>();
    let expected = [
        "soft_ib:1: rc,ud,mlx5 (InfiniBand, LID 7, MTU 4096, 400 Gb/s)",
        "soft_old_efa:1: efa (EFA without RDMA read, MTU 8928, 100 Gb/s)",
        "soft_roce:1: rc,ud,mlx5 (RoCE v2, GID 5 192.0.2.1, class 106, MTU 1024, 25 Gb/s)",
        "soft_efa:1: unusable: SELVEDGE_RDMA_DEVICE leaves it out",
        "soft_down:1: unusable: the port is not active: check its cable and the subnet manager",
        "soft_twin:1: unusable: SELVEDGE_RDMA_DEVICE leaves it out",
    ];
    assert_eq!(list(card.settings("^soft_twin, soft_efa:1")), expected);
    let forced = Settings { rdma_gid_index: Some(0), ..card.settings("soft_roce:1") };
    assert_eq!(list(forced)[0], "soft_roce:1: rc,ud,mlx5 (RoCE v1, GID 0 fe80::1, class 106, MTU 1024, 25 Gb/s)");
    let usable = selvedge_packet::usable_paths(&card.settings("soft_ib"));
    assert!(usable.contains(Rc) && usable.contains(Tcp) && !usable.contains(Efa));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_real_device_keeps_the_order_and_wakes_a_sleeper() {
    let settings = Settings::process().clone();
    let usable = selvedge_packet::usable_paths(&settings);
    let paths: Vec<_> = [Rc, Mlx5, Ud, Efa].into_iter().filter(|&path| usable.contains(path)).collect();
    assert!(!paths.is_empty(), "{:?}", selvedge_packet::devices(&settings));
    for &path in &paths {
        Pair::on(path, &settings).stream();
        Pair::on(path, &cramped(settings.clone())).stream();
    }
    for completion in [true, false] {
        assert!(!paths.contains(&Rc) || wakes_a_sleeper(Rc, settings.clone(), completion, PATIENCE));
    }
}
