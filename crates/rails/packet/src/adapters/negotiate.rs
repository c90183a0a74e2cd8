//! Takes a link through its negotiation.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths};
use selvedge_wire::LinkId;
use zerocopy::{FromBytes, IntoBytes};

use super::adapter::{Adapter, Offer};
use super::negotiation::{Negotiation, Step, Verdict};
use super::{Adapters, Event, Note, Peer, Socket, watch};
use crate::memory::NicId;
use crate::nics::Nics;
use crate::verbs;

const DONE: &[u8] = &[1];

impl Adapters {
    /// Starts looking for a path to the peer whose socket is at `address`. The peer must be given the same `shared`.
    /// A link that `is_busy` may have one of the connections that are kept back.
    pub fn meet(&mut self, link: LinkId, address: SocketAddr, shared: Paths, is_busy: bool) {
        let peer = Peer {
            address,
            path: Path::Tcp,
            adapter: None,
            negotiation: Some(Negotiation::new(shared, is_busy)),
            socket: Socket::Open,
            notes: VecDeque::new(),
            tcp_allowed: shared.contains(Path::Tcp),
            broken: None,
            leaving: false,
        };
        self.peers.insert(link, peer);
        self.try_again(link);
    }

    /// How many more links may have a connection, where datagrams could carry them.
    pub fn spare_connections(&self, is_busy: bool) -> usize {
        let most = self.settings.rdma_connections;
        let open = self.adapters.iter().filter(|adapter| adapter.path().on_wire() == Path::Rc).map(Adapter::len).sum();
        if is_busy { most } else { most - most.div_ceil(4) }.saturating_sub(open)
    }

    fn try_again(&mut self, link: LinkId) {
        self.leave_adapter(link);
        let Some(Peer { negotiation: Some(negotiation), path, address, .. }) = self.peers.get_mut(link) else {
            return;
        };
        let Some((next, attempt)) = negotiation.next_attempt() else {
            return self.events.push_back((link, Event::Down(negotiation.failure)));
        };
        *path = next;
        let (address, yields, is_busy) =
            (*address, next == Path::Rc && negotiation.may_use(Path::Ud), negotiation.is_busy);
        if next == Path::Tcp {
            return self.settle(link);
        }
        let nics =
            if yields && self.spare_connections(is_busy) == 0 { Err(Error::Busy) } else { self.candidates(next) };
        let tries = nics.as_ref().map_or(0, Vec::len);
        let offer = nics.and_then(|nics| {
            let index = self.open(next, nics[attempt % tries])?;
            if let Some(peer) = self.peers.get_mut(link) {
                (peer.adapter, peer.path) = (Some(index), self.adapters[index].path());
            }
            self.adapters[index].open(link, address)
        });
        if let Some(negotiation) = self.negotiation(link) {
            negotiation.set_tries(tries);
        }
        self.report_step(link, offer.as_ref().map(Offer::as_bytes).map_err(|&error| error));
    }

    fn negotiation(&mut self, link: LinkId) -> Option<&mut Negotiation> {
        self.peers.get_mut(link)?.negotiation.as_mut()
    }

    /// The NICs to try in turn, of which there is at least one. UDP needs none.
    fn candidates(&mut self, path: Path) -> Result<Vec<Option<NicId>>> {
        if path == Path::Udp {
            return Ok(vec![None]);
        } else if self.copier.is_none() {
            self.use_nics(verbs::shared_nics(&self.settings)?)?;
        }
        self.tend();
        let path = if path == Path::Rc && !self.settings.transports.contains(path) { Path::Mlx5 } else { path };
        let nics = self.copier.iter().flat_map(|copier| copier.nics().candidates(path, self.locality));
        let nics = Some(nics.map(Some).collect::<Vec<_>>()).filter(|nics| !nics.is_empty());
        nics.ok_or(Error::Device("no usable port serves this path: see `selvedge info`"))
    }

    fn open(&mut self, path: Path, nic: Option<NicId>) -> Result<usize> {
        if let Some(index) = self.adapters.iter().position(|it| (it.path().on_wire(), it.nic()) == (path, nic)) {
            return Ok(index);
        }
        let nic = self.copier.as_ref().map(|copier| copier.nics().clone()).zip(nic);
        let (allowed, open) = (self.settings.transports, |path| Adapter::new(&self.settings, path, nic.clone()));
        let has_mlx5 = |(nics, nic): &(Arc<Nics>, _)| nics.get(*nic).is_some_and(|it| it.paths().contains(Path::Mlx5));
        let is_direct = path == Path::Rc && allowed.contains(Path::Mlx5) && nic.as_ref().is_some_and(has_mlx5);
        let adapter = match open(if is_direct { Path::Mlx5 } else { path }) {
            Err(error) if is_direct && allowed.contains(path) => {
                selvedge_base::fault!("mlx5 cannot be used, and rc takes its place: {error}");
                open(path)?
            }
            opened => opened?,
        };
        adapter.descriptor().map(|descriptor| watch(&self.epoll, descriptor)).transpose()?;
        self.adapters.push(adapter);
        Ok(self.adapters.len() - 1)
    }

    fn report_step(&mut self, link: LinkId, outcome: Result<&[u8]>) {
        let nic = self.nic_of(link).and_then(|nic| self.nic_name(nic)).map(|name| format!(" on {name}"));
        let Some(Peer { negotiation: Some(negotiation), path, address, .. }) = self.peers.get_mut(link) else {
            return;
        };
        if let Some(error) = outcome.err().filter(|&error| error != Error::Busy) {
            selvedge_base::fault!("{path}{} cannot be used with {address}: {error}", nic.unwrap_or_default());
        }
        let word = negotiation.speak(outcome);
        self.say(link, Note::Step, word);
        self.finish_step(link);
    }

    /// Moves on, if both ends have spoken.
    pub(super) fn finish_step(&mut self, link: LinkId) {
        match self.negotiation(link).and_then(Negotiation::conclude) {
            None => {}
            Some(Verdict::Failed) => self.try_again(link),
            Some(Verdict::Agreed) => self.settle(link),
            Some(Verdict::Next(Step::Connect, offer)) => {
                let connected = self.connect(link, &offer);
                self.report_step(link, connected.map(|()| DONE));
            }
            Some(Verdict::Next(..)) => {
                if let Some(adapter) = self.adapter(link) {
                    adapter.greet(link);
                }
                self.watch_probe(link);
            }
        }
    }

    fn connect(&mut self, link: LinkId, offer: &[u8]) -> Result<()> {
        let offer = Offer::read_from_bytes(offer).map_err(|_| Error::Malformed("an offer has the wrong size"))?;
        let home = self.adapter(link).ok_or(Error::Cancelled)?.connect(link, &offer)?;
        if let (Some(home), Some(copier)) = (home, &mut self.copier) {
            copier.add(link, home);
        }
        Ok(())
    }

    fn settle(&mut self, link: LinkId) {
        let Some(peer) = self.peers.get_mut(link) else { return };
        peer.negotiation = None;
        self.events.push_back((link, Event::Up(peer.path)));
        if std::mem::take(&mut peer.leaving) {
            self.leave(link);
        } else if self.is_halted(link) {
            self.handle_break(link, Error::NetworkSilent);
        }
    }

    pub(super) fn watch_probe(&mut self, link: LinkId) {
        let deadline = self.negotiation(link).and_then(|negotiation| negotiation.deadline());
        let (Some(deadline), Some(end)) = (deadline, self.end(link)) else { return };
        if end.heard && !end.is_halted() {
            self.report_step(link, Ok(DONE));
        } else if end.is_halted() || Instant::now() >= deadline {
            self.report_step(link, Err(Error::Unreachable("no packet came through")));
        } else {
            self.attend(link);
        }
    }
}
