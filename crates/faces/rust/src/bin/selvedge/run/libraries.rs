//! Finds our libraries.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Face, quote};
use crate::status::Status;

/// Our libraries hold this text, and those that they replace do not.
const MARK: &[u8] = selvedge_base::settings::PREFIX.as_bytes();

/// Looks in `directory`, or else where an installation or a build leaves the library, seen from this program.
pub fn find(face: Face, directory: Option<&Path>) -> Result<PathBuf> {
    let (installed, built) = match face {
        Face::Fabric => ("libfabric.so.1", "libfabric.so"),
        Face::Ucp => ("libucp.so.0", "libucp.so"),
    };
    let program = std::env::current_exe()?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let candidates = match directory {
        Some(directory) => [directory.join(installed), directory.join(built)],
        None => [prefix.join("lib").join(installed), program.with_file_name(built)],
    };
    let is_ours = |path: &&PathBuf| std::fs::read(path).is_ok_and(|bytes| memchr::memmem::find(&bytes, MARK).is_some());
    let Some(library) = candidates.iter().find(is_ours) else {
        let missing = format!("Selvedge's {installed} is not at {}", candidates[0].display());
        return Err(Status::Usage.because(match directory {
            Some(_) => missing,
            None if candidates[0].exists() => format!("{missing}; name its directory with --lib"),
            None => format!("{missing}. This installs it:\n  {}", install_command(prefix)),
        }));
    };
    let library = std::path::absolute(library)?;
    if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        let reason = format!("LD_PRELOAD cannot name {}, which has a space or a colon in it", library.display());
        return Err(Status::Usage.because(reason));
    }
    Ok(library)
}

/// `cargo install` installs no libraries, but it leaves the source from which they can be built.
fn install_command(prefix: &Path) -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3).filter(|it| it.join("Makefile").exists());
    let source = source.map_or("SELVEDGE_SOURCE".to_owned(), |source| quote(&source.to_string_lossy()));
    format!("make -C {source} install PARTS='fabric plugin ucp' PREFIX={}", quote(&prefix.to_string_lossy()))
}
