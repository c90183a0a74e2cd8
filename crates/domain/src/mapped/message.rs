//! What an importer and an exporter send each other: two words and a descriptor.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use zerocopy::IntoBytes;

pub type Words = [u64; 2];

/// It never blocks.
pub fn send(socket: impl AsFd, words: Words, file: BorrowedFd) -> Result<()> {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(words.as_bytes())], &mut control, flags).map(drop)
}

/// The next message, or nothing if it has another form.
pub fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Option<(Words, OwnedFd)>> {
    let (mut words, mut space) = ([0; 2], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(words.as_mut_bytes())];
    let whole = net::recvmsg(socket, parts, &mut control, flags | RecvFlags::CMSG_CLOEXEC)?.bytes == size_of::<Words>();
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(file.filter(|_| whole).map(|file| (words, file)))
}

/// Repeats `call` until the socket is ready for it. A socket's own timeout would start again after each signal.
pub fn patiently<T>(socket: &OwnedFd, ready: PollFlags, deadline: Instant, call: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => {}
            result => return result,
        }
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Errno::TIMEDOUT)?;
        _ = rustix::event::poll(&mut [PollFd::new(socket, ready)], left.try_into().ok().as_ref());
    }
}
