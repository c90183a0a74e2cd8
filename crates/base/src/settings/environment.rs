//! Settings from environment variables.

use std::sync::OnceLock;

use crate::settings::{Origin, PREFIX, SettingError, Settings, find, value};

/// Names under these prefixes belong to tests and to fake drivers.
const RESERVED: [&str; 1] = ["SELVEDGE_TEST_"];
const LOW_PORT: &str = "FI_TCP_PORT_LOW_RANGE";
const HIGH_PORT: &str = "FI_TCP_PORT_HIGH_RANGE";

impl Settings {
    /// The settings that this process's environment gives. The first call reads them, prints one line for each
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

    /// Reads the environment quietly. Also returns what was wrong with each variable that it ignored.
    pub fn from_environment() -> (Settings, Vec<SettingError>) {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        Self::from_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    /// As [`from_environment`](Self::from_environment), from pairs of name and value. An empty value is no value.
    pub fn from_variables(variables: impl Iterator<Item = (String, String)>) -> (Settings, Vec<SettingError>) {
        let (mut settings, mut errors) = (Self::default(), Vec::new());
        let (mut low, mut high) = (None, None);
        for (name, text) in variables.filter(|(_, text)| !text.trim().is_empty()) {
            let port = || {
                let invalid = |reason| SettingError::Invalid { name: name.clone(), value: text.clone(), reason };
                // Zero is libfabric's default, and means no bound.
                if text.trim() == "0" { Ok(None) } else { value::port(&text).map(Some).map_err(invalid) }
            };
            let outcome = match name.as_str() {
                "FI_LOG_LEVEL" => settings.set_alias("LOG_LEVEL", "FI_LOG_LEVEL", &text),
                "FI_TCP_IFACE" => settings.set_alias("INTERFACES", "FI_TCP_IFACE", &text),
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
        (settings, errors)
    }
}
