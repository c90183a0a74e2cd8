/* The kernel maps code 64 KiB at a time. Kept apart, what few programs run takes none of their memory. */
SECTIONS {
    .text.rare : {
        *(.text.*gimli* .text.*addr2line* .text.*backtrace_rs* .text.*rustc_demangle* .text.*miniz_oxide*)
        *(.text.*slice4sort6stable* .text.*slice4sort8unstable* .text.*serde_json* .text.*flt2dec* .text.*fabric5print* .text.*8deferred*)
        *(.text.*rustc_apfloat* .text.*atomic10arithmetic* .text.*selvedge_memory6driver* .text.*selvedge_memory6device*)
        *(.text.*selvedge_rdma[3-8][cdflpu]* .text.*selvedge_datagram*)
        *(.text.*selvedge_rdma5verbs[2-47]* .text.*selvedge_rdma5verbs6[dq]* .text.*transport7carried*)
    }
} INSERT AFTER .text;
