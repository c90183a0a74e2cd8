//! The variables, and the changes to a command, that put a job on Selvedge: all of them, or none.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use super::job::{self, Family, Job};
use super::preload::{self, PRELOAD};
use super::{Face, libraries, open_mpi, rank};
use crate::status::Status;

pub type Variables = BTreeMap<OsString, OsString>;

/// How one MPI gets onto Selvedge.
#[derive(Default)]
pub struct Route {
    pub faces: Vec<Face>,
    /// It does not get there without these.
    pub needed: Vec<(String, &'static str)>,
    /// These yield to the user's own.
    pub wanted: Vec<(&'static str, &'static str)>,
}

pub struct Plan {
    pub variables: Variables,
    pub command: Vec<OsString>,
    /// Our libraries, as `LD_PRELOAD` lists them.
    pub libraries: String,
    job: Job,
}

pub enum Verdict {
    On(Plan),
    /// The job can run only without Selvedge, for this reason.
    Off(String),
}

fn mpich(job: &Job, wanted: Option<Face>) -> Result<Route, String> {
    let on_path = || job::output(&job::locate("mpichversion".as_ref())?, "--device".as_ref());
    let device = job.ask("mpichversion", "--device").or_else(|| job.family.is_none().then(on_path)?);
    let given = std::env::var("MPIR_CVAR_CH4_NETMOD").ok().filter(|it| !it.is_empty());
    let is_open = |&(face, name): &(Face, &str)| {
        wanted.is_none_or(|wanted| wanted == face)
            && device.as_ref().is_none_or(|device| device.contains(name))
            && (wanted.is_some() || given.as_ref().is_none_or(|given| given.eq_ignore_ascii_case(name)))
    };
    let Some((face, name)) = [(Face::Fabric, "ofi"), (Face::Ucp, "ucx")].into_iter().find(is_open) else {
        let device = device.unwrap_or_default();
        return Err(format!(
            "MPICH cannot use that face with {}",
            device.split_whitespace().collect::<Vec<_>>().join(" ")
        ));
    };
    if device.is_none() && wanted.is_none() {
        return Ok(Route { faces: vec![Face::Fabric, Face::Ucp], ..Route::default() });
    }
    // It would keep local traffic to itself. On its UCX device it must, or a receive from any source hangs.
    let wanted = (face == Face::Fabric).then_some(("MPIR_CVAR_NOLOCAL", "1"));
    Ok(Route { faces: vec![face], needed: vec![("MPIR_CVAR_CH4_NETMOD".into(), name)], wanted: Vec::from_iter(wanted) })
}

fn intel(wanted: Option<Face>) -> Result<Route, String> {
    if wanted == Some(Face::Ucp) {
        return Err("Intel MPI can use only --face fabric".into());
    }
    let (needed, wanted) = (vec![("I_MPI_OFI_LIBRARY_INTERNAL".into(), "0")], vec![("I_MPI_FABRICS", "ofi")]);
    Ok(Route { faces: vec![Face::Fabric], needed, wanted })
}

impl Plan {
    pub fn make(mut command: Vec<OsString>, wanted: Option<Face>, lib: Option<&Path>) -> Result<Verdict> {
        let job = Job::of(&command);
        let route_of = |family| match family {
            Family::OpenMpi => open_mpi::route(&job, &command, wanted),
            Family::Mpich => mpich(&job, wanted),
            Family::Intel => intel(wanted),
        };
        let routes = match job.family.map(route_of) {
            Some(Ok(route)) => vec![route],
            Some(Err(reason)) if wanted.is_some() => return Err(Status::Usage.because(reason)),
            Some(Err(reason)) => return Ok(Verdict::Off(reason)),
            None => [Family::OpenMpi, Family::Mpich, Family::Intel].into_iter().flat_map(route_of).collect(),
        };
        let is_loaded = |face: &Face| match job.family {
            Some(_) => routes[0].faces.contains(face),
            None => wanted.is_none_or(|wanted| wanted == *face),
        };
        let faces: Vec<_> = [Face::Fabric, Face::Ucp].into_iter().filter(is_loaded).collect();
        let found = faces.iter().map(|&face| libraries::find(face, lib)).collect::<Result<Vec<_>>>()?;
        let libraries = found.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(":");

        let mut variables = Variables::new();
        let mut wanted: Vec<_> = routes.iter().flat_map(|route| &route.wanted).copied().collect();
        // MPI cannot act on a lost peer, and would wait for it for ever.
        let is_set_by_site = selvedge::Settings::from_environment().0.is_given("LOST_PEER");
        wanted.extend((job.is_mpi() && !job.recovers && !is_set_by_site).then_some(("SELVEDGE_LOST_PEER", "exit")));
        wanted.retain(|(name, _)| std::env::var_os(name).is_none_or(|value| value.is_empty()));
        variables.extend(wanted.into_iter().map(|(name, value)| (name.into(), value.into())));
        variables.extend(routes.iter().flat_map(|it| &it.needed).map(|(name, value)| (name.into(), value.into())));
        if faces[0] == Face::Fabric {
            // Other programs choose a provider by name themselves, but one that the site has named would hide us.
            let is_hidden = std::env::var("FI_PROVIDER").is_ok_and(|list| hides_us(&list));
            if job.family.is_some() || is_hidden {
                variables.insert("FI_PROVIDER".into(), if job.family.is_some() { "selvedge" } else { "" }.into());
            }
            if job.may_be(Family::Intel) {
                variables.insert("I_MPI_OFI_LIBRARY".into(), found[0].clone().into());
            }
        }
        variables
            .insert(PRELOAD.into(), preload::merge(&libraries, &std::env::var(PRELOAD).unwrap_or_default()).into());
        variables.extend(preload::sanitizer_options());
        preload::merge_into_command(&libraries, &mut command);
        Ok(Verdict::On(Self { variables, command, libraries, job }))
    }

    /// Makes the variables reach every rank, those on other hosts and those that are spawned later too.
    pub fn reach_ranks(&mut self) -> Result<()> {
        if self.job.may_be(Family::OpenMpi) && !rank::is_inside() {
            rank::enlist(&mut self.variables, &self.libraries)?;
        } else if let Some(launcher) = self.job.launcher {
            self.name_to_hydra(launcher);
        }
        Ok(())
    }

    /// Hydra passes the environment on, unless it is told to pass none or a list.
    fn name_to_hydra(&mut self, launcher: usize) {
        let has = |names: [&str; 2]| {
            self.command[launcher..].iter().any(|word| names.contains(&word.to_string_lossy().trim_start_matches('-')))
        };
        if has(["genvnone", "genvlist"]) || has(["envnone", "envlist"]) {
            let is_named = |name: &OsString| self.command.contains(name);
            let unnamed = self.variables.iter().filter(|(name, _)| !is_named(name));
            let options: Vec<_> =
                unnamed.flat_map(|(name, value)| ["-genv".into(), name.clone(), value.clone()]).collect();
            self.command.splice(launcher + 1..launcher + 1, options);
        }
    }
}

/// Whether a list of providers, such as `verbs;ofi_rxm`, has none that we answer to.
fn hides_us(list: &str) -> bool {
    let is_ours = |name: &str| ["selvedge", "tcp", "net", "shm", "sockets", "udp"].contains(&name.trim());
    !list.is_empty() && !list.starts_with('^') && !list.split([',', ';']).any(is_ours)
}
