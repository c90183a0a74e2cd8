//! Calls for a further socket of a link's rail. It proves what a call for a new rail does, and is tried only once.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use selvedge_wire::Address;

use super::attempt::say_hello;
use super::message::{Header, Message, Refusal, Step, Stop};
use super::resume::{NotJoined, Resumable};
use crate::interfaces::with_scope;
use crate::service::within;
use crate::{Socket, tcp};

/// The kernel would wait a second before it called again, and ever longer after that.
const CONNECT_PATIENCE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(2);

pub async fn join(
    link: &Resumable,
    peer: Address,
    rail: u64,
    from: IpAddr,
    to: SocketAddr,
) -> Result<Socket, NotJoined> {
    call(link, peer, rail, from, to).await.map_err(|stop| {
        tracing::debug!("no further socket from {from} to {to}: {stop:?}");
        if let Stop::Refused(Refusal::Forgotten, _) = stop { NotJoined::Forgotten } else { NotJoined::Failed }
    })
}

async fn call(link: &Resumable, peer: Address, rail: u64, from: IpAddr, to: SocketAddr) -> Result<Socket, Stop> {
    let port = &link.port;
    let socket = Socket::bind_address(with_scope((from, 0).into(), &port.interfaces))?;
    within(CONNECT_PATIENCE, socket.connect(to)).await.ok_or(Errno::TIMEDOUT)??;
    tcp::tune(&socket, port.settings.silence_timeout());
    let exchange = async {
        let (hello, challenge) = say_hello(&socket, port, peer, 0, Some(link)).await?;
        let (prover, mut commit) = (link.prover(&hello, &challenge), port.introduction(Step::Commit, &[]));
        (commit.header.flags, commit.header.rail) = (commit.header.flags | Header::JOIN, rail);
        prover.sign(commit).send(&socket, &[]).await?;
        let welcome = Message::receive(&socket, Step::Welcome).await?;
        prover.verify(&welcome).map(|()| welcome.header)
    };
    let welcome = within(PATIENCE, exchange).await.ok_or(Errno::TIMEDOUT)??;
    tcp::keep_alive(&socket, port.settings.silence_timeout(), Duration::from_secs(welcome.timeout_s.into()));
    Ok(socket)
}
