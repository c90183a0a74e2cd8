//! Two ends of a link in one thread, with a queue for their socket.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_domain::{Extent, Registration};
use selvedge_packet::{Adapters, Event, Note};
use selvedge_test_kit::keep;
use selvedge_wire::{Copying, Head, Inbox, Keys, LinkId, Name, Purpose, Span, Transfer, WHOLE_MAX};

pub const LINK: LinkId = 3;
/// Only a hang reaches this.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const ACCESS: Purpose = Purpose::Access { waits: false };
const WHOLE: u8 = 1;
const PIECES: u8 = 2;

pub fn bytes(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index % 251) ^ (index >> 12) ^ seed) as u8).collect()
}

pub fn extent(bytes: &mut [u8]) -> Extent {
    Extent::host(bytes.as_mut_ptr(), bytes.len())
}

pub fn whole(len: usize) -> Head {
    Head { kind: WHOLE, len: len as u32, ..Head::default() }
}

pub fn pieces(len: usize) -> Head {
    Head { kind: PIECES, ..whole(len) }
}

/// The payloads of the frames that have arrived.
#[derive(Default)]
pub struct Frames {
    pub complete: Vec<Vec<u8>>,
    open: Vec<u8>,
    len: usize,
}

impl Inbox for Frames {
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        assert!(self.open.is_empty() && (head.kind == PIECES || part.len() == head.len as usize));
        self.len = head.len as usize;
        self.more(link, part)
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        assert!(link == LINK && self.open.len() + part.len() <= self.len);
        self.open.extend_from_slice(part);
        if self.open.len() == self.len {
            self.complete.push(std::mem::take(&mut self.open));
        }
        Ok(())
    }
}

pub struct End {
    pub adapters: Adapters,
    pub frames: Frames,
    pub path: Option<Path>,
    pub error: Option<Error>,
    /// A stopped end does nothing in a step.
    pub stopped: bool,
    /// How many packets came through the socket.
    pub spilled: usize,
    /// The ports that have copied.
    pub carried: BTreeSet<String>,
    socket: VecDeque<(Note, Vec<u8>)>,
}

impl End {
    fn step(&mut self, peer: &mut End) -> bool {
        if self.stopped || self.error.is_some() {
            return false;
        }
        let mut moved = self.adapters.poll(&mut self.frames);
        while self.error.is_none() {
            if let Some((_, event)) = self.adapters.next_event() {
                match event {
                    Event::Up(path) => self.path = Some(path),
                    Event::Down(error) => self.error = Some(error),
                    Event::Carried { nic, losses: 0, .. } => {
                        _ = self.carried.insert(self.adapters.nic_name(nic).unwrap().into())
                    }
                    Event::Carried { .. } => {}
                    Event::Rested | Event::Stalled => unreachable!("no link rests"),
                }
            } else if let Some((note, payload)) = self.socket.pop_front() {
                self.spilled += usize::from(note == Note::Packet);
                self.error = self.adapters.handle_note(LINK, note, &payload, &mut self.frames).err();
            } else {
                break;
            }
            moved = true;
        }
        self.adapters.send_notes(|_, note, payload| {
            assert!(payload.len() <= WHOLE_MAX);
            peer.socket.push_back((note, payload.to_vec()));
            moved = true;
            true
        });
        moved
    }

    /// Whether the descriptor becomes readable in time.
    pub fn wakes(&self, within: Duration) -> bool {
        wait(&[self], within)
    }
}

fn wait(ends: &[&End], limit: Duration) -> bool {
    let mut descriptors: Vec<_> = ends.iter().map(|end| PollFd::new(&end.adapters, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut descriptors, Some(&limit.try_into().unwrap()))).unwrap() > 0
}

pub struct Pair {
    pub a: End,
    pub b: End,
}

impl Pair {
    pub fn on(path: Path, settings: &Settings) -> Self {
        let settings = Settings { transports: [path].into_iter().collect(), ..settings.clone() };
        let pair = Self::meet([&settings; 2], &[path.on_wire()]);
        assert_eq!((pair.a.path, pair.b.path), (Some(path), Some(path)), "{:?}", pair.a.error);
        pair
    }

    pub fn meet(settings: [&Settings; 2], shared: &[Path]) -> Self {
        let [a, b] = settings.map(|settings| {
            let mut adapters = Adapters::new(settings).unwrap();
            adapters.meet(LINK, ([127, 0, 0, 1], 9).into(), shared.iter().copied().collect(), false);
            let (frames, carried, socket) = Default::default();
            End { adapters, frames, path: None, error: None, stopped: false, spilled: 0, carried, socket }
        });
        let mut pair = Self { a, b };
        pair.until(|pair| [&pair.a, &pair.b].iter().all(|end| end.path.is_some() || end.error.is_some()));
        pair
    }

    /// Swaps the parts of `a` and `b`.
    pub fn turn(&mut self) {
        std::mem::swap(&mut self.a, &mut self.b);
    }

    pub fn step(&mut self) -> bool {
        self.a.step(&mut self.b) | self.b.step(&mut self.a)
    }

    /// Makes progress, and sleeps whenever it may: so a missed wake-up is a hang.
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            assert!(Instant::now() < deadline, "no end, with errors {:?}", (self.a.error, self.b.error));
            if self.step() {
                continue;
            }
            let mut running: Vec<_> = [&mut self.a, &mut self.b].into_iter().filter(|end| !end.stopped).collect();
            if running.iter_mut().all(|end| end.adapters.arm()) && !self.step() {
                let running: Vec<_> = [&self.a, &self.b].into_iter().filter(|end| !end.stopped).collect();
                assert!(wait(&running, PATIENCE), "nothing wakes either end");
            }
        }
    }

    /// Sends a whole frame from `a`, if there is room.
    pub fn put(&mut self, payload: &[u8]) -> bool {
        let taken = self.a.adapters.put(LINK, &whole(payload.len()), payload);
        self.a.adapters.dispatch(LINK);
        taken
    }

    /// Sends a frame from `a`.
    pub fn send(&mut self, payload: &[u8]) {
        let len = payload.len();
        if len <= WHOLE_MAX && len.is_multiple_of(2) {
            return self.until(|pair| pair.put(payload));
        }
        let mut taken = None;
        self.until(|pair| {
            let adapters = &mut pair.a.adapters;
            // SAFETY: this returns once the payload has been taken.
            taken = unsafe {
                match taken {
                    None => adapters.begin(LINK, &pieces(len), payload, true),
                    Some(taken) => Some(taken + adapters.extend(LINK, &payload[taken..])),
                }
            };
            adapters.dispatch(LINK);
            taken == Some(len)
        });
    }

    /// Has `b` start a copy. Its memory must outlive that.
    pub fn start(&mut self, purpose: Purpose, writes: bool, handle: Option<&Registration>, spans: &[Span]) -> Transfer {
        // SAFETY: each caller waits for the end, or never frees the memory.
        unsafe { self.b.adapters.start_transfer(LINK, Copying { purpose, writes, handle, spans }) }.unwrap()
    }

    /// Waits for its end, and says whether it worked.
    pub fn finish(&mut self, transfer: &Transfer) -> bool {
        self.until(|pair| {
            pair.b.adapters.advance_transfers(LINK);
            transfer.outcome().is_some()
        });
        transfer.outcome() == Some(true)
    }

    pub fn copy(&mut self, writes: bool, spans: &[Span]) -> bool {
        let transfer = self.start(ACCESS, writes, None, spans);
        self.finish(&transfer)
    }

    pub fn pull(&mut self, keys: &Keys, len: usize) -> Option<Vec<u8>> {
        let mut to = vec![0; len];
        self.copy(false, &[Span { local: extent(&mut to), keys, offset: 0 }]).then_some(to)
    }

    pub fn offer(&mut self, bytes: &'static [u8]) -> Option<(Name, Keys)> {
        // SAFETY: the bytes are never freed.
        let bits = unsafe { self.a.adapters.offer(LINK, Extent::host(bytes.as_ptr(), bytes.len()), None, false) }?;
        Some((Name { rail: 0, bits }, self.a.adapters.keys(LINK, bits)))
    }

    /// Has `b` write `bytes` to `room` bytes that `a` offers, and returns those.
    pub fn push(&mut self, bytes: &[u8], room: usize, writable: bool) -> Option<Vec<u8>> {
        let (mut source, mut target) = (bytes.to_vec(), vec![0; room]);
        // SAFETY: the target is concealed before it moves.
        let offer = unsafe { self.a.adapters.offer(LINK, extent(&mut target), None, writable) }?;
        let keys = &self.a.adapters.keys(LINK, offer);
        let written = self.copy(true, &[Span { local: extent(&mut source), keys, offset: 0 }]);
        self.a.adapters.conceal(LINK, offer);
        written.then_some(target)
    }

    /// Waits for these frames at `b`, and no others.
    pub fn expect(&mut self, payloads: &[Vec<u8>]) {
        self.until(|pair| pair.b.frames.complete.len() >= payloads.len());
        assert!(std::mem::take(&mut self.b.frames.complete) == payloads, "other frames arrived than were sent");
    }

    /// Streams frames of many sizes, with reads and writes between them if the path has those. Returns the bytes read.
    pub fn stream(&mut self) -> usize {
        const SIZES: [usize; 14] =
            [0, 1, 8, 33, 960, 961, 4032, 4033, 8160, 8161, WHOLE_MAX, 20_001, 70_000, 2_500_001];
        let source: &[u8] = &keep(bytes(2_300_100, 7))[100..];
        let payloads: Vec<_> = (0..27).map(|index| bytes(SIZES[index * 5 % SIZES.len()], index)).collect();
        let mut read = 0;
        for some in payloads.chunks(14) {
            some.iter().for_each(|payload| self.send(payload));
            if let Some((name, keys)) = self.offer(source) {
                assert!(self.pull(&keys, source.len()).unwrap() == source);
                self.a.adapters.conceal(LINK, name.bits);
                let pushed = self.push(source, source.len(), true);
                assert!(pushed.map_or(self.a.path == Some(Path::Efa), |bytes| bytes == source));
                read += source.len();
            }
        }
        self.expect(&payloads);
        assert_eq!(self.b.spilled, 0, "the socket carried data");
        read
    }
}
