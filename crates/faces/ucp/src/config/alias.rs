//! The settings of UCX's that mean something here, and how their values translate into ours.

use selvedge_base::settings::{Origin, Path, Paths, SettingError, Settings, parse_size};

use super::net_devices::{NetDevices, selection};

pub struct Alias {
    pub name: &'static str,
    /// The setting that it stands for, without its prefix.
    pub ours: &'static str,
    translate: fn(&str) -> String,
}

pub const ALIASES: [Alias; 11] = [
    Alias { name: TLS, ours: "TRANSPORTS", translate: |list| transports(list).to_string() },
    Alias { name: NET_DEVICES, ours: "INTERFACES", translate: str::to_owned },
    Alias { name: "UCX_TCP_PORT_RANGE", ours: "PORT_RANGE", translate: |it| if it == "0" { "any" } else { it }.into() },
    Alias { name: "UCX_RCACHE_ENABLE", ours: "RDMA_CACHE", translate: switch },
    Alias { name: "UCX_LOG_LEVEL", ours: "LOG_LEVEL", translate: str::to_owned },
    Alias { name: "UCX_ZCOPY_THRESH", ours: "ZERO_COPY_THRESHOLD", translate: threshold },
    Alias { name: "UCX_RNDV_THRESH", ours: "RENDEZVOUS_THRESHOLD", translate: threshold },
    Alias { name: "UCX_IB_TRAFFIC_CLASS", ours: "RDMA_TRAFFIC_CLASS", translate: str::to_owned },
    Alias { name: "UCX_IB_SL", ours: "RDMA_SERVICE_LEVEL", translate: str::to_owned },
    Alias { name: "UCX_IB_GID_INDEX", ours: "RDMA_GID_INDEX", translate: str::to_owned },
    Alias { name: "UCX_IB_PKEY", ours: "RDMA_PKEY", translate: str::to_owned },
];

const TLS: &str = "UCX_TLS";
const NET_DEVICES: &str = "UCX_NET_DEVICES";

/// The names in `UCX_TLS` that stand for whole paths.
const FAMILIES: &[(&[&str], &[Path])] = &[
    (&["all"], &[Path::Shm, Path::Tcp, Path::Udp, Path::Rc, Path::Ud, Path::Efa]),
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
    (&["rc_v", "rc_verbs", "dc", "dc_x", "dc_mlx5"], &[Path::Rc]),
    (&["rc_x", "rc_mlx5", "mlx5"], &[Path::Rc, Path::Mlx5]),
    (&["ud_v", "ud_verbs", "ud_x", "ud_mlx5"], &[Path::Ud]),
];

impl Alias {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALIASES.iter().find(|alias| alias.name == name)
    }

    pub fn apply(&self, settings: &mut Settings, value: &str) -> Result<(), SettingError> {
        if self.name == NET_DEVICES {
            let NetDevices { ports, interfaces } = NetDevices::parse(value);
            // A list that is refused must not leave its other half in force.
            let mut changed = settings.clone();
            for (ours, list) in [("RDMA_DEVICE", ports), (self.ours, interfaces)] {
                if !list.is_empty() {
                    changed.set_alias(ours, self.name, &list)?;
                }
            }
            *settings = changed;
            return Ok(());
        }
        settings.set_alias(self.ours, self.name, &(self.translate)(value))
    }

    /// The value in force, as UCX would spell it. That is `given`, unless another setting has won.
    pub fn show(&self, settings: &Settings, given: Option<&str>) -> String {
        let entry = settings
            .entries()
            .find(|entry| entry.name.strip_prefix(selvedge_base::settings::PREFIX) == Some(self.ours));
        let entry = entry.expect("an alias stands for a setting");
        match given {
            Some(given) if !matches!(entry.origin, Origin::Environment | Origin::Program) => given.to_owned(),
            // Callers look for their kind of GPU in a list, and every path carries them all.
            _ if self.name == TLS && settings.transports != Paths::ALL => {
                let names = settings.transports.iter().map(|path| if path == Path::Efa { "srd" } else { path.name() });
                names.chain(["cuda", "rocm", "ze"]).collect::<Vec<_>>().join(",")
            }
            _ if self.ours.ends_with("THRESHOLD") => entry.value.replace("iB", ""),
            _ => entry.value,
        }
    }
}

/// Checks a setting that has no effect here, if its name tells what UCX would take.
pub fn check_unused(name: &str, value: &str) -> Result<(), SettingError> {
    let size = threshold(value);
    let is_word = ["auto", "inf"].iter().any(|word| size.eq_ignore_ascii_case(word));
    if is_word || !name.ends_with("_SEG_SIZE") && !name.ends_with("_CHUNK_SIZE") {
        return Ok(());
    }
    let invalid = |reason| SettingError::Invalid { name: name.to_owned(), value: value.to_owned(), reason };
    parse_size(&size).map(drop).map_err(invalid)
}

/// Of "intra:8k,inter:64k", the last counts. UCX takes a negative size as a huge one.
fn threshold(value: &str) -> String {
    let last = value.rsplit(':').next().unwrap_or(value).trim();
    if last.strip_prefix('-').is_some_and(|size| parse_size(size).is_ok_and(|size| size > 0)) { "inf" } else { last }
        .to_owned()
}

/// UCX has a third position, which takes what it can get.
fn switch(value: &str) -> String {
    match &*value.to_ascii_lowercase() {
        "try" | "auto" | "y" => "on".to_owned(),
        "n" => "off".to_owned(),
        other => other.to_owned(),
    }
}

/// The paths that `UCX_TLS` allows. Names of device back ends allow none.
fn transports(list: &str) -> Paths {
    let (excludes, names) = selection(list);
    let table = FAMILIES.iter().chain(if excludes { &[] } else { MECHANISMS });
    let names: Vec<_> = names.map(|name| name.trim_start_matches('\\')).collect();
    let rows = table.filter(|(spellings, _)| spellings.iter().any(|spelling| names.contains(spelling)));
    let named: Paths = rows.flat_map(|(_, paths)| paths.iter().copied()).collect();
    let allowed = if excludes { Paths::ALL.iter().filter(|&path| !named.contains(path)).collect() } else { named };
    allowed.iter().chain([Path::Loopback]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn thresholds_take_ucxs_spellings() {
        let alias = super::Alias::named("UCX_RNDV_THRESH").unwrap();
        for (given, size) in [
            ("INF", Some(usize::MAX)),
            ("-1", Some(usize::MAX)),
            ("auto", None),
            ("0", Some(0)),
            ("1b", Some(1)),
            ("8KB", Some(8192)),
            ("intra:1k,inter:2M", Some(2 << 20)),
        ] {
            let mut settings = super::Settings::default();
            alias.apply(&mut settings, given).unwrap();
            assert_eq!((settings.rendezvous_threshold, alias.show(&settings, Some(given)).as_str()), (size, given));
        }
    }

    #[test]
    fn an_rdma_port_restricts_only_rdma() {
        for (list, ports, interfaces) in [
            ("mlx5_0:1", Some("mlx5_0:1"), vec![]),
            ("mlx5_0:1, eth0,mlx5_3:2", Some("mlx5_0:1,mlx5_3:2"), vec!["eth0"]),
            ("^mlx5_2:1", Some("^mlx5_2:1"), vec![]),
            ("eth0", None, vec!["eth0"]),
        ] {
            let mut settings = super::Settings::default();
            super::Alias::named(super::NET_DEVICES).unwrap().apply(&mut settings, list).unwrap();
            assert_eq!(settings.rdma_device.as_deref(), ports);
            assert_eq!(settings.interfaces, interfaces);
        }
    }

    #[test]
    fn transport_lists_choose_paths() {
        for (list, paths) in [
            ("all", "all"),
            ("self", "self"),
            ("sm,self,cuda_copy", "shm"),
            ("posix, tcp", "shm,tcp"),
            ("\\rc_verbs,ud:aux", "rc"),
            ("^ib,sm", "tcp,udp"),
            ("rc_x,sm", "shm,rc,mlx5"),
            ("^tcp", "shm,udp,rc,ud,efa"),
            ("^cma,cuda", "all"),
        ] {
            assert_eq!(super::transports(list).to_string(), paths, "UCX_TLS={list}");
        }
    }

    #[test]
    fn a_list_of_devices_with_a_bad_interface_sets_no_port() {
        let mut settings = super::Settings::default();
        assert!(super::Alias::named(super::NET_DEVICES).unwrap().apply(&mut settings, "mlx5_0:1,10.0.0.0/99").is_err());
        assert_eq!(settings.rdma_device, None);
    }
}
