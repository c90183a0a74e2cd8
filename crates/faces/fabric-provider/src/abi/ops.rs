//! Tables of operations. The man page of each call names its arguments.
//!
//! A pointer to something that belongs to collectives or multicast is declared as `c_void`.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::*;

/// A function that a C caller reaches through a table.
macro_rules! call {
    ($($argument:ty),* => $result:ty) => { unsafe extern "C" fn($($argument),*) -> $result };
}

selvedge_abi_check::structs! {
    TABLES, derive(Clone, Copy), "struct ";

    fi_ops {
        size: usize,
        close: call!(fid_t => c_int),
        bind: call!(fid_t, fid_t, u64 => c_int),
        control: call!(fid_t, c_int, *mut c_void => c_int),
        ops_open: call!(fid_t, *const c_char, u64, *mut *mut c_void, *mut c_void => c_int),
        tostr: call!(*const fid, *mut c_char, usize => c_int),
        ops_set: call!(fid_t, *const c_char, u64, *mut c_void, *mut c_void => c_int),
    }

    fi_ops_fabric {
        size: usize,
        domain: call!(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, *mut c_void => c_int),
        passive_ep: call!(*mut fid_fabric, *mut fi_info, *mut *mut fid_pep, *mut c_void => c_int),
        eq_open: call!(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, *mut c_void => c_int),
        wait_open: call!(*mut fid_fabric, *mut fi_wait_attr, *mut *mut fid_wait => c_int),
        trywait: call!(*mut fid_fabric, *mut fid_t, c_int => c_int),
        domain2: call!(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, u64, *mut c_void => c_int),
    }

    fi_ops_domain {
        size: usize,
        av_open: call!(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, *mut c_void => c_int),
        cq_open: call!(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, *mut c_void => c_int),
        endpoint: call!(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void => c_int),
        scalable_ep: call!(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void => c_int),
        cntr_open: call!(*mut fid_domain, *mut fi_cntr_attr, *mut *mut fid_cntr, *mut c_void => c_int),
        poll_open: call!(*mut fid_domain, *mut fi_poll_attr, *mut *mut fid_poll => c_int),
        stx_ctx: call!(*mut fid_domain, *mut fi_tx_attr, *mut *mut fid_stx, *mut c_void => c_int),
        srx_ctx: call!(*mut fid_domain, *mut fi_rx_attr, *mut *mut fid_ep, *mut c_void => c_int),
        query_atomic: call!(*mut fid_domain, u32, u32, *mut fi_atomic_attr, u64 => c_int),
        query_collective: call!(*mut fid_domain, u32, *mut c_void, u64 => c_int),
        endpoint2: call!(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, u64, *mut c_void => c_int),
    }

    fi_ops_mr {
        size: usize,
        reg: call!(fid_t, *const c_void, usize, u64, u64, u64, u64, *mut *mut fid_mr, *mut c_void => c_int),
        regv: call!(fid_t, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, *mut c_void => c_int),
        regattr: call!(fid_t, *const fi_mr_attr, u64, *mut *mut fid_mr => c_int),
    }

    fi_ops_av {
        size: usize,
        insert: call!(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64, *mut c_void => c_int),
        insertsvc: call!(*mut fid_av, *const c_char, *const c_char, *mut fi_addr_t, u64, *mut c_void => c_int),
        insertsym: call!(
            *mut fid_av, *const c_char, usize, *const c_char, usize, *mut fi_addr_t, u64, *mut c_void => c_int
        ),
        remove: call!(*mut fid_av, *mut fi_addr_t, usize, u64 => c_int),
        lookup: call!(*mut fid_av, fi_addr_t, *mut c_void, *mut usize => c_int),
        straddr: call!(*mut fid_av, *const c_void, *mut c_char, *mut usize => *const c_char),
        av_set: call!(*mut fid_av, *mut c_void, *mut *mut c_void, *mut c_void => c_int),
        insert_auth_key: call!(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64 => c_int),
        lookup_auth_key: call!(*mut fid_av, fi_addr_t, *mut c_void, *mut usize => c_int),
        set_user_id: call!(*mut fid_av, fi_addr_t, fi_addr_t, u64 => c_int),
    }

    fi_ops_wait {
        size: usize,
        wait: call!(*mut fid_wait, c_int => c_int),
    }

    fi_ops_poll {
        size: usize,
        poll: call!(*mut fid_poll, *mut *mut c_void, c_int => c_int),
        poll_add: call!(*mut fid_poll, fid_t, u64 => c_int),
        poll_del: call!(*mut fid_poll, fid_t, u64 => c_int),
    }

    fi_ops_eq {
        size: usize,
        read: call!(*mut fid_eq, *mut u32, *mut c_void, usize, u64 => isize),
        readerr: call!(*mut fid_eq, *mut fi_eq_err_entry, u64 => isize),
        write: call!(*mut fid_eq, u32, *const c_void, usize, u64 => isize),
        sread: call!(*mut fid_eq, *mut u32, *mut c_void, usize, c_int, u64 => isize),
        strerror: call!(*mut fid_eq, c_int, *const c_void, *mut c_char, usize => *const c_char),
    }

    fi_ops_cq {
        size: usize,
        read: call!(*mut fid_cq, *mut c_void, usize => isize),
        readfrom: call!(*mut fid_cq, *mut c_void, usize, *mut fi_addr_t => isize),
        readerr: call!(*mut fid_cq, *mut fi_cq_err_entry, u64 => isize),
        sread: call!(*mut fid_cq, *mut c_void, usize, *const c_void, c_int => isize),
        sreadfrom: call!(*mut fid_cq, *mut c_void, usize, *mut fi_addr_t, *const c_void, c_int => isize),
        signal: call!(*mut fid_cq => c_int),
        strerror: call!(*mut fid_cq, c_int, *const c_void, *mut c_char, usize => *const c_char),
    }

    fi_ops_cntr {
        size: usize,
        read: call!(*mut fid_cntr => u64),
        readerr: call!(*mut fid_cntr => u64),
        add: call!(*mut fid_cntr, u64 => c_int),
        set: call!(*mut fid_cntr, u64 => c_int),
        wait: call!(*mut fid_cntr, u64, c_int => c_int),
        adderr: call!(*mut fid_cntr, u64 => c_int),
        seterr: call!(*mut fid_cntr, u64 => c_int),
    }

    fi_ops_ep {
        size: usize,
        cancel: call!(fid_t, *mut c_void => isize),
        getopt: call!(fid_t, c_int, c_int, *mut c_void, *mut usize => c_int),
        setopt: call!(fid_t, c_int, c_int, *const c_void, usize => c_int),
        tx_ctx: call!(*mut fid_ep, c_int, *mut fi_tx_attr, *mut *mut fid_ep, *mut c_void => c_int),
        rx_ctx: call!(*mut fid_ep, c_int, *mut fi_rx_attr, *mut *mut fid_ep, *mut c_void => c_int),
        rx_size_left: call!(*mut fid_ep => isize),
        tx_size_left: call!(*mut fid_ep => isize),
    }

    fi_ops_cm {
        size: usize,
        setname: call!(fid_t, *mut c_void, usize => c_int),
        getname: call!(fid_t, *mut c_void, *mut usize => c_int),
        getpeer: call!(*mut fid_ep, *mut c_void, *mut usize => c_int),
        connect: call!(*mut fid_ep, *const c_void, *const c_void, usize => c_int),
        listen: call!(*mut fid_pep => c_int),
        accept: call!(*mut fid_ep, *const c_void, usize => c_int),
        reject: call!(*mut fid_pep, fid_t, *const c_void, usize => c_int),
        shutdown: call!(*mut fid_ep, u64 => c_int),
        join: call!(*mut fid_ep, *const c_void, u64, *mut *mut c_void, *mut c_void => c_int),
    }

    fi_ops_msg {
        size: usize,
        recv: call!(*mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, *mut c_void => isize),
        recvv: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, *mut c_void => isize),
        recvmsg: call!(*mut fid_ep, *const fi_msg, u64 => isize),
        send: call!(*mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, *mut c_void => isize),
        sendv: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, *mut c_void => isize),
        sendmsg: call!(*mut fid_ep, *const fi_msg, u64 => isize),
        inject: call!(*mut fid_ep, *const c_void, usize, fi_addr_t => isize),
        senddata: call!(*mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, *mut c_void => isize),
        injectdata: call!(*mut fid_ep, *const c_void, usize, u64, fi_addr_t => isize),
    }

    fi_ops_tagged {
        size: usize,
        recv: call!(*mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void => isize),
        recvv: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void => isize),
        recvmsg: call!(*mut fid_ep, *const fi_msg_tagged, u64 => isize),
        send: call!(*mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, *mut c_void => isize),
        sendv: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, *mut c_void => isize),
        sendmsg: call!(*mut fid_ep, *const fi_msg_tagged, u64 => isize),
        inject: call!(*mut fid_ep, *const c_void, usize, fi_addr_t, u64 => isize),
        senddata: call!(*mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, u64, *mut c_void => isize),
        injectdata: call!(*mut fid_ep, *const c_void, usize, u64, fi_addr_t, u64 => isize),
    }

    fi_ops_rma {
        size: usize,
        read: call!(*mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void => isize),
        readv: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void => isize),
        readmsg: call!(*mut fid_ep, *const fi_msg_rma, u64 => isize),
        write: call!(*mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void => isize),
        writev: call!(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void => isize),
        writemsg: call!(*mut fid_ep, *const fi_msg_rma, u64 => isize),
        inject: call!(*mut fid_ep, *const c_void, usize, fi_addr_t, u64, u64 => isize),
        writedata: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, u64, u64, *mut c_void => isize
        ),
        injectdata: call!(*mut fid_ep, *const c_void, usize, u64, fi_addr_t, u64, u64 => isize),
    }

    fi_ops_atomic {
        size: usize,
        write: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, u64, u32, u32, *mut c_void => isize
        ),
        writev: call!(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, fi_addr_t, u64, u64, u32, u32, *mut c_void => isize
        ),
        writemsg: call!(*mut fid_ep, *const fi_msg_atomic, u64 => isize),
        inject: call!(*mut fid_ep, *const c_void, usize, fi_addr_t, u64, u64, u32, u32 => isize),
        readwrite: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, u64, u64, u32, u32,
            *mut c_void => isize
        ),
        readwritev: call!(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, *mut fi_ioc, *mut *mut c_void, usize, fi_addr_t, u64,
            u64, u32, u32, *mut c_void => isize
        ),
        readwritemsg: call!(*mut fid_ep, *const fi_msg_atomic, *mut fi_ioc, *mut *mut c_void, usize, u64 => isize),
        compwrite: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *const c_void, *mut c_void, *mut c_void, *mut c_void,
            fi_addr_t, u64, u64, u32, u32, *mut c_void => isize
        ),
        compwritev: call!(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, *const fi_ioc, *mut *mut c_void, usize, *mut fi_ioc,
            *mut *mut c_void, usize, fi_addr_t, u64, u64, u32, u32, *mut c_void => isize
        ),
        compwritemsg: call!(
            *mut fid_ep, *const fi_msg_atomic, *const fi_ioc, *mut *mut c_void, usize, *mut fi_ioc, *mut *mut c_void,
            usize, u64 => isize
        ),
        writevalid: call!(*mut fid_ep, u32, u32, *mut usize => c_int),
        readwritevalid: call!(*mut fid_ep, u32, u32, *mut usize => c_int),
        compwritevalid: call!(*mut fid_ep, u32, u32, *mut usize => c_int),
    }

    fi_ops_collective {
        size: usize,
        barrier: call!(*mut fid_ep, fi_addr_t, *mut c_void => isize),
        broadcast: call!(
            *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, fi_addr_t, u32, u64, *mut c_void => isize
        ),
        alltoall: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, u32, u64,
            *mut c_void => isize
        ),
        allreduce: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, u32, u32, u64,
            *mut c_void => isize
        ),
        allgather: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, u32, u64,
            *mut c_void => isize
        ),
        reduce_scatter: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, u32, u32, u64,
            *mut c_void => isize
        ),
        reduce: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, fi_addr_t, u32, u32,
            u64, *mut c_void => isize
        ),
        scatter: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, fi_addr_t, u32, u64,
            *mut c_void => isize
        ),
        gather: call!(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t, fi_addr_t, u32, u64,
            *mut c_void => isize
        ),
        msg: call!(*mut fid_ep, *const c_void, *mut fi_ioc, *mut *mut c_void, usize, u64 => isize),
        barrier2: call!(*mut fid_ep, fi_addr_t, u64, *mut c_void => isize),
    }

    /// A caller fills this one, and may leave entries null.
    fi_ops_log {
        size: usize,
        enabled: Option<call!(*const fi_provider, u32, u32, u64 => c_int)>,
        ready: Option<call!(*const fi_provider, u32, u32, u64, *mut u64 => c_int)>,
        log: Option<call!(*const fi_provider, u32, u32, *const c_char, c_int, *const c_char => ())>,
    }
}
