//! The packed forms of addresses and keys. Callers pass them back without a length, so each carries a mark that tells
//! it from UCX's own, and a checksum that tells whether all of it is there.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::abi::*;
use selvedge_base::error::Error;

use crate::fault::{Fault, Result, Status};

const MARK_LEN: usize = 4;
const SUM_LEN: usize = 4;

/// A form with a body of `N` bytes.
pub struct Form<const N: usize> {
    pub mark: [u8; MARK_LEN],
    pub status: Status,
    pub foreign: &'static str,
    pub damaged: &'static str,
}

impl<const N: usize> Form<N> {
    pub const fn size(&self) -> usize {
        MARK_LEN + N + SUM_LEN
    }

    /// Packs `body` into memory that [`release`] takes back.
    pub fn pack(&self, body: &[u8; N]) -> Result<Opaque> {
        let packed = [&self.mark[..], body, &checksum(body)].concat();
        // SAFETY: `malloc` has no conditions.
        let copy = NonNull::new(unsafe { libc::malloc(packed.len()) }).ok_or(Error::OutOfMemory)?;
        // SAFETY: the allocation has room for the bytes.
        unsafe { copy.cast::<u8>().as_ptr().copy_from_nonoverlapping(packed.as_ptr(), packed.len()) };
        Ok(copy.as_ptr())
    }

    /// # Safety
    /// `packed` must be readable as far as it agrees with the mark, and for the form's size if it has the mark.
    pub unsafe fn unpack(&self, packed: NonNull<u8>) -> Result<[u8; N]> {
        // SAFETY: the comparison stops at the first byte that differs.
        if (0..MARK_LEN).any(|at| unsafe { packed.add(at).read() } != self.mark[at]) {
            return Err(Fault::Call(self.status, self.foreign));
        }
        // SAFETY: it has the mark.
        let (body, sum): ([u8; N], [u8; SUM_LEN]) =
            unsafe { (packed.add(MARK_LEN).cast().read(), packed.add(MARK_LEN + N).cast().read()) };
        if checksum(&body) == sum { Ok(body) } else { Err(Fault::Call(self.status, self.damaged)) }
    }
}

/// # Safety
/// `packed` must be null or come from [`Form::pack`], and not be used again.
pub unsafe fn release(packed: *mut c_void) {
    // SAFETY: it came from `malloc`.
    unsafe { libc::free(packed) }
}

/// FNV-1a. The last byte is never zero, so a form that lost only its end to zeros fails too.
fn checksum<const N: usize>(body: &[u8; N]) -> [u8; SUM_LEN] {
    let sum = body.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    (sum | 1).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: Form<8> =
        Form { mark: *b"test", status: UCS_ERR_INVALID_PARAM, foreign: "foreign", damaged: "damaged" };

    fn unpack(bytes: &[u8]) -> Result<[u8; 8]> {
        // SAFETY: each test passes a whole form, or bytes that differ from the mark.
        unsafe { FORM.unpack(NonNull::from(bytes).cast()) }
    }

    #[test]
    fn only_the_whole_form_is_taken() {
        let packed = FORM.pack(b"selvedge").unwrap();
        // SAFETY: the form has this size.
        let whole = unsafe { std::slice::from_raw_parts(packed.cast::<u8>(), FORM.size()) }.to_vec();
        // SAFETY: it came from `pack`.
        unsafe { release(packed) };
        assert_eq!(unpack(&whole).unwrap(), *b"selvedge");
        assert_eq!(unpack(b"x").unwrap_err().to_string(), "foreign");
        for at in MARK_LEN..whole.len() {
            let mut cut = whole.clone();
            cut[at..].fill(0);
            assert_eq!(unpack(&cut).unwrap_err().to_string(), "damaged");
        }
    }
}
