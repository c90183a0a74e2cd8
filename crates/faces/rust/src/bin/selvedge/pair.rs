//! One side of two linked endpoints, and the messages that keep the sides in step.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use selvedge::{Address, Builder, Endpoint, Error, Filter, Next, Operation, Outcome, Path, Peer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::status::Status;

/// The tag of the messages that keep the sides in step. No other tag has this bit.
pub const CONTROL: u64 = 1 << 63;
const CONTROL_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// What an endpoint is held to. The settings decide the rest.
#[derive(Default)]
pub struct Route {
    pub path: Option<String>,
    pub port: Option<String>,
}

impl Route {
    pub fn hold(&self, builder: Builder) -> Result<Builder> {
        let mut settings = [("transports", &self.path), ("rdma_device", &self.port)].into_iter();
        Ok(settings.try_fold(builder, |builder, (name, value)| match value {
            Some(value) => builder.set(name, value),
            None => Ok(builder),
        })?)
    }
}

pub struct Pair {
    pub endpoint: Endpoint,
    pub peer: Peer,
    pub role: Role,
    pub path: Path,
    deadline: Instant,
}

impl Pair {
    /// Opens this side's endpoint and links it to the other's. If either side fails, both do.
    pub fn open(channel: &mut Channel, role: Role, builder: &Builder) -> Result<Self> {
        let linked = builder.open().context("cannot open an endpoint").and_then(|endpoint| {
            let peer = if role == Role::Client { call(&endpoint, channel) } else { answer(&endpoint, channel) }?;
            let path = endpoint.path(peer).ok_or(Error::PeerDied)?;
            Ok(Self { endpoint, peer, role, path, deadline: Instant::now() + PATIENCE })
        });
        channel.share(linked)
    }

    /// Lets all that follows take `limit`.
    pub fn allow(&mut self, limit: Duration) {
        self.deadline = Instant::now() + limit;
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Waits for an operation to end, in the time that is left.
    pub fn end<T: Outcome>(&self, operation: Operation<T>) -> selvedge::Result<T> {
        let left = Some(self.time_left()).filter(|left| !left.is_zero()).ok_or(Error::TimedOut)?;
        Ok(operation.timeout(left).wait()?)
    }

    /// Waits for an arrival, in the time that is left.
    pub fn take<T>(&self, next: Next<T>) -> selvedge::Result<T> {
        next.timeout(self.time_left()).wait()
    }

    /// The other side's messages with `tag`.
    #[inline]
    pub fn tagged(&self, tag: u64) -> Filter {
        Filter::tagged(tag).from(self.peer)
    }

    pub fn tell(&self, value: &impl Serialize) -> Result<()> {
        self.end(self.endpoint.send_tagged(self.peer, CONTROL, serde_json::to_vec(value)?))?;
        Ok(())
    }

    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let message = self.end(self.endpoint.recv_with(self.tagged(CONTROL), vec![0; CONTROL_MAX]))?;
        serde_json::from_slice(message.bytes()).context("the two sides are out of step")
    }

    /// Gives `value` to the other side, and returns the value that it gave.
    pub fn swap<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T> {
        match self.role {
            Role::Client => self.tell(value).and_then(|()| self.hear()),
            Role::Server => self.hear().and_then(|theirs| self.tell(value).map(|()| theirs)),
        }
    }

    /// Returns once the other side has called it too.
    pub fn sync(&self) -> Result<()> {
        let theirs = self.endpoint.recv_with(self.tagged(CONTROL), ());
        self.end(self.endpoint.send_tagged(self.peer, CONTROL, ()))?;
        self.end(theirs)?;
        Ok(())
    }
}

/// The client resolves the server's address only once the server has said that it is ready.
fn call(endpoint: &Endpoint, channel: &mut Channel) -> Result<Peer> {
    let address: Address = channel.receive(PATIENCE)?;
    let peer = endpoint.connect(address)?;
    let reply = endpoint.recv_with(Filter::tagged(CONTROL).from(peer), ()).timeout(PATIENCE);
    let greeted = endpoint.send_tagged(peer, CONTROL, ()).timeout(PATIENCE).wait().map_err(Error::from);
    let answered = greeted.and_then(|()| Ok(reply.wait()?));
    answered.with_context(|| format!("no link to the server's endpoint at {address:?}"))?;
    Ok(peer)
}

fn answer(endpoint: &Endpoint, channel: &mut Channel) -> Result<Peer> {
    let mut greeting = endpoint.recv_tagged(CONTROL, ());
    channel.send(&endpoint.address())?;
    let deadline = Instant::now() + PATIENCE;
    while !greeting.is_done(Duration::from_millis(50)) {
        if channel.has_news() {
            // The client says nothing here unless it has failed.
            channel.receive::<()>(PATIENCE)?;
        }
        if Instant::now() > deadline {
            return Err(Status::Lost.because(format!("{} has stalled", channel.other)));
        }
    }
    let peer = greeting.wait().map_err(Error::from)?.header.from;
    endpoint.send_tagged(peer, CONTROL, ()).timeout(PATIENCE).wait().map_err(Error::from)?;
    Ok(peer)
}
