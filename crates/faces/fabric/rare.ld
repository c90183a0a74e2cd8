/* The kernel maps code 64 KiB at a time. Kept apart, what few programs run takes none of their memory.
   A `?` stands for any digit of the length before a part of a mangled name, so only names select. A test sees that
   each pattern of ours matches something, so a rename that loses one is noticed. */
SECTIONS {
    .text.rare : {
        *(.text.*gimli* .text.*addr2line* .text.*backtrace_rs* .text.*rustc_demangle* .text.*miniz_oxide*)
        *(.text.*slice?sort?stable* .text.*slice?sort?unstable* .text.*serde_json* .text.*flt2dec*)
        *(.text.*rustc_apfloat*)
        *(.text.*fabric?print* .text.*selvedge_fabric_provider?deferred* .text.*selvedge_domain?atomic??arithmetic*)
        *(.text.*selvedge_domain?driver* .text.*selvedge_domain?device* .text.*selvedge_transport*packet_rail*)
        *(.text.*selvedge_packet?adapter* .text.*selvedge_packet?datagram* .text.*selvedge_packet?device*)
        *(.text.*selvedge_packet?link* .text.*selvedge_packet?pool*)
        *(.text.*selvedge_packet?udp*)
        /* All but `survey`, which looks for NICs in programs that then use none. */
        *(.text.*selvedge_packet?verbs?[!s]*)
    }
} INSERT AFTER .text;
