//! Remote keys.

use std::ptr::NonNull;

use selvedge_endpoint::lending::{self, Loan, Pages};
use selvedge_endpoint::{PeerId, Remote};
use selvedge_settings::Path;
use selvedge_ucp_abi::*;

use crate::endpoint::Endpoint;
use crate::export::{Out, Record};
use crate::fault::{Fault, Result, Status, invalid, unsupported};
use crate::memory::Memory;
use crate::packed::{self, Form};

/// Four words: the region's key, its address, its length, and its lender or zero.
const KEY: Form<32> = Form {
    mark: *b"\xEFSvK",
    status: UCS_ERR_INVALID_PARAM,
    foreign: "the key is not Selvedge's: the peer may be running UCX itself",
    damaged: "the key is cut off or damaged",
};

/// `ucp_rkey_t`.
pub struct Rkey {
    key: u64,
    start: u64,
    len: u64,
    /// The region itself, if a local peer allocated it.
    mapped: Option<Pages>,
    peer: PeerId,
}

impl Rkey {
    fn unpack(ep: &Endpoint, body: [u8; 32]) -> Result<Self> {
        let [key, start, len, lender] = std::array::from_fn(|word| u64::from_le_bytes(body.as_chunks().0[word]));
        let worker = ep.worker();
        let mapped = (lender != 0 && worker.settings.transports.contains(Path::Shm)).then(|| {
            let refused = |error: &std::io::Error| match error.raw_os_error() {
                // The owner is on another host, or has unmapped the memory.
                Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::ENOKEY) => {}
                _ => selvedge_settings::fault!(
                    "a local peer's memory at {start:#x} is not mapped, and goes by messages: {error}"
                ),
            };
            lending::borrow(lender, key, len as usize).inspect_err(refused).ok()
        });
        let rkey = Self { key, start, len, mapped: mapped.flatten(), peer: ep.channel.peer };
        if rkey.mapped.is_some() {
            // Loads and stores do not notice a peer's death, but a link does.
            let _held = worker.hold();
            worker.engine.enter()?.dial(ep.channel.peer);
        }
        Ok(rkey)
    }

    #[inline(always)]
    fn offset(&self, address: u64, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.start);
        (offset <= self.len && len as u64 <= self.len - offset).then_some(offset as usize)
    }

    /// The range as the engine names it. The target checks it too, but a put would not hear of that before a flush.
    #[inline(always)]
    pub fn remote(&self, address: u64, len: usize) -> Result<Remote> {
        match self.offset(address, len) {
            Some(_) => Ok(Remote { key: self.key, address, context: 0 }),
            None => Err(Fault::Call(UCS_ERR_OUT_OF_RANGE, "the range lies outside the key's memory")),
        }
    }

    /// Where the range is mapped, if `ep` may touch it directly now.
    #[inline(always)]
    pub fn direct(&self, ep: &Endpoint, address: u64, len: usize) -> Option<*mut u8> {
        let pages = self
            .mapped
            .as_ref()
            .filter(|_| ep.peer.allows_direct_access(ep.worker()) || ep.peer.catch_up(ep.worker()))?;
        Some(pages.start.as_ptr().wrapping_add(self.offset(address, len)?))
    }
}

/// Packs the key of `memory` into a buffer that the caller releases.
pub fn pack(memory: &Memory, buffer: Out<Opaque>, size: Out<usize>) -> Result<Status> {
    let lender = memory.loan.as_ref().map_or(0, Loan::lender);
    let words = [memory.key, memory.extent.start as u64, memory.extent.len as u64, lender].map(u64::to_le_bytes);
    buffer.set(KEY.pack(&std::array::from_fn(|at| words.as_flattened()[at]))?);
    size.set(KEY.size());
    Ok(UCS_OK)
}

exports! {
    fn ucp_memh_pack(
        memh: &Memory,
        params: Record<ucp_memh_pack_params_t>,
        buffer_p: Out<Opaque>,
        buffer_size_p: Out<usize>,
    ) -> Status {
        if given!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
            return Err(unsupported("exported memory handles are not supported"));
        }
        pack(memh, buffer_p, buffer_size_p)
    }

    fn ucp_memh_buffer_release(buffer: Opaque, _params: Opaque) {
        // SAFETY: the caller gives back what it was given.
        unsafe { packed::release(buffer) };
        Ok(())
    }

    fn ucp_ep_rkey_unpack(ep: &Endpoint, rkey_buffer: NonNull<u8>, rkey_p: Out<Box<Rkey>>) -> Status {
        // SAFETY: the argument is a packed key, ours or UCX's.
        let body = unsafe { KEY.unpack(rkey_buffer) }?;
        rkey_p.set(Box::new(Rkey::unpack(ep, body)?));
        Ok(UCS_OK)
    }

    fn ucp_rkey_ptr(rkey: &Rkey, raddr: u64, addr_p: Out<*mut u8>) -> Status {
        // Callers ask in order to find out, so this is not a fault to log.
        let Some(pages) = &rkey.mapped else { return Ok(UCS_ERR_UNREACHABLE) };
        let outside = Fault::Call(UCS_ERR_INVALID_ADDR, "the address lies outside the key's memory");
        addr_p.set(pages.start.as_ptr().wrapping_add(rkey.offset(raddr, 1).ok_or(outside)?));
        Ok(UCS_OK)
    }

    fn ucp_rkey_compare(
        _worker: Opaque,
        rkey1: &Rkey,
        rkey2: &Rkey,
        params: Record<ucp_rkey_compare_params_t>,
        result: Out<i32>,
    ) -> Status {
        if params.has(u64::MAX) {
            return Err(invalid("`field_mask` is not zero"));
        }
        result.set((rkey1.peer, rkey1.key).cmp(&(rkey2.peer, rkey2.key)) as i32);
        Ok(UCS_OK)
    }

    fn ucp_rkey_destroy(rkey: Box<Rkey>) {
        drop(rkey);
        Ok(())
    }
}
