//! Estimates of how long a transfer takes: the path's latency, and the size over the rate of the path or of its link.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;

use crate::abi::*;
use selvedge_base::settings::{Path, Settings};

use crate::endpoint::Endpoint;
use crate::export::Record;
use crate::fault::{Result, Status, invalid};

#[derive(Clone, Copy)]
struct Model {
    seconds: f64,
    bytes_per_second: f64,
}

impl Model {
    /// What a path does when no link holds it back. `docs/ucp.md` says where the figures come from.
    fn of(path: Path) -> Self {
        let (microseconds, gigabytes_per_second) = match path {
            Path::Loopback | Path::Shm => (0.2, 11.0),
            Path::Tcp => (6.0, 3.0),
            Path::Udp => (8.0, 1.0),
            Path::Rc | Path::Ud => (2.0, 25.0),
            Path::Efa => (15.0, 25.0),
        };
        Self { seconds: microseconds * 1e-6, bytes_per_second: gigabytes_per_second * 1e9 }
    }

    fn over(self, link: Option<Link>) -> Self {
        let stated = link.and_then(Link::bytes_per_second).unwrap_or(f64::INFINITY);
        Self { bytes_per_second: self.bytes_per_second.min(stated), ..self }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Interface(String),
    /// The device that the settings name, or any.
    Rdma(Option<String>),
}

impl Link {
    /// Callers ask once for each page of a transfer, and a driver may take milliseconds to answer.
    fn bytes_per_second(self) -> Option<f64> {
        thread_local!(static KNOWN: RefCell<BTreeMap<Link, Option<f64>>> = const { RefCell::new(BTreeMap::new()) });
        KNOWN.with_borrow_mut(|known| *known.entry(self).or_insert_with_key(Self::ask_kernel))
    }

    fn ask_kernel(&self) -> Option<f64> {
        let number = |file: &std::path::Path| fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok();
        let bits_per_second = match self {
            Self::Interface(name) => 1e6 * number(format!("/sys/class/net/{name}/speed").as_ref())?,
            Self::Rdma(named) => {
                let named = named.as_deref().and_then(|name| name.split(':').next());
                let devices = fs::read_dir("/sys/class/infiniband").ok()?.flatten();
                let devices = devices.filter(|device| named.is_none_or(|name| device.file_name() == name));
                let ports = devices.flat_map(|device| fs::read_dir(device.path().join("ports"))).flatten().flatten();
                1e9 * ports.filter_map(|port| number(&port.path().join("rate"))).reduce(f64::max)?
            }
        };
        // A virtual interface says -1.
        (bits_per_second > 0.0).then_some(bits_per_second / 8.0)
    }
}

fn first_interface(settings: &Settings) -> Option<Link> {
    selvedge_worker::interfaces(settings).into_iter().next().map(|interface| Link::Interface(interface.name))
}

fn is_local(ours: IpAddr, theirs: IpAddr) -> bool {
    ours == theirs || theirs.to_canonical().is_loopback()
}

fn model(ep: &Endpoint) -> Result<Model> {
    let settings = &ep.worker().settings;
    let Some(info) = ep.peer_info()? else {
        let mut session = ep.worker().engine.enter()?;
        if let Some(error) = session.peer_error(ep.channel.peer) {
            return Err(error.into());
        }
        // The handshake chooses the path, in time for later estimates.
        session.dial(ep.channel.peer);
        return Ok(Model::of(Path::Tcp).over(first_interface(settings)));
    };
    let link = match info.path {
        Path::Loopback | Path::Shm => None,
        Path::Tcp | Path::Udp if is_local(info.ends.0.ip(), info.ends.1.ip()) => None,
        Path::Tcp | Path::Udp => Some(Link::Interface(ep.route(&info).1.to_string_lossy().into_owned())),
        Path::Rc | Path::Ud | Path::Efa => Some(Link::Rdma(settings.rdma_device.clone())),
    };
    Ok(Model::of(info.path).over(link))
}

exports! {
    fn ucp_ep_evaluate_perf(
        ep: &Endpoint,
        param: Record<ucp_ep_evaluate_perf_param_t>,
        attr: Record<ucp_ep_evaluate_perf_attr_t>,
    ) -> Status {
        let _held = ep.worker().hold();
        let size = given!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let size = size.ok_or(invalid("`message_size` is required"))?;
        let Model { seconds, bytes_per_second } = model(ep)?;
        answer!(attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, seconds + size as f64 / bytes_per_second);
        Ok(UCS_OK)
    }
}
