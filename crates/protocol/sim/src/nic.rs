//! One end's NICs. They copy the spans of their transfers in any order that the engine has not ruled out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use selvedge_domain::{Extent, NicPin, Registration, Rights};
use selvedge_wire::{Completer, Copying, Keys, PortKey, Purpose, Transfer};

use crate::coverage::Seen;
use crate::network::Luck;
use crate::scenario::Dice;

#[derive(Default)]
struct Ended(AtomicBool);

impl NicPin for Ended {
    fn end(&self) {
        self.0.store(true, Relaxed);
    }
}

impl Ended {
    fn with(handle: Option<&Registration>) -> Arc<Self> {
        let ended = Arc::<Self>::default();
        ended.0.store(handle.is_some_and(|handle| !handle.keep(Arc::<Self>::downgrade(&ended))), Relaxed);
        ended
    }
}

/// Memory that the far end's NICs may reach.
struct Opened {
    memory: Extent,
    rights: Rights,
    is_offer: bool,
    ended: Arc<Ended>,
}

struct Job {
    completer: Completer,
    purpose: Purpose,
    writes: bool,
    ended: Arc<Ended>,
    /// Our memory, with the far end's name and offset.
    left: Vec<(Extent, u64, u64)>,
}

#[derive(Default)]
pub struct Nic {
    opened: BTreeMap<u64, Opened>,
    jobs: Vec<Job>,
}

pub fn keys(name: u64) -> Keys {
    Keys::from_iter([PortKey { address: name, ..PortKey::default() }])
}

impl Nic {
    /// Opens a buffer, or with its handle a region. No other rail has had `name`.
    pub fn open(&mut self, name: u64, memory: Extent, rights: Rights, region: Option<&Registration>) {
        self.opened.insert(name, Opened { memory, rights, is_offer: region.is_none(), ended: Ended::with(region) });
    }

    pub fn conceal(&mut self, name: u64) {
        assert!(self.opened.remove(&name).is_some(), "something was concealed that is not offered");
    }

    pub fn offers_nothing(&self) -> bool {
        !self.opened.values().any(|it| it.is_offer)
    }

    pub fn revoke(&mut self) {
        self.jobs.clear();
        for offer in self.opened.values().filter(|it| it.is_offer) {
            offer.ended.end();
        }
    }

    pub fn start(&mut self, Copying { purpose, writes, handle, spans }: Copying) -> Option<Transfer> {
        let left = spans.iter().map(|it| Some((it.local, it.keys.all().first()?.address, it.offset)));
        let ended = Ended::with(handle.filter(|_| matches!(purpose, Purpose::Serving(_))));
        let (transfer, completer) = Transfer::begin();
        self.jobs.push(Job { completer, purpose, writes, ended, left: left.collect::<Option<_>>()? });
        Some(transfer)
    }

    /// Moves some of each transfer that may go on. Without the far end's NICs they fail. Says whether any has ended.
    pub fn advance(&mut self, far: Option<&Nic>, luck: &mut Luck) -> bool {
        let (mut any, mut is_behind, mut has_failed) = (false, false, false);
        self.jobs.retain(|job| job.completer.is_held() || !job.completer.has_ended());
        for job in self.jobs.iter_mut() {
            let waits = job.purpose == Purpose::Access { waits: true };
            if !(job.completer.has_ended() || waits && is_behind) {
                luck.stirred = true;
                let outcome = match far.filter(|_| !(waits && has_failed || luck.rng.percent(20) && luck.fails_copy()))
                {
                    Some(far) => job.advance(far, luck),
                    None => Some(false),
                };
                outcome.inspect(|&is_done| job.end(is_done, luck));
                any |= outcome.is_some();
            }
            if let Purpose::Access { .. } = job.purpose {
                is_behind |= !job.completer.has_ended();
                has_failed |= job.completer.has_ended() && !job.left.is_empty() && job.completer.is_held();
            }
        }
        any
    }
}

impl Job {
    fn advance(&mut self, far: &Nic, luck: &mut Luck) -> Option<bool> {
        for _ in 0..luck.rng.pick(&[0, 1, 50]) {
            let at = luck.rng.usize(..self.left.len());
            let (ours, name, offset) = &mut self.left[at];
            let Some(theirs) =
                far.opened.get(name).filter(|it| !(it.ended.0.load(Relaxed) || self.ended.0.load(Relaxed)))
            else {
                return Some(false);
            };
            assert!(*offset as usize + ours.len <= theirs.memory.len, "a transfer leaves its range");
            let need = if self.writes { Rights::WRITE } else { Rights::READ };
            assert!(theirs.rights.contains(need), "a key was used against its rights");
            let piece = ours.take(luck.temper.piece.max(8));
            let (near, far) = (piece.pointer(), theirs.memory.pointer().wrapping_add(*offset as usize));
            // SAFETY: both ranges stay valid until they are concealed, revoked or ended, and none of that has happened.
            unsafe { if self.writes { far.copy_from(near, piece.len) } else { near.copy_from(far, piece.len) } };
            *offset += piece.len as u64;
            if ours.len == 0 {
                self.left.swap_remove(at);
            }
            if self.left.is_empty() {
                return Some(true);
            }
        }
        None
    }

    fn end(&self, is_done: bool, luck: &mut Luck) {
        self.completer.end(is_done);
        luck.coverage.note(match (self.purpose, self.writes) {
            (Purpose::Access { .. }, _) if !is_done => Seen::OneSidedFailure,
            _ if !is_done => Seen::NicFailure,
            (Purpose::Message(_), _) => Seen::NicReceived,
            (Purpose::Serving(_), false) => Seen::NicWrote,
            (Purpose::Serving(_), true) => Seen::NicRead,
            (Purpose::Access { waits: true }, _) => Seen::OneSidedInTurn,
            (Purpose::Access { .. }, false) => Seen::OneSidedRead,
            (Purpose::Access { .. }, true) => Seen::OneSidedWrite,
        });
    }
}
