use std::time::Duration;

use proptest::prelude::*;
use selvedge_base::settings::*;

fn from(variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
    let (settings, errors) = Settings::from_variables(variables.iter().map(|&(name, text)| (name.into(), text.into())));
    (settings, errors.iter().map(SettingError::to_string).collect())
}

fn origin(settings: &Settings, name: &str) -> Origin {
    settings.entries().find(|entry| entry.name == name).unwrap().origin
}

#[test]
fn values_take_the_forms_that_people_write() {
    for text in ["65536", "64k", "64K", " 64 KiB ", "64kb", "0.0625M"] {
        assert_eq!(parse_size(text), Ok(65536), "{text}");
    }
    for text in ["90", "90s", "1.5 MIN", "1.5m", "90000ms"] {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for text in ["", "k", "-1", "1.5", "1.2.3k", "64q", "99999999999T", "."] {
        assert!(parse_size(text).is_err(), "{text}");
    }
    let (settings, errors) = from(&[("SELVEDGE_TRANSPORTS", " TCP, shm,"), ("SELVEDGE_DIRECT_COPY", "No ")]);
    assert_eq!((settings.transports.to_string().as_str(), settings.direct_copy, errors.len()), ("shm,tcp", false, 0));
    assert!(settings.transports.contains(Path::Loopback));
}

#[test]
fn a_bad_variable_is_named_and_changes_nothing() {
    let (settings, errors) = from(&[
        ("SELVEDGE_RING_SLOTS", "3"),
        ("SELVEDGE_RDMA_TRAFFIC_CLASS", "high"),
        ("SELVEDGE_TRANSPORT", "tcp"),
        ("FI_TCP_PORT_LOW_RANGE", "x"),
        ("SELVEDGE_TEST_ANYTHING", "1"),
        ("SELVEDGE_STATS", ""),
    ]);
    assert_eq!(settings, Settings::default());
    assert_eq!(
        errors,
        [
            "SELVEDGE_RING_SLOTS=\"3\" is not valid: expected a power of two from 2 to 256",
            "SELVEDGE_RDMA_TRAFFIC_CLASS=\"high\" is not valid: expected a whole number from 0 to 255",
            "SELVEDGE_TRANSPORT is not a setting (did you mean SELVEDGE_TRANSPORTS?)",
            "FI_TCP_PORT_LOW_RANGE=\"x\" is not valid: expected a port from 1 to 65535",
        ]
    );
}

#[test]
fn interfaces_are_chosen_by_name_and_subnet_and_left_out_after_a_caret() {
    let all = [("eth0", "10.0.0.1"), ("eth1", "10.1.0.1"), ("ib0", "fd00::1"), ("docker0", "172.17.0.1")];
    let chosen = |list: &str| {
        let mut settings = Settings::default();
        settings.set("interfaces", list).map_err(|error| error.to_string())?;
        let ranked = all.iter().filter_map(|&(name, ip)| Some((settings.rank_of(name, ip.parse().unwrap())?, name)));
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        Ok::<_, String>(ranked.into_iter().map(|(_, name)| name).collect::<Vec<_>>().join(" "))
    };
    for (list, names) in [
        ("all", "eth0 eth1 ib0 docker0"),
        ("fd00::/64, 10.1.2.3/16", "ib0 eth1"),
        ("10.0.0.1,eth", "eth0"),
        ("^docker0,eth0", "eth1 ib0"),
        ("^ docker0 ^10.0.0.0/8", "ib0"),
        ("eth*,!eth0", "eth1"),
    ] {
        assert_eq!(chosen(list).as_deref(), Ok(names), "{list}");
    }
    assert!(chosen("10.1.0.0/33").unwrap_err().contains("is not a subnet"));
    assert!(chosen("eth0,^").unwrap_err().contains("nothing follows"));
}

#[test]
fn our_names_win_over_aliases_in_either_order() {
    let mut pair = [("FI_TCP_IFACE", "eth0"), ("SELVEDGE_INTERFACES", "ib0")];
    for _ in 0..2 {
        let (mut settings, _) = from(&pair);
        settings.set_alias("interfaces", "UCX_NET_DEVICES", "eth1").unwrap();
        assert_eq!(settings.interfaces, ["ib0"]);
        assert_eq!(origin(&settings, "SELVEDGE_INTERFACES"), Origin::Environment);
        pair.reverse();
    }
    let (settings, _) = from(&[("FI_TCP_PORT_HIGH_RANGE", "5100"), ("FI_TCP_PORT_LOW_RANGE", "5000")]);
    assert_eq!(settings.port_range, Some(5000..=5100));
    assert_eq!(origin(&settings, "SELVEDGE_PORT_RANGE"), Origin::Alias("FI_TCP_PORT_LOW_RANGE"));
}

#[test]
fn the_key_is_never_shown() {
    let (settings, _) = from(&[("SELVEDGE_KEY", "hunter2")]);
    assert_eq!(settings.key.as_deref(), Some(&b"hunter2"[..]));
    assert!(format!("{settings:?}").contains(r#""SELVEDGE_KEY": "(hidden)""#));
}

#[test]
fn each_default_parses_to_itself() {
    let mut settings = Settings::default();
    for entry in Settings::default().entries().filter(|entry| entry.value != "(none)") {
        settings.set(&entry.name, &entry.value).unwrap();
    }
    assert_eq!(format!("{settings:?}"), format!("{:?}", Settings::default()));
}

#[test]
fn the_docs_hold_the_table() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let page = std::fs::read_to_string(file).unwrap();
    let start = page.find("| Variable | Default |").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("SELVEDGE_TEST_UPDATE").is_some() {
        return std::fs::write(file, [&page[..start], &markdown(), &page[end..]].concat()).unwrap();
    }
    assert_eq!(page[start..end], markdown(), "run again with SELVEDGE_TEST_UPDATE=1");
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn sizes_survive_printing(size: usize, shift in 0..60u32) {
        prop_assert_eq!(parse_size(&format_size(size << shift)), Ok(size << shift));
    }

    #[test]
    fn times_survive_printing(count: u32, unit in prop::sample::select(vec![1, 1000, 1_000_000, 1_000_000_000u64])) {
        let time = Duration::from_nanos(u64::from(count) * unit);
        prop_assert_eq!(parse_duration(&format_duration(time).to_uppercase()), Ok(time));
    }

    #[test]
    fn sets_of_paths_survive_printing(bits: u8) {
        let paths = Paths::from_bits(bits | 1);
        prop_assert_eq!(paths.to_string().parse(), Ok(paths));
    }

    #[test]
    fn any_text_is_taken_or_changes_nothing(text in "[0-9.]{0,45} ?[a-zA-Zµ,:-]{0,4}|.*") {
        for entry in Settings::default().entries() {
            let mut settings = Settings::default();
            if let Err(error) = settings.set(&entry.name, &text) {
                prop_assert!(error.to_string().starts_with(&entry.name));
                prop_assert_eq!(settings, Settings::default());
            }
        }
    }
}
