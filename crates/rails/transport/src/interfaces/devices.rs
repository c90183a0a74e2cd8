//! What the kernel knows of each network device, beyond its addresses.
//!
//! It asks by `rtnetlink(7)`, since `/sys` may show another network namespace than ours.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader};

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use selvedge_base::system::process::Descriptor;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A router may have a million routes. The default ones come first for IPv4.
const ROUTES_MAX: usize = 4096;

#[derive(Default)]
pub struct Device {
    pub up: bool,
    pub adapter: bool,
    /// Such as `veth` or `bridge`. A NIC has none.
    pub kind: String,
    /// The bridge or bond of which it is a port.
    pub master: Option<u32>,
    /// Whether its other end is in another network namespace.
    pub leaves_namespace: bool,
}

/// `nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    len: u32,
    kind: u16,
    flags: u16,
    _sequence_and_sender: [u32; 2],
}

/// `ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    _family_and_type: u32,
    index: u32,
    flags: u32,
    _change: u32,
}

/// Every device, by its index.
pub fn all() -> io::Result<HashMap<u32, Device>> {
    let open = || net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
    let socket = Descriptor::open(open)?;
    let request = MessageHeader {
        len: (size_of::<MessageHeader>() + size_of::<LinkHeader>()) as u32,
        kind: libc::RTM_GETLINK,
        flags: (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
        ..MessageHeader::default()
    };
    net::send(&socket, &[request.as_bytes(), LinkHeader::default().as_bytes()].concat(), SendFlags::empty())?;
    let (mut devices, mut buffer) = (HashMap::new(), vec![0; 32 << 10]);
    loop {
        let (len, _) = io::retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..len];
        while let Ok((header, _)) = MessageHeader::read_from_prefix(rest) {
            if header.kind != libc::RTM_NEWLINK {
                return Ok(devices);
            }
            let body = rest.get(size_of::<MessageHeader>()..header.len as usize).ok_or(Errno::PROTO)?;
            devices.extend(parse(body));
            rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn parse(body: &[u8]) -> Option<(u32, Device)> {
    let (link, rest) = LinkHeader::read_from_prefix(body).ok()?;
    let has = |flag: i32| link.flags & flag as u32 != 0;
    let mut device = Device { up: has(libc::IFF_UP), adapter: has(libc::IFF_LOWER_UP), ..Device::default() };
    for (kind, value) in attributes(rest) {
        match kind {
            libc::IFLA_MASTER => device.master = u32::read_from_bytes(value).ok(),
            libc::IFLA_LINK_NETNSID => device.leaves_namespace = true,
            libc::IFLA_LINKINFO => {
                let name = attributes(value).find(|(kind, _)| *kind == libc::IFLA_INFO_KIND).unwrap_or_default().1;
                device.kind = String::from_utf8_lossy(name).trim_end_matches('\0').into();
            }
            _ => {}
        }
    }
    Some((link.index, device))
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(bytes).ok()?;
        let value = bytes.get(4..len.into())?;
        bytes = bytes.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
        Some((kind & libc::NLA_TYPE_MASK as u16, value))
    })
}

/// The speed that a device states, in Mb/s. Only `/sys` has it, so one of the same name but another index has none.
pub fn speed(name: &str, index: u32) -> Option<u32> {
    let number =
        |file| std::fs::read_to_string(format!("/sys/class/net/{name}/{file}")).ok()?.trim().parse::<u32>().ok();
    number("speed").filter(|&speed| speed > 0 && speed < u32::MAX && number("ifindex").is_none_or(|it| it == index))
}

/// The names of the devices behind which some route has a gateway.
pub fn with_gateways() -> HashSet<String> {
    let mut names = HashSet::new();
    for (table, name_column, flags_column) in [("route", 0, 3), ("ipv6_route", 9, 8)] {
        let Ok(file) = File::open(format!("/proc/thread-self/net/{table}")) else { continue };
        for line in BufReader::new(file).lines().take(ROUTES_MAX).map_while(Result::ok) {
            let columns: Vec<_> = line.split_whitespace().collect();
            let flags = columns.get(flags_column).and_then(|flags| u32::from_str_radix(flags, 16).ok());
            if flags.is_some_and(|flags| flags & u32::from(libc::RTF_GATEWAY) != 0) {
                names.extend(columns.get(name_column).map(|&name| name.to_owned()));
            }
        }
    }
    names
}
