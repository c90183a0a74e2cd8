//! The table of peers. A slot is a link's number, and with its generation a peer's name.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use selvedge_base::error::{Error, Result};
use selvedge_wire::{Address, LinkId, PeerId, PortId};

use crate::peer::Peer;
use crate::peer::state::State;
use crate::send::channel::Channels;

#[derive(Default)]
pub struct Peers {
    all: Vec<Peer>,
    free: Vec<LinkId>,
    /// Slots without a peer that receives may still be directed at.
    vacated: Vec<LinkId>,
}

impl Peers {
    pub fn create(&mut self, port: PortId, address: Address) -> Result<LinkId> {
        let Some(index) = self.free.pop() else {
            self.all.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
            let index = self.all.len() as LinkId;
            self.all.push(Peer::new(PeerId { index, generation: NonZeroU32::MIN }, port, address));
            return Ok(index);
        };
        let old = &self[index];
        // The list of peers to flush may still name the slot.
        self[index] = Peer { listed: old.listed, ..Peer::new(old.id, port, address) };
        Ok(index)
    }

    /// Ends a peer, and says how many slots wait to be [`reuse`](Self::reuse)d.
    pub fn destroy(&mut self, index: LinkId) -> usize {
        let peer = &mut self[index];
        peer.id.generation = peer.id.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        peer.state.enter(State::Free);
        peer.contact.info = None;
        peer.channels = Channels::default();
        self.vacated.push(index);
        self.vacated.len()
    }

    /// Lets new peers have the slots of those that have ended. No receive is directed at them any more.
    pub fn reuse(&mut self) {
        self.free.append(&mut self.vacated);
    }

    pub fn is_vacant(&self, link: LinkId) -> bool {
        self.all.get(link as usize).is_some_and(|peer| peer.state() == State::Free)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut Peer> {
        self.all.get_mut(link as usize)
    }

    /// The peer that `id` names, without following a merger.
    #[inline(always)]
    pub fn named(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.all.get_mut(id.index as usize).filter(|peer| peer.id.generation == id.generation)
    }

    /// The link that serves `id`.
    #[inline(always)]
    pub fn link_of(&self, id: PeerId) -> Result<LinkId> {
        match self.all.get(id.index as usize).filter(|peer| peer.id.generation == id.generation).map(Peer::state) {
            Some(State::Merged(other)) => Ok(other),
            Some(State::Free) | None => Err(Error::Unreachable("it has left and is forgotten")),
            Some(_) => Ok(id.index),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter(|peer| peer.state() != State::Free)
    }
}

impl Index<LinkId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, link: LinkId) -> &Peer {
        &self.all[link as usize]
    }
}

impl IndexMut<LinkId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkId) -> &mut Peer {
        &mut self.all[link as usize]
    }
}
