//! `ucx.conf`: where UCX looks for it, and how it reads it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use selvedge_base::system::{files, installation};

/// A section that has one of these is for other processors' tuning, which is nothing to us.
const CONDITIONS: [&str; 2] = ["CPU ", "DMI "];

/// The settings in all the files, and then in the caller's own. A later one wins.
pub fn read_all(own: Option<&str>) -> Vec<(String, String)> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let installed = installation::prefix().map(|prefix| prefix.join("etc/ucx"));
    let folders = [Some("/etc/ucx".into()), installed, variable("HOME"), variable("UCX_CONFIG_DIR"), Some(".".into())];
    let paths = folders.into_iter().flatten().map(|folder| folder.join("ucx.conf")).chain(own.map(PathBuf::from));
    paths.flat_map(|path| read(&path)).collect()
}

fn read(path: &Path) -> Vec<(String, String)> {
    let complain = |what: &str| files::say(&format!("selvedge: {}: {what}; it is ignored\n", path.display()));
    match installation::read_text(path) {
        Ok(text) => parse(&text, |line| complain(&format!("line {line} is not UCX_NAME=value"))),
        Err(error) => {
            // A job may run in a folder, or under a home, that it cannot search.
            if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) && path.exists() {
                complain(&error.to_string());
            }
            Vec::new()
        }
    }
}

pub fn parse(text: &str, mut malformed: impl FnMut(usize)) -> Vec<(String, String)> {
    let (mut settings, mut is_conditional) = (Vec::new(), false);
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let is_comment = |&(at, _): &(usize, &str)| at == 0 || line[..at].ends_with(char::is_whitespace);
        let line = line[..line.match_indices(['#', ';']).find(is_comment).map_or(line.len(), |(at, _)| at)].trim();
        let pair = line.split_once(['=', ':']).map(|(name, value)| (name.trim(), value.trim()));
        match pair {
            _ if line.is_empty() => {}
            _ if line.starts_with('[') && line.ends_with(']') => is_conditional = false,
            Some((name, _)) if CONDITIONS.iter().any(|start| name.starts_with(start)) => is_conditional = true,
            _ if is_conditional => {}
            Some((name, value)) if name.contains("UCX_") && !name.contains(char::is_whitespace) => {
                settings.push((name.to_owned(), value.trim_matches(['"', '\'']).to_owned()));
            }
            _ => malformed(index + 1),
        }
    }
    settings
}

#[test]
fn a_file_is_read_as_ucx_reads_it() {
    let text = "# UCX_TLS=tcp\r\nUCX_A = sm,self ; why\r\n[Grace]\nCPU model=Grace\nUCX_B=1\n\n[all]\n\
                UCX_C: \"mlx5_0:1\"\rexport UCX_D=1\nUCX_E\nUCX_F=a#b\t# c";
    let mut malformed = Vec::new();
    let settings = parse(text, |line| malformed.push(line));
    let expected = [("UCX_A", "sm,self"), ("UCX_C", "mlx5_0:1"), ("UCX_F", "a#b")];
    assert_eq!(
        (settings, malformed),
        (expected.map(|(name, value)| (name.into(), value.into())).to_vec(), vec![9, 10])
    );
}
