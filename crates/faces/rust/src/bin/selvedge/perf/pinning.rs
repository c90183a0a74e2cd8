//! Keeps the measuring thread on one processor.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::status::Status;

/// Dropping it lets the thread run where it could before.
pub struct Pinned(CpuSet);

impl Pinned {
    pub fn to(cpu: Option<usize>) -> Result<Self> {
        let before = sched_getaffinity(None)?;
        if let Some(cpu) = cpu {
            let mut only = CpuSet::new();
            if cpu < CpuSet::MAX_CPU {
                only.set(cpu);
            }
            let refuse = |_| Status::Usage.because(format!("--cpus: this process may not run on processor {cpu}"));
            sched_setaffinity(None, &only).map_err(refuse)?;
        }
        Ok(Self(before))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

/// Two processors that this process may use, on different cores if it can. It gives none if there is only one.
pub fn two_cores() -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let [first, second, ..] = cpus[..] else { return Vec::new() };
    let core = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    vec![first, cpus.into_iter().find(|&cpu| core(cpu) != core(first)).unwrap_or(second)]
}
