//! Completion queues (`fi_cq(3)`). They grow as needed, so none overruns.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::abi::*;
use selvedge_worker::{Received, Taken};

use crate::call::*;
use crate::chain::Chain;
use crate::completion_table::{Completion, CompletionTable, CqId, Failure, Token};
use crate::domain::{Domain, Owner};
use crate::object::*;
use crate::report::{self, ErrorBuffer};
use crate::wait::{self, Bell, Sleeper, Waitable, Waiting};

/// The part of a queue that one worker fills.
struct CqPart {
    owner: Owner,
    cq: CqId,
}

/// Writes a completion as the entry at an index.
///
/// # Safety
/// `E` is one of the formats of `fi_cq(3)`. `entries` has room at the index, and so has `sources` unless it is null.
#[inline(always)]
unsafe fn put_entry<E>(entries: *mut E, sources: *mut fi_addr_t, at: usize, completion: &Completion) {
    // SAFETY: there is room, and each format is the start of the largest.
    unsafe { entries.add(at).write(ptr::from_ref(&completion.entry()).cast::<E>().read()) };
    if !sources.is_null() {
        // SAFETY: there is room.
        unsafe { sources.add(at).write(completion.source) };
    }
}

impl CqPart {
    /// As [`read`](Self::read) with room for an entry, if at most one message has come and nothing else waits.
    /// With `EXPECTED`, that must be a short one for the oldest receive.
    ///
    /// # Safety
    /// As [`put_entry`], at index 0.
    #[inline(always)]
    unsafe fn read_one<const EXPECTED: bool, E>(&self, entries: *mut E, sources: *mut fi_addr_t) -> Option<isize> {
        let mut shortcut = self.owner.shortcut()?;
        shortcut.face().try_cq(self.cq).filter(|cq| cq.is_empty())?;
        if EXPECTED {
            let polled = shortcut.poll_expected(
                #[inline(always)]
                |table: &mut CompletionTable, token, message: &Received| {
                    // SAFETY: there is room for one entry.
                    unsafe { self.put_plain(table, token, message, entries, sources) }
                },
            );
            return polled.or(-FI_EAGAIN as isize);
        }
        let polled = shortcut.poll(
            #[inline(always)]
            |table, token, message| {
                // SAFETY: there is room for one entry.
                let count = unsafe { self.put_plain(table, token, message, entries, sources) };
                if count.is_none() {
                    table.received_unusually(token, &{ *message });
                }
                count
            },
            |_| None::<()>,
        );
        match polled.or(Taken::Held)? {
            Taken::Received(count) => count,
            _ => Some(-FI_EAGAIN as isize),
        }
    }

    /// Writes the completion of a receive as the only entry, if it is a plain one for this queue.
    ///
    /// # Safety
    /// As [`put_entry`], at index 0.
    #[inline(always)]
    unsafe fn put_plain<E>(
        &self,
        table: &mut CompletionTable,
        token: Token,
        message: &Received,
        entries: *mut E,
        sources: *mut fi_addr_t,
    ) -> Option<isize> {
        let (_, completion) = table.plain_completion(token, message).filter(|(cq, _)| *cq == self.cq)?;
        // SAFETY: the caller's promise.
        unsafe { put_entry(entries, sources, 0, &completion) };
        Some(1)
    }

    /// Moves completions out, as entries of type `E`. It polls only if none is waiting.
    ///
    /// # Safety
    /// As [`put_entry`], at each index below `count`.
    #[inline(always)]
    unsafe fn read<E>(&self, entries: *mut E, count: usize, sources: *mut fi_addr_t) -> Result<usize> {
        let mut session = self.owner.enter()?;
        if count == 0 || session.face().cq(self.cq).is_empty() {
            let progressed = session.progress();
            if session.face().cq(self.cq).is_empty() {
                if !progressed {
                    session.leave_idle();
                }
                return Err(Errno(FI_EAGAIN));
            }
        }
        let cq = session.face().cq(self.cq);
        // SAFETY: `at` is below `count`.
        let done = cq.pop_successes(count, |at, completion| unsafe { put_entry(entries, sources, at, completion) });
        if done == 0 && cq.starts_with_failure() { Err(Errno(FI_EAVAIL)) } else { Ok(done) }
    }
}

impl Drop for CqPart {
    fn drop(&mut self) {
        if let Ok(mut session) = self.owner.enter() {
            session.face().close_cq(self.cq);
        }
    }
}

pub struct CompletionQueue {
    /// There is more than one only if an endpoint joined queues that already had different workers.
    parts: Chain<CqPart>,
    /// The part to read first, so that none starves.
    turn: AtomicUsize,
    pub domain: Arc<Domain>,
    waiting: Waiting,
    by_threshold: bool,
    /// Rings on a signal and on a new part.
    bell: Bell,
    /// A signal ends every wait in progress, or else the next one.
    signals: AtomicU64,
    signalled: AtomicBool,
    error_buffer: ErrorBuffer,
}

impl CompletionQueue {
    pub fn home(&self) -> Option<&Owner> {
        self.parts.iter().next().map(|part| &part.owner)
    }

    /// The buffer through which the endpoints of `owner` report here.
    pub fn attach(&self, owner: &Owner) -> Result<CqId> {
        if let Some(part) = self.parts.iter().find(|part| part.owner.id == owner.id) {
            return Ok(part.cq);
        }
        let cq = owner.enter()?.face().open_cq();
        self.parts.push(CqPart { owner: owner.clone(), cq });
        self.bell.ring();
        Ok(cq)
    }

    /// # Safety
    /// As [`CqPart::read`], but `entries` may be null.
    #[inline(always)]
    unsafe fn read_one<const EXPECTED: bool, E>(
        &self,
        entries: *mut E,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Option<isize> {
        let part = self.parts.only().filter(|_| count > 0 && !entries.is_null())?;
        // SAFETY: there is room for `count` entries, which is at least one.
        unsafe { part.read_one::<EXPECTED, E>(entries, sources) }
    }

    /// # Safety
    /// As [`CqPart::read`], but `entries` may be null.
    #[inline(always)]
    unsafe fn read<E>(&self, entries: *mut E, count: usize, sources: *mut fi_addr_t) -> Result<usize> {
        match self.parts.only() {
            // SAFETY: the caller's promise, and `entries` is not null.
            Some(part) if !entries.is_null() => unsafe { part.read(entries, count, sources) },
            // SAFETY: the caller's promise.
            _ => unsafe { self.read_any(entries, count, sources) },
        }
    }

    /// # Safety
    /// As [`CqPart::read`], but `entries` may be null.
    #[cold]
    unsafe fn read_any<E>(&self, entries: *mut E, count: usize, sources: *mut fi_addr_t) -> Result<usize> {
        if entries.is_null() && count > 0 {
            return refuse(FI_EINVAL, "the buffer for completions is null");
        }
        let parts = self.parts.iter().count();
        let first = self.turn.fetch_add(1, Relaxed) % parts.max(1);
        let mut outcome = Err(Errno(FI_EAGAIN));
        for part in self.parts.iter().cycle().skip(first).take(parts) {
            // SAFETY: the caller's promise, and `entries` is null only if `count` is zero.
            match unsafe { part.read(entries, count, sources) } {
                Err(Errno(FI_EAGAIN)) => {}
                Ok(0) => outcome = Ok(0),
                found => return found,
            }
        }
        outcome
    }

    fn pop_failure(&self) -> Result<Failure> {
        for part in self.parts.iter() {
            if let Some(failure) = part.owner.enter()?.face().cq(part.cq).pop_failure() {
                return Ok(failure);
            }
        }
        Err(Errno(FI_EAGAIN))
    }

    /// Makes progress, and says whether `wanted` completions or a failure wait to be read.
    fn holds(&self, wanted: usize) -> Result<bool> {
        let (mut held, mut failed) = (0, false);
        for part in self.parts.iter() {
            let mut session = part.owner.enter()?;
            let progressed = session.progress();
            let cq = session.face().cq(part.cq);
            (held, failed) = (held + cq.len(), failed || cq.has_failure());
            if !progressed {
                session.leave_idle();
            }
        }
        Ok(held >= wanted || failed)
    }

    /// Arranges to wake on news. False means that there are `wanted` completions or a failure, or may be.
    fn watch(&self, sleeper: &Sleeper, wanted: usize) -> Result<bool> {
        self.bell.listen(sleeper.waker());
        let mut held = 0;
        self.parts.iter().try_fold(true, |armed, part| {
            let is_ready = |completion_table: &mut CompletionTable| {
                held += completion_table.cq(part.cq).len();
                held >= wanted || completion_table.cq(part.cq).has_failure()
            };
            Ok(armed && sleeper.watch(&part.owner, is_ready)?)
        })
    }

    /// Reads once there are `wanted` completions, a signal has come, or the time is up.
    fn wait_then<R>(&self, wanted: usize, timeout: c_int, mut read: impl FnMut() -> Result<R>) -> Result<R> {
        self.waiting.check_blocking()?;
        let signals = self.signals.load(SeqCst);
        let is_signalled = || self.signalled.load(SeqCst) || self.signals.load(SeqCst) != signals;
        let attempt = || {
            let found = if wanted == 1 || self.holds(wanted)? { read() } else { Err(Errno(FI_EAGAIN)) };
            Ok(match found {
                Err(Errno(FI_EAGAIN)) if !is_signalled() => None,
                Err(Errno(FI_EAGAIN)) => {
                    self.signalled.store(false, SeqCst);
                    Some(read())
                }
                found => Some(found),
            })
        };
        let found = self.waiting.block(timeout, attempt, |sleeper| Ok(self.watch(sleeper, wanted)? && !is_signalled()));
        found?.unwrap_or_else(read)
    }
}

impl Waitable for CompletionQueue {
    fn waiting(&self) -> &Waiting {
        &self.waiting
    }

    fn has_news(&self) -> Result<bool> {
        Ok(self.holds(1)? || self.signalled.swap(false, SeqCst))
    }

    fn arm(&self, sleeper: &Sleeper) -> Result<bool> {
        Ok(self.watch(sleeper, 1)? && !self.signalled.swap(false, SeqCst))
    }
}

impl Object for CompletionQueue {
    type Head = fid_cq;
    const CLASSES: &[usize] = &[FI_CLASS_CQ];

    fn may_close(self: &Arc<Self>) -> Result {
        wait::may_close(self)
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the argument suits the command.
        unsafe { self.waiting.control(command, argument) }
    }
}

/// The operations for entries of type `E`.
fn ops<E>() -> &'static fi_ops_cq {
    const {
        &fi_ops_cq {
            size: size_of::<fi_ops_cq>(),
            read: read::<E>,
            readfrom: readfrom::<E>,
            readerr,
            sread: sread::<E>,
            sreadfrom: sreadfrom::<E>,
            signal,
            strerror: report::strerror,
        }
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the domain's table led here, and `attr` and `out` are null or valid.
        let (attr, out, domain) = unsafe { (required(attr)?, required_mut(out)?, own::<Domain>(domain)) };
        let ops = match attr.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => ops::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => ops::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => ops::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => ops::<fi_cq_tagged_entry>(),
            _ => return refuse(FI_EINVAL, "the format of completions is unknown"),
        };
        if attr.flags & !FI_AFFINITY != 0 {
            return refuse(FI_EINVAL, "the completion queue has a flag that is not supported");
        }
        let queue = CompletionQueue {
            parts: Chain::default(),
            turn: AtomicUsize::new(0),
            domain: domain?.clone(),
            // SAFETY: with `FI_WAIT_SET`, the attributes name an open wait set.
            waiting: unsafe { Waiting::new(attr.wait_obj, attr.wait_set) }?,
            by_threshold: attr.wait_cond == FI_CQ_COND_THRESHOLD,
            bell: Bell::default(),
            signals: AtomicU64::new(0),
            signalled: AtomicBool::new(false),
            error_buffer: ErrorBuffer::default(),
        };
        *out = publish(fid_cq { fid: fid_for::<CompletionQueue>(FI_CLASS_CQ, context), ops }, wait::share(queue));
        Ok(())
    })
}

unsafe extern "C" fn read<E>(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract is the same, and there may be no sources.
    unsafe { readfrom::<E>(queue, entries, count, ptr::null_mut()) }
}

/// Tries each way in turn, the shortest first.
#[inline(never)]
unsafe extern "C" fn readfrom<E>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    #[inline(never)]
    unsafe extern "C" fn all<E>(queue: *mut fid_cq, entries: *mut E, count: usize, sources: *mut fi_addr_t) -> isize {
        // SAFETY: the queue's table led here, and the arrays have room for `count` entries of its format.
        counted(move || unsafe { this::<CompletionQueue>(queue).read(entries, count, sources) })
    }
    #[inline(never)]
    unsafe extern "C" fn one<E>(queue: *mut fid_cq, entries: *mut E, count: usize, sources: *mut fi_addr_t) -> isize {
        // SAFETY: as in `all`.
        shortcut(move || unsafe { this::<CompletionQueue>(queue).read_one::<false, E>(entries, count, sources) })
            // SAFETY: the contract is the same.
            .unwrap_or_else(|| unsafe { all(queue, entries, count, sources) })
    }
    let entries = entries.cast::<E>();
    // SAFETY: as in `all`.
    shortcut(move || unsafe { this::<CompletionQueue>(queue).read_one::<true, E>(entries, count, sources) })
        // SAFETY: the contract is the same.
        .unwrap_or_else(|| unsafe { one(queue, entries, count, sources) })
}

unsafe extern "C" fn sread<E>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the contract is the same, and there may be no sources.
    unsafe { sreadfrom::<E>(queue, entries, count, ptr::null_mut(), condition, timeout) }
}

unsafe extern "C" fn sreadfrom<E>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the queue's table led here.
    let queue = unsafe { this::<CompletionQueue>(queue) };
    // The threshold is the pointer's own value.
    let wanted = if queue.by_threshold { condition.addr().min(count).max(1) } else { 1 };
    // SAFETY: the arrays have room for `count` entries of the queue's format.
    counted(|| queue.wait_then(wanted, timeout, || unsafe { queue.read_any(entries.cast::<E>(), count, sources) }))
}

unsafe extern "C" fn readerr(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    counted(|| {
        // SAFETY: the queue's table led here.
        let queue = unsafe { own::<CompletionQueue>(queue) }?;
        non_null(out)?;
        let len = match queue.domain.fabric.api_version {
            version if version < api_version(1, 5) => offset_of!(fi_cq_err_entry, err_data_size),
            version if version < api_version(1, 20) => offset_of!(fi_cq_err_entry, src_addr),
            _ => size_of::<fi_cq_err_entry>(),
        };
        let Failure { completion, olen, report } = queue.pop_failure()?;
        let fi_cq_tagged_entry { op_context, flags, len: placed, buf, data, tag } = completion.entry();
        // SAFETY: the caller's version of the entry has `len` bytes.
        let fi_cq_err_entry { mut err_data, mut err_data_size, .. } =
            unsafe { crate::discovery::read_prefix(out, len) };
        // SAFETY: an entry's `err_data` is null or has room for its `err_data_size`.
        let prov_errno = unsafe { queue.error_buffer.deliver(&report, &mut err_data, &mut err_data_size) };
        let entry = fi_cq_err_entry {
            op_context,
            flags,
            len: placed,
            buf,
            data,
            tag,
            olen,
            err: report.err,
            prov_errno,
            err_data,
            err_data_size,
            src_addr: completion.source,
        };
        // SAFETY: both entries have at least `len` bytes.
        unsafe { ptr::copy_nonoverlapping(ptr::from_ref(&entry).cast::<u8>(), out.cast(), len) };
        Ok(1)
    })
}

/// It enters no worker, so it is safe beside a blocked reader under any threading model.
unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    status(|| {
        // SAFETY: the queue's table led here.
        let queue = unsafe { own::<CompletionQueue>(queue) }?;
        queue.signalled.store(true, SeqCst);
        queue.signals.fetch_add(1, SeqCst);
        queue.bell.ring();
        Ok(())
    })
}
