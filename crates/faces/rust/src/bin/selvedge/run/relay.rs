//! Passes signals on to the program.

use std::io;
use std::process::{Child, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// Make it before the program starts, so that no signal can end this process and leave the program behind.
pub struct Relay(SignalsInfo<WithRawSiginfo>);

impl Relay {
    pub fn new() -> io::Result<Self> {
        // What is ignored, as under `nohup`, must stay so for the program.
        let ignored = ignored_signals().unwrap_or(0);
        let relayed = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
        SignalsInfo::new(relayed.filter(|signal| ignored & 1 << (signal - 1) == 0).chain([SIGCHLD])).map(Self)
    }

    pub fn await_end(mut self, mut program: Child) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = program.try_wait()? {
                return Ok(status);
            }
            // What the terminal sends has reached the program already.
            let ours_alone = self.0.wait().filter(|info| info.si_signo != SIGCHLD && info.si_code != libc::SI_KERNEL);
            for signal in ours_alone.filter_map(|info| Signal::from_named_raw(info.si_signo)) {
                let _ = kill_process(Pid::from_child(&program), signal);
            }
        }
    }
}

fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}
