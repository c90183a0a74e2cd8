//! One end's network card, which copies between its own memory and what the far end has offered.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use selvedge_domain::{Extent, NicPin};
use selvedge_wire::{Pulled, Transfer};

#[derive(Default)]
struct Ended(AtomicBool);

impl NicPin for Ended {
    fn end(&self) {
        self.0.store(true, Relaxed);
    }
}

struct Copying {
    memory: Extent,
    name: u64,
    copied: usize,
    ended: Arc<Ended>,
}

#[derive(Default)]
pub struct Card {
    /// Each with whether it may be written.
    offers: BTreeMap<u64, (Extent, bool)>,
    names: u64,
    copies: [Option<Copying>; Transfer::KINDS],
}

impl Card {
    pub fn offer(&mut self, memory: Extent, writable: bool) -> u64 {
        self.names += 1;
        self.offers.insert(self.names, (memory, writable));
        self.names
    }

    pub fn conceal(&mut self, name: u64) {
        assert!(self.offers.remove(&name).is_some(), "something was concealed that is not offered");
    }

    pub fn offers_nothing(&self) -> bool {
        self.offers.is_empty()
    }

    pub fn start(&mut self, transfer: Transfer, memory: Extent, name: u64) -> Weak<dyn NicPin> {
        let copy = Copying { memory, name, copied: 0, ended: Arc::default() };
        let nic_pin = Arc::<Ended>::downgrade(&copy.ended);
        assert!(self.copies[transfer as usize].replace(copy).is_none(), "a second transfer of one kind was started");
        nic_pin
    }

    /// The name that a transfer has for the far end's memory, if it was started on this rail.
    pub fn name_in(&self, transfer: Transfer) -> Option<u64> {
        self.copies[transfer as usize].as_ref().map(|copy| copy.name)
    }

    pub fn offered(&self, name: u64, transfer: Transfer) -> Extent {
        let (memory, writable) = *self.offers.get(&name).expect("what is copied is offered");
        assert_eq!(writable, transfer == Transfer::FromRegion, "an offer was used against its rights");
        memory
    }

    /// Copies up to `most` bytes, or fails without the far end's memory.
    pub fn advance(&mut self, transfer: Transfer, far: Option<Extent>, most: usize) -> Pulled {
        let place = &mut self.copies[transfer as usize];
        let copy = place.as_mut().expect("what is polled has started");
        let Some(far) = far.filter(|_| !copy.ended.0.load(Relaxed)) else {
            *place = None;
            return Pulled::Failed;
        };
        assert!(copy.memory.len <= far.len, "a transfer is longer than its offer");
        let (to, from) = if transfer == Transfer::FromRegion { (far, copy.memory) } else { (copy.memory, far) };
        let len = most.min(copy.memory.len - copy.copied);
        // SAFETY: both ranges stay valid until they are concealed, revoked or ended, and none of that has happened.
        unsafe { to.pointer().add(copy.copied).copy_from(from.pointer().add(copy.copied), len) };
        copy.copied += len;
        if place.take_if(|copy| copy.copied == copy.memory.len).is_some() { Pulled::All } else { Pulled::Waiting }
    }
}
