//! The host's IP addresses, ranked by how likely they are to reach another host. An address holds only the first few.

mod devices;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use if_addrs::IfAddr;
use selvedge_base::settings::Settings;

use devices::Device;

/// Interfaces with these names usually lead to containers or guests, not to other hosts.
const FOR_GUESTS: [&str; 10] =
    ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "flannel", "cali", "vmnet"];
/// The kinds of device that carry packets inside other packets.
const TUNNELS: [&str; 9] = ["tun", "wireguard", "ipip", "sit", "gre", "ip6tnl", "xfrm", "ovpn", "ppp"];

/// One address of a network interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its network's prefix.
    pub prefix: u8,
    /// Whether it only reaches this host.
    pub loopback: bool,
    /// The speed that the interface states, in Mb/s.
    pub speed: Option<u32>,
    pub(crate) index: u32,
    reach: Reach,
}

/// What a peer is told of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Advert {
    pub ip: IpAddr,
    /// Its [`Interface::nic`].
    pub nic: Option<u32>,
    pub speed: Option<u32>,
}

/// Whether a speed is below a quarter of the best, as that of a network for management is.
pub fn is_slow(speed: Option<u32>, best: Option<u32>) -> bool {
    speed.zip(best).is_some_and(|(speed, best)| u64::from(speed) * 4 < best.into())
}

/// Where an address probably leads, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Network,
    /// A VPN, or an address with no network around it.
    Tunnel,
    LinkLocal,
    /// Containers, virtual machines, or nowhere.
    Guests,
    Loopback,
}

impl Interface {
    /// Whether `ip` lies in its network.
    pub(crate) fn is_neighbour(&self, ip: IpAddr) -> bool {
        let shared = match (self.ip, ip) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix.into()
    }

    /// Tells its interface from the host's others, if that is a way of its own to other hosts. A tunnel is not.
    pub fn nic(&self) -> Option<u32> {
        (self.reach == Reach::Network).then_some(self.index)
    }

    pub(crate) fn advert(&self) -> Advert {
        Advert { ip: self.ip, nic: self.nic(), speed: self.speed }
    }

    fn is_alone(&self) -> bool {
        self.prefix == if self.ip.is_ipv4() { 32 } else { 128 }
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn example(ip: &str, prefix: u8, index: u32) -> Self {
        Self {
            name: format!("eth{index}"),
            ip: ip.parse().unwrap(),
            prefix,
            loopback: false,
            speed: None,
            index,
            reach: Reach::Network,
        }
    }
}

/// The addresses that the settings allow, those most likely to reach another host first.
/// IPv6 link-local ones are among them only if nothing else leaves this host.
pub fn interfaces(settings: &Settings) -> Vec<Interface> {
    let mut found = advertised(&all(), settings);
    if found.iter().any(|it| !it.loopback && !needs_scope(it.ip)) {
        found.retain(|it| !needs_scope(it.ip));
    }
    found
}

/// The addresses to tell peers. Every interface has an IPv6 link-local one, which counts only if it has no other.
pub(crate) fn advertised(all: &[Interface], settings: &Settings) -> Vec<Interface> {
    let addressed: HashSet<_> = all.iter().filter(|it| !needs_scope(it.ip)).map(|it| it.index).collect();
    let named = |it: &Interface| settings.interfaces.contains(&it.name);
    let counts = |it: &&Interface| {
        !needs_scope(it.ip) || !addressed.contains(&it.index) && (it.reach == Reach::LinkLocal || named(it))
    };
    allowed(all.iter().filter(counts).cloned().collect(), settings)
}

pub(crate) fn allowed(mut found: Vec<Interface>, settings: &Settings) -> Vec<Interface> {
    let rank = |it: &Interface| settings.rank_of(&it.name, it.ip);
    found.retain(|it| rank(it).is_some());
    found.sort_by_key(rank);
    found
}

/// Puts the NICs that are [slow](is_slow) after the others, unless the settings give the order.
pub(crate) fn demote_slow(allowed: &mut [Interface], settings: &Settings) {
    let best = allowed.iter().filter(|it| it.nic().is_some()).filter_map(|it| it.speed).max();
    let nics = allowed.iter().take_while(|it| it.nic().is_some()).count();
    allowed[..nics].sort_by_key(|it| (settings.rank_of(&it.name, it.ip), is_slow(it.speed, best)));
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    needs_scope(ip) || matches!(ip, IpAddr::V4(ip) if ip.is_link_local())
}

/// Whether it means something only together with an interface.
pub(crate) fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Gives one of our own addresses the scope that it needs.
pub(crate) fn with_scope(mut address: SocketAddr, ours: &[Interface]) -> SocketAddr {
    let owner = ours.iter().find(|it| it.ip == address.ip() && needs_scope(it.ip));
    if let (SocketAddr::V6(address), Some(owner)) = (&mut address, owner)
        && address.scope_id() == 0
    {
        address.set_scope_id(owner.index);
    }
    address
}

pub(crate) fn all() -> Vec<Interface> {
    let addresses = if_addrs::get_if_addrs().unwrap_or_default();
    let devices = devices::all().unwrap_or_default();
    let outward: HashSet<_> = addresses.iter().filter(|it| !it.is_loopback()).map(|it| it.index).collect();
    // Routes only decide between interfaces.
    let gateways = if outward.len() > 1 { devices::with_gateways() } else { HashSet::new() };
    let (mut found, mut speeds) = (Vec::new(), HashMap::new());
    for address in addresses {
        let (ip, index) = (address.ip(), address.index.unwrap_or(0));
        let device = devices.get(&index);
        // A port of a bridge or a bond hands everything to its master.
        if device.is_some_and(|device| !device.up || device.master.is_some() && needs_scope(ip)) {
            continue;
        }
        let prefix = match &address.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let dark = !(address.is_oper_up() || device.is_some_and(|device| device.adapter));
        let routed = gateways.contains(&address.name);
        let name = address.name;
        let mut interface =
            Interface { name, ip, prefix, loopback: ip.is_loopback(), speed: None, index, reach: Reach::Network };
        interface.reach = reach(&interface, routed, &devices);
        if interface.reach == Reach::Network {
            interface.speed = *speeds.entry(index).or_insert_with(|| devices::speed(&interface.name, index));
        }
        found.push(((dark, interface.reach, ip.is_ipv6(), !routed, interface.is_alone()), interface));
    }
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, interface)| interface).collect()
}

/// `routed` says that some route has a gateway behind the interface.
fn reach(interface: &Interface, routed: bool, devices: &HashMap<u32, Device>) -> Reach {
    let device = devices.get(&interface.index);
    let kind = device.map_or("", |device| &device.kind);
    let mut ports = devices.values().filter(|port| port.master == Some(interface.index));
    let stays_here = match kind {
        "bridge" => ports.all(|port| matches!(&*port.kind, "veth" | "tun" | "dummy")),
        "veth" => device.is_some_and(|device| !device.leaves_namespace),
        kind => kind == "dummy",
    };
    if interface.loopback {
        Reach::Loopback
    } else if stays_here && !routed || FOR_GUESTS.iter().any(|start| interface.name.starts_with(start)) {
        Reach::Guests
    } else if is_link_local(interface.ip) {
        Reach::LinkLocal
    } else if TUNNELS.contains(&kind) || interface.is_alone() && !routed {
        Reach::Tunnel
    } else {
        Reach::Network
    }
}
