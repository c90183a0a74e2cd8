//! The messages of the handshake.

use std::os::fd::BorrowedFd;

use hmac::{Hmac, Mac};
use rustix::io::Errno;
use selvedge_error::Error;
use selvedge_system::process::Descriptor;
use selvedge_wire::{ADDRESS_LEN, Incarnation, VERSION};
use sha2::Sha256;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Socket;

/// The most bytes that may come with a connection's request, acceptance or rejection.
pub const CONNECT_DATA_MAX: usize = 1024;
const MAGIC: [u8; 8] = *b"SELVEDGE";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Hello = 1,
    Challenge,
    Commit,
    Welcome,
    Refusal,
}

/// Every message starts with this. Each step fills in what it knows.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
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
    pub ring_slots: u64,
    pub nonce: [u8; 16],
    pub proof: [u8; 32],
    pub address: [u8; ADDRESS_LEN],
}

pub struct Message {
    pub greeting: Greeting,
    pub data: Vec<u8>,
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
    const ALL: [Self; 10] = {
        use Refusal::*;
        [Stranger, Version, SomebodyElse, Private, WrongSecret, WrongKind, NoPath, Exhausted, Rejected, Linked]
    };

    pub fn cause(self) -> &'static str {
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
        }
    }

    /// Tells the other side, if its socket takes that at once.
    pub fn send(self, socket: &Socket, data: &[u8]) {
        _ = socket.send(&Greeting { refusal: self as u8, ..Greeting::new(Step::Refusal) }.encode(data));
    }
}

impl Greeting {
    /// The dialler wants a connection of its own, from a listener.
    pub const CONNECTION: u8 = 1;
    /// The dialler knows the acceptor's incarnation.
    pub const INVITED: u8 = 2;
    /// The sender listens on every address of its host.
    pub const EVERYWHERE: u8 = 4;
    /// The sender takes part in barriers between processes.
    pub const BARRIER: u8 = 8;
    /// The sender allows direct copies.
    pub const DIRECT: u8 = 16;

    pub fn new(step: Step) -> Self {
        Self { magic: MAGIC, version: VERSION, step: step as u8, ..Self::new_zeroed() }
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn encode(self, data: &[u8]) -> Vec<u8> {
        let data = &data[..data.len().min(CONNECT_DATA_MAX)];
        [Self { data_len: data.len() as u16, ..self }.as_bytes(), data].concat()
    }

    pub async fn send(self, socket: &Socket, data: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<(), Stop> {
        Ok(socket.send_all(&self.encode(data), descriptors).await?)
    }

    /// The length of the message that starts with `bytes`, as far as they tell. Junk is refused at its first byte.
    fn expected_len(bytes: &[u8]) -> Result<usize, Refusal> {
        if bytes.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
            return Err(Refusal::Stranger);
        } else if bytes.get(MAGIC.len()).is_some_and(|&version| version != VERSION) {
            return Err(Refusal::Version);
        }
        let data_len = Self::read_from_prefix(bytes).map_or(0, |(greeting, _)| usize::from(greeting.data_len));
        if data_len > CONNECT_DATA_MAX { Err(Refusal::Stranger) } else { Ok(size_of::<Self>() + data_len) }
    }

    /// Reads one message, and no byte beyond it.
    pub async fn receive(socket: &Socket, step: Step) -> Result<Message, Stop> {
        let (mut bytes, mut filled, mut descriptors) = (Vec::new(), 0, Vec::new());
        loop {
            bytes.resize(Self::expected_len(&bytes[..filled]).map_err(Stop::Refusing)?, 0);
            if filled == bytes.len() {
                break;
            }
            filled += socket.receive_some(&mut bytes[filled..], &mut descriptors).await?;
        }
        let (greeting, data) = Self::read_from_prefix(&bytes).map_err(|_| Stop::Refusing(Refusal::Stranger))?;
        match Refusal::ALL.get(usize::from(greeting.refusal)) {
            _ if greeting.step == step as u8 => Ok(Message { greeting, data: data.to_vec(), descriptors }),
            Some(&refusal) if greeting.step == Step::Refusal as u8 => Err(Stop::Refused(refusal, data.to_vec())),
            _ => Err(Stop::Refusing(Refusal::Stranger)),
        }
    }
}

/// Proves the secret for one handshake, without showing it.
pub struct Prover(Hmac<Sha256>);

impl Prover {
    pub fn new(incarnation: Option<Incarnation>, key: &[u8], hello: &Greeting, challenge: &Greeting) -> Self {
        let secret = [&incarnation.map_or([0; 8], |it| it.0.to_le_bytes()), key, &key.len().to_le_bytes()].concat();
        let mac = Hmac::new_from_slice(&secret).expect("HMAC takes keys of any length");
        Self(mac.chain_update(hello.as_bytes()).chain_update(challenge.as_bytes()))
    }

    fn over(&self, greeting: &Greeting, data: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(Greeting { proof: [0; 32], ..*greeting }.encode(data))
    }

    pub fn sign(&self, greeting: Greeting, data: &[u8]) -> Greeting {
        Greeting { proof: self.over(&greeting, data).finalize().into_bytes().into(), ..greeting }
    }

    pub fn verify(&self, message: &Message) -> Result<(), Stop> {
        let verified = self.over(&message.greeting, &message.data).verify_slice(&message.greeting.proof);
        verified.map_err(|_| Stop::Refusing(Refusal::WrongSecret))
    }
}
