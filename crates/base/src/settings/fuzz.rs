//! Whatever variables or a file say, a setting is taken or left alone, and what is printed reads back the same.

use std::path::Path;

use selvedge_test_kit::Harness;

use super::{Origin, SettingError, Settings};

/// Lines of `NAME=value`.
pub const VARIABLES: Harness = Harness { run: read_variables, samples: || samples(|it| it.into()) };
/// A `selvedge.toml`.
pub const FILE: Harness = Harness { run: read_file, samples: || samples(|it| format!("{it:?}")) };

fn samples(spell: fn(&str) -> String) -> Vec<Vec<u8>> {
    let others = [
        "FI_TCP_PORT_LOW_RANGE=5000\nFI_TCP_PORT_HIGH_RANGE=6000\nFI_VERBS_TOS=-1\nFI_SHM_DISABLE_CMA=1",
        "SELVEDGE_INTERFACES=eth*,10.1.0.0/16,^fd00::/64\nFI_LOG_LEVEL=warn\nSELVEDGE_PORT_RANGE=1-2",
        "SELVEDGE_RDMA_PKEY=0x8001\nSELVEDGE_NETWORK_TIMEOUT=1.5 min\nSELVEDGE_FRAGMENT_SIZE=1.5k",
        "transports = ['shm', 'tcp']\nclose-timeout = 1.5\nkey = 'a'\n[rdma]\ncache = false\npkey = 0x8001",
    ];
    let defaults = Settings::default();
    let lines = defaults.entries().map(|entry| format!("{}={}", entry.name, spell(&entry.value)));
    lines.chain(others.map(String::from)).map(String::into_bytes).collect()
}

fn read_variables(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let pairs = text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    let (settings, errors) = Settings::from_variables(pairs);
    check(&settings, &errors);
}

fn read_file(bytes: &[u8]) {
    let mut settings = Settings::default();
    // Each file's path is kept for good, and an empty one takes no memory.
    let errors = settings.read_toml(Path::new(""), &String::from_utf8_lossy(bytes));
    check(&settings, &errors);
}

fn check(settings: &Settings, errors: &[SettingError]) {
    assert!(errors.iter().all(|error| !error.to_string().is_empty()));
    let mut again = Settings::default();
    for (entry, origin) in settings.entries().zip(settings.origins) {
        assert_eq!(entry.origin, origin, "{} was changed by a value that was refused", entry.name);
        if origin != Origin::Default {
            again.set(&entry.name, &entry.value).unwrap();
        }
    }
    // These print a placeholder.
    let Settings { key, verbs_library, stats_dir, origins, .. } = settings.clone();
    assert_eq!(*settings, Settings { key, verbs_library, stats_dir, origins, ..again });
    assert!(settings.ring_slots.is_power_of_two() && !settings.timeout(false).is_zero());
    assert!(settings.rank_of("eth0", [10, 1, 0, 1].into()).is_none_or(|rank| rank <= settings.interfaces.len()));
}

#[test]
fn seeded_inputs() {
    VARIABLES.check(3000);
    FILE.check(3000);
}
