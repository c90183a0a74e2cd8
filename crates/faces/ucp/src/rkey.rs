//! Remote keys.

use std::ptr::NonNull;

use crate::abi::*;
use selvedge_base::settings::Path;
use selvedge_domain::{Mapping, RemoteKey};
use selvedge_worker::{PeerId, Remote};

use crate::endpoint::Endpoint;
use crate::export::{Out, Record};
use crate::fault::{Fault, Result, Status, invalid, unsupported};
use crate::memory::Memory;
use crate::packed::{self, Form};

pub const KEY: Form<32> = Form {
    mark: *b"\xEFSvK",
    status: UCS_ERR_INVALID_PARAM,
    foreign: "the key is not Selvedge's: the peer may be running UCX itself",
    damaged: "the key is cut off or damaged",
};

/// `ucp_rkey_t`.
pub struct Rkey {
    key: RemoteKey,
    /// The region itself, if a local peer allocated it.
    mapped: Option<Mapping>,
    peer: PeerId,
}

impl Rkey {
    fn unpack(ep: &Endpoint, body: [u8; 32]) -> Result<Self> {
        let (key, worker) = (RemoteKey::from_bytes(body), ep.worker());
        let mapped = worker.settings.transports.contains(Path::Shm).then(|| key.map()).flatten();
        let rkey = Self { key, mapped, peer: ep.channel.peer };
        if rkey.mapped.is_some() {
            // Loads and stores do not notice a peer's death, but a link does.
            let _held = worker.hold();
            worker.engine.enter()?.dial(ep.channel.peer);
        }
        Ok(rkey)
    }

    /// The range as the engine names it. The target checks it too, but a put would not hear of that before a flush.
    #[inline(always)]
    pub fn remote(&self, address: u64, len: usize) -> Result<Remote> {
        match self.key.offset(address, len) {
            Some(_) => Ok(Remote { key: self.key.key, address, context: 0 }),
            None => Err(Fault::Call(UCS_ERR_OUT_OF_RANGE, "the range lies outside the key's memory")),
        }
    }

    /// Where the range is mapped, if `ep` may touch it directly now.
    #[inline(always)]
    pub fn direct(&self, ep: &Endpoint, address: u64, len: usize) -> Option<*mut u8> {
        let is_allowed =
            self.is_mapped() && (ep.peer.allows_direct_access(ep.worker()) || ep.peer.catch_up(ep.worker()));
        self.mapped_at(address, len).filter(|_| is_allowed)
    }

    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.mapped.is_some()
    }

    /// Where the range is mapped.
    #[inline(always)]
    pub fn mapped_at(&self, address: u64, len: usize) -> Option<*mut u8> {
        Some(self.mapped.as_ref()?.at(self.key.offset(address, len)?))
    }
}

/// Packs the key of `memory` into a buffer that the caller releases.
pub fn pack(memory: &Memory, buffer: Out<Opaque>, size: Out<usize>) -> Result<Status> {
    buffer.set(KEY.pack(&memory.remote_key().to_bytes())?);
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
        addr_p.set(pages.at(rkey.key.offset(raddr, 1).ok_or(outside)?));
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
        result.set((rkey1.peer, rkey1.key.key).cmp(&(rkey2.peer, rkey2.key.key)) as i32);
        Ok(UCS_OK)
    }

    fn ucp_rkey_destroy(rkey: Box<Rkey>) {
        drop(rkey);
        Ok(())
    }
}
