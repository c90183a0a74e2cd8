//! Compares every declaration with libfabric's own headers.

use selvedge_abi_check::Check;
use selvedge_fabric_abi::*;

#[test]
fn declarations_match_the_headers() {
    let headers = ["rdma/fi_ext.h", "rdma/providers/fi_log.h", "rdma/fi_collective.h", "rdma/fi_trigger.h"];
    let Some(mut check) = Check::against(&headers) else { return };
    macro_rules! constants {
        ($($table:ident)*) => { $(check.constants($table);)* };
    }
    constants! {
        OPERATION_FLAGS POSTING_FLAGS CAPABILITY_FLAGS MATCHING_FLAGS CALL_FLAGS MODE_FLAGS ORDER_FLAGS MR_MODE_FLAGS
        VERSIONS SPECIAL_VALUES SPECIAL_SIZES ADDRESS_FORMATS AV_TYPES PROGRESS_MODELS THREADING_MODELS
        RESOURCE_MODELS ENDPOINT_TYPES PROTOCOLS TRAFFIC_CLASSES CLASSES CONTROL_COMMANDS PRINTABLE_TYPES
        PARAMETER_TYPES MEMORY_INTERFACES DATATYPES ATOMIC_OPS COLLECTIVE_OPS WAIT_OBJECTS EVENTS CQ_FORMATS
        CQ_CONDITIONS COUNTER_EVENTS OPTION_LEVELS OPTIONS PEER_TO_PEER_CHOICES TRIGGER_EVENTS DEFERRED_OPS
        LOG_SUBSYSTEMS LOG_LEVELS SYSTEM_ERRORS FABRIC_ERRORS
    }
    check.structs(RECORDS).structs(OBJECTS).structs(TABLES).run();
}
