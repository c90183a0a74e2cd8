//! Socket options, and what the kernel knows of the peer's kernel.
//!
//! `TCP_USER_TIMEOUT` is not used, since it would also end the link to a peer that is only stopped.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

use crate::Socket;

/// Sets up a new socket, so that an idle one fails after about `timeout` of silence.
pub fn tune(socket: &Socket, timeout: Duration) {
    let seconds = timeout.as_secs().clamp(2, 1 << 15);
    let interval = (seconds / 6).max(1);
    _ = sockopt::set_tcp_nodelay(socket, true);
    _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(seconds / 2));
    _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval));
    _ = sockopt::set_tcp_keepcnt(socket, (seconds - seconds / 2).div_ceil(interval) as u32);
    _ = sockopt::set_socket_keepalive(socket, true);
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

/// How long the peer's kernel has left our retransmissions or probes unanswered.
pub fn silence(socket: &Socket) -> Duration {
    // SAFETY: any bytes are a valid `tcp_info`, and the kernel writes at most `len` of them.
    let info = unsafe {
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
    };
    let asking = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
    Duration::from_millis(if asking { info.tcpi_last_ack_recv.into() } else { 0 })
}
