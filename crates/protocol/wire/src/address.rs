//! The address of an endpoint, and its stored and printed forms.
//!
//! | Bytes | Content |
//! | --- | --- |
//! | 0 | `0xA0` plus the version |
//! | 1 | the form (top 2 bits), the number of IPv6 addresses (2 bits), the number of IPv4 addresses (4 bits) |
//! | 2 to 3 | the port |
//! | 4 to 19 | the incarnation, the identity or, for a plain address, the IPv6 scope |
//! | 20 to 55 | IPv4 addresses, then IPv6 addresses, then zeros |

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use selvedge_base::error::{Error, Result};
use sha2::{Digest, Sha256};

use crate::VERSION;

/// The length of every address.
pub const ADDRESS_LEN: usize = 56;
const MARK: u8 = 0xA0;
const HOSTS_AT: usize = 20;
const SCHEME: &str = "selvedge://";

/// The secret random number of one endpoint. Knowing it is the right to connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Incarnation(pub u128);

/// The public name of one endpoint: a hash of its incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Identity(pub u64);

impl Incarnation {
    /// The name under which others know the endpoint.
    pub fn identity(self) -> Identity {
        let hash = Sha256::new().chain_update("selvedge identity").chain_update(self.0.to_le_bytes()).finalize();
        Identity(u64::from_le_bytes(std::array::from_fn(|at| hash[at])))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Plain,
    Full,
    Public,
}

/// Where an endpoint is. A full address names one endpoint for good; a plain one, whoever listens on a socket.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; ADDRESS_LEN]);

impl Address {
    /// The address of whoever listens on `socket`.
    pub fn plain(socket: SocketAddr) -> Self {
        let ip = socket.ip().to_canonical();
        let scope = match socket {
            SocketAddr::V6(v6) if ip.is_ipv6() => v6.scope_id(),
            _ => 0,
        };
        Self::build(Form::Plain, scope.into(), socket.port(), &[ip])
    }

    /// The address of one endpoint, with as many of `hosts` as fit, from the first. A second IPv6 address gets
    /// only the room that is left, since it would push out four of IPv4.
    pub fn full(incarnation: Incarnation, port: u16, hosts: &[IpAddr]) -> Self {
        Self::build(Form::Full, incarnation.0, port, hosts)
    }

    /// The same address without its secret. It reaches a peer that is linked already, or that admits anyone.
    pub fn public(&self) -> Self {
        let Some(identity) = self.identity() else { return *self };
        Self::build(Form::Public, identity.0.into(), self.port(), &self.hosts().collect::<Vec<_>>())
    }

    /// Reads the stored form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.first_chunk::<ADDRESS_LEN>().ok_or(Error::Invalid("the address is cut off"))?;
        if bytes[0] != MARK + VERSION {
            let ours = bytes[0] & 0xF0 == MARK;
            let cause = if ours { "the address is from another version of Selvedge" } else { "not a Selvedge address" };
            return Err(Error::Invalid(cause));
        }
        let address = Self(*bytes);
        let (v4, v6) = address.counts();
        let padded = bytes.get(HOSTS_AT + 4 * v4 + 16 * v6..).is_some_and(|rest| rest.iter().all(|&byte| byte == 0));
        // Peers are looked up by these bytes, so each has one spelling.
        let is_sound = || match address.form() {
            Form::Plain => address == Self::plain(address.socket_addr()),
            Form::Full => true,
            Form::Public => bytes[1] >> 6 == Form::Public as u8 && address.word() >> u64::BITS == 0,
        };
        if padded && is_sound() { Ok(address) } else { Err(Error::Invalid("the address is damaged")) }
    }

    /// The stored form.
    pub fn to_bytes(&self) -> [u8; ADDRESS_LEN] {
        self.0
    }

    /// Whether it is a plain socket address.
    pub fn is_plain(&self) -> bool {
        self.form() == Form::Plain
    }

    /// The secret of a full address.
    pub fn incarnation(&self) -> Option<Incarnation> {
        (self.form() == Form::Full).then(|| Incarnation(self.word()))
    }

    /// The endpoint that the address names, unless it is plain. For a full address this costs a hash.
    pub fn identity(&self) -> Option<Identity> {
        match self.form() {
            Form::Plain => None,
            Form::Full => Some(Incarnation(self.word()).identity()),
            Form::Public => Some(Identity(self.word() as u64)),
        }
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        u16::from_le_bytes([self.0[2], self.0[3]])
    }

    /// The IP addresses.
    pub fn hosts(&self) -> impl Iterator<Item = IpAddr> + '_ {
        let (v4, v6) = self.counts();
        let (short, long) = self.0[HOSTS_AT..].split_at(4 * v4);
        let short = short.as_chunks::<4>().0.iter().map(|&octets| IpAddr::from(octets));
        short.chain(long.as_chunks::<16>().0.iter().take(v6).map(|&octets| IpAddr::from(octets)))
    }

    /// The first IP address with the port.
    pub fn socket_addr(&self) -> SocketAddr {
        match self.hosts().next().unwrap_or(Ipv4Addr::LOCALHOST.into()) {
            IpAddr::V6(ip) if self.is_plain() => SocketAddrV6::new(ip, self.port(), 0, self.word() as u32).into(),
            ip => SocketAddr::new(ip, self.port()),
        }
    }

    fn build(form: Form, word: u128, port: u16, hosts: &[IpAddr]) -> Self {
        let (mut short, mut long) = (Vec::new(), Vec::new());
        let first_long = hosts.iter().find(|host| host.is_ipv6());
        let (early, late): (Vec<&IpAddr>, Vec<_>) =
            hosts.iter().partition(|host| host.is_ipv4() || Some(*host) == first_long);
        for host in early.into_iter().chain(late) {
            let room = ADDRESS_LEN - HOSTS_AT - short.len() - long.len();
            match host {
                IpAddr::V4(ip) if room >= 4 => short.extend(ip.octets()),
                IpAddr::V6(ip) if room >= 16 => long.extend(ip.octets()),
                _ => {}
            }
        }
        let mut bytes = [0; ADDRESS_LEN];
        bytes[0] = MARK + VERSION;
        bytes[1] = (form as u8) << 6 | ((long.len() / 16) as u8) << 4 | (short.len() / 4) as u8;
        bytes[2..4].copy_from_slice(&port.to_le_bytes());
        bytes[4..HOSTS_AT].copy_from_slice(&word.to_le_bytes());
        short.append(&mut long);
        bytes[HOSTS_AT..][..short.len()].copy_from_slice(&short);
        Self(bytes)
    }

    fn form(&self) -> Form {
        match self.0[1] >> 6 {
            0 => Form::Plain,
            1 => Form::Full,
            _ => Form::Public,
        }
    }

    fn counts(&self) -> (usize, usize) {
        (usize::from(self.0[1] & 0xF), usize::from(self.0[1] >> 4 & 3))
    }

    fn word(&self) -> u128 {
        u128::from_le_bytes(std::array::from_fn(|at| self.0[4 + at]))
    }
}

/// Prints `host:port` for a plain address, and otherwise `selvedge://` with the stored form in hexadecimal.
/// The text of a full address holds its secret: use `{:?}` in logs.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_plain() {
            return self.socket_addr().fmt(f);
        }
        let (v4, v6) = self.counts();
        f.write_str(SCHEME)?;
        self.0[..HOSTS_AT + 4 * v4 + 16 * v6].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Prints `host:port`, which tells no secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.socket_addr(), f)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        let Some(digits) = text.strip_prefix(SCHEME) else {
            let wrong = Error::Invalid("an address is IP:PORT, [IPv6]:PORT or selvedge://HEX");
            return text.parse().map(Self::plain).map_err(|_| wrong);
        };
        let damaged = Error::Invalid("the address is damaged");
        let digits: Vec<u32> = digits.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>().ok_or(damaged)?;
        let mut bytes = [0; ADDRESS_LEN];
        for (byte, pair) in bytes.iter_mut().zip(digits.chunks_exact(2)) {
            *byte = (pair[0] << 4 | pair[1]) as u8;
        }
        let address = Self::from_bytes(&bytes)?;
        let (v4, v6) = address.counts();
        if digits.len() == 2 * (HOSTS_AT + 4 * v4 + 16 * v6) { Ok(address) } else { Err(damaged) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn addresses_come_back_from_both_forms(secret: u128, port: u16, hosts: Vec<IpAddr>, socket: SocketAddr) {
            let full = Address::full(Incarnation(secret), port, &hosts);
            for address in [full, full.public(), Address::plain(socket)] {
                prop_assert_eq!(Address::from_bytes(&address.to_bytes()), Ok(address));
                prop_assert_eq!(format!(" {address}\n").to_uppercase().parse(), Ok(address));
            }
            prop_assert!(full.hosts().all(|host| hosts.contains(&host)));
            prop_assert!(hosts.first().is_none_or(|first| full.hosts().any(|host| host == *first)));
            prop_assert_eq!(full.public().identity(), full.identity());
            prop_assert!(full.public().incarnation().is_none());
        }

        #[test]
        fn any_bytes_are_refused_or_usable(counts: u8, rest in prop::collection::vec(any::<u8>(), 0..=54)) {
            let mut bytes = [vec![MARK + VERSION, counts], rest].concat();
            bytes.resize(ADDRESS_LEN, 0);
            if let Ok(address) = Address::from_bytes(&bytes) {
                prop_assert!(address.hosts().count() <= 9);
                prop_assert_eq!(address.socket_addr().port(), address.port());
            }
        }

        #[test]
        fn cut_text_is_refused(secret: u128, cut in 1usize..48) {
            let text = Address::full(Incarnation(secret), 7, &[Ipv4Addr::LOCALHOST.into()]).to_string();
            prop_assert!(text[..text.len() - cut].parse::<Address>().is_err());
        }
    }
}
