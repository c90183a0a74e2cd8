//! Listens for connections, each of which the program accepts or rejects.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_base::system::lock;

use super::accept::{Admit, Caller, Credentials, refuse};
use super::message::{Refusal, Stop};
use super::{Binding, Handshake, LocalPort, PortOptions, permits};
use crate::Socket;
use crate::mailbox::{Ending, Mailbox};
use crate::service::{Service, Task};

/// Listens until it is dropped. Dropping it waits for a running callback, so the callback must not drop it.
pub struct Listener {
    address: SocketAddr,
    _tasks: Vec<Task>,
}

/// A caller that waits to be accepted. Dropping it rejects it.
///
/// If the caller leaves first, its socket and memory are freed at once, and only its data and addresses remain.
pub struct ConnectRequest {
    data: Vec<u8>,
    ends: (SocketAddr, SocketAddr),
    /// Empty once it is answered, or its caller has left.
    waiting: Arc<Mutex<Option<Waiting>>>,
    /// Notices that the caller has left. It shares the socket.
    watch: Option<Task>,
}

struct Waiting {
    socket: Arc<Socket>,
    credentials: Credentials,
    _counted: Arc<()>,
}

struct MakeRequests<F> {
    service: Service,
    on_request: F,
    /// Each request that waits holds a reference.
    waiting: Arc<()>,
}

impl<F: Fn(ConnectRequest) + Send + Sync + 'static> Admit for MakeRequests<F> {
    const CONNECTIONS: bool = true;

    fn admit(&self, Caller { socket, credentials }: Caller) {
        let (data, ends, socket) = (credentials.commit.data.clone(), credentials.ends, Arc::new(socket));
        let waiting = Waiting { socket: socket.clone(), credentials, _counted: self.waiting.clone() };
        let waiting = Arc::new(Mutex::new(Some(waiting)));
        let watched = waiting.clone();
        let watch = Some(self.service.spawn(async move {
            // A caller says nothing more before our word, so any news is its end.
            socket.until_readable().await;
            *lock(&watched) = None;
        }));
        (self.on_request)(ConnectRequest { data, ends, waiting, watch });
    }

    fn is_full(&self) -> bool {
        Arc::strong_count(&self.waiting) > crate::crowding::handshakes_max() && !permits::has_spare_descriptors()
    }
}

impl Listener {
    /// Listens on `at`. `on_request` runs on the service thread, so it must not wait.
    pub fn open(
        settings: &Settings,
        at: SocketAddr,
        key: Option<&[u8]>,
        on_request: impl Fn(ConnectRequest) + Send + Sync + 'static,
    ) -> Result<Self> {
        let service = Service::get()?;
        let options = PortOptions { listen: Some(at), admit_anyone: true, key: key.map(<[u8]>::to_vec) };
        let Binding { port, sockets } = Binding::open(settings, &options)?;
        let admit = MakeRequests { service: service.clone(), on_request, waiting: Arc::default() };
        Ok(Self { address: port.address.socket_addr(), _tasks: sockets.answer(&service, &port, admit) })
    }

    /// An address at which it can be reached.
    pub fn socket_addr(&self) -> SocketAddr {
        self.address
    }
}

impl ConnectRequest {
    /// What the caller sent with the request.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Our end and the caller's.
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        self.ends
    }

    /// Whether the caller has left, so that there is no point in showing the request to the program.
    pub fn is_abandoned(&self) -> bool {
        self.watch.as_ref().is_some_and(Task::is_finished)
    }

    /// Turns the caller down, with up to [`CONNECT_DATA_MAX`](crate::CONNECT_DATA_MAX) bytes.
    pub fn reject(mut self, data: &[u8]) {
        self.refuse(data);
    }

    fn refuse(&mut self, data: &[u8]) {
        if let Some(caller) = self.take_caller() {
            refuse(&caller.socket, Refusal::Rejected, data);
        }
    }

    /// The caller, unless it has left or is the parent's.
    fn take_caller(&mut self) -> Option<Caller> {
        drop(self.watch.take().filter(|watch| !watch.is_inherited())?);
        let Waiting { socket, credentials, .. } = lock(&self.waiting).take()?;
        Some(Caller { socket: Arc::into_inner(socket)?, credentials })
    }

    pub(crate) async fn accept(mut self, port: &Arc<LocalPort>, mailbox: &Arc<Mailbox>, data: &[u8]) -> Ending {
        let Some(caller) = self.take_caller() else { return Ending::Failed(Error::PeerDied, Vec::new()) };
        match caller.welcome(port, None, mailbox, data).await {
            Ok(handshake) => Ending::Connected(Box::new(Handshake { connection: true, ..handshake })),
            Err(Stop::Failed(error)) => Ending::Failed(error, Vec::new()),
            Err(_) => Ending::Failed(Error::PeerDied, Vec::new()),
        }
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}
