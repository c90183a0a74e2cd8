//! The messages of the handshake.

use std::mem::offset_of;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use hmac::{Hmac, Mac};
use rustix::io::Errno;
use selvedge_base::error::Error;
use selvedge_base::system::process::Descriptor;
use selvedge_wire::{ADDRESS_LEN, Incarnation, VERSION};
use sha2::Sha256;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Socket;
use crate::interfaces::Advert;

/// The most bytes that may come with a connection's request, acceptance or rejection.
pub const CONNECT_DATA_MAX: usize = 1024;
/// The most IP addresses that a port tells its peers.
pub const ADDRESSES_MAX: usize = 64;
const MAGIC: [u8; 8] = *b"SELVEDGE";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Hello = 1,
    Challenge,
    Commit,
    Welcome,
    Refusal,
}

/// An IP address of either family.
type WireIp = [u8; 16];

/// A socket address, without an IPv6 scope, which means nothing to another host.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireSocket {
    ip: WireIp,
    port: u16,
}

/// Zero stands for what it lacks.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireAdvert {
    ip: WireIp,
    nic: u32,
    speed: u32,
}

impl From<&Advert> for WireAdvert {
    fn from(advert: &Advert) -> Self {
        Self { ip: to_wire(advert.ip), nic: advert.nic.unwrap_or(0), speed: advert.speed.unwrap_or(0) }
    }
}

impl From<WireAdvert> for Advert {
    fn from(WireAdvert { ip, nic, speed }: WireAdvert) -> Self {
        Self { ip: from_wire(ip), nic: (nic > 0).then_some(nic), speed: (speed > 0).then_some(speed) }
    }
}

fn to_wire(ip: IpAddr) -> WireIp {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn from_wire(ip: WireIp) -> IpAddr {
    Ipv6Addr::from(ip).to_canonical()
}

impl From<SocketAddr> for WireSocket {
    fn from(socket: SocketAddr) -> Self {
        Self { ip: to_wire(socket.ip()), port: socket.port() }
    }
}

impl From<WireSocket> for SocketAddr {
    fn from(socket: WireSocket) -> Self {
        Self::new(from_wire(socket.ip), socket.port)
    }
}

/// Every message starts with this, and goes on with data and IP addresses. Each step fills in what it knows.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    version: u8,
    step: u8,
    refusal: u8,
    pub flags: u8,
    pub paths: u8,
    /// The bit of the sender's doorbell that the other side is to ring.
    pub bell: u8,
    data_len: u16,
    pub identity: u64,
    /// The identity that the dialler wants, or zero.
    pub wanted: u64,
    /// The name of the link that is resumed.
    pub link: u64,
    /// From the leader, the number of the new rail. From the other end, that of the last which it had.
    /// For a new link, the serial of the sender's claim, if it has one.
    pub rail: u64,
    pub ring_slots: u32,
    /// How long the sender lets a rail be silent.
    pub timeout_s: u32,
    address_count: u32,
    /// The dialler's end and the acceptor's, which a local socket cannot tell.
    pub ends: [WireSocket; 2],
    pub nonce: [u8; 16],
    pub proof: [u8; 32],
    pub address: [u8; ADDRESS_LEN],
}

pub struct Message {
    pub header: Header,
    pub data: Vec<u8>,
    /// Every IP address of the sender's port, best first.
    pub adverts: Vec<Advert>,
    pub descriptors: Vec<Descriptor>,
}

/// Why an acceptor says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Stranger,
    Version,
    SomebodyElse,
    Private,
    WrongSecret,
    WrongKind,
    NoPath,
    Exhausted,
    Rejected,
    Linked,
    Closing,
    Forgotten,
}

/// Why a handshake stopped.
#[derive(Debug)]
pub enum Stop {
    Socket(Errno),
    /// The other side said no.
    Refused(Refusal, Vec<u8>),
    /// We say no.
    Refusing(Refusal),
    Failed(Error),
}

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Self::Socket(error)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Refusal {
    const ALL: [Self; 12] = {
        use Refusal::*;
        [
            Stranger,
            Version,
            SomebodyElse,
            Private,
            WrongSecret,
            WrongKind,
            NoPath,
            Exhausted,
            Rejected,
            Linked,
            Closing,
            Forgotten,
        ]
    };

    pub const fn cause(self) -> &'static str {
        match self {
            Self::Stranger => "the other side does not speak Selvedge, which both ends must run",
            Self::Version => "the two sides run different versions of Selvedge",
            Self::SomebodyElse => "the endpoint has gone, and another has its port",
            Self::Private => "the endpoint admits only those who have its full address",
            Self::WrongSecret => "the two sides have different keys",
            Self::WrongKind => "one side wants a connection, and the other is not connected",
            Self::NoPath => "SELVEDGE_TRANSPORTS leaves the two sides no common path that both have a device for",
            Self::Exhausted => "the accepting side is out of descriptors or memory",
            Self::Rejected => "the connection was rejected",
            Self::Linked => "the two sides still have an older link",
            Self::Closing => "the endpoint is closing",
            Self::Forgotten => "the other side has no such link",
        }
    }

    /// Tells the other side, if its socket takes that at once.
    pub fn send(self, socket: &Socket, data: &[u8]) {
        _ = socket.send(&Message::new(Header { refusal: self as u8, ..Header::new(Step::Refusal) }, data).encode());
    }
}

impl Header {
    /// The dialler wants a connection of its own, from a listener.
    pub const CONNECTION: u8 = 1;
    /// The dialler knows the acceptor's incarnation.
    pub const INVITED: u8 = 2;
    /// The sender listens on every address of its host.
    pub const EVERYWHERE: u8 = 4;
    /// The sender allows direct copies.
    pub const DIRECT: u8 = 16;
    /// The dialler wants another rail for a link, and whether it leads that.
    pub const RESUME: u8 = 32;
    pub const LEADS: u8 = 64;
    /// It wants only a further socket for the rail that the link has.
    pub const JOIN: u8 = 128;

    pub fn new(step: Step) -> Self {
        Self { magic: MAGIC, version: VERSION, step: step as u8, ..Self::new_zeroed() }
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

impl Message {
    /// It takes as much of `data` as may go.
    pub fn new(header: Header, data: &[u8]) -> Self {
        let data = data[..data.len().min(CONNECT_DATA_MAX)].to_vec();
        Self { header, data, adverts: Vec::new(), descriptors: Vec::new() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let addresses: Vec<_> = self.adverts.iter().take(ADDRESSES_MAX).map(WireAdvert::from).collect();
        let header = Header { data_len: self.data.len() as u16, address_count: addresses.len() as u32, ..self.header };
        [header.as_bytes(), &self.data, addresses.as_bytes()].concat()
    }

    pub async fn send(&self, socket: &Socket, descriptors: &[BorrowedFd<'_>]) -> Result<(), Stop> {
        Ok(socket.send_all(&self.encode(), descriptors).await?)
    }

    /// The length of the message that starts with `bytes`, as far as they tell. Junk is refused at its first byte.
    fn expected_len(bytes: &[u8]) -> Result<usize, Refusal> {
        if bytes.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
            return Err(Refusal::Stranger);
        } else if bytes.get(MAGIC.len()).is_some_and(|&version| version != VERSION) {
            return Err(Refusal::Version);
        }
        let Ok((header, _)) = Header::read_from_prefix(bytes) else { return Ok(size_of::<Header>()) };
        let (data_len, addresses) = (usize::from(header.data_len), header.address_count as usize);
        if data_len > CONNECT_DATA_MAX || addresses > ADDRESSES_MAX {
            return Err(Refusal::Stranger);
        }
        Ok(size_of::<Header>() + data_len + addresses * size_of::<WireAdvert>())
    }

    /// Reads one message, and no byte beyond it.
    pub async fn receive(socket: &Socket, step: Step) -> Result<Self, Stop> {
        let (mut bytes, mut filled, mut descriptors) = (Vec::new(), 0, Vec::new());
        loop {
            bytes.resize(Self::expected_len(&bytes[..filled]).map_err(Stop::Refusing)?, 0);
            if filled == bytes.len() {
                break;
            }
            filled += socket.receive_some(&mut bytes[filled..], &mut descriptors).await?;
        }
        let (header, rest) = Header::read_from_prefix(&bytes).map_err(|_| Stop::Refusing(Refusal::Stranger))?;
        let (data, addresses) = rest.split_at(header.data_len.into());
        let addresses = addresses.chunks(size_of::<WireAdvert>()).flat_map(WireAdvert::read_from_bytes);
        let adverts = addresses.map(Advert::from).collect();
        match Refusal::ALL.get(usize::from(header.refusal)) {
            _ if header.step == step as u8 => Ok(Self { header, data: data.to_vec(), adverts, descriptors }),
            Some(&refusal) if header.step == Step::Refusal as u8 => Err(Stop::Refused(refusal, data.to_vec())),
            _ => Err(Stop::Refusing(Refusal::Stranger)),
        }
    }
}

/// Proves the secret for one handshake, without showing it.
pub struct Prover(Hmac<Sha256>);

impl Prover {
    pub fn new(incarnation: Option<Incarnation>, key: &[u8], hello: &Header, challenge: &Header) -> Self {
        let secret = [&incarnation.map_or([0; 16], |it| it.0.to_le_bytes()), key, &key.len().to_le_bytes()].concat();
        let mac = Hmac::new_from_slice(&secret).expect("HMAC takes keys of any length");
        Self(mac.chain_update(hello.as_bytes()).chain_update(challenge.as_bytes()))
    }

    fn over(&self, message: &Message) -> Hmac<Sha256> {
        let mut bytes = message.encode();
        bytes[offset_of!(Header, proof)..][..size_of_val(&message.header.proof)].fill(0);
        self.0.clone().chain_update(bytes)
    }

    /// Bytes that only the two sides of this handshake know.
    pub fn derive(&self, purpose: &[u8]) -> [u8; 32] {
        self.0.clone().chain_update(purpose).finalize().into_bytes().into()
    }

    pub fn sign(&self, mut message: Message) -> Message {
        message.header.proof = self.over(&message).finalize().into_bytes().into();
        message
    }

    pub fn verify(&self, message: &Message) -> Result<(), Stop> {
        self.over(message).verify_slice(&message.header.proof).map_err(|_| Stop::Refusing(Refusal::WrongSecret))
    }
}
