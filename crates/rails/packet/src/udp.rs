//! UDP. Runs of full packets cross the kernel as one, where it offers segmentation and receive offload.

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use libc::{c_int, cmsghdr, iovec, mmsghdr};
use rustix::net::sockopt;
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::Settings;
use selvedge_base::system::process::Descriptor;
use selvedge_wire::LinkId;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use crate::datagram::Recovery;
use crate::device::{Abilities, BATCH, Contact, Device, PACKET_MAX, Packet, Report};
use crate::pool::{Buffers, Pool};
use crate::table::Table;

/// What the kernel takes in one datagram, with room for the headers.
const DATAGRAM_MAX: usize = 65_000;
const RECEIVE_BATCH: usize = 8;
const RECEIVE_BUFFER: usize = 64 << 10;
/// The kernel lowers this to `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER: usize = 8 << 20;

/// A control message with one number: the size of the segments of a datagram.
#[derive(Clone, Copy)]
#[repr(C)]
struct Segments<T> {
    head: cmsghdr,
    size: T,
}

pub(crate) struct Udp {
    socket: Descriptor,
    local: SocketAddr,
    peers: Table<SocketAddr>,
    buffers: Buffers,
    segmenting: bool,
}

impl Udp {
    pub fn new(settings: &Settings) -> Result<Self> {
        let failed = Error::system("opening a UDP socket");
        let open = |ip| Descriptor::open(|| bind(ip, settings).map(Into::into));
        let descriptor =
            open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into())).map_err(&failed)?;
        let socket = SockRef::from(&descriptor);
        let local = socket.local_addr().map_err(&failed)?.as_socket().ok_or(Error::Invalid("no IP address"))?;
        let _ = (socket.set_recv_buffer_size(SOCKET_BUFFER), socket.set_send_buffer_size(SOCKET_BUFFER));
        set_option(&socket, libc::UDP_GRO, 1);
        let segmenting = set_option(&socket, libc::UDP_SEGMENT, 0);
        let buffers = Buffers::new(RECEIVE_BATCH, RECEIVE_BUFFER, None)?;
        Ok(Self { socket: descriptor, local, peers: Table::default(), buffers, segmenting })
    }

    /// How many packets at the start of `packets` can leave as one datagram: all but the last must be equally long.
    fn run(&self, packets: &[Packet]) -> usize {
        if !self.segmenting {
            return 1;
        }
        let size = packets[0].len;
        let equal = packets.iter().take_while(|packet| packet.len == size).count();
        let shorter = packets.get(equal).is_some_and(|packet| packet.len < size);
        (equal + usize::from(shorter)).min(DATAGRAM_MAX / size as usize)
    }

    fn send_many(&mut self, to: &SockAddr, packets: &[Packet], pool: &mut Pool) {
        // SAFETY: zeros are valid for these C structs.
        let (mut pieces, mut controls, mut messages): ([iovec; BATCH], [Segments<u16>; BATCH], [mmsghdr; BATCH]) =
            unsafe { zeroed() };
        for (piece, packet) in pieces.iter_mut().zip(packets) {
            let start = ptr::with_exposed_provenance_mut(pool.span(packet.slot, packet.len).address as usize);
            *piece = iovec { iov_base: start, iov_len: packet.len as usize };
        }
        let (pieces, mut first, mut count) = (pieces.as_mut_ptr(), 0, 0);
        for (message, control) in messages.iter_mut().zip(&mut controls) {
            let Some(packet) = packets.get(first) else { break };
            let (message, run) = (&mut message.msg_hdr, self.run(&packets[first..]));
            (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
            (message.msg_iov, message.msg_iovlen) = (pieces.wrapping_add(first), run as _);
            if run > 1 {
                (control.head.cmsg_level, control.head.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
                (control.head.cmsg_len, control.size) = ((size_of::<cmsghdr>() + 2) as _, packet.len as u16);
                (message.msg_controllen, message.msg_control) =
                    (size_of_val(control) as _, ptr::from_mut(control).cast());
            }
            (first, count) = (first + run, count + 1);
        }
        let mut rest = &mut messages[..count];
        while !rest.is_empty() {
            // SAFETY: the messages point at live addresses, pieces and controls.
            let sent =
                unsafe { libc::sendmmsg(self.socket.as_fd().as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0) };
            if sent < 0 && rest[0].msg_hdr.msg_iovlen > 1 {
                let error = io::Error::last_os_error();
                if matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)) {
                    tracing::info!("UDP segmentation offload is off: {error}");
                    self.segmenting = false;
                }
            }
            rest = &mut rest[sent.max(1) as usize..];
        }
    }
}

impl Device for Udp {
    fn abilities(&self) -> Abilities {
        Abilities { recovery: Recovery::Peer, is_connected: false, packet: PACKET_MAX, burst: 1, read: 0, write: 0 }
    }

    fn open(&mut self, link: LinkId, mut peer: SocketAddr) -> Result<Contact> {
        peer.set_ip(peer.ip().to_canonical());
        let packet = longest_payload(peer).map_err(Error::system("finding the MTU of the route to the peer"))?;
        if let (IpAddr::V4(ip), true) = (peer.ip(), self.local.is_ipv6()) {
            peer.set_ip(ip.to_ipv6_mapped().into());
        }
        self.peers.insert(link, peer);
        Ok(Contact { queue: self.local.port().into(), packet: packet.min(PACKET_MAX) as u32, ..Contact::default() })
    }

    fn connect(&mut self, link: LinkId, contact: &Contact) -> Result<()> {
        let port = contact.queue.try_into().map_err(|_| Error::Malformed("a UDP port is out of range"))?;
        if let Some(peer) = self.peers.get_mut(link) {
            peer.set_port(port);
        }
        Ok(())
    }

    fn close(&mut self, link: LinkId, _: &mut Pool) {
        self.peers.remove(link);
    }

    fn room(&self, _: LinkId) -> usize {
        BATCH
    }

    /// A packet that the kernel refuses is lost like any other.
    fn send(&mut self, link: LinkId, packets: &[Packet], pool: &mut Pool) -> Result<()> {
        let Some(to) = self.peers.get_mut(link).map(|peer| SockAddr::from(*peer)) else { return Ok(()) };
        match packets {
            [only] => drop(SockRef::from(&self.socket).send_to(&pool.bytes(only.slot)[..only.len as usize], &to)),
            _ => self.send_many(&to, packets, pool),
        }
        Ok(())
    }

    fn poll(&mut self, _: &mut Pool, report: &mut dyn FnMut(Report)) -> bool {
        const N: usize = RECEIVE_BATCH;
        // SAFETY: zeros are valid for these C structs.
        let (mut pieces, mut controls, mut messages): ([iovec; N], [Segments<c_int>; N], [mmsghdr; N]) =
            unsafe { zeroed() };
        for (index, ((message, piece), control)) in messages.iter_mut().zip(&mut pieces).zip(&mut controls).enumerate()
        {
            *piece = iovec { iov_base: self.buffers.bytes(index).as_mut_ptr().cast(), iov_len: RECEIVE_BUFFER };
            let message = &mut message.msg_hdr;
            (message.msg_iov, message.msg_iovlen) = (piece, 1);
            (message.msg_controllen, message.msg_control) = (size_of_val(control) as _, ptr::from_mut(control).cast());
        }
        // SAFETY: the messages point at live pieces and controls.
        let count = unsafe {
            libc::recvmmsg(self.socket.as_fd().as_raw_fd(), messages.as_mut_ptr(), N as _, 0, ptr::null_mut())
        };
        for index in 0..count.max(0) as usize {
            let Segments { head, size } = controls[index];
            let merged = (head.cmsg_level, head.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO) && size > 0;
            let datagram = &self.buffers.bytes(index)[..messages[index].msg_len as usize];
            for packet in datagram.chunks(if merged { size as usize } else { RECEIVE_BUFFER }) {
                report(Report::Packet(packet));
            }
        }
        count > 0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}

fn bind(ip: IpAddr, settings: &Settings) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address((ip, 0).into()), Type::DGRAM.nonblocking(), None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    let mut ports = settings.port_range.clone().unwrap_or(0..=0);
    let bound = ports.any(|port| socket.bind(&SocketAddr::new(ip, port).into()).is_ok());
    if bound { Ok(socket) } else { Err(io::Error::last_os_error()) }
}

/// The longest payload that reaches `peer` unfragmented, as far as this host knows.
fn longest_payload(peer: SocketAddr) -> io::Result<usize> {
    let route = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    route.connect(&peer.into())?;
    let (mtu, headers) = if peer.is_ipv4() { (sockopt::ip_mtu(&route)?, 28) } else { (sockopt::ipv6_mtu(&route)?, 48) };
    Ok(mtu.saturating_sub(headers) as usize)
}

/// Sets a UDP option, and says whether the kernel has it.
fn set_option(socket: &Socket, name: c_int, value: c_int) -> bool {
    let (value, len) = (ptr::from_ref(&value).cast(), size_of::<c_int>() as _);
    // SAFETY: the value is a live `int`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, name, value, len) == 0 }
}
