//! Which MPI a command starts, and the settings that lead it to each face.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::{Face, Variables};
use crate::status::Status;

const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "oshrun", "prterun"];
/// The variables that matter to Selvedge on a remote rank, besides those that `run` sets.
const FORWARDED: [&str; 3] = ["SELVEDGE_", "FI_", "UCX_"];
/// A launcher gives each rank one of these.
const RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];
const OPEN_MPI_LIST: &str = "OMPI_MCA_mca_base_env_list";

type Settings = &'static [(&'static str, &'static str)];

const OPEN_MPI_FABRIC: Settings =
    &[("OMPI_MCA_pml", "cm"), ("OMPI_MCA_mtl", "ofi"), ("OMPI_MCA_btl", "ofi,self"), ("OMPI_MCA_osc", "rdma,sm")];
/// By default Open MPI takes UCX only on certain devices.
const OPEN_MPI_UCP: Settings = &[
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_osc", "ucx,sm"),
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
];
/// MPICH and Intel MPI would keep local traffic to themselves.
const MPICH_FABRIC: Settings = &[("MPIR_CVAR_CH4_NETMOD", "ofi"), ("MPIR_CVAR_NOLOCAL", "1")];
const MPICH_UCP: Settings = &[("MPIR_CVAR_CH4_NETMOD", "ucx"), ("MPIR_CVAR_NOLOCAL", "1")];
const INTEL_MPI: Settings = &[("I_MPI_FABRICS", "ofi"), ("I_MPI_OFI_LIBRARY_INTERNAL", "0")];

#[derive(Clone, Copy, PartialEq)]
enum Family {
    OpenMpi,
    Mpich,
    Intel,
}

pub struct Launch {
    /// The MPI whose launcher the command is. Any other command may start any MPI, or none.
    family: Option<Family>,
    /// Whether the command starts an MPI job, or is a rank of one.
    is_mpi: bool,
    wish: Option<Face>,
    open_mpi: Face,
    mpich: Face,
}

impl Launch {
    pub fn of(program: &OsStr, wish: Option<Face>) -> Result<Self> {
        let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
        let launcher = locate(program).filter(|_| LAUNCHERS.iter().any(|launcher| name.starts_with(launcher)));
        let family = launcher.as_deref().and_then(family_of);
        if (family, wish) == (Some(Family::Intel), Some(Face::Ucp)) {
            return Err(Status::Usage.because("Intel MPI can use only --face fabric"));
        }
        // Each MPI has a program that tells how it was built.
        let ask = |whose, tool: &str, option| {
            let beside = launcher.as_ref().map(|launcher| launcher.with_file_name(tool)).filter(|tool| tool.exists());
            let tool = beside.or_else(|| locate(tool.as_ref())).filter(|_| family.is_none_or(|family| family == whose));
            tool.and_then(|tool| output(&tool, option))
        };
        let open_mpi = wish.unwrap_or_else(|| match ask(Family::OpenMpi, "ompi_info", "--parsable") {
            Some(parts) if parts.contains("mca:pml:ucx:") => Face::Ucp,
            _ => Face::Fabric,
        });
        let mpich = wish.unwrap_or_else(|| match ask(Family::Mpich, "mpichversion", "--device") {
            Some(device) if device.contains("ucx") && !device.contains("ofi") => Face::Ucp,
            _ => Face::Fabric,
        });
        let is_mpi = launcher.is_some() || RANKS.iter().any(|name| std::env::var_os(name).is_some());
        Ok(Self { family, is_mpi, wish, open_mpi, mpich })
    }

    /// The faces whose libraries are loaded.
    pub fn faces(&self) -> Vec<Face> {
        match (self.wish, self.family) {
            (Some(face), _) => vec![face],
            (None, Some(Family::OpenMpi)) => vec![self.open_mpi],
            (None, Some(Family::Mpich)) => vec![self.mpich],
            (None, Some(Family::Intel)) => vec![Face::Fabric],
            (None, None) => vec![Face::Fabric, Face::Ucp],
        }
    }

    pub fn settings(&self) -> Vec<(&'static str, &'static str)> {
        let of_family = [
            (Family::OpenMpi, if self.open_mpi == Face::Ucp { OPEN_MPI_UCP } else { OPEN_MPI_FABRIC }),
            (Family::Mpich, if self.mpich == Face::Ucp { MPICH_UCP } else { MPICH_FABRIC }),
            (Family::Intel, if self.wish == Some(Face::Ucp) { &[] } else { INTEL_MPI }),
        ];
        let possible = of_family.into_iter().filter(|&(family, _)| self.may_be(family));
        let mut settings: Vec<_> = possible.flat_map(|(_, settings)| settings).copied().collect();
        // MPI cannot act on a lost peer, and would wait for it for ever.
        settings.extend(self.is_mpi.then_some(("SELVEDGE_LOST_PEER", "exit")));
        // Other programs choose a provider by name themselves.
        if self.family.is_some() && self.faces().contains(&Face::Fabric) {
            settings.push(("FI_PROVIDER", "selvedge"));
        }
        settings
    }

    /// A variable that must hold the path of the face's library, because the program opens it by name.
    pub fn library_variable(&self, face: Face) -> Option<&'static str> {
        (face == Face::Fabric && self.may_be(Family::Intel)).then_some("I_MPI_OFI_LIBRARY")
    }

    /// Makes the settings reach ranks on other hosts. Only Open MPI needs to be told.
    pub fn forward(&self, variables: &mut Variables, command: &mut Vec<OsString>) {
        if !self.may_be(Family::OpenMpi) {
            return;
        }
        let inherited = std::env::vars_os().map(|(name, _)| name);
        let inherited = inherited.filter(|name| FORWARDED.iter().any(|start| starts_with(name, start)));
        let mut names: Vec<_> = variables.keys().filter(|name| !starts_with(name, "OMPI_")).cloned().collect();
        names.extend(inherited.filter(|name| !variables.contains_key(name)));

        // Open MPI refuses to mix its two ways of naming variables. A script may use `-x`, so it gets neither.
        if let Some(mut list) = std::env::var_os(OPEN_MPI_LIST) {
            names.iter().for_each(|name| list.extend([";".as_ref(), name.as_os_str()]));
            variables.insert(OPEN_MPI_LIST.into(), list);
        } else if self.family.is_some() {
            let options: Vec<OsString> = names.into_iter().flat_map(|name| ["-x".into(), name]).collect();
            // A colon starts another program of the same job.
            let starts: Vec<_> = (0..command.len()).filter(|&at| at == 0 || command[at] == ":").collect();
            for at in starts.into_iter().rev() {
                command.splice(at + 1..at + 1, options.iter().cloned());
            }
        }
    }

    fn may_be(&self, family: Family) -> bool {
        self.family.is_none_or(|known| known == family)
    }
}

fn starts_with(name: &OsStr, start: &str) -> bool {
    name.as_encoded_bytes().starts_with(start.as_bytes())
}

fn family_of(launcher: &Path) -> Option<Family> {
    let version = output(launcher, "--version")?;
    let signs = [
        ("Open MPI", Family::OpenMpi),
        ("OpenRTE", Family::OpenMpi),
        ("Intel", Family::Intel),
        ("HYDRA", Family::Mpich),
    ];
    let first_line = version.lines().next()?;
    signs.into_iter().find(|(sign, _)| first_line.contains(sign)).map(|(_, family)| family)
}

/// Where the shell would find `program`.
fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(program)).find(|it| it.is_file())
}

fn output(program: &Path, option: &str) -> Option<String> {
    let output = Command::new(program).arg(option).stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
