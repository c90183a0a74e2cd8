//! Cuts a stream into frames. Long payloads go straight to where the engine wants them.

use selvedge_base::error::Error;
use selvedge_domain::Room;
use selvedge_wire::replay::{LINE, padding};
use selvedge_wire::{FRAME_MAX, HEAD_LEN, Head, Inbox, LinkId, WHOLE_MAX};
use zerocopy::FromBytes;

use super::Stream;
use crate::Traffic;
use crate::rail::Fault;

const SCRATCH: usize = 128 << 10;
/// What is left of a payload is read in place if it is this long.
const IN_PLACE: usize = 4096;
/// After a payload this long, the next is likely to be long too, so little is read beyond its head.
const LONG: usize = 32 << 10;
const GLANCE: usize = 512;
/// The most reads in one call.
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

#[derive(Default)]
pub struct Reader {
    /// The start of a short frame, or of a long one's head.
    partial: Vec<u8>,
    /// The payload that the open frame still lacks, and the padding that follows.
    left: usize,
    skip: usize,
    expects_long: bool,
}

impl Reader {
    pub fn deliver(
        &mut self,
        stream: &Stream,
        link: LinkId,
        inbox: &mut impl Inbox,
        scratch: &mut Scratch,
        traffic: &mut Traffic,
    ) -> Result<bool, Fault> {
        let scratch = scratch.bytes();
        for reads in 0..READS {
            let (mut result, mut offered, mut landed) = (Ok(None), 0, 0);
            let mut fill = |room: &mut Room| {
                // The next head comes with the end of this payload.
                let beyond = if room.len() == self.left { GLANCE } else { 0 };
                offered = room.len() + beyond;
                result = stream.read_parts(room, usize::MAX, &mut scratch[..beyond]);
                landed = result.ok().flatten().unwrap_or(0).min(room.len());
                landed
            };
            let kept = self.partial.len();
            if self.left < IN_PLACE || !inbox.land(link, &mut fill) {
                offered = if self.expects_long && self.left == 0 && kept == 0 { GLANCE } else { SCRATCH - kept };
                result = stream.read(&mut scratch[kept..kept + offered]);
            }
            let Some(len) = result? else { return Ok(reads > 0) };
            scratch[..kept].copy_from_slice(&self.partial);
            self.left -= landed;
            traffic.received(false, landed);
            self.parse(&scratch[..kept + len - landed], link, inbox, traffic)?;
            // After the end of a long payload, its receiver should hear of it before more is read.
            if len < offered || landed > 0 && len > landed {
                break;
            }
        }
        Ok(true)
    }

    fn parse(
        &mut self,
        mut bytes: &[u8],
        link: LinkId,
        inbox: &mut impl Inbox,
        traffic: &mut Traffic,
    ) -> Result<(), Error> {
        if self.left > 0 && !bytes.is_empty() {
            let part = self.take_payload(&mut bytes);
            traffic.received(false, part.len());
            inbox.more(link, part)?;
        }
        while self.left == 0 {
            let skipped = self.skip.min(bytes.len());
            (self.skip, bytes) = (self.skip - skipped, &bytes[skipped..]);
            let Ok((head, _)) = Head::read_from_prefix(bytes) else { break };
            let len = head.len as usize;
            if len > FRAME_MAX {
                return Err(Error::Malformed("a frame has the wrong length"));
            }
            let (before, after) = padding(len);
            if bytes.len() < HEAD_LEN + before + if len <= WHOLE_MAX { len } else { 0 } {
                break;
            }
            bytes = &bytes[HEAD_LEN + before..];
            (self.left, self.skip, self.expects_long) = (len, after, len >= LONG);
            let part = self.take_payload(&mut bytes);
            traffic.received(head.kind != selvedge_wire::replay::OWN, part.len());
            inbox.frame(link, &head, part)?;
        }
        self.partial.clear();
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn take_payload<'a>(&mut self, bytes: &mut &'a [u8]) -> &'a [u8] {
        let part;
        (part, *bytes) = bytes.split_at(bytes.len().min(self.left));
        self.left -= part.len();
        part
    }
}
