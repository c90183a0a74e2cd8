//! The processes that the tool starts for itself. Each has a channel to its parent as standard input.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::consts::SIGINT;

use crate::channel::Channel;
use crate::status::Status;
use crate::{perf, stress, test, units};

const LOG_LEVEL: &str = "SELVEDGE_LOG_LEVEL";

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
        // It may outlive an interrupted parent by a moment, and would then report that death as a fault.
        command.env(LOG_LEVEL, std::env::var_os(LOG_LEVEL).unwrap_or("off".into()));
        let child = command.spawn().context("cannot start a helper process")?;
        Ok((Self(child), Channel::new(ours, name)))
    }

    /// Waits for the helper to end, and fails unless it succeeded.
    pub fn finish_within(mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            match self.0.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("a helper process ended with {status}"),
                None if Instant::now() > deadline => bail!("a helper process did not end"),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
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
