//! `UCX_NET_DEVICES`, which names RDMA ports and network interfaces in one list.

use std::path::Path;

/// The most names that one range stands for.
const RANGE_MAX: u32 = 1024;

/// Each part is as our own setting for it is spelled, or empty if the list says nothing of it.
pub struct NetDevices {
    pub ports: String,
    /// A port restricts only RDMA, since peers meet over IP and the port may have no address.
    pub interfaces: String,
}

impl NetDevices {
    pub fn parse(list: &str) -> Self {
        let (excludes, names) = selection(list);
        let is_rdma = |name: &String| name.contains(':') || has_device(name);
        let (ports, interfaces): (Vec<_>, Vec<_>) =
            names.filter(|it| !it.is_empty()).flat_map(expand).partition(is_rdma);
        for port in ports.iter().filter(|port| !excludes && !has_device(port)) {
            selvedge_base::fault!("UCX_NET_DEVICES names {port}, which this host lacks");
        }
        let join =
            |names: Vec<String>| format!("{}{}", if excludes && !names.is_empty() { "^" } else { "" }, names.join(","));
        Self { ports: join(ports), interfaces: join(interfaces) }
    }
}

/// Splits a list into whether it starts with `^`, which excludes, and its names.
pub fn selection(list: &str) -> (bool, impl Iterator<Item = &str>) {
    (list.starts_with('^'), list.trim_start_matches('^').split(',').map(str::trim))
}

fn has_device(port: &str) -> bool {
    Path::new("/sys/class/infiniband").join(port.split(':').next().unwrap_or(port)).exists()
}

/// `mlx5_[0-2]:1` stands for three names.
fn expand(name: &str) -> Vec<String> {
    let range = || {
        let (before, rest) = name.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        (last.checked_sub(first)? < RANGE_MAX)
            .then(|| (first..=last).map(|it| format!("{before}{it}{after}")).collect())
    };
    range().unwrap_or_else(|| vec![name.to_owned()])
}

#[test]
fn ports_and_interfaces_are_told_apart() {
    for (list, ports, interfaces) in [
        ("mlx5_0:1", "mlx5_0:1", ""),
        ("mlx5_0:1, eth0,mlx5_3:2", "mlx5_0:1,mlx5_3:2", "eth0"),
        ("^mlx5_2:1,docker0", "^mlx5_2:1", "^docker0"),
        ("mlx5_[9-11]:1,eth[0-1]", "mlx5_9:1,mlx5_10:1,mlx5_11:1", "eth0,eth1"),
        ("eth[1-0],eth[0-4000000000],", "", "eth[1-0],eth[0-4000000000]"),
    ] {
        let parsed = NetDevices::parse(list);
        assert_eq!((&*parsed.ports, &*parsed.interfaces), (ports, interfaces));
    }
}
