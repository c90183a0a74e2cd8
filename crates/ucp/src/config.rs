//! UCX's settings, and what they mean here.

use std::io::Write as _;

use selvedge_settings::{PREFIX, Path, Paths, SettingError, Settings};
use selvedge_ucp_abi::*;

use crate::export::{Out, Text};
use crate::fault::{Result, Status, invalid};

/// `ucp_config_t`.
pub struct Config {
    pub settings: Settings,
}

/// The names in `UCX_TLS` that stand for whole paths.
const FAMILIES: &[(&[&str], &[Path])] = &[
    (&["all"], &Path::ALL),
    (&["sm", "shm", "mm"], &[Path::Shm]),
    (&["tcp"], &[Path::Tcp]),
    (&["rc"], &[Path::Rc]),
    (&["ud"], &[Path::Ud]),
    (&["srd"], &[Path::Efa]),
    (&["ib"], &[Path::Rc, Path::Ud, Path::Efa]),
];

/// The names of single mechanisms. Asking for one allows its path, but excluding one leaves the path to the others.
const MECHANISMS: &[(&[&str], &[Path])] = &[
    (&["posix", "sysv", "xpmem", "cma", "knem"], &[Path::Shm]),
    (&["rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5"], &[Path::Rc]),
    (&["ud_v", "ud_verbs", "ud_x", "ud_mlx5"], &[Path::Ud]),
];

impl Config {
    /// Reads `file`, then `UCX_*`, then `PREFIX_UCX_*`. A later value wins, and `SELVEDGE_*` wins over all.
    pub fn read(prefix: Option<&str>, file: Option<&str>) -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let environment: Vec<_> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let lines = file.and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
        let listed = lines.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.trim(), value));
        let variables = environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let prefixed =
            variables.clone().filter_map(|(name, value)| Some((name.strip_prefix(prefix?)?.strip_prefix('_')?, value)));

        let mut config = Self { settings: Settings::process().clone() };
        let mut unused = Vec::new();
        for (name, value) in listed.chain(variables.clone()).chain(prefixed) {
            match name.strip_prefix("UCX_").map(|bare| config.set(bare, value)) {
                Some(Ok(false)) => unused.push(name),
                Some(Err(error)) => drop(writeln!(std::io::stderr(), "selvedge: {error}; it is ignored")),
                Some(Ok(true)) | None => {}
            }
        }
        config.settings.start_logging();
        if !unused.is_empty() {
            tracing::info!("unused settings: {}", unused.join(" "));
        }
        config
    }

    /// Applies `UCX_<name>`, and says whether it means anything here.
    fn set(&mut self, name: &str, value: &str) -> std::result::Result<bool, SettingError> {
        let value = value.trim();
        // Of "intra:8k,inter:64k", the last counts.
        let threshold = || value.rsplit(':').next().unwrap_or(value).to_owned();
        if name == "NET_DEVICES" && value.contains(':') && !value.starts_with('^') {
            let port = selection(value).1.find(|name| name.contains(':')).unwrap_or(value);
            self.settings.set_alias("RDMA_DEVICE", "UCX_NET_DEVICES", port)?;
        }
        let (ours, alias, value) = match name {
            _ if value.is_empty() => return Ok(false),
            "TLS" => ("TRANSPORTS", "UCX_TLS", transports(value).to_string()),
            "NET_DEVICES" => ("INTERFACES", "UCX_NET_DEVICES", interfaces(value)),
            "LOG_LEVEL" => ("LOG_LEVEL", "UCX_LOG_LEVEL", value.to_owned()),
            "ZCOPY_THRESH" => ("ZERO_COPY_THRESHOLD", "UCX_ZCOPY_THRESH", threshold()),
            "RNDV_THRESH" => ("RENDEZVOUS_THRESHOLD", "UCX_RNDV_THRESH", threshold()),
            _ => return Ok(false),
        };
        self.settings.set_alias(ours, alias, &value).map(|()| true)
    }

    fn modify(&mut self, name: &str, value: &str) -> Result<()> {
        let used = match name.starts_with(PREFIX) {
            true => self.settings.set(name, value).map(|()| true),
            false => self.set(name, value),
        };
        match used {
            Ok(true) => self.settings.start_logging(),
            Ok(false) => tracing::info!("unused settings: UCX_{name}"),
            Err(error) => {
                tracing::warn!("{error}");
                return Err(invalid("the setting was refused"));
            }
        }
        Ok(())
    }
}

/// Splits a list into whether it starts with `^`, which excludes, and its names.
fn selection(list: &str) -> (bool, impl Iterator<Item = &str>) {
    (list.starts_with('^'), list.trim_start_matches('^').split(',').map(str::trim))
}

/// The paths that `UCX_TLS` allows. Names of device back ends allow none.
fn transports(list: &str) -> Paths {
    let (excludes, names) = selection(list);
    let table = FAMILIES.iter().chain(if excludes { &[] } else { MECHANISMS });
    let names: Vec<_> = names.map(|name| name.trim_start_matches('\\')).collect();
    let rows = table.filter(|(spellings, _)| spellings.iter().any(|spelling| names.contains(spelling)));
    let named: Paths = rows.flat_map(|(_, paths)| paths.iter().copied()).collect();
    Path::ALL.into_iter().filter(|&path| path == Path::Loopback || named.contains(path) != excludes).collect()
}

/// The interfaces that `UCX_NET_DEVICES` allows. An RDMA port such as `mlx5_0:1` stands for its device's interfaces.
fn interfaces(list: &str) -> String {
    let folder = |path: &str| {
        let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect::<Vec<_>>()
    };
    let (excludes, names) = selection(list);
    let resolve = |name: &str| match name.split_once(':') {
        Some((device, _)) => folder(&format!("/sys/class/infiniband/{device}/device/net")),
        None => vec![name.to_owned()],
    };
    let named: Vec<_> = names.flat_map(resolve).collect();
    if !excludes {
        return named.join(",");
    }
    let all = selvedge_endpoint::interfaces(&Settings::default());
    let others: Vec<_> = all.into_iter().map(|interface| interface.name).filter(|name| !named.contains(name)).collect();
    others.join(",")
}

exports! {
    fn ucp_config_read(env_prefix: Option<Text>, filename: Option<Text>, config_p: Out<Box<Config>>) -> Status {
        let (prefix, file) = (env_prefix.map(Text::read), filename.map(Text::read));
        config_p.set(Box::new(Config::read(prefix.as_deref(), file.as_deref())));
        Ok(UCS_OK)
    }

    fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> Status {
        config.modify(&name.read(), &value.read()).map(|()| UCS_OK)
    }

    fn ucp_config_release(config: Box<Config>) {
        drop(config);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn transport_lists_choose_paths() {
        for (list, paths) in [
            ("all", "all"),
            ("self", "self"),
            ("sm,self,cuda_copy", "shm"),
            ("posix, tcp", "shm,tcp"),
            ("\\rc_verbs,ud:aux", "rc"),
            ("^ib,sm", "tcp,udp"),
            ("^cma,cuda", "all"),
        ] {
            assert_eq!(super::transports(list).to_string(), paths, "UCX_TLS={list}");
        }
    }
}
