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
use selvedge_system::process::Descriptor;

use crate::service::{readable, sleep, timespec, writable};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
/// How soon to try again when the kernel is short of something that no event announces.
const BUSY_PAUSE: Duration = Duration::from_millis(5);

/// A TCP socket, or an abstract Unix socket between processes of one user.
pub struct Socket(Descriptor);

/// The name of an abstract Unix socket. Each user has their own.
pub struct LocalName(SocketAddrUnix);

impl LocalName {
    /// The name for a short `purpose`.
    pub fn new(purpose: std::fmt::Arguments) -> Self {
        let name = format!("selvedge/{}/{purpose}", rustix::process::geteuid().as_raw());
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

    fn open_for(address: SocketAddr) -> io::Result<Self> {
        Self::open(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
    }

    pub(crate) fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open_for(address)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Listens under a local name.
    pub fn listen_local(name: &LocalName) -> io::Result<Self> {
        let socket = Self::open(AddressFamily::UNIX)?;
        net::bind(&socket, &name.0)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Takes a caller, if there is one.
    pub fn accept(&self) -> io::Result<Self> {
        Descriptor::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    /// Connects to a process of our own user. A full backlog gives `AGAIN`.
    pub fn connect_local(name: &LocalName) -> io::Result<Self> {
        let socket = Self::open(AddressFamily::UNIX)?;
        net::connect(&socket, &name.0)?;
        socket.local_peer().map(|_| socket)
    }

    pub(crate) async fn connect_local_patiently(name: &LocalName) -> io::Result<Self> {
        loop {
            match Self::connect_local(name) {
                Err(Errno::AGAIN | Errno::INTR) => sleep(BUSY_PAUSE).await,
                result => return result,
            }
        }
    }

    pub(crate) async fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open_for(address)?;
        loop {
            match net::connect(&socket, &address) {
                Ok(()) | Err(Errno::ISCONN) => break,
                Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => writable(socket.as_fd()).await,
                Err(error) => return Err(error),
            }
        }
        // The kernel may join a socket to itself when nobody listens on a local port.
        let (ours, theirs) = socket.ends();
        if ours == theirs { Err(Errno::CONNREFUSED) } else { Ok(socket) }
    }

    /// The process at the other end, if we can see it. It is an error if that is another user's.
    pub fn local_peer(&self) -> io::Result<Option<u32>> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (at, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe { libc::getsockopt(self.as_fd().as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, at, &mut len) };
        let ours = peer.uid == rustix::process::geteuid().as_raw();
        if ours { Ok((peer.pid > 0).then_some(peer.pid as u32)) } else { Err(Errno::ACCESS) }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.0.is_inherited()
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

    /// Waits up to `timeout` for the peer to hang up, and says whether it has.
    pub(crate) fn has_hung_up(&self, timeout: Duration) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::RDHUP)];
        rustix::event::poll(&mut watched, Some(&timespec(timeout))).is_ok_and(|ready| ready > 0)
    }
}

#[cfg(test)]
impl Socket {
    /// Two local sockets that are connected.
    pub(crate) fn pair() -> [Self; 2] {
        let name = LocalName::new(format_args!("test/{:x}", selvedge_system::random::<u64>().unwrap()));
        let listener = Self::listen_local(&name).unwrap();
        [Self::connect_local(&name).unwrap(), listener.accept().unwrap()]
    }
}
