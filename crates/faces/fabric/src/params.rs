//! Environment variables as libfabric lists them: our settings, and those that callers define.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use selvedge_base::settings::{Origin, Settings};
use selvedge_fabric_provider::abi::*;

use crate::{guard, text};

/// The variables of libfabric's own that we read.
const BORROWED: [(&str, u32, &str); 6] = [
    ("FI_PROVIDER", FI_PARAM_STRING, "The providers to offer, such as selvedge or tcp, or after ^ those not to."),
    ("FI_LOG_LEVEL", FI_PARAM_STRING, "Stands in for SELVEDGE_LOG_LEVEL."),
    ("FI_HMEM_DISABLE_P2P", FI_PARAM_BOOL, "Move device memory only through the host."),
    ("FI_TCP_IFACE", FI_PARAM_STRING, "Stands in for SELVEDGE_INTERFACES."),
    ("FI_TCP_PORT_LOW_RANGE", FI_PARAM_INT, "Stands in for the start of SELVEDGE_PORT_RANGE."),
    ("FI_TCP_PORT_HIGH_RANGE", FI_PARAM_INT, "Stands in for the end of SELVEDGE_PORT_RANGE."),
];

#[derive(Clone)]
struct Variable {
    name: String,
    kind: u32,
    help: String,
}

fn defined() -> MutexGuard<'static, Vec<Variable>> {
    static DEFINED: Mutex<Vec<Variable>> = Mutex::new(Vec::new());
    selvedge_base::system::lock(&DEFINED)
}

/// `FI_PROVIDER_NAME`, or `FI_NAME` without a provider.
///
/// # Safety
/// Each pointer is null or valid.
unsafe fn variable_name(provider: *const fi_provider, name: *const c_char) -> Option<String> {
    // SAFETY: each pointer is null or valid.
    let (provider, name) = unsafe { (provider.as_ref().and_then(|provider| text(provider.name)), text(name)) };
    let owner = provider.map(|provider| format!("{provider}_")).unwrap_or_default();
    name.filter(|name| !name.is_empty()).map(|name| format!("FI_{owner}{name}").to_ascii_uppercase())
}

/// `fi_param_define`, once `variadic.c` has formatted the help.
pub unsafe extern "C" fn define(
    provider: *const fi_provider,
    name: *const c_char,
    kind: u32,
    help: *const c_char,
) -> c_int {
    // SAFETY: each pointer is null or valid.
    guard(-FI_EOTHER, || match unsafe { (variable_name(provider, name), text(help)) } {
        (Some(name), Some(help)) if !help.is_empty() && kind <= FI_PARAM_SIZE_T => {
            let mut defined = defined();
            defined.retain(|variable| variable.name != name);
            defined.push(Variable { name, kind, help: help.into_owned() });
            0
        }
        _ => -FI_EINVAL,
    })
}

/// `fi_param_get`.
pub unsafe extern "C" fn get(provider: *const fi_provider, name: *const c_char, out: *mut c_void) -> c_int {
    // SAFETY: each pointer is null or valid, and `out` has the type that the variable was defined with.
    guard(-FI_EOTHER, || unsafe {
        let Some(name) = variable_name(provider, name).filter(|_| !out.is_null()) else { return -FI_EINVAL };
        let Some(kind) = defined().iter().find(|variable| variable.name == name).map(|variable| variable.kind) else {
            return -FI_ENOENT;
        };
        // A string goes to the caller as it lies in the environment.
        let raw = libc::getenv(CString::new(name).unwrap_or_default().as_ptr());
        let Some(value) = text(raw) else { return -FI_ENODATA };
        let stored = match kind {
            FI_PARAM_INT => number(&value).map(|number| out.cast::<c_int>().write(number)),
            FI_PARAM_SIZE_T => number(&value).map(|number| out.cast::<usize>().write(number)),
            FI_PARAM_BOOL => {
                selvedge_base::settings::parse_switch(&value).map(|on| out.cast::<c_int>().write(on.into()))
            }
            _ => Some(raw).map(|raw| out.cast::<*mut c_char>().write(raw)),
        };
        stored.map_or(-FI_EINVAL, |()| 0)
    })
}

fn number<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let text = text.trim();
    text.strip_prefix("0x").map_or(text.parse(), |digits| i128::from_str_radix(digits, 16)).ok()?.try_into().ok()
}

/// `fi_getparams`. An entry without a name ends the array.
pub unsafe extern "C" fn list(out: *mut *mut fi_param, count: *mut c_int) -> c_int {
    // SAFETY: each pointer is null or valid.
    let (Some(out), Some(count)) = (unsafe { (out.as_mut(), count.as_mut()) }) else { return -FI_EINVAL };
    guard(-FI_EOTHER, || {
        let settings = Settings::process().entries().map(|entry| {
            let value = (entry.origin != Origin::Default).then_some(entry.value);
            param(&entry.name, FI_PARAM_STRING, entry.help, value)
        });
        let borrowed = BORROWED.map(|(name, kind, help)| Variable { name: name.into(), kind, help: help.into() });
        let others = borrowed.into_iter().chain(defined().clone());
        let others = others.map(|Variable { name, kind, help }| param(&name, kind, &help, std::env::var(&name).ok()));
        let params: Box<[fi_param]> = settings.chain(others).chain([fi_param::default()]).collect();
        *count = params.len() as c_int - 1;
        *out = Box::into_raw(params).cast();
        0
    })
}

fn param(name: &str, kind: u32, help: &str, value: Option<String>) -> fi_param {
    let leak = |text: &str| CString::new(text).unwrap_or_default().into_raw().cast_const();
    fi_param {
        name: leak(name),
        r#type: kind,
        help_string: leak(help),
        value: value.as_deref().map_or(ptr::null(), leak),
    }
}

/// `fi_freeparams`.
pub unsafe extern "C" fn free(params: *mut fi_param) {
    if params.is_null() {
        return;
    }
    // SAFETY: `list` made the array and its strings, and marked its end.
    unsafe {
        let len = (0..).take_while(|&at| !(*params.add(at)).name.is_null()).count() + 1;
        for param in Box::from_raw(ptr::slice_from_raw_parts_mut(params, len)) {
            for text in [param.name, param.help_string, param.value].into_iter().filter(|text| !text.is_null()) {
                drop(CString::from_raw(text.cast_mut()));
            }
        }
    }
}
