//! An address that is taken, in any of its forms, comes back the same from each.

use std::net::SocketAddr;

use selvedge_test_kit::Harness;
use selvedge_wire::{ADDRESS_LEN, Address, Incarnation};

use super::address::Format;

pub const ADDRESSES: Harness = Harness { run, samples };
const FORMATS: [Format; 3] = [Format::Full, Format::Socket, Format::Text];

fn samples() -> Vec<Vec<u8>> {
    let sockets: [SocketAddr; 2] = ["10.0.0.1:7", "[fe80::1%2]:7"].map(|text| text.parse().unwrap());
    let full = Address::full(Incarnation(u128::MAX / 7), 7, &sockets.map(|socket| socket.ip()));
    let addresses = [full, full.public()].into_iter().chain(sockets.map(Address::plain));
    let texts = ["fi_sockaddr://10.0.0.1:7/a?b", "fi_sockaddr_in6://:7", " [::ffff:10.0.0.1]:7 "].map(Vec::from);
    addresses.flat_map(|address| FORMATS.map(|format| format.encode(&address))).chain(texts).collect()
}

fn run(bytes: &[u8]) {
    for format in FORMATS {
        let Ok(address) = format.decode(bytes) else { continue };
        check(address);
        let ended = [bytes, &[0]].concat();
        // SAFETY: it holds an address in this format, and text ends at the zero if not before.
        assert_eq!(unsafe { format.read(ended.as_ptr().cast()) }, Ok(address));
    }
}

/// Peers are looked up by their addresses' bytes, so each must have one spelling.
fn check(address: Address) {
    assert!(address.hosts().count() <= 9 && address.socket_addr().port() == address.port());
    let public = address.public();
    assert!(public.identity() == address.identity() && public.incarnation().is_none());
    assert!(public.hosts().eq(address.hosts()) && public.public() == public);
    let stored: [u8; ADDRESS_LEN] = address.to_bytes();
    assert_eq!(address.to_string().parse().map(|it: Address| it.to_bytes()), Ok(stored));
    for format in FORMATS.into_iter().filter(|&format| format != Format::Socket || address.is_plain()) {
        assert_eq!(format.decode(&format.encode(&address)).map(|it| it.to_bytes()), Ok(stored), "as {format:?}");
    }
}

#[test]
fn seeded_inputs() {
    ADDRESSES.check(5000);
}
