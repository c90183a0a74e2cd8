//! The one list of what the library exports: the same names and versions as upstream. `@@` marks a default.

use selvedge_fabric_provider::discovery::Abi;

use crate::{calls, logging, params, print};

unsafe extern "C" {
    // In `variadic.c`. Rust only jumps to them.
    fn selvedge_log();
    fn selvedge_define();
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// Defines each symbol as a jump to a function, since Rust has no other way to give a symbol a version.
macro_rules! symbols {
    ($binding:literal; $($name:expr => $function:path,)*) => {$(
        std::arch::global_asm!(
            ".pushsection .text.exports, \"ax\"",
            ".p2align 4",
            concat!(".globl \"", $name, "\""),
            concat!($binding, " \"", $name, "\""),
            concat!(".type \"", $name, "\", %function"),
            concat!("\"", $name, "\":"),
            jump!(),
            concat!(".size \"", $name, "\", . - \"", $name, "\""),
            ".popsection",
            sym $function,
        );
    )*};
}

/// The three calls that carry an `fi_info`, for each version in which that grew.
macro_rules! info_calls {
    ($($module:ident: $version:literal => $abi:ident,)*) => {$(
        mod $module {
            use std::ffi::{c_char, c_int};

            use selvedge_fabric_provider::abi::fi_info;

            use super::*;

            unsafe extern "C" fn getinfo(
                version: u32,
                node: *const c_char,
                service: *const c_char,
                flags: u64,
                hints: *const fi_info,
                list: *mut *mut fi_info,
            ) -> c_int {
                // SAFETY: a caller that bound this version of the symbol has this version of the structs.
                unsafe { calls::getinfo(Abi::$abi, version, node, service, flags, hints, list) }
            }

            unsafe extern "C" fn dupinfo(info: *const fi_info) -> *mut fi_info {
                // SAFETY: as above.
                unsafe { calls::dupinfo(Abi::$abi, info) }
            }

            unsafe extern "C" fn freeinfo(list: *mut fi_info) {
                // SAFETY: as above.
                unsafe { selvedge_fabric_provider::discovery::Info::free(list, Abi::$abi) }
            }

            symbols! {
                ".globl";
                concat!("fi_getinfo", $version) => getinfo,
                concat!("fi_dupinfo", $version) => dupinfo,
                concat!("fi_freeinfo", $version) => freeinfo,
            }
        }
    )*};
}

info_calls! {
    v1_0: "@FABRIC_1.0" => V1_0,
    v1_1: "@FABRIC_1.1" => V1_1,
    v1_2: "@FABRIC_1.2" => V1_2,
    v1_3: "@FABRIC_1.3" => V1_3,
    v1_7: "@FABRIC_1.7" => V1_7,
    v1_8: "@FABRIC_1.8" => V1_8,
    v1_9: "@@FABRIC_1.9" => V1_9,
}

symbols! {
    ".globl";
    "fi_fabric@FABRIC_1.0" => calls::fabric_1_0,
    "fi_fabric@@FABRIC_1.1" => calls::fabric,
    "fi_fabric2@@FABRIC_1.8" => calls::fabric2,
    "fi_version@@FABRIC_1.0" => calls::version,
    "fi_strerror@@FABRIC_1.0" => calls::strerror,
    "fi_open@@FABRIC_1.5" => calls::open,
    "fi_tostr@@FABRIC_1.0" => print::tostr,
    "fi_tostr_r@@FABRIC_1.4" => print::tostr_r,
    "fi_log@@FABRIC_1.0" => selvedge_log,
    "fi_log_enabled@@FABRIC_1.0" => logging::enabled,
    "fi_log_ready@@FABRIC_1.6" => logging::ready,
    "fi_param_define@@FABRIC_1.0" => selvedge_define,
    "fi_param_get@@FABRIC_1.0" => params::get,
    "fi_getparams@@FABRIC_1.0" => params::list,
    "fi_freeparams@@FABRIC_1.0" => params::free,
}

// What `variadic.c` calls.
symbols! {
    ".hidden";
    "selvedge_log_text" => logging::log,
    "selvedge_define_text" => params::define,
}
