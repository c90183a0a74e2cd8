//! The bulk that a peer has asked for: matched messages and long reads. It never waits behind a request.

use selvedge_base::error::Error;
use selvedge_base::settings::Path;
use selvedge_domain::{RegionLoan, Rights};
use selvedge_wire::{LinkId, Outbox};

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
        // To take a loan back from any other path costs the link its NIC.
        let (may_lend, zero_copy) = (peer.path() == Some(Path::Tcp), peer.limits().zero_copy);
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
            Some(Stream::Read(read)) if read.nic.is_used() => return Step::Idle,
            Some(Stream::Read(read)) if read.may_offer && !read.placed => {
                return self.offer_read(link).unwrap_or_else(|| self.start_stream(out, link));
            }
            Some(Stream::Read(read)) => {
                if let Some((frame, len)) = read.next_frame(self.server.regions(), self.sender.fragment) {
                    if may_lend && len >= zero_copy && read.lending.is_none() {
                        read.lending = Some(RegionLoan::new(self.server.regions().regions()));
                    }
                    let Some(taken) = read.begin(out, link, self.server.regions(), &frame.head(len)) else {
                        return Step::Blocked;
                    };
                    peer.link.outgoing.open_frame = open_frame(len - taken);
                    return Step::Moved;
                }
            }
        }
        match peer.link.outgoing.streams.pop_front() {
            Some(Stream::Read(read)) if read.loan.is_some() => peer.link.outgoing.returning.push_back(read),
            Some(Stream::Read(read)) => self.answer_read(link, &read),
            _ => unreachable!("a read is first"),
        }
        Step::Moved
    }

    /// Once the reader hears of it, the region's owner may change or free the bytes.
    pub(crate) fn answer_read(&mut self, link: LinkId, read: &Read) {
        let done = Done { placed: read.placed, ..Done::new(read.operation, read.ranges.status()) };
        self.reply_with(link, Frame::Done(done), read.ranges.failures());
        self.served_ranges(link, &read.ranges, Rights::READ);
    }

    /// Continues the open frame of a read, and returns how much of it has been dealt with.
    pub(super) fn continue_read(&mut self, out: &mut impl Outbox, link: LinkId, left: usize) -> usize {
        let peer = &mut self.peers[link];
        let Some(Stream::Read(read)) = peer.link.outgoing.streams.front_mut() else {
            unreachable!("a read's frame is open")
        };
        let taken = read.extend(out, link, self.server.regions(), left);
        if read.loan.is_some() {
            self.sender.lending.push(link);
        }
        peer.link.outgoing.open_frame = open_frame(left - taken);
        self.server.has_served |= taken > 0;
        taken
    }

    /// Answers the peer's unfinished reads with a failure. The link has returned every loan.
    pub(super) fn refuse_reads(&mut self, link: LinkId) {
        for read in std::mem::take(&mut self.peers[link].link.outgoing.returning) {
            self.answer_read(link, &read);
        }
        for (read, _) in std::mem::take(&mut self.peers[link].link.outgoing.offered) {
            self.reply_done(link, read.operation, Err(Error::PeerClosed));
        }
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
        // SAFETY: the ticket and the address are from the peer's invitation.
        let copied = unsafe { out.push(link, ticket, self.sender.operations[id].buffer.run(0, len), to) };
        if !copied {
            self.peers[link].link.outgoing.shared_copy = None;
        }
        copied
    }
}
