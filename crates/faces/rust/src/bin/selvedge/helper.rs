//! The processes that the tool starts for itself. Each has a channel to its parent as standard input.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid};
use signal_hook::consts::SIGINT;

use crate::channel::Channel;
use crate::status::Status;
use crate::{perf, stress, test, units};

/// The helpers that have not been waited for, so that each id is still theirs.
static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Job {
    Test,
    Leaver,
    Perf,
    Stress,
    StressServer,
    StressClient,
}

/// A running helper. Dropping it kills it.
pub struct Helper(Child);

impl Helper {
    /// The helper ends when the calling thread does. `name` is what messages call it.
    pub fn start(job: Job, name: impl Into<String>) -> Result<(Self, Channel)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["helper", &units::name(&job)]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let mut running = running();
        let child = command.spawn().context("cannot start a helper process")?;
        running.push(Pid::from_child(&child));
        Ok((Self(child), Channel::new(ours, name)))
    }

    /// Waits for the helper to end, and fails unless it succeeded.
    pub fn finish_within(mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            match self.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("a helper process ended with {status}"),
                None if Instant::now() > deadline => bail!("a helper process did not end"),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        let mut running = running();
        Ok(self.0.try_wait()?.inspect(|_| running.retain(|&pid| pid != Pid::from_child(&self.0))))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        running().retain(|&pid| pid != Pid::from_child(&self.0));
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn running() -> MutexGuard<'static, Vec<Pid>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends the tool. Its helpers are stopped first: each outlives it by a moment, and would report that death as a fault.
pub fn exit_with_all(status: i32) -> ! {
    let running = running();
    for &pid in running.iter() {
        if kill_process(pid, Signal::STOP).is_ok() {
            let _ = waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        }
    }
    signal_hook::low_level::exit(status)
}

pub fn main(job: Job) -> Result<Status> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // Ctrl-C reaches every process on the terminal, and the parent decides what it means.
    signal_hook::flag::register(SIGINT, Default::default())?;
    let channel = &mut Channel::new(io::stdin().as_fd().try_clone_to_owned()?, "the client");
    let result = match job {
        Job::Test => test::help(channel),
        Job::Leaver => test::leave(channel),
        Job::Perf => perf::help(channel),
        Job::Stress => stress::help(channel),
        Job::StressServer => stress::serve(channel),
        Job::StressClient => stress::request(channel),
    };
    // The parent reports errors, so that each is printed once.
    Ok(channel.share(result).map_or(Status::Failed, |()| Status::Success))
}
