//! Attaches ports to a worker's links, and starts their handshakes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use selvedge_base::error::Error;
use selvedge_wire::{Address, LinkId, PortId};

use super::Port;
use crate::handshake::{Call, Connection, LocalPort, dial};
use crate::link::{Dialling, Link, Role};
use crate::mailbox::{AttemptId, Ending, Mail};
use crate::service::{Task, sleep};
use crate::{Binding, ConnectRequest, Links};

/// How long to wait before dialling a peer again that says it has a link with us which we do not know:
/// at first, and at most.
const LINKED_PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

impl Links {
    /// Starts to answer a binding's callers.
    pub fn attach(&mut self, port: PortId, Binding { port: local, sockets }: Binding) {
        _ = local.id.set(port);
        let listening = sockets.make_links(&self.service, &local, &self.mailbox);
        self.ports.insert(port, Port { local, _listening: listening });
    }

    /// Turns new callers of a port away. Its links may still be resumed.
    pub fn stop_admitting(&mut self, port: PortId) {
        self.ports.get(&port).inspect(|port| port.local.is_closing.store(true, Relaxed));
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
    /// candidates of an earlier link with the same endpoint, or else empty. `watched` is as for [`resume`](Self::resume).
    pub fn start_dialling(
        &mut self,
        link: LinkId,
        port: PortId,
        address: Address,
        known: &[SocketAddr],
        patient: bool,
        watched: bool,
    ) {
        let Some(local) = self.local_port(link, port) else { return };
        let timeout = self.settings.timeout(watched);
        let mut call = Call { patient: patient && address.is_plain(), timeout, ..Call::new(local, address) };
        if !known.is_empty() {
            (call.candidates, call.has_worked) = (known.to_vec(), true);
        }
        self.start_call(link, call, Duration::ZERO, Duration::ZERO);
    }

    /// Dials a listener. `from` has passed [`check_source`](crate::check_source).
    pub fn connect(&mut self, link: LinkId, port: PortId, from: SocketAddr, to: SocketAddr, data: &[u8]) {
        let Some(local) = self.local_port(link, port) else { return };
        let connection = Some(Connection { from, ends: Arc::default(), data: data.to_vec() });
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

    /// Answers [`Event::Linked`](crate::Event::Linked) when the link that the peer spoke of is not here.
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

    /// Our end and the peer's of a connection whose handshake is under way, if they are known.
    pub fn early_ends(&self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        match self.table.get(link as usize)? {
            Link::Dialling(dialling) => match &dialling.role {
                Role::Acceptor(ends) => Some(*ends),
                Role::Dialler(call, _) => *selvedge_base::system::lock(&call.connection.as_ref()?.ends),
            },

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
        let (serial, task) = self.spawn_attempt(link, local, work);
        self.replace(link, Link::Dialling(Box::new(Dialling { serial, role, _task: task })));
    }

    /// Runs a handshake for a link. Its mail has the serial number that this returns.
    pub(crate) fn spawn_attempt(
        &mut self,
        link: LinkId,
        local: Arc<LocalPort>,
        work: impl Future<Output = Ending> + Send + 'static,
    ) -> (u64, Task) {
        self.last_serial += 1;
        let (serial, mailbox) = (self.last_serial, self.mailbox.clone());
        let task = self.service.spawn(async move {
            let ending = work.await;
            mailbox.post(Mail { local, attempt: Some(AttemptId { link, serial }), ending });
        });
        (serial, task)
    }
}
