//! The socket addresses at which a peer is dialled, and how much each one's answer proves.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use selvedge_base::settings::Settings;

use crate::Interface;
use crate::interfaces::{allowed, is_link_local, needs_scope, with_scope};

/// On how many of our interfaces a link-local address is tried.
const SCOPES_MAX: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub address: SocketAddr,
    /// Whether it leads to this host.
    pub own: bool,
    pub confidence: Confidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confidence {
    /// As `Likely`, and a link has gone through it. If it keeps refusing, the silence of others is not waited out.
    Proven,
    /// It should lead to the peer. Until it refuses, the peer is not lost.
    Likely,
    /// As `Likely`, but it lies in none of our networks, so it is no surprise if we have no route to it.
    Routed,
    /// A refusal counts, but silence is no surprise.
    Guess,
    /// The peer seems to be elsewhere, and this address is ours too, as a bridge's often is. A refusal proves nothing.
    Ambiguous,
}

/// What to keep of a peer that listens on `port` of `ips`, or `everywhere`. `seen` is where it spoke from.
pub fn learnt(port: u16, ips: &[IpAddr], everywhere: bool, seen: Option<SocketAddr>) -> Vec<SocketAddr> {
    if port == 0 {
        return Vec::new();
    }
    let mut proven = seen.filter(|seen| everywhere || ips.contains(&seen.ip()));
    if let Some(proven) = &mut proven {
        proven.set_port(port);
    }
    let others = ips.iter().filter(|&&ip| proven.is_none_or(|proven| proven.ip() != ip));
    proven.into_iter().chain(others.map(|&ip| SocketAddr::new(ip, port))).collect()
}

/// What to try, in order, for a peer with these addresses. If it is `named`, we would know it by its identity, and
/// so may look for it where it did not say.
pub fn arrange(addresses: &[SocketAddr], named: bool, ours: &[Interface], settings: &Settings) -> Vec<Candidate> {
    let is_own = |address: &SocketAddr| {
        let ip = address.ip();
        ip.is_loopback() || ip.is_unspecified() || ours.iter().any(|it| it.ip == ip)
    };
    let mut list = Vec::new();
    let is_here = addresses.iter().all(is_own);
    if let Some(&first) = addresses.iter().find(|address| is_own(address)) {
        let confidence = if is_here { Confidence::Likely } else { Confidence::Ambiguous };
        let address = with_scope(first, ours);
        list.push(Candidate { address, own: true, confidence });
    }
    for &address in addresses {
        if needs_scope(address.ip()) {
            list.extend(on_each_link(address, address == addresses[0] && !is_here, ours, settings));
        } else if !is_own(&address) {
            let confidence = match address.ip() {
                ip if is_link_local(ip) && address != addresses[0] => Confidence::Guess,
                ip if address == addresses[0] || ours.iter().any(|it| it.is_neighbour(ip)) => Confidence::Likely,
                _ => Confidence::Routed,
            };
            list.push(Candidate { address, own: false, confidence });
        }
    }
    // Those that only an interface which is ruled out leads to are the last resort.
    let is_ruled_out = |ip| {
        let mut ways = ours.iter().filter(|it| it.is_neighbour(ip)).peekable();
        ways.peek().is_some() && ways.all(|it| settings.rank_of(&it.name, it.ip).is_none())
    };
    list.sort_by_key(|candidate| !candidate.own && is_ruled_out(candidate.address.ip()));
    // A firewall may close the first of our own addresses even to ourselves.
    if let Some(&Candidate { address: first, own: true, .. }) = list.first().filter(|_| named) {
        let loopback = if first.is_ipv4() { IpAddr::V4(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
        let others = addresses.iter().copied().filter(|address| is_here && !needs_scope(address.ip()));
        let confidence = if is_here { Confidence::Guess } else { Confidence::Ambiguous };
        for address in std::iter::once(SocketAddr::new(loopback, first.port())).chain(others) {
            if list.iter().all(|known| known.address != address) {
                list.push(Candidate { address, own: true, confidence });
            }
        }
    }
    list
}

/// A link-local address does not say which of our interfaces leads to it, unless it has one of them as its scope.
/// Unless it is the peer's `best`, it may be that of a NIC which leads elsewhere.
fn on_each_link(address: SocketAddr, best: bool, ours: &[Interface], settings: &Settings) -> Vec<Candidate> {
    let SocketAddr::V6(v6) = address else { return Vec::new() };
    let mut links = allowed(ours.iter().filter(|it| needs_scope(it.ip)).cloned().collect(), settings);
    links.dedup_by_key(|it| it.index);
    let told = links.iter().any(|it| it.index == v6.scope_id());
    links.retain(|it| it.ip != address.ip() && (!told || it.index == v6.scope_id()));
    let confidence = if best && links.len() == 1 { Confidence::Likely } else { Confidence::Guess };
    let on = |link: &Interface| SocketAddrV6::new(*v6.ip(), v6.port(), 0, link.index).into();
    links.iter().take(SCOPES_MAX).map(|link| Candidate { address: on(link), own: false, confidence }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(addresses: &[&str], named: bool) -> Vec<String> {
        let ours = [("10.0.0.1", 24, 2), ("172.17.0.1", 16, 3), ("fe80::1", 64, 2), ("fe80::3", 64, 4)];
        let ours = ours.map(|(ip, prefix, index)| Interface::example(ip, prefix, index));
        let addresses: Vec<_> = addresses.iter().map(|text| text.parse().unwrap()).collect();
        let list = arrange(&addresses, named, &ours, &Settings::default());
        list.iter().map(|it| format!("{} {:?}", it.address, it.confidence)).collect()
    }

    #[test]
    fn a_remote_peer_is_not_judged_by_a_bridge_that_we_have_too() {
        assert_eq!(
            arranged(&["10.0.0.2:7", "10.5.0.2:7", "172.17.0.1:7"], true),
            ["172.17.0.1:7 Ambiguous", "10.0.0.2:7 Likely", "10.5.0.2:7 Routed", "127.0.0.1:7 Ambiguous"]
        );
    }

    #[test]
    fn only_a_named_peer_is_looked_for_on_loopback() {
        assert_eq!(arranged(&["10.0.0.1:7"], true), ["10.0.0.1:7 Likely", "127.0.0.1:7 Guess"]);
        assert_eq!(arranged(&["10.0.0.1:7"], false), ["10.0.0.1:7 Likely"]);
    }

    #[test]
    fn a_link_local_address_is_tried_on_each_link_unless_it_names_one() {
        assert_eq!(arranged(&["[fe80::2]:7"], true), ["[fe80::2%2]:7 Guess", "[fe80::2%4]:7 Guess"]);
        assert_eq!(arranged(&["[fe80::2%4]:7"], false), ["[fe80::2%4]:7 Likely"]);
        assert_eq!(arranged(&["10.0.0.2:7", "[fe80::2%4]:7"], true), ["10.0.0.2:7 Likely", "[fe80::2%4]:7 Guess"]);
    }

    #[test]
    fn the_address_that_worked_is_kept_first() {
        let ips = ["10.0.0.2", "10.5.0.2"].map(|text| text.parse().unwrap());
        let kept = learnt(7, &ips, true, Some(SocketAddr::new(ips[1], 40000)));
        assert_eq!(kept, [SocketAddr::new(ips[1], 7), SocketAddr::new(ips[0], 7)]);
    }
}
