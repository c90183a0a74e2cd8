//! The part of the settings that concerns `libibverbs`.

use std::path::PathBuf;

use selvedge_base::settings::Settings;

/// The settings that decide which ports are opened, and how.
#[derive(Clone, PartialEq)]
pub(super) struct VerbsSettings {
    pub library: Option<PathBuf>,
    devices: Option<String>,
    pub gid_index: Option<u8>,
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    pub pkey: Option<u16>,
    caches: bool,
}

impl VerbsSettings {
    pub fn of(settings: &Settings) -> Self {
        Self {
            library: settings.verbs_library.clone(),
            devices: settings.rdma_device.clone(),
            gid_index: settings.rdma_gid_index,
            traffic_class: settings.rdma_traffic_class,
            service_level: settings.rdma_service_level,
            pkey: settings.rdma_pkey,
            caches: settings.rdma_cache,
        }
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let Some(list) = &self.devices else { return true };
        let (taken, left_out) = list.split_once('^').unwrap_or((list, ""));
        let has = |list: &str| {
            list.split(',').map(str::trim).any(|name| name == device || name == format!("{device}:{port}"))
        };
        (taken.trim().is_empty() || has(taken)) && !has(left_out)
    }
}
