//! How a rail turns to stripes and back, and takes further sockets and lets them go.

use std::time::{Duration, Instant};

use selvedge_wire::replay::Replay;

use super::stripes::{self, Stripes};
use super::{Ends, Sample, Stage, Stream, Subflow, TcpRail};
use crate::fault::Loss;

/// A further socket that gets no answer for this long is given up. Its pieces have gone to others long before.
const UNANSWERED: Duration = Duration::from_secs(1);

impl TcpRail {
    /// What its sockets have carried since it turned to stripes, if it has.
    #[inline]
    pub fn striped(&self) -> Option<Sample> {
        self.stripes.as_ref().map(|stripes| stripes.carried)
    }

    /// Both ends must have said where they stand.
    pub fn start_stripes(&mut self, replay: &mut Replay, now: Instant) {
        if self.stripes.is_none() {
            self.cork.pull(&self.subflows[0].stream.socket);
            replay.set_striped(true);
            self.stripes = Some(Box::new(Stripes::new(&mut self.subflows[0], replay, now)));
        }
    }

    /// Goes back to its own socket, unless it has others or pieces of theirs. Returns whether it did.
    pub fn stop_stripes(&mut self, replay: &mut Replay) -> bool {
        let [first] = &mut self.subflows[..] else { return false };
        if self.stripes.take_if(|stripes| !stripes.holds_pieces()).is_some() {
            replay.set_striped(false);
            first.stream.limit_unsent(None);
            first.load.unsent_max = 0;
            first.load.restart(first.written, 0);
            self.reader.shrink();
        }
        self.stripes.is_none()
    }

    /// Takes one more socket.
    pub fn join(&mut self, stream: Stream, dialled: bool, replay: &mut Replay, now: Instant) {
        self.start_stripes(replay, now);
        let mut subflow = Subflow::new(stream, Stage::Joining, dialled);
        if !subflow.greet() {
            subflow.stage = Stage::Lost(Loss::HungUp);
        }
        self.subflows.push(subflow);
    }

    /// The further sockets that the peer's worker has taken since the last call.
    pub fn newly_open(&mut self) -> impl Iterator<Item = Ends> {
        let open = self.subflows[1..].iter_mut().filter(|it| it.stage == Stage::Open);
        open.filter_map(|it| std::mem::take(&mut it.is_new).then_some(it.ends))
    }

    /// Says which sockets are to get pieces only if no other works.
    pub fn shun(&mut self, is_slow: impl Fn(Ends) -> bool) {
        self.subflows.iter_mut().for_each(|it| it.load.is_shunned = is_slow(it.ends));
    }

    /// Lets a further socket go, once the peer's worker has all that it carried.
    pub fn retire(&mut self, at: usize) {
        let subflow = &mut self.subflows[at];
        if at > 0 && matches!(subflow.stage, Stage::Joining | Stage::Open) {
            (subflow.stage, subflow.load.takes_pieces) = (Stage::Retiring, false);
        }
    }

    /// Whether a further socket waits to be [removed](Self::remove_lost).
    #[inline]
    pub fn has_lost(&self) -> bool {
        self.subflows[1..].iter().any(|it| matches!(it.stage, Stage::Lost(_)))
    }

    /// Takes out a further socket that is lost, and has the others carry its pieces.
    pub fn remove_lost(&mut self, now: Instant) -> Option<Subflow> {
        let at = (1..self.subflows.len()).find(|&at| matches!(self.subflows[at].stage, Stage::Lost(_)))?;
        let mut lost = self.subflows.remove(at);
        self.stripes.as_mut()?.take_back(lost.load.give_up_all());
        stripes::choose(&mut self.subflows, now);
        Some(lost)
    }

    /// Measures the sockets, and shuts those that have retired.
    pub fn look(&mut self, replay: &Replay, now: Instant) {
        let Some(stripes) = &mut self.stripes else { return };
        stripes.look(&mut self.subflows, replay, now);
        for subflow in &mut self.subflows {
            if subflow.stage == Stage::Retiring && subflow.load.is_confirmed() && subflow.is_between_pieces() {
                subflow.stream.shut();
                subflow.stage = Stage::Closing;
            }
        }
    }

    /// Whether a further socket gets no answer. `silence` is as for a rail.
    pub fn find_silent(&mut self, silence: Duration) -> Option<Ends> {
        let is_silent = |it: &mut Subflow| {
            !it.has_delivered() && (it.stream.is_unanswered(UNANSWERED) || it.stream.is_silent(silence))
        };
        self.subflows[1..].iter_mut().find_map(|it| is_silent(it).then_some(it.ends))
    }

    /// Gives up the further sockets between two addresses.
    pub fn lose(&mut self, ends: Ends, loss: Loss) {
        self.subflows[1..].iter_mut().filter(|it| it.ends == ends).for_each(|it| it.stage = Stage::Lost(loss));
    }
}
