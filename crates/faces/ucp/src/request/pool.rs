//! The memory of a worker's requests.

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
    size: usize,
    user: UserPart,
}

impl Pool {
    pub fn new(user: UserPart) -> Result<Self> {
        let size = HEADER_SIZE.checked_add(user.size).filter(|&size| isize::try_from(size).is_ok());
        let size = size.ok_or(invalid("`request_size` is too large"))?;
        Ok(Self { spare: Cell::new(None), all: RefCell::default(), size, user })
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
        const { assert!(align_of::<Header>() <= align_of::<libc::max_align_t>()) };
        // SAFETY: it takes any size. With C's allocator, a request can be freed when its pool has gone.
        let request = Request(NonNull::new(unsafe { libc::calloc(1, self.size) })?.cast());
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
                request.holder.set(Holder::Heir);
                let _ = request.status.compare_exchange(UCS_INPROGRESS, UCS_ERR_CANCELED, Release, Relaxed);
                continue;
            }
            // SAFETY: nothing else refers to the request.
            unsafe {
                self.user.cleanup.inspect(|cleanup| cleanup(request.handle().as_ptr()));
                libc::free(request.0.as_ptr().cast());
            }
        }
    }
}
