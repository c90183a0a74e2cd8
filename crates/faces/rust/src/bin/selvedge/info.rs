//! `selvedge info`: what this host offers, and why anything is missing.

use selvedge::{Kind, Limits, Path, Settings};
use selvedge_worker::{ACTIVE_HEADER_MAX, ATOMIC_MAX, INJECT_MAX, direct_copy_allowed, interfaces, is_slow, limits};
use serde::Serialize;

use crate::console::{self, table};
use crate::status::Status;
use crate::units::Size;

const EXAMPLES: &str = "\
Examples:
  selvedge info
  SELVEDGE_RENDEZVOUS_THRESHOLD=32k selvedge info     See what a setting changes
  selvedge info --json | jq .transports";

/// Show the transports, interfaces, devices, protocols and settings of this host
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

#[derive(Serialize)]
struct Info {
    version: &'static str,
    transports: Vec<Transport>,
    direct_copy: Feature,
    interfaces: Vec<Interface>,
    rdma_devices: Vec<String>,
    device_memory: Vec<Feature>,
    limits: std::collections::BTreeMap<&'static str, usize>,
    settings: Vec<Setting>,
    /// The variables that are ignored.
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Feature {
    name: &'static str,
    available: bool,
    /// What it is or has; or why it is missing, and what to do.
    detail: String,
}

#[derive(Serialize)]
struct Transport {
    #[serde(flatten)]
    feature: Feature,
    protocols: Vec<Protocol>,
}

/// How messages travel, from a size up to the next protocol's.
#[derive(Serialize)]
struct Protocol {
    from: usize,
    name: &'static str,
}

#[derive(Serialize)]
struct Interface {
    name: String,
    address: String,
    /// As the interface states it.
    megabits_per_second: Option<u32>,
    /// Whether long transfers are striped over it, and if not, why.
    rail: bool,
    detail: &'static str,
}

impl Interface {
    fn all(settings: &Settings) -> Vec<Self> {
        let all = interfaces(settings);
        let best = all.iter().filter_map(|it| it.speed).max();
        let describe = |it: selvedge_worker::Interface| {
            let objection = match it.nic() {
                None if it.loopback => Some("for this host only"),
                None => Some("only if no rail works: a tunnel, or a network of this host's own"),
                Some(_) if is_slow(it.speed, best) => Some("only if no rail works: below a quarter of the best speed"),
                Some(_) => None,
            };
            let (address, rail, detail) =
                (format!("{}/{}", it.ip, it.prefix), objection.is_none(), objection.unwrap_or("a rail"));
            Self { name: it.name, address, megabits_per_second: it.speed, rail, detail }
        };
        all.into_iter().map(describe).collect()
    }

    fn row(&self) -> Vec<String> {
        let speed = self.megabits_per_second.map_or("-".into(), |speed| format!("{} Gb/s", f64::from(speed) / 1000.0));
        vec![self.name.clone(), self.address.clone(), speed, self.detail.into()]
    }
}

#[derive(Serialize)]
struct Setting {
    name: String,
    value: String,
    origin: String,
}

pub fn main() -> Status {
    let info = gather();
    info.print();
    console::json(&info);
    info.problems.iter().for_each(|problem| console::remark(format_args!("{problem}; it is ignored")));
    if info.problems.is_empty() { Status::Success } else { Status::Usage }
}

pub fn as_json() -> serde_json::Result<serde_json::Value> {
    serde_json::to_value(gather())
}

fn gather() -> Info {
    let (settings, problems) = Settings::from_environment();
    let setting =
        |it: selvedge_base::settings::Entry| Setting { name: it.name, value: it.value, origin: it.origin.to_string() };
    let direct_copy = direct_copy(&settings);
    Info {
        version: env!("CARGO_PKG_VERSION"),
        transports: Path::ALL[1..].iter().map(|&path| transport(&settings, path, direct_copy.available)).collect(),
        direct_copy,
        interfaces: Interface::all(&settings),
        rdma_devices: selvedge_packet::devices(&settings).iter().flatten().map(ToString::to_string).collect(),
        device_memory: Kind::ALL.into_iter().map(device_memory).collect(),
        limits: [("inject", INJECT_MAX), ("atomic", ATOMIC_MAX), ("active_header", ACTIVE_HEADER_MAX)].into(),
        settings: settings.entries().map(setting).collect(),
        problems: problems.iter().map(ToString::to_string).collect(),
    }
}

impl Feature {
    fn new(name: &'static str, detail: Result<String, String>) -> Self {
        Self { name, available: detail.is_ok(), detail: detail.unwrap_or_else(|reason| reason) }
    }

    fn row(&self) -> Vec<String> {
        vec![self.name.into(), if self.available { "yes" } else { "no" }.into(), self.detail.clone()]
    }
}

fn transport(settings: &Settings, path: Path, direct_copy: bool) -> Transport {
    let detail = match path {
        _ if !settings.transports.contains(path) => {
            Err(format!("the settings leave it out; add {path} to SELVEDGE_TRANSPORTS"))
        }
        Path::Shm | Path::Loopback => Ok("shared memory, for peers on this host".into()),
        _ if interfaces(settings).is_empty() => {
            Err("no allowed interface is up with an address; compare SELVEDGE_INTERFACES with `ip address`".into())
        }
        Path::Tcp => Ok("for peers that no RDMA path reaches".into()),
        Path::Udp => Ok("only if the settings leave TCP out".into()),
        Path::Rc | Path::Mlx5 | Path::Ud | Path::Efa => rdma_port(settings, path),
    };
    let mut limits = match path {
        Path::Loopback | Path::Shm | Path::Tcp => limits(settings, path),
        _ => selvedge_packet::limits(settings, path),
    };
    if path == Path::Shm && !direct_copy {
        limits.direct = usize::MAX;
    }
    let timed = path == Path::Shm && settings.direct_threshold.is_none();
    let protocols = if detail.is_ok() { protocols(limits, timed) } else { Vec::new() };
    Transport { feature: Feature::new(path.name(), detail), protocols }
}

fn rdma_port(settings: &Settings, path: Path) -> Result<String, String> {
    let devices = selvedge_packet::devices(settings).map_err(|error| match error {
        selvedge::Error::Device(reason) => reason.to_owned(),
        other => other.to_string(),
    })?;
    let serving = devices.iter().find(|device| device.paths.is_ok_and(|paths| paths.contains(path)));
    let port = serving.ok_or("no RDMA device below serves it; `ibv_devinfo` shows the state of each port")?;
    Ok(format!("on {}:{}", port.name, port.port))
}

/// With `timed`, a receiver chooses between a direct copy and a stream by their speed.
fn protocols(Limits { inline, zero_copy, rendezvous, direct, .. }: Limits, timed: bool) -> Vec<Protocol> {
    let name = |size| match size {
        _ if size >= rendezvous && size >= direct && timed => "rendezvous, copied directly or streamed, as is faster",
        _ if size >= rendezvous && size >= direct => "rendezvous, copied directly",
        _ if size >= rendezvous => "rendezvous, streamed",
        _ if size <= inline => "inline",
        _ if size >= zero_copy => "eager, without a copy",
        _ => "eager",
    };
    let mut edges = [0, inline + 1, zero_copy, rendezvous, direct];
    edges.sort_unstable();
    let reached = edges.into_iter().filter(|&from| from != usize::MAX);
    let mut protocols: Vec<_> = reached.map(|from| Protocol { from, name: name(from) }).collect();
    protocols.dedup_by_key(|protocol| protocol.name);
    protocols
}

fn direct_copy(settings: &Settings) -> Feature {
    let detail = match direct_copy_allowed() {
        _ if !settings.direct_copy => Err("SELVEDGE_DIRECT_COPY is off".into()),
        Ok(()) => Ok("local peers copy large messages once".into()),
        Err(selvedge::Error::Invalid(_)) if settings.allow_ptrace => Ok("if Yama's ptrace_scope is 1".into()),
        Err(error) => Err(format!(
            "{error}, so large messages are streamed; under Yama set SELVEDGE_ALLOW_PTRACE=on, and in a container \
             add the capability SYS_PTRACE"
        )),
    };
    Feature::new("direct copy", detail)
}

fn device_memory(kind: Kind) -> Feature {
    let list = |devices: &[selvedge_domain::DeviceInfo]| {
        let lines = devices.iter().enumerate().map(|(at, it)| format!("{at}: {} ({})", it.name, it.device));
        lines.collect::<Vec<_>>().join(", ")
    };
    let advise = |reason| format!("{reason}; install the driver, or put its directory in LD_LIBRARY_PATH");
    Feature::new(kind.name(), kind.available().map(list).map_err(advise))
}

impl Info {
    fn print(&self) {
        let section = |title: &str, rows: Vec<Vec<String>>| {
            console::text(format_args!(
                "\n{title}\n{}",
                if rows.is_empty() { "  none".into() } else { table("  ", &rows) }
            ));
        };
        console::text(format_args!("Selvedge {}", self.version));
        let features = self.transports.iter().map(|transport| &transport.feature).chain([&self.direct_copy]);
        section("Transports", features.map(Feature::row).collect());
        section("Interfaces, best first", self.interfaces.iter().map(Interface::row).collect());
        section("RDMA devices", self.rdma_devices.iter().map(|device| vec![device.clone()]).collect());
        section("Device memory", self.device_memory.iter().map(Feature::row).collect());
        let protocols = self.transports.iter().flat_map(|Transport { feature, protocols }| {
            protocols.iter().map(|it| vec![feature.name.into(), format!("from {}", Size(it.from)), it.name.into()])
        });
        section("Protocol by message size", protocols.collect());
        let limit = |(name, &size): (&&str, _)| vec![name.replace('_', " "), Size(size).to_string()];
        section("Limits", self.limits.iter().map(limit).collect());
        section(
            "Settings",
            self.settings.iter().map(|it| vec![it.name.clone(), it.value.clone(), it.origin.clone()]).collect(),
        );
    }
}
