//! Settings from environment variables, over those from files.

use std::sync::OnceLock;

use crate::settings::file::CONFIG;
use crate::settings::{Origin, PREFIX, SettingError, Settings, find, parse_switch, value};
use crate::system::strict::STRICT;

/// Names under these prefixes belong to tests and to fake drivers.
const RESERVED: [&str; 1] = ["SELVEDGE_TEST_"];
const LOW_PORT: &str = "FI_TCP_PORT_LOW_RANGE";
const HIGH_PORT: &str = "FI_TCP_PORT_HIGH_RANGE";

/// A variable of libfabric's, the setting that it stands for, and how its value translates if it has a meaning here.
type Alias = (&'static str, &'static str, fn(&str) -> Option<&str>);

/// Of those for one setting, the last wins.
const FABRIC_ALIASES: [Alias; 12] = [
    ("FI_LOG_LEVEL", "LOG_LEVEL", |it| Some(it)),
    ("FI_UDP_IFACE", "INTERFACES", |it| Some(it)),
    ("FI_SOCKETS_IFACE", "INTERFACES", |it| Some(it)),
    ("FI_NET_IFACE", "INTERFACES", |it| Some(it)),
    ("FI_TCP_IFACE", "INTERFACES", |it| Some(it)),
    ("FI_EFA_IFACE", "RDMA_DEVICE", |it| Some(if it == "all" { "auto" } else { it })),
    ("FI_VERBS_DEVICE_NAME", "RDMA_DEVICE", |it| Some(it)),
    ("FI_VERBS_GID_IDX", "RDMA_GID_INDEX", |it| Some(it)),
    ("FI_VERBS_TOS", "RDMA_TRAFFIC_CLASS", |it| (it != "-1").then_some(it)),
    ("FI_MR_CACHE_MAX_COUNT", "RDMA_CACHE", |it| (it == "0").then_some("off")),
    ("FI_MR_CACHE_MONITOR", "RDMA_CACHE", |it| (it == "disabled").then_some("off")),
    ("FI_SHM_DISABLE_CMA", "DIRECT_COPY", |it| (parse_switch(it) == Some(true)).then_some("off")),
];

impl Settings {
    /// The settings that this process's files and environment give. The first call reads them, prints one line for each
    /// variable that it has to ignore, and starts the log.
    pub fn process() -> &'static Settings {
        static PROCESS: OnceLock<Settings> = OnceLock::new();
        PROCESS.get_or_init(|| {
            let (settings, errors) = Self::from_environment();
            for error in errors {
                crate::system::files::say(&format!("selvedge: {error}; it is ignored\n"));
            }
            settings.start_logging();
            settings
        })
    }

    /// Reads the files and the environment quietly. Also returns what was wrong with each variable that it ignored.
    pub fn from_environment() -> (Settings, Vec<SettingError>) {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let mut settings = Self::default();
        let mut errors = settings.read_files(std::env::var_os(CONFIG).filter(|it| !it.is_empty()).map(Into::into));
        errors.extend(settings.read_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value)))));
        (settings, errors)
    }

    /// As [`from_environment`](Self::from_environment), from pairs of name and value alone. An empty value is no value.
    pub fn from_variables(variables: impl Iterator<Item = (String, String)>) -> (Settings, Vec<SettingError>) {
        let mut settings = Self::default();
        let errors = settings.read_variables(variables);
        (settings, errors)
    }

    fn read_variables(&mut self, variables: impl Iterator<Item = (String, String)>) -> Vec<SettingError> {
        let (settings, mut errors, mut low, mut high) = (self, Vec::new(), None, None);
        let variables: Vec<_> = variables.filter(|(_, text)| !text.trim().is_empty()).collect();
        for (alias, ours, translate) in FABRIC_ALIASES {
            let text = variables.iter().find(|(name, _)| name == alias).and_then(|(_, text)| translate(text.trim()));
            errors.extend(text.and_then(|text| settings.set_alias(ours, alias, text).err()));
        }
        for (name, text) in variables {
            let port = || {
                let invalid = |reason| SettingError::Invalid { name: name.clone(), value: text.clone(), reason };
                // Zero is libfabric's default, and means no bound.
                if text.trim() == "0" { Ok(None) } else { value::port(&text).map(Some).map_err(invalid) }
            };
            let outcome = match name.as_str() {
                CONFIG | STRICT => Ok(()),
                LOW_PORT => port().map(|port| low = port),
                HIGH_PORT => port().map(|port| high = port),
                _ if !name.starts_with(PREFIX) || RESERVED.iter().any(|prefix| name.starts_with(prefix)) => Ok(()),
                _ => find(&name).and_then(|index| settings.apply(index, &name, &text, Origin::Environment)),
            };
            errors.extend(outcome.err());
        }
        if low.is_some() || high.is_some() {
            let range = format!("{}-{}", low.unwrap_or(1024), high.unwrap_or(u16::MAX));
            errors.extend(
                settings.set_alias("PORT_RANGE", if low.is_some() { LOW_PORT } else { HIGH_PORT }, &range).err(),
            );
        }
        errors
    }
}
