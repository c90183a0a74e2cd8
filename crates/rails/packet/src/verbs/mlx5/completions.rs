//! A completion queue: a ring of entries, whose owner bit changes with each lap.

use super::barrier;
use crate::verbs::abi::*;
use crate::verbs::rings::{Completion, CompletionRing, POLL_BATCH};

const ENTRY: usize = size_of::<mlx5_cqe64>();
/// Indices and queue pair numbers have 24 bits.
const LOW_BITS: u32 = 0xff_ffff;
/// The second word of the record repeats the last request for an event.
const ARM_RECORD: usize = 1;

pub struct Completions {
    /// The first entry. With a stride of 128, each has 64 bytes for a payload before it.
    entries: *mut u8,
    stride: usize,
    count: u32,
    record: *mut u32,
    doorbell: *mut u64,
    number: u32,
    taken: u32,
    /// The NIC ignores a request for an event that does not know of the last.
    events: u32,
}

// SAFETY: the queue's memory belongs to no thread.
unsafe impl Send for Completions {}

impl Completions {
    /// # Safety
    /// `layout` must describe a new queue that outlives this.
    pub unsafe fn new(layout: &mlx5dv_cq) -> Option<Self> {
        let stride = layout.cqe_size as usize;
        ([ENTRY, 2 * ENTRY].contains(&stride) && layout.cqe_cnt.is_power_of_two()).then(|| Self {
            entries: layout.buf.wrapping_add(stride - ENTRY),
            stride,
            count: layout.cqe_cnt,
            record: layout.dbrec,
            doorbell: layout.cq_uar.wrapping_add(MLX5_CQ_DOORBELL as usize).cast(),
            number: layout.cqn,
            taken: 0,
            events: 0,
        })
    }

    /// The entry with this index, if the NIC has written it. It is then ours until the record passes it.
    #[inline(always)]
    fn entry(&self, index: u32) -> Option<*mut mlx5_cqe64> {
        // SAFETY: the entry lies in the ring.
        let (entry, state) = unsafe {
            let entry = self.entries.add((index & (self.count - 1)) as usize * self.stride).cast::<mlx5_cqe64>();
            (entry, u32::from((&raw const (*entry).op_own).read_volatile()))
        };
        let is_ours = (state & MLX5_CQE_OWNER_MASK != 0) == (index & self.count != 0) && state >> 4 != MLX5_CQE_INVALID;
        is_ours.then(|| {
            barrier::from_device();
            entry
        })
    }
}

/// What an entry says, and the packet that lies in it.
///
/// # Safety
/// The entry must be ours while the packet is borrowed.
#[inline(always)]
unsafe fn parse<'a>(place: *const mlx5_cqe64) -> (Completion, Option<&'a [u8]>) {
    // SAFETY: the caller's promise.
    let entry = unsafe { &*place };
    let (state, len) = (u32::from(entry.op_own), u32::from_be(entry.byte_cnt));
    let (id, pair) = (u16::from_be(entry.wqe_counter).into(), u32::from_be(entry.sop_drop_qpn) & LOW_BITS);
    let completion = Completion { id, pair, status: IBV_WC_SUCCESS, vendor_status: 0, len, word: entry.imm_inval_pkey };
    if state >> 4 > MLX5_CQE_RESP_SEND_IMM {
        // SAFETY: an error has the same size.
        let error = unsafe { &*place.cast::<mlx5_err_cqe>() };
        let is_error = matches!(state >> 4, MLX5_CQE_REQ_ERR | MLX5_CQE_RESP_ERR);
        let status = if is_error { status_of(error.syndrome) } else { IBV_WC_GENERAL_ERR };
        return (Completion { status, vendor_status: error.vendor_err_synd.into(), ..completion }, None);
    }
    let (start, room) = match state & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64) {
        0 => return (completion, None),
        MLX5_INLINE_SCATTER_32 => (place, ENTRY / 2),
        _ => (place.wrapping_sub(1), ENTRY),
    };
    // SAFETY: the NIC has put the packet there.
    (completion, Some(unsafe { std::slice::from_raw_parts(start.cast(), room.min(len as usize)) }))
}

#[cold]
fn status_of(syndrome: u8) -> u32 {
    match syndrome.into() {
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => IBV_WC_LOC_PROT_ERR,
        MLX5_CQE_SYNDROME_WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => IBV_WC_RETRY_EXC_ERR,
        MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => IBV_WC_RNR_RETRY_EXC_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

impl CompletionRing for Completions {
    #[inline]
    fn poll(&mut self, mut each: impl FnMut(&Completion, Option<&[u8]>)) -> bool {
        let first = self.taken;
        while let Some(entry) = self.entry(self.taken) {
            // SAFETY: the record is written only after the loop.
            let (completion, packet) = unsafe { parse(entry) };
            each(&completion, packet);
            self.taken = self.taken.wrapping_add(1);
            if self.taken.wrapping_sub(first) as usize == POLL_BATCH {
                break;
            }
        }
        if self.taken == first {
            return false;
        }
        // Our loads of the entries must be done before the NIC may write them again.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        // SAFETY: the record is the queue's.
        unsafe { self.record.write_volatile((self.taken & LOW_BITS).to_be()) };
        true
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        self.entry(self.taken).is_none()
    }

    fn arm(&mut self, solicited_only: bool) -> bool {
        let kind = if solicited_only { MLX5_CQ_DB_REQ_NOT_SOL } else { MLX5_CQ_DB_REQ_NOT };
        let request = (self.events & 3) << 28 | kind | self.taken & LOW_BITS;
        // SAFETY: the record is the queue's, and the doorbell takes whole words from any thread.
        unsafe {
            self.record.add(ARM_RECORD).write_volatile(request.to_be());
            barrier::flush_writes();
            self.doorbell.write_volatile((u64::from(request) << 32 | u64::from(self.number)).to_be());
            barrier::flush_writes();
        }
        true
    }

    fn note_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }

    /// The entries stay, since each receive has a buffer to give back. No queue pair of ours has the number zero.
    fn forget(&mut self, pair: u32) {
        for entry in (0..self.count).map_while(|ahead| self.entry(self.taken.wrapping_add(ahead))) {
            // SAFETY: the entry is ours.
            let named = unsafe { &mut (*entry).sop_drop_qpn };
            if u32::from_be(*named) & LOW_BITS == pair {
                *named &= !LOW_BITS.to_be();
            }
        }
    }
}
