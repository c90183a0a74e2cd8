//! The binary interface of UCX 1.22's `libucp`, under its C names. A test compares it with the real headers.

#![allow(non_camel_case_types)]

mod flags;
mod records;
mod status;

pub use flags::*;
pub use records::*;
pub use status::*;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn declarations_agree_with_the_headers() {
        let Some(mut check) = selvedge_abi_check::Check::against(&["ucp/api/ucp.h"]) else { return };
        check.value("sizeof(ucs_status_t)", size_of::<ucs_status_t>() as i128).constants(STATUSES);
        check.constants(FIELDS).constants(WIDE_FLAGS).constants(OPERATION_FIELDS).constants(FLAGS).constants(CHOICES);
        check.constants(LIMITS).structs(RECORDS).run();
    }
}
