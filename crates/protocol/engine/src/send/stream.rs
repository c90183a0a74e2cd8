//! The bulk that a peer has asked for: matched messages and long reads. It never waits behind a request.

use selvedge_base::error::Error;
use selvedge_domain::Rights;
use selvedge_wire::{LinkId, Outbox};

use crate::access::nic::NicCopy;
use crate::access::read::Read;
use crate::frame::{Done, Flow, Frame};
use crate::ids::OperationId;
use crate::send::operation::Stage;
use crate::send::pump::{OpenFrame, Step};
use crate::{Engine, Face};

pub enum Stream {
    /// One of our operations.
    Message(OperationId),
    Read(Box<Read>),
}

/// Our part in a direct copy that the receiver has opened.
#[derive(Clone, Copy)]
pub struct SharedCopy {
    pub id: OperationId,
    pub ticket: u64,
    pub to: u64,
    pub len: usize,
}

fn open_frame(left: usize) -> OpenFrame {
    if left > 0 { OpenFrame::Read { left } } else { OpenFrame::Nothing }
}

impl<F: Face> Engine<F> {
    /// Sends the next frame of the first stream.
    pub(super) fn start_stream(&mut self, out: &mut impl Outbox, link: LinkId) -> Step {
        let peer = &mut self.peers[link];
        match peer.link.outgoing.streams.front_mut() {
            None => return Step::Idle,
            Some(&mut Stream::Message(id)) => {
                let Stage::Streaming(matched) = self.sender.operations[id].stage() else {
                    unreachable!("it has a stream")
                };
                let step = self.send_data(out, link, id, Flow::Message(matched));
                if step == Step::Unready {
                    self.peers[link].link.outgoing.streams.rotate_left(1);
                }
                return step;
            }
            Some(Stream::Read(read)) if read.nic != NicCopy::Unused => return Step::Idle,
            Some(Stream::Read(read)) => {
                if let Some((frame, len)) = read.next_frame(self.server.regions(), self.sender.fragment) {
                    let begin = |part: &[u8]| out.begin(link, &frame.head(len), part);
                    let Some(taken) = read.send(self.server.regions(), len, begin) else { return Step::Blocked };
                    peer.link.outgoing.open_frame = open_frame(len - taken);
                    return Step::Moved;
                }
            }
        }
        if let Some(Stream::Read(read)) = peer.link.outgoing.streams.pop_front() {
            let done = Done { placed: read.placed, ..Done::new(read.operation, read.ranges.status()) };
            self.reply_with(link, Frame::Done(done), read.ranges.failures());
            self.served_ranges(link, &read.ranges, Rights::READ);
        }
        Step::Moved
    }

    /// Continues the open frame of a read, and returns how much of it has been dealt with.
    pub(super) fn continue_read(&mut self, out: &mut impl Outbox, link: LinkId, left: usize) -> usize {
        let peer = &mut self.peers[link];
        let Some(Stream::Read(read)) = peer.link.outgoing.streams.front_mut() else {
            unreachable!("a read's frame is open")
        };
        let taken = read.extend(out, link, self.server.regions(), left);
        peer.link.outgoing.open_frame = open_frame(left - taken);
        taken
    }

    /// Answers the peer's unfinished reads with a failure.
    pub(super) fn refuse_reads(&mut self, link: LinkId) {
        for stream in std::mem::take(&mut self.peers[link].link.outgoing.streams) {
            match stream {
                Stream::Message(_) => self.peers[link].link.outgoing.streams.push_back(stream),
                Stream::Read(read) => self.reply_done(link, read.operation, Err(Error::PeerClosed)),
            }
        }
    }

    /// Tells the peer that no more data comes for a flow, because we close the link.
    pub(super) fn abort_data(&mut self, link: LinkId, flow: Flow) {
        self.reply(link, Frame::Abort { flow, error: Error::PeerClosed });
    }

    /// Copies one chunk of a direct copy for the receiver.
    pub(crate) fn copy_share(&mut self, out: &mut impl Outbox, link: LinkId) -> bool {
        let Some(SharedCopy { id, ticket, to, len }) = self.peers[link].link.outgoing.shared_copy else { return false };
        let copied = out.push(link, ticket, self.sender.operations[id].buffer.run(0, len), to);
        if !copied {
            self.peers[link].link.outgoing.shared_copy = None;
        }
        copied
    }
}
