//! Attaches ports to a worker's links, starts their handshakes, and installs what those make.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use selvedge_error::{Error, Result};
use selvedge_settings::{Path, Paths};
use selvedge_wire::{Address, Limits, LinkId, PeerInfo, PortId};

use crate::handshake::{Call, Connection, LocalPort, Medium, dial};
use crate::link::{Dialling, Link, Role};
use crate::mailbox::{Attempt, Ending, Mail};
use crate::service::{Task, sleep};
use crate::tcp::TcpLink;
use crate::{Binding, ConnectRequest, Event, Handshake, Links, limits};

/// How long to wait before dialling a peer again that says it has a link with us which we do not know:
/// at first, and at most.
const LINKED_PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

pub(crate) struct Port {
    local: Arc<LocalPort>,
    listening: Vec<Task>,
}

impl Links {
    /// Starts to answer a binding's callers.
    pub fn attach(&mut self, port: PortId, Binding { port: local, sockets }: Binding) {
        let listening = sockets.make_links(&self.service, &local, &self.mailbox);
        self.ports.insert(port, Port { local, listening });
    }

    /// Closes a port's listening sockets.
    pub fn stop_listening(&mut self, port: PortId) {
        self.ports.entry(port).and_modify(|port| port.listening.clear());
    }

    /// Forgets a port.
    pub fn detach(&mut self, port: PortId) {
        self.ports.remove(&port);
    }

    /// Every port, with its full address.
    pub fn addresses(&self) -> impl Iterator<Item = (PortId, Address)> {
        self.ports.iter().map(|(&id, port)| (id, port.local.address))
    }

    /// A port's full address.
    pub fn address(&self, port: PortId) -> Option<Address> {
        self.ports.get(&port).map(|port| port.local.address)
    }

    /// Dials a port's peer. If `patient`, it waits for somebody to listen at a plain address. `known` is the
    /// [`PeerInfo::candidates`] of an earlier link with the same endpoint, or else empty.
    pub fn start_dialling(
        &mut self,
        link: LinkId,
        port: PortId,
        address: Address,
        known: &[SocketAddr],
        patient: bool,
    ) {
        let Some(local) = self.local_port(link, port) else { return };
        let mut call = Call { patient: patient && address.is_plain(), ..Call::new(local, address) };
        if !known.is_empty() {
            call.candidates = known.to_vec();
        }
        self.start_call(link, call, Duration::ZERO, Duration::ZERO);
    }

    /// Dials a listener. `from` has passed [`check_source`](crate::check_source).
    pub fn connect(&mut self, link: LinkId, port: PortId, from: SocketAddr, to: SocketAddr, data: &[u8]) {
        let Some(local) = self.local_port(link, port) else { return };
        let connection = Some(Connection { from, data: data.to_vec() });
        self.start_call(
            link,
            Call { connection, ..Call::new(local, Address::plain(to)) },
            Duration::ZERO,
            Duration::ZERO,
        );
    }

    /// If the port is closed, the link ends.
    fn local_port(&mut self, link: LinkId, port: PortId) -> Option<Arc<LocalPort>> {
        let local = self.ports.get(&port).map(|port| port.local.clone());
        if local.is_none() {
            self.end(link, Error::Cancelled);
        }
        local
    }

    /// Answers [`Event::Linked`] when the link that the peer spoke of is not here.
    pub fn dial_again(&mut self, link: LinkId) {
        let Link::Dialling(dialling) = &self.table[link as usize] else { return };
        // Only the pauses count. The rest of the time, either side may have been stopped.
        match &dialling.role {
            &Role::Dialler(ref call, waited) if waited < call.timeout => {
                let pause = (waited / 4).clamp(LINKED_PAUSES.0, LINKED_PAUSES.1);
                self.start_call(link, Call { patient: false, ..call.clone() }, pause, waited + pause);
            }
            _ => self.end(link, Error::NoAnswer("it still holds an older link with us")),
        }
    }

    fn start_call(&mut self, link: LinkId, call: Call, pause: Duration, waited: Duration) {
        let (mailbox, role) = (self.mailbox.clone(), Role::Dialler(call.clone(), waited));
        self.start_attempt(link, call.port.clone(), role, async move {
            sleep(pause).await;
            dial(call, &mailbox).await
        });
    }

    /// Accepts a connection.
    pub fn accept(&mut self, link: LinkId, port: PortId, request: ConnectRequest, data: &[u8]) {
        let Some(local) = self.local_port(link, port) else { return };
        let (mailbox, data, role) = (self.mailbox.clone(), data.to_vec(), Role::Acceptor(request.ends()));
        self.start_attempt(link, local.clone(), role, async move { request.accept(&local, &mailbox, &data).await });
    }

    /// Our end and the peer's of a link that is not up yet, if they are known.
    pub fn early_ends(&self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        match self.table.get(link as usize)? {
            Link::Dialling(dialling) => match dialling.role {
                Role::Acceptor(ends) => Some(ends),
                Role::Dialler(..) => None,
            },
            Link::Tcp(link) => Some(link.lane.as_ref()?.unannounced()?.ends),
            _ => None,
        }
    }

    fn start_attempt(
        &mut self,
        link: LinkId,
        local: Arc<LocalPort>,
        role: Role,
        work: impl Future<Output = Ending> + Send + 'static,
    ) {
        self.last_serial += 1;
        let (serial, mailbox) = (self.last_serial, self.mailbox.clone());
        let task = self.service.spawn(async move {
            let ending = work.await;
            mailbox.post(Mail { local, attempt: Some(Attempt { link, serial }), ending });
        });
        self.replace(link, Link::Dialling(Box::new(Dialling { serial, role, _task: task })));
    }

    /// Whether there may be an event.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !(self.changed.is_empty() && self.mail.is_empty())
    }

    /// A link that the engine has asked for.
    pub fn next_wanted(&mut self) -> Option<LinkId> {
        let at = self.changed.iter().rposition(|&id| matches!(self.table[id as usize], Link::Wanted))?;
        self.changed.remove(at)
    }

    /// The next thing that the engine must hear of.
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = match self.changed.pop_front() {
                Some(id) => self.change_of(id),
                None => self.mail.pop_front().map(|mail| self.open_mail(mail))?,
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn change_of(&mut self, id: LinkId) -> Option<Event> {
        match &mut self.table[id as usize] {
            Link::Wanted => Some(Event::Wanted(id)),
            Link::Ended(error, data) => {
                let event = Event::Down(id, *error, std::mem::take(data));
                self.remove(id);
                Some(event)
            }
            _ => None,
        }
    }

    fn open_mail(&mut self, Mail { local, attempt, ending }: Mail) -> Option<Event> {
        let port = self.ports.iter().find(|(_, port)| Arc::ptr_eq(&port.local, &local)).map(|(&id, _)| id)?;
        let current =
            |it: &Attempt| matches!(&self.table[it.link as usize], Link::Dialling(now) if now.serial == it.serial);
        let attempt = attempt.filter(current).map(|attempt| attempt.link);
        match ending {
            Ending::Connected(handshake) if handshake.connection && attempt.is_none() => None,
            Ending::Connected(handshake) => Some(Event::Connected { port, attempt, handshake }),
            Ending::Linked(identity) => Some(Event::Linked(attempt?, identity)),
            Ending::Failed(error, data) => {
                self.replace(attempt?, Link::Ended(error, data));
                None
            }
        }
    }

    /// Makes a handshake the link of a peer that has none. Returns what the engine needs to know, unless a path is
    /// still to be agreed. Then the engine hears it from [`Inbox::path_agreed`](selvedge_wire::Inbox::path_agreed).
    pub fn install(&mut self, id: LinkId, handshake: Handshake) -> Result<Option<(PeerInfo, Limits, Vec<u8>)>> {
        let Handshake { mut info, data, medium, claim, .. } = handshake;
        self.remove(id);
        let (mut link, paths) = match medium {
            Medium::Ready(link) => (link, Paths::default()),
            Medium::Network(socket, paths) => {
                let unreachable = Error::Unreachable("no path that both sides allow can be set up");
                info.path = selvedge_rdma::best_path(paths).ok_or(unreachable)?;
                (Link::Tcp(Box::new(TcpLink::new(socket, limits(&self.settings, Path::Tcp).zero_copy))), paths)
            }
        };

        match &mut link {
            Link::Shm(link) => {
                self.mailbox.watch(link.as_fd(), id)?;
                self.rings.add(id, link.bell);
                // The peer may have rung before we knew its ring.
                self.mailbox.doorbell.ring(link.bell);
            }
            Link::Tcp(link) => {
                self.mailbox.watch(link.as_fd(), id)?;
                if info.path != Path::Tcp {
                    link.lane = Some(self.open_lane(id, paths, &info, &data)?);
                }
                self.sockets.add(id);
                self.errands = true;
            }
            _ => {}
        }
        let agreed = !matches!(&link, Link::Tcp(link) if link.lane.is_some());
        self.replace(id, link);
        self.claims.extend(claim.map(|claim| (id, claim)));
        let limits = limits(&self.settings, info.path);
        Ok(agreed.then_some((info, limits, data)))
    }
}
