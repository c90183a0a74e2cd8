//! Status codes.

/// A packed enumeration: one byte.
pub type ucs_status_t = i8;
/// Null for "done", a status code in the highest addresses, or a request.
pub type ucs_status_ptr_t = *mut std::ffi::c_void;

selvedge_abi_check::constants! {
    STATUSES: ucs_status_t {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_NO_MESSAGE = -1,
        UCS_ERR_NO_RESOURCE = -2,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_NOT_IMPLEMENTED = -8,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_PROGRESS = -10,
        UCS_ERR_BUFFER_TOO_SMALL = -11,
        UCS_ERR_NO_ELEM = -12,
        UCS_ERR_SOME_CONNECTS_FAILED = -13,
        UCS_ERR_NO_DEVICE = -14,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_SHMEM_SEGMENT = -17,
        UCS_ERR_ALREADY_EXISTS = -18,
        UCS_ERR_OUT_OF_RANGE = -19,
        UCS_ERR_TIMED_OUT = -20,
        UCS_ERR_EXCEEDS_LIMIT = -21,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_ENDPOINT_TIMEOUT = -80,
        UCS_ERR_LAST = -100,
    }
}
