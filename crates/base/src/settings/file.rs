//! A site's defaults, from `selvedge.toml`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use crate::settings::{Origin, SettingError, Settings, find};
use crate::system::installation;

/// Names the one file to read, in place of the usual ones.
pub const CONFIG: &str = "SELVEDGE_CONFIG";
const NAME: &str = "selvedge.toml";

impl Settings {
    /// Applies `named`, or else the files of the host and of this installation, of which the second wins.
    pub(super) fn read_files(&mut self, named: Option<PathBuf>) -> Vec<SettingError> {
        let must_exist = named.is_some();
        let usual = || [Some("/etc".into()), installation::prefix().map(|prefix| prefix.join("etc"))];
        let mut paths: Vec<_> =
            named.map_or_else(|| usual().into_iter().flatten().map(|it| it.join(NAME)).collect(), |path| vec![path]);
        paths.dedup();
        let read = |path: &PathBuf| match installation::read_text(path) {
            Ok(text) => self.read_toml(path, &text),
            Err(error) if !must_exist && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Vec::new()
            }
            Err(error) => vec![SettingError::File { path: path.clone(), reason: error.to_string() }],
        };
        paths.iter().flat_map(read).collect()
    }

    pub(super) fn read_toml(&mut self, path: &Path, text: &str) -> Vec<SettingError> {
        let in_file = |reason| SettingError::File { path: path.to_owned(), reason };
        let table = match text.parse::<Table>() {
            Ok(table) => table,
            Err(error) => {
                // The parser's own text quotes the line, which may hold the key.
                let line =
                    error.span().map_or(0, |span| text.as_bytes()[..span.start].split(|&it| it == b'\n').count());
                return vec![in_file(format!(
                    "line {line} is not TOML ({}), so none of the file counts",
                    error.message()
                ))];
            }
        };
        let (origin, mut seen) = (Origin::File(String::leak(path.display().to_string())), Vec::new());
        let mut apply = |(name, value): (String, Option<String>)| {
            let index = find(&name).map_err(|error| error.to_string())?;
            let value = value.ok_or_else(|| format!("{name} must be text, a number, a switch or a list"))?;
            if seen.contains(&index) {
                return Err(format!("{name} is set twice"));
            }
            seen.push(index);
            self.apply(index, &name, &value, origin).map_err(|error| error.to_string())
        };
        flatten("", table).into_iter().filter_map(|entry| apply(entry).err()).map(in_file).collect()
    }
}

/// `device` in `[rdma]` is `rdma_device`.
fn flatten(prefix: &str, table: Table) -> Vec<(String, Option<String>)> {
    let entries = |(name, value): (String, Value)| match value {
        Value::Table(inner) => flatten(&format!("{prefix}{name}_"), inner),
        value => vec![(format!("{prefix}{name}"), spell(value))],
    };
    table.into_iter().flat_map(entries).collect()
}

/// A value as it would stand in an environment variable.
fn spell(value: Value) -> Option<String> {
    Some(match value {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(switch) => switch.to_string(),
        Value::Array(items) => items.into_iter().map(spell).collect::<Option<Vec<_>>>()?.join(","),
        Value::Datetime(_) | Value::Table(_) => return None,
    })
}
