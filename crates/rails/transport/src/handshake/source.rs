//! The client's end of a connection. Servers tell their clients apart by it, so no two live ones may share it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use rustix::io::{self, Errno};
use selvedge_base::error::{Error, Result};
use selvedge_base::system::random;

use crate::interfaces::{self, with_scope};
use crate::{Interface, LocalName, Socket};

/// Checks that a connection to `to` can come from `from`.
pub fn check_source(from: SocketAddr, to: SocketAddr) -> Result<()> {
    let (from_ip, to_ip) = (from.ip().to_canonical(), to.ip().to_canonical());
    if !from_ip.is_unspecified() && from_ip.is_ipv4() != to_ip.is_ipv4() {
        return Err(Error::Invalid("the local address and the server's are of different families"));
    } else if from_ip.is_unspecified() && from.port() == 0 {
        return Ok(());
    }
    let ours = if from_ip.is_loopback() || interfaces::needs_scope(from_ip) { interfaces::all() } else { Vec::new() };
    let stays_here = to_ip.is_loopback() || to_ip.is_unspecified() || ours.iter().any(|it| it.ip == to_ip);
    if from_ip.is_loopback() && !stays_here {
        return Err(Error::Invalid("a loopback address cannot connect to another host"));
    }
    tcp_socket(from, to, &ours).map(drop).map_err(Error::system("binding the local address"))
}

/// A TCP socket with a port of its own. One that the kernel picked on connecting might serve other servers too.
pub fn tcp_socket(from: SocketAddr, to: SocketAddr, ours: &[Interface]) -> io::Result<Socket> {
    let at = match from.ip().to_canonical() {
        ip if ip.is_unspecified() && to.is_ipv4() => SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), from.port()),
        ip if ip.is_unspecified() => SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), from.port()),
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, from.port()),
        IpAddr::V6(_) => with_scope(from, ours),
    };
    Socket::bind(at, from.port() != 0)
}

/// A local socket, and the address that it stands for. Its name reserves that, at no cost in descriptors.
pub fn local_socket(from: SocketAddr, to: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    const TRIES: usize = 64;
    let ip = if from.ip().is_unspecified() { to.ip() } else { from.ip().to_canonical() };
    let bind = |port| {
        let address = SocketAddr::new(ip, port);
        Socket::bind_local(&LocalName::new(format_args!("from/{address}"))).map(|socket| (socket, address))
    };
    if from.port() != 0 {
        return bind(from.port());
    }
    // Clients that come by TCP have ports from the kernel's range, so ours lie outside it while they last.
    let (ephemeral, start) = (ephemeral_ports(), random::<u16>().unwrap_or_default());
    let ports = (0..=u16::MAX).map(|step| start.wrapping_add(step.wrapping_mul(7919))).filter(|&port| port >= 1024);
    let ports = ports.clone().filter(|port| !ephemeral.contains(port)).take(TRIES).chain(ports);
    ports.map(bind).find(|bound| !matches!(bound, Err(Errno::ADDRINUSE))).unwrap_or(Err(Errno::ADDRINUSE))
}

fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = text.split_whitespace().filter_map(|word| word.parse().ok());
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}
