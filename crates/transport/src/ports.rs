//! Attaches ports to a worker's links, starts their handshakes, and installs what those make.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_error::{Error, Result};
use selvedge_settings::{Path, Paths};
use selvedge_wire::{Address, Limits, LinkId, PeerInfo, PortId};

use crate::link::{Dialling, Link};
use crate::mailbox::{Attempt, Mail, Outcome};
use crate::meet::{Call, Host, Medium, dial};
use crate::service::{Task, sleep};
use crate::tcp::TcpLink;
use crate::{Binding, ConnectRequest, Event, Links, Meeting, limits};

/// How long to wait before dialling a peer again that says it has a link with us which we do not know.
const LINKED_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Port {
    host: Arc<Host>,
    listening: Vec<Task>,
}

impl Links {
    /// Starts to answer a binding's callers.
    pub fn attach(&mut self, port: PortId, Binding { host, sockets }: Binding) {
        let listening = sockets.make_links(&self.service, &host, &self.mailbox);
        self.ports.insert(port, Port { host, listening });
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
        self.ports.iter().map(|(&id, port)| (id, port.host.address))
    }

    /// A port's full address.
    pub fn address(&self, port: PortId) -> Option<Address> {
        self.ports.get(&port).map(|port| port.host.address)
    }

    /// Dials a port's peer. If `patient`, it waits for somebody to listen at a plain address.
    pub fn start_dialling(&mut self, link: LinkId, port: PortId, address: Address, patient: bool) {
        self.call(link, port, address, patient && address.is_plain(), None);
    }

    /// Dials a listener.
    pub fn connect(&mut self, link: LinkId, port: PortId, to: SocketAddr, data: &[u8]) {
        self.call(link, port, Address::plain(to), false, Some(data.to_vec()));
    }

    fn call(&mut self, link: LinkId, port: PortId, address: Address, patient: bool, connection: Option<Vec<u8>>) {
        let Some(host) = self.ports.get(&port).map(|port| port.host.clone()) else {
            return self.end(link, Error::Cancelled);
        };
        let deadline = Instant::now() + host.settings.network_timeout;
        self.start_call(link, Call { host, address, patient, connection, deadline }, Duration::ZERO);
    }

    /// Answers [`Event::Linked`] when the link that the peer spoke of is not here.
    pub fn dial_again(&mut self, link: LinkId) {
        let Link::Dialling(dialling) = &mut self.table[link as usize] else { return };
        match dialling.call.take().filter(|call| Instant::now() < call.deadline) {
            Some(call) => self.start_call(link, Call { patient: false, ..call }, LINKED_PAUSE),
            None => self.end(link, Error::Unreachable("it still holds an older link with us")),
        }
    }

    fn start_call(&mut self, link: LinkId, call: Call, pause: Duration) {
        let (mailbox, copy) = (self.mailbox.clone(), call.clone());
        self.start_attempt(link, call.host.clone(), Some(call), async move {
            if copy.address.identity() == Some(copy.host.identity) {
                return Outcome::Met(Box::new(Meeting::with_itself(&copy.host)));
            }
            sleep(pause).await;
            dial(copy, &mailbox).await
        });
    }

    /// Accepts a connection.
    pub fn accept(&mut self, link: LinkId, port: PortId, request: ConnectRequest, data: &[u8]) {
        let Some(host) = self.ports.get(&port).map(|port| port.host.clone()) else {
            return self.end(link, Error::Cancelled);
        };
        let (mailbox, data) = (self.mailbox.clone(), data.to_vec());
        self.start_attempt(link, host.clone(), None, async move { request.accept(&host, &mailbox, &data).await });
    }

    fn start_attempt(
        &mut self,
        link: LinkId,
        host: Arc<Host>,
        call: Option<Call>,
        work: impl Future<Output = Outcome> + Send + 'static,
    ) {
        self.last_serial += 1;
        let (serial, mailbox) = (self.last_serial, self.mailbox.clone());
        let task = self.service.spawn(async move {
            let outcome = work.await;
            mailbox.post(Mail { host, attempt: Some(Attempt { link, serial }), outcome });
        });
        self.replace(link, Link::Dialling(Box::new(Dialling { serial, call, _task: task })));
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

    fn open_mail(&mut self, Mail { host, attempt, outcome }: Mail) -> Option<Event> {
        let port = self.ports.iter().find(|(_, port)| Arc::ptr_eq(&port.host, &host)).map(|(&id, _)| id)?;
        let current =
            |it: &Attempt| matches!(&self.table[it.link as usize], Link::Dialling(now) if now.serial == it.serial);
        let attempt = attempt.filter(current).map(|attempt| attempt.link);
        match outcome {
            Outcome::Met(meeting) if meeting.connection && attempt.is_none() => None,
            Outcome::Met(meeting) => Some(Event::Met { port, attempt, meeting }),
            Outcome::Linked(identity) => Some(Event::Linked(attempt?, identity)),
            Outcome::Failed(error, data) => {
                self.replace(attempt?, Link::Ended(error, data));
                None
            }
        }
    }

    /// Makes a meeting the link of a peer that has none. Returns what the engine needs to know, unless a path is
    /// still to be agreed. Then the engine hears it from [`Inbox::path_agreed`](selvedge_wire::Inbox::path_agreed).
    pub fn install(&mut self, id: LinkId, meeting: Meeting) -> Result<Option<(PeerInfo, Limits, Vec<u8>)>> {
        let Meeting { mut info, data, medium, seat, .. } = meeting;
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
        self.seats.extend(seat.map(|seat| (id, seat)));
        let limits = limits(&self.settings, info.path);
        Ok(agreed.then_some((info, limits, data)))
    }
}
