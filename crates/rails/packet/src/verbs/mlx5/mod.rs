//! Reaches a ConnectX NIC's queues directly, in the formats of `infiniband/mlx5dv.h`.
//!
//! The provider still makes, connects and destroys them. `mlx5dv_init_obj` then tells where they lie.

mod barrier;
mod completions;
mod receives;
mod sends;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use selvedge_base::error::{Error, Result};

use super::abi::*;
use super::domain::Domain;
use super::library::Mlx5dv;
use super::owned::{Owned, check};
use super::pair::QueuePair;
use super::rings::QueueAccess;
use crate::memory::Span;
use completions::Completions;
use receives::Receives;
use sends::Sends;

/// With these, the provider has the NIC demand a checksum in every request.
const SIGNATURES: [&str; 2] = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"];
const UNKNOWN_LAYOUT: Error = Error::Device("libmlx5 has laid a queue out in an unknown way");

/// The provider shares doorbell registers under a lock that we cannot take. A thread domain has one to itself.
pub(super) struct Mlx5 {
    parent: Owned<ibv_pd>,
    _thread_domain: Owned<ibv_td>,
    /// Which half of that register the next doorbell goes to.
    half: Arc<AtomicUsize>,
    library: Mlx5dv,
}

impl Mlx5 {
    /// # Safety
    /// The object of this `kind` must be open, with room for the answer.
    unsafe fn locate(&self, mut object: mlx5dv_obj, kind: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { (self.library.mlx5dv_init_obj)(&mut object, kind.into()) }, "finding a queue's memory")
    }
}

impl QueueAccess for Mlx5 {
    type Sends = Sends;
    type Receives = Receives;
    type Completions = Completions;

    fn open(domain: &Domain) -> Result<Self> {
        let library = domain.context.mlx5.ok_or(Error::Device("this is not an mlx5 device"))?;
        if SIGNATURES.iter().any(|name| std::env::var_os(name).is_some()) {
            return Err(Error::Device(
                "the mlx5 path signs no requests: unset MLX5_QP_SIGNATURE and MLX5_SRQ_SIGNATURE",
            ));
        }
        let (context, extended) = (domain.context.get(), domain.context.extended());
        let calls = extended.and_then(|it| Some((it.alloc_td?, it.dealloc_td?, it.alloc_parent_domain?)));
        let (alloc_td, dealloc_td, alloc_parent) = calls.ok_or(Error::Device("libmlx5 has no thread domains"))?;
        // SAFETY: the context and the domain are open, and outlive both objects.
        unsafe {
            let thread_domain = Owned::new(alloc_td(context, &mut 0), dealloc_td, "taking a doorbell register")?;
            let mut wanted =
                ibv_parent_domain_init_attr { pd: domain.pd(), td: thread_domain.get(), ..Default::default() };
            let parent =
                Owned::new(alloc_parent(context, &mut wanted), domain.verbs().ibv_dealloc_pd, "making a domain")?;
            Ok(Self { parent, _thread_domain: thread_domain, half: Arc::default(), library })
        }
    }

    fn pd(&self, _: &Domain) -> *mut ibv_pd {
        self.parent.get()
    }

    unsafe fn sends(&self, pair: &QueuePair, depth: usize) -> Result<Sends> {
        let mut layout = mlx5dv_qp::default();
        // SAFETY: the caller's promise.
        unsafe {
            self.locate(mlx5dv_obj { qp: pair.get(), qp_out: &mut layout, ..Default::default() }, MLX5DV_OBJ_QP)?;
            Sends::new(&layout, pair, depth, self.half.clone()).ok_or(UNKNOWN_LAYOUT)
        }
    }

    unsafe fn receives(&self, srq: *mut ibv_srq) -> Result<Receives> {
        let mut layout = mlx5dv_srq::default();
        // SAFETY: the caller's promise.
        unsafe {
            self.locate(mlx5dv_obj { srq, srq_out: &mut layout, ..Default::default() }, MLX5DV_OBJ_SRQ)?;
            Receives::new(&layout).ok_or(UNKNOWN_LAYOUT)
        }
    }

    unsafe fn completions(&self, cq: *mut ibv_cq) -> Result<Completions> {
        let mut layout = mlx5dv_cq::default();
        // SAFETY: the caller's promise.
        unsafe {
            self.locate(mlx5dv_obj { cq, cq_out: &mut layout, ..Default::default() }, MLX5DV_OBJ_CQ)?;
            Completions::new(&layout).ok_or(UNKNOWN_LAYOUT)
        }
    }
}

impl From<Span> for mlx5_wqe_data_seg {
    #[inline]
    fn from(span: Span) -> Self {
        Self { byte_count: span.len.to_be(), lkey: span.key.to_be(), addr: span.address.to_be() }
    }
}
