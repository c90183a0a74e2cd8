//! What `fi_getinfo` advertises, and so what the objects must honour.

use crate::abi::*;
use selvedge_worker::{CONNECT_DATA_MAX, INJECT_MAX, SHORT_READ};

/// Our own version, as `prov_version` holds it.
pub const VERSION: u32 = api_version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));
/// The most bytes in an injected message, write or atomic.
pub const INJECT_SIZE: usize = INJECT_MAX;
/// The longest transfer on a reliable endpoint.
pub const MAX_MSG_SIZE: usize = isize::MAX as usize;
/// The longest transfer on a datagram endpoint.
pub const MAX_DGRAM_SIZE: usize = 64 << 10;
/// The longest read whose bytes a later write cannot change.
pub const MAX_ORDER_WAR_SIZE: usize = SHORT_READ;
/// The parts of a local vector. `fi_ubertest` miscounts the bytes of a vector with six.
pub const IOV_LIMIT: usize = 4;
/// The parts of a remote vector.
pub const RMA_IOV_LIMIT: usize = 4;
/// The parts of a memory region.
pub const MR_IOV_LIMIT: usize = 4;
/// The bytes of a region's key.
pub const MR_KEY_SIZE: usize = 8;
/// The bytes of remote CQ data.
pub const CQ_DATA_SIZE: usize = 8;
/// The bytes of data in a connection request, or in its answer.
pub const CM_DATA_SIZE: usize = CONNECT_DATA_MAX;
/// The bytes of `err_data` in an error entry.
pub const MAX_ERR_DATA: usize = CM_DATA_SIZE;
/// The bytes of an `auth_key`.
pub const MAX_AUTH_KEY_SIZE: usize = 256;
/// The transmit contexts, and the receive contexts, of a scalable endpoint.
pub const MAX_CONTEXTS: usize = 64;
/// The depth of a transmit or receive queue, unless the caller asks for more.
pub const QUEUE_SIZE: usize = 1024;
/// The deepest queue that a caller may ask for. Queues grow, so this is only a bound on the number reported.
pub const MAX_QUEUE_SIZE: usize = 1 << 24;
/// The endpoints, queues, counters or regions of a domain. Only memory and descriptors limit them.
pub const MAX_OBJECTS: usize = 1 << 24;

/// The capabilities that concern a transmit context.
pub const TX_CAPS: u64 = OPERATIONS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_TRIGGER | FI_NAMED_RX_CTX | FI_HMEM;
/// The capabilities that concern a receive context.
pub const RX_CAPS: u64 = OPERATIONS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_TAGGED_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_TAGGED_MULTI_RECV
    | FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_TRIGGER
    | FI_HMEM;
/// The capabilities that concern a domain.
pub const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID;
/// The four families of calls.
pub const OPERATIONS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;

/// The flags that a transmit context takes as its defaults.
pub const TX_OP_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that a receive context takes as its defaults.
pub const RX_OP_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The capabilities of a type of endpoint. `FI_HMEM` also needs a driver.
pub const fn caps(endpoint_type: u32) -> u64 {
    const ALL: u64 = TX_CAPS | RX_CAPS | DOMAIN_CAPS;
    const OF_ADDRESS_VECTORS: u64 = FI_SOURCE_ERR | FI_SHARED_AV | FI_AV_USER_ID | FI_NAMED_RX_CTX;
    match endpoint_type {
        FI_EP_RDM | FI_EP_DGRAM => ALL,
        FI_EP_MSG => ALL & !OF_ADDRESS_VECTORS,
        _ => 0,
    }
}

/// The longest transfer on a type of endpoint.
pub const fn max_msg_size(endpoint_type: u32) -> usize {
    if endpoint_type == FI_EP_DGRAM { MAX_DGRAM_SIZE } else { MAX_MSG_SIZE }
}

const fn number(text: &str) -> u32 {
    match u32::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}
