//! What links say through their sockets, and how they do without them.
//!
//! The leading end of an idle link asks to rest, and closes the socket when the other has agreed. Until then it may
//! take that back by halting. A link without a socket that needs one is given up, and the two ends meet again.

use selvedge_base::error::{Error, Result};
use selvedge_wire::{Inbox, LinkId};
use zerocopy::TryFromBytes;

use super::{Adapters, Event, Socket};

/// What one end tells the other through their socket. Its payload is at most [`WHOLE_MAX`](selvedge_wire::WHOLE_MAX).
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Note {
    /// How a step of the negotiation went.
    Step = 1,
    /// Do you run?
    Ask,
    /// I run, and am not about to close.
    Answer,
    /// I have left the device. Send through the socket.
    Halt,
    /// A packet of a halted link.
    Packet,
    /// Let us do without the socket.
    Rest,
}

impl Note {
    /// The reverse of `note as u8`.
    pub fn from_byte(byte: u8) -> Result<Self> {
        Self::try_read_from_bytes(&[byte]).map_err(|_| Error::Malformed("a note is of no known kind"))
    }
}

impl Adapters {
    pub(super) fn say(&mut self, link: LinkId, note: Note, payload: Vec<u8>) {
        if let Some(peer) = self.peers.get_mut(link) {
            peer.notes.push_back((note, payload));
            self.attend(link);
        }
    }

    pub(super) fn attend(&mut self, link: LinkId) {
        if !self.talking.contains(&link) {
            self.talking.push(link);
        }
    }

    fn has_socket(&mut self, link: LinkId) -> bool {
        self.peers.get_mut(link).is_some_and(|peer| peer.socket.takes_notes())
    }

    /// Takes a note from the peer's socket. After an error, remove the link.
    pub fn handle_note(&mut self, link: LinkId, note: Note, payload: &[u8], inbox: &mut dyn Inbox) -> Result<()> {
        let Some(peer) = self.peers.get_mut(link) else { return Ok(()) };
        let is_mute = peer.leaving || !peer.socket.takes_notes();
        match (note, &mut peer.negotiation) {
            (Note::Step, Some(negotiation)) => {
                negotiation.hear(payload)?;
                self.finish_step(link);
            }
            (Note::Step, _) | (_, Some(_)) => return Err(Error::Malformed("a note came out of turn")),
            (Note::Ask, None) if is_mute || peer.notes.iter().any(|(note, _)| *note == Note::Answer) => {}
            (Note::Ask, None) => self.say(link, Note::Answer, Vec::new()),
            (Note::Answer, None) => match peer.broken.take() {
                Some(error) if peer.tcp_allowed => {
                    selvedge_base::fault!("{} to {} failed, so TCP takes over: {error}", peer.path, peer.address);
                }
                Some(error) => {
                    selvedge_base::fault!("{} to {} failed: {error}", peer.path, peer.address);
                    return Err(Error::NetworkSilent);
                }
                None => {
                    if let Some(end) = self.end(link) {
                        end.watchdog.handle_answer();
                    }
                }
            },
            (Note::Halt, None) => self.halt(link),
            (Note::Packet, None) => {
                if let Some(adapter) = self.adapter(link) {
                    adapter.receive_spilled(payload, inbox);
                }
                self.handle_signals();
                self.pass_news();
            }
            (Note::Rest, None) => self.handle_rest(link),
        }
        Ok(())
    }

    /// Offers waiting notes to `send`, which writes one whole to the link's socket or refuses it.
    #[inline]
    pub fn send_notes(&mut self, mut send: impl FnMut(LinkId, Note, &[u8]) -> bool) {
        self.talking.retain(|&link| {
            let Some(peer) = self.peers.get_mut(link) else { return false };
            while peer.notes.pop_front_if(|(note, payload)| send(link, *note, payload)).is_some() {}
            if !peer.notes.is_empty() || peer.negotiation.is_some() {
                return true;
            }
            let Some(adapter) = peer.adapter.filter(|_| peer.socket.takes_notes()) else { return false };
            self.adapters[adapter].spill(link, |packet| send(link, Note::Packet, packet));
            self.adapters[adapter].link(link).is_some_and(|end| end.is_halted())
        });
    }

    /// Whether any link is negotiating or halted, or has notes to send.
    #[inline]
    pub fn needs_sockets(&self) -> bool {
        !self.talking.is_empty()
    }

    pub(super) fn ask(&mut self, link: LinkId) {
        if self.has_socket(link) {
            self.say(link, Note::Ask, Vec::new())
        } else {
            self.events.push_back((link, Event::Stalled))
        }
    }

    /// A device also gives up on a peer that is closing, whose last packets and goodbye are still in the socket.
    pub(super) fn handle_break(&mut self, link: LinkId, error: Error) {
        if !self.has_socket(link) {
            return self.events.push_back((link, Event::Down(error)));
        }
        if let Some(peer) = self.peers.get_mut(link) {
            peer.broken = Some(error);
        }
        self.halt(link);
        self.say(link, Note::Ask, Vec::new());
        self.say(link, Note::Halt, Vec::new());
    }

    /// Prepares to close a link. What may not have arrived leaves as notes, if there is a socket. So closing depends
    /// neither on the peer polling nor on a lost packet being sent again.
    pub fn leave(&mut self, link: LinkId) {
        let Some(peer) = self.peers.get_mut(link) else { return };
        if !std::mem::replace(&mut peer.leaving, true) && self.agreed(link).is_some() && self.has_socket(link) {
            self.take_off_device(link);
        }
    }

    /// The device touches none of the memory that the link's frames have lent, from now on.
    pub(super) fn take_off_device(&mut self, link: LinkId) {
        if self.has_socket(link) {
            self.halt(link);
            self.say(link, Note::Halt, Vec::new());
        } else {
            if let Some(adapter) = self.adapter(link) {
                adapter.halt(link);
            }
            self.events.push_back((link, Event::Stalled));
        }
    }

    fn halt(&mut self, link: LinkId) {
        if let Some(peer) = self.peers.get_mut(link) {
            peer.socket = Socket::Open;
        }
        if let Some(adapter) = self.adapter(link) {
            adapter.halt(link);
        }
        self.attend(link);
    }

    /// Whether the link has left its device, so that its packets go as notes.
    pub fn is_halted(&mut self, link: LinkId) -> bool {
        self.agreed(link).and_then(|adapter| adapter.link(link)).is_some_and(|end| end.is_halted())
    }

    /// Whether everything that the link took has arrived or has gone into its socket.
    pub fn is_drained(&mut self, link: LinkId) -> bool {
        self.peers.get_mut(link).is_none_or(|peer| peer.notes.is_empty())
            && self.end(link).is_none_or(|end| end.is_drained())
    }

    /// Lets an idle link on a NIC give back buffers. If it `leads`, it also asks to do without its socket.
    pub fn rest(&mut self, link: LinkId, leads: bool) {
        let Some(adapter) = self.agreed(link).filter(|adapter| adapter.nic().is_some()) else { return };
        adapter.shrink_window(link);
        if leads && self.may_rest(link) == Some(Socket::Open) {
            self.say(link, Note::Rest, Vec::new());
            self.set_socket(link, Socket::Asked);
        }
    }

    /// The state of the link's socket, unless it is needed.
    fn may_rest(&mut self, link: LinkId) -> Option<Socket> {
        let is_needed = self.is_halted(link) || self.nics_may_outlive_process();
        self.peers.get_mut(link).filter(|peer| !(is_needed || peer.leaving)).map(|peer| peer.socket)
    }

    fn nics_may_outlive_process(&self) -> bool {
        self.copier.as_ref().is_some_and(|copier| copier.nics().may_outlive_process())
    }

    /// Whether a link has given up its socket, and now nothing else would tell its peer of our death.
    pub fn misses_socket(&mut self, link: LinkId) -> bool {
        self.nics_may_outlive_process() && !self.has_socket(link)
    }

    fn handle_rest(&mut self, link: LinkId) {
        match self.may_rest(link) {
            Some(Socket::Open) => {
                self.say(link, Note::Rest, Vec::new());
                self.set_socket(link, Socket::Agreed);
            }
            Some(Socket::Asked) => {
                self.set_socket(link, Socket::Closed);
                self.events.push_back((link, Event::Rested));
            }
            _ => {}
        }
    }

    /// Notes that a link's socket has ended, and says whether the link goes on without it.
    pub fn outlives_socket(&mut self, link: LinkId) -> bool {
        let has_agreed = self.peers.get_mut(link).is_some_and(|peer| peer.socket == Socket::Agreed);
        if has_agreed {
            self.set_socket(link, Socket::Closed);
        }
        has_agreed
    }

    fn set_socket(&mut self, link: LinkId, socket: Socket) {
        let Some(peer) = self.peers.get_mut(link) else { return };
        peer.socket = socket;
        if socket == Socket::Closed {
            peer.notes.clear();
        }
        if let Some(end) = self.end(link).filter(|_| !socket.takes_notes()) {
            end.do_without_socket();
        }
    }

    /// Finds out whether the peer of a link without a socket is still there. If not, an event will say so.
    pub fn keep_alive(&mut self, link: LinkId) {
        if !self.has_socket(link)
            && let Some(adapter) = self.agreed(link)
        {
            adapter.probe(link);
        }
    }
}
