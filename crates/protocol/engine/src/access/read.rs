//! A peer's read whose bytes go as data frames.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, RegionCache, RegionLoan, RegionPin, Rights, STAGED_WHOLE};
use selvedge_wire::{Head, LinkId, Loan, Outbox};

use crate::RemoteRange;
use crate::access::nic::NicCopy;
use crate::access::ranges::Ranges;
use crate::frame::{Flow, Frame};
use crate::ids::{OperationId, WireId};
use crate::send::operation::LENT_RUN_MIN;

const ZEROS: &[u8] = &[0; 4096];

/// The region is looked up again for each piece, since it may be closed meanwhile.
pub struct Read {
    pub operation: WireId<OperationId>,
    pub ranges: Ranges,
    /// If the range that is next is on a device: that range, which is read ahead.
    region_pin: Option<RegionPin>,
    /// What has been fetched from there, and how much of it the link has taken.
    staged: Vec<u8>,
    staged_sent: usize,
    pub nic: NicCopy,
    /// Whether it has yet to be seen if the reader's device can copy the bytes.
    pub may_offer: bool,
    /// Whether a NIC or that device has put the bytes in place.
    pub placed: bool,
    /// Present if it lends the region's bytes to the link, and the last of them that it has.
    pub lending: Option<RegionLoan>,
    pub loan: Option<Loan>,
}

impl Read {
    pub fn new(operation: WireId<OperationId>, ranges: Ranges, nic: NicCopy) -> Self {
        Self {
            operation,
            ranges,
            region_pin: None,
            staged: Vec::new(),
            staged_sent: 0,
            nic,
            may_offer: true,
            placed: false,
            lending: None,
            loan: None,
        }
    }

    /// Notes that every byte is in the reader's buffer.
    pub fn note_placed(&mut self) {
        self.ranges.advance(self.ranges.left());
        self.placed = true;
    }

    /// The next data frame and its length, unless all is sent. It passes over the ranges that have failed.
    pub fn next_frame(&mut self, regions: &mut RegionCache, most: usize) -> Option<(Frame, usize)> {
        while self.ranges.left() > 0 {
            let RemoteRange { key, address, len } = self.ranges.rest();
            match regions.check(key, address, len, Rights::READ) {
                _ if self.ranges.has_failed() => self.advance(len),
                Ok(on_device) => {
                    // A device's copies are waited for, so its frames are short.
                    let most = if on_device { most.min(4 * STAGED_WHOLE) } else { most };
                    let len = len + self.ranges.following().map(|range| range.len).sum::<usize>();
                    let (flow, offset) = (Flow::Read(self.operation), self.ranges.done() as u64);
                    return Some((Frame::Data { flow, offset, ends_element: false }, len.min(most)));
                }
                Err(error) => self.ranges.fail(self.ranges.index(), error),
            }
        }
        None
    }

    /// Opens a frame, and says how many of its bytes the link took.
    pub fn begin(
        &mut self,
        out: &mut impl Outbox,
        link: LinkId,
        regions: &mut RegionCache,
        head: &Head,
    ) -> Option<usize> {
        if self.lending.is_some() {
            return out.begin(link, head, &[]);
        }
        self.send(regions, head.len as usize, |part, _| out.begin(link, head, part))
    }

    /// Lets `send` take some of the next bytes of a frame that lacks `left`, and says how many it took.
    /// It is told whether they lie in the region.
    fn send(
        &mut self,
        regions: &mut RegionCache,
        left: usize,
        mut send: impl FnMut(&[u8], bool) -> Option<usize>,
    ) -> Option<usize> {
        let len = self.ranges.rest().len.min(left);
        let taken = match (!self.ranges.has_failed()).then(|| self.send_range(regions, len, &mut send)) {
            Some(Ok(taken)) => taken,
            failed => {
                // The reader believes nothing before the acknowledgement, so padding can finish the frame.
                if let Some(Err(error)) = failed {
                    self.ranges.fail(self.ranges.index(), error);
                }
                send(&ZEROS[..len.min(ZEROS.len())], false)
            }
        };
        taken.inspect(|&taken| self.advance(taken))
    }

    /// Continues an open frame that lacks `left` bytes, and says how many the link took.
    pub fn extend(&mut self, out: &mut impl Outbox, link: LinkId, regions: &mut RegionCache, left: usize) -> usize {
        let (lends, mut newest) = (self.lending.is_some(), None);
        let taken = self.send(regions, left, |part, is_in_region| {
            if !(lends && is_in_region && part.len() >= LENT_RUN_MIN) {
                return Some(out.extend(link, part));
            }
            let taken;
            // SAFETY: the read has a loan on its regions, whose closing takes the bytes back from the link.
            (taken, newest) = unsafe { out.lend(link, part) };
            Some(taken)
        });
        self.loan = newest.or(self.loan);
        taken.unwrap_or(0)
    }

    fn send_range(
        &mut self,
        regions: &mut RegionCache,
        len: usize,
        send: &mut impl FnMut(&[u8], bool) -> Option<usize>,
    ) -> Result<Option<usize>> {
        let ((range, within), rest) = (self.ranges.current(), self.ranges.rest());
        if self.region_pin.is_none() {
            let on_host = |source: &mut Buffer| source.as_staged().is_none().then(|| send(source.run(0, len), true));
            // SAFETY: it only reads.
            if let Some(taken) = unsafe { regions.access(rest.key, rest.address, len, Rights::READ, on_host) }? {
                return Ok(taken);
            }
            self.region_pin = regions.regions().region_pin([(range.key, range.address, range.len)], Rights::READ)?;
        }
        if self.staged_sent == self.staged.len() {
            self.staged.clear();
            self.staged_sent = 0;
            let region_pin = self.region_pin.as_ref().ok_or(Error::WrongKey)?;
            // SAFETY: it only reads.
            unsafe { region_pin.with(|source| source.read_now(within, len.min(4 * STAGED_WHOLE), &mut self.staged)) }??;
        }
        let staged = &self.staged[self.staged_sent..];
        Ok(send(&staged[..staged.len().min(len)], false).inspect(|taken| self.staged_sent += taken))
    }

    fn advance(&mut self, len: usize) {
        if len == self.ranges.rest().len {
            (self.region_pin, self.staged_sent) = (None, self.staged.len());
        }
        self.ranges.advance(len);
    }
}
