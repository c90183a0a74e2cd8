//! The dialler's side of the handshake. It runs the tries that its search asks for, and commits to the first answer.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use rustix::io::Errno;
use selvedge_base::error::Error;
use selvedge_base::system::clock::RunTime;
use selvedge_base::system::lock;
use selvedge_wire::Identity;

use super::attempt::{Answer, Attempt, Connected};
use super::call::Call;
use super::candidates::{Candidate, Confidence};
use super::directory;
use super::local_port::uses_network;
use super::message::{Message, Prover, Refusal, Step, Stop};
use super::resume::{Resumption, Turn};
use super::search::{Action, Failure, Search};
use super::{Handshake, Shared, open_doorbell};
use crate::mailbox::{Ending, Mailbox};
use crate::service::{Timekeeper, has_passed, within};
use crate::shm::Memory;

/// How a call for a link's next rail ends if the peer lives, but does not have the link.
pub const FORGOTTEN: Error = Error::NoAnswer(Refusal::Forgotten.cause());
const WARN_AFTER: Duration = Duration::from_secs(10);
/// How long the descriptor that the `Welcome` will need is kept free for it.
const WELCOME_SOON: Duration = Duration::from_millis(250);

pub async fn dial(call: Call, mailbox: &Arc<Mailbox>) -> Ending {
    let port = &call.port;
    if call.address.identity() == Some(port.identity) && call.resumption.is_none() {
        return Ending::Connected(Box::new(Handshake::with_itself(port)));
    }
    let mut candidates = call.arrange();
    let no_path = !uses_network(port.settings.transports) && candidates.iter().any(|candidate| !candidate.own);
    if no_path {
        // Its last chance is to be here after all, on an interface that is newer than our port.
        candidates.retain(|candidate| candidate.own);
        candidates.iter_mut().for_each(|candidate| candidate.confidence = Confidence::Likely);
    }
    let _time = Timekeeper::start();
    let search = Mutex::new(Search::new(&candidates, call.patient, call.timeout, RunTime::now()));
    let dialler = Dialler { call: &call, candidates, search };
    let mut run = pin!(dialler.run(mailbox));
    let ending = match within(WARN_AFTER.saturating_sub(call.failing_for).max(WARN_AFTER / 10), run.as_mut()).await {
        Some(ending) => ending,
        None => {
            dialler.warn();
            run.await
        }
    };
    match ending {
        Ending::Failed(Error::NobodyListens | Error::PeerReplaced | Error::NoAnswer(_), _) if no_path => {
            Ending::Failed(Error::Unreachable(Refusal::NoPath.cause()), Vec::new())
        }
        ending => ending,
    }
}

struct Dialler<'a> {
    call: &'a Call,
    candidates: Vec<Candidate>,
    /// Only this task uses it. The lock is for its tries to share it.
    search: Mutex<Search>,
}

impl Dialler<'_> {
    async fn run(&self, mailbox: &Arc<Mailbox>) -> Ending {
        loop {
            let (at, answer) = match self.find().await {
                Ok(found) => found,
                Err(ending) => return ending,
            };
            lock(&self.search).handle_answer(at, RunTime::now());
            match self.commit(answer, mailbox).await.map_err(judge) {
                Ok(ending) | Err(Err(ending)) => return ending,
                Err(Ok(failure)) => lock(&self.search).handle_failure(at, failure, RunTime::now()),
            }
        }
    }

    fn warn(&self) {
        let (search, peer) = (lock(&self.search), self.call.address);
        if !search.has_sign_of_life() {
            selvedge_base::fault!("no link to {peer:?} after {WARN_AFTER:?}, still trying: {}", search.cause());
        } else if self.call.connection.is_none() {
            // A server, though, may take as long as it likes to accept.
            selvedge_base::fault!(
                "no link to {peer:?} after {WARN_AFTER:?}, still waiting: its process may be stopped"
            );
        }
    }

    /// Tries candidates until one answers.
    async fn find(&self) -> Result<(usize, Answer), Ending> {
        type Running<'a> = Pin<Box<dyn Future<Output = Result<Answer, Stop>> + Send + 'a>>;
        let mut running = Vec::<(usize, Running)>::new();
        poll_fn(|context| {
            let mut polled = 0;
            loop {
                while polled < running.len() {
                    let (at, attempt) = &mut running[polled];
                    match attempt.as_mut().poll(context) {
                        Poll::Pending => polled += 1,
                        Poll::Ready(Ok(answer)) => return Poll::Ready(Ok((*at, answer))),
                        Poll::Ready(Err(stop)) => {
                            lock(&self.search).handle_failure(*at, judge(stop)?, RunTime::now());
                            drop(running.remove(polled));
                        }
                    }
                }
                let action = lock(&self.search).next(RunTime::now());
                match action {
                    Action::Try(at, turn) => {
                        let Self { call, search, candidates } = self;
                        running.push((at, Box::pin(Attempt { call, search, at, candidate: candidates[at] }.run(turn))));
                    }
                    Action::Wait(until) if until.is_some_and(has_passed) => {}
                    Action::Wait(_) => return Poll::Pending,
                    Action::GiveUp(error) => return Poll::Ready(Err(Ending::Failed(error, Vec::new()))),
                }
            }
        })
        .await
    }

    async fn commit(&self, answer: Answer, mailbox: &Arc<Mailbox>) -> Result<Ending, Stop> {
        let Call { port, address, connection, resumption, .. } = self.call;
        if let Some(resumption) = resumption {
            return self.resume(resumption, answer, mailbox).await;
        }
        let peer = Identity(answer.challenge.identity);
        if peer == port.identity {
            return Ok(Ending::Connected(Box::new(Handshake::with_itself(port))));
        }
        let Ok(claim) = (if connection.is_none() { port.claim(peer) } else { Ok(None) }) else {
            return Ok(Ending::Linked(peer));
        };
        let prover = Prover::new(address.incarnation(), &port.key, &answer.hello, &answer.challenge);
        // The peer may call for a second rail before we have read its welcome to the first.
        let turn = Some(directory::open(&prover, true, answer.connected.local, port, mailbox));
        let serial = claim.as_ref().map_or(0, |claim| claim.serial);
        let handshake = match self.finish(answer, &prover, serial, mailbox).await {
            Err(Stop::Refused(Refusal::Linked, _)) if connection.is_none() => return Ok(Ending::Linked(peer)),
            finished => finished?.0,
        };
        if connection.is_none() && handshake.info.address.identity() != Some(peer) {
            return Err(Stop::Refusing(Refusal::Stranger));
        }
        Ok(Ending::Connected(Box::new(Handshake { claim, turn, connection: connection.is_some(), ..handshake })))
    }

    async fn resume(&self, resumption: &Resumption, answer: Answer, mailbox: &Mailbox) -> Result<Ending, Stop> {
        // While the peer's own call is under way, ours waits as for a slow process.
        let (Resumption { link, last, .. }, crossed) = (resumption, Stop::Socket(Errno::AGAIN));
        let ours = match link.leads.then(|| link.grant(*last)) {
            Some(None) => return Err(crossed),
            turn => turn.flatten(),
        };
        let (prover, rail) =
            (link.prover(&answer.hello, &answer.challenge), ours.as_ref().map_or(*last, |it| it.number));
        let (handshake, number) = match self.finish(answer, &prover, rail, mailbox).await {
            Err(Stop::Refused(Refusal::Linked, _)) => return Err(crossed),
            finished => finished?,
        };
        let turn = Some(ours.unwrap_or_else(|| Turn { link: link.clone(), number }));
        Ok(Ending::Resumed(Box::new(Handshake { turn, ..handshake })))
    }

    /// Sends the `Commit`, and returns what the `Welcome` makes, with the number that it gives the rail.
    async fn finish(
        &self,
        answer: Answer,
        prover: &Prover,
        rail: u64,
        mailbox: &Mailbox,
    ) -> Result<(Handshake, u64), Stop> {
        let Answer { connected: Connected { socket, local, ends }, permit, .. } = answer;
        let Call { port, connection, .. } = self.call;
        let slots = port.settings.ring_slots.clamp(2, crate::shm::SLOTS_MAX).next_power_of_two();
        let (memory, file) = local.then(|| Memory::create(slots)).transpose()?.unzip();
        let mut commit = port.introduction(Step::Commit, connection.as_ref().map_or(&[], |it| &it.data));
        let our_bell = mailbox.next_bell();
        (commit.header.bell, commit.header.ring_slots, commit.header.rail) = (our_bell, slots as u32, rail);
        if let Some(connection) = connection {
            *lock(&connection.ends) = Some(ends);
        }
        commit.header.ends = [ends.0.into(), ends.1.into()];
        let descriptors: Vec<_> = file.iter().flat_map(|file| [mailbox.doorbell_file.as_fd(), file.as_fd()]).collect();
        prover.sign(commit).send(&socket, &descriptors).await?;
        if permit.is_some() {
            // A doorbell that we cannot take would cost another handshake.
            within(WELCOME_SOON, socket.until_readable()).await;
        }
        drop((file, permit));

        let mut welcome = Message::receive(&socket, Step::Welcome).await?;
        prover.verify(&welcome)?;
        let shared = match memory {
            Some(memory) => {
                Some(Shared { memory, their_doorbell: open_doorbell(&mut welcome)?, our_bell, dialled: true })
            }
            None => None,
        };
        let number = welcome.header.rail;
        let mut handshake = Handshake::conclude(port, socket, welcome, shared, ends)?;
        // A listener, a proxy or a forwarded port may be the only way there.
        if !(local || handshake.info.candidates.contains(&ends.1)) {
            handshake.info.candidates.insert(0, ends.1);
        }
        Ok((handshake, number))
    }
}

/// What a try's stop means for the search, or else how it ends the call.
fn judge(stop: Stop) -> Result<Failure, Ending> {
    let error = match stop {
        Stop::Socket(Errno::ADDRINUSE) => Error::system("binding the local address")(Errno::ADDRINUSE),
        Stop::Socket(error) => return Ok(failure_of(error)),
        Stop::Refused(Refusal::Exhausted, _) => return Ok(Failure::PeerExhausted),
        Stop::Refused(Refusal::Closing, _) => return Ok(Failure::Refused),
        Stop::Refused(Refusal::Forgotten, _) => FORGOTTEN,
        Stop::Refused(Refusal::Rejected, data) => return Err(Ending::Failed(Error::Rejected, data)),
        // These may come from a stranger on another host that has the same address. The others are the peer's own word.
        Stop::Refused(refusal, _) | Stop::Refusing(refusal) => match refusal {
            Refusal::SomebodyElse | Refusal::Stranger | Refusal::Version => return Ok(Failure::Wrong(refusal)),
            _ => Error::Unreachable(refusal.cause()),
        },
        Stop::Failed(Error::System(_, number @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM))) => {
            return Ok(Failure::Exhausted(Errno::from_raw_os_error(number)));
        }
        Stop::Failed(error) => error,
    };
    Err(Ending::Failed(error, Vec::new()))
}

fn failure_of(error: Errno) -> Failure {
    match error {
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => Failure::Exhausted(error),
        Errno::CONNREFUSED => Failure::Refused,
        Errno::CONNRESET | Errno::CONNABORTED | Errno::PIPE => Failure::CutShort,
        Errno::TIMEDOUT => Failure::Silent,
        Errno::AGAIN => Failure::Slow,
        Errno::NETUNREACH | Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT => Failure::NoRoute,
        _ => Failure::HostUnreachable,
    }
}
