//! Finds the ports of this host, and how each should be addressed.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};
use zerocopy::transmute;

use super::abi::*;
use super::domain::{Owned, check};
use super::library::{self, Libraries};

/// One port of an RDMA device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The port's number.
    pub port: u8,
    /// Its network, address and MTU, in words. Empty if it is unusable.
    pub detail: String,
    /// The paths that it serves, or why it serves none.
    pub paths: Result<Paths>,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.paths {
            Ok(paths) => write!(out, "{}:{}: {paths} ({})", self.name, self.port, self.detail),
            Err(Error::Device(reason)) => write!(out, "{}:{}: unusable: {reason}", self.name, self.port),
            Err(error) => write!(out, "{}:{}: unusable: {error}", self.name, self.port),
        }
    }
}

/// Every port of every RDMA device, or why there are none. A path uses the first port that serves it.
pub fn devices(settings: &Settings) -> Result<Vec<DeviceInfo>> {
    Ok(survey(settings)?.into_iter().map(|(info, _)| info).collect())
}

/// The paths that some port serves. Opening devices is slow, so any but an empty answer is remembered.
pub(crate) fn served(settings: &Settings) -> Paths {
    type Choice = (Option<PathBuf>, Option<String>, Option<u8>);
    static KNOWN: Mutex<BTreeMap<Choice, Paths>> = Mutex::new(BTreeMap::new());

    let choice = (settings.verbs_library.clone(), settings.rdma_device.clone(), settings.rdma_gid_index);
    // The lock is never waited for, since a fork may have copied it while it was held.
    if let Some(paths) = KNOWN.try_lock().ok().and_then(|known| known.get(&choice).copied()) {
        return paths;
    }
    let devices = devices(settings).inspect_err(|error| tracing::debug!("no RDMA: {error}")).unwrap_or_default();
    devices.iter().for_each(|device| tracing::debug!("found {device}"));
    let paths: Paths = devices.iter().filter_map(|device| device.paths.ok()).flat_map(Paths::iter).collect();
    if let (Ok(mut known), Some(_)) = (KNOWN.try_lock(), paths.iter().next()) {
        known.insert(choice, paths);
    }
    paths
}

/// A usable port.
pub(crate) struct Port {
    pub libraries: Libraries,
    pub context: Arc<Owned<ibv_context>>,
    pub number: u8,
    pub device: ibv_device_attr,
    pub attributes: ibv_port_attr,
    pub gid: ibv_gid_entry,
    pub efa: Option<efadv_device_attr>,
}

impl Port {
    pub fn is_ethernet(&self) -> bool {
        u32::from(self.attributes.link_layer) == IBV_LINK_LAYER_ETHERNET
    }

    /// The most bytes in one datagram.
    pub fn mtu(&self) -> usize {
        if self.efa.is_some() { self.attributes.max_msg_sz as usize } else { 128 << self.attributes.active_mtu.min(5) }
    }

    fn paths(&self) -> Paths {
        match self.efa {
            Some(_) => Paths::from_iter([Path::Efa]),
            None if self.device.max_srq > 0 => Paths::from_iter([Path::Rc, Path::Ud]),
            None => Paths::from_iter([Path::Ud]),
        }
    }

    fn detail(&self) -> String {
        let (address, mtu) = (address(&self.gid).to_canonical(), self.mtu());
        let version = if self.gid.gid_type == IBV_GID_TYPE_ROCE_V2 { 2 } else { 1 };
        match self.efa {
            Some(efa) if efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ != 0 => format!("EFA, MTU {mtu}"),
            Some(_) => format!("EFA without RDMA read, MTU {mtu}"),
            None if self.is_ethernet() => format!("RoCE v{version}, GID {} {address}, MTU {mtu}", self.gid.gid_index),
            None => format!("InfiniBand, LID {}, MTU {mtu}", self.attributes.lid),
        }
    }
}

pub(crate) fn survey(settings: &Settings) -> Result<Vec<(DeviceInfo, Option<Port>)>> {
    let libraries = library::load(settings)?;
    let (mut count, mut found) = (0, Vec::new());
    // SAFETY: the list has `count` devices with terminated names, and is freed after their last use.
    unsafe {
        let list = (libraries.verbs.ibv_get_device_list)(&mut count);
        if !list.is_null() {
            for &device in std::slice::from_raw_parts(list, count as usize) {
                let name = CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy();
                for (number, port) in ports(libraries, device, &name, settings) {
                    let detail = port.as_ref().map(Port::detail).unwrap_or_default();
                    let paths = port.as_ref().map(Port::paths).map_err(|error| *error);
                    found.push((DeviceInfo { name: name.to_string(), port: number, detail, paths }, port.ok()));
                }
            }
            (libraries.verbs.ibv_free_device_list)(list);
        }
    }
    if found.is_empty() {
        return Err(Error::Device("libibverbs finds no device: install its provider (ibverbs-providers)"));
    }
    // A host that has both keeps Ethernet for management.
    found.sort_by_key(|(_, port)| port.as_ref().map_or(2, |port| u8::from(port.is_ethernet())));
    Ok(found)
}

/// # Safety
/// `device` must come from a list that has not been freed.
unsafe fn ports(
    libraries: Libraries,
    device: *mut ibv_device,
    name: &str,
    settings: &Settings,
) -> Vec<(u8, Result<Port>)> {
    let verbs = &libraries.verbs;
    // SAFETY: the caller's promise.
    let (context, transport) = unsafe {
        let context = Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device, "opening the device");
        (context.map(Arc::new), (*device).transport_type)
    };
    let (mut attributes, mut efa) = (ibv_device_attr::default(), efadv_device_attr::default());
    let context = context.and_then(|context| {
        // SAFETY: the context is open.
        check(unsafe { (verbs.ibv_query_device)(context.get(), &mut attributes) }, "querying the device")?;
        Ok(context)
    });
    let context = match context {
        Ok(context) => context,
        Err(error) => return vec![(1, Err(error))],
    };
    let is_efa = libraries.efa.as_ref().is_some_and(|library| {
        // SAFETY: the context is open, and the call refuses devices of other makes.
        unsafe { (library.efadv_query_device)(context.get(), &mut efa, size_of::<efadv_device_attr>() as u32) == 0 }
    });
    let examine = |number: u8| {
        if settings.rdma_device.as_ref().is_some_and(|only| only != name && *only != format!("{name}:{number}")) {
            return Err(Error::Device("SELVEDGE_RDMA_DEVICE names another"));
        }
        if !is_efa && transport != IBV_TRANSPORT_IB {
            return Err(Error::Device("it is neither InfiniBand nor RoCE, and libefa does not know it"));
        }
        let (context, efa) = (context.clone(), is_efa.then_some(efa));
        let (port, gid) = Default::default();
        let mut port = Port { libraries, context, number, device: attributes, attributes: port, gid, efa };
        // SAFETY: the context is open.
        let queried = unsafe { (verbs.ibv_query_port)(port.context.get(), number, &mut port.attributes) };
        check(queried, "querying the port")?;
        if port.attributes.state != IBV_PORT_ACTIVE {
            return Err(Error::Device("the port is not active: check its cable and the subnet manager"));
        }
        port.gid = choose_gid(&port, settings.rdma_gid_index)?;
        Ok(port)
    };
    (1..=attributes.phys_port_cnt).map(|number| (number, examine(number))).collect()
}

fn address(entry: &ibv_gid_entry) -> Ipv6Addr {
    Ipv6Addr::from_octets(transmute!(entry.gid))
}

/// On RoCE, prefers what routers pass: version 2 with an IPv4 address, then with a global IPv6 one.
fn choose_gid(port: &Port, index: Option<u8>) -> Result<ibv_gid_entry> {
    let query = |index: u32| {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let query = port.libraries.verbs._ibv_query_gid_ex;
        // SAFETY: the context is open.
        let code = unsafe { query(port.context.get(), port.number.into(), index, &mut entry, 0, size) };
        (code == 0 && entry.gid != [0; 2]).then_some(entry)
    };
    if let Some(index) = index {
        return query(index.into()).ok_or(Error::Device("the GID that SELVEDGE_RDMA_GID_INDEX names is empty"));
    }
    let candidates = if port.is_ethernet() { port.attributes.gid_tbl_len.clamp(0, 256) as u32 } else { 1 };
    let rank = |entry: &ibv_gid_entry| {
        let address = address(entry);
        let link_local = address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |ip| ip.is_link_local());
        (entry.gid_type != IBV_GID_TYPE_ROCE_V2, link_local, address.to_ipv4_mapped().is_none())
    };
    let best = (0..candidates).filter_map(query).min_by_key(rank);
    best.ok_or(Error::Device("the port has no GID: give its network interface an address"))
}
