//! What a worker must hear of its links.

use std::sync::Arc;
use std::time::Instant;

use selvedge_base::error::Error;
use selvedge_wire::{Identity, LinkId, PortId};

use crate::handshake::FORGOTTEN;
use crate::link::{self, End, Link, Need, Open, Phase};
use crate::mailbox::{AttemptId, Ending, Mail};
use crate::{Handshake, Links};

/// Something that the worker must tell its engine, or ask it.
pub enum Event {
    /// The engine has asked for this link. Answer with [`Links::start_dialling`].
    Wanted(LinkId),
    /// A handshake has ended well. Answer with [`Links::install`].
    Connected {
        /// Our port.
        port: PortId,
        /// The link for which we dialled or accepted, unless the peer called the port.
        attempt: Option<LinkId>,
        /// The handshake's result.
        handshake: Box<Handshake>,
    },
    /// Dialling reached an endpoint that has a link with us. Answer with [`Links::remove`] or [`Links::dial_again`].
    Linked(LinkId, Identity),
    /// A peer has called a port as if it had no link with it. If it has one, answer with [`Links::probe`].
    Doubted(PortId, Identity),
    /// A link has lost its rail. Answer with [`Links::resume`], or park it.
    Stranded(LinkId),
    /// A parked link is to have a rail. Answer with [`Links::resume`].
    Woken(LinkId),
    /// A handshake has made another rail for a link. Answer with [`Links::change_rail`].
    Resumed(Box<Handshake>),
    /// The peer never learnt of a link whose handshake we finished. It has carried nothing, and is gone.
    Unmade(LinkId),
    /// A link has ended, or could not be made. A rejection comes with its data.
    Down(LinkId, Error, Vec<u8>),
}

impl Links {
    /// Whether there may be an event.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !(self.changed.is_empty() && self.mail.is_empty())
    }

    /// A link that the engine has asked for.
    pub fn next_wanted(&mut self) -> Option<LinkId> {
        self.changed.pop_back_if(|&mut id| matches!(self.table[id as usize], Link::Wanted))
    }

    /// The next thing that the engine must hear of.
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = match self.changed.pop_front() {
                Some(id) => self.change_of(id),
                None => self.mail.pop_front().map(|mail| self.open_mail(mail))?,
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn change_of(&mut self, id: LinkId) -> Option<Event> {
        match &mut self.table[id as usize] {
            Link::Wanted => Some(Event::Wanted(id)),
            Link::Open(link) => match link.phase {
                Phase::Stranded(Need::Lost { .. }) => Some(Event::Stranded(id)),
                Phase::Stranded(Need::Woken) => Some(Event::Woken(id)),
                _ => None,
            },
            Link::Ended(end) => {
                let event = Event::Down(id, end.error, std::mem::take(&mut end.data));
                let next = if end.is_final { Link::Absent } else { Link::Lost(Instant::now()) };
                self.replace(id, next);
                Some(event)
            }
            _ => None,
        }
    }

    fn is_current(&self, attempt: &AttemptId) -> bool {
        match &self.table[attempt.link as usize] {
            Link::Dialling(dialling) => dialling.serial == attempt.serial,
            Link::Open(link) => {
                matches!(**link, Open { phase: Phase::Resuming { serial, .. }, .. } if serial == attempt.serial)
            }
            _ => false,
        }
    }

    fn open_mail(&mut self, Mail { local, attempt, ending }: Mail) -> Option<Event> {
        let port = *local.id.get()?;
        self.ports.get(&port).filter(|port| Arc::ptr_eq(&port.local, &local))?;
        let (ours, attempt) = (attempt, attempt.filter(|attempt| self.is_current(attempt)).map(|attempt| attempt.link));
        match ending {
            Ending::Joined(joined) => {
                self.handle_join(joined, ours);
                None
            }
            Ending::Connected(handshake) if handshake.connection && attempt.is_none() => None,
            Ending::Connected(handshake) => Some(Event::Connected { port, attempt, handshake }),
            Ending::Resumed(handshake) => Some(Event::Resumed(handshake)),
            Ending::Linked(identity) => Some(Event::Linked(attempt?, identity)),
            Ending::Doubted(identity) => Some(Event::Doubted(port, identity)),
            Ending::Failed(error, data) => self.handle_failed_call(attempt?, error, data),
        }
    }

    fn handle_failed_call(&mut self, id: LinkId, error: Error, data: Vec<u8>) -> Option<Event> {
        let Link::Dialling(dialling) = &self.table[id as usize] else {
            return self.handle_failed_resumption(id, error);
        };
        let is_final = dialling.is_connection() || error == Error::PeerReplaced;
        self.replace(id, Link::Ended(Box::new(End { error, data, is_final })));
        None
    }

    fn handle_failed_resumption(&mut self, id: LinkId, error: Error) -> Option<Event> {
        let link = link::open(&mut self.table, id)?;
        match error {
            FORGOTTEN if !(link.was_up || link.is_connection) => {
                self.remove(id);
                return Some(Event::Unmade(id));
            }
            Error::PeerReplaced => self.end(id, Error::PeerDied),
            FORGOTTEN | Error::NobodyListens => self.give_up(id, Error::PeerDied),
            Error::NoAnswer(_) => self.give_up(id, Error::NetworkSilent),
            _ => self.give_up(id, error),
        }
        None
    }
}
