//! Stream sockets that never block, for tasks of the service thread and for links.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryMessage, SendAncillaryMessage, SocketAddrUnix, SocketFlags, sockopt,
};
use selvedge_base::system::process::Descriptor;

use crate::service::{readable, sleep, timespec, writable};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// As long as the kernel allows: it holds the callers of a process that is stopped.
const BACKLOG: i32 = i32::MAX;
/// How soon to try again when the kernel is short of something that no event announces.
const BUSY_PAUSE: Duration = Duration::from_millis(5);

/// A TCP socket, or an abstract Unix socket between processes of one user.
pub struct Socket(Descriptor);

/// The name of an abstract Unix socket. Each user has their own.
pub struct LocalName(SocketAddrUnix);

impl LocalName {
    /// The name for a short `purpose`.
    pub fn new(purpose: std::fmt::Arguments) -> Self {
        Self::of_user(rustix::process::geteuid().as_raw(), purpose)
    }

    /// The name that a process of `user` has for it.
    pub fn of_user(user: u32, purpose: std::fmt::Arguments) -> Self {
        let name = format!("selvedge/{user}/{purpose}");
        Self(SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short"))
    }

    /// The name that goes with a TCP socket.
    pub(crate) fn beside(socket: SocketAddr) -> Self {
        match socket.ip().to_canonical() {
            ip if ip.is_unspecified() => Self::new(format_args!("{}", socket.port())),
            ip => Self::new(format_args!("{}/{ip}", socket.port())),
        }
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    fn open(family: AddressFamily) -> io::Result<Self> {
        Descriptor::open(|| net::socket_with(family, net::SocketType::STREAM, FLAGS, None)).map(Self)
    }

    pub(crate) fn open_for(address: SocketAddr) -> io::Result<Self> {
        Self::open(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
    }

    pub(crate) fn open_local() -> io::Result<Self> {
        Self::open(AddressFamily::UNIX)
    }

    /// With `reuse`, connections that linger on the port are not in the way.
    pub(crate) fn bind(address: SocketAddr, reuse: bool) -> io::Result<Self> {
        let socket = Self::open_for(address)?;
        sockopt::set_socket_reuseaddr(&socket, reuse)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address).map(|()| socket)
    }

    /// A socket that will call from an address. It gets its port when it connects, so it uses none up.
    pub(crate) fn bind_address(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open_for(address)?;
        socket.set_option(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        net::bind(&socket, &address).map(|()| socket)
    }

    /// Sets an option that is only a help, and that `rustix` lacks.
    pub(crate) fn set_option(&self, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
        let len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the kernel reads `len` bytes.
        unsafe { libc::setsockopt(self.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), len) };
    }

    pub(crate) fn bind_local(name: &LocalName) -> io::Result<Self> {
        let socket = Self::open_local()?;
        net::bind(&socket, &name.0).map(|()| socket)
    }

    pub(crate) fn start_listening(self) -> io::Result<Self> {
        net::listen(&self, BACKLOG).map(|()| self)
    }

    /// Listens under a local name.
    pub fn listen_local(name: &LocalName) -> io::Result<Self> {
        Self::bind_local(name)?.start_listening()
    }

    /// Takes a caller, if there is one.
    pub fn accept(&self) -> io::Result<Self> {
        Descriptor::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    /// Connects to a process of our own user. A full backlog gives `AGAIN`.
    pub fn connect_local(name: &LocalName) -> io::Result<Self> {
        let socket = Self::open_local()?;
        socket.connect_to_name(name).map(|()| socket)
    }

    /// As [`connect_local`](Self::connect_local), for a process of `user`.
    pub fn connect_to_user(user: u32, name: &LocalName) -> io::Result<Self> {
        let socket = Self::open_local()?;
        io::retry_on_intr(|| net::connect(&socket, &name.0))?;
        if socket.local_user() == user { Ok(socket) } else { Err(Errno::ACCESS) }
    }

    pub(crate) fn connect_to_name(&self, name: &LocalName) -> io::Result<()> {
        io::retry_on_intr(|| net::connect(self, &name.0))?;
        self.local_peer().map(drop)
    }

    pub(crate) async fn connect(&self, address: SocketAddr) -> io::Result<()> {
        loop {
            match net::connect(self, &address) {
                Ok(()) | Err(Errno::ISCONN) => break,
                Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => writable(self.as_fd()).await,
                Err(error) => return Err(error),
            }
        }
        // The kernel may join a socket to itself when nobody listens on a local port.
        let (ours, theirs) = self.ends();
        if ours == theirs { Err(Errno::CONNREFUSED) } else { Ok(()) }
    }

    fn credentials(&self) -> libc::ucred {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (at, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe { libc::getsockopt(self.as_fd().as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, at, &mut len) };
        peer
    }

    /// The user at the other end.
    pub fn local_user(&self) -> u32 {
        self.credentials().uid
    }

    /// The process at the other end, if we can see it. It is an error if that is another user's.
    pub fn local_peer(&self) -> io::Result<Option<u32>> {
        let peer = self.credentials();
        let ours = peer.uid == rustix::process::geteuid().as_raw();
        if ours { Ok((peer.pid > 0).then_some(peer.pid as u32)) } else { Err(Errno::ACCESS) }
    }

    /// Where the other end is, for the log.
    pub(crate) fn origin(&self) -> String {
        match self.local_peer() {
            Ok(Some(pid)) => format!("in process {pid}"),
            Ok(None) => "on this host".into(),
            Err(_) => format!("at {}", self.ends().1),
        }
    }

    /// Our address and the peer's.
    pub(crate) fn ends(&self) -> (SocketAddr, SocketAddr) {
        let plain = |address: Option<net::SocketAddrAny>| match address.and_then(|it| SocketAddr::try_from(it).ok()) {
            Some(address) if address.ip().to_canonical().is_ipv6() => address,
            Some(address) => SocketAddr::new(address.ip().to_canonical(), address.port()),
            None => SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 0),
        };
        (plain(net::getsockname(self).ok()), plain(net::getpeername(self).ok().flatten()))
    }

    /// Sends what the kernel takes now.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        net::send(self, bytes, net::SendFlags::NOSIGNAL)
    }

    /// Takes what has arrived. Zero means that the peer has hung up.
    #[inline]
    pub fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        net::recv(self, into, net::RecvFlags::empty()).map(|(len, _)| len)
    }

    /// Sends all of `bytes`, and up to two descriptors with the first of them.
    pub async fn send_all(&self, mut bytes: &[u8], mut descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.send_parts(&[IoSlice::new(bytes)], descriptors) {
                Ok(sent) => (bytes, descriptors) = (&bytes[sent..], &[]),
                Err(Errno::AGAIN | Errno::INTR) => writable(self.as_fd()).await,
                Err(Errno::TOOMANYREFS) => sleep(BUSY_PAUSE).await,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(crate) fn send_parts(&self, parts: &[IoSlice], descriptors: &[BorrowedFd]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = net::SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        net::sendmsg(self, parts, &mut control, net::SendFlags::NOSIGNAL)
    }

    /// Waits for some bytes, and keeps up to two descriptors that come with them.
    pub(crate) async fn receive_some(&self, into: &mut [u8], descriptors: &mut Vec<Descriptor>) -> io::Result<usize> {
        loop {
            match self.receive_with(into, descriptors) {
                Ok(0) => return Err(Errno::CONNRESET),
                Err(Errno::AGAIN | Errno::INTR) => readable(self.as_fd(), None).await,
                result => return result,
            }
        }
    }

    fn receive_with(&self, into: &mut [u8], descriptors: &mut Vec<Descriptor>) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = net::RecvAncillaryBuffer::new(&mut space);
        let message = net::recvmsg(self, &mut [IoSliceMut::new(into)], &mut control, net::RecvFlags::CMSG_CLOEXEC)?;
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = part {
                descriptors.extend(passed.filter_map(|it| Descriptor::open(|| io::Result::Ok(it)).ok()));
            }
        }
        descriptors.truncate(2);
        if message.flags.contains(net::ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok(message.bytes) }
    }

    /// Waits for bytes, a hang-up, an error or a caller.
    pub(crate) async fn until_readable(&self) {
        let mut watched = [PollFd::new(self, PollFlags::IN)];
        while !rustix::event::poll(&mut watched, Some(&timespec(Duration::ZERO))).is_ok_and(|ready| ready > 0) {
            readable(self.as_fd(), None).await;
        }
    }

    /// Waits up to `timeout` for the peer to hang up, and says whether it has.
    pub(crate) fn has_hung_up(&self, timeout: Duration) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::RDHUP)];
        rustix::event::poll(&mut watched, Some(&timespec(timeout))).is_ok_and(|ready| ready > 0)
    }
}

#[cfg(any(test, fuzzing))]
impl Socket {
    #[cfg(test)]
    pub(crate) fn listen(address: SocketAddr) -> io::Result<Self> {
        Self::bind(address, true)?.start_listening()
    }

    /// Two local sockets that are connected.
    pub(crate) fn pair() -> [Self; 2] {
        let name = LocalName::new(format_args!("test/{:x}", selvedge_base::system::random::<u64>().unwrap()));
        let listener = Self::listen_local(&name).unwrap();
        [Self::connect_local(&name).unwrap(), listener.accept().unwrap()]
    }
}
