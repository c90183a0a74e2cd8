//! Starts the clients, decides the kills, and judges the run.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use serde_json::json;

use super::Plan;
use super::protocol::{Berth, News, Order, Tally};
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::console;
use crate::helper::{Helper, Job};
use crate::status::Status;
use crate::units;

const SECOND: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(20);
/// The life that stands for the keeper.
const KEEPER: u64 = 0;

struct Client {
    life: u64,
    helper: Helper,
    channel: Channel,
    /// When a request last ended.
    heard: Instant,
    stopped: bool,
}

struct Director<'a> {
    plan: &'a Plan,
    random: Rng,
    keeper: Channel,
    keeper_stopped: bool,
    lives: u64,
    clients: HashMap<usize, Client>,
    /// The life that should be in each slot, and its berth once it has started.
    servers: HashMap<usize, (u64, Option<Berth>)>,
    tell: Sender<(u64, Result<News>)>,
    news: Receiver<(u64, Result<News>)>,
    /// Of the current second.
    recent: Tally,
    total: Tally,
    kills: u64,
}

pub fn direct(keeper: &mut Channel, plan: &Plan, seed: u64) -> Result<Status> {
    let (tell, news) = mpsc::channel();
    keeper.forward(tell.clone(), |news| (KEEPER, news))?;
    let (random, keeper, keeper_stopped) = (Rng::with_seed(seed), keeper.sender()?, false);
    let (clients, servers, recent, total, kills) = Default::default();
    let mut director = Director {
        plan,
        random,
        keeper,
        keeper_stopped,
        lives: KEEPER,
        clients,
        servers,
        tell,
        news,
        recent,
        total,
        kills,
    };
    console::text(format_args!(
        "seed {seed}, {} clients, {} servers, {} memory",
        plan.clients, plan.servers, plan.placement
    ));
    let ran = director.run().and_then(|()| director.stop());
    ran.with_context(|| format!("with --seed {seed}"))?;

    let (Tally { reads, writes, bytes, cut_off, slowest_seconds }, kills) = (director.total, director.kills);
    let volume = units::bytes(bytes as f64);
    console::text(format_args!("passed: {reads} reads and {writes} writes of {volume}"));
    console::text(format_args!("{kills} kills cut {cut_off} requests off; the slowest took {slowest_seconds:.3} s"));
    console::json(&json!({ "seed": seed, "kills": kills, "total": director.total }));
    Ok(if console::should_wind_down() { Status::Interrupted } else { Status::Success })
}

impl Director<'_> {
    fn run(&mut self) -> Result<()> {
        let plan = self.plan;
        (0..plan.servers.into()).try_for_each(|slot| self.start_server(slot))?;
        (0..plan.clients.into()).try_for_each(|slot| self.start_client(slot))?;
        self.listen_until("the first request", |director| director.recent.writes > 0)?;

        let began = Instant::now();
        let (mut seconds, mut reported, mut killed) = (0, began, Vec::new());
        let mut next_kill = began + plan.kill_every.0;
        while began.elapsed() < plan.duration.0 && !console::should_wind_down() {
            self.listen()?;
            if !plan.no_kills && Instant::now() >= next_kill {
                killed.push(self.kill()?);
                next_kill = Instant::now() + plan.kill_every.0;
            }
            if began.elapsed() >= SECOND * (seconds + 1) {
                seconds = began.elapsed().as_secs() as u32;
                let span = std::mem::replace(&mut reported, Instant::now()).elapsed();
                self.report(seconds, span, &std::mem::take(&mut killed));
            }
            // A client times its own requests, but cannot if it is stuck altogether.
            if let Some((slot, _)) = self.clients.iter().find(|(_, client)| client.heard.elapsed() > 2 * plan.stall.0) {
                bail!("client {slot} has stalled");
            }
        }
        Ok(())
    }

    /// Lets every request end, so that none can hide a stall.
    fn stop(&mut self) -> Result<()> {
        for client in self.clients.values_mut() {
            client.channel.send(&None::<Berth>)?;
        }
        self.listen_until("the clients to stop", |director| director.clients.values().all(|client| client.stopped))?;
        self.clients.drain().try_for_each(|(_, client)| client.helper.finish_within(PATIENCE))?;
        self.keeper.send(&Order::Stop)?;
        self.listen_until("the servers to stop", |director| director.keeper_stopped)
    }

    fn kill(&mut self) -> Result<String> {
        self.kills += 1;
        let victim = self.random.usize(..self.clients.len() + self.servers.len());
        match victim.checked_sub(self.clients.len()) {
            Some(slot) => self.start_server(slot).map(|()| format!("server {slot}")),
            None => self.start_client(victim).map(|()| format!("client {victim}")),
        }
    }

    fn start_server(&mut self, slot: usize) -> Result<()> {
        self.lives += 1;
        self.servers.insert(slot, (self.lives, None));
        self.keeper.send(&Order::Start { slot, life: self.lives })
    }

    fn start_client(&mut self, slot: usize) -> Result<()> {
        self.clients.remove(&slot);
        self.lives += 1;
        let (life, (helper, mut channel)) = (self.lives, Helper::start(Job::StressClient, format!("client {slot}"))?);
        channel.send(&(self.plan, self.random.u64(..)))?;
        self.servers.values().filter(|(_, berth)| berth.is_some()).try_for_each(|(_, berth)| channel.send(berth))?;
        channel.forward(self.tell.clone(), move |news| (life, news))?;
        self.clients.insert(slot, Client { life, helper, channel, heard: Instant::now(), stopped: false });
        Ok(())
    }

    fn listen_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE + self.plan.stall.0;
        while !done(self) {
            ensure!(Instant::now() < deadline, "stalled while waiting for {what}");
            self.listen()?;
        }
        Ok(())
    }

    /// Handles the news that has come, or waits a moment for some.
    fn listen(&mut self) -> Result<()> {
        let first = self.news.recv_timeout(TICK).ok();
        let all: Vec<_> = first.into_iter().chain(self.news.try_iter()).collect();
        all.into_iter().try_for_each(|(life, news)| self.handle(life, news))
    }

    fn handle(&mut self, from: u64, news: Result<News>) -> Result<()> {
        let client = self.clients.values_mut().find(|client| client.life == from && !client.stopped);
        let awaited = client.is_some() || (from == KEEPER && !self.keeper_stopped);
        match news {
            // The end of a process that was killed or has stopped is no news.
            Err(error) if !awaited && Status::of(&error) == Status::Lost => {}
            Err(error) if from == KEEPER => return Err(error),
            Err(error) => bail!("{error:#}"),
            Ok(News::Stopped) if from == KEEPER => self.keeper_stopped = true,
            Ok(News::Stopped) => {
                if let Some(client) = client {
                    client.stopped = true;
                }
            }
            Ok(News::Did(tally)) => {
                if let Some(client) = client {
                    client.heard = Instant::now();
                }
                self.recent += tally;
                self.total += tally;
            }
            Ok(News::Lost { life, cause }) => {
                if let Some((slot, _)) = self.servers.iter().find(|(_, server)| server.0 == life) {
                    // If the server failed, the keeper is about to say why.
                    let slot = *slot;
                    self.await_the_keeper()?;
                    bail!("a client lost server {slot}, which was not killed: {cause}");
                }
            }
            Ok(News::Started(berth)) => {
                if let Some(server) = self.servers.get_mut(&berth.slot).filter(|server| server.0 == berth.life) {
                    server.1 = Some(berth);
                    // A client that has gone is reported when its channel ends.
                    self.clients.values_mut().for_each(|client| _ = client.channel.send(&Some(berth)));
                }
            }
        }
        Ok(())
    }

    fn await_the_keeper(&self) -> Result<()> {
        let deadline = Instant::now() + SECOND;
        while let Ok((from, news)) = self.news.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            if from == KEEPER {
                news?;
            }
        }
        Ok(())
    }

    fn report(&mut self, second: u32, span: Duration, killed: &[String]) {
        let Tally { reads, writes, bytes, slowest_seconds, .. } = std::mem::take(&mut self.recent);
        let (rate, bandwidth) = ((reads + writes) as f64 / span.as_secs_f64(), bytes as f64 / span.as_secs_f64());
        let note = if killed.is_empty() { String::new() } else { format!("   killed {}", killed.join(", ")) };
        let (volume, slowest) = (units::bytes(bandwidth), slowest_seconds * 1e3);
        console::text(format_args!(
            "{second:5} s {rate:9.0} requests/s {volume:>10}/s   slowest {slowest:7.1} ms{note}"
        ));
        console::json(&json!({
            "second": second,
            "requests_per_second": rate,
            "bytes_per_second": bandwidth,
            "slowest_seconds": slowest_seconds,
            "killed": killed,
        }));
    }
}
