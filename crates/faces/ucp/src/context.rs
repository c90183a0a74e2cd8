//! Contexts, and what the library says of itself.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::abi::*;
use selvedge_base::settings::Settings;
use selvedge_domain::Domain;

use crate::config::Config;
use crate::export::{Out, Record, entity_name, name_field};
use crate::fault::{Status, invalid, unsupported};
use crate::place;
use crate::request::{HEADER_SIZE, UserPart};

const VERSION: &CStr = c"1.22.0";
const FEATURES: u64 = UCP_FEATURE_TAG
    | UCP_FEATURE_RMA
    | UCP_FEATURE_AMO32
    | UCP_FEATURE_AMO64
    | UCP_FEATURE_WAKEUP
    | UCP_FEATURE_STREAM
    | UCP_FEATURE_AM
    | UCP_FEATURE_DEVICE;

/// `ucp_context_t`. Any thread may use it.
pub struct Context {
    pub name: String,
    pub features: u64,
    pub settings: Settings,
    pub regions: Arc<Domain>,
    pub user_part: UserPart,
}

/// A name that no other object of this process has.
pub fn fresh_name(kind: &str) -> String {
    static NAMED: AtomicU32 = AtomicU32::new(0);
    format!("{kind}-{}-{}", std::process::id(), NAMED.fetch_add(1, Relaxed))
}

exports! {
    fn ucp_get_version(major_version: Out<u32>, minor_version: Out<u32>, release_number: Out<u32>) {
        major_version.set(UCP_API_MAJOR);
        minor_version.set(UCP_API_MINOR);
        release_number.set(0);
        Ok(())
    }

    fn ucp_get_version_string() -> *const c_char {
        Ok(VERSION.as_ptr())
    }

    fn ucp_lib_query(attr: Record<ucp_lib_attr_t>) -> Status {
        answer!(attr.max_thread_level, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI);
        Ok(UCS_OK)
    }

    fn ucp_init_version(
        api_major_version: u32,
        _api_minor_version: u32,
        params: Record<ucp_params_t>,
        config: Option<&Config>,
        context_p: Out<Box<Context>>,
    ) -> Status {
        let settings = config.map_or_else(|| Config::read(None, None).settings, |config| config.settings.clone());
        if api_major_version != UCP_API_MAJOR {
            tracing::warn!("the program was built for UCX {api_major_version}, and this is the interface of UCX 1");
        }
        let features = given!(params.features, UCP_PARAM_FIELD_FEATURES).filter(|&features| features != 0);
        let features = features.ok_or(invalid("`features` is required"))?;
        if features & !FEATURES != 0 {
            return Err(unsupported("exported memory handles and unknown features are not supported"));
        }
        let user_part = UserPart {
            size: given!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: given!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: given!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let name = given!(params.name, UCP_PARAM_FIELD_NAME);
        // SAFETY: the field is a C string.
        let name = unsafe { entity_name(name, || fresh_name("context")) };
        context_p.set(Box::new(Context { name, features, settings, regions: Arc::default(), user_part }));
        Ok(UCS_OK)
    }

    fn ucp_cleanup(context_p: Box<Context>) {
        drop(context_p);
        Ok(())
    }

    fn ucp_context_query(context_p: &Context, attr: Record<ucp_context_attr_t>) -> Status {
        answer!(attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, HEADER_SIZE);
        answer!(attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
        answer!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, place::memory_types());
        answer!(attr.name, UCP_ATTR_FIELD_NAME, name_field(&context_p.name));
        answer!(attr.device_counter_size, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, 0);
        Ok(UCS_OK)
    }
}
