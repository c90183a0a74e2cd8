//! Pairs our interfaces with a peer's, so that each NIC on either side has a way of its own.

use std::net::IpAddr;

use crate::Interface;
use crate::interfaces::Advert;
use crate::tcp::Ends;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub ends: Ends,
    /// The lower of the speeds that its interfaces state, in Mb/s.
    pub speed: Option<u32>,
}

/// The pair that is in use as `first`, and then the others that are worth a try, the fastest first.
/// `source` says from which of our addresses the kernel would reach one that is in none of our networks.
pub fn choose(
    ours: &[Interface],
    theirs: &[Advert],
    first: Ends,
    source: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Pair> {
    let pair = |ends: Ends| {
        let our_speed = ours.iter().find(|it| it.ip == ends.0).and_then(|it| it.speed);
        let their_speed = theirs.iter().find(|it| it.ip == ends.1).and_then(|it| it.speed);
        Pair { ends, speed: our_speed.into_iter().chain(their_speed).min() }
    };
    let mut ways: Vec<(&Interface, &Advert)> = Vec::new();
    for advert in theirs.iter().filter(|it| it.nic.is_some() && ours.iter().all(|own| own.ip != it.ip)) {
        let routed = if ours.iter().any(|it| it.is_neighbour(advert.ip)) { None } else { source(advert.ip) };
        let leads_there = |it: &&Interface| it.nic().is_some() && (it.is_neighbour(advert.ip) || routed == Some(it.ip));
        ways.extend(ours.iter().filter(leads_there).map(|interface| (interface, advert)));
    }
    ways.sort_by_key(|(ours, theirs)| {
        (std::cmp::Reverse(pair((ours.ip, theirs.ip)).speed), !ours.is_neighbour(theirs.ip))
    });
    let mut pairs = vec![pair(first)];
    let mut our_nics = Vec::from_iter(ours.iter().find(|it| it.ip == first.0).map(Interface::nic));
    let mut their_nics = Vec::from_iter(theirs.iter().find(|it| it.ip == first.1).map(|it| it.nic));
    // A NIC that is left over may share the other side's, but only within a network: a route may lead anywhere.
    for shares in [false, true] {
        for &(ours, theirs) in &ways {
            let is_new = [!our_nics.contains(&ours.nic()), !their_nics.contains(&theirs.nic)];
            if is_new == [true; 2] || shares && is_new.contains(&true) && ours.is_neighbour(theirs.ip) {
                our_nics.push(ours.nic());
                their_nics.push(theirs.nic);
                pairs.push(pair((ours.ip, theirs.ip)));
            }
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each address comes with the number of its NIC. The first two are in use.
    fn chosen(ours: &[(&str, u32)], theirs: &[(&str, u32)]) -> Vec<String> {
        let interface = |&(ip, nic): &(&str, u32)| Interface::example(ip, 24, nic);
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (ours.iter().map(interface).collect(), theirs.iter().map(|it| interface(it).advert()).collect());
        let pairs = choose(&ours, &theirs, (ours[0].ip, theirs[0].ip), |_| ours.last().map(|it| it.ip));
        pairs[1..].iter().map(|pair| format!("{}>{}", pair.ends.0, pair.ends.1)).collect()
    }

    #[test]
    fn each_network_is_a_pair_and_a_nic_with_two_addresses_counts_once() {
        let ours = [("10.0.0.1", 2), ("10.0.1.1", 3), ("fd00::1", 3), ("172.17.0.1", 4)];
        let theirs = [("10.0.0.2", 7), ("10.0.1.2", 8), ("fd00::2", 8), ("172.17.0.1", 9)];
        assert_eq!(chosen(&ours, &theirs), ["10.0.1.1>10.0.1.2"]);
    }

    #[test]
    fn nics_in_one_network_are_paired_off_and_those_left_over_share() {
        let ours = [("10.0.0.1", 2), ("10.0.0.2", 3), ("10.0.0.3", 4)];
        assert_eq!(chosen(&ours, &[("10.0.0.8", 2), ("10.0.0.9", 3)]), ["10.0.0.2>10.0.0.9", "10.0.0.3>10.0.0.8"]);
    }

    #[test]
    fn a_routed_address_counts_only_if_both_nics_are_free() {
        let theirs = [("10.0.0.2", 2), ("10.8.0.2", 3)];
        assert_eq!(chosen(&[("10.0.0.1", 2), ("10.9.0.1", 3)], &theirs), ["10.9.0.1>10.8.0.2"]);
        assert_eq!(chosen(&[("10.0.0.1", 2)], &theirs), [""; 0]);
    }
}
