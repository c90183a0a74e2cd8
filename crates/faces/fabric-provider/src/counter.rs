//! Counters (`fi_cntr(3)`).

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::abi::*;

use crate::call::*;
use crate::chain::Chain;
use crate::domain::{Domain, Owner};
use crate::object::*;
use crate::wait::{self, Bell, Sleeper, Waitable, Waiting};

/// A counter's values. Workers, regions and deferred work hold this, and so do not keep the counter from closing.
#[derive(Default)]
pub struct Tally {
    successes: AtomicU64,
    errors: AtomicU64,
    pub bell: Bell,
}

impl Tally {
    pub fn record(&self, succeeded: bool) {
        if succeeded { self.add(1) } else { self.add_errors(1) }
    }

    pub fn add(&self, amount: u64) {
        self.successes.fetch_add(amount, SeqCst);
        self.bell.ring();
    }

    pub fn set(&self, value: u64) {
        self.successes.store(value, SeqCst);
        self.bell.ring();
    }

    fn add_errors(&self, amount: u64) {
        self.errors.fetch_add(amount, SeqCst);
        self.bell.ring();
    }

    fn set_errors(&self, value: u64) {
        self.errors.store(value, SeqCst);
        self.bell.ring();
    }

    pub fn successes(&self) -> u64 {
        self.successes.load(SeqCst)
    }

    pub fn errors(&self) -> u64 {
        self.errors.load(SeqCst)
    }

    pub fn total(&self) -> u64 {
        self.successes().wrapping_add(self.errors())
    }
}

pub struct Counter {
    pub domain: Arc<Domain>,
    pub tally: Arc<Tally>,
    /// The workers of the endpoints that count here.
    owners: Chain<Owner>,
    /// Whether any worker of the domain may count here, as with regions and deferred work.
    domain_wide: AtomicBool,
    /// The total when a wait or a poll set last told of it, or the caller last changed it.
    announced: AtomicU64,
    /// The errors that the caller knows of. Others end a wait, even if they came just before it.
    known_errors: AtomicU64,
    waiting: Waiting,
}

impl Counter {
    pub fn home(&self) -> Option<&Owner> {
        self.owners.iter().next()
    }

    /// Lets an endpoint of `owner` count here.
    pub fn attach(&self, owner: &Owner) -> Arc<Tally> {
        if !self.owners.iter().any(|other| other.id == owner.id) {
            self.owners.push(owner.clone());
            self.tally.bell.ring();
        }
        self.tally.clone()
    }

    /// Lets any worker of the domain count here.
    pub fn attach_all(&self) -> Arc<Tally> {
        self.domain_wide.store(true, SeqCst);
        self.tally.bell.ring();
        self.tally.clone()
    }

    /// Whether `test` holds for each worker that may count here.
    fn all_owners(&self, mut test: impl FnMut(&Owner) -> Result<bool>) -> Result<bool> {
        let step = |all, owner: &Owner| Ok(test(owner)? && all);
        match self.domain_wide.load(SeqCst) {
            true => self.domain.active_owners().iter().try_fold(true, step),
            false => self.owners.iter().try_fold(true, step),
        }
    }

    fn progress(&self) -> Result {
        self.all_owners(|owner| {
            let mut session = owner.enter()?;
            if !session.progress() {
                session.leave_idle();
            }
            Ok(true)
        })?;
        Ok(())
    }

    fn watch(&self, sleeper: &Sleeper) -> Result<bool> {
        self.tally.bell.listen(sleeper.waker());
        self.all_owners(|owner| sleeper.watch(owner, |_| false))
    }

    fn take_change(&self) -> bool {
        let total = self.tally.total();
        self.announced.swap(total, SeqCst) != total
    }
}

impl Waitable for Counter {
    fn waiting(&self) -> &Waiting {
        &self.waiting
    }

    fn has_news(&self) -> Result<bool> {
        self.progress().map(|()| self.take_change())
    }

    fn arm(&self, sleeper: &Sleeper) -> Result<bool> {
        Ok(self.watch(sleeper)? && !self.take_change())
    }
}

impl Object for Counter {
    type Head = fid_cntr;
    const CLASSES: &[usize] = &[FI_CLASS_CNTR];

    fn may_close(self: &Arc<Self>) -> Result {
        if self.domain.scheduler.awaits(&self.tally) {
            return refuse(FI_EBUSY, "a triggered operation waits for the counter");
        }
        wait::may_close(self).map(|()| self.domain.scheduler.forget_counter(&self.tally))
    }

    unsafe fn control(self: &Arc<Self>, _own: AnyObject, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the argument suits the command.
        unsafe { self.waiting.control(command, argument) }
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr { size: size_of::<fi_ops_cntr>(), read, readerr, add, set, wait, adderr, seterr };

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the domain's table led here, and `attr` and `out` are null or valid.
        let (attr, out, domain) = unsafe { (required(attr)?, required_mut(out)?, own::<Domain>(domain)) };
        if attr.events != FI_CNTR_EVENTS_COMP {
            return refuse(FI_ENOSYS, "counters count only completions");
        }
        if attr.flags != 0 {
            return refuse(FI_EINVAL, "a counter takes no flags");
        }
        let counter = Counter {
            domain: domain?.clone(),
            tally: Arc::default(),
            owners: Chain::default(),
            domain_wide: AtomicBool::new(false),
            announced: AtomicU64::new(0),
            known_errors: AtomicU64::new(0),
            // SAFETY: with `FI_WAIT_SET`, the attributes name an open wait set.
            waiting: unsafe { Waiting::new(attr.wait_obj, attr.wait_set) }?,
        };
        *out = publish(fid_cntr { fid: fid_for::<Counter>(FI_CLASS_CNTR, context), ops: &OPS }, wait::share(counter));
        Ok(())
    })
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the counter's table led here.
    let counter = unsafe { this::<Counter>(counter) };
    // This call has no way to tell of a failure.
    status(|| counter.progress());
    counter.tally.successes()
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the counter's table led here.
    let counter = unsafe { this::<Counter>(counter) };
    status(|| counter.progress());
    let errors = counter.tally.errors();
    counter.known_errors.store(errors, SeqCst);
    errors
}

unsafe fn change(counter: *mut fid_cntr, how: fn(&Tally, u64), value: u64) -> c_int {
    status(|| {
        // SAFETY: the counter's table led here.
        let counter = unsafe { own::<Counter>(counter) }?;
        how(&counter.tally, value);
        counter.take_change();
        Ok(())
    })
}

unsafe extern "C" fn add(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the counter's table led here.
    unsafe { change(counter, Tally::add, value) }
}

unsafe extern "C" fn set(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the counter's table led here.
    unsafe { change(counter, Tally::set, value) }
}

unsafe extern "C" fn adderr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the counter's table led here.
    unsafe { this::<Counter>(counter) }.known_errors.fetch_add(value, SeqCst);
    // SAFETY: as above.
    unsafe { change(counter, Tally::add_errors, value) }
}

unsafe extern "C" fn seterr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the counter's table led here.
    unsafe { this::<Counter>(counter) }.known_errors.store(value, SeqCst);
    // SAFETY: as above.
    unsafe { change(counter, Tally::set_errors, value) }
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: the counter's table led here.
    let counter = unsafe { this::<Counter>(counter) };
    let known_errors = counter.known_errors.load(SeqCst);
    let verdict = || match counter.tally.errors() {
        _ if counter.tally.successes() >= threshold => Some(Ok(())),
        errors if errors != known_errors => Some(Err(errors)),
        _ => None,
    };
    status(|| {
        let attempt = || counter.progress().map(|()| verdict());
        match counter.waiting.block(timeout, attempt, |sleeper| Ok(counter.watch(sleeper)? && verdict().is_none()))? {
            Some(Ok(())) => Ok(()),
            Some(Err(errors)) => {
                counter.known_errors.store(errors, SeqCst);
                Err(Errno(FI_EAVAIL))
            }
            None => Err(Errno(FI_ETIMEDOUT)),
        }
    })
}
