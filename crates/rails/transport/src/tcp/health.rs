//! Socket options, and what the kernel knows of the peer's kernel.
//!
//! `TCP_USER_TIMEOUT` is used only in a handshake, since it would also end the link
//! to a peer that is only stopped.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use crate::Socket;

/// The kernel's timers count in seconds, and need two of them.
const TIMEOUT_MIN: Duration = Duration::from_secs(2);

/// Makes an idle socket fail after about `timeout` of silence, and speak often enough for the peer's time-out too.
pub fn keep_alive(socket: &Socket, timeout: Duration, peers_timeout: Duration) {
    let [seconds, peers] = [timeout, peers_timeout].map(|it| it.max(TIMEOUT_MIN).as_secs().min(1 << 15));
    let (idle, interval) = (seconds.min(peers) / 2, (seconds / 6).max(1));
    _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle));
    _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval));
    _ = sockopt::set_tcp_keepcnt(socket, (seconds - idle).div_ceil(interval) as u32);
    _ = sockopt::set_socket_keepalive(socket, true);
    _ = sockopt::set_tcp_user_timeout(socket, 0);
}

/// Makes a socket fail when its bytes get no answer for `timeout`, until [`keep_alive`] is called.
pub fn limit_retransmission(socket: &Socket, timeout: Duration) {
    _ = sockopt::set_tcp_user_timeout(socket, timeout.max(TIMEOUT_MIN).as_millis().min(i32::MAX as u128) as u32);
}

/// Sets up a new socket, so that an idle one fails after about `timeout` of silence.
pub fn tune(socket: &Socket, timeout: Duration) {
    _ = sockopt::set_tcp_nodelay(socket, true);
    keep_alive(socket, timeout, timeout);
    let (ours, theirs) = socket.ends();
    if ours.ip() == theirs.ip() || theirs.ip().is_loopback() {
        // Within a host nothing congests, and an algorithm that paces only delays.
        _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// The bytes that the peer's kernel has not acknowledged.
pub fn unacknowledged(socket: &Socket) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one integer.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count as usize
}

/// Notices that the peer's kernel has fallen silent while it owes us an acknowledgement.
///
/// While a stopped peer's window is shut, our kernel probes ever more seldom, up to two minutes apart. The peer's
/// kernel still sends its keep-alives, though, so the count of segments that arrive shows that its host lives.
#[derive(Default)]
pub struct Hearing {
    segments: u32,
    last_look: Option<Instant>,
    quiet_for: Duration,
}

impl Hearing {
    pub fn is_silent(&mut self, socket: &Socket, timeout: Duration) -> bool {
        let (info, now, patience) = (tcp_info(socket), Instant::now(), timeout.max(TIMEOUT_MIN));
        // A long gap between two looks is time in which we were stopped, or had nothing to wait for.
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| (now - last).min(patience / 8));
        // Some kernels do not count, and say zero.
        let heard = std::mem::replace(&mut self.segments, info.tcpi_segs_in) != info.tcpi_segs_in || self.segments == 0;
        self.quiet_for = if heard { Duration::ZERO } else { self.quiet_for + gap };
        is_unanswered(&info, timeout) || self.quiet_for > patience
    }
}

/// Whether our kernel keeps asking, and has had no answer for `timeout`.
pub fn is_unanswered(info: &libc::tcp_info, timeout: Duration) -> bool {
    let asking = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
    asking && Duration::from_millis(info.tcpi_last_ack_recv.into()) > timeout
}

pub fn tcp_info(socket: &Socket) -> libc::tcp_info {
    // SAFETY: any bytes are a valid `tcp_info`, and the kernel writes at most `len` of them.
    unsafe {
        let (mut info, mut len) =
            (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}
