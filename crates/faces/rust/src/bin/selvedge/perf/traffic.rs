//! The timed loops, and the checks of what they moved.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvedge::{AtomicOp, Error, Filter, Key, Level, Memory, Operation, Options, Outcome, Place, Region, Rights};

use super::Op;
use super::measure::Laps;
use super::pages::Pages;
use crate::bootstrap::PATIENCE;
use crate::pair::{Pair, Role};
use crate::pattern;

const TAG: u64 = 1;
/// The tag with which a receiver asks for the next window.
const MORE: u64 = 2;

pub struct Traffic {
    op: Op,
    window: usize,
    payload: Vec<u8>,
    /// Buffers that hold the payload.
    sources: Vec<Memory>,
    /// Buffers that are cleared before each round, and checked after it.
    sinks: Vec<Memory>,
    /// What the other side reads, writes or adds to.
    region: Region<Memory>,
    /// What the region holds after a write.
    contents: Vec<u8>,
    key: Key,
    pages: Option<Pages>,
}

/// What one side does in a round.
#[derive(Clone, Copy)]
struct Round {
    /// Whether this side starts operations, and whether the other does.
    starts: bool,
    serves: bool,
    /// How many buffers are used, and how many operations each side starts if it starts any.
    buffers: usize,
    operations: usize,
}

impl Traffic {
    pub fn new(pair: &Pair, place: Place, op: Op, size: usize, pages: Option<Pages>, window: usize) -> Result<Self> {
        let payload = pattern::bytes(size as u64, size);
        let buffers = |needed: bool| {
            let count = if needed { window } else { 0 };
            (0..count).map(|_| Memory::from_vec(place, payload.clone())).collect::<Result<Vec<_>, _>>()
        };
        let sources = buffers(op.is_message() || op.is_write())?;
        let sinks = buffers(op.is_message() || op.is_read())?;
        let contents = match &pages {
            Some(pages) => pages.scatter(&payload),
            None if op.is_message() => Vec::new(),
            None => payload.clone(),
        };
        let region = pair.endpoint.expose(Memory::from_vec(place, contents.clone())?, Rights::READ | Rights::WRITE)?;
        let key = pair.swap(&region.key())?;
        Ok(Self { op, window, payload, sources, sinks, region, contents, key, pages })
    }

    /// Runs `count` round trips or operations, each after the last has ended.
    pub fn one_by_one(&mut self, pair: &mut Pair, count: usize, laps: &mut Laps) -> Result<Duration> {
        let (client, answers) = (pair.role == Role::Client, self.op.is_message());
        let round = Round { starts: client || answers, serves: !client || answers, buffers: 1, operations: count };
        self.checked(pair, round, |traffic, pair| match traffic.op {
            Op::Send | Op::Tagged => traffic.ping_pong(pair, count, laps),
            _ if client => traffic.remote_one_by_one(pair, count, laps),
            _ => Ok(()),
        })
    }

    /// Runs `count` windows of operations.
    pub fn stream(&mut self, pair: &mut Pair, count: usize, both: bool) -> Result<Duration> {
        let client = pair.role == Role::Client;
        let (buffers, operations) = (self.window, count * self.window);
        let round = Round { starts: client || both, serves: !client || both, buffers, operations };
        self.checked(pair, round, |traffic, pair| match traffic.op {
            Op::Send | Op::Tagged => traffic.stream_messages(pair, count, round),
            _ if round.starts => traffic.stream_remote(pair, count),
            _ => Ok(()),
        })
    }

    /// Times `run` and the exchange that ends it, then checks that the data arrived.
    fn checked(
        &mut self,
        pair: &mut Pair,
        round: Round,
        run: impl FnOnce(&mut Self, &Pair) -> selvedge::Result<()>,
    ) -> Result<Duration> {
        let zeros = vec![0; self.payload.len()];
        self.sinks.iter_mut().rev().take(round.buffers).try_for_each(|sink| sink.write(0, &zeros))?;
        if self.op.is_write() || self.op == Op::Atomic {
            self.region.write(0, &vec![0; self.contents.len()])?;
        }
        pair.allow(PATIENCE);
        pair.sync()?;
        let began = Instant::now();
        run(self, pair)?;
        pair.allow(PATIENCE);
        pair.sync()?;
        let took = began.elapsed();

        let contents = self.region.read(0, self.region.key().size())?;
        let sinks_were_filled = if self.op.is_read() { round.starts } else { round.serves };
        match self.op {
            Op::Write | Op::WritePages if round.serves => pattern::compare(&contents, &self.contents)?,
            Op::Atomic if round.serves => {
                ensure!(contents == (round.operations as u64).to_ne_bytes(), "additions were lost or repeated");
            }
            _ if sinks_were_filled => {
                for sink in self.sinks.iter().rev().take(round.buffers) {
                    pattern::compare(&sink.to_vec()?, &self.payload)?;
                }
            }
            _ => {}
        }
        Ok(took)
    }

    fn addressing(&self, pair: &Pair) -> (Options, Filter) {
        match self.op {
            Op::Tagged => (Options::new().tag(TAG), pair.tagged(TAG)),
            _ => (Options::new(), Filter::plain().from(pair.peer)),
        }
    }

    fn ping_pong(&mut self, pair: &Pair, count: usize, laps: &mut Laps) -> selvedge::Result<()> {
        let (endpoint, peer, (options, filter)) = (&pair.endpoint, pair.peer, self.addressing(pair));
        let (mut source, mut sink) = (last(&mut self.sources), last(&mut self.sinks));
        if pair.role == Role::Client {
            for _ in 0..count {
                source = endpoint.send_with(peer, options, source).wait()?;
                sink = lapped(endpoint.recv_with(filter, sink), laps)?.buffer;
            }
        } else {
            for _ in 0..count {
                sink = endpoint.recv_with(filter, sink).wait()?.buffer;
                source = endpoint.send_with(peer, options, source).wait()?;
            }
        }
        self.sources.push(source);
        self.sinks.push(sink);
        Ok(())
    }

    #[inline]
    fn write<'a>(&self, pair: &'a Pair, options: Options, source: Memory) -> Operation<'a, Memory> {
        match &self.pages {
            Some(pages) => pair.endpoint.write_batch(pair.peer, pages.ranges(self.key), options, source),
            None => pair.endpoint.write_with(pair.peer, self.key, 0, options, source),
        }
    }

    #[inline]
    fn read<'a>(&self, pair: &'a Pair, sink: Memory) -> Operation<'a, Memory> {
        match &self.pages {
            Some(pages) => pair.endpoint.read_batch(pair.peer, pages.ranges(self.key), sink),
            None => pair.endpoint.read(pair.peer, self.key, 0, sink),
        }
    }

    fn remote_one_by_one(&mut self, pair: &Pair, count: usize, laps: &mut Laps) -> selvedge::Result<()> {
        let (endpoint, peer, key) = (&pair.endpoint, pair.peer, self.key);
        for _ in 0..count {
            if let Some(source) = self.sources.pop() {
                let source = lapped(self.write(pair, Options::new(), source), laps)?;
                self.sources.push(source);
            } else if let Some(sink) = self.sinks.pop() {
                let sink = lapped(self.read(pair, sink), laps)?;
                self.sinks.push(sink);
            } else {
                lapped(endpoint.fetch_atomic(peer, key, 0, AtomicOp::Sum, 1u64), laps)?;
            }
        }
        Ok(())
    }

    /// A receiver posts a window of receives and then asks for it, so that no message is unexpected.
    fn stream_messages(&mut self, pair: &Pair, count: usize, round: Round) -> selvedge::Result<()> {
        let (endpoint, peer, (options, filter)) = (&pair.endpoint, pair.peer, self.addressing(pair));
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for _ in 0..count {
            if round.serves {
                receives.extend(self.sinks.drain(..).map(|sink| endpoint.recv_with(filter, sink)));
                endpoint.send_tagged(peer, MORE, ()).wait()?;
            }
            if round.starts {
                endpoint.recv_with(pair.tagged(MORE), ()).wait()?;
                sends.extend(self.sources.drain(..).map(|source| endpoint.send_with(peer, options, source)));
            }
            for send in sends.drain(..) {
                self.sources.push(send.wait()?);
            }
            for receive in receives.drain(..) {
                self.sinks.push(receive.wait()?.buffer);
            }
        }
        Ok(())
    }

    fn stream_remote(&mut self, pair: &Pair, count: usize) -> selvedge::Result<()> {
        let (endpoint, peer, key) = (&pair.endpoint, pair.peer, self.key);
        let (mut writes, mut reads, mut adds) = (Vec::new(), Vec::new(), Vec::new());
        let unconfirmed = Options::new().level(Level::Inject);
        for _ in 0..count {
            // Only the operation that is being measured has buffers.
            while let Some(source) = self.sources.pop() {
                writes.push(self.write(pair, unconfirmed, source));
            }
            while let Some(sink) = self.sinks.pop() {
                reads.push(self.read(pair, sink));
            }
            match self.op {
                Op::Atomic => adds.extend((0..self.window).map(|_| endpoint.atomic(peer, key, 0, AtomicOp::Sum, 1u64))),
                Op::Write | Op::WritePages => endpoint.flush(peer).wait()?,
                _ => {}
            }
            for write in writes.drain(..) {
                self.sources.push(write.wait()?);
            }
            for read in reads.drain(..) {
                self.sinks.push(read.wait()?);
            }
            adds.drain(..).try_for_each(|add| add.wait())?;
        }
        Ok(())
    }
}

#[inline]
fn lapped<T: Outcome>(operation: Operation<T>, laps: &mut Laps) -> Result<T, Error> {
    laps.lap();
    Ok(operation.wait()?)
}

fn last(buffers: &mut Vec<Memory>) -> Memory {
    buffers.pop().expect("a window has at least one buffer")
}
