//! Where an endpoint is.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use crate::{Error, Result};

/// Where an endpoint is.
///
/// A full address, from [`Endpoint::address`](crate::Endpoint::address), names one endpoint for good and prints as
/// `selvedge://HEX`. Knowing it is the right to connect, so keep it from strangers; `{:?}` hides the secret part.
/// A plain address, `IP:PORT`, names whoever listens there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) selvedge_worker::Address);

impl Address {
    /// The length of the stored form.
    pub const LEN: usize = selvedge_worker::ADDRESS_LEN;

    /// The stored form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.to_bytes()
    }

    /// Reads the stored form from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        selvedge_worker::Address::from_bytes(bytes).map(Self)
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self(selvedge_worker::Address::plain(socket))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, out)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.0, out)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self)
    }
}

crate::serde_as_text!(Address);

/// What can name an endpoint: an [`Address`], its text, a socket address, or `host:port`.
pub trait ToAddress {
    /// The address. For a host name this asks the system's resolver, which may block.
    fn to_address(&self) -> Result<Address>;
}

impl ToAddress for Address {
    fn to_address(&self) -> Result<Address> {
        Ok(*self)
    }
}

impl ToAddress for SocketAddr {
    fn to_address(&self) -> Result<Address> {
        Ok((*self).into())
    }
}

impl ToAddress for str {
    fn to_address(&self) -> Result<Address> {
        if self.contains("://") { self.parse() } else { look_up(self.trim()).map(Address::from) }
    }
}

impl ToAddress for String {
    fn to_address(&self) -> Result<Address> {
        self.as_str().to_address()
    }
}

impl<T: ToAddress + ?Sized> ToAddress for &T {
    fn to_address(&self) -> Result<Address> {
        T::to_address(self)
    }
}

/// Prefers IPv4, so that a server and its clients make the same choice for a name with both kinds of address.
pub(crate) fn look_up(name: impl ToSocketAddrs) -> Result<SocketAddr> {
    const UNKNOWN: Error = Error::Unreachable("the host name does not resolve");
    match name.to_socket_addrs() {
        Ok(found) => found.min_by_key(SocketAddr::is_ipv6).ok_or(UNKNOWN),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            Err(Error::Invalid("an address is HOST:PORT, [IPv6]:PORT or selvedge://HEX"))
        }
        Err(_) => Err(UNKNOWN),
    }
}
