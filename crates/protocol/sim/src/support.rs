//! The simplest face and links: enough for tests that need no model.

use std::net::{Ipv4Addr, SocketAddr};

use selvedge_base::error::Result;
use selvedge_base::settings::Path;
use selvedge_engine::{Face, Received};
use selvedge_wire::{Address, Head, Incarnation, Limits, LinkId, Name, Outbox, PeerInfo};

pub const LIMITS: Limits = Limits { inline: 64, zero_copy: 128, rendezvous: 256, direct: 512, local: true };

/// Counts the operations and receives that have ended.
#[derive(Default)]
pub struct Tally {
    pub ended: usize,
    pub failed: usize,
}

impl Face for Tally {
    type Token = ();

    fn sent(&mut self, (): (), result: Result<()>) {
        self.ended += 1;
        self.failed += usize::from(result.is_err());
    }

    fn received(&mut self, (): (), message: &Received) {
        self.ended += usize::from(message.last);
        self.failed += usize::from(message.result.is_err());
    }
}

/// Links that take everything, unless they are `full`.
#[derive(Default)]
pub struct Sink {
    pub frames: Vec<(LinkId, Head, Vec<u8>)>,
    pub full: bool,
}

impl Outbox for Sink {
    fn put(&mut self, link: LinkId, head: &Head, first: &[u8], second: &[u8]) -> bool {
        self.begin(link, head, &[first, second].concat()).is_some()
    }

    fn begin(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Option<usize> {
        (!self.full).then(|| self.frames.push((link, *head, part.to_vec()))).map(|()| part.len())
    }

    fn extend(&mut self, link: LinkId, part: &[u8]) -> usize {
        self.frames.iter_mut().rfind(|frame| frame.0 == link).expect("a frame is open").2.extend(part);
        part.len()
    }

    fn dial(&mut self, _: LinkId) {}

    fn hang_up(&mut self, _: LinkId) {}

    fn expose(&mut self, _: LinkId, _: &[u8]) -> Option<Name> {
        Some(Name::default())
    }
}

/// What a handshake with the endpoint of this number would find.
pub fn info_of(number: usize) -> PeerInfo {
    let socket = SocketAddr::from((Ipv4Addr::from_bits(0x0A00_0000 + number as u32), 1));
    let address = Address::full(Incarnation(number as u128), socket.port(), &[socket.ip()]).public();
    PeerInfo {
        address,
        aliases: vec![socket],
        candidates: vec![socket],
        ends: (socket, socket),
        pid: None,
        path: Path::Tcp,
    }
}
