//! One of a rail's sockets, and the piece that it is carrying in each direction.

use std::io::IoSlice;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};
use selvedge_base::settings::RAILS_MAX;
use selvedge_wire::replay::Replay;

use super::Stream;
use super::load::Load;
use super::piece::{self, Arriving, HEADER};
use crate::fault::Loss;
use crate::service::timespec;

/// The most runs of the log in one write.
const RUNS: usize = 128;
/// A piece up to this size is copied behind its header, since a plain write is quicker than a vector.
const SHORT: usize = 1280;
static ZEROS: [u8; 4096] = [0; _];

/// Our address and the peer's.
pub type Ends = (IpAddr, IpAddr);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The peer's worker has not yet shown that it has the socket, so what we wrote might never be read.
    Joining,
    Open,
    /// It gets no more pieces.
    Retiring,
    /// We have shut our direction, and read on until the peer does.
    Closing,
    Lost(Loss),
}

pub struct Subflow {
    pub stream: Stream,
    pub ends: Ends,
    pub stage: Stage,
    /// Whether we asked for it.
    pub dialled: bool,
    pub(super) is_new: bool,
    /// The bytes that the kernel has taken from us, and we from the kernel.
    pub written: u64,
    pub read: u64,
    pub(super) arriving: Arriving,
    /// What is left to write of a piece, and of its header.
    sending: Range<u64>,
    header_left: usize,
    pub(super) load: Load,
}

impl Subflow {
    pub fn new(stream: Stream, stage: Stage, dialled: bool) -> Self {
        let ((ours, theirs), (arriving, load)) = (stream.socket.ends(), Default::default());
        let ends = (ours.ip(), theirs.ip());
        Self {
            stream,
            ends,
            stage,
            dialled,
            is_new: true,
            written: 0,
            read: 0,
            arriving,
            sending: 0..0,
            header_left: 0,
            load,
        }
    }

    /// Sends the empty piece with which each end of a further socket starts. Returns whether that has left.
    pub(super) fn greet(&mut self) -> bool {
        self.written += self.stream.write(&[IoSlice::new(&piece::header(&(0..0)))]) as u64;
        self.written == HEADER as u64
    }

    #[inline]
    pub(super) fn is_between_pieces(&self) -> bool {
        self.sending.is_empty()
    }

    /// What is left to write of its piece.
    #[inline]
    pub(super) fn sending(&self) -> Range<u64> {
        self.sending.clone()
    }

    /// What [`written`](Self::written) will be once that has left.
    pub(super) fn committed(&self) -> u64 {
        self.written + self.header_left as u64 + (self.sending.end - self.sending.start)
    }

    /// Starts a piece that is not empty. If the socket takes nothing, it starts nothing and returns false.
    #[inline]
    pub(super) fn start(&mut self, replay: &Replay, piece: Range<u64>) -> bool {
        (self.sending, self.header_left) = (piece, HEADER);
        let started = self.write(replay);
        if !started {
            (self.sending.end, self.header_left) = (self.sending.start, 0);
        }
        started
    }

    /// Writes what is left of its piece, and says whether the kernel took any.
    pub(super) fn write(&mut self, replay: &Replay) -> bool {
        let before = self.written;
        while !self.is_between_pieces() {
            let written = self.write_once(replay);
            let of_header = written.min(self.header_left);
            self.header_left -= of_header;
            self.sending.start += (written - of_header) as u64;
            self.written += written as u64;
            if written == 0 || self.stream.is_blocked() {
                break;
            }
        }
        self.written > before
    }

    #[inline]
    fn write_once(&mut self, replay: &Replay) -> usize {
        let (header, Range { start, end }) = (piece::header(&self.sending), self.sending());
        let (header, mut left) = (&header[HEADER - self.header_left..], (end - start) as usize);
        // The peer has had these bytes by another socket, so the log has dropped them, and so will the peer.
        if let known @ 1.. = replay.confirmed().min(end).saturating_sub(start) {
            let zeros = &ZEROS[..ZEROS.len().min(known as usize)];
            return self.stream.write(&[IoSlice::new(header), IoSlice::new(zeros)]);
        }
        let is_short = left <= SHORT;
        let runs = replay.stream_from(start).map_while(|run| {
            let run = &run[..run.len().min(left)];
            left -= run.len();
            (!run.is_empty()).then_some(run)
        });
        let parts = std::iter::once(header).chain(runs);
        if is_short {
            let mut whole = ArrayVec::<u8, { HEADER + SHORT }>::new();
            parts.for_each(|part| whole.try_extend_from_slice(part).expect("the piece is short"));
            return self.stream.write(&[IoSlice::new(&whole)]);
        }
        self.stream.write(&parts.take(RUNS).map(IoSlice::new).collect::<ArrayVec<_, RUNS>>())
    }

    /// Whether the peer's kernel has all that it was given.
    pub(super) fn has_delivered(&self) -> bool {
        self.is_between_pieces() && self.stream.is_acknowledged()
    }

    /// The bytes in a second that it carried while it was busy, as far as that is known.
    pub fn rate(&self) -> Option<f64> {
        self.load.rate()
    }

    /// Why it is lost, unless that is an orderly end, or the peer never took it.
    pub fn loss(&self) -> Option<Loss> {
        if let Stage::Lost(loss) = self.stage { (loss != Loss::HungUp && self.read > 0).then_some(loss) } else { None }
    }
}

/// The places of those among the `chosen` that can be read or written now, or have failed.
pub(super) fn ready(
    subflows: &[Subflow],
    events: PollFlags,
    chosen: impl Fn(&Subflow) -> bool,
) -> ArrayVec<usize, RAILS_MAX> {
    let places: ArrayVec<_, RAILS_MAX> = (0..subflows.len()).filter(|&at| chosen(&subflows[at])).collect();
    let watch = |&at: &usize| PollFd::from_borrowed_fd(subflows[at].stream.as_fd(), events);
    let mut watched: ArrayVec<_, RAILS_MAX> = places.iter().map(watch).collect();
    if rustix::event::poll(&mut watched, Some(&timespec(Duration::ZERO))).is_err() {
        // Trying each does no harm.
        return places;
    }
    places.iter().zip(&watched).filter(|(_, it)| !it.revents().is_empty()).map(|(&at, _)| at).collect()
}
