//! Copies that the kernel makes between two processes. It checks every address, so a bad one is an error.

use crate::error::{Error, Result};
use rustix::param::page_size;

fn ranges<const N: usize>(parts: [(*mut u8, usize, u64); N]) -> [[libc::iovec; N]; 2] {
    [
        parts.map(|(start, iov_len, _)| libc::iovec { iov_base: start.cast(), iov_len }),
        parts.map(|(_, iov_len, address)| libc::iovec { iov_base: address as _, iov_len }),
    ]
}

fn outcome(copied: isize, ranges: &[libc::iovec]) -> Result<()> {
    match usize::try_from(copied) {
        Err(_) => Err(Error::system("copying directly")(std::io::Error::last_os_error())),
        Ok(copied) if copied == ranges.iter().map(|range| range.iov_len).sum() => Ok(()),
        Ok(_) => Err(Error::System("copying directly", libc::EFAULT)),
    }
}

/// Fills each slice from its address in process `pid`, in order, and all from the same program.
pub fn read<const N: usize>(pid: u32, parts: [(&mut [u8], u64); N]) -> Result<()> {
    let [ours, theirs] = ranges(parts.map(|(to, from)| (to.as_mut_ptr(), to.len(), from)));
    // SAFETY: the kernel writes only the slices.
    outcome(unsafe { libc::process_vm_readv(pid as _, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0) }, &ours)
}

/// Writes each slice to its address in process `pid`, in order, up to the first that fails.
///
/// # Safety
/// The process must have set the ranges aside for that.
pub unsafe fn write<const N: usize>(pid: u32, parts: [(&[u8], u64); N]) -> Result<()> {
    let [ours, theirs] = ranges(parts.map(|(from, to)| (from.as_ptr().cast_mut(), from.len(), to)));
    // SAFETY: the kernel only reads the slices.
    outcome(unsafe { libc::process_vm_writev(pid as _, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0) }, &ours)
}

/// The offset of one byte in each page of `bytes`.
fn samples(bytes: &[u8]) -> impl Iterator<Item = usize> + use<> {
    (0..bytes.len()).step_by(page_size()).chain(bytes.len().checked_sub(1))
}

fn is_fault(result: Result<()>) -> bool {
    matches!(result, Err(Error::System(_, libc::EFAULT)))
}

/// Whether reading `bytes` would raise a signal.
#[cold]
pub fn faults_on_read(bytes: &[u8]) -> bool {
    let mut sink = 0u8;
    let sink = (&raw mut sink).expose_provenance() as u64;
    // SAFETY: the sink is ours.
    samples(bytes).any(|at| is_fault(unsafe { write(std::process::id(), [(&bytes[at..=at], sink)]) }))
}

/// Whether writing `bytes` would raise a signal. It spoils some of them.
#[cold]
pub fn faults_on_write(bytes: &mut [u8]) -> bool {
    let source = 0u8;
    let source = (&raw const source).expose_provenance() as u64;
    samples(bytes).any(|at| is_fault(read(std::process::id(), [(&mut bytes[at..=at], source)])))
}
