//! The interface for operations that a GPU starts, which we refuse. A program may have UCX's own `libucp` loaded beside
//! us under another name. If these were missing, it would take our handles for its own.

use crate::abi::*;

use crate::fault::{Result, Status, unsupported};

fn refuse<T>() -> Result<T> {
    Err(unsupported("operations that a GPU starts are not supported"))
}

exports! {
    // UCX calls these two as it is loaded and unloaded. There is nothing to set up.
    fn ucp_device_init() {
        Ok(())
    }

    fn ucp_device_cleanup() {
        Ok(())
    }

    fn ucp_device_local_mem_list_create(_params: Opaque, _mem_list_h: Opaque) -> Status {
        refuse()
    }

    fn ucp_device_remote_mem_list_create(_params: Opaque, _mem_list_h: Opaque) -> Status {
        refuse()
    }

    fn ucp_device_get_mem_list_length(_mem_list_h: Opaque) -> u32 {
        refuse()
    }

    fn ucp_device_mem_list_release(_mem_list_h: Opaque) {
        refuse()
    }

    fn ucp_device_counter_init(_worker: Opaque, _params: Opaque, _counter_ptr: Opaque) -> Status {
        refuse()
    }

    fn ucp_device_counter_read(_worker: Opaque, _params: Opaque, _counter_ptr: Opaque) -> u64 {
        refuse()
    }
}
