//! The acceptor's side of the handshake.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use selvedge_base::error::Error;
use selvedge_base::settings::Paths;
use selvedge_base::system::random;
use selvedge_wire::{Address, Identity};

use super::directory::{self, Found};
use super::local_port::{LinkClaim, LocalPort, uses_network};
use super::message::{Header, Message, Prover, Refusal, Step, Stop};
use super::permits::{Permit, has_spare_descriptors};
use super::resume::{Joined, Turn};
use super::{Handshake, Shared, open_doorbell};
use crate::mailbox::{Ending, Mail, Mailbox};
use crate::service::{Service, Task, sleep, within};
use crate::shm::{Doorbell, Memory};
use crate::{Socket, crowding, tcp};

/// How long a handshake may take, and how long when others wait. A caller that is cut off calls again.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);
/// How soon to look again when no caller can be taken.
const PAUSE: Duration = Duration::from_millis(20);

/// Takes the callers that prove the secret. It runs on the service thread.
pub trait Admit: Send + Sync + 'static {
    /// Whether its callers ask for connections, and not for the one link between two ports.
    const CONNECTIONS: bool;

    fn admit(&self, caller: Caller);

    /// Whether further callers had better wait in the kernel.
    fn is_full(&self) -> bool {
        false
    }
}

/// Admits no new link.
pub struct Nobody;

impl Admit for Nobody {
    const CONNECTIONS: bool = false;

    fn admit(&self, caller: Caller) {
        refuse(&caller.socket, Refusal::Private, &[]);
    }
}

/// A caller that has proved the secret, and waits for our word.
pub struct Caller {
    pub socket: Socket,
    pub credentials: Credentials,
}

/// What a caller has brought.
pub struct Credentials {
    pub commit: Message,
    prover: Prover,
    shm: Option<(Memory, Doorbell)>,
    /// The link for which it wants another rail.
    resumed: Option<Found>,
    /// Our end and the caller's.
    pub ends: (SocketAddr, SocketAddr),
}

/// Where a port listens.
#[derive(Default)]
pub(crate) struct Sockets {
    pub network: Option<Socket>,
    pub local: Option<Socket>,
}

impl Sockets {
    /// Answers callers until the tasks are dropped.
    pub(super) fn answer(self, service: &Service, port: &Arc<LocalPort>, admit: impl Admit) -> Vec<Task> {
        let admit = Arc::new(admit);
        let start = |(socket, local): (Option<Socket>, bool)| {
            let acceptor = Arc::new(Acceptor { port: port.clone(), local, admit: admit.clone() });
            Some(service.spawn(acceptor.listen(service.clone(), socket?)))
        };
        [(self.network, false), (self.local, true)].into_iter().filter_map(start).collect()
    }

    /// Makes a link with each caller, and posts it to a worker.
    pub(crate) fn make_links(self, service: &Service, port: &Arc<LocalPort>, mailbox: &Arc<Mailbox>) -> Vec<Task> {
        self.answer(service, port, MakeLinks { service: service.clone(), port: port.clone(), mailbox: mailbox.clone() })
    }
}

struct MakeLinks {
    service: Service,
    port: Arc<LocalPort>,
    mailbox: Arc<Mailbox>,
}

impl Admit for MakeLinks {
    const CONNECTIONS: bool = false;

    fn admit(&self, caller: Caller) {
        let (local, mailbox) = (self.port.clone(), self.mailbox.clone());
        let peer = Identity(caller.credentials.commit.header.identity);
        let Ok(claim) = local.claim(peer) else {
            mailbox.post(Mail { local, attempt: None, ending: Ending::Doubted(peer) });
            return refuse(&caller.socket, Refusal::Linked, &[]);
        };
        self.service.detach(async move {
            if let Ok(handshake) = caller.welcome(&local, claim, &mailbox, &[]).await {
                let ending = Ending::Connected(Box::new(handshake));
                mailbox.post(Mail { local, attempt: None, ending });
            }
        });
    }
}

/// Answers the callers of one listening socket.
pub struct Acceptor<A> {
    pub port: Arc<LocalPort>,
    pub local: bool,
    pub admit: Arc<A>,
}

impl<A: Admit> Acceptor<A> {
    async fn listen(self: Arc<Self>, service: Service, listener: Socket) {
        let mut unfinished = Vec::<Task>::new();
        loop {
            listener.until_readable().await;
            if self.admit.is_full() {
                sleep(PAUSE).await;
                continue;
            }
            let permit = self.port.permits.accepting.take(PATIENCE_IN_A_CROWD).await;
            unfinished.retain(|task| !task.is_finished());
            let mut taken = true;
            match listener.accept() {
                Ok(socket) => unfinished.push(service.spawn(self.clone().greet(socket, permit))),
                Err(Errno::MFILE | Errno::NFILE) => service.with_spare_descriptor(|| {
                    taken = listener.accept().map(|socket| refuse(&socket, Refusal::Exhausted, &[])).is_ok();
                }),
                Err(_) => taken = false,
            }
            if !taken {
                sleep(PAUSE).await;
            }
        }
    }

    async fn greet(self: Arc<Self>, socket: Socket, permit: Permit) {
        let refusal = match within(PATIENCE, self.examine(&socket, permit)).await {
            Some(Ok(mut credentials)) => match credentials.resumed.take() {
                Some(found) if credentials.commit.header.has(Header::JOIN) => {
                    return Caller { socket, credentials }.join(found).await;
                }
                Some(found) => return Caller { socket, credentials }.resume(found).await,
                None => return self.admit.admit(Caller { socket, credentials }),
            },
            Some(Err(Stop::Refusing(refusal))) => refusal,
            Some(Err(Stop::Socket(Errno::MFILE) | Stop::Failed(Error::System(..)))) => Refusal::Exhausted,
            Some(Err(Stop::Failed(_))) => Refusal::Stranger,
            Some(Err(Stop::Socket(_) | Stop::Refused(..))) | None => return,
        };
        refuse(&socket, refusal, &[]);
    }

    async fn examine(&self, socket: &Socket, permit: Permit) -> Result<Credentials, Stop> {
        if self.local {
            socket.local_peer()?;
        } else {
            tcp::tune(socket, self.port.settings.silence_timeout());
        }
        let hello = permit.unless_recalled(Message::receive(socket, Step::Hello)).await.ok_or(Errno::TIMEDOUT)??;
        let mut challenge = pin!(self.challenge(socket, hello.header));
        match permit.unless_recalled(challenge.as_mut()).await {
            Some(credentials) => credentials,
            // It speaks our protocol, so it is probably only short of a processor.
            None if has_spare_descriptors() => {
                drop(permit);
                challenge.await
            }
            None => Err(Errno::TIMEDOUT.into()),
        }
    }

    /// Why a caller that wants a new link gets none.
    fn objection(&self, hello: &Header) -> Option<Refusal> {
        let port = &self.port;
        let common = Paths::from_bits(hello.paths & port.paths.bits());
        let objections = [
            (hello.wanted != 0 && hello.wanted != port.identity.0, Refusal::SomebodyElse),
            (hello.has(Header::RESUME), Refusal::Forgotten),
            (port.is_closing.load(Relaxed), Refusal::Closing),
            (hello.has(Header::CONNECTION) != A::CONNECTIONS, Refusal::WrongKind),
            (!hello.has(Header::INVITED) && !port.admits_anyone, Refusal::Private),
            (!self.local && !uses_network(common) && hello.identity != port.identity.0, Refusal::NoPath),
        ];
        objections.into_iter().find_map(|(holds, refusal)| holds.then_some(refusal))
    }

    pub async fn challenge(&self, socket: &Socket, hello: Header) -> Result<Credentials, Stop> {
        let resumed = hello.has(Header::RESUME).then(|| directory::find(&hello)).flatten();
        let resumed = resumed.filter(|found| found.link.is_local == self.local);
        if let Some(refusal) = self.objection(&hello).filter(|_| resumed.is_none()) {
            return Err(Stop::Refusing(refusal));
        }
        let port = resumed.as_ref().map_or(&self.port, |found| &found.link.port);
        // Until the caller has proved the secret, it learns only a hash of the incarnation.
        let mut challenge = Header::new(Step::Challenge);
        (challenge.identity, challenge.nonce) = (port.identity.0, random()?);
        Message::new(challenge, &[]).send(socket, &[]).await?;
        let mut commit = Message::receive(socket, Step::Commit).await?;
        let prover = match &resumed {
            Some(found) => found.link.prover(&hello, &challenge),
            None => Prover::new(hello.has(Header::INVITED).then_some(port.incarnation), &port.key, &hello, &challenge),
        };
        prover.verify(&commit)?;
        let claimed = Address::from_bytes(&commit.header.address)?.identity();
        if claimed != Some(Identity(commit.header.identity)) || claimed == Some(port.identity) && resumed.is_none() {
            return Err(Stop::Refusing(Refusal::Stranger));
        }
        if !self.local {
            return Ok(Credentials { commit, prover, shm: None, resumed, ends: socket.ends() });
        }
        let file = commit.descriptors.pop().ok_or(Stop::Refusing(Refusal::Stranger))?;
        let shm = Some((Memory::open(&file, commit.header.ring_slots as usize)?, open_doorbell(&mut commit)?));
        let [theirs, ours] = commit.header.ends.map(SocketAddr::from);
        Ok(Credentials { commit, prover, shm, resumed, ends: (ours, theirs) })
    }
}

pub fn refuse(socket: &Socket, refusal: Refusal, data: &[u8]) {
    match refusal {
        // A caller tries every address that it has, and may call while we do.
        Refusal::Linked | Refusal::SomebodyElse | Refusal::Rejected | Refusal::Closing | Refusal::Forgotten => {}
        _ => selvedge_base::fault!("refused a caller {}: {}", socket.origin(), refusal.cause()),
    }
    refusal.send(socket, data);
}

impl Caller {
    /// Ends the handshake on behalf of `port`, which for a connection is not the listener.
    pub(super) async fn welcome(
        self,
        port: &Arc<LocalPort>,
        claim: Option<LinkClaim>,
        mailbox: &Arc<Mailbox>,
        data: &[u8],
    ) -> Result<Handshake, Stop> {
        let Credentials { prover, shm, .. } = &self.credentials;
        let turn = directory::open(prover, false, shm.is_some(), port, mailbox);
        self.finish(turn, claim, mailbox, data).await
    }

    /// Gives a link its next rail, unless another call has got there first.
    async fn resume(self, Found { link, mailbox }: Found) {
        let number = self.credentials.commit.header.rail;
        let turn = if link.leads { link.grant(number) } else { Some(Turn { link: link.clone(), number }) };
        let (Some(turn), Some(mailbox)) = (turn, mailbox.upgrade()) else {
            return refuse(&self.socket, Refusal::Linked, &[]);
        };
        if let Ok(handshake) = self.finish(turn, None, &mailbox, &[]).await {
            mailbox.post(Mail {
                local: link.port.clone(),
                attempt: None,
                ending: Ending::Resumed(Box::new(handshake)),
            });
        }
    }

    /// Gives a link's rail a further socket, if descriptors are plentiful. The caller does without it otherwise.
    async fn join(self, Found { link, mailbox }: Found) {
        let Self { socket, credentials: Credentials { commit, prover, .. } } = self;
        let Some(mailbox) = mailbox.upgrade().filter(|_| !link.is_local && crowding::spare() > 0) else { return };
        if prover.sign(link.port.introduction(Step::Welcome, &[])).send(&socket, &[]).await.is_ok() {
            let theirs = Duration::from_secs(commit.header.timeout_s.into());
            tcp::keep_alive(&socket, link.port.settings.silence_timeout(), theirs);
            let (local, rail) = (link.port.clone(), commit.header.rail);
            mailbox.post(Mail {
                local,
                attempt: None,
                ending: Ending::Joined(Joined { link, rail, socket: Ok(socket) }),
            });
        }
    }

    async fn finish(
        self,
        turn: Turn,
        claim: Option<LinkClaim>,
        mailbox: &Mailbox,
        data: &[u8],
    ) -> Result<Handshake, Stop> {
        let Self { socket, credentials: Credentials { commit, prover, shm, ends, .. } } = self;
        let (mut welcome, our_bell) = (turn.link.port.introduction(Step::Welcome, data), mailbox.next_bell());
        (welcome.header.bell, welcome.header.rail) = (our_bell, claim.as_ref().map_or(turn.number, |it| it.serial));
        let shared = shm.map(|(memory, their_doorbell)| Shared { memory, their_doorbell, our_bell, dialled: false });
        let doorbell = [mailbox.doorbell_file.as_fd()];
        prover.sign(welcome).send(&socket, &doorbell[..usize::from(shared.is_some())]).await?;
        let handshake = Handshake::conclude(&turn.link.port, socket, commit, shared, ends)?;
        Ok(Handshake { data: Vec::new(), claim, turn: Some(turn), ..handshake })
    }
}
