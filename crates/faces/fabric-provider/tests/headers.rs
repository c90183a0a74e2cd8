//! Compares every declaration with libfabric's own headers.

use selvedge_abi_check::Check;
use selvedge_fabric_provider::abi::*;

/// What libfabric 1.22, the newest that is packaged with headers, lacks or has in a shorter form.
#[rustfmt::skip]
const AFTER_1_22: &[&str] = &[
    "FI_MAJOR_VERSION", "FI_MINOR_VERSION", "FI_BFLOAT16", "FI_DIFF", "FI_EFIREWALLADDR", "FI_EPROTO",
    "FI_EXACT_DIRECTED_RECV", "FI_FIREWALL_ADDR", "FI_FLOAT16", "FI_FLOAT8_E4M3", "FI_FLOAT8_E5M2", "FI_GET_FD",
    "FI_MR_SINGLE_USE", "FI_OPT_FIREWALL_ADDR", "FI_PROTO_LNX", "FI_PROTO_LPP", "FI_RESCAN", "FI_SOCKADDR_IP",
    "FI_TAGGED_DIRECTED_RECV", "FI_TAGGED_MULTI_RECV", "FI_TAG_BITS", "FI_TAG_CCL", "FI_TAG_MAX_FORMAT", "FI_TAG_MPI",
    "FI_TYPE_CQ_WAIT_COND", "FI_TYPE_WAIT_OBJ", "max_cntr_value", "max_err_cntr_value", "max_group_id", "base_mr",
    "sub_mr_cnt", "sizeof(struct fi_domain_attr)", "sizeof(struct fi_mr_attr)", "sizeof(struct fi_mr_modify)",
    "sizeof(((struct fi_mr_modify *)0)->attr)",
];

#[test]
fn declarations_match_the_headers() {
    let headers = ["rdma/fi_ext.h", "rdma/providers/fi_log.h", "rdma/fi_collective.h", "rdma/fi_trigger.h"];
    let Some(mut check) = Check::against(&headers) else { return };
    check.only_if("FI_MAJOR_VERSION == 2 && FI_MINOR_VERSION == 6", AFTER_1_22);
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
