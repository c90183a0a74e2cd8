//! Checks that an engine gets just what the other gave its link: each byte once, and in order.

use std::collections::VecDeque;

use selvedge_base::error::Result;
use selvedge_base::settings::Path;
use selvedge_domain::Room;
use selvedge_wire::{FRAME_MAX, Head, Inbox, Limits, LinkId};

/// One delivery to an engine.
pub struct Piece {
    pub head: Head,
    pub first: bool,
    pub last: bool,
    pub landed: bool,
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

    fn check(&mut self, new: Option<&Head>, part: &[u8], landed: bool) -> Piece {
        let (head, bytes) = self.frames.front().expect("only what was sent arrives, and only once");
        assert_eq!(new.is_some(), self.arrived.is_none(), "a frame was cut short, or went on too long");
        assert!(new.is_none_or(|new| Head { link: 0, ..*new } == *head), "a frame came out of turn");
        let (head, done) = (*head, self.arrived.unwrap_or(0));
        assert!(bytes.get(done..done + part.len()) == Some(part), "a frame has other bytes than were sent");
        self.arrived = Some(done + part.len()).filter(|&done| done < head.len as usize);
        if self.arrived.is_none() {
            self.frames.pop_front();
        }
        Piece { head, first: new.is_some(), last: self.arrived.is_none(), landed }
    }
}

/// Stands before an engine for one delivery.
pub struct Witness<'a, I> {
    pub engine: &'a mut I,
    pub transcript: &'a mut Transcript,
    pub piece: Option<Piece>,
}

impl<I: Inbox> Inbox for Witness<'_, I> {
    fn rail_up(&mut self, link: LinkId, path: Path, limits: Limits) {
        self.engine.rail_up(link, path, limits);
    }

    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.piece = Some(self.transcript.check(Some(head), part, false));
        self.engine.frame(link, head, part)
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        self.piece = Some(self.transcript.check(None, part, false));
        self.engine.more(link, part)
    }

    fn land(&mut self, link: LinkId, fill: &mut dyn FnMut(&mut Room) -> usize) -> bool {
        self.engine.land(link, &mut |room| {
            // The engine's runs may overlap, so they could not be read back.
            let (mut bytes, mut stand_in) = (vec![0; room.len()], Room::default());
            stand_in.add_run(&mut bytes);
            let placed = fill(&mut stand_in);
            drop(stand_in);
            self.piece = Some(self.transcript.check(None, &bytes[..placed], true));
            room.fill(&bytes[..placed])
        })
    }
}
