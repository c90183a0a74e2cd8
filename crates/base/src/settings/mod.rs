//! Selvedge's settings. One table yields their parsing, their origins and `docs/settings.md`.

mod environment;
mod fault;
mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod interfaces;
mod log;
mod path;
mod table;
mod value;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use fault::{count_faults, print_line, report_fault};
pub use log::redirect_log;
pub use path::{Path, Paths};
pub use tracing::level_filters::LevelFilter;
pub use value::{format_duration, format_size, parse_duration, parse_size, parse_switch};

use table::{ROWS, Row};

/// What every setting's environment variable starts with.
pub const PREFIX: &str = "SELVEDGE_";

/// The most that `SELVEDGE_RAILS` may be.
pub const RAILS_MAX: usize = 64;

/// The settings of one endpoint. `docs/settings.md` describes each.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// The paths that may carry data.
    pub transports: Paths,
    /// Whether local peers may copy straight between their address spaces.
    pub direct_copy: bool,
    /// Whether to ask the kernel to let local peers copy directly.
    pub allow_ptrace: bool,
    /// The names and subnets of the network interfaces to use, and after `^` of those to leave out. Empty means all.
    pub interfaces: Vec<String>,
    /// The most sockets for one peer. `None` leaves that to the library.
    pub rails: Option<usize>,
    /// The ports to listen on. `None` lets the kernel choose.
    pub port_range: Option<RangeInclusive<u16>>,
    /// The secret that peers with a plain address must prove.
    pub key: Option<Vec<u8>>,
    /// The longest message that is sent inline.
    pub inline_limit: usize,
    /// The size from which payloads leave without a copy. `None` lets each path choose.
    pub zero_copy_threshold: Option<usize>,
    /// The size from which messages wait for a matching receive. `None` lets each path choose.
    pub rendezvous_threshold: Option<usize>,
    /// The size from which a rendezvous copies directly. `None` lets each path choose.
    pub direct_threshold: Option<usize>,
    /// The most payload in one frame. `None` lets each path choose.
    pub fragment_size: Option<usize>,
    /// How many operations may wait for room.
    pub send_queue: usize,
    /// The slots in each shared-memory ring.
    pub ring_slots: usize,
    /// The RDMA devices to use, as `name` or `name:port` with commas between. After a `^` they are left out.
    pub rdma_device: Option<String>,
    /// The GID to use. `None` chooses one.
    pub rdma_gid_index: Option<u8>,
    /// The traffic class of RoCE packets. `None` takes the port's.
    pub rdma_traffic_class: Option<u8>,
    /// The service level of InfiniBand packets.
    pub rdma_service_level: u8,
    /// The partition to join. `None` takes the first of which the port is a full member.
    pub rdma_pkey: Option<u16>,
    /// The most peers of a worker that have a connection, where datagrams could carry them.
    pub rdma_connections: usize,
    /// Whether to keep memory pinned that the caller has not registered, where it can be watched.
    pub rdma_cache: bool,
    /// The most requests in each queue of an RDMA device.
    pub rdma_queue_depth: usize,
    /// What to load in place of `libibverbs` and `libefa`.
    pub verbs_library: Option<PathBuf>,
    /// The bytes of unmatched payloads that a receiver keeps.
    pub payload_budget: usize,
    /// The number of unmatched messages that a receiver keeps.
    pub header_budget: usize,
    /// How long a peer may be out of reach before it is lost. `None` leaves that to [`timeout`](Self::timeout).
    pub network_timeout: Option<Duration>,
    /// Whether a lost peer ends the process.
    pub exit_on_lost_peer: bool,
    /// How long closing waits for accepted messages to leave.
    pub close_timeout: Duration,
    /// Whether the service thread takes over promptly when nobody polls.
    pub auto_progress: bool,
    /// Whether to print what each path carried, at close.
    pub stats: bool,
    /// Where each worker writes its statistics, at close.
    pub stats_dir: Option<PathBuf>,
    /// How much to log. Without a level, only faults are printed.
    pub log_level: Option<LevelFilter>,
    /// Where each value came from. [`entries`](Self::entries) reads it.
    pub origins: [Origin; ROWS.len()],
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transports: Paths::ALL,
            direct_copy: true,
            allow_ptrace: false,
            interfaces: Vec::new(),
            rails: None,
            port_range: None,
            key: None,
            inline_limit: 4096,
            zero_copy_threshold: None,
            rendezvous_threshold: None,
            direct_threshold: None,
            fragment_size: None,
            send_queue: 1024,
            ring_slots: 256,
            rdma_device: None,
            rdma_gid_index: None,
            rdma_traffic_class: None,
            rdma_service_level: 0,
            rdma_pkey: None,
            rdma_connections: 256,
            rdma_cache: true,
            rdma_queue_depth: 512,
            verbs_library: None,
            payload_budget: 64 << 20,
            header_budget: 262_144,
            network_timeout: None,
            exit_on_lost_peer: false,
            close_timeout: Duration::from_secs(5),
            auto_progress: false,
            stats: false,
            stats_dir: None,
            log_level: None,
            origins: [Origin::Default; ROWS.len()],
        }
    }
}

/// Where a setting's value came from. A later variant wins over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It is built in.
    Default,
    /// The `selvedge.toml` at this path.
    File(&'static str),
    /// The named variable of libfabric or UCX.
    Alias(&'static str),
    /// The setting's own `SELVEDGE_*` variable.
    Environment,
    /// The program set it.
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Default => "default",
            Self::File(name) | Self::Alias(name) => name,
            Self::Environment => "environment",
            Self::Program => "program",
        })
    }
}

/// Why a setting was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    /// No setting has the name.
    #[error("{name} is not a setting{}", .nearest.map(|near| format!(" (did you mean {PREFIX}{near}?)")).unwrap_or_default())]
    Unknown {
        /// The name as it was given.
        name: String,
        /// A setting with a similar name.
        nearest: Option<&'static str>,
    },
    /// The value makes no sense for the setting.
    #[error("{name}={value:?} is not valid: {reason}")]
    Invalid {
        /// The name as it was given.
        name: String,
        /// The value as it was given.
        value: String,
        /// What was expected.
        reason: String,
    },
    /// A file of settings cannot be read, or something in it is wrong.
    #[error("{}: {reason}", .path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
}

/// One setting as people see it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The environment variable.
    pub name: String,
    /// The value in force. A key is hidden.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
    /// What the setting does.
    pub help: &'static str,
}

impl Settings {
    /// How long a peer may be out of reach. It is `watched` if the caller could act on its failure, which MPI cannot.
    pub fn timeout(&self, watched: bool) -> Duration {
        self.network_timeout.unwrap_or(Duration::from_secs(if watched { 30 } else { 600 }))
    }

    /// How long a rail may be silent before another is sought. The kernel's timers need two seconds.
    pub fn silence_timeout(&self) -> Duration {
        (self.timeout(true) / 3).clamp(Duration::from_secs(2), Duration::from_secs(10))
    }

    /// Sets one setting from text. The name takes any letter case, with or without `SELVEDGE_`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        self.apply(find(name)?, name, value, Origin::Program)
    }

    /// Sets `name` on behalf of `alias`, another library's variable, unless the setting was given under its own name.
    /// An error names the alias. A log level takes effect at [`start_logging`](Self::start_logging).
    pub fn set_alias(&mut self, name: &str, alias: &'static str, value: &str) -> Result<(), SettingError> {
        let index = find(name)?;
        match self.origins[index] {
            Origin::Environment | Origin::Program => Ok(()),
            _ => self.apply(index, alias, value, Origin::Alias(alias)),
        }
    }

    /// The variable of another library that has set `name`, if one has.
    pub fn alias_of(&self, name: &str) -> Option<&'static str> {
        if let Origin::Alias(alias) = self.origins[find(name).ok()?] { Some(alias) } else { None }
    }

    /// Whether anybody has set `name`.
    pub fn is_given(&self, name: &str) -> bool {
        find(name).is_ok_and(|index| self.origins[index] != Origin::Default)
    }

    /// Every setting, with its value and origin.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let defaults = Self::default();
        ROWS.iter().zip(self.origins).map(move |(row, origin)| {
            let value = (row.show)(self);
            let assigned = origin == Origin::Default && value != (row.show)(&defaults);
            let origin = if assigned { Origin::Program } else { origin };
            Entry { name: format!("{PREFIX}{}", row.name), value, origin, help: row.help }
        })
    }

    /// Sends log events to standard error, if a level is set and the program has no `tracing` subscriber.
    pub fn start_logging(&self) {
        match self.log_level {
            None => {}
            Some(LevelFilter::OFF) => fault::silence(),
            Some(level) => log::start(level),
        }
    }

    fn apply(&mut self, index: usize, name: &str, value: &str, origin: Origin) -> Result<(), SettingError> {
        let invalid = |reason| SettingError::Invalid { name: name.to_owned(), value: value.to_owned(), reason };
        (ROWS[index].parse)(self, value.trim()).map_err(invalid)?;
        self.origins[index] = origin;
        Ok(())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_map().entries(self.entries().map(|entry| (entry.name, entry.value))).finish()
    }
}

fn find(name: &str) -> Result<usize, SettingError> {
    let upper = name.trim().to_ascii_uppercase().replace('-', "_");
    let bare = upper.strip_prefix(PREFIX).unwrap_or(&upper);
    ROWS.iter().position(|row| row.name == bare).ok_or_else(|| {
        let distance = |row: &Row| edit_distance(row.name.as_bytes(), bare.as_bytes());
        let nearest = ROWS.iter().min_by_key(|row| distance(row)).filter(|row| distance(row) <= row.name.len() / 3);
        SettingError::Unknown { name: name.to_owned(), nearest: nearest.map(|row| row.name) }
    })
}

fn edit_distance(from: &[u8], to: &[u8]) -> usize {
    let mut costs: Vec<usize> = (0..=to.len()).collect();
    for (row, source) in from.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut costs[0], row + 1);
        for (column, target) in to.iter().enumerate() {
            let best = (diagonal + usize::from(source != target)).min(costs[column] + 1).min(costs[column + 1] + 1);
            diagonal = std::mem::replace(&mut costs[column + 1], best);
        }
    }
    costs[to.len()]
}

/// The table of settings in `docs/settings.md`.
pub fn markdown() -> String {
    let mut text = "| Variable | Default | Meaning |\n| --- | --- | --- |\n".to_owned();
    for entry in Settings::default().entries() {
        text += &format!("| `{}` | `{}` | {} |\n", entry.name, entry.value, entry.help);
    }
    text
}
