//! What a worker's paths have carried.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::files;
use selvedge_engine::Face;
use selvedge_transport::{Tally, Traffic};
use serde_json::{Map, Value, json};

use crate::state::State;

/// The totals of one worker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    /// By path, in the order of [`Path::ALL`].
    pub paths: [Traffic; Path::ALL.len()],
    /// The rails across networks, by our address.
    pub rails: Vec<Tally>,
    /// How often an operation was refused as busy.
    pub busy: u64,
}

pub(crate) fn describe_rail(rail: &Tally) -> Value {
    json!({
        "path": rail.path.name(),
        "interface": rail.interface,
        "local": rail.local.map(|ip| ip.to_string()),
        "remote": rail.remote.map(|ip| ip.to_string()),
        "connections": rail.open,
        "bytes_sent": rail.bytes_sent,
        "bytes_received": rail.bytes_received,
        "bytes_per_second": rail.rate.map(|rate| rate as u64),
        "losses": rail.losses,
    })
}

/// Starts the name of a directory for the statistics of one run. Other hosts are not expected to have it.
pub const PASSING_STATS: &str = ".selvedge-run-";

/// A file in such a directory that the first worker removes. A process that ends by `_exit` leaves no other sign.
pub const UNUSED_MARK: &str = ".selvedge-unused";

pub(crate) fn note_use(settings: &Settings) {
    if let Some(directory) = &settings.stats_dir {
        _ = std::fs::remove_file(directory.join(UNUSED_MARK));
    }
}

impl Stats {
    pub(crate) fn of<F: Face>(State { links, engine, .. }: &State<F>) -> Self {
        Self { paths: links.traffic(), rails: links.ways(), busy: engine.usage().refusals }
    }
    /// The paths that have had a link.
    pub fn used(&self) -> impl Iterator<Item = (Path, Traffic)> {
        Path::ALL.into_iter().zip(self.paths).filter(|(_, traffic)| traffic.peers > 0)
    }

    pub(crate) fn to_json(&self) -> Value {
        let describe = |(path, it): (Path, Traffic)| {
            let counts = json!({
                "peers": it.peers,
                "frames_sent": it.frames_sent,
                "bytes_sent": it.bytes_sent,
                "frames_received": it.frames_received,
                "bytes_received": it.bytes_received,
                "bytes_direct": it.bytes_direct,
            });
            (path.name().to_owned(), counts)
        };
        json!({
            "pid": std::process::id(),
            "paths": self.used().map(describe).collect::<Map<_, _>>(),
            "rails": self.rails.iter().map(describe_rail).collect::<Vec<_>>(),
            "busy": self.busy,
        })
    }

    /// Prints or stores the totals, as the settings ask.
    pub(crate) fn publish(self, settings: &Settings) {
        static WORKERS: AtomicU32 = AtomicU32::new(0);
        let pid = std::process::id();
        for (path, it) in self.used().filter(|_| settings.stats) {
            let line = format!(
                "selvedge[{pid}]: {path}: {} peers, sent {} frames with {} bytes, received {} frames with {} bytes\n",
                it.peers, it.frames_sent, it.bytes_sent, it.frames_received, it.bytes_received,
            );
            files::say(&line);
        }
        for rail in self.rails.iter().filter(|_| settings.stats) {
            let Tally { path, bytes_sent, bytes_received, losses, .. } = rail;
            let name = rail.interface.clone().or(rail.local.map(|ip| ip.to_string())).unwrap_or(path.to_string());
            let rate = rail.rate.map_or(String::new(), |rate| format!(" at {:.0} MB/s", rate / 1e6));
            files::say(&format!(
                "selvedge[{pid}]: rail {name}: sent {bytes_sent} bytes{rate}, received {bytes_received}, {losses} losses\n"
            ));
        }
        let Some(directory) = &settings.stats_dir else { return };
        // Another library in this process, or a process on another host, may have taken a name.
        let create =
            |_| std::fs::File::create_new(directory.join(format!("{pid}-{}.json", WORKERS.fetch_add(1, Relaxed))));
        let taken =
            |file: &std::io::Result<_>| file.as_ref().is_err_and(|it| it.kind() == std::io::ErrorKind::AlreadyExists);
        let written = (0..)
            .map(create)
            .find(|file| !taken(file))
            .map(|file| files::without_signals(|| file?.write_all(self.to_json().to_string().as_bytes())));
        let is_passing = directory.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PASSING_STATS));
        if let Some(Err(error)) = written.filter(|_| !is_passing || directory.exists()) {
            selvedge_base::fault!("cannot write statistics in {}: {error}", directory.display());
        }
    }
}
