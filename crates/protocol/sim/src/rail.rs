//! One way between two ends. A rail across a network may stall, or break at any byte.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use fastrand::Rng;
use selvedge_base::error::Result;
use selvedge_base::settings::Path;
use selvedge_wire::replay::{FrameRail, Replay};
use selvedge_wire::{Head, Inbox, LinkId};

use crate::channel::Channel;
use crate::coverage::Seen;
use crate::direct::Direct;
use crate::network::Luck;
use crate::nic::Nic;
use crate::scenario::Dice;
use crate::stream::Stream;

/// What one end of a rail sends and offers. A socket carries bytes, and any other rail frames.
#[derive(Default)]
pub struct Side {
    pub frames: Channel,
    bytes: Stream,
    pub direct: Direct,
    pub nic: Nic,
    /// Whether its worker has it.
    pub installed: bool,
    closed: bool,
    /// Whether it will not learn of a break until it writes, or its kernel asks.
    unaware: bool,
    /// Whether the open frame's bytes stay where they are.
    stable: bool,
}

pub struct Wire {
    pub path: Path,
    sides: [RefCell<Side>; 2],
    pub broken: Cell<bool>,
    pub stalled: Cell<bool>,
    rng: RefCell<Rng>,
}

impl Wire {
    pub fn is_local(&self) -> bool {
        matches!(self.path, Path::Shm | Path::Loopback)
    }

    /// Loses the end of what is on its way, in both directions.
    pub fn cut(&self, unaware: [bool; 2]) {
        if !self.broken.replace(true) {
            let rng = &mut *self.rng.borrow_mut();
            for (side, unaware) in self.sides.iter().zip(unaware) {
                let mut side = side.borrow_mut();
                side.frames.lose_tail(rng);
                side.bytes.lose_tail(rng);
                side.unaware = unaware;
            }
        }
    }

    /// Lets both kernels find out whether it is broken. Returns whether that was news.
    pub fn keep_alive(&self) -> bool {
        self.sides.iter().fold(false, |any, side| any | std::mem::take(&mut side.borrow_mut().unaware))
    }
}

/// One end of a wire. Dropping it hangs up.
pub struct Rail {
    pub wire: Rc<Wire>,
    near: usize,
    far: usize,
}

impl Rail {
    /// The first end. Unless it is a loopback, [`other_end`](Self::other_end) makes the second.
    pub fn new(path: Path, rng: Rng) -> Self {
        let (sides, broken, stalled) = Default::default();
        let wire = Rc::new(Wire { path, sides, broken, stalled, rng: rng.into() });
        Self { wire, near: 0, far: usize::from(path != Path::Loopback) }
    }

    pub fn other_end(&self) -> Self {
        Self { wire: self.wire.clone(), near: self.far, far: self.near }
    }

    pub fn near(&self) -> RefMut<'_, Side> {
        self.wire.sides[self.near].borrow_mut()
    }

    pub fn far(&self) -> RefMut<'_, Side> {
        self.wire.sides[self.far].borrow_mut()
    }

    /// Whether it is broken, or the far end has hung up.
    pub fn is_dead(&self) -> bool {
        self.wire.broken.get() || self.far().closed
    }

    pub fn is_known_dead(&self) -> bool {
        self.is_dead() && !self.near().unaware
    }

    /// Whether each end may reach the other's memory.
    pub fn may_copy(&self) -> bool {
        !self.is_dead() && self.wire.sides.iter().all(|side| !side.borrow().direct.halted)
    }

    pub fn is_ready(&self) -> bool {
        let far = self.far();
        far.frames.is_ready() || far.bytes.is_ready()
    }

    pub fn deliver(&self, to: &mut impl Inbox, link: LinkId, Luck { temper, rng, .. }: &mut Luck) -> Result<()> {
        match self.wire.path {
            Path::Tcp => self.far().bytes.deliver(to, link, temper, rng),
            _ => self.far().frames.deliver(to, link, temper, rng),
        }
    }

    /// Whether the far kernel or NIC has all that was written. What it has, no break loses.
    pub fn has_delivered(&self) -> bool {
        let near = &mut *self.near();
        if self.wire.broken.get() || self.wire.stalled.get() {
            return false;
        }
        near.frames.settle();
        near.bytes.settle();
        true
    }

    /// Takes what it can of a link's log, and says whether that was anything.
    pub fn write(&self, replay: &mut Replay, luck: &mut Luck) -> bool {
        if !replay.has_unsent() {
            return false;
        }
        let (near, broken) = (&mut *self.near(), self.wire.broken.get());
        let learnt = std::mem::take(&mut near.unaware);
        if self.wire.path != Path::Tcp {
            return learnt | (!broken && replay.feed(&mut Feeder { side: near, luck }));
        } else if luck.balks() {
            return learnt;
        }
        let mut written = 0;
        for run in replay.stream_from(replay.taken()) {
            // A broken socket takes bytes, and loses them.
            let taken = if broken { run.len() } else { near.bytes.write(run, &luck.temper) };
            written += taken;
            if taken < run.len() {
                break;
            }
        }
        replay.advance(written);
        learnt || written > 0
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        self.near().closed = true;
        self.near().nic.revoke();
        // Shared memory outlives its user. What a socket has not delivered may not.
        if !self.wire.is_local() {
            self.wire.cut([false; 2]);
        }
    }
}

struct Feeder<'a> {
    side: &'a mut Side,
    luck: &'a mut Luck,
}

impl FrameRail for Feeder<'_> {
    fn put(&mut self, head: &Head, payload: &[u8]) -> bool {
        let room = self.luck.has_room(&self.side.frames);
        room.then(|| self.side.frames.push(head, payload.to_vec(), true)).is_some()
    }

    fn begin(&mut self, head: &Head, part: &[u8], stable: bool) -> Option<usize> {
        self.luck.has_room(&self.side.frames).then(|| self.side.frames.push(head, Vec::new(), false))?;
        self.side.stable = stable && self.luck.rng.percent(70);
        Some(self.extend(part))
    }

    fn extend(&mut self, part: &[u8]) -> usize {
        let Self { side, luck } = self;
        let taken = side.frames.extend(part, side.stable, &luck.temper, &mut luck.rng);
        if side.frames.is_taking_late() {
            luck.stirred = true;
            luck.coverage.note(Seen::LateTaking);
        }
        taken
    }
}
