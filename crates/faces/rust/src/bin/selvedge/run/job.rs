//! What a command starts: which MPI, if any, and what its programs need of that.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use selvedge_base::system::strict::RANK_VARIABLES;

const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "oshrun", "prterun"];
/// The calls of C, Fortran and mpi4py.
const SESSIONS: [&str; 3] = ["MPI_Session_init\0", "mpi_session_init_", "MPI.Session.Init("];
const RECOVERY: [&str; 4] = ["MPIX_Comm_shrink\0", "MPIX_Comm_revoke\0", ".Shrink(", ".Revoke("];
/// A program's dynamic symbols lie near its start.
const SEARCHED: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    OpenMpi,
    Mpich,
    Intel,
}

pub struct Job {
    /// Where in the command an MPI's launcher stands.
    pub launcher: Option<usize>,
    /// The MPI of the launcher, or else of a program in the command. Without one, it may start any MPI, or none.
    pub family: Option<Family>,
    /// Where that MPI's own programs may be.
    folders: Vec<PathBuf>,
    pub uses_sessions: bool,
    /// Whether it goes on after a rank's death.
    pub recovers: bool,
}

impl Job {
    /// Wrappers such as `nice` may come before the launcher.
    pub fn of(command: &[OsString]) -> Self {
        let is_launcher = |word: &OsString| {
            Path::new(word).file_name().is_some_and(|name| LAUNCHERS.iter().any(|it| super::starts_with(name, it)))
        };
        let launcher = command.iter().enumerate().filter(|(_, word)| is_launcher(word)).find_map(|(at, word)| {
            let path = locate(word).filter(|path| is_executable(path))?;
            Some((at, family_of(&path), path))
        });
        let after_launcher = launcher.as_ref().map_or(0, |(at, ..)| at + 1);
        let programs: Vec<_> = command[after_launcher..].iter().filter_map(|word| locate(word)).collect();
        let (family, home) = match &launcher {
            Some((_, family @ Some(_), path)) => (*family, Some(path.clone())),
            _ => programs.iter().find_map(|program| linked_mpi(program)).unzip(),
        };
        let homes = home.iter().cloned().chain(home.iter().filter_map(|path| path.canonicalize().ok()));
        let texts: Vec<_> = programs.iter().filter_map(|program| start_of(program)).collect();
        let uses = |calls: &[&str]| {
            calls.iter().any(|call| texts.iter().any(|text| memchr::memmem::find(text, call.as_bytes()).is_some()))
        };
        Self {
            launcher: launcher.map(|(at, ..)| at),
            family,
            folders: homes.filter_map(|path| Some(path.parent()?.to_owned())).collect(),
            uses_sessions: uses(&SESSIONS),
            recovers: uses(&RECOVERY) || command.iter().any(|word| word == "-disable-auto-cleanup"),
        }
    }

    pub fn may_be(&self, family: Family) -> bool {
        self.family.is_none_or(|known| known == family)
    }

    /// Whether it starts an MPI job, or is a rank of one.
    pub fn is_mpi(&self) -> bool {
        // Slurm numbers the tasks of any program.
        let is_rank = RANK_VARIABLES.iter().any(|name| !name.starts_with("SLURM") && std::env::var_os(name).is_some());
        self.launcher.is_some() || self.family.is_some() || is_rank
    }

    /// What the job's own MPI says of how it was built. Another MPI's tool on the `PATH` would mislead.
    pub fn ask(&self, tool: &str, option: &str) -> Option<String> {
        output(&self.folders.iter().map(|folder| folder.join(tool)).find(|tool| tool.exists())?, option.as_ref())
    }
}

fn family_of(launcher: &Path) -> Option<Family> {
    let version = output(launcher, "--version".as_ref())?;
    let signs = [
        ("Open MPI", Family::OpenMpi),
        ("OpenRTE", Family::OpenMpi),
        ("Intel", Family::Intel),
        ("HYDRA", Family::Mpich),
    ];
    let first_line = version.lines().next()?;
    signs.into_iter().find(|(sign, _)| first_line.contains(sign)).map(|(_, family)| family)
}

/// The MPI that a program is linked to, and that MPI's launcher.
fn linked_mpi(program: &Path) -> Option<(Family, PathBuf)> {
    let is_linked = |text: Vec<u8>| text.starts_with(b"\x7fELF") && memchr::memmem::find(&text, b"libmpi").is_some();
    let libraries = start_of(program).is_some_and(is_linked).then(|| output("ldd".as_ref(), program.as_os_str()))??;
    let library =
        libraries.split_whitespace().find(|word| word.contains("/libmpi.so") || word.contains("/libmpich.so"))?;
    let launcher = Path::new(library).ancestors().take(4).map(|it| it.join("bin/mpiexec")).find(|it| it.exists())?;
    // Where two MPIs share a folder, the launcher may be the other's.
    let is_open_mpi = libraries.contains("libopen-pal");
    family_of(&launcher).filter(|&it| (it == Family::OpenMpi) == is_open_mpi).map(|family| (family, launcher))
}

fn start_of(file: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(file).ok()?.take(SEARCHED).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn is_executable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// The file that a word names: as the shell would find it, or else in this folder, as a launcher or interpreter would.
pub fn locate(word: &OsStr) -> Option<PathBuf> {
    let search = std::env::var_os("PATH").filter(|_| !word.as_encoded_bytes().contains(&b'/')).unwrap_or_default();
    let on_path = std::env::split_paths(&search).filter(|it| !it.as_os_str().is_empty()).map(|it| it.join(word));
    on_path.filter(|it| is_executable(it)).chain([Path::new(".").join(word)]).find(|it| it.is_file())
}

pub fn output(program: &Path, argument: &OsStr) -> Option<String> {
    let output = Command::new(program).arg(argument).stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
