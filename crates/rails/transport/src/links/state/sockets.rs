//! Which of a worker's sockets need what.

use std::time::Instant;

use selvedge_wire::LinkId;

use crate::link_set::LinkSet;
use crate::tcp::{Round, Scratch};

#[derive(Default)]
pub(crate) struct Sockets {
    pub all: LinkSet,
    pub hot: Option<LinkId>,
    /// How often the hot socket has had news.
    pub hits: u32,
    /// The only socket that had news when `epoll` last had any.
    pub last_alone: Option<LinkId>,
    pub empty_polls: u32,
    pub round: Round,
    /// The links that hold bytes, or found no room.
    pub unflushed: LinkSet,
    /// The links that have carried something lately, or whose peers' kernels lack something.
    pub active: LinkSet,
    /// The links whose rails have turned to stripes.
    pub striped: LinkSet,
    pub draining: LinkSet,
    /// When the newest of those began to drain.
    pub draining_since: Option<Instant>,
    pub scratch: Scratch,
}

impl Sockets {
    pub fn add(&mut self, id: LinkId) {
        self.all.push(id);
        self.empty_polls = 0;
    }

    pub fn remove(&mut self, id: LinkId) {
        self.hot.take_if(|hot| *hot == id);
        for list in [&mut self.all, &mut self.unflushed, &mut self.active, &mut self.striped, &mut self.draining] {
            list.remove(id);
        }
    }
}
