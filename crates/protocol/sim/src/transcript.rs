//! Checks that an engine gets just what the other gave its link: each byte once, and in order.

use std::collections::VecDeque;

use selvedge_base::error::Result;
use selvedge_base::settings::Path;
use selvedge_domain::Room;
use selvedge_engine::{Engine, Face, Received, frame};
use selvedge_wire::{Arrival, FRAME_MAX, Head, Inbox, Limits, LinkId};

use crate::recorder::Recorder;

/// One delivery to an engine.
pub struct Piece {
    pub head: Head,
    pub first: bool,
    pub last: bool,
    pub landed: bool,
    pub by_shortcut: bool,
}

/// The frames that one end has given its link, and the other has not had in full.
#[derive(Default)]
pub struct Transcript {
    frames: VecDeque<(Head, Vec<u8>)>,
    /// What the last of them still lacks.
    lacking: usize,
    /// How much of the first has arrived, once its head has.
    arrived: Option<usize>,
}

impl Transcript {
    pub fn begin(&mut self, head: &Head) {
        assert!(self.lacking == 0, "a frame began inside another");
        assert!(head.kind != 0 && head.link == 0, "a head uses what belongs to the transport");
        assert!(head.len as usize <= FRAME_MAX, "a frame is too long");
        self.lacking = head.len as usize;
        self.frames.push_back((*head, Vec::with_capacity(self.lacking)));
    }

    pub fn extend(&mut self, part: &[u8]) {
        self.lacking = self.lacking.checked_sub(part.len()).expect("no more is written than the frame holds");
        if !part.is_empty() {
            self.frames.back_mut().expect("a frame is open").1.extend_from_slice(part);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Whether a frame has partly arrived.
    pub fn is_in_frame(&self) -> bool {
        self.arrived.is_some()
    }

    /// A reader that `is_leaving` has cancelled its reads, so its writes may change what is on loan for those.
    fn check(&mut self, new: Option<&Head>, part: &[u8], landed: bool, is_leaving: bool) -> Piece {
        let (head, bytes) = self.frames.front().expect("only what was sent arrives, and only once");
        assert_eq!(new.is_some(), self.arrived.is_none(), "a frame was cut short, or went on too long");
        assert!(new.is_none_or(|new| Head { link: 0, ..*new } == *head), "a frame came out of turn");
        let (head, done) = (*head, self.arrived.unwrap_or(0));
        let is_same = |sent| sent == part || is_leaving && head.kind == frame::READ_DATA;
        assert!(bytes.get(done..done + part.len()).is_some_and(is_same), "{head:?} has other bytes than were sent");
        self.arrived = Some(done + part.len()).filter(|&done| done < head.len as usize);
        if self.arrived.is_none() {
            self.frames.pop_front();
        }
        Piece { head, first: new.is_some(), last: self.arrived.is_none(), landed, by_shortcut: false }
    }
}

/// Stands before an engine for one delivery.
pub struct Witness<'a> {
    pub engine: &'a mut Engine<Recorder>,
    pub transcript: &'a mut Transcript,
    pub piece: Option<Piece>,
}

impl Witness<'_> {
    /// Offers a whole frame to one of the engine's shortcuts, or to neither, as the link's backlog has it.
    fn take_by_shortcut(&mut self, link: LinkId, head: &Head, payload: &[u8]) -> bool {
        let turn = self.transcript.frames.len() + head.words[0] as usize % 7;
        let arrival = Arrival { link, head, payload, is_answer: turn % 4 != 3 };
        let tell = |face: &mut Recorder, token, message: &Received| {
            face.received(token, message);
            Some(())
        };
        match turn % 3 {
            0 => self.engine.take_expected(arrival, tell).is_some(),
            1 => self.engine.take(arrival, tell, |_| None::<()>).is_some(),
            _ => false,
        }
    }
}

impl Inbox for Witness<'_> {
    fn rail_up(&mut self, link: LinkId, path: Path, limits: Limits) {
        self.engine.rail_up(link, path, limits);
    }

    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.piece = Some(self.transcript.check(Some(head), part, false, self.engine.is_leaving(link)));
        let by_shortcut = part.len() == head.len as usize && self.take_by_shortcut(link, head, part);
        if let Some(piece) = &mut self.piece {
            piece.by_shortcut = by_shortcut;
        }
        if by_shortcut { Ok(()) } else { self.engine.frame(link, head, part) }
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        self.piece = Some(self.transcript.check(None, part, false, self.engine.is_leaving(link)));
        self.engine.more(link, part)
    }

    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        let is_leaving = self.engine.is_leaving(link);
        self.engine.land(link, &mut |room| {
            // The engine's runs may overlap, so they could not be read back.
            let (mut bytes, mut stand_in) = (vec![0; room.len()], Room::default());
            stand_in.add_run(&mut bytes);
            let placed = fill(&mut stand_in);
            drop(stand_in);
            self.piece = Some(self.transcript.check(None, &bytes[..placed], true, is_leaving));
            room.fill(&bytes[..placed])
        })
    }
}
