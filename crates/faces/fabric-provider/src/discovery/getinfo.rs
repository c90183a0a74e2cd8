//! `fi_getinfo`: every combination of name, type of endpoint and place that a request allows.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use crate::abi::*;
use selvedge_base::settings::Settings;

use crate::discovery::attributes::{self, Declined, Offered};
use crate::discovery::places::Ends;
use crate::discovery::{Abi, Info, Provider, limits, names};

const FLAGS: u64 = FI_SOURCE | FI_NUMERICHOST | FI_PROV_ATTR_ONLY | FI_RESCAN;

/// Who calls, which decides who picks the provider.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// A program, whose structs are of this version.
    Program(Abi),
    /// Another libfabric, which has loaded us as a plugin. It has chosen us already, and fills in our name.
    Host,
}

/// The arguments of `fi_getinfo`.
pub(crate) struct Request<'a> {
    pub version: u32,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: u64,
    pub hints: Option<&'a Info>,
}

/// `fi_getinfo`. When there is nothing to offer, the log says which hint is to blame.
///
/// # Safety
/// As `fi_getinfo(3)` says.
pub unsafe fn getinfo(
    caller: Caller,
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller gives a place for the list, or null.
    let Some(list) = (unsafe { list.as_mut() }) else { return -FI_EINVAL };
    *list = ptr::null_mut();
    let abi = match caller {
        Caller::Program(abi) => abi,
        Caller::Host => Abi::of_api(version),
    };
    // SAFETY: each pointer is null or valid.
    let (node, service, hints) = unsafe {
        let text = |at: *const c_char| (!at.is_null()).then(|| CStr::from_ptr(at).to_string_lossy());
        (text(node), text(service), (!hints.is_null()).then(|| Info::read(hints, abi)))
    };
    let request = Request { version, node: node.as_deref(), service: service.as_deref(), flags, hints: hints.as_ref() };
    let settings = Settings::process();

    let outcome = check_arguments(&request, caller)
        .and_then(|()| offers(&request, caller, settings).map_err(|declined| (FI_ENODATA, declined)));
    let offers = match outcome {
        Ok(offers) => offers,
        Err((number, declined)) => {
            tracing::info!("fi_getinfo offers nothing: {declined}");
            return -number;
        }
    };
    for offer in offers.iter().rev() {
        // SAFETY: every entry of the list is ours, and new.
        unsafe {
            let Ok(entry) = offer.to_c() else {
                Info::free(std::mem::replace(list, ptr::null_mut()), Abi::V1_9);
                return -FI_ENOMEM;
            };
            (*entry).next = std::mem::replace(list, entry);
        }
    }
    0
}

fn check_arguments(request: &Request, caller: Caller) -> Result<(), (c_int, Declined)> {
    let Request { version, flags, hints, .. } = *request;
    let (number, cause) = if version > API_VERSION {
        (FI_ENOSYS, format!("API {}.{} is newer than this library", version >> 16, version & 0xFFFF))
    } else if flags & !FLAGS != 0 && caller != Caller::Host {
        (FI_EBADFLAGS, format!("the flags {:#x} are unknown", flags & !FLAGS))
    } else if hints.is_some_and(|hints| hints.caps & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR) {
        (FI_EBADFLAGS, "caps has FI_SOURCE_ERR without FI_SOURCE".to_owned())
    } else {
        return Ok(());
    };
    Err((number, Declined(cause)))
}

fn offers(request: &Request, caller: Caller, settings: &Settings) -> Offered<Vec<Info>> {
    let blank = Info::default();
    let hints = request.hints.unwrap_or(&blank);
    let providers = match caller {
        Caller::Host => vec![Provider::Selvedge],
        Caller::Program(_) => Provider::chosen(
            &hints.prov_name.as_deref().unwrap_or_default().to_string_lossy(),
            &std::env::var("FI_PROVIDER").unwrap_or_default(),
            // Only a caller that wants the whole list, as NIXL does to find a name it knows, accepts undefined modes.
            hints.domain.mr_mode < 0,
        )?,
    };
    let name = |provider: Provider| (caller != Caller::Host).then(|| provider.name().to_owned());
    if request.flags & FI_PROV_ATTR_ONLY != 0 {
        let fabric = fi_fabric_attr { prov_version: limits::VERSION, ..blank.fabric };
        return Ok(providers
            .into_iter()
            .map(|each| Info { fabric, prov_name: name(each), ..Info::default() })
            .collect());
    }

    let ends = Ends::of(request, hints)?;
    let (interfaces, nic) = (selvedge_worker::interfaces(settings), super::nic::Nic::best(settings));
    let endpoint_types = match hints.ep.r#type {
        FI_EP_UNSPEC => vec![FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM],
        asked => vec![asked],
    };
    let (mut offers, mut first_refusal) = (Vec::new(), None);
    for &provider in &providers {
        for &endpoint_type in &endpoint_types {
            let offered = attributes::offer(request.hints, endpoint_type, request.version).and_then(|mut info| {
                info.ep.protocol = provider.protocol(endpoint_type, hints.ep.protocol)?;
                (info.prov_name, info.nic) = (name(provider), nic.clone());
                ends.place(&info, hints, &interfaces)
            });
            match offered {
                Ok(found) => offers.extend(found),
                Err(declined) => {
                    tracing::debug!("no {}: {declined}", names::member(endpoint_type, ENDPOINT_TYPES));
                    first_refusal.get_or_insert(declined);
                }
            }
        }
    }
    first_refusal.filter(|_| offers.is_empty()).map_or(Ok(offers), Err)
}
