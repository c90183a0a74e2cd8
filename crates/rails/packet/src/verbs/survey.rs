//! Finds the ports of this host.

use std::ffi::{CStr, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Paths, Settings};
use selvedge_base::system::{PerProcess, lock};

use super::abi::*;
use super::context::Context;
use super::domain::Domain;
use super::library::{self, Libraries};
use super::port::Port;
use super::settings::VerbsSettings;
use crate::nics::{Locality, Nics, Site, ranking};

/// One port of an RDMA device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The port's number.
    pub port: u8,
    /// Its network, address and MTU, in words. Empty if it is unusable.
    pub detail: String,
    /// The paths that it serves, or why it serves none.
    pub paths: Result<Paths>,
    /// Its speed and place.
    pub site: Site,
    /// The most bytes in one of its packets.
    pub mtu: usize,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let rate = if self.site.rate > 0 { format!(", {} Gb/s", self.site.rate) } else { String::new() };
        match self.paths {
            Ok(paths) => write!(out, "{}: {paths} ({}{rate})", self.site.name, self.detail),
            Err(Error::Device(reason)) => write!(out, "{}: unusable: {reason}", self.site.name),
            Err(error) => write!(out, "{}: unusable: {error}", self.site.name),
        }
    }
}

/// A port, and what is needed to use it if it can be.
struct Found {
    info: DeviceInfo,
    usable: Option<(Arc<Context>, Port, PathBuf)>,
}

/// Every port of every RDMA device, or why there are none. The best for the calling thread is first.
pub fn devices(settings: &Settings) -> Result<Vec<DeviceInfo>> {
    let (usable, others): (Vec<_>, _) =
        survey(&VerbsSettings::of(settings))?.into_iter().map(|it| it.info).partition(|it| it.paths.is_ok());
    Ok(ranked(&usable).chain(others).collect())
}

fn ranked(ports: &[DeviceInfo]) -> impl Iterator<Item = DeviceInfo> {
    let order = ranking(&(0..).zip(ports.iter().map(|info| &info.site)).collect::<Vec<_>>(), Locality::here());
    order.into_iter().map(|index| ports[usize::from(index)].clone())
}

/// The best port for the calling thread among those that serve `path`.
pub(crate) fn best_serving(settings: &Settings, path: Path) -> Option<DeviceInfo> {
    ranked(&usable(settings)).find(|port| port.paths.is_ok_and(|paths| paths.contains(path)))
}

/// The NICs that the settings allow. They stay open while any worker has them.
pub(crate) fn shared_nics(settings: &Settings) -> Result<Arc<Nics>> {
    type Open = Vec<(VerbsSettings, Weak<Nics>)>;
    static OPEN: PerProcess<Mutex<Open>> = PerProcess::new();

    let (mut open, verbs_settings) = (lock(OPEN.get()), VerbsSettings::of(settings));
    open.retain(|(_, nics)| nics.strong_count() > 0);
    if let Some(nics) = open.iter().filter(|(known, _)| *known == verbs_settings).find_map(|(_, nics)| nics.upgrade()) {
        return Ok(nics);
    }
    let all = domains(&verbs_settings)?.into_iter().map(|domain| domain as _).collect();
    let nics = Arc::new(Nics::new(all, settings));
    open.push((verbs_settings, Arc::downgrade(&nics)));
    Ok(nics)
}

/// Opens the usable ports, in the order of their names.
pub(super) fn domains(settings: &VerbsSettings) -> Result<Vec<Arc<Domain>>> {
    let open = |Found { info, usable }| {
        let (context, port, folder) = usable?;
        let domain = Domain::open(context, port, folder, info.site, settings);
        let domain = domain.inspect_err(|error| selvedge_base::fault!("{} cannot be used: {error}", info.name));
        domain.ok().map(Arc::new)
    };
    Ok(survey(settings)?.into_iter().filter_map(open).collect())
}

/// The paths that some port serves.
pub(crate) fn served(settings: &Settings) -> Paths {
    usable(settings).iter().filter_map(|port| port.paths.ok()).flat_map(Paths::iter).collect()
}

/// The usable ports. Opening devices is slow, so any but an empty answer is remembered.
fn usable(settings: &Settings) -> Arc<[DeviceInfo]> {
    static KNOWN: Mutex<Vec<(VerbsSettings, Arc<[DeviceInfo]>)>> = Mutex::new(Vec::new());

    let settings = VerbsSettings::of(settings);
    // The lock is never waited for, since a fork may have copied it while it was held.
    if let Some(ports) =
        KNOWN.try_lock().ok().and_then(|known| Some(known.iter().find(|it| it.0 == settings)?.1.clone()))
    {
        return ports;
    }
    let found = survey(&settings).inspect_err(|error| tracing::debug!("no RDMA: {error}")).unwrap_or_default();
    found.iter().for_each(|port| tracing::debug!("found {}", port.info));
    let ports: Arc<[_]> = found.into_iter().map(|port| port.info).filter(|port| port.paths.is_ok()).collect();
    if let (Ok(mut known), false) = (KNOWN.try_lock(), ports.is_empty()) {
        known.push((settings, ports.clone()));
    }
    ports
}

fn survey(settings: &VerbsSettings) -> Result<Vec<Found>> {
    let libraries = library::load(settings.library.as_deref())?;
    let (mut count, mut found) = (0, Vec::new());
    // SAFETY: the list has `count` devices, and is freed after their last use.
    unsafe {
        let list = (libraries.verbs.ibv_get_device_list)(&mut count);
        if !list.is_null() {
            found.extend(
                std::slice::from_raw_parts(list, count as usize).iter().flat_map(|&it| ports(libraries, it, settings)),
            );
            (libraries.verbs.ibv_free_device_list)(list);
        }
    }
    if found.is_empty() {
        return Err(Error::Device("libibverbs finds no device: install its provider (ibverbs-providers)"));
    }
    found.sort_by_key(|it| (it.info.name.len(), it.info.name.clone(), it.info.port));
    Site::look_for_gpus(&mut found.iter_mut().map(|it| &mut it.info.site).collect::<Vec<_>>());
    Ok(found)
}

/// # Safety
/// `device` must come from a list that has not been freed.
unsafe fn ports(libraries: Libraries, device: *mut ibv_device, settings: &VerbsSettings) -> Vec<Found> {
    // SAFETY: the caller's promise. Its names are terminated.
    let (name, folder, context) = unsafe {
        let name = CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy();
        let folder = OsStr::from_bytes(CStr::from_ptr((&raw const (*device).ibdev_path).cast()).to_bytes());
        let context = Context::open(libraries, device, &name).map(Arc::new);
        (name, std::path::Path::new(folder), context)
    };
    let examine = |number: u8| {
        let usable = context.clone().and_then(|context| {
            if !settings.allows(&name, number) {
                return Err(Error::Device("SELVEDGE_RDMA_DEVICE leaves it out"));
            }
            let port = Port::query(&context, number, folder, settings)?;
            Ok((context, port, folder.to_owned()))
        });
        let paths = usable.as_ref().map(|(context, ..)| context.paths()).map_err(|&error| error);
        let facts =
            usable.as_ref().map(|(context, port, _)| (port.describe(context), port.attributes.link_layer, port.mtu()));
        let (detail, network, mtu) = facts.unwrap_or_default();
        let site = Site::read(folder, &name, number, network);
        Found {
            info: DeviceInfo { name: name.to_string(), port: number, detail, paths, site, mtu },
            usable: usable.ok(),
        }
    };
    (1..=context.as_ref().map_or(1, |context| context.attributes.phys_port_cnt)).map(examine).collect()
}
