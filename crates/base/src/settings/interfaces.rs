//! The choice of network interfaces: by name or by subnet, and by leaving some out.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::settings::Settings;
use crate::settings::value::{Parsed, is_any, items};

/// Starts the items that are left out.
const EXCLUDE: [char; 2] = ['^', '!'];

/// Checks a list, and cuts it into its items.
pub(crate) fn parse(text: &str) -> Parsed<Vec<String>> {
    let list: Vec<_> = items(text).filter(|item| !is_any(item, &["all"])).map(str::to_owned).collect();
    for item in list.iter().map(|item| item.trim_start_matches(EXCLUDE)) {
        // No interface's name has a slash.
        if item.contains('/') && item.parse::<IpNet>().is_err() {
            return Err(format!("`{item}` is not a subnet such as 10.1.0.0/16 or fd00::/64"));
        }
    }
    match list.last() {
        Some(last) if last.trim_start_matches(EXCLUDE).is_empty() => Err(format!("nothing follows `{last}`")),
        _ => Ok(list),
    }
}

fn matches(item: &str, name: &str, ip: IpAddr) -> bool {
    item == name
        || item.strip_suffix('*').is_some_and(|start| name.starts_with(start))
        || item.parse() == Ok(ip)
        || item.parse::<IpNet>().is_ok_and(|subnet| subnet.contains(&ip))
}

impl Settings {
    /// Names each interface that is asked for, and is not among those that are up and have an address.
    pub fn warn_of_absent_interfaces<'a>(&self, present: impl Iterator<Item = (&'a str, IpAddr)> + Clone) {
        let wanted = self.interfaces.iter().take_while(|item| !item.starts_with(EXCLUDE));
        let absent: Vec<_> =
            wanted.filter(|item| !present.clone().any(|(name, ip)| matches(item, name, ip))).cloned().collect();
        if !absent.is_empty() {
            let setting = self.alias_of("INTERFACES").unwrap_or("SELVEDGE_INTERFACES");
            crate::fault!("{setting} names {}, which is not up with an address on this host", absent.join(" and "));
        }
    }
    /// The place of an interface's address in the order of preference, unless it may not be used.
    pub fn rank_of(&self, name: &str, ip: IpAddr) -> Option<usize> {
        let first_excluded = self.interfaces.iter().position(|item| item.starts_with(EXCLUDE));
        let (wanted, excluded) = self.interfaces.split_at(first_excluded.unwrap_or(self.interfaces.len()));
        if excluded.iter().any(|item| matches(item.trim_start_matches(EXCLUDE), name, ip)) {
            return None;
        }
        if wanted.is_empty() { Some(0) } else { wanted.iter().position(|item| matches(item, name, ip)) }
    }
}
