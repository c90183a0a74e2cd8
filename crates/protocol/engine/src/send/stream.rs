//! The bulk that a peer has asked for: matched messages and long reads. It never waits behind a request.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, RegionCache, RegionPin, Rights, STAGED_WHOLE};
use selvedge_wire::{LinkId, Outbox};

use crate::access::nic::NicCopy;
use crate::frame::{Done, Flow, Frame};
use crate::ids::{OperationId, WireId};
use crate::send::operation::Stage;
use crate::send::pump::{OpenFrame, Step};
use crate::{Engine, Face, Remote};

pub enum Stream {
    /// One of our operations.
    Message(OperationId),
    Read(Box<Read>),
}

/// A peer's read. The region is looked up again for each piece, since it may be closed meanwhile.
pub struct Read {
    operation: WireId<OperationId>,
    remote: Remote,
    len: usize,
    sent: usize,
    status: Result<()>,
    /// If the region is on a device: the range, which is read ahead, and the open frame's payload.
    region_pin: Option<RegionPin>,
    staged: Vec<u8>,
    pub nic: NicCopy,
    /// Whether a NIC has put the bytes in place.
    placed: bool,
}

/// Our part in a direct copy that the receiver has opened.
#[derive(Clone, Copy)]
pub struct SharedCopy {
    pub id: OperationId,
    pub ticket: u64,
    pub to: u64,
    pub len: usize,
}

impl Read {
    pub fn new(operation: WireId<OperationId>, remote: Remote, len: usize, nic: NicCopy) -> Self {
        Self {
            operation,
            remote,
            len,
            sent: 0,
            status: Ok(()),
            region_pin: None,
            staged: Vec::new(),
            nic,
            placed: false,
        }
    }

    pub fn range(&self) -> (Remote, usize) {
        (self.remote, self.len)
    }

    /// Notes that a NIC has put every byte in the reader's buffer.
    pub fn note_placed(&mut self) {
        self.sent = self.len;
        self.placed = true;
    }

    fn lend<R>(&self, regions: &mut RegionCache, len: usize, with: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        regions.access(self.remote.key, self.remote.address + self.sent as u64, len, Rights::READ, with)
    }

    /// Opens a frame of at most `most` bytes. Returns its length and how much the link took.
    fn begin(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        regions: &mut RegionCache,
        most: usize,
    ) -> Result<Option<(usize, usize)>> {
        let frame = Frame::Data { flow: Flow::Read(self.operation), offset: self.sent as u64 };
        let len = (self.len - self.sent).min(most);
        let mut begin = |len: usize, part: &[u8]| out.begin(link, &frame.head(len), part).map(|taken| (len, taken));
        if self.region_pin.is_none() {
            let on_host = |source: &mut Buffer| source.as_staged().is_none().then(|| begin(len, source.run(0, len)));
            if let Some(begun) = self.lend(regions, len, on_host)? {
                return Ok(begun);
            }
            self.region_pin =
                regions.regions().region_pin(self.remote.key, self.remote.address, self.len, Rights::READ)?;
        }
        if self.staged.is_empty() {
            let region_pin = self.region_pin.as_ref().ok_or(Error::WrongKey)?;
            region_pin.with(|source| source.read_now(self.sent, len.min(4 * STAGED_WHOLE), &mut self.staged))??;
        }
        Ok(begin(self.staged.len(), &self.staged))
    }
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
            Some(Stream::Read(read)) if read.status.is_ok() && read.sent < read.len => {
                match read.begin(out, link, self.server.regions(), self.sender.fragment) {
                    Ok(Some((len, taken))) => self.read_taken(link, taken, len),
                    Ok(None) => return Step::Blocked,
                    Err(error) => read.status = Err(error),
                }
                return Step::Moved;
            }
            Some(_) => {}
        }
        if let Some(Stream::Read(read)) = peer.link.outgoing.streams.pop_front() {
            self.reply(link, Frame::Done(Done { placed: read.placed, ..Done::new(read.operation, read.status) }));
            if read.status.is_ok() {
                self.served(link, read.remote, read.len, Rights::READ, false, None);
            }
        }
        Step::Moved
    }

    /// Continues the open frame of a read, and returns how much of it has been dealt with.
    pub(super) fn continue_read(&mut self, out: &mut impl Outbox, link: LinkId, left: usize) -> usize {
        let peer = &mut self.peers[link];
        let Some(Stream::Read(read)) = peer.link.outgoing.streams.front_mut() else {
            unreachable!("a read's frame is open")
        };
        let taken = match read.staged.len().checked_sub(left) {
            Some(at) => Ok(out.extend(link, &read.staged[at..])),
            None => read
                .lend(self.server.regions(), left, |source| match source.as_staged() {
                    // The key has been given to another region.
                    Some(_) => Err(Error::WrongKey),
                    None => Ok(out.extend(link, source.run(0, left))),
                })
                .flatten(),
        };
        match taken {
            Ok(taken) => {
                self.read_taken(link, taken, left);
                taken
            }
            Err(error) => {
                // The reader believes nothing before the acknowledgement, so padding can finish the frame.
                read.status = Err(error);
                peer.link.outgoing.open_frame = OpenFrame::Remains(vec![0; left].into(), 0);
                left
            }
        }
    }

    fn read_taken(&mut self, link: LinkId, taken: usize, left: usize) {
        let (peer, left) = (&mut self.peers[link], left - taken);
        peer.link.outgoing.open_frame = if left > 0 { OpenFrame::Read { left } } else { OpenFrame::Nothing };
        if let Some(Stream::Read(read)) = peer.link.outgoing.streams.front_mut() {
            read.sent += taken;
            if left == 0 {
                read.staged.clear();
            }
        }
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
