//! Listens for connections, each of which the program accepts or rejects.

use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_error::{Error, Result};
use selvedge_settings::Settings;

use super::answer::Caller;
use super::greeting::{Refusal, Stop};
use super::{Binding, Host, Meeting, PortOptions};
use crate::mailbox::{Mailbox, Outcome};
use crate::service::{Service, Task};

/// Listens until it is dropped. Dropping it waits for a running callback, so the callback must not drop it.
pub struct Listener {
    address: SocketAddr,
    _tasks: Vec<Task>,
}

/// A caller that waits to be accepted. Dropping it rejects it.
pub struct ConnectRequest(Option<Box<Caller>>);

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
        let Binding { host, sockets } = Binding::open(settings, &options)?;
        let on_request = Arc::new(on_request);
        let admit = move |caller| on_request(ConnectRequest(Some(Box::new(caller))));
        Ok(Self { address: host.address.socket_addr(), _tasks: sockets.answer(&service, &host, true, admit) })
    }

    /// An address at which it can be reached.
    pub fn socket_addr(&self) -> SocketAddr {
        self.address
    }
}

impl ConnectRequest {
    fn caller(&self) -> &Caller {
        self.0.as_ref().expect("a request has its caller until it is answered")
    }

    /// What the caller sent with the request.
    pub fn data(&self) -> &[u8] {
        &self.caller().commit.data
    }

    /// Our end and the caller's.
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        self.caller().ends
    }

    /// Turns the caller down, with up to [`CONNECT_DATA_MAX`](crate::CONNECT_DATA_MAX) bytes.
    pub fn reject(mut self, data: &[u8]) {
        self.refuse(data);
    }

    fn refuse(&mut self, data: &[u8]) {
        if let Some(caller) = self.0.take().filter(|caller| !caller.is_inherited()) {
            caller.refuse(Refusal::Rejected, data);
        }
    }

    pub(crate) async fn accept(mut self, host: &Host, mailbox: &Mailbox, data: &[u8]) -> Outcome {
        let caller = self.0.take().expect("a request has its caller until it is answered");
        match caller.welcome(host, mailbox, data).await {
            Ok(meeting) => Outcome::Met(Box::new(Meeting { connection: true, ..meeting })),
            Err(Stop::Failed(error)) => Outcome::Failed(error, Vec::new()),
            Err(_) => Outcome::Failed(Error::PeerDied, Vec::new()),
        }
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}
