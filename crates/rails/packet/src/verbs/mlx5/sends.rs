//! A send queue: a ring of 64-byte blocks, in which a request is a row of 16-byte segments.

use std::ptr;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use selvedge_base::error::Result;

use super::barrier;
use crate::verbs::abi::*;
use crate::verbs::pair::QueuePair;
use crate::verbs::rings::{Completion, Opcode, Request, SendRing};

const BLOCK: usize = MLX5_SEND_WQE_BB as usize;
const SEGMENT: usize = 16;
/// Inline bytes follow their count.
const COUNT: usize = 4;

pub struct Sends {
    ring: *mut u8,
    /// The ring's length in bytes, which is a power of two.
    len: usize,
    record: *mut u32,
    /// Writing a request's first word here rings the doorbell. Writing all of it (BlueFlame) saves the NIC a read.
    register: *mut u8,
    /// The length of each half of the register, and which is next. Without BlueFlame both are zero.
    half_len: usize,
    half: Arc<AtomicUsize>,
    /// The queue pair's number, in its place in the second word.
    pair: u32,
    /// How many blocks have been written.
    written: u16,
    /// For each block, the serial number of the last request that began there.
    serials: Box<[u32]>,
}

// SAFETY: the queue's memory belongs to no thread.
unsafe impl Send for Sends {}

impl Sends {
    /// # Safety
    /// `layout` must describe `pair`, which must be new and outlive this. All that have its register must share `half`,
    /// and post one at a time.
    pub unsafe fn new(layout: &mlx5dv_qp, pair: &QueuePair, depth: usize, half: Arc<AtomicUsize>) -> Option<Self> {
        let (blocks, longest) = (layout.sq_wqe_cnt as usize, 2 * SEGMENT + COUNT + pair.inline as usize);
        let is_known = layout.sq_stride as usize == BLOCK && blocks.is_power_of_two() && blocks <= 1 << 15;
        (is_known && depth * longest.div_ceil(BLOCK) <= blocks).then(|| Self {
            ring: layout.sq_buf,
            len: blocks * BLOCK,
            record: layout.dbrec.wrapping_add(MLX5_SND_DBR as usize),
            register: layout.bf_reg,
            half_len: layout.bf_size as usize,
            half,
            pair: pair.number() << 8,
            written: 0,
            serials: vec![0; blocks].into(),
        })
    }

    /// Writes a request at the end of the ring, and returns where it starts and how long it is.
    ///
    /// # Safety
    /// As [`SendRing::post`].
    #[inline(always)]
    unsafe fn write(&mut self, request: &Request) -> (usize, usize) {
        let start = (usize::from(self.written) * BLOCK) & (self.len - 1);
        let (opcode, word, is_remote) = match request.opcode {
            Opcode::Send => (MLX5_OPCODE_SEND, 0, false),
            Opcode::SendWord => (MLX5_OPCODE_SEND_IMM, request.word, false),
            Opcode::Write => (MLX5_OPCODE_RDMA_WRITE, 0, true),
            Opcode::Read => (MLX5_OPCODE_RDMA_READ, 0, true),
        };
        // The solicited flag is for the peer, and so has nothing to do with our own completion.
        let flags = if request.is_signalled { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 }
            | if request.is_solicited { MLX5_WQE_CTRL_SOLICITED } else { 0 };
        // SAFETY: the caller's promise. Four segments fit in the first block, and only inline bytes go beyond.
        unsafe {
            let (first, mut len) = (self.ring.add(start), SEGMENT);
            if is_remote {
                let remote =
                    mlx5_wqe_raddr_seg { raddr: request.address.to_be(), rkey: request.key.to_be(), reserved: 0 };
                first.add(len).cast::<mlx5_wqe_raddr_seg>().write(remote);
                len += SEGMENT;
            }
            if request.is_inline {
                let range = request.ranges[0];
                first.add(len).cast::<u32>().write((range.len | MLX5_INLINE_SEG).to_be());
                self.write_bytes(
                    start + len + COUNT,
                    ptr::with_exposed_provenance(range.address as usize),
                    range.len as usize,
                );
                len += (COUNT + range.len as usize).next_multiple_of(SEGMENT);
            } else {
                for &range in &request.ranges[..request.count] {
                    first.add(len).cast::<mlx5_wqe_data_seg>().write(range.into());
                    len += SEGMENT;
                }
            }
            first.cast::<mlx5_wqe_ctrl_seg>().write(mlx5_wqe_ctrl_seg {
                opmod_idx_opcode: (u32::from(self.written) << 8 | opcode).to_be(),
                qpn_ds: (self.pair | (len / SEGMENT) as u32).to_be(),
                fm_ce_se: flags as u8,
                imm: word,
                ..Default::default()
            });
            *self.serials.get_unchecked_mut(start / BLOCK) = request.serial;
            self.written = self.written.wrapping_add(len.div_ceil(BLOCK) as u16);
            (start, len)
        }
    }

    /// Copies to `offset`, going on at the ring's start if it meets the end.
    #[inline(always)]
    unsafe fn write_bytes(&mut self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller has room for them.
        unsafe {
            if offset + len <= self.len {
                selvedge_domain::copy(from_raw_parts_mut(self.ring.add(offset), len), from_raw_parts(from, len));
            } else {
                self.write_around(offset, from, len);
            }
        }
    }

    #[cold]
    unsafe fn write_around(&mut self, offset: usize, from: *const u8, len: usize) {
        let before = self.len - offset;
        // SAFETY: as in `write_bytes`.
        unsafe {
            ptr::copy_nonoverlapping(from, self.ring.add(offset), before);
            ptr::copy_nonoverlapping(from.add(before), self.ring, len - before);
        }
    }

    /// Tells the NIC of what has been written. The last request lies at `start`.
    #[inline(always)]
    fn ring_doorbell(&mut self, start: usize, len: usize, is_alone: bool) {
        let half = self.half.load(Relaxed);
        // SAFETY: the record and the register are the queue's, and each half has room for what is written to it.
        unsafe {
            barrier::to_device();
            self.record.write_volatile(u32::from(self.written).to_be());
            barrier::flush_writes();
            let register = self.register.add(half);
            if is_alone && len > SEGMENT && len <= self.half_len {
                barrier::write_block(self.ring.add(start), register);
                let mut done = BLOCK;
                while done < len {
                    barrier::write_block(self.ring.add((start + done) & (self.len - 1)), register.add(done));
                    done += BLOCK;
                }
            } else {
                register.cast::<u64>().write_volatile(self.ring.add(start).cast::<u64>().read());
            }
            // Another core may ring next, and its write must not pass this one.
            barrier::flush_writes();
        }
        self.half.store(half ^ self.half_len, Relaxed);
    }
}

impl SendRing for Sends {
    #[inline(always)]
    unsafe fn post(&mut self, requests: impl ExactSizeIterator<Item = Request>) -> Result<()> {
        let is_alone = requests.len() == 1;
        // SAFETY: the caller's promise.
        if let Some((start, len)) = requests.fold(None, |_, request| Some(unsafe { self.write(&request) })) {
            self.ring_doorbell(start, len, is_alone);
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn post_one(&mut self, request: Request) -> Result<()> {
        // SAFETY: the caller's promise.
        let (start, len) = unsafe { self.write(&request) };
        self.ring_doorbell(start, len, true);
        Ok(())
    }

    #[inline]
    fn serial_of(&self, completion: &Completion) -> u32 {
        self.serials[completion.id as usize & (self.serials.len() - 1)]
    }
}
