//! Reads a rail's sockets, and puts their pieces in order. Long payloads go straight to where the engine wants them.

use rustix::event::PollFlags;
use selvedge_base::error::Error;
use selvedge_domain::Room;
use selvedge_wire::Inbox;
use selvedge_wire::replay::LINE;

use super::early::Early;
use super::framer::{Framer, Target};
use super::subflow::{self, Stage, Subflow};
use crate::fault::Fault;

const SCRATCH: usize = 128 << 10;
/// What is left of a payload is read in place if it is this long.
const IN_PLACE: usize = 4096;
/// What is read beyond the bytes that are wanted, if what follows had better not pass through the scratch memory.
const GLANCE: usize = 512;
/// The most reads in one call, for each socket.
const READS: usize = 8;

/// The memory that every link of a worker reads into.
#[derive(Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    fn bytes(&mut self) -> &mut [u8] {
        if self.0.is_empty() {
            self.0 = vec![0; SCRATCH + LINE];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % LINE;
        &mut self.0[start..start + SCRATCH]
    }
}

/// What one read has found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    /// All that the socket had.
    Rest,
    /// The end of a long payload, whose receiver should hear of it before more is read.
    End,
    More,
}

#[derive(Default)]
pub struct Reader {
    /// How much of the stream has been delivered.
    next: u64,
    framer: Framer,
    early: Option<Box<Early>>,
}

impl Reader {
    /// Frees what only several sockets need.
    pub fn shrink(&mut self) {
        self.early.take_if(|early| early.is_empty());
    }

    /// Delivers what has arrived, up to a limit, and says whether anything had.
    #[inline]
    pub fn deliver(
        &mut self,
        subflows: &mut [Subflow],
        to: &mut Target<impl Inbox>,
        scratch: &mut Scratch,
    ) -> Result<bool, Fault> {
        let [only @ Subflow { stage: Stage::Open, .. }] = subflows else {
            return self.merge(subflows, to, scratch.bytes());
        };
        for reads in 0..READS {
            match self.read(only, true, to, scratch.bytes())? {
                Found::Nothing => return Ok(reads > 0),
                Found::Rest | Found::End => break,
                Found::More => {}
            }
        }
        Ok(true)
    }

    /// Reads the socket that has the next bytes. Others are read early, at the cost of a copy, only if none has.
    #[inline(never)]
    fn merge(
        &mut self,
        subflows: &mut [Subflow],
        to: &mut Target<impl Inbox>,
        scratch: &mut [u8],
    ) -> Result<bool, Fault> {
        let mut ready = subflow::ready(subflows, PollFlags::IN, |it| !matches!(it.stage, Stage::Lost(_)));
        let (start, mut any) = (self.next, false);
        for _ in 0..READS * ready.len() {
            let ahead = |at: usize| match &subflows[at].arriving {
                arriving if arriving.left() == 0 => Some(0),
                arriving => (arriving.rest.start > self.next).then_some(arriving.rest.start),
            };
            let Some(place) = (0..ready.len()).min_by_key(|&place| ahead(ready[place])) else { break };
            if ahead(ready[place]) > Some(0) && self.next > start {
                break;
            }
            let subflow = &mut subflows[ready[place]];
            let found = match self.read(subflow, false, to, scratch) {
                Err(Fault::Rail(loss)) => {
                    subflow.stage = Stage::Lost(loss);
                    Found::Rest
                }
                found => found?,
            };
            any |= found != Found::Nothing;
            match found {
                Found::Nothing | Found::Rest => _ = ready.swap_remove(place),
                Found::End => break,
                Found::More => {}
            }
        }
        // A peer that has left counts what our kernel holds as delivered, so the others are read to their ends first.
        match subflows[0].stage {
            Stage::Lost(loss) if !any => Err(Fault::Rail(loss)),
            _ => Ok(any),
        }
    }

    #[inline]
    fn read(
        &mut self,
        subflow: &mut Subflow,
        is_alone: bool,
        to: &mut Target<impl Inbox>,
        scratch: &mut [u8],
    ) -> Result<Found, Fault> {
        let (stream, in_piece, in_frame) = (&subflow.stream, subflow.arriving.left(), self.framer.left());
        let is_next = in_piece > 0 && subflow.arriving.rest.start == self.next;
        let (mut result, mut offered, mut landed) = (Ok(None), 0, 0);
        let mut fill = |room: &mut Room| {
            let most = room.len().min(in_piece);
            // The next header, or the next head, comes with the end of this.
            let beyond = if most == in_piece.min(in_frame) { GLANCE } else { 0 };
            offered = most + beyond;
            result = stream.read_parts(room, most, &mut scratch[..beyond]);
            landed = result.ok().flatten().unwrap_or(0).min(most);
            landed
        };
        if !(is_next && in_frame >= IN_PLACE && to.inbox.land(to.link, &mut fill)) {
            offered = match self.framer.before_long() {
                Some(len) if is_next => len.min(in_piece) + GLANCE,
                None if is_alone => SCRATCH,
                _ => in_piece + GLANCE,
            }
            .min(SCRATCH);
            result = stream.read(&mut scratch[..offered]);
        }
        let Some(len) = result? else { return Ok(Found::Nothing) };
        subflow.read += len as u64;
        if landed > 0 {
            subflow.arriving.rest.start += landed as u64;
            self.next += landed as u64;
            self.framer.note_landed(landed, to);
            self.catch_up(to)?;
        }
        self.sort(subflow, &scratch[..len - landed], to)?;
        Ok(if landed > 0 && landed == in_frame {
            Found::End
        } else if len < offered {
            Found::Rest
        } else {
            Found::More
        })
    }

    /// Takes each of the bytes that a socket has brought to where it belongs. Those that have come before are dropped.
    #[inline]
    fn sort(&mut self, subflow: &mut Subflow, mut bytes: &[u8], to: &mut Target<impl Inbox>) -> Result<(), Error> {
        while !bytes.is_empty() {
            if subflow.arriving.left() == 0 {
                if subflow.arriving.take_header(&mut bytes)? && subflow.stage == Stage::Joining {
                    subflow.stage = Stage::Open;
                }
                continue;
            }
            let (offset, part);
            (part, bytes) = bytes.split_at(bytes.len().min(subflow.arriving.left()));
            offset = subflow.arriving.rest.start;
            subflow.arriving.rest.start += part.len() as u64;
            if offset > self.next {
                self.early.get_or_insert_default().keep(offset, part, self.next)?;
            } else if let Some(new @ [_, ..]) = part.get((self.next - offset) as usize..) {
                self.next += new.len() as u64;
                self.framer.feed(new, to)?;
                self.catch_up(to)?;
            }
        }
        Ok(())
    }

    /// Delivers the early bytes whose turn has come.
    #[inline]
    fn catch_up(&mut self, to: &mut Target<impl Inbox>) -> Result<(), Error> {
        while let Some(bytes) = self.early.as_mut().and_then(|early| early.bytes_at(self.next)) {
            self.next += bytes.len() as u64;
            self.framer.feed(bytes, to)?;
        }
        Ok(())
    }
}
