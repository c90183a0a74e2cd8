//! The host's IP addresses.

use std::ffi::CStr;
use std::net::IpAddr;

use selvedge_settings::Settings;

/// Interfaces with these names usually lead to containers or guests, not to other hosts.
const VIRTUAL: [&str; 8] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "flannel"];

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
}

/// The addresses that the settings allow, those most likely to reach another host first.
pub fn interfaces(settings: &Settings) -> Vec<Interface> {
    allowed(all(), settings)
}

pub(crate) fn allowed(mut found: Vec<Interface>, settings: &Settings) -> Vec<Interface> {
    let rank = |it: &Interface| settings.interfaces.iter().position(|name| *name == it.name);
    found.retain(|it| settings.interfaces.is_empty() || rank(it).is_some());
    found.sort_by_key(rank);
    found
}

pub(crate) fn all() -> Vec<Interface> {
    let (mut found, mut list) = (Vec::new(), std::ptr::null_mut());
    // SAFETY: the list is read as getifaddrs(3) describes it, and freed after its last use.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Vec::new();
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let has = |flag: i32| entry.ifa_flags & flag as u32 != 0;
            let (Some(ip), Some(mask)) = (ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask)) else { continue };
            if !has(libc::IFF_UP) || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
                continue;
            }
            let prefix = match mask {
                IpAddr::V4(mask) => mask.to_bits().count_ones() as u8,
                IpAddr::V6(mask) => mask.to_bits().count_ones() as u8,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            let loopback = ip.is_loopback();
            let is_virtual = VIRTUAL.iter().any(|start| name.starts_with(start));
            let rank = (!has(libc::IFF_RUNNING), loopback, is_virtual, ip.is_ipv6());
            found.push((rank, Interface { name, ip, prefix, loopback }));
        }
        libc::freeifaddrs(list);
    }
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, interface)| interface).collect()
}

/// # Safety
/// `address` is null, or a socket address as long as its family says.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()),
            libc::AF_INET6 => Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}
