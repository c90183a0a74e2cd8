//! Configurations: where UCX's settings are read from, and which of them wins.

pub mod alias;
pub mod file;
mod net_devices;

use std::collections::BTreeMap;

use crate::abi::*;
use selvedge_base::settings::{PREFIX, SettingError, Settings};

use crate::export::{Out, Text};
use crate::fault::{Result, Status, invalid};
use alias::{ALIASES, Alias};

/// `ucp_config_t`.
pub struct Config {
    pub settings: Settings,
    /// UCX's settings as they were spelled, since callers read them back.
    pub given: BTreeMap<String, String>,
}

/// One of UCX's settings, for printing.
pub struct Line<'a> {
    pub name: &'a str,
    pub value: String,
    /// The setting that it stands for, without its prefix.
    pub ours: Option<&'static str>,
}

impl Config {
    /// Reads each `ucx.conf`, then `file`, then `UCX_*`, then `PREFIX_UCX_*`. A later value wins, and `SELVEDGE_*` wins over all.
    pub fn read(prefix: Option<&str>, file: Option<&str>) -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let mut given = file::read_all(file);
        given.extend(std::env::vars_os().map(|(name, value)| (text(name), text(value))));
        let variables = given.iter().map(|(name, value)| (&**name, &**value)).filter(|(_, it)| !it.trim().is_empty());
        let prefixed =
            variables.clone().filter_map(|(name, value)| Some((name.strip_prefix(prefix?)?.strip_prefix('_')?, value)));

        let mut config = Self { settings: Settings::process().clone(), given: BTreeMap::new() };
        let mut unused = Vec::new();
        for (name, value) in variables.chain(prefixed).collect::<BTreeMap<_, _>>() {
            match name.starts_with("UCX_").then(|| config.set(name, value)) {
                Some(Ok(false)) => unused.push(name),
                Some(Err(error)) => selvedge_base::system::files::say(&format!("selvedge: {error}; it is ignored\n")),
                Some(Ok(true)) | None => {}
            }
        }
        config.settings.start_logging();
        if !unused.is_empty() {
            tracing::info!("unused settings: {}", unused.join(" "));
        }
        config
    }

    /// The settings that mean something here, and then the others that were given.
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let used = ALIASES.iter().map(|alias| {
            let value = alias.show(&self.settings, self.given.get(alias.name).map(String::as_str));
            Line { name: alias.name, value, ours: Some(alias.ours) }
        });
        let unused = self.given.iter().filter(|(name, _)| Alias::named(name).is_none());
        // Callers take each line for one setting.
        used.chain(unused.map(|(name, value)| Line { name, value: value.replace('\n', " "), ours: None }))
    }

    /// Applies one of UCX's settings, and says whether it means anything here.
    pub fn set(&mut self, name: &str, value: &str) -> std::result::Result<bool, SettingError> {
        let (alias, value) = (Alias::named(name), value.trim());
        match alias {
            _ if value.is_empty() => return Ok(false),
            Some(alias) => alias.apply(&mut self.settings, value)?,
            None => alias::check_unused(name, value)?,
        }
        self.given.insert(name.to_owned(), value.to_owned());
        Ok(alias.is_some())
    }

    fn modify(&mut self, name: &str, value: &str) -> Result<()> {
        let used = match name.starts_with(PREFIX) {
            true => self.settings.set(name, value).map(|()| true),
            false => self.set(&format!("UCX_{name}"), value),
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
