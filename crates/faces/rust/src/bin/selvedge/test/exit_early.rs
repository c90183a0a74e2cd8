//! The cases in which a peer exits without closing anything. The client starts that peer, and the server meets it.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use selvedge::{
    Address, Endpoint, Error, Filter, Key, Level, Memory, Message, Operation, Options, Peer, Protocol, Region, Rights,
    Source,
};
use serde::{Deserialize, Serialize};

use super::trial::{Guarded, Trial};
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::helper::{Helper, Job};
use crate::pair::{CONTROL, Role};
use crate::pattern;
use crate::placement::Placement;

/// The tag of the leaver's greeting, and of the word that lets it go.
const HANDSHAKE: u64 = CONTROL + 1;
/// No message has this tag.
const SILENCE: u64 = CONTROL + 2;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Conduct {
    /// It exits as soon as its operation has ended. The data must arrive.
    SenderDone,
    /// It exits as soon as its operation has started. The data arrives whole, or the receiver gets an error.
    SenderMidway,
    /// It exits as the survivor starts an operation, which must end.
    Receiver,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Verb {
    Send,
    Tagged,
    WriteData,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Departure {
    conduct: Conduct,
    verb: Verb,
    /// Whether the receiver is waiting before the exit.
    posted: bool,
}

#[derive(Serialize, Deserialize)]
struct Script {
    departure: Departure,
    survivor: Address,
    key: Key,
    size: usize,
    seed: u64,
    placement: Placement,
}

pub fn departures() -> impl Iterator<Item = Departure> {
    [Conduct::SenderDone, Conduct::SenderMidway, Conduct::Receiver].into_iter().flat_map(|conduct| {
        let both = move |verb| [true, false].map(|posted| Departure { conduct, verb, posted });
        [Verb::Send, Verb::Tagged, Verb::WriteData].into_iter().flat_map(both)
    })
}

impl Departure {
    pub fn sizes(self, max_size: usize) -> [usize; 2] {
        // A long message cannot end before its receive is posted.
        let waits = self.conduct == Conduct::SenderDone && !self.posted && self.verb != Verb::WriteData;
        [8, if waits { 4096 } else { max_size }].map(|size| size.min(max_size))
    }

    fn filter(self, seed: u64) -> Filter {
        if self.verb == Verb::Send { Filter::plain() } else { Filter::tagged(seed) }
    }

    fn start<B: Source>(
        self,
        endpoint: &Endpoint,
        to: (Peer, Key),
        seed: u64,
        level: Level,
        buffer: B,
    ) -> Operation<'_, B> {
        let eager = self.conduct == Conduct::SenderDone && !self.posted;
        let options = Options::new().level(level).protocol(if eager { Protocol::Eager } else { Protocol::Auto });
        match self.verb {
            Verb::Send => endpoint.send_with(to.0, options, buffer),
            Verb::Tagged => endpoint.send_with(to.0, options.tag(seed), buffer),
            Verb::WriteData => endpoint.write_with(to.0, to.1, 0, options.data(seed), buffer),
        }
    }
}

impl fmt::Display for Departure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let conduct = ["sender-done", "sender-midway", "receiver"][self.conduct as usize];
        let verb = ["send", "tagged", "write-data"][self.verb as usize];
        write!(out, "{conduct}/{verb}/{}", if self.posted { "posted" } else { "unposted" })
    }
}

pub fn run(trial: &Trial, departure: Departure, placement: &Placement) -> Result<()> {
    if trial.role == Role::Client {
        let (survivor, key) = trial.hear()?;
        let (leaver, mut channel) = Helper::start(Job::Leaver, "the peer that exits")?;
        let (size, seed, placement) = (trial.size, trial.seed, placement.clone());
        channel.send(&Script { departure, survivor, key, size, seed, placement })?;
        channel.await_end(trial.time_left())?;
        leaver.finish_within(trial.time_left())?;
        return trial.sync();
    }
    let region = trial.endpoint.expose(trial.blank(trial.size)?, Rights::WRITE)?;
    let invite = || trial.tell(&(trial.endpoint.address(), region.key()));
    match departure.conduct {
        Conduct::SenderDone => {
            let receive = || Ok(trial.endpoint.recv_with(departure.filter(trial.seed), trial.blank(trial.size)?));
            let early = (departure.posted && departure.verb != Verb::WriteData).then(receive).transpose()?;
            invite()?;
            if departure.verb == Verb::WriteData {
                return await_write(trial, departure, region);
            }
            trial.sync()?;
            check(trial, trial.end(early.map_or_else(receive, Ok::<_, anyhow::Error>)?)?)
        }
        Conduct::SenderMidway => invite().and_then(|()| outlive_sender(trial, departure, region)),
        Conduct::Receiver => invite().and_then(|()| outlive_receiver(trial, departure)),
    }
}

fn await_write(trial: &Trial, departure: Departure, region: Region<Guarded>) -> Result<()> {
    if !departure.posted {
        trial.sync()?;
    }
    // Notices of earlier cases that were cut short may come first.
    while trial.take(trial.endpoint.next_notice())?.data != trial.seed {}
    trial.check(region.into_inner(), &trial.payload())?;
    if departure.posted { trial.sync() } else { Ok(()) }
}

fn outlive_sender(trial: &Trial, departure: Departure, region: Region<Guarded>) -> Result<()> {
    let (leaver, _) = meet(trial)?;
    let filter = departure.filter(trial.seed).from(leaver);
    let receive = || Ok::<_, anyhow::Error>(trial.endpoint.recv_with(filter, trial.blank(trial.size)?));
    let early = departure.posted.then(receive).transpose()?;
    let_go(trial, leaver)?;
    await_exit(trial, leaver)?;
    match trial.end(early.map_or_else(receive, Ok)?) {
        Ok(message) => check(trial, message)?,
        Err(error) => ensure!(error.is_peer_failure(), "the receive ended with: {error}"),
    }
    if trial.endpoint.next_notice().timeout(Duration::ZERO).wait().is_ok_and(|notice| notice.data == trial.seed) {
        trial.check(region.into_inner(), &trial.payload())?;
    }
    Ok(())
}

fn outlive_receiver(trial: &Trial, departure: Departure) -> Result<()> {
    let (leaver, source) = (meet(trial)?, trial.source()?);
    let_go(trial, leaver.0)?;
    match trial.end(departure.start(&trial.endpoint, leaver, trial.seed, Level::Match, source)) {
        Ok(_) if !departure.posted && departure.verb != Verb::WriteData => {
            bail!("a send that nobody received succeeded")
        }
        Ok(_) => {}
        Err(error) => ensure!(error.is_peer_failure(), "the operation ended with: {error}"),
    }
    await_exit(trial, leaver.0)?;
    let later = trial.end(departure.start(&trial.endpoint, leaver, trial.seed, Level::Inject, trial.source()?)).err();
    ensure!(later.is_some_and(Error::is_peer_failure), "an operation after the exit ended with {later:?}");
    Ok(())
}

fn check(trial: &Trial, message: Message<Guarded>) -> Result<()> {
    ensure!(message.header.len == trial.size, "the message came with {:?}", message.header);
    trial.check(message.buffer, &trial.payload())
}

fn meet(trial: &Trial) -> Result<(Peer, Key)> {
    let greeting = trial.end(trial.endpoint.recv_tagged(HANDSHAKE, vec![0; Address::LEN + Key::LEN]))?.buffer;
    Ok((trial.endpoint.connect(Address::from_bytes(&greeting)?)?, Key::from_bytes(&greeting[Address::LEN..])?))
}

fn let_go(trial: &Trial, leaver: Peer) -> Result<()> {
    Ok(trial.end(trial.endpoint.send_tagged(leaver, HANDSHAKE, ()))?)
}

fn await_exit(trial: &Trial, leaver: Peer) -> Result<()> {
    match trial.end(trial.endpoint.recv_with(Filter::tagged(SILENCE).from(leaver), ())) {
        Err(error) if error.is_peer_failure() => trial.sync(),
        other => other.context("the exit was not noticed").and_then(|_| bail!("a message came from nowhere")),
    }
}

/// The life of the peer that exits.
pub fn leave(channel: &mut Channel) -> Result<()> {
    let Script { departure, survivor, key, size, seed, placement } = channel.receive(PATIENCE)?;
    let place = placement.place(Role::Client)?;
    let endpoint = Endpoint::builder().timeout(PATIENCE).open()?;
    let peer = endpoint.connect(survivor)?;
    let source = Memory::from_vec(place, pattern::bytes(seed, size))?;
    if departure.conduct == Conduct::SenderDone {
        departure.start(&endpoint, (peer, key), seed, Level::Inject, source).wait().map_err(Error::from)?;
        std::process::exit(0);
    }

    let region = endpoint.expose(Memory::zeroed(place, size)?, Rights::WRITE)?;
    let room = Memory::zeroed(place, size)?;
    let receives = departure.conduct == Conduct::Receiver && departure.posted;
    let _receive = receives.then(|| endpoint.recv_with(departure.filter(seed), room));
    let greeting = [&endpoint.address().to_bytes()[..], &region.key().to_bytes()].concat();
    endpoint.send_tagged(peer, HANDSHAKE, greeting).wait().map_err(Error::from)?;
    endpoint.recv_with(Filter::tagged(HANDSHAKE).from(peer), ()).wait().map_err(Error::from)?;
    let sends = departure.conduct == Conduct::SenderMidway;
    let _send = sends.then(|| departure.start(&endpoint, (peer, key), seed, Level::Inject, source));
    std::process::exit(0)
}
