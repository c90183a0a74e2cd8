//! The forms in which C callers hold addresses (`fi_getinfo(3)`, "Addressing formats").

use std::ffi::{CStr, CString, c_char, c_void};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::{ptr, slice};

use crate::abi::*;
use selvedge_base::error::{Error, Result};
use selvedge_wire::{ADDRESS_LEN, Address};

const IN_LEN: usize = size_of::<libc::sockaddr_in>();
const IN6_LEN: usize = size_of::<libc::sockaddr_in6>();
const SOCKET_SCHEMES: [&str; 4] = ["fi_sockaddr", "fi_sockaddr_in", "fi_sockaddr_in6", "fi_sockaddr_ip"];

/// How a domain's addresses are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Our own 56 bytes, which name one endpoint for good: `FI_FORMAT_UNSPEC`.
    Full,
    /// A `sockaddr_in` or a `sockaddr_in6`, as its family says. Endpoints go by plain addresses.
    Socket,
    /// Text with a terminating zero: `FI_ADDR_STR`. Endpoints go by plain addresses.
    Text,
}

impl Format {
    /// The format that an `addr_format` names, if we have it.
    pub fn from_c(addr_format: u32) -> Option<Self> {
        match addr_format {
            FI_FORMAT_UNSPEC => Some(Self::Full),
            FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IP => Some(Self::Socket),
            FI_ADDR_STR => Some(Self::Text),
            _ => None,
        }
    }

    /// The bytes that a caller gets for `address`.
    pub fn encode(self, address: &Address) -> Vec<u8> {
        match self {
            Self::Full => address.to_bytes().to_vec(),
            Self::Socket => encode_socket(address.socket_addr()),
            Self::Text => [to_text(address).as_bytes(), &[0]].concat(),
        }
    }

    /// Reads the address at the start of `bytes`. Each binary format takes the other too, as their first bytes differ.
    pub fn decode(self, bytes: &[u8]) -> Result<Address> {
        match (self, socket_len(bytes)) {
            (Self::Text, _) => {
                let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
                from_text(str::from_utf8(text).map_err(|_| Error::Invalid("the address is not text"))?)
            }
            (_, Some(len)) => bytes.get(..len).map(decode_socket).ok_or(Error::Invalid("the address is cut off")),
            (Self::Full, None) => Address::from_bytes(bytes),
            (Self::Socket, None) if starts_as_ours(bytes) => Address::from_bytes(bytes),
            (Self::Socket, None) => Err(Error::Invalid("the address is neither IPv4 nor IPv6")),
        }
    }

    /// The length of the address at `at`, which is the step to the next in an array. For a socket address of an unknown
    /// family, it is that of IPv4.
    ///
    /// # Safety
    /// `at` points to an address in this format.
    pub unsafe fn len_at(self, at: *const c_void) -> usize {
        if self == Self::Text {
            // SAFETY: text ends with a zero.
            return unsafe { CStr::from_ptr(at.cast()) }.count_bytes() + 1;
        }
        // SAFETY: each binary form is longer than two bytes.
        let family = unsafe { slice::from_raw_parts(at.cast(), 2) };
        socket_len(family).unwrap_or(if self == Self::Full || starts_as_ours(family) { ADDRESS_LEN } else { IN_LEN })
    }

    /// Reads an address whose length the caller did not give.
    ///
    /// # Safety
    /// `at` is null, or points to an address in this format.
    pub unsafe fn read(self, at: *const c_void) -> Result<Address> {
        if at.is_null() {
            return Err(Error::Invalid("the address is null"));
        }
        // SAFETY: the caller's promise.
        self.decode(unsafe { slice::from_raw_parts(at.cast(), self.len_at(at)) })
    }
}

/// The text of an address, for `FI_ADDR_STR` and `fi_av_straddr`. That of a full address holds its secret.
pub fn to_text(address: &Address) -> String {
    match address.socket_addr() {
        _ if !address.is_plain() => address.to_string(),
        SocketAddr::V4(socket) => format!("fi_sockaddr_in://{socket}"),
        SocketAddr::V6(socket) => format!("fi_sockaddr_in6://{socket}"),
    }
}

/// Reads `selvedge://HEX`, or `fi_sockaddr://NODE:SERVICE` and its kin. Further fields and keys mean nothing to us.
pub fn from_text(text: &str) -> Result<Address> {
    let Some((_, rest)) = text.split_once("://").filter(|(scheme, _)| SOCKET_SCHEMES.contains(scheme)) else {
        return text.parse();
    };
    let place = rest.split(['/', '?']).next().unwrap_or_default();
    let (node, service) = match place.rsplit_once(':') {
        Some((node, service)) if !place.ends_with(']') => (node, service),
        _ => (place, ""),
    };
    let node = match node.trim_start_matches('[').trim_end_matches(']') {
        "" if text.starts_with("fi_sockaddr_in6") => "::",
        "" => "0.0.0.0",
        node => node,
    };
    let found = lookup(Some(node), Some(service).filter(|service| !service.is_empty()), 0)?;
    Ok(Address::plain(found[0]))
}

/// The addresses, at least one, that a node and a service name. IPv4 comes first. The node may be an address as text.
/// Of `flags`, `FI_NUMERICHOST` forbids asking a name server, and `FI_SOURCE` turns a missing node into the wildcard
/// instead of the loopback address.
pub fn resolve(node: Option<&str>, service: Option<&str>, flags: u64) -> Result<Vec<Address>> {
    match (node, service) {
        (Some(text), None) if text.contains("://") => Ok(vec![from_text(text)?]),
        (Some(text), Some(_)) if text.contains("://") => Err(Error::Invalid("an address as text takes no service")),
        _ => Ok(lookup(node, service, flags)?.into_iter().map(Address::plain).collect()),
    }
}

fn lookup(node: Option<&str>, service: Option<&str>, flags: u64) -> Result<Vec<SocketAddr>> {
    let unknown = Error::Invalid("the node or the service is unknown");
    // The C library would take a number above 65535 and drop its high bits.
    if service.is_some_and(|text| text.parse::<i128>().is_ok() && text.parse::<u16>().is_err()) {
        return Err(Error::Invalid("the port is out of range"));
    }
    let to_c = |text: Option<&str>| text.map(CString::new).transpose().map_err(|_| unknown);
    let (node, service) = (to_c(node)?, to_c(service)?);
    let pointer = |text: &Option<CString>| text.as_deref().map_or(ptr::null::<c_char>(), CStr::as_ptr);

    // SAFETY: all zeros is an empty `addrinfo`.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_socktype = libc::SOCK_STREAM;
    hints.ai_flags = if flags & FI_NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 }
        | if flags & FI_SOURCE != 0 { libc::AI_PASSIVE } else { 0 };
    if cfg!(any(test, fuzzing)) {
        // A name that a fuzzer has made up must not reach a name server.
        hints.ai_flags |= libc::AI_NUMERICHOST | libc::AI_NUMERICSERV;
    }
    let (mut list, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: the strings outlive the call, and the list is read before it is freed.
    unsafe {
        if libc::getaddrinfo(pointer(&node), pointer(&service), &hints, &mut list) != 0 {
            return Err(unknown);
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()) {
            let socket = Format::Socket.read(entry.ai_addr.cast()).map(|address| address.socket_addr());
            found.extend(socket.ok().filter(|socket| !found.contains(socket)));
        }
        libc::freeaddrinfo(list);
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    if found.is_empty() { Err(unknown) } else { Ok(found) }
}

/// Whether `bytes` starts with the mark that all our own addresses have.
fn starts_as_ours(bytes: &[u8]) -> bool {
    bytes.first() == Address::plain(SocketAddr::from(([0; 4], 0))).to_bytes().first()
}

/// The length of the socket address that starts with `bytes`, if it is IPv4 or IPv6.
fn socket_len(bytes: &[u8]) -> Option<usize> {
    match libc::sa_family_t::from_ne_bytes(*bytes.first_chunk()?).into() {
        libc::AF_INET => Some(IN_LEN),
        libc::AF_INET6 => Some(IN6_LEN),
        _ => None,
    }
}

fn encode_socket(socket: SocketAddr) -> Vec<u8> {
    let stored = socket2::SockAddr::from(socket);
    // SAFETY: a `SockAddr` holds `len` initialised bytes.
    unsafe { slice::from_raw_parts(stored.as_ptr().cast(), stored.len() as usize) }.to_vec()
}

/// `bytes` is exactly one `sockaddr_in` or `sockaddr_in6`.
fn decode_socket(bytes: &[u8]) -> Address {
    fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
        std::array::from_fn(|index| bytes[at + index])
    }
    let port = u16::from_be_bytes(field(bytes, 2));
    Address::plain(match bytes.len() {
        IN_LEN => SocketAddr::new(IpAddr::from(field::<4>(bytes, 4)), port),
        _ => SocketAddrV6::new(field::<16>(bytes, 8).into(), port, 0, u32::from_ne_bytes(field(bytes, 24))).into(),
    })
}
