//! A client process: each of its lanes keeps one request in flight.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use selvedge::{Endpoint, Error, Filter, Memory, Peer, Place, Rights, Sink, Source};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Plan;
use super::protocol::{Berth, News, Request, Tally};
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::pair::Role;
use crate::pattern;
use crate::status::Status;

const REPORT_EVERY: Duration = Duration::from_millis(50);

/// The life and peer of the server in each slot. Nothing means that it is time to stop.
type Roster = Option<HashMap<usize, (u64, Peer)>>;

struct Lane {
    endpoint: Endpoint,
    place: Place,
    number: u16,
    random: Rng,
    /// The tag of the last reply.
    tag: u64,
}

pub fn request(channel: &mut Channel) -> Result<()> {
    let (plan, seed): (Plan, u64) = channel.receive(PATIENCE)?;
    let (endpoint, place) = (Endpoint::builder().timeout(plan.stall.0).open()?, plan.placement.place(Role::Client)?);
    let roster = follow_roster(channel.receiver()?, endpoint.clone());
    let (tell, news) = mpsc::channel();
    let mut director = channel.sender()?;
    let reporter = std::thread::spawn(move || report(&mut director, &news));

    let mut random = Rng::with_seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let ran = runtime.block_on(async move {
        let mut lanes = JoinSet::new();
        for number in 0..plan.window {
            let (endpoint, tag) = (endpoint.clone(), u64::from(number) << 48);
            let lane = Lane { endpoint, place, number, random: random.fork(), tag };
            lanes.spawn(lane.run(plan.clone(), roster.clone(), tell.clone()));
        }
        while let Some(ended) = lanes.join_next().await {
            ended??;
        }
        Ok(())
    });
    drop(runtime);
    let _ = reporter.join();
    ran.and_then(|()| channel.send(&News::Stopped))
}

fn follow_roster(mut director: Channel, endpoint: Endpoint) -> watch::Receiver<Roster> {
    let (update, roster) = watch::channel(Some(HashMap::new()));
    std::thread::spawn(move || {
        let mut servers = HashMap::new();
        while let Ok(Some(Berth { slot, life, address })) = director.receive(None)
            && let Ok(peer) = endpoint.connect(address)
        {
            if let Some((_, predecessor)) = servers.insert(slot, (life, peer)) {
                endpoint.forget(predecessor);
            }
            update.send_replace(Some(servers.clone()));
        }
        update.send_replace(None);
    });
    roster
}

/// Passes the lanes' news on, with their tallies summed, until they have all ended.
fn report(director: &mut Channel, news: &mpsc::Receiver<News>) -> Result<()> {
    while let Ok(first) = news.recv() {
        std::thread::sleep(REPORT_EVERY);
        let mut sum = Tally::default();
        for item in [first].into_iter().chain(news.try_iter()) {
            match item {
                News::Did(tally) => sum += tally,
                other => director.send(&other)?,
            }
        }
        director.send(&News::Did(sum))?;
    }
    Ok(())
}

impl Lane {
    async fn run(mut self, plan: Plan, mut roster: watch::Receiver<Roster>, tell: Sender<News>) -> Result<()> {
        // For each slot, the first life that this lane has not seen die. And which life holds which block.
        let (mut living, mut stored) = (vec![0; plan.servers.into()], HashMap::new());
        loop {
            let slot = self.random.usize(..living.len());
            let ready = |servers: &HashMap<_, (u64, _)>| servers.get(&slot).is_some_and(|it| it.0 >= living[slot]);
            let server =
                roster.wait_for(|roster| roster.as_ref().is_none_or(ready)).await?.as_ref().map(|it| it[&slot]);
            let Some((life, server)) = server else { return Ok(()) };

            // Every power of two is as likely as the next.
            let len = ((plan.max_size.0 as f64 + 2.0).powf(self.random.f64()) as usize - 1).min(plan.max_size.0);
            let (fresh, by_rma, reads) = ((self.random.u64(..), len), self.random.bool(), self.random.bool());
            let held = stored.get(&slot).filter(|&&(holder, _)| reads && holder == life).map(|&(_, block)| block);
            let (block, began) = (held.unwrap_or(fresh), Instant::now());
            let outcome = self.exchange(server, block, held.is_none(), by_rma).await;

            let mut tally = Tally { slowest_seconds: began.elapsed().as_secs_f64(), ..Tally::default() };
            match outcome {
                Ok(()) => {
                    stored.insert(slot, (life, block));
                    (tally.reads, tally.writes) = (held.is_some().into(), held.is_none().into());
                    tally.bytes = block.1 as u64;
                }
                Err(error) if Status::of(&error) == Status::Lost => {
                    (living[slot], tally.cut_off) = (life + 1, 1);
                    tell.send(News::Lost { life, cause: error.to_string() })?;
                }
                Err(error) => {
                    let (verb, way) =
                        (if held.is_some() { "read" } else { "write" }, if by_rma { "RMA" } else { "message" });
                    let fate = if error.downcast_ref() == Some(&Error::TimedOut) { "stalled" } else { "failed" };
                    return Err(
                        error.context(format!("a {verb} of {} bytes by {way} on server {slot} {fate}", block.1))
                    );
                }
            }
            tell.send(News::Did(tally))?;
            tokio::task::yield_now().await;
        }
    }

    /// Stores the block of this seed and length, or reads it back.
    async fn exchange(&mut self, server: Peer, (seed, len): (u64, usize), stores: bool, by_rma: bool) -> Result<()> {
        self.tag += 1;
        let memory = Memory::from_vec(self.place, if stores { pattern::bytes(seed, len) } else { vec![0; len] })?;
        let mut request = Request { lane: self.number, store: stores.then_some((seed, len)), key: None };
        let memory = if by_rma {
            let region = self.endpoint.expose(memory, if stores { Rights::READ } else { Rights::WRITE })?;
            request.key = Some(region.key());
            self.call(server, &request, (), ()).await?;
            region.into_inner()
        } else if stores {
            return self.call(server, &request, memory, ()).await;
        } else {
            self.call(server, &request, (), memory).await?
        };
        pattern::verify(seed, &memory.to_vec()?)
    }

    async fn call<B: Sink>(&self, server: Peer, request: &Request, payload: impl Source, room: B) -> Result<B> {
        let header = serde_json::to_vec(request)?;
        let reply = self.endpoint.recv_with(Filter::tagged(self.tag).from(server), room);
        self.endpoint.send_active(server, self.tag, &header, payload).await.map_err(Error::from)?;
        Ok(reply.await.map_err(Error::from)?.buffer)
    }
}
