//! The files of this installation.

use std::fs::File;
use std::io::{Error, Read, Result};
use std::path::{Path, PathBuf};

/// Reads a file of settings as an editor may have saved it: in UTF-8, or in UTF-16 with its mark.
pub fn read_text(path: &Path) -> Result<String> {
    const LONGEST: usize = 1 << 20;
    let mut bytes = Vec::new();
    if File::open(path)?.take(LONGEST as u64 + 1).read_to_end(&mut bytes)? > LONGEST {
        return Err(Error::other("it is longer than 1 MiB"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The directory that this code is installed under: the one above its `bin` or `lib`.
pub fn prefix() -> Option<PathBuf> {
    let maps = String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?).into_owned();
    let holds_us = |line: &&str| {
        let mut ends = line.split([' ', '-']).map(|end| usize::from_str_radix(end, 16).unwrap_or(0));
        (ends.next().unwrap_or(0)..ends.next().unwrap_or(0)).contains(&(prefix as *const ()).addr())
    };
    let line = maps.lines().find(holds_us)?;
    let mut folders = Path::new(&line[line.find('/')?..]).ancestors().skip(1).take(2);
    folders.find(|it| it.ends_with("bin") || it.ends_with("lib"))?.parent().map(Into::into)
}
