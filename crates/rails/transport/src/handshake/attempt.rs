//! One try of one candidate: from its permit to the acceptor's challenge.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use rustix::io::{self, Errno};
use selvedge_base::settings::Path;
use selvedge_base::system::clock::RunTime;
use selvedge_base::system::{lock, random};

use selvedge_wire::Address;

use super::call::Call;
use super::candidates::Candidate;
use super::local_port::LocalPort;
use super::message::{Header, Message, Refusal, Step, Stop};
use super::permits::{Permit, has_spare_descriptors};
use super::resume::Resumable;
use super::search::Search;
use super::source;
use crate::service::within;
use crate::{LocalName, Socket, tcp};

/// The kernel waits ever longer before it calls again, so after this a new try does it sooner.
const CONNECT_PATIENCE: Duration = Duration::from_secs(4);

/// A socket that has reached a listener.
pub struct Connected {
    pub socket: Socket,
    pub local: bool,
    /// Our end and the listener's.
    pub ends: (SocketAddr, SocketAddr),
}

/// An acceptor that has said who it is.
pub struct Answer {
    pub connected: Connected,
    pub hello: Header,
    pub challenge: Header,
    /// Gone if the acceptor took long, and others needed it.
    pub permit: Option<Permit>,
}

pub struct Attempt<'a> {
    pub call: &'a Call,
    pub search: &'a Mutex<Search>,
    /// The candidate's place in the search.
    pub at: usize,
    pub candidate: Candidate,
}

impl Attempt<'_> {
    /// `AGAIN` means that a kernel has the call, but that we could not wait for its process.
    pub async fn run(self, turn: Duration) -> Result<Answer, Stop> {
        let permit = self.call.port.permits.dialling.take(turn).await;
        lock(self.search).handle_start(self.at, RunTime::now());
        let connected = permit.unless_recalled(within(CONNECT_PATIENCE, self.connect())).await;
        let connected = connected.flatten().ok_or(Errno::TIMEDOUT)??;
        lock(self.search).handle_connected(self.at, connected.local, RunTime::now());
        let ((hello, challenge), permit) = {
            let Call { port, address, connection, resumption, .. } = self.call;
            let flags = if connection.is_some() { Header::CONNECTION } else { 0 };
            let link = resumption.as_ref().map(|resumption| &*resumption.link);
            let mut exchange = pin!(say_hello(&connected.socket, port, *address, flags, link));
            match permit.unless_recalled(exchange.as_mut()).await {
                Some(exchanged) => (exchanged?, Some(permit)),
                // The socket becomes the link, so it costs no more than the peer soon will.
                None if lock(self.search).is_longest_connected(self.at) && has_spare_descriptors() => {
                    drop(permit);
                    (exchange.await?, None)
                }
                None => return Err(Errno::AGAIN.into()),
            }
        };
        Ok(Answer { connected, hello, challenge, permit })
    }

    async fn connect(&self) -> io::Result<Connected> {
        let (call, to) = (self.call, self.candidate.address);
        if let Some(connected) = self.connect_locally()? {
            return Ok(connected);
        }
        if call.is_local() == Some(true) {
            return Err(Errno::CONNREFUSED);
        }
        let socket = match &call.connection {
            Some(connection) => source::tcp_socket(connection.from, to, &call.port.interfaces)?,
            None => Socket::open_for(to)?,
        };
        socket.connect(to).await?;
        // The listener may have opened since we looked.
        if let Ok(Some(connected)) = self.connect_locally() {
            return Ok(connected);
        }
        let silence = call.port.settings.silence_timeout();
        tcp::tune(&socket, silence);
        tcp::limit_retransmission(&socket, silence);
        Ok(Connected { ends: socket.ends(), socket, local: false })
    }

    /// Reaches the local socket that goes with the candidate, if there is one.
    fn connect_locally(&self) -> io::Result<Option<Connected>> {
        let (call, to) = (self.call, self.candidate.address);
        if !(self.candidate.own && call.is_local().unwrap_or(call.port.settings.transports.contains(Path::Shm))) {
            return Ok(None);
        }
        let (socket, from) = match &call.connection {
            Some(connection) => source::local_socket(connection.from, to)?,
            None => (Socket::open_local()?, call.port.address.socket_addr()),
        };
        for name in [to, (Ipv4Addr::UNSPECIFIED, to.port()).into()].map(LocalName::beside) {
            match socket.connect_to_name(&name) {
                Ok(()) => return Ok(Some(Connected { socket, local: true, ends: (from, to) })),
                Err(Errno::AGAIN) => return Err(Errno::AGAIN),
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

/// Returns our hello and the acceptor's challenge. The call is for a `link` that exists, or else for a new one.
pub async fn say_hello(
    socket: &Socket,
    port: &LocalPort,
    address: Address,
    flags: u8,
    link: Option<&Resumable>,
) -> Result<(Header, Header), Stop> {
    let mut hello = Header::new(Step::Hello);
    (hello.identity, hello.paths, hello.nonce) = (port.identity.0, port.paths.bits(), random()?);
    hello.wanted = address.identity().map_or(0, |identity| identity.0);
    hello.flags = flags | if address.incarnation().is_some() { Header::INVITED } else { 0 };
    if let Some(link) = link {
        hello.link = link.name;
        hello.flags |= Header::RESUME | if link.leads { Header::LEADS } else { 0 };
    }
    // A refusal may be there already, and says more than the failure to send.
    let sent = Message::new(hello, &[]).send(socket, &[]).await;
    let challenge = Message::receive(socket, Step::Challenge).await?.header;
    if hello.wanted != 0 && hello.wanted != challenge.identity {
        return Err(Stop::Refused(Refusal::SomebodyElse, Vec::new()));
    }
    sent.map(|()| (hello, challenge))
}
