//! What one seed decides before the first step. Each knob is drawn alone, so all combinations occur.

use fastrand::Rng;
use selvedge_base::settings::Settings;
use selvedge_engine::{Gather, How, Level, Protocol};
use selvedge_wire::{FRAME_MAX, Limits, WHOLE_MAX};

/// One step of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Deliver,
    Progress,
    Connect,
    Send,
    SendActive,
    Flood,
    Receive,
    ReceiveMany,
    Peek,
    TakeClaimed,
    Cancel,
    Handle,
    ReadNotices,
    Write,
    Read,
    Atomic,
    Flush,
    Fence,
    OpenChannel,
    CloseChannel,
    CancelChannel,
    CloseBuffer,
    Resolve,
    OpenConnection,
    Release,
    CloseRegion,
    CloseQueue,
    Disconnect,
    ClosePort,
    GiveUpClosing,
    BreakRail,
    Stall,
    AbandonRail,
    Stop,
    Park,
    Probe,
    Watch,
    JumpClock,
    GiveUp,
    Kill,
    Restart,
}

/// The most weight that each action may get.
const ALWAYS: &[(Action, usize)] =
    &[(Action::Deliver, 400), (Action::Progress, 200), (Action::Connect, 200), (Action::Resolve, 10)];
const WORK: &[(Action, usize)] = &[
    (Action::Send, 200),
    (Action::SendActive, 40),
    (Action::Flood, 2),
    (Action::Receive, 200),
    (Action::ReceiveMany, 10),
    (Action::Peek, 30),
    (Action::TakeClaimed, 20),
    (Action::Cancel, 15),
    (Action::Handle, 50),
    (Action::ReadNotices, 10),
    (Action::Write, 60),
    (Action::Read, 40),
    (Action::Atomic, 30),
    (Action::Flush, 20),
    (Action::Fence, 10),
    (Action::OpenChannel, 6),
    (Action::CloseChannel, 3),
    (Action::OpenConnection, 2),
    (Action::Release, 3),
];
/// These may fail no work.
const TROUBLES: &[(Action, usize)] = &[
    (Action::BreakRail, 20),
    (Action::Stall, 20),
    (Action::AbandonRail, 10),
    (Action::Stop, 12),
    (Action::Park, 40),
    (Action::Probe, 4),
    (Action::Watch, 1),
];
const FAULTS: &[(Action, usize)] = &[
    (Action::CloseRegion, 4),
    (Action::CancelChannel, 6),
    (Action::CloseBuffer, 40),
    (Action::CloseQueue, 1),
    (Action::Disconnect, 4),
    (Action::ClosePort, 3),
    (Action::GiveUpClosing, 3),
    (Action::GiveUp, 30),
    (Action::JumpClock, 8),
    (Action::Kill, 2),
    (Action::Restart, 12),
];

/// How the links behave.
#[derive(Clone, Copy, Debug)]
pub struct Temper {
    /// The frames and the bytes that a link holds.
    pub frames: usize,
    pub bytes: usize,
    /// The longest piece that is delivered or copied at once.
    pub piece: usize,
    /// How often, in a hundred, a link with room says that it is busy.
    pub busy: u8,
    /// Whether links offer direct copies, and how often in a hundred a step of one fails.
    pub direct: bool,
    pub direct_failures: u8,
    /// How often, in a hundred, a rail across the network is a NIC's, which takes frames and makes those copies.
    pub packets: u8,
    /// How often, in a hundred, a step of a handshake fails.
    pub handshake_cuts: u8,
    /// How often, in a hundred, a rail across the network breaks after the first piece of a frame.
    pub resets: u8,
}

#[derive(Debug)]
pub struct Scenario {
    pub endpoints: usize,
    /// The address slots take turns among the hosts.
    hosts: usize,
    pub steps: usize,
    pub temper: Temper,
    pub limits: Limits,
    pub fragment: Option<usize>,
    pub send_queue: usize,
    pub payload_budget: usize,
    pub header_budget: usize,
    /// The longest message.
    pub longest: usize,
    /// How often, in a hundred, each of these occurs.
    pub fences: u8,
    /// Of writes and reads, those that come in runs which may be gathered, and those that are batches.
    pub gathers: u8,
    pub batches: u8,
    pub copies: u8,
    pub vectors: u8,
    pub devices: u8,
    pub device_failures: u8,
    pub mistakes: u8,
    weights: Vec<(Action, usize)>,
}

/// Draws with [`Rng`] in the simulator's terms.
pub trait Dice {
    fn percent(&mut self, chance: u8) -> bool;
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;
    /// One of the indices whose item `wanted` accepts.
    fn index_where<T>(&mut self, items: &[T], wanted: impl Fn(&T) -> bool) -> Option<usize>;
}

impl Dice for Rng {
    fn percent(&mut self, chance: u8) -> bool {
        chance > 0 && self.u8(..100) < chance
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())]
    }

    fn index_where<T>(&mut self, items: &[T], wanted: impl Fn(&T) -> bool) -> Option<usize> {
        let mut candidates = (0..items.len()).filter(|&index| wanted(&items[index]));
        candidates.nth(self.choice(0..candidates.clone().count())?)
    }
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        // Other seeds draw nothing for lists, so those that once found a bug keep running as they did.
        let has_lists = rng.get_seed().is_multiple_of(4);
        let (longest, steps) = match rng.u32(..500) {
            0 => (FRAME_MAX + 5000, 60),
            1..50 => (200_000, 400),
            50..200 => (30_000, 800),
            _ => (300, 1500),
        };
        let mut threshold = || rng.pick(&[0, 1, 32, longest / 16, longest / 4, longest / 2, usize::MAX]);
        let (zero_copy, rendezvous, direct) = (threshold(), threshold(), threshold());
        let zero_copy = if longest > WHOLE_MAX && rng.bool() { 0 } else { zero_copy };
        let inline = rng.pick(&[0, 8, 64, 4096]);
        let mut weights: Vec<_> = ALWAYS.iter().map(|&(action, most)| (action, rng.usize(most / 8..=most))).collect();
        let troubles = if rng.percent(80) { TROUBLES } else { &[] };
        for &(action, most) in WORK.iter().chain(troubles).chain(if rng.bool() { FAULTS } else { &[] }) {
            if rng.percent(65) {
                weights.push((action, rng.usize(1..=most)));
            }
        }
        Self {
            endpoints: rng.pick(&[1, 2, 2, 2, 3, 3, 5]),
            hosts: rng.pick(&[1, 2, 5]),
            steps: rng.usize(steps / 8..=steps),
            temper: Temper {
                frames: rng.pick(&[1, 2, 8, 10_000]),
                bytes: rng.pick(&[longest / 20, longest / 3, usize::MAX]),
                piece: rng.pick(&[longest / 20, longest / 3, longest + 5000]),
                busy: rng.pick(&[0, 0, 10, 60]),
                direct: rng.percent(70),
                direct_failures: rng.pick(&[0, 0, 15]),
                packets: rng.pick(&[0, 50, 100]),
                handshake_cuts: rng.pick(&[0, 0, 25]),
                resets: rng.pick(&[0, 0, 5, 30]),
            },
            limits: Limits { inline, zero_copy, rendezvous, direct, local: false },
            fragment: rng.pick(&[None, Some((longest / 16).max(64)), Some(longest / 3)]),
            send_queue: rng.pick(&[1, 2, 16, 1024]),
            payload_budget: rng.pick(&[0, 1000, 300_000, 64 << 20]),
            header_budget: rng.pick(&[1, 100, 600, 250_000]),
            longest,
            fences: rng.pick(&[0, 0, 5]),
            gathers: if has_lists { rng.pick(&[0, 70, 70]) } else { 0 },
            batches: if has_lists { rng.pick(&[0, 25]) } else { 0 },
            copies: rng.pick(&[0, 20, 80]),
            vectors: rng.pick(&[0, 25]),
            devices: rng.pick(&[0, 0, 30]),
            device_failures: rng.pick(&[0, 0, 15]),
            mistakes: rng.pick(&[0, 0, 5]),
            weights,
        }
    }

    /// Whether two address slots share a host, and so its memory.
    pub fn are_neighbours(&self, near: usize, far: usize) -> bool {
        near % self.hosts == far % self.hosts
    }

    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        (settings.fragment_size, settings.send_queue) = (self.fragment, self.send_queue);
        (settings.payload_budget, settings.header_budget) = (self.payload_budget, self.header_budget);
        settings
    }

    pub fn action(&self, rng: &mut Rng) -> Action {
        let mut left = rng.usize(..self.weights.iter().map(|&(_, weight)| weight).sum::<usize>());
        for &(action, weight) in &self.weights {
            match left.checked_sub(weight) {
                Some(rest) => left = rest,
                None => return action,
            }
        }
        unreachable!("the draw is below the sum")
    }

    /// A length, often at or next to a threshold.
    pub fn len(&self, rng: &mut Rng) -> usize {
        let Limits { inline, zero_copy, rendezvous, direct, .. } = self.limits;
        let edge = rng.pick(&[inline, zero_copy, rendezvous, direct, self.fragment.unwrap_or(FRAME_MAX), 4096, 65536]);
        match rng.u8(..4) {
            0 if edge < self.longest => (edge + rng.usize(..3)).saturating_sub(1),
            0 | 1 => rng.usize(..40),
            _ => rng.usize(..=self.longest),
        }
    }

    pub fn how(&self, rng: &mut Rng) -> How {
        use {Level::*, Protocol::*};
        How {
            level: rng.pick(&[Inject, Inject, Inject, Transmit, Delivery, Match]),
            fence: rng.percent(self.fences),
            protocol: rng.pick(&[Auto, Auto, Auto, Auto, Eager, Paced, Rendezvous]),
            copy: rng.percent(self.copies),
            queue: rng.bool(),
            gather: if rng.percent(self.gathers) { rng.pick(&[Gather::More, Gather::IfWaiting]) } else { Gather::No },
        }
    }
}
