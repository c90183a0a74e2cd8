//! A link in each stage of its life. It follows the transport's rules, around the real `Replay`.

use std::fmt;
use std::rc::Rc;

use selvedge_base::error::Error;
use selvedge_wire::replay::Replay;
use selvedge_wire::{Address, Limits, LinkId};

use crate::coverage::Seen;
use crate::handshake::{Call, Claim, End, Handshake, Turn};
use crate::network::Luck;
use crate::rail::Rail;
use crate::scenario::Dice;

/// A worker, and its number for a link.
pub type Key = (usize, LinkId);

pub enum Link {
    Wanted,
    Dialling(Dialling),
    Open(Box<Open>),
    /// It is over, and the engine is yet to hear so.
    Ended {
        error: Error,
        is_final: bool,
    },
    /// Its peer was given up, but may live.
    Lost {
        may_redial: bool,
    },
}

pub struct Dialling {
    pub endpoint: usize,
    pub address: Address,
    pub call: Call,
}

pub struct Open {
    pub end: Rc<End>,
    pub replay: Replay,
    pub rail: Option<Rail>,
    /// The number of its rail, or else of its last.
    pub number: u64,
    pub phase: Phase,
    /// Whether the peer has spoken on a local rail.
    pub greeted: bool,
    pub was_up: bool,
    /// Whether the engine has hung up.
    pub leaving: bool,
    _claim: Claim,
}

pub enum Phase {
    Railed(Option<Turn>),
    Parking {
        woken: bool,
        _turn: Option<Turn>,
    },
    Parked,
    /// It has lost a rail, on which the peer had spoken or not.
    Stranded {
        greeted: bool,
    },
    Woken,
    Resuming(Call),
}

impl Link {
    pub const CANCELLED: Self = Self::Ended { error: Error::Cancelled, is_final: true };

    pub fn open(&mut self) -> Option<&mut Open> {
        if let Self::Open(open) = self { Some(open) } else { None }
    }

    pub fn call(&mut self) -> Option<&mut Call> {
        match self {
            Self::Dialling(dialling) => Some(&mut dialling.call),
            Self::Open(open) => match &mut open.phase {
                Phase::Resuming(call) => Some(call),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn is_parked(&self) -> bool {
        matches!(self, Self::Open(open) if matches!(open.phase, Phase::Parked))
    }

    pub fn lose_rail(&mut self) {
        let Some(open) = self.open() else { return };
        let greeted = open.is_greeted();
        open.drop_rail();
        if open.leaving && open.replay.is_acknowledged() {
            *self = Self::CANCELLED;
        } else if let Phase::Parking { woken, .. } = open.phase {
            open.finish_parking(woken);
        } else {
            open.phase = Phase::Stranded { greeted };
        }
    }

    pub fn hang_up(&mut self) {
        match self {
            Self::Ended { .. } => {}
            // The peer may think the link up, and is owed a goodbye.
            Self::Open(open) if !(open.is_greeted() || open.was_up || open.rail.is_none()) => {}
            Self::Open(open) if open.network_rail().is_some() || !open.replay.is_acknowledged() => {
                open.leaving = true;
                open.leave_nic();
            }
            _ => *self = Self::CANCELLED,
        }
    }

    /// Writes the log, and lets go of a rail that has done its job. Returns whether anything happened.
    pub fn flush(&mut self, luck: &mut Luck) -> bool {
        let Some(open) = self.open().filter(|open| open.network_rail().is_some()) else { return false };
        let idle = open.replay.owes_acknowledgement() && open.replay.is_resumed() && !open.replay.is_in_frame();
        if idle && !luck.puts_off(90) {
            open.replay.acknowledge();
        } else if luck.rng.percent(2) {
            open.replay.shrink();
        }
        let wrote = open.write(luck);
        let drains = open.leaving || matches!(open.phase, Phase::Parking { .. });
        if !drains || luck.puts_off(50) {
            return wrote;
        }
        let written = open.replay.is_resumed() && !open.replay.has_unsent();
        let delivered = written && open.rail.as_ref().is_some_and(Rail::has_delivered);
        match open.phase {
            _ if open.leaving && (delivered || open.replay.is_acknowledged()) => *self = Self::CANCELLED,
            Phase::Parking { woken, .. } if delivered && open.replay.is_acknowledged() => {
                luck.coverage.note(Seen::ParkedOnNetwork);
                open.finish_parking(woken);
            }
            _ => return wrote,
        }
        true
    }
}

impl fmt::Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Wanted | Self::Dialling(_) => "dialling",
            Self::Open(open) => match open.phase {
                Phase::Railed(_) => "railed",
                Phase::Parking { .. } => "parking",
                Phase::Parked => "parked",
                _ => "without a rail",
            },
            Self::Ended { .. } | Self::Lost { .. } => "over",
        })
    }
}

impl Open {
    pub fn new(mut handshake: Handshake, link: LinkId, limits: Limits) -> Self {
        let (end, _claim) = (handshake.turn.end.clone(), handshake.claim.take());
        end.link.set(Some(link));
        let mut open = Self {
            end,
            replay: Replay::default(),
            rail: None,
            number: 0,
            phase: Phase::Parked,
            greeted: false,
            was_up: false,
            leaving: false,
            _claim,
        };
        open.set_rail(handshake, limits);
        open
    }

    pub fn set_rail(&mut self, Handshake { rail, turn, .. }: Handshake, limits: Limits) {
        self.drop_rail();
        rail.near().installed = true;
        if !rail.wire.is_local() {
            self.replay.attach(rail.wire.path, Limits { local: false, ..limits });
        }
        (self.rail, self.number) = (Some(rail), turn.number);
        self.phase = Phase::Railed(Some(turn));
        if self.leaving {
            self.leave_nic();
        }
    }

    fn drop_rail(&mut self) {
        self.was_up |= self.is_greeted();
        (self.rail, self.greeted) = (None, false);
        self.replay.detach();
    }

    pub fn is_greeted(&self) -> bool {
        self.greeted || self.replay.is_resumed()
    }

    pub fn network_rail(&self) -> Option<&Rail> {
        self.rail.as_ref().filter(|rail| !rail.wire.is_local())
    }

    pub fn leave_nic(&self) {
        if let Some(rail) = self.network_rail() {
            rail.near().direct.halted = true;
        }
    }

    pub fn write(&mut self, luck: &mut Luck) -> bool {
        self.replay.acknowledge_if_due();
        self.rail.as_ref().is_some_and(|rail| rail.write(&mut self.replay, luck))
    }

    pub fn park(&mut self, luck: &mut Luck) {
        let greeted = self.is_greeted();
        match &mut self.phase {
            Phase::Stranded { .. } => self.finish_parking(false),
            // The agreement was about an earlier rail.
            _ if !greeted => {}
            _ if self.end.is_local => {
                luck.coverage.note(Seen::ParkedLocally);
                self.finish_parking(false);
            }
            Phase::Railed(turn) => {
                self.phase = Phase::Parking { woken: false, _turn: turn.take() };
                self.replay.acknowledge();
                self.leave_nic();
            }
            _ => {}
        }
        luck.stirred = true;
    }

    fn finish_parking(&mut self, woken: bool) {
        self.drop_rail();
        self.phase = if woken || !self.replay.is_acknowledged() { Phase::Woken } else { Phase::Parked };
        self.replay.shrink();
    }

    pub fn wake(&mut self) {
        match &mut self.phase {
            Phase::Parking { woken, .. } => *woken = true,
            Phase::Parked => self.phase = Phase::Woken,
            _ => {}
        }
    }

    /// Finds out whether the peer still has the link.
    pub fn probe(&mut self) {
        self.wake();
        if self.replay.is_resumed() {
            self.replay.acknowledge();
        }
    }
}
