//! Orders our accesses against a NIC's, as rdma-core's `util/udma_barrier.h` and `util/mmio.h` require.
//!
//! No test here can tell whether these are right. Each also keeps the compiler from moving an access across it.

use std::arch::asm;

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: it changes no state.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// A NIC that sees a later store to memory sees the earlier ones.
    to_device: "", "dmb oshst"
}

barrier! {
    /// Later loads see all that a NIC wrote before what we have just read.
    from_device: "lfence", "dmb oshld"
}

barrier! {
    /// Goes on both sides of stores to write-combining memory: it puts them after earlier stores, and sends them off.
    flush_writes: "sfence", "dsb st"
}

/// Writes 64 bytes to a register in rising order, in stores that the processor can join into one transaction.
///
/// # Safety
/// Both must be valid for 64 bytes, and aligned to that.
#[inline(always)]
pub unsafe fn write_block(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        for index in 0..4 {
            use std::arch::x86_64::__m128i;
            to.cast::<__m128i>().add(index).write_volatile(from.cast::<__m128i>().add(index).read());
        }
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from, to = in(reg) to, out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
}
