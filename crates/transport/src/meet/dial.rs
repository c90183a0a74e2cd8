//! The dialler's side of the handshake.

use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use selvedge_error::Error;
use selvedge_settings::Path;
use selvedge_system::random;
use selvedge_wire::{Address, Identity};

use super::greeting::{Greeting, Prover, Refusal, Step, Stop};
use super::host::{Host, uses_network};
use super::{Local, Meeting};
use crate::mailbox::{Mailbox, Outcome};
use crate::service::{sleep, until};
use crate::shm::Memory;
use crate::{LocalName, Socket, tcp};

/// Once another host has said no, the remaining addresses get this long to answer.
const GRACE: Duration = Duration::from_secs(1);
/// How often to call again after being cut off in the middle of a handshake.
const CUT_OFF_TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Whom to dial, and how.
#[derive(Clone)]
pub struct Call {
    pub host: Arc<Host>,
    pub address: Address,
    /// Whether to wait for somebody to start listening.
    pub patient: bool,
    /// The data of a connection, if it is one.
    pub connection: Option<Vec<u8>>,
    pub deadline: Instant,
}

/// An acceptor that has said who it is.
struct Answer {
    socket: Socket,
    local: bool,
    hello: Greeting,
    challenge: Greeting,
}

pub async fn dial(call: Call, mailbox: &Mailbox) -> Outcome {
    let (mut pause, mut cut_off) = (FIRST_PAUSE, 0);
    loop {
        let stop = match call.attempt(mailbox).await {
            Ok(outcome) => return outcome,
            Err(stop) => stop,
        };
        let again = match stop {
            Stop::Socket(Errno::CONNRESET | Errno::PIPE) => {
                cut_off += 1;
                cut_off < CUT_OFF_TRIES
            }
            Stop::Socket(error) => call.patient && !is_ours(error) && Instant::now() < call.deadline,
            _ => false,
        };
        if !again {
            return failure(stop);
        }
        sleep(pause).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

/// Whether an error tells of a shortage here, not of the peer.
fn is_ours(error: Errno) -> bool {
    matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
}

fn failure(stop: Stop) -> Outcome {
    let error = match stop {
        Stop::Refused(Refusal::Rejected, data) => return Outcome::Failed(Error::Rejected, data),
        Stop::Refused(refusal, _) | Stop::Refusing(refusal) => Error::Unreachable(refusal.cause()),
        Stop::Socket(error) if is_ours(error) => Error::system("connecting")(error),
        Stop::Socket(Errno::CONNREFUSED) => Error::Unreachable("nobody listens at its address"),
        Stop::Socket(Errno::TIMEDOUT) => Error::Unreachable("it did not answer in time"),
        Stop::Socket(Errno::CONNRESET | Errno::PIPE) => {
            Error::Unreachable("it hung up during the handshake, so it has died or does not run Selvedge")
        }
        Stop::Socket(_) => Error::Unreachable("no route leads to it"),
        Stop::Failed(error) => error,
    };
    Outcome::Failed(error, Vec::new())
}

/// How much a failure tells. A shortage here comes first, then a peer's own word.
fn weight(stop: &Stop) -> u8 {
    match stop {
        Stop::Socket(error) if is_ours(*error) => 4,
        Stop::Refused(Refusal::SomebodyElse, _) | Stop::Socket(Errno::CONNREFUSED) => 1,
        Stop::Socket(Errno::CONNRESET | Errno::PIPE) => 2,
        Stop::Socket(_) => 0,
        _ => 3,
    }
}

impl Call {
    async fn attempt(&self, mailbox: &Mailbox) -> Result<Outcome, Stop> {
        let answer = match self.address.is_plain() && self.connection.is_none() {
            true => until(self.deadline.max(Instant::now() + GRACE), self.find()).await.ok_or(Errno::TIMEDOUT)?,
            // A peer whose kernel answers may be stopped, or may not have accepted yet.
            false => self.find().await,
        };
        self.commit(answer?, mailbox).await
    }

    /// Tries shared memory, and then every IP address at once.
    async fn find(&self) -> Result<Answer, Stop> {
        let (host, port) = (&self.host, self.address.port());
        let mut targets: Vec<_> = self.address.hosts().map(|ip| SocketAddr::new(ip, port)).collect();
        if self.address.is_plain() {
            targets = vec![self.address.socket_addr()];
        }
        let here: Vec<_> = targets.iter().copied().filter(|target| host.is_local(target.ip())).collect();
        if host.settings.transports.contains(Path::Shm) && !here.is_empty() {
            for name in [(Ipv4Addr::UNSPECIFIED, port).into(), here[0]].map(LocalName::beside) {
                match Socket::connect_local_patiently(&name).await {
                    Ok(socket) => match self.hello(socket, true).await {
                        Err(Stop::Refused(Refusal::SomebodyElse, _)) => {}
                        answer => return answer,
                    },
                    Err(error) if is_ours(error) => return Err(error.into()),
                    Err(_) => {}
                }
            }
        }
        if here.len() == targets.len() {
            targets.truncate(1);
        } else if !uses_network(host.settings.transports) {
            return Err(Stop::Refusing(Refusal::NoPath));
        }
        self.race(targets).await
    }

    async fn race(&self, targets: Vec<SocketAddr>) -> Result<Answer, Stop> {
        let mut running: Vec<_> =
            targets.into_iter().map(|target| (target, Box::pin(self.hello_over_tcp(target)))).collect();
        let (mut worst, mut give_up) = (Stop::Socket(Errno::NETUNREACH), None);
        while !running.is_empty() {
            let next = poll_fn(|context| {
                let ready =
                    running.iter_mut().enumerate().find_map(|(at, (_, hello))| match hello.as_mut().poll(context) {
                        Poll::Ready(result) => Some((at, result)),
                        Poll::Pending => None,
                    });
                ready.map_or(Poll::Pending, Poll::Ready)
            });
            let next = match give_up {
                Some(deadline) => until(deadline, next).await,
                None => Some(next.await),
            };
            let (at, stop) = match next {
                Some((_, Ok(answer))) => return Ok(answer),
                Some((at, Err(stop))) => (at, stop),
                None => break,
            };
            // A bridge's address is the same on every host, so a refusal from our own says nothing.
            if weight(&stop) > 0 && !self.host.is_local(running[at].0.ip()) {
                give_up.get_or_insert(Instant::now() + GRACE);
            }
            drop(running.swap_remove(at));
            if weight(&stop) >= weight(&worst) {
                worst = stop;
            }
        }
        Err(worst)
    }

    async fn hello_over_tcp(&self, target: SocketAddr) -> Result<Answer, Stop> {
        let socket = until(self.deadline.max(Instant::now() + GRACE), Socket::connect(target))
            .await
            .ok_or(Errno::TIMEDOUT)??;
        tcp::tune(&socket, self.host.settings.network_timeout);
        self.hello(socket, false).await
    }

    async fn hello(&self, socket: Socket, local: bool) -> Result<Answer, Stop> {
        let mut hello = Greeting::new(Step::Hello);
        (hello.identity, hello.paths, hello.nonce) = (self.host.identity.0, self.host.paths.bits(), random()?);
        hello.wanted = self.address.identity().map_or(0, |identity| identity.0);
        hello.flags |= if self.connection.is_some() { Greeting::CONNECTION } else { 0 };
        hello.flags |= if self.address.incarnation().is_some() { Greeting::INVITED } else { 0 };
        // A refusal may be there already, and says more than the failure to send.
        let sent = hello.send(&socket, &[], &[]).await;
        let challenge = Greeting::receive(&socket, Step::Challenge).await?.greeting;
        if hello.wanted != 0 && hello.wanted != challenge.identity {
            return Err(Stop::Refused(Refusal::SomebodyElse, Vec::new()));
        }
        sent.map(|()| Answer { socket, local, hello, challenge })
    }

    async fn commit(&self, answer: Answer, mailbox: &Mailbox) -> Result<Outcome, Stop> {
        let Answer { socket, local, hello, challenge } = answer;
        let (host, peer) = (&self.host, Identity(challenge.identity));
        if peer == host.identity {
            return Ok(Outcome::Met(Box::new(Meeting::with_itself(host))));
        }
        let Ok(seat) = (if self.connection.is_none() { host.seat(peer) } else { Ok(None) }) else {
            return Ok(Outcome::Linked(peer));
        };
        let prover = Prover::new(self.address.incarnation(), &host.key, &hello, &challenge);
        let slots = host.settings.ring_slots.clamp(2, crate::shm::SLOTS_MAX).next_power_of_two();
        let (memory, file) = local.then(|| Memory::create(slots)).transpose()?.unzip();
        let mut commit = host.greeting(Step::Commit);
        (commit.bell, commit.ring_slots) = (mailbox.next_bell(), slots as u64);
        let data = self.connection.as_deref().unwrap_or_default();
        let descriptors: Vec<_> = file.iter().flat_map(|file| [mailbox.doorbell_file.as_fd(), file.as_fd()]).collect();
        prover.sign(commit, data).send(&socket, data, &descriptors).await?;
        drop(file);

        let welcome = match Greeting::receive(&socket, Step::Welcome).await {
            Err(Stop::Refused(Refusal::Linked, _)) if self.connection.is_none() => return Ok(Outcome::Linked(peer)),
            // The program has seen the request, so it must not come again.
            Err(Stop::Socket(error)) if self.connection.is_some() && !is_ours(error) => {
                return Err(Error::PeerDied.into());
            }
            welcome => welcome?,
        };
        prover.verify(&welcome)?;
        let local = memory.map(|memory| Local { memory, bell: commit.bell, dialled: true });
        let nominal = (host.address.socket_addr(), self.address.socket_addr());
        let meeting = Meeting::conclude(host, socket, welcome, local, nominal)?;
        if self.connection.is_none() && meeting.info.address.identity() != Some(peer) {
            return Err(Stop::Refusing(Refusal::Stranger));
        }
        Ok(Outcome::Met(Box::new(Meeting { seat, connection: self.connection.is_some(), ..meeting })))
    }
}
