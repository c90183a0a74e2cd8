//! A worker with one port, and a face that remembers everything.

#![allow(dead_code, reason = "each test file uses a part")]

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use selvedge_test_kit::keep;
use selvedge_worker::*;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn deadline() -> Option<Instant> {
    Some(Instant::now() + PATIENCE)
}

/// The defaults with some changes, whatever the environment says.
pub fn settings(changes: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    (settings.network_timeout, settings.close_timeout) = (Some(PATIENCE), PATIENCE);
    changes.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

/// Bytes that differ with the seed and the position.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<_> = (1..=251).map(|at| ((seed + 1).wrapping_mul(0x9e37_79b9 * at) >> 24) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Memory that a worker writes. It is never freed, so that a test which fails leaves the worker nothing dangling.
#[derive(Clone, Copy)]
pub struct Target(pub *mut [u8]);

impl Target {
    pub fn new(len: usize) -> Self {
        Self(keep(vec![0; len]))
    }

    pub fn buffer(self) -> Buffer {
        // SAFETY: it is never freed.
        unsafe { Buffer::host(self.0.cast(), self.0.len()) }
    }

    pub fn bytes(self) -> Vec<u8> {
        // SAFETY: tests look only when the operations on it have ended.
        unsafe { (*self.0).to_vec() }
    }
}

#[derive(Default)]
pub struct Log {
    pub sent: HashMap<u64, Result<()>>,
    pub received: HashMap<u64, Received>,
    pub notices: Vec<u64>,
    pub up: HashMap<PeerId, Vec<u8>>,
    pub down: HashMap<PeerId, (Error, Vec<u8>)>,
}

impl Face for Log {
    type Token = u64;

    fn sent(&mut self, token: u64, result: Result<()>) {
        assert!(self.sent.insert(token, result).is_none(), "an operation ended twice");
    }

    fn received(&mut self, token: u64, message: &Received) {
        assert!(self.received.insert(token, *message).is_none(), "a receive ended twice");
    }

    fn accessed(&mut self, access: &Access) {
        self.notices.extend(access.notice);
    }

    fn peer_up(&mut self, event: &PeerEvent) {
        self.up.insert(event.source.peer, event.data.to_vec());
    }

    fn peer_down(&mut self, event: &PeerEvent, error: Error) {
        self.down.insert(event.source.peer, (error, event.data.to_vec()));
    }
}

#[derive(Clone)]
pub struct Node {
    pub worker: Worker<Log>,
    pub regions: Arc<Domain>,
    pub queue: QueueId,
    pub port: PortId,
    pub address: Address,
}

fn new_token() -> u64 {
    static TOKENS: AtomicU64 = AtomicU64::new(0);
    TOKENS.fetch_add(1, Relaxed)
}

impl Node {
    pub fn new(settings: &Settings) -> Self {
        Self::with(settings, PortOptions::default())
    }

    /// It listens only on the loopback interface.
    pub fn with(settings: &Settings, options: PortOptions) -> Self {
        let options = PortOptions { listen: Some(([127, 0, 0, 1], 0).into()), ..options };
        let (binding, regions) = (Binding::open(settings, &options).unwrap(), Arc::<Domain>::default());
        let (address, worker) = (binding.address(), Worker::new(settings, regions.clone(), Log::default()).unwrap());
        let queue = worker.enter().unwrap().open_queue();
        let port = worker.enter().unwrap().open_port(binding, &[queue]).unwrap();
        Self { worker, regions, queue, port, address }
    }

    pub fn enter(&self) -> Session<'_, Log> {
        self.worker.enter().unwrap()
    }

    pub fn peer(&self, address: &Address) -> PeerId {
        self.enter().resolve(self.port, address).unwrap()
    }

    /// Makes progress until `ready` gives a value. The service thread makes that of workers that nobody waits on.
    pub fn wait<R>(&self, ready: impl FnMut(&mut Session<Log>) -> Option<R>) -> R {
        self.worker.block_on(deadline(), ready).expect("the wait ends")
    }

    /// Posts an operation, trying again while the worker is busy, and returns its token.
    pub fn post(&self, mut post: impl FnMut(&mut Session<Log>, u64) -> Result<Posted>) -> u64 {
        let token = new_token();
        self.wait(|session| {
            match post(session, token) {
                Err(Error::Busy) => return None,
                Ok(Posted::Pending) => {}
                ended => session.face().sent(token, ended.map(drop)),
            }
            Some(token)
        })
    }

    pub fn outcome(&self, token: u64) -> Result<()> {
        self.wait(|session| session.face().sent.remove(&token))
    }

    pub fn send_as(&self, peer: PeerId, tag: u64, bytes: &[u8], how: How) -> u64 {
        self.post(|session, token| session.send(peer, Envelope::tagged(tag), bytes.to_vec().into(), how, token))
    }

    pub fn send(&self, peer: PeerId, tag: u64, bytes: &[u8]) -> u64 {
        self.send_as(peer, tag, bytes, How::default())
    }

    pub fn receive_into(&self, pattern: Pattern, buffer: Buffer) -> u64 {
        let (mut session, token) = (self.enter(), new_token());
        if let Receiving::Done(received) = session.receive(self.queue, pattern, buffer, token).unwrap() {
            session.face().received(token, &received);
        }
        token
    }

    pub fn receive(&self, tag: u64, len: usize) -> (u64, Target) {
        let target = Target::new(len);
        (self.receive_into(Pattern::tagged(tag, 0), target.buffer()), target)
    }

    pub fn received(&self, token: u64) -> Received {
        self.wait(|session| session.face().received.remove(&token))
    }

    /// Waits for a receive, which must get exactly `bytes`.
    pub fn expect(&self, (token, target): (u64, Target), bytes: &[u8]) -> Received {
        let received = self.received(token);
        assert_eq!((received.result, received.len), (Ok(()), bytes.len()));
        assert!(target.bytes() == bytes, "a message of {} bytes came with wrong ones", bytes.len());
        received
    }

    /// Sends one message, and checks that it arrives.
    pub fn reaches(&self, peer: PeerId, other: &Node) {
        const TAG: u64 = u64::MAX;
        let sent = self.send(peer, TAG, b"hello");
        other.expect(other.receive(TAG, 5), b"hello");
        assert_eq!(self.outcome(sent), Ok(()));
    }
}
