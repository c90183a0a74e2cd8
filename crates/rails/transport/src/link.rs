//! One link, in each stage of its life.
//!
//! ```text
//! Absent → Wanted → Dialling → Open → Ended → Absent, or Lost
//!
//! and while it is open:   Railed → Stranded → Resuming → Railed
//!                         Railed → Parking → Parked → Stranded
//! ```
//!
//! The peer may call at any time. That makes an open link of any other, and gives an open one a rail.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use selvedge_base::error::Error;
use selvedge_wire::LinkId;
use selvedge_wire::replay::Replay;

use crate::fault::Loss;
use crate::handshake::{Call, LinkClaim, Route, Turn};
use crate::packet_rail::PathHistory;
use crate::service::Task;
use crate::striping::Striping;
use crate::tally::Tallies;

#[derive(Default)]
pub(crate) enum Link {
    #[default]
    Absent,
    /// The engine has asked for it, and an event says so.
    Wanted,
    Dialling(Box<Dialling>),
    Open(Box<Open>),
    /// It is over, and an event says so.
    Ended(Box<End>),
    /// Its peer was given up at this time, but may live.
    Lost(Instant),
}

pub(crate) struct Dialling {
    pub serial: u64,
    pub role: Role,
    pub _task: Task,
}

pub(crate) enum Role {
    /// With how long it has waited in all for the peer to let go of an older link.
    Dialler(Call, Duration),
    /// With our end of the connection and the client's.
    Acceptor((SocketAddr, SocketAddr)),
}

pub(crate) struct End {
    pub error: Error,
    /// What came with a rejection.
    pub data: Vec<u8>,
    pub is_final: bool,
}

/// What a link keeps from one rail to the next.
pub(crate) struct Open {
    /// Only rails that cross a network use it.
    pub replay: Replay,
    pub phase: Phase,
    /// The number of its rail, or else of its last.
    pub rail: u64,
    /// Whether the peer has spoken on an earlier rail, so that the engine knows the link as up.
    pub was_up: bool,
    /// Whether the engine has hung up, so that the link ends once everything is delivered.
    pub leaving: bool,
    pub is_connection: bool,
    /// How to get another rail. A port's link to itself needs none.
    pub route: Option<Route>,
    pub outage: Outage,
    pub striping: Option<Box<Striping>>,
    /// What its sockets and rails that have gone carried.
    pub tallies: Tallies,
    /// The rail's [mark](crate::rail::Rail::mark) at the last housekeeping, and since when it has been that.
    pub idle: (u64, Instant),
    pub history: PathHistory,
    /// Its mark when it was last considered for parking.
    pub spared_at: u64,
    /// That of its first handshake.
    pub serial: u64,
    pub _claim: Option<LinkClaim>,
}

pub(crate) enum Phase {
    Railed(Option<Turn>),
    /// Both ends have agreed to let go of the rail, which delivers its last bytes. If `woken`, another is wanted.
    Parking {
        woken: bool,
        _turn: Option<Turn>,
    },
    Parked(Instant),
    /// It has no rail, and an event says so.
    Stranded(Need),
    Resuming {
        serial: u64,
        _task: Task,
    },
}

/// Why a link may need a rail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// It lost one, on which the peer had spoken or not.
    Lost {
        greeted: bool,
    },
    Woken,
}

/// What is known of a link's troubles since it last made progress.
#[derive(Default)]
pub(crate) struct Outage {
    pub cause: Option<Loss>,
    /// What rails that delivered nothing have used up of the time-out.
    pub wasted: Duration,
    /// How far the peer had acknowledged at the last loss.
    pub progress: u64,
}

#[inline]
pub(crate) fn open(links: &mut [Link], id: LinkId) -> Option<&mut Open> {
    if let Link::Open(link) = links.get_mut(id as usize)? { Some(link) } else { None }
}

impl Open {
    /// Whether this is the end that dialled first.
    pub fn leads(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.link.leads)
    }
}

impl Dialling {
    pub fn is_connection(&self) -> bool {
        !matches!(self.role, Role::Dialler(Call { connection: None, .. }, _))
    }
}
