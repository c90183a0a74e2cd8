//! One link's transfers, which start in their order.

use std::collections::VecDeque;
use std::time::Duration;

use selvedge_base::error::Error;
use selvedge_wire::{Completer, Copying, Purpose, Transfer};

use super::job::{Job, Stop};
use super::lane::{Flight, State, Via};
use super::lanes::Lanes;
use super::offers::Offers;
use super::queues::CopyQueues;
use crate::device::WorkCompletion;
use crate::limits::Worth;
use crate::memory::NicId;

/// What one of our NICs has copied for a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Carried {
    pub nic: NicId,
    pub written: usize,
    pub read: usize,
    pub losses: u32,
}

pub struct Mover {
    pub lanes: Lanes,
    pub offers: Offers,
    jobs: Jobs,
    /// What has not been reported.
    pub carried: Vec<Carried>,
}

#[derive(Default)]
struct Jobs {
    /// Entry `n` has the id `first + n`.
    queue: VecDeque<Job>,
    first: u64,
    /// How many are wholly cut.
    cut: usize,
    /// The accesses that have failed, which later ones must not pass while the engine holds them.
    failed: Vec<Completer>,
    has_ended_any: bool,
}

impl Jobs {
    fn end_if_over(&mut self, index: usize) {
        let job = &mut self.queue[index];
        if job.is_cut() && job.in_flight == 0 && !job.completer.has_ended() {
            job.end();
            self.has_ended_any = true;
        }
    }

    fn drop_ended(&mut self) {
        while let Some(job) = self.queue.pop_front_if(|job| job.completer.has_ended()) {
            (self.first, self.cut) = (self.first + 1, self.cut.saturating_sub(1));
            if job.has_failed && matches!(job.purpose, Purpose::Access { .. }) {
                self.failed.retain(Completer::is_held);
                self.failed.push(job.completer);
            }
        }
    }

    /// Takes a flight out of its job, and lets `settle` deal with it.
    fn land(&mut self, queues: &mut CopyQueues, nic: NicId, flight: Flight, settle: impl FnOnce(&mut Job)) {
        let index = (flight.job - self.first) as usize;
        self.queue[index].in_flight -= 1;
        settle(&mut self.queue[index]);
        if !self.queue[index].is_cut() {
            self.cut = self.cut.min(index);
        }
        match flight.via {
            Via::Slot(slot) => queues.get(nic).pool.release(slot),
            Via::Pin(_) | Via::Nothing => {}
        }
        self.end_if_over(index);
    }

    /// Whether the next job may start, though it may have to follow earlier accesses.
    fn clear_way(&mut self) -> bool {
        if self.queue[self.cut].purpose != (Purpose::Access { waits: true }) {
            return true;
        }
        let earlier = || self.queue.range(..self.cut).filter(|job| matches!(job.purpose, Purpose::Access { .. }));
        if earlier().any(|job| !job.completer.has_ended()) {
            return false;
        }
        let has_failed = earlier()
            .filter(|job| job.has_failed)
            .map(|job| &job.completer)
            .chain(&self.failed)
            .any(Completer::is_held);
        let job = &mut self.queue[self.cut];
        job.purpose = Purpose::Access { waits: false };
        if has_failed {
            job.fail();
        }
        true
    }
}

impl Mover {
    pub fn new(lanes: Lanes) -> Self {
        Self { lanes, offers: Offers::default(), jobs: Jobs::default(), carried: Vec::new() }
    }

    pub fn is_busy(&self) -> bool {
        !self.jobs.queue.is_empty()
    }

    /// # Safety
    /// The memory must stay valid until the transfer has an outcome.
    pub unsafe fn start(&mut self, copying: Copying) -> Transfer {
        let (transfer, completer) = Transfer::begin();
        self.jobs.queue.push_back(Job::new(copying, completer));
        transfer
    }

    /// Gives the NICs what they have room for. Says whether a transfer has ended since the last call.
    pub fn advance(&mut self, queues: &mut CopyQueues, worth: Worth) -> bool {
        while self.jobs.cut < self.jobs.queue.len() && self.jobs.clear_way() {
            let (index, id) = (self.jobs.cut, self.jobs.first + self.jobs.cut as u64);
            // SAFETY: a job that has parts has no outcome.
            match unsafe { self.jobs.queue[index].cut(id, &mut self.lanes, queues, worth) } {
                Stop::Wait => break,
                Stop::Ring => self.ring(queues),
                Stop::Cut => {
                    self.jobs.end_if_over(index);
                    self.jobs.cut += 1;
                }
            }
        }
        self.ring(queues);
        self.jobs.drop_ended();
        std::mem::take(&mut self.jobs.has_ended_any)
    }

    fn ring(&mut self, queues: &mut CopyQueues) {
        for index in 0..self.lanes.all.len() {
            if let Err(error) = self.lanes.all[index].ring(queues) {
                self.lose_lane(queues, index, Some(error));
            }
        }
    }

    pub fn handle_completion(&mut self, queues: &mut CopyQueues, index: usize, completion: WorkCompletion) {
        let (lane, jobs) = (&mut self.lanes.all[index], &mut self.jobs);
        let (State::Probing(end) | State::Up(end)) = lane.state else { return };
        let is_connected = queues.get(end.nic).abilities.is_connected;
        match completion {
            WorkCompletion::Reached => (lane.state, lane.failures) = (State::Up(end), 0),
            WorkCompletion::Copied(id) => lane.handle_answer(id, is_connected, |flight| {
                let (local, carried) = (flight.part.local, entry(&mut self.carried, end.nic));
                *(if flight.part.writes { &mut carried.written } else { &mut carried.read }) += local.len;
                if let (Via::Slot(slot), false) = (&flight.via, flight.part.writes) {
                    let bytes = &queues.get(end.nic).pool.bytes(*slot)[..local.len];
                    // SAFETY: the job has no outcome yet, and only host memory is copied through a slot.
                    unsafe { selvedge_domain::put(bytes.as_ptr(), local.pointer(), local.len) };
                }
                jobs.land(queues, end.nic, flight, |_| {});
            }),
            WorkCompletion::Denied(id) => {
                // The region of a write may be closed as soon as its bytes show, and the read behind it is then refused.
                if let Some(flight) = lane.take_refused(id) {
                    let part = flight.part;
                    jobs.land(queues, end.nic, flight, |job| {
                        if part.is_answered { job.note_closed(part) } else { job.fail() }
                    });
                }
                // A refusal ends a connection.
                if is_connected { self.lose_lane(queues, index, None) } else { lane.drop_landed(usize::MAX) }
            }
            WorkCompletion::Broken(error) => self.lose_lane(queues, index, Some(error)),
            WorkCompletion::Delivered(_) | WorkCompletion::Refused(_) => {}
        }
        self.jobs.drop_ended();
    }

    /// Closes a lane, whose pieces then go on others. Without a `fault` it may be opened again at once.
    fn lose_lane(&mut self, queues: &mut CopyQueues, index: usize, fault: Option<Error>) {
        let lane = &mut self.lanes.all[index];
        let nic = lane.ours;
        if let (Some(error), State::Up(_), Some(ours)) = (fault, lane.state, queues.nics.get(nic)) {
            selvedge_base::fault!("reads and writes through {} failed, and go another way: {error}", ours.site().name);
            entry(&mut self.carried, nic).losses += 1;
        }
        let mut last = None;
        for flight in lane.close(queues, fault.is_some()).into_iter().rev() {
            // After a refusal an answered write only needs its read. After a fault it may not have reached memory.
            let mut part = flight.part;
            part.is_answered &= fault.is_none();
            let is_first = !part.is_answered && last.replace(flight.job) != Some(flight.job);
            self.jobs.land(queues, nic, flight, |job| {
                if is_first {
                    job.note_break();
                }
                job.take_back(part);
            });
        }
    }

    /// Gives up the lanes whose ports have gone down, and those that have been silent where no device would say so.
    pub fn look(&mut self, queues: &mut CopyQueues, patience: Duration) {
        for index in 0..self.lanes.all.len() {
            let lane = &mut self.lanes.all[index];
            let (State::Probing(end) | State::Up(end)) = lane.state else { continue };
            let is_silent = lane.is_silent_for(patience) && !queues.get(end.nic).abilities.is_connected;
            if !queues.nics.is_active(end.nic) {
                self.lose_lane(queues, index, Some(crate::nics::PORT_DOWN));
            } else if is_silent {
                self.lose_lane(queues, index, Some(Error::NetworkSilent));
            }
        }
        self.jobs.drop_ended();
    }

    /// Fails all but the writes that have begun, and says whether there are any.
    pub fn fail_all_but_writes(&mut self) -> bool {
        self.offers.revoke();
        self.jobs.queue.iter_mut().filter(|job| !(job.completer.has_ended() || job.is_writing())).for_each(Job::fail);
        self.is_writing()
    }

    fn is_writing(&self) -> bool {
        self.jobs.queue.iter().any(Job::is_writing)
    }

    /// Whether writes remain that the NICs alone may finish: some lane has work, and an answer within `patience`.
    pub fn may_finish_writes(&mut self, patience: Duration) -> bool {
        self.is_writing() && self.lanes.all.iter_mut().any(|lane| lane.is_busy() && !lane.is_silent_for(patience))
    }

    /// Fails every transfer, and makes the keys to what is offered useless. With `closes` idle lanes go too.
    pub fn revoke(&mut self, queues: &mut CopyQueues, closes: bool) {
        self.offers.revoke();
        self.jobs.queue.iter_mut().filter(|job| !job.completer.has_ended()).for_each(Job::abandon);
        for index in 0..self.lanes.all.len() {
            if closes || self.lanes.all[index].is_busy() {
                self.lose_lane(queues, index, None);
            }
        }
        for index in 0..self.jobs.queue.len() {
            // A lane gives back what it has not settled.
            if self.jobs.queue[index].has_failed {
                self.jobs.queue[index].abandon();
            }
            self.jobs.end_if_over(index);
        }
        self.jobs.drop_ended();
        if closes {
            self.lanes.close_targets(queues);
        }
    }
}

fn entry(carried: &mut Vec<Carried>, nic: NicId) -> &mut Carried {
    let known = carried.iter().position(|it| it.nic == nic).unwrap_or_else(|| {
        carried.push(Carried { nic, ..Carried::default() });
        carried.len() - 1
    });
    &mut carried[known]
}
