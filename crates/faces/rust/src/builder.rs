//! The settings of one endpoint.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use selvedge_worker::PortOptions;

use crate::address::look_up;
use crate::{Endpoint, Path, Result, SettingError, Settings};

/// Chooses the settings of one [`Endpoint`]. The `SELVEDGE_*` environment variables give the defaults.
///
/// ```
/// use selvedge::{Endpoint, Path};
/// use std::time::Duration;
///
/// let endpoint = Endpoint::builder()
///     .transports([Path::Tcp])
///     .timeout(Duration::from_secs(10))
///     .set("rendezvous_threshold", "64KiB")?
///     .listen("127.0.0.1:0")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    settings: Settings,
    timeout: Option<Duration>,
}

impl Default for Builder {
    fn default() -> Self {
        Settings::process().clone().into()
    }
}

impl From<Settings> for Builder {
    fn from(settings: Settings) -> Self {
        Self { settings, timeout: None }
    }
}

impl Builder {
    /// Sets any setting from text. The name is that of its variable, with or without `SELVEDGE_`, in any letter case.
    pub fn set(mut self, name: &str, value: &str) -> std::result::Result<Self, SettingError> {
        self.settings.set(name, value)?;
        Ok(self)
    }

    /// Lets only these paths carry data. An endpoint can always reach itself.
    pub fn transports(mut self, paths: impl IntoIterator<Item = Path>) -> Self {
        self.settings.transports = paths.into_iter().chain([Path::Loopback]).collect();
        self
    }

    /// Sets the secret that both sides must hold in order to connect by `host:port`.
    pub fn key(mut self, secret: impl Into<Vec<u8>>) -> Self {
        self.settings.key = Some(secret.into());
        self
    }

    /// Sets how long a peer's host may stay silent, or an address refuse connections, before the peer counts as dead.
    pub fn network_timeout(mut self, limit: Duration) -> Self {
        self.settings.network_timeout = Some(limit.clamp(Duration::from_nanos(1), Duration::from_nanos(u64::MAX)));
        self
    }

    /// Limits every wait that has no [`timeout`](crate::Operation::timeout) of its own. By default there is no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Opens an endpoint that only those who are given its [`address`](Endpoint::address) can reach.
    pub fn open(&self) -> Result<Endpoint> {
        self.open_at(None)
    }

    /// Opens an endpoint on `host:port` that anyone can reach, or anyone with the [`key`](Self::key) if one is set.
    /// Port 0 picks a free port, and host `0.0.0.0` means every interface.
    pub fn listen(&self, at: impl ToSocketAddrs) -> Result<Endpoint> {
        self.open_at(Some(look_up(at)?))
    }

    fn open_at(&self, listen: Option<SocketAddr>) -> Result<Endpoint> {
        self.settings.start_logging();
        Endpoint::new(&self.settings, &PortOptions { listen, admit_anyone: listen.is_some(), key: None }, self.timeout)
    }
}
