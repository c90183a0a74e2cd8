//! A shared receive queue: a list of entries, since its buffers complete in any order.

use selvedge_base::error::Result;

use super::barrier;
use crate::memory::Span;
use crate::verbs::abi::*;
use crate::verbs::rings::{Completion, ReceiveRing};

#[repr(C)]
struct Entry {
    link: mlx5_wqe_srq_next_seg,
    buffer: mlx5_wqe_data_seg,
}

pub struct Receives {
    entries: *mut Entry,
    record: *mut u32,
    /// The ends of the list of free entries. The last is never posted, since the NIC reads each link ahead.
    head: u16,
    tail: u16,
    posted: u16,
    /// The number of the buffer in each entry.
    buffers: Box<[u32]>,
}

// SAFETY: the queue's memory belongs to no thread.
unsafe impl Send for Receives {}

impl Receives {
    /// # Safety
    /// `layout` must describe a new queue that outlives this.
    pub unsafe fn new(layout: &mlx5dv_srq) -> Option<Self> {
        let tail = u16::try_from(layout.tail).ok()?;
        (layout.stride as usize == size_of::<Entry>() && layout.head == 0).then(|| Self {
            entries: layout.buf.cast(),
            record: layout.dbrec,
            head: 0,
            tail,
            posted: 0,
            buffers: vec![0; usize::from(tail) + 1].into(),
        })
    }
}

impl ReceiveRing for Receives {
    #[inline]
    unsafe fn post(&mut self, buffers: impl Iterator<Item = (u32, Span)>) -> Result<()> {
        for (number, span) in buffers {
            self.buffers[usize::from(self.head)] = number;
            // SAFETY: the entry is free, and the line above has checked its index.
            unsafe {
                let entry = self.entries.add(self.head.into());
                (*entry).buffer = span.into();
                self.head = u16::from_be((*entry).link.next_wqe_index);
            }
            self.posted = self.posted.wrapping_add(1);
        }
        barrier::to_device();
        // SAFETY: the record is the queue's.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) };
        Ok(())
    }

    #[inline]
    fn take(&mut self, completion: &Completion) -> u32 {
        let (number, index) = (self.buffers[completion.id as usize], completion.id as u16);
        // SAFETY: the last entry is free, and its index was checked when it became that.
        unsafe { (*self.entries.add(self.tail.into())).link.next_wqe_index = index.to_be() };
        self.tail = index;
        number
    }

    #[inline]
    fn is_shared(&self) -> bool {
        true
    }
}
