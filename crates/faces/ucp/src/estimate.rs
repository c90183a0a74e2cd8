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
            Path::Rc | Path::Mlx5 | Path::Ud => (2.0, 25.0),
            Path::Efa => (15.0, 25.0),
        };
        Self { seconds: microseconds * 1e-6, bytes_per_second: gigabytes_per_second * 1e9 }
    }

    /// Held back by a link of this many bytes a second, if that is known.
    fn over(self, stated: Option<f64>) -> Self {
        Self { bytes_per_second: self.bytes_per_second.min(stated.unwrap_or(f64::INFINITY)), ..self }
    }
}

/// Callers ask once for each page of a transfer, and a driver may take milliseconds to answer.
fn rate_of_interface(name: String) -> Option<f64> {
    thread_local!(static KNOWN: RefCell<BTreeMap<String, Option<f64>>> = const { RefCell::new(BTreeMap::new()) });
    let ask_kernel = |name: &String| {
        // A virtual interface says -1.
        let megabits: u32 = fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()?;
        (megabits > 0).then(|| f64::from(megabits) * 1e6 / 8.0)
    };
    KNOWN.with_borrow_mut(|known| *known.entry(name).or_insert_with_key(ask_kernel))
}

fn rate_of_best_port(settings: &Settings) -> Option<f64> {
    thread_local!(static KNOWN: RefCell<BTreeMap<Option<String>, u32>> = const { RefCell::new(BTreeMap::new()) });
    let ask = || selvedge_worker::best_device(settings).map_or(0, |port| port.site.rate);
    let gigabits = KNOWN.with_borrow_mut(|known| *known.entry(settings.rdma_device.clone()).or_insert_with(ask));
    (gigabits > 0).then(|| f64::from(gigabits) * 1e9 / 8.0)
}

fn first_interface(settings: &Settings) -> Option<f64> {
    rate_of_interface(selvedge_worker::interfaces(settings).into_iter().next()?.name)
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
        Path::Tcp | Path::Udp => rate_of_interface(ep.route(&info).1.to_string_lossy().into_owned()),
        Path::Rc | Path::Mlx5 | Path::Ud | Path::Efa => rate_of_best_port(settings),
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
