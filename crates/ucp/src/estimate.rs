//! Estimates of how long a transfer takes.

use selvedge_ucp_abi::*;

use crate::fault::{Status, unsupported};

exports! {
    fn ucp_ep_evaluate_perf(_ep: Opaque, _param: Opaque, _attr: Opaque) -> Status {
        Err(unsupported("there is no model to estimate times with"))
    }
}
