//! `fi_tostr`: names of values, and structs as YAML with the keys that scripts expect of `fi_info -v`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::fmt::Write as _;
use std::mem::offset_of;
use std::ptr;

use selvedge_fabric_provider::abi::*;
use selvedge_fabric_provider::discovery::address::{self, Format};
use selvedge_fabric_provider::discovery::names::{caps, flags, member};
use selvedge_fabric_provider::discovery::read_prefix;

use crate::{guard, text};

const INDENT: &str = "    ";
const BUFFER_LEN: usize = 8192;

/// `fi_tostr`. The text lasts until the thread's next call.
pub unsafe extern "C" fn tostr(data: *const c_void, datatype: u32) -> *mut c_char {
    // On the heap, since a large thread-local would weigh on every thread of the program.
    thread_local!(static BUFFER: Box<UnsafeCell<[c_char; BUFFER_LEN]>> = Box::new(UnsafeCell::new([0; BUFFER_LEN])));
    // Handlers that run at exit find the thread's own buffer gone.
    let spare = |_| Box::leak(Box::new([0; BUFFER_LEN])).as_mut_ptr();
    // SAFETY: the buffer has this length, and `data` is the caller's.
    unsafe { tostr_r(BUFFER.try_with(|buffer| buffer.get().cast()).unwrap_or_else(spare), BUFFER_LEN, data, datatype) }
}

/// `fi_tostr_r`. What does not fit is cut off.
pub unsafe extern "C" fn tostr_r(buffer: *mut c_char, len: usize, data: *const c_void, datatype: u32) -> *mut c_char {
    if buffer.is_null() || len == 0 || data.is_null() && datatype != FI_TYPE_VERSION {
        return ptr::null_mut();
    }
    // SAFETY: `data` has the type that `datatype` names, and `buffer` has `len` bytes.
    guard(ptr::null_mut(), || unsafe {
        let text = describe(data, datatype);
        let kept = text.len().min(len - 1);
        ptr::copy_nonoverlapping(text.as_ptr().cast(), buffer, kept);
        buffer.add(kept).write(0);
        buffer
    })
}

fn members(datatype: u32) -> Option<&'static [(&'static str, u32)]> {
    Some(match datatype {
        FI_TYPE_EP_TYPE => ENDPOINT_TYPES,
        FI_TYPE_ADDR_FORMAT => ADDRESS_FORMATS,
        FI_TYPE_THREADING => THREADING_MODELS,
        FI_TYPE_PROGRESS => PROGRESS_MODELS,
        FI_TYPE_AV_TYPE => AV_TYPES,
        FI_TYPE_ATOMIC_TYPE => DATATYPES,
        FI_TYPE_ATOMIC_OP => ATOMIC_OPS,
        FI_TYPE_EQ_EVENT => EVENTS,
        FI_TYPE_OP_TYPE => DEFERRED_OPS,
        FI_TYPE_COLLECTIVE_OP => COLLECTIVE_OPS,
        FI_TYPE_HMEM_IFACE => MEMORY_INTERFACES,
        FI_TYPE_CQ_FORMAT => CQ_FORMATS,
        FI_TYPE_CQ_WAIT_COND => CQ_CONDITIONS,
        FI_TYPE_WAIT_OBJ => WAIT_OBJECTS,
        _ => return None,
    })
}

/// Builds a YAML mapping from the fields of a struct. `field => function` prints a field through the function.
macro_rules! mapping {
    ($title:literal, $record:expr; $($field:ident $(=> $show:expr)?),* $(,)?) => {{
        let (record, mut yaml) = ($record, format!("{}:\n", $title));
        $(
            let value = record.$field;
            $(let value = $show(value);)?
            let _ = writeln!(yaml, "{INDENT}{}: {value}", stringify!($field).trim_start_matches("r#"));
        )*
        yaml
    }};
}

/// # Safety
/// `data` points to a value of the type that `datatype` names.
unsafe fn describe(data: *const c_void, datatype: u32) -> String {
    // SAFETY: the caller's promise. Of structs that have grown, only what we print is read.
    unsafe {
        if let Some(members) = members(datatype) {
            return member(*data.cast(), members).into();
        }
        let name = |at| self::name(at);
        let lower =
            |prefix, members| member(*data.cast::<u32>(), members).trim_start_matches::<&str>(prefix).to_lowercase();
        match datatype {
            FI_TYPE_VERSION => {
                format!("{FI_MAJOR_VERSION}.{FI_MINOR_VERSION}.0 (Selvedge {})", env!("CARGO_PKG_VERSION"))
            }
            FI_TYPE_PROTOCOL => protocol(*data.cast()).into(),
            FI_TYPE_LOG_LEVEL => lower("FI_LOG_", LOG_LEVELS),
            FI_TYPE_LOG_SUBSYS => lower("FI_LOG_", LOG_SUBSYSTEMS),
            FI_TYPE_CAPS => caps(*data.cast()),
            FI_TYPE_OP_FLAGS | FI_TYPE_CQ_EVENT_FLAGS => op_flags(*data.cast()),
            FI_TYPE_MSG_ORDER => flags(*data.cast(), &[ORDER_FLAGS]),
            FI_TYPE_MODE => flags(*data.cast(), &[MODE_FLAGS]),
            FI_TYPE_MR_MODE => mr_mode(*data.cast()),
            FI_TYPE_FID => format!("fid: {data:p}\n"),
            FI_TYPE_INFO => info(&*data.cast()),
            FI_TYPE_TX_ATTR => mapping!("fi_tx_attr", *data.cast::<fi_tx_attr>();
                caps => cap_list, mode => mode_list, op_flags => op_list, msg_order => order_list, inject_size, size,
                iov_limit, rma_iov_limit, tclass => hex),
            FI_TYPE_RX_ATTR => mapping!("fi_rx_attr", *data.cast::<fi_rx_attr>();
                caps => cap_list, mode => mode_list, op_flags => op_list, msg_order => order_list, size, iov_limit),
            FI_TYPE_EP_ATTR => mapping!("fi_ep_attr", *data.cast::<fi_ep_attr>();
                r#type => of(ENDPOINT_TYPES), protocol => protocol, protocol_version, max_msg_size, msg_prefix_size,
                max_order_raw_size, max_order_war_size, max_order_waw_size, mem_tag_format => hex,
                tx_ctx_cnt => contexts, rx_ctx_cnt => contexts, auth_key_size),
            FI_TYPE_DOMAIN_ATTR => mapping!("fi_domain_attr", *data.cast::<fi_domain_attr>();
                domain => pointer, name => name, threading => of(THREADING_MODELS),
                control_progress => of(PROGRESS_MODELS), data_progress => of(PROGRESS_MODELS),
                resource_mgmt => of(RESOURCE_MODELS), av_type => of(AV_TYPES), mr_mode => |bits| list(mr_mode(bits)),
                mr_key_size, cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx,
                max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt, mr_iov_limit, caps => cap_list, mode => mode_list,
                auth_key_size, max_err_data, mr_cnt, tclass => hex, max_ep_auth_key, max_group_id, max_cntr_value,
                max_err_cntr_value),
            FI_TYPE_FABRIC_ATTR => mapping!("fi_fabric_attr", *data.cast::<fi_fabric_attr>();
                name => name, prov_name => name, prov_version => version, api_version => version),
            FI_TYPE_AV_ATTR => mapping!("fi_av_attr", *data.cast::<fi_av_attr>();
                r#type => of(AV_TYPES), count, ep_per_node, name => |at: *const c_char| name(at.cast_mut()),
                flags => hex),
            FI_TYPE_CQ_ATTR => mapping!("fi_cq_attr", *data.cast::<fi_cq_attr>();
                size, flags => op_list, format => of(CQ_FORMATS), wait_obj => of(WAIT_OBJECTS), signaling_vector,
                wait_cond => of(CQ_CONDITIONS)),
            FI_TYPE_CNTR_ATTR => mapping!("fi_cntr_attr", *data.cast::<fi_cntr_attr>();
                events => of(COUNTER_EVENTS), wait_obj => of(WAIT_OBJECTS), flags => hex),
            FI_TYPE_MR_ATTR => {
                mapping!("fi_mr_attr", read_prefix::<fi_mr_attr>(data.cast(), offset_of!(fi_mr_attr, device));
                mr_iov => pointer, iov_count, access => cap_list, offset => hex, requested_key => hex,
                context => pointer, auth_key_size, iface => of(MEMORY_INTERFACES))
            }
            FI_TYPE_CQ_ERR_ENTRY => mapping!("fi_cq_err_entry",
                read_prefix::<fi_cq_err_entry>(data.cast(), offset_of!(fi_cq_err_entry, src_addr));
                op_context => pointer, flags => op_list, len, buf => pointer, data, tag => hex, olen, err, prov_errno,
                err_data => pointer, err_data_size),
            _ => "Unknown type".into(),
        }
    }
}

/// # Safety
/// The pointers in `info` are null or valid.
unsafe fn info(info: &fi_info) -> String {
    let address = |at: *mut c_void| match Format::from_c(info.addr_format).filter(|_| !at.is_null()) {
        Some(format) => {
            // SAFETY: an address is in the entry's format. A full one is printed without its secret.
            unsafe { format.read(at) }.map_or_else(|error| error.to_string(), |it| address::to_text(&it.public()))
        }
        None => pointer(at),
    };
    let mut yaml = mapping!("fi_info", info;
        caps => cap_list, mode => mode_list, addr_format => of(ADDRESS_FORMATS), src_addrlen, dest_addrlen,
        src_addr => address, dest_addr => address, handle => pointer);
    let attributes: [(*const c_void, _); _] = [
        (info.tx_attr.cast(), FI_TYPE_TX_ATTR),
        (info.rx_attr.cast(), FI_TYPE_RX_ATTR),
        (info.ep_attr.cast(), FI_TYPE_EP_ATTR),
        (info.domain_attr.cast(), FI_TYPE_DOMAIN_ATTR),
        (info.fabric_attr.cast(), FI_TYPE_FABRIC_ATTR),
    ];
    for (data, datatype) in attributes.into_iter().filter(|(data, _)| !data.is_null()) {
        // SAFETY: each pointer goes with its type.
        for line in unsafe { describe(data, datatype) }.lines() {
            let _ = writeln!(yaml, "{INDENT}{line}");
        }
    }
    yaml
}

/// # Safety
/// `at` is null or a C string.
unsafe fn name(at: *mut c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { text(at) }.map_or_else(|| pointer(at), Into::into)
}

fn of(members: &'static [(&str, u32)]) -> impl Fn(u32) -> &'static str {
    move |value| member(value, members)
}

fn protocol(value: u32) -> &'static str {
    if value >> 31 == 1 { "Provider specific" } else { member(value, PROTOCOLS) }
}

fn op_flags(bits: u64) -> String {
    flags(bits, &[OPERATION_FLAGS, POSTING_FLAGS, MATCHING_FLAGS])
}

fn mr_mode(bits: c_int) -> String {
    let wide: Vec<_> = MR_MODE_FLAGS.iter().map(|&(name, bit)| (name, bit as u64)).collect();
    flags(bits.cast_unsigned().into(), &[&wide])
}

fn list(names: String) -> String {
    format!("[ {names} ]")
}

fn cap_list(bits: u64) -> String {
    list(caps(bits))
}

fn mode_list(bits: u64) -> String {
    list(flags(bits, &[MODE_FLAGS]))
}

fn op_list(bits: u64) -> String {
    list(op_flags(bits))
}

fn order_list(bits: u64) -> String {
    list(flags(bits, &[ORDER_FLAGS]))
}

fn contexts(count: usize) -> String {
    if count == FI_SHARED_CONTEXT { "FI_SHARED_CONTEXT".into() } else { count.to_string() }
}

fn version(packed: u32) -> String {
    format!("{}.{}", packed >> 16, packed & 0xFFFF)
}

fn hex(value: impl std::fmt::LowerHex) -> String {
    format!("{value:#x}")
}

fn pointer(at: impl std::fmt::Pointer) -> String {
    Some(format!("{at:p}")).filter(|text| text != "0x0").unwrap_or_else(|| "(null)".into())
}
