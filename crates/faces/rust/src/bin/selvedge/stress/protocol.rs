//! What the processes of a stress run say to each other.

use std::ops::AddAssign;

use selvedge::{Address, Key};
use serde::{Deserialize, Serialize};

/// The header of a client's active message. Its id is the tag of the reply.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// Each lane of each client owns one block on each server.
    pub lane: u16,
    /// The seed and length of the block to store, or nothing in order to read the block.
    pub store: Option<(u64, usize)>,
    /// Where the server finds or puts the bytes. Without it, they are the payload of the request or of the reply.
    pub key: Option<Key>,
}

/// One life of one server.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Berth {
    pub slot: usize,
    /// No other life of any process has this number.
    pub life: u64,
    pub address: Address,
}

/// From the director to the keeper.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Kill the server in the slot, if there is one, and start another.
    Start {
        slot: usize,
        life: u64,
    },
    Stop,
}

/// From the keeper or a client, to the director.
#[derive(Serialize, Deserialize)]
pub enum News {
    Started(Berth),
    Did(Tally),
    /// A request failed because this life of a server was gone.
    Lost {
        life: u64,
        cause: String,
    },
    Stopped,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub reads: u64,
    pub writes: u64,
    pub bytes: u64,
    /// The requests that failed because their server was killed.
    pub cut_off: u64,
    pub slowest_seconds: f64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.bytes += other.bytes;
        self.cut_off += other.cut_off;
        self.slowest_seconds = self.slowest_seconds.max(other.slowest_seconds);
    }
}
