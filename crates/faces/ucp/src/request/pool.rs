//! The memory of a worker's requests.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::abi::*;
use selvedge_base::error::Error;

use super::{HEADER_SIZE, Header, Holder, Request};
use crate::fault::{Result, invalid};
use crate::worker::Worker;

/// The caller's part of each request.
#[derive(Clone, Copy)]
pub struct UserPart {
    pub size: usize,
    pub init: Option<ucp_request_init_callback_t>,
    pub cleanup: Option<ucp_request_init_callback_t>,
}

/// A worker's requests. It grows to the most that were ever in use.
pub struct Pool {
    spare: Cell<Option<Request>>,
    all: RefCell<Vec<Request>>,
    layout: Layout,
    user: UserPart,
}

impl Pool {
    pub fn new(user: UserPart) -> Result<Self> {
        let layout = Layout::from_size_align(HEADER_SIZE.saturating_add(user.size), 16);
        let layout = layout.map_err(|_| invalid("`request_size` is too large"))?;
        Ok(Self { spare: Cell::new(None), all: RefCell::default(), layout, user })
    }

    /// A request in progress, with no epilogue, for the caller to free.
    #[inline(always)]
    pub fn take(&self, worker: &Worker) -> Result<Request> {
        self.take_spare().or_else(|| self.grow(worker)).ok_or(Error::OutOfMemory.into())
    }

    /// As [`take`](Self::take), without growing.
    #[inline(always)]
    pub fn take_spare(&self) -> Option<Request> {
        let request = self.spare.get()?;
        self.spare.set(request.next.get());
        request.status.store(UCS_INPROGRESS, Relaxed);
        request.holder.set(Holder::Caller);
        Some(request)
    }

    #[inline(always)]
    pub(super) fn put(&self, request: Request) {
        request.holder.set(Holder::Pool);
        request.next.set(self.spare.replace(Some(request)));
    }

    #[cold]
    #[inline(never)]
    fn grow(&self, worker: &Worker) -> Option<Request> {
        // SAFETY: the layout has room for a header.
        let request = Request(NonNull::new(unsafe { alloc::alloc_zeroed(self.layout) })?.cast());
        // SAFETY: the memory is fresh.
        unsafe { request.0.write(Header::new(worker)) };
        self.all.borrow_mut().push(request);
        if let Some(init) = self.user.init {
            // SAFETY: the callback gets the part that it was given for.
            unsafe { init(request.handle().as_ptr()) };
        }
        Some(request)
    }
}

/// The engine must be gone by now. No epilogue runs or is dropped, since what it would call may be gone too.
impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            if request.holder.get() == Holder::Caller {
                // Open MPI reads and frees some requests after their worker is gone, so these are left to it.
                request.worker.set(ptr::null());
                let _ = request.status.compare_exchange(UCS_INPROGRESS, UCS_ERR_CANCELED, Release, Relaxed);
                continue;
            }
            // SAFETY: nothing else refers to the request, which was allocated with this layout.
            unsafe {
                self.user.cleanup.inspect(|cleanup| cleanup(request.handle().as_ptr()));
                alloc::dealloc(request.0.as_ptr().cast(), self.layout);
            }
        }
    }
}
