//! How an active port is addressed, and how its packets are marked.

use std::net::Ipv6Addr;
use std::path::Path;

use selvedge_base::error::{Error, Result};
use zerocopy::transmute;

use super::abi::*;
use super::context::Context;
use super::owned::check;
use super::settings::VerbsSettings;
use crate::device::Contact;
use crate::nics::PORT_DOWN;

/// DSCP 26 with ECN, to which RoCE fabrics commonly tie their lossless queue.
const TRAFFIC_CLASS: u8 = 106;
const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy)]
pub(super) struct Port {
    pub number: u8,
    pub attributes: ibv_port_attr,
    pub pkey_index: u16,
    gid: ibv_gid_entry,
    is_efa: bool,
    traffic_class: u8,
    service_level: u8,
}

impl Port {
    /// `folder` is the device's in sysfs.
    pub fn query(context: &Context, number: u8, folder: &Path, settings: &VerbsSettings) -> Result<Self> {
        let (attributes, gid, is_efa) = (Default::default(), Default::default(), context.efa.is_some());
        let mut port = Self { number, attributes, pkey_index: 0, gid, is_efa, traffic_class: 0, service_level: 0 };
        // SAFETY: the context is open.
        let queried = unsafe { (context.libraries.verbs.ibv_query_port)(context.get(), number, &mut port.attributes) };
        check(queried, "querying the port")?;
        if port.attributes.state != IBV_PORT_ACTIVE {
            return Err(PORT_DOWN);
        }
        port.gid = port.choose_gid(context, settings.gid_index)?;
        if !is_efa {
            port.pkey_index = port.choose_pkey(context, settings.pkey)?;
            let usual = || port.is_ethernet().then(|| forced_class(folder, number).unwrap_or(TRAFFIC_CLASS));
            (port.traffic_class, port.service_level) =
                (settings.traffic_class.or_else(usual).unwrap_or(0), settings.service_level);
        }
        Ok(port)
    }

    fn is_ethernet(&self) -> bool {
        u32::from(self.attributes.link_layer) == IBV_LINK_LAYER_ETHERNET
    }

    /// The most bytes in one datagram.
    pub fn mtu(&self) -> usize {
        if self.is_efa { self.attributes.max_msg_sz as usize } else { 128 << self.attributes.active_mtu.min(5) }
    }

    pub fn describe(&self, context: &Context) -> String {
        let (address, mtu) = (address(&self.gid).to_canonical(), self.mtu());
        let version = if self.gid.gid_type == IBV_GID_TYPE_ROCE_V2 { 2 } else { 1 };
        match context.efa {
            Some(efa) if efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ != 0 => format!("EFA, MTU {mtu}"),
            Some(_) => format!("EFA without RDMA read, MTU {mtu}"),
            None if self.is_ethernet() => {
                format!(
                    "RoCE v{version}, GID {} {address}, class {}, MTU {mtu}",
                    self.gid.gid_index, self.traffic_class
                )
            }
            None => format!("InfiniBand, LID {}, MTU {mtu}", self.attributes.lid),
        }
    }

    /// On RoCE, prefers what routers pass: version 2 with an IPv4 address, then with a global IPv6 one.
    fn choose_gid(&self, context: &Context, index: Option<u8>) -> Result<ibv_gid_entry> {
        let query = |index: u32| {
            let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
            let query = context.libraries.verbs._ibv_query_gid_ex;
            // SAFETY: the context is open.
            let code = unsafe { query(context.get(), self.number.into(), index, &mut entry, 0, size) };
            (code == 0 && entry.gid != [0; 2]).then_some(entry)
        };
        if let Some(index) = index {
            return query(index.into()).ok_or(Error::Device("the GID that SELVEDGE_RDMA_GID_INDEX names is empty"));
        }
        let candidates = if self.is_ethernet() { self.attributes.gid_tbl_len.clamp(0, 256) as u32 } else { 1 };
        let rank = |entry: &ibv_gid_entry| {
            let address = address(entry);
            let link_local = address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |ip| ip.is_link_local());
            (entry.gid_type != IBV_GID_TYPE_ROCE_V2, link_local, address.to_ipv4_mapped().is_none())
        };
        let best = (0..candidates).filter_map(query).min_by_key(rank);
        best.ok_or(Error::Device("the port has no GID: give its network interface an address"))
    }

    /// Two limited members of a partition cannot reach each other, so a full membership comes first.
    fn choose_pkey(&self, context: &Context, wanted: Option<u16>) -> Result<u16> {
        let query = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open.
            let code =
                unsafe { (context.libraries.verbs.ibv_query_pkey)(context.get(), self.number, index.into(), &mut key) };
            (code == 0).then_some((index, u16::from_be(key)))
        };
        let suits =
            |&(_, key): &(u16, u16)| key & !FULL_MEMBER != 0 && wanted.is_none_or(|it| (it ^ key) & !FULL_MEMBER == 0);
        let keys = || (0..self.attributes.pkey_tbl_len).filter_map(query).filter(suits);
        let chosen = keys().find(|(_, key)| key & FULL_MEMBER != 0).or_else(|| keys().next());
        let absent = if wanted.is_some() {
            "the port is not in the partition of SELVEDGE_RDMA_PKEY"
        } else {
            "the port is in no partition"
        };
        chosen.map(|(index, _)| index).ok_or(Error::Device(absent))
    }

    /// The part of a contact that names this port.
    pub fn contact(&self) -> Contact {
        let ibv_port_attr { lid, active_mtu, link_layer, .. } = self.attributes;
        Contact { gid: transmute!(self.gid.gid), lid, mtu: active_mtu as u8, link_layer, ..Contact::default() }
    }

    /// The way from this port to a peer's.
    pub fn route(&self, to: &Contact) -> Result<ibv_ah_attr> {
        if to.link_layer != self.attributes.link_layer {
            return Err(Error::Unreachable("one end has InfiniBand and the other RoCE"));
        }
        let dgid: [u64; 2] = transmute!(to.gid);
        let other_subnet = dgid[0] != self.gid.gid[0];
        let demanded = u32::from(self.attributes.flags) & IBV_QPF_GRH_REQUIRED != 0;
        let is_global = (self.is_ethernet() || self.is_efa || demanded || other_subnet).into();
        let (sgid_index, traffic_class) = (self.gid.gid_index as u8, self.traffic_class);
        let grh = ibv_global_route { dgid, sgid_index, hop_limit: 64, traffic_class, ..Default::default() };
        Ok(ibv_ah_attr {
            grh,
            dlid: to.lid,
            sl: self.service_level,
            is_global,
            port_num: self.number,
            ..Default::default()
        })
    }
}

fn address(entry: &ibv_gid_entry) -> Ipv6Addr {
    Ipv6Addr::from_octets(transmute!(entry.gid))
}

/// The class that an administrator has given all of a port's traffic, in a line such as `Global tclass=96`.
fn forced_class(folder: &Path, port: u8) -> Option<u8> {
    let rules = std::fs::read_to_string(folder.join(format!("tc/{port}/traffic_class"))).ok()?;
    rules.lines().find_map(|rule| rule.strip_prefix("Global tclass=")?.trim().parse().ok())
}
