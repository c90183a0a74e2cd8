//! Where endpoints may be opened: the fabrics, domains and addresses that a request allows.
//!
//! A domain is one network interface, in a fabric named after its subnet. The domain and fabric `selvedge` are all
//! interfaces at once.

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::abi::*;
use selvedge_wire::{ADDRESS_LEN, Address};
use selvedge_worker::Interface;

use crate::discovery::address::{self, Format};
use crate::discovery::attributes::{Declined, Offered};
use crate::discovery::{Info, Request, names};

const EVERYWHERE: &str = "selvedge";

/// The addresses of a request, from its node and service or from its hints. Each list holds alternatives.
pub(crate) struct Ends {
    sources: Vec<Address>,
    destinations: Vec<Address>,
    /// Whether the caller spoke in socket addresses.
    plain: bool,
}

/// One entry's share of the addressing.
pub(crate) struct Addressing {
    fabric: String,
    domain: String,
    source: SocketAddr,
    destination: Option<Address>,
}

impl Ends {
    pub(crate) fn of(request: &Request, hints: &Info) -> Offered<Self> {
        let format = Format::from_c(hints.addr_format)
            .ok_or_else(|| Declined(format!("addr_format is {}", names::member(hints.addr_format, ADDRESS_FORMATS))))?;
        let mut plain = false;
        let mut hinted = |name: &str, bytes: &Option<Vec<u8>>| match bytes {
            None => Ok(Vec::new()),
            Some(bytes) => {
                plain |= bytes.len() < ADDRESS_LEN;
                format.decode(bytes).map(|address| vec![address]).map_err(|error| Declined(format!("{name}: {error}")))
            }
        };
        let Request { node, service, flags, .. } = *request;
        if node.is_none() && service.is_none() {
            let (sources, destinations) =
                (hinted("src_addr", &hints.src_addr)?, hinted("dest_addr", &hints.dest_addr)?);
            return Ok(Self { sources, destinations, plain });
        }
        let named = address::resolve(node, service, flags)
            .map_err(|error| Declined(format!("node {node:?}, service {service:?}: {error}")))?;
        let plain = named[0].is_plain();
        Ok(match flags & FI_SOURCE {
            0 => Self { sources: hinted("src_addr", &hints.src_addr)?, destinations: named, plain },
            _ => Self { sources: named, destinations: hinted("dest_addr", &hints.dest_addr)?, plain },
        })
    }

    /// Completes `info` once for each place that fits, best first.
    pub(crate) fn place(&self, info: &Info, hints: &Info, interfaces: &[Interface]) -> Offered<Vec<Info>> {
        let full = hints.addr_format == FI_FORMAT_UNSPEC && !self.plain && info.ep.r#type != FI_EP_MSG;
        let named =
            |hint: &Option<CString>, name: &str| hint.as_ref().is_none_or(|it| it.as_bytes() == name.as_bytes());
        let mut places: Vec<Addressing> = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .filter(|any: &IpAddr| hints.addr_format != if any.is_ipv4() { FI_SOCKADDR_IN6 } else { FI_SOCKADDR_IN })
            .flat_map(|any| self.places(any, full, interfaces))
            .filter(|place| named(&hints.fabric_name, &place.fabric) && named(&hints.domain_name, &place.domain))
            .collect();
        if full {
            // MPIs spread their ranks over the entries of a list, and one entry serves every interface.
            places.truncate(1);
        } else {
            // With a destination, the route to it has decided the order already.
            places.sort_by_key(|place| {
                let last_resort = place.domain == EVERYWHERE && place.source.port() == 0;
                let rank = interfaces.iter().position(|interface| interface.ip == place.source.ip());
                (last_resort, rank.filter(|_| place.destination.is_none()))
            });
        }
        if places.is_empty() {
            let Info { fabric_name, domain_name, .. } = hints;
            let Self { sources, destinations, .. } = self;
            return Err(Declined(format!(
                "no interface fits fabric {fabric_name:?}, domain {domain_name:?}, source {sources:?} and destination \
                 {destinations:?} in the format {}",
                names::member(hints.addr_format, ADDRESS_FORMATS)
            )));
        }
        Ok(places.into_iter().map(|place| place.complete(info.clone(), hints.addr_format, full)).collect())
    }

    /// The places in the family of `any`, which is its wildcard.
    fn places(&self, any: IpAddr, full: bool, interfaces: &[Interface]) -> Vec<Addressing> {
        let in_family = |ip: IpAddr| ip.is_ipv4() == any.is_ipv4();
        let pick = |list: &[Address]| list.iter().copied().find(|address| in_family(address.socket_addr().ip()));
        let (source, destination) = (pick(&self.sources), pick(&self.destinations));
        if source.is_none() && !self.sources.is_empty() || destination.is_none() && !self.destinations.is_empty() {
            return Vec::new();
        }
        let source = source.map_or(SocketAddr::new(any, 0), |address| address.socket_addr());
        let on = |interface: &Interface, source| Addressing {
            fabric: format!("{}/{}", subnet(interface.ip, interface.prefix), interface.prefix),
            domain: interface.name.clone(),
            source,
            destination,
        };
        let mut usable: Vec<_> = interfaces.iter().filter(|interface| in_family(interface.ip)).collect();
        if !source.ip().is_unspecified() {
            let owns =
                |interface: &&Interface| interface.ip == source.ip() || interface.loopback && source.ip().is_loopback();
            return usable.into_iter().find(owns).map(|interface| on(interface, source)).into_iter().collect();
        }
        if usable.is_empty() && !(full && any.is_ipv4()) {
            return Vec::new();
        }
        let routed = destination.and_then(|address| route_to(address.socket_addr()));
        usable.sort_by_key(|interface| Some(interface.ip) != routed);
        let everywhere = Addressing { fabric: EVERYWHERE.into(), domain: EVERYWHERE.into(), source, destination };
        let each = usable.into_iter().map(|interface| on(interface, SocketAddr::new(interface.ip, source.port())));
        std::iter::once(everywhere).chain(each).collect()
    }
}

impl Addressing {
    fn complete(self, info: Info, asked: u32, full: bool) -> Info {
        let (addr_format, format) = match asked {
            _ if full => (FI_FORMAT_UNSPEC, Format::Full),
            FI_ADDR_STR => (asked, Format::Text),
            FI_SOCKADDR_IP => (asked, Format::Socket),
            _ if self.source.is_ipv4() => (FI_SOCKADDR_IN, Format::Socket),
            _ => (FI_SOCKADDR_IN6, Format::Socket),
        };
        Info {
            addr_format,
            src_addr: Some(format.encode(&Address::plain(self.source))),
            dest_addr: self.destination.map(|address| format.encode(&address)),
            fabric_name: CString::new(self.fabric).ok(),
            domain_name: CString::new(self.domain).ok(),
            ..info
        }
    }
}

/// The local address from which the kernel would reach `peer`. Connecting a UDP socket sends nothing.
fn route_to(mut peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    peer.set_port(peer.port().max(1));
    let probe = UdpSocket::bind((any, 0)).ok()?;
    probe.connect(peer).and_then(|()| probe.local_addr()).ok().map(|local| local.ip())
}

fn subnet(ip: IpAddr, prefix: u8) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => Ipv4Addr::from(ip.to_bits() & !u32::MAX.unbounded_shr(prefix.into())).into(),
        IpAddr::V6(ip) => Ipv6Addr::from(ip.to_bits() & !u128::MAX.unbounded_shr(prefix.into())).into(),
    }
}
