//! The parts of `infiniband/verbs.h`, `efadv.h` and `mlx5dv.h` that we use. Fields that we never touch are padding.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type ibv_pd = c_void;
pub type ibv_ah = c_void;
pub type ibv_td = c_void;

selvedge_abi_check::constants! {
    CONSTANTS: u32 {
        IBV_TRANSPORT_IB = 0, IBV_PORT_ACTIVE = 4, IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1,
        IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
        IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9, IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11, IBV_EVENT_PKEY_CHANGE = 12, IBV_EVENT_SRQ_ERR = 14,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16, IBV_EVENT_GID_CHANGE = 18,
        IBV_QPT_RC = 2, IBV_QPT_UD = 4, IBV_QPT_DRIVER = 0xff,
        IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
        IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
        IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_QP_EX_WITH_RDMA_WRITE = 1, IBV_QP_EX_WITH_SEND = 1 << 2, IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
        IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4,
        IBV_SEND_SIGNALED = 2, IBV_SEND_SOLICITED = 4, IBV_SEND_INLINE = 8,
        IBV_WC_SUCCESS = 0, IBV_WC_LOC_PROT_ERR = 4, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_RETRY_EXC_ERR = 12, IBV_WC_RNR_RETRY_EXC_ERR = 13,
        IBV_WC_LOC_LEN_ERR = 1, IBV_WC_REM_INV_REQ_ERR = 9, IBV_WC_GENERAL_ERR = 21,
        EFADV_QP_DRIVER_TYPE_SRD = 0, EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1, EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 2,
        MLX5DV_OBJ_QP = 1, MLX5DV_OBJ_CQ = 2, MLX5DV_OBJ_SRQ = 4, MLX5_SND_DBR = 1, MLX5_SEND_WQE_BB = 64,
        MLX5_OPCODE_RDMA_WRITE = 0x08, MLX5_OPCODE_SEND = 0x0a, MLX5_OPCODE_SEND_IMM = 0x0b, MLX5_OPCODE_RDMA_READ = 0x10,
        MLX5_WQE_CTRL_SOLICITED = 2, MLX5_WQE_CTRL_CQ_UPDATE = 8, MLX5_INLINE_SEG = 1 << 31,
        MLX5_CQE_OWNER_MASK = 1, MLX5_INLINE_SCATTER_32 = 4, MLX5_INLINE_SCATTER_64 = 8,
        MLX5_CQE_RESP_SEND_IMM = 3, MLX5_CQE_REQ_ERR = 13, MLX5_CQE_RESP_ERR = 14, MLX5_CQE_INVALID = 15,
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 0x04,
        MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 0x05, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
        MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR = 0x16,
        MLX5_CQ_DOORBELL = 0x20, MLX5_CQ_DB_REQ_NOT = 0, MLX5_CQ_DB_REQ_NOT_SOL = 1 << 24,
    }
}

/// It is newer than the headers that the tests check against.
pub const EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;

/// Declares C structs. Each field is checked against the header, and what follows a `|` only fills space.
/// `whole` structs are ours to allocate, so their sizes are checked too; `start` ones end early.
macro_rules! declare {
    ($($extent:ident $name:ident { $($field:ident $(as $alias:literal)?: $type:ty $(| $pad:ident: $fill:ty)?),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type, $(pub $pad: $fill,)?)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[test]
        fn declarations_match_the_headers() {
            let Some(mut check) = selvedge_abi_check::Check::against(&["infiniband/efadv.h", "infiniband/mlx5dv.h"]) else { return };
            $(
                let name = concat!("struct ", stringify!($name));
                if stringify!($extent) == "whole" {
                    check.value(&format!("sizeof({name})"), size_of::<$name>() as i128);
                }
                $(
                    let field = [$($alias,)? stringify!($field)][0];
                    check.value(&format!("offsetof({name}, {field})"), std::mem::offset_of!($name, $field) as i128);
                    check.value(&format!("sizeof((({name} *)0)->{field})"), size_of::<$type>() as i128);
                )*
            )*
            let from_end = |field| format!("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})");
            check.value(&from_end("alloc_parent_domain"), size_of::<ExtendedCalls>() as i128);
            check.value(&from_end("alloc_td"), (size_of::<ExtendedCalls>() - std::mem::offset_of!(ExtendedCalls, alloc_td)) as i128);
            check.constants(CONSTANTS).run();
        }
    };
}

type Post<Queue, Request> = Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

declare! {
    start ibv_device {
        _ops: [usize; 2], node_type: c_int, transport_type: u32, name: [c_char; 64] | _driver: [c_char; 320],
        ibdev_path: [c_char; 256],
    }
    start ibv_context {
        device: *mut ibv_device | _before: [usize; 11],
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>
            | _after_cq: [usize; 7],
        post_srq_recv as "ops.post_srq_recv": Post<ibv_srq, ibv_recv_wr> | _after_srq: [usize; 4],
        post_send as "ops.post_send": Post<ibv_qp, ibv_send_wr>,
        post_recv as "ops.post_recv": Post<ibv_qp, ibv_recv_wr> | _last: [usize; 5], cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: c_int | _mutex: [u64; size_of::<libc::pthread_mutex_t>() / 8], abi_compat: usize,
    }
    whole ibv_async_event { element: *mut ibv_qp, event_type: u32 }
    whole ibv_device_attr {
        fw_ver: [c_char; 64] | _identity: [u64; 5], hw_ver: u32, max_qp: c_int, max_qp_wr: c_int,
        device_cap_flags: c_uint, max_sge: c_int | _queues: [c_int; 2], max_cqe: c_int | _memory: [c_int; 2],
        max_qp_rd_atom: c_int | _reads: [c_int; 2], max_qp_init_rd_atom: c_int | _others: [c_int; 13],
        max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16, local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    // Newer headers add a field. `ibv_query_port` fills no more than these.
    start ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32 | _counters: [u32; 2], pkey_tbl_len: u16, lid: u16 | _link: [u8; 10], link_layer: u8,
        flags: u8, port_cap_flags2: u16,
    }
    whole ibv_gid_entry { gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    whole ibv_mr { context: *mut ibv_context, pd: *mut ibv_pd, addr: usize, length: usize, handle: u32, lkey: u32, rkey: u32 }
    start ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    start ibv_cq { context: *mut ibv_context }
    start ibv_srq { context: *mut ibv_context }
    start ibv_qp { context: *mut ibv_context | _owners: [usize; 5], handle: u32, qp_num: u32 }
    whole ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32 | _source: [u32; 4],
    }
    whole ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    whole ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    whole ibv_srq_init_attr {
        srq_context: usize, max_wr as "attr.max_wr": u32, max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    whole ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    // It starts as `ibv_qp_init_attr` does, and stands in for that as it does in the header.
    whole ibv_qp_init_attr_ex {
        qp_context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd | _others: [u64; 7], send_ops_flags: u64,
    }
    whole ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: c_uint, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16 | _draining: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8 | _alternate: [u8; 2], rate_limit: u32,
    }
    whole ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    // The union's members lie at the same places: a remote address or an address handle, a key or a queue.
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: c_uint,
        imm_data: u32, address_or_ah as "wr.ud.ah": u64, rkey_or_qpn as "wr.rdma.rkey": u32,
        remote_qkey as "wr.ud.remote_qkey": u32 | _others: [u64; 9],
    }
    start ibv_qp_ex {
        context as "qp_base.context": *mut ibv_context | _base: [u64; QP_WORDS - 1], comp_mask: u64, wr_id: u64,
        wr_flags: c_uint | _atomics: [usize; 4],
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)> | _write_with_data: usize,
        wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)> | _sends: [usize; 3],
        wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)> | _data: [usize; 4],
        wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
    }
    // These two are passed with their lengths, so newer headers may extend them.
    start efadv_qp_init_attr { comp_mask: u64, driver_qp_type: u32 | _reserved: [u8; 4] }
    start efadv_device_attr {
        comp_mask: u64, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        inline_buf_size: u16 | _reserved: [u8; 2], device_caps: u32, max_rdma_size: u32,
    }
    whole ibv_parent_domain_init_attr { pd: *mut ibv_pd, td: *mut ibv_td, comp_mask: u32 | _allocator: [usize; 3] }
    // The library fills in only what `comp_mask` asks for beyond these.
    start mlx5dv_qp {
        dbrec: *mut u32, sq_buf as "sq.buf": *mut u8, sq_wqe_cnt as "sq.wqe_cnt": u32,
        sq_stride as "sq.stride": u32 | _receives: [u64; 2], bf_reg as "bf.reg": *mut u8, bf_size as "bf.size": u32,
        comp_mask: u64,
    }
    start mlx5dv_cq { buf: *mut u8, dbrec: *mut u32, cqe_cnt: u32, cqe_size: u32, cq_uar: *mut u8, cqn: u32, comp_mask: u64 }
    start mlx5dv_srq { buf: *mut u8, dbrec: *mut u32, stride: u32, head: u32, tail: u32, comp_mask: u64 }
    start mlx5dv_obj {
        qp as "qp.in": *mut ibv_qp, qp_out as "qp.out": *mut mlx5dv_qp, cq as "cq.in": *mut ibv_cq,
        cq_out as "cq.out": *mut mlx5dv_cq, srq as "srq.in": *mut ibv_srq, srq_out as "srq.out": *mut mlx5dv_srq,
    }
    // The NIC's own formats are big-endian.
    whole mlx5_wqe_ctrl_seg { opmod_idx_opcode: u32, qpn_ds: u32, signature: u8 | _stream: [u8; 2], fm_ce_se: u8, imm: u32 }
    whole mlx5_wqe_raddr_seg { raddr: u64, rkey: u32, reserved: u32 }
    whole mlx5_wqe_data_seg { byte_count: u32, lkey: u32, addr: u64 }
    whole mlx5_wqe_srq_next_seg { rsvd0: [u8; 2], next_wqe_index: u16 | _signature: [u8; 12] }
    whole mlx5_cqe64 {
        rsvd0: [u8; 2] | _source: [u8; 30], srqn_uidx: u32, imm_inval_pkey: u32 | _application: u32, byte_cnt: u32,
        timestamp: u64, sop_drop_qpn: u32, wqe_counter: u16, signature: u8, op_own: u8,
    }
    whole mlx5_err_cqe { rsvd0: [u8; 32] | _queue: [u8; 22], vendor_err_synd: u8, syndrome: u8 | _rest: [u8; 8] }
}

/// The end of `struct verbs_context`, which grows downwards from the `ibv_context` that follows it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ExtendedCalls {
    pub alloc_parent_domain:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd>,
    pub dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
    pub alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, *mut u32) -> *mut ibv_td>,
    _older: [usize; 22],
    /// The size of the whole, with the `ibv_context`.
    pub size: usize,
}

/// The size of `struct ibv_qp`, which depends on the C library.
const QP_WORDS: usize = (64 + size_of::<libc::pthread_mutex_t>() + size_of::<libc::pthread_cond_t>() + 8) / 8;
