//! The acceptor's side of the handshake.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use selvedge_error::Error;
use selvedge_settings::Paths;
use selvedge_system::random;
use selvedge_wire::{Address, Identity};

use super::binding::Sockets;
use super::greeting::{Greeting, Message, Prover, Refusal, Step, Stop};
use super::host::{Host, uses_network};
use super::{Local, Meeting};
use crate::mailbox::{Mail, Mailbox, Outcome};
use crate::service::{Service, Task, readable, sleep, until};
use crate::shm::Memory;
use crate::{Socket, tcp};

/// The most unfinished handshakes on one socket. Beyond that, callers wait in the kernel.
const UNFINISHED_MAX: usize = 64;
/// How long a handshake may take, and how long when others wait. A caller that is cut off calls again.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);
const CROWD_PAUSE: Duration = Duration::from_millis(2);

/// A caller that has proved the secret, and waits for our word.
pub struct Caller {
    socket: Socket,
    pub commit: Message,
    prover: Prover,
    memory: Option<Memory>,
    /// Our end and the caller's.
    pub ends: (SocketAddr, SocketAddr),
}

impl Sockets {
    /// Answers callers until the tasks are dropped, and gives those that prove the secret to `admit`.
    pub(super) fn answer<A>(self, service: &Service, host: &Arc<Host>, connections: bool, admit: A) -> Vec<Task>
    where
        A: Fn(Caller) + Clone + Send + Sync + 'static,
    {
        let listeners = [(self.network, false), (self.local, true)].into_iter();
        let start = |(socket, local): (Option<Socket>, bool)| {
            let door = Door { host: host.clone(), local, connections };
            Some(service.spawn(door.listen(service.clone(), socket?, admit.clone())))
        };
        listeners.filter_map(start).collect()
    }

    /// Makes a link with each caller, and posts it to a worker.
    pub(crate) fn make_links(self, service: &Service, host: &Arc<Host>, mailbox: &Arc<Mailbox>) -> Vec<Task> {
        let (owner, mailbox, spawner) = (host.clone(), mailbox.clone(), service.clone());
        self.answer(service, host, false, move |caller| {
            let (host, mailbox) = (owner.clone(), mailbox.clone());
            let Ok(seat) = host.seat(Identity(caller.commit.greeting.identity)) else {
                return caller.refuse(Refusal::Linked, &[]);
            };
            spawner.detach(async move {
                if let Ok(meeting) = caller.welcome(&host, &mailbox, &[]).await {
                    mailbox.post(Mail {
                        host,
                        attempt: None,
                        outcome: Outcome::Met(Box::new(Meeting { seat, ..meeting })),
                    });
                }
            });
        })
    }
}

#[derive(Clone)]
struct Door {
    host: Arc<Host>,
    local: bool,
    connections: bool,
}

impl Door {
    async fn listen(self, service: Service, listener: Socket, admit: impl Fn(Caller) + Clone + Send + 'static) {
        let mut unfinished = VecDeque::<(Instant, Task)>::new();
        loop {
            unfinished.retain(|(_, task)| !task.is_finished());
            if unfinished.len() >= UNFINISHED_MAX {
                if unfinished[0].0.elapsed() < PATIENCE_IN_A_CROWD {
                    sleep(CROWD_PAUSE).await;
                    continue;
                }
                unfinished.pop_front();
            }
            match listener.accept() {
                Ok(socket) => {
                    unfinished.push_back((Instant::now(), service.spawn(self.clone().greet(socket, admit.clone()))))
                }
                Err(Errno::AGAIN) => readable(listener.as_fd(), None).await,
                Err(Errno::MFILE | Errno::NFILE) => {
                    let mut refused = false;
                    service.with_spare_descriptor(|| {
                        refused = listener.accept().map(|socket| refuse(&socket, Refusal::Exhausted, &[])).is_ok();
                    });
                    if !refused {
                        sleep(CROWD_PAUSE).await;
                        readable(listener.as_fd(), None).await;
                    }
                }
                Err(_) => sleep(CROWD_PAUSE).await,
            }
        }
    }

    async fn greet(self, socket: Socket, admit: impl Fn(Caller)) {
        let refusal = match until(Instant::now() + PATIENCE, self.challenge(&socket)).await {
            Some(Ok((commit, prover, memory))) => {
                let nominal = Address::from_bytes(&commit.greeting.address).map(|it| it.socket_addr());
                let ours = self.host.address.socket_addr();
                let ends = if self.local { (ours, nominal.unwrap_or(ours)) } else { socket.ends() };
                return admit(Caller { socket, commit, prover, memory, ends });
            }
            Some(Err(Stop::Refusing(refusal))) => refusal,
            Some(Err(Stop::Socket(Errno::MFILE) | Stop::Failed(Error::System(..)))) => Refusal::Exhausted,
            Some(Err(Stop::Failed(_))) => Refusal::Stranger,
            Some(Err(Stop::Socket(_) | Stop::Refused(..))) | None => return,
        };
        refuse(&socket, refusal, &[]);
    }

    async fn challenge(&self, socket: &Socket) -> Result<(Message, Prover, Option<Memory>), Stop> {
        let host = &self.host;
        if self.local {
            socket.local_peer()?;
        } else {
            tcp::tune(socket, host.settings.network_timeout);
        }
        let hello = Greeting::receive(socket, Step::Hello).await?.greeting;
        let invited = hello.has(Greeting::INVITED);
        let common = Paths::from_bits(hello.paths & host.paths.bits());
        let objections = [
            (hello.wanted != 0 && hello.wanted != host.identity.0, Refusal::SomebodyElse),
            (hello.has(Greeting::CONNECTION) != self.connections, Refusal::WrongKind),
            (!invited && !host.admits_anyone, Refusal::Private),
            (!self.local && !uses_network(common) && hello.identity != host.identity.0, Refusal::NoPath),
        ];
        if let Some(&(_, refusal)) = objections.iter().find(|(holds, _)| *holds) {
            return Err(Stop::Refusing(refusal));
        }
        // Until the caller has proved the secret, it learns only a hash of the incarnation.
        let mut challenge = Greeting::new(Step::Challenge);
        (challenge.identity, challenge.nonce) = (host.identity.0, random()?);
        challenge.send(socket, &[], &[]).await?;

        let mut commit = Greeting::receive(socket, Step::Commit).await?;
        let prover = Prover::new(invited.then_some(host.incarnation), &host.key, &hello, &challenge);
        prover.verify(&commit)?;
        let claimed = Address::from_bytes(&commit.greeting.address)?.identity();
        if claimed != Some(Identity(commit.greeting.identity)) || claimed == Some(host.identity) {
            return Err(Stop::Refusing(Refusal::Stranger));
        }
        let memory = match self.local {
            true => {
                let file = commit.descriptors.pop().ok_or(Stop::Refusing(Refusal::Stranger))?;
                Some(Memory::open(&file, commit.greeting.ring_slots as usize)?)
            }
            false => None,
        };
        Ok((commit, prover, memory))
    }
}

fn refuse(socket: &Socket, refusal: Refusal, data: &[u8]) {
    match refusal {
        // A caller tries every address that it has, and may call while we do.
        Refusal::Linked | Refusal::SomebodyElse | Refusal::Rejected => {}
        _ => tracing::warn!("refused a caller: {}", refusal.cause()),
    }
    refusal.send(socket, data);
}

impl Caller {
    pub(super) fn is_inherited(&self) -> bool {
        self.socket.is_inherited()
    }

    pub(super) fn refuse(self, refusal: Refusal, data: &[u8]) {
        refuse(&self.socket, refusal, data);
    }

    /// Ends the handshake on behalf of `host`, which for a connection is not the listener.
    pub(super) async fn welcome(self, host: &Host, mailbox: &Mailbox, data: &[u8]) -> Result<Meeting, Stop> {
        let mut greeting = host.greeting(Step::Welcome);
        greeting.bell = mailbox.next_bell();
        let local = self.memory.map(|memory| Local { memory, bell: greeting.bell, dialled: false });
        let doorbell = [mailbox.doorbell_file.as_fd()];
        self.prover.sign(greeting, data).send(&self.socket, data, &doorbell[..usize::from(local.is_some())]).await?;
        let meeting = Meeting::conclude(host, self.socket, self.commit, local, self.ends)?;
        Ok(Meeting { data: Vec::new(), ..meeting })
    }
}
