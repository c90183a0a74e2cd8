//! Writes and reads over many ranges. A batch travels as lists, which are the parts of one group.

use selvedge_base::error::{Error, Result};
use selvedge_domain::{Buffer, Rights};
use selvedge_wire::Outbox;

use crate::frame::{Ack, BatchPart, LIST_MAX, Listing, SHORT_READ};
use crate::send::list::List;
use crate::send::operation::{Operation, Prefix, Request};
use crate::send::post::ack_for;
use crate::{BATCH_MAX, Batch, ChannelId, Completion, Engine, Face, Gather, How, Posted, Remote, RemoteRange};

impl Batch<'_> {
    /// Checks it against its buffer, and returns the place of a batch that is one range or has no bytes.
    fn check(&self, buffer: &Buffer) -> Result<Option<Remote>> {
        if self.ranges.len() > BATCH_MAX {
            return Err(Error::TooLarge("a batch may have at most 1,048,576 ranges"));
        }
        if self.ranges.iter().try_fold(0usize, |sum, range| sum.checked_add(range.len)) != Some(buffer.len()) {
            return Err(Error::Invalid("the ranges of a batch do not add up to its buffer"));
        }
        let first = self.ranges.first().ok_or(Error::Invalid("a batch has no range"))?;
        let lone = self.ranges.iter().find(|range| range.len > 0).unwrap_or(first);
        Ok((lone.len == buffer.len()).then(|| lone.start(self.context)))
    }
}

impl<F: Face> Engine<F> {
    /// Writes to many ranges of a peer's memory, in their order. The `notice` comes once, if all have succeeded.
    #[expect(clippy::too_many_arguments, reason = "those of a write")]
    pub fn write_batch(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        batch: Batch,
        buffer: Buffer,
        notice: Option<u64>,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        match batch.check(&buffer)? {
            Some(remote) => self.write(out, channel, remote, buffer, notice, how, token),
            None => self.post_batch(out, channel.into(), batch, (Rights::WRITE, notice), buffer, how, token),
        }
    }

    /// Reads many ranges of a peer's memory.
    pub fn read_batch(
        &mut self,
        out: &mut impl Outbox,
        channel: impl Into<ChannelId>,
        batch: Batch,
        buffer: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        match batch.check(&buffer)? {
            Some(remote) => self.read(out, channel, remote, buffer, how, token),
            None => self.post_batch(
                out,
                channel.into(),
                batch,
                (Rights::READ, None),
                buffer,
                How { copy: false, ..how },
                token,
            ),
        }
    }

    #[expect(clippy::too_many_arguments, reason = "those of a write")]
    fn post_batch(
        &mut self,
        out: &mut impl Outbox,
        channel: ChannelId,
        Batch { ranges, context }: Batch,
        (access, notice): (Rights, Option<u64>),
        mut whole: Buffer,
        how: How,
        token: F::Token,
    ) -> Result<Posted> {
        let link = self.reach_by(out, channel)?;
        if notice.is_none() && !how.fence && self.copy_mapped(out, link, access, ranges, &mut whole) {
            return Ok(Posted::Done);
        }
        let (request, ack) = if access == Rights::READ {
            (Request::ReadList, Ack::ON_ARRIVAL)
        } else {
            (Request::WriteList, ack_for(how))
        };
        let (batch, group) = (self.next_sequence(), self.open_group(token)?);
        let (mut how, mut offset, mut posted) = (How { gather: Gather::No, ..how }, 0, Ok(()));
        let mut ranges = ranges.iter().copied().filter(|range| range.len > 0);
        while offset < whole.len() && posted.is_ok() {
            let ranges: Vec<RemoteRange> = ranges.by_ref().take(LIST_MAX).collect();
            let len = ranges.iter().map(|range| range.len).sum::<usize>();
            let part = BatchPart { batch, offset: offset as u64, last: offset + len == whole.len(), notice };
            // SAFETY: the group keeps the whole until its parts have ended, or have their own copies.
            let buffer = unsafe { whole.part(offset, len) };
            let operation = Operation {
                list: Some(List::new(ranges, context, Listing::Part(part))),
                ..Operation::new(Completion::Part(group), request, ack, Prefix::EMPTY, buffer)
            };
            posted = self.post(out, link, channel.number, operation, how).map(drop);
            // The first part was accepted, so the rest may not be refused.
            (offset, how) = (offset + len, How { queue: true, fence: false, ..how });
        }
        if access == Rights::READ && whole.len() <= SHORT_READ {
            self.peers[link].sends.fence_changes();
            self.peers[link].update_fast_path();
        }
        self.keep_for_group(group, whole);
        self.close_group(group, posted)
    }
}
