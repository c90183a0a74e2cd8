//! Makes a link, or a link's next rail, of what a handshake has brought.

use std::sync::Arc;
use std::time::Instant;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Path;
use selvedge_wire::{Inbox, LinkId, PeerInfo};

use crate::fault::Loss;
use crate::handshake::{Medium, Route, Turn};
use crate::link::{self, Link, Open, Phase};
use crate::rail::Rail;
use crate::tcp::{Stream, TcpRail};
use crate::{Handshake, Links, limits};

impl Links {
    /// Makes a handshake the link of a peer that has none, and returns what it learnt and brought.
    /// The link works from [`Inbox::rail_up`] on.
    pub fn install(&mut self, id: LinkId, handshake: Handshake) -> (PeerInfo, Vec<u8>) {
        let Handshake { info, data, medium, claim, serial, turn, connection, adverts } = handshake;
        let route = turn.as_ref().map(|turn| {
            _ = turn.link.id.set(id);
            Route { link: turn.link.clone(), address: info.address, candidates: info.candidates.clone(), adverts }
        });
        let link = Open {
            replay: Default::default(),
            phase: Phase::Railed(None),
            rail: 0,
            was_up: false,
            leaving: false,
            is_connection: connection,
            route,
            outage: Default::default(),
            striping: None,
            tallies: Default::default(),
            idle: (0, Instant::now()),
            history: Default::default(),
            spared_at: 0,
            serial,
            _claim: claim,
        };
        self.replace(id, Link::Open(Box::new(link)));
        if let Err(error) = self.set_rail(id, medium, turn, &info) {
            self.end(id, error);
        }
        (info, data)
    }

    /// Whether the peer had given a handshake up before it made the link that it has now.
    pub fn is_overtaken(&mut self, id: LinkId, handshake: &Handshake) -> bool {
        link::open(&mut self.table, id).is_some_and(|link| link.serial > handshake.serial)
    }

    /// Answers [`Event::Resumed`](crate::Event::Resumed). What the old rail still holds is delivered first.
    pub fn change_rail(&mut self, handshake: Handshake, inbox: &mut impl Inbox) {
        let Handshake { info, medium, turn: Some(turn), .. } = handshake else { return };
        let Some(&id) = turn.link.id.get() else { return };
        let is_next = |link: &mut Open| {
            link.rail < turn.number && link.route.as_ref().is_some_and(|route| Arc::ptr_eq(&route.link, &turn.link))
        };
        if !link::open(&mut self.table, id).is_some_and(is_next) {
            return;
        }
        self.drain(id, inbox);
        if let Rail::Packet(_) = self.rails[id as usize] {
            self.drain_nics(inbox);
        }
        self.take_rail(id).streams().for_each(|stream| stream.abandon());
        let Some(link) = link::open(&mut self.table, id) else { return };
        if let Some(route) = &mut link.route {
            // The newest come first. A listener that took the first call may take later ones too.
            route.candidates.retain(|known| !info.candidates.contains(known));
            route.candidates.truncate(2);
            route.candidates.splice(..0, info.candidates.iter().copied());
        }
        if let Some(cause) = link.outage.cause.take().filter(|&cause| cause != Loss::HungUp) {
            selvedge_base::fault!("the connection to {:?} was made again: {cause}", info.address);
        }
        if let Err(error) = self.set_rail(id, medium, Some(turn), &info) {
            self.lose_rail(id, Loss::Device(error));
        }
    }

    fn set_rail(&mut self, id: LinkId, medium: Medium, turn: Option<Turn>, info: &PeerInfo) -> Result<()> {
        let link = link::open(&mut self.table, id).ok_or(Error::Cancelled)?;
        (link.rail, link.spared_at) = (turn.as_ref().map_or(0, |turn| turn.number), u64::MAX);
        link.phase = Phase::Railed(turn);
        let leaving = link.leaving;
        self.rails[id as usize] = match medium {
            Medium::Loopback => {
                self.looped(id);
                Rail::Loopback(Box::default())
            }
            Medium::Shm(mut rail) => {
                rail.greet();
                self.rings.add(id, rail.bell);
                // The peer may have rung before we knew its ring.
                self.mailbox.doorbell.ring(rail.bell);
                Rail::Shm(rail)
            }
            Medium::Network(socket, paths) => match selvedge_packet::best_path(paths) {
                None => return Err(Error::Unreachable("no path that both sides allow can be set up")),
                Some(Path::Tcp) => self.tcp_rail(id, Stream::new(socket)),
                Some(path) => self.packet_rail(id, Stream::new(socket), info.ends.1, path, paths)?,
            },
        };
        if let Some(socket) = self.rails[id as usize].socket() {
            self.mailbox.watch(socket, id)?;
            self.parking.add_railed(id);
        }
        if self.rails[id as usize].stream().is_some() {
            self.sockets.add(id);
            self.slow_work = true;
            self.sent_on(id);
            if leaving {
                self.start_draining(id);
            }
        }
        Ok(())
    }

    /// A rail that writes the link's log to a socket.
    pub(crate) fn tcp_rail(&mut self, id: LinkId, stream: Stream) -> Rail {
        let mut rail = Box::new(TcpRail::new(stream));
        if let Some(link) = link::open(&mut self.table, id) {
            link.replay.attach(Path::Tcp, limits(&self.settings, Path::Tcp));
            link.allow_stripes(&mut rail, Instant::now());
        }
        Rail::Tcp(rail)
    }
}
