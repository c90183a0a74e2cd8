//! The names that we answer to, and who may choose among them.

use std::ffi::CStr;

use crate::abi::*;

use crate::discovery::attributes::{Declined, Offered};

/// `fi_endpoint(3)`: a protocol of a provider's own has the top bit set.
const OWN_PROTOCOL: u32 = 1 << 31 | 0x53;

/// A provider's name. All are the same code: the borrowed ones serve callers and job scripts that have fixed lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Selvedge,
    Tcp,
    Shm,
    Net,
    Sockets,
    Udp,
    TcpRxm,
    UdpRxd,
}

impl Provider {
    /// Those that are one layer. A survey sees the first three.
    const CORES: [Self; 6] = [Self::Selvedge, Self::Tcp, Self::Shm, Self::Net, Self::Sockets, Self::Udp];
    /// Each layered one, with its core and its utility layer.
    const LAYERED: [(Self, Self, &str); 2] =
        [(Self::TcpRxm, Self::Tcp, "ofi_rxm"), (Self::UdpRxd, Self::Udp, "ofi_rxd")];

    /// The provider that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::CORES.into_iter().chain(Self::LAYERED.map(|it| it.0)).find(|provider| provider.is(name))
    }

    /// Its `prov_name`.
    pub const fn name(self) -> &'static CStr {
        match self {
            Self::Selvedge => c"selvedge",
            Self::Tcp => c"tcp",
            Self::Shm => c"shm",
            Self::Net => c"net",
            Self::Sockets => c"sockets",
            Self::Udp => c"udp",
            Self::TcpRxm => c"tcp;ofi_rxm",
            Self::UdpRxd => c"udp;ofi_rxd",
        }
    }

    /// The providers that both the `prov_name` of the hints and `FI_PROVIDER` allow. A borrowed name must be asked for,
    /// unless the caller surveys all that there is.
    pub(crate) fn chosen(hint: &str, variable: &str, surveys: bool) -> Offered<Vec<Self>> {
        // The hint is a stack of layers, `core;utility`, each of which `^` may rule out.
        let layers = || hint.split(';').map(str::trim).filter(|layer| !layer.is_empty());
        let fits_hint = |provider: &Self| {
            layers().all(|layer| layer.strip_prefix('^').map_or(provider.has(layer), |banned| !provider.has(banned)))
        };
        // The variable is a list, and a `^` before it turns it into a list of those to leave out.
        let excluding = variable.trim().strip_prefix('^');
        let names = || excluding.unwrap_or(variable).split([',', ';']).map(str::trim);
        let listed = |core: Self| names().any(|name| core.is(name));
        let fits_variable = |core| variable.trim().is_empty() || listed(core) == excluding.is_none();

        let choose = |(place, core): (usize, Self)| {
            let layered = Self::LAYERED.into_iter().find(|it| it.1 == core);
            let is_named = |utility: &str| names().any(|name| name == utility) && excluding.is_none();
            let in_hint = layered.filter(|it| layers().any(|layer| layer.eq_ignore_ascii_case(it.2)));
            let in_variable = layered.filter(|it| is_named(it.2) && layers().all(|layer| layer.starts_with('^')));
            let is_wanted = place < if surveys { 3 } else { 1 } || listed(core) || layers().any(|layer| core.is(layer));
            let candidates = [in_hint.or(in_variable).map(|it| it.0), is_wanted.then_some(core)];
            candidates.into_iter().flatten().find(fits_hint).filter(|_| fits_variable(core))
        };
        let chosen: Vec<_> = Self::CORES.into_iter().enumerate().filter_map(choose).collect();
        Some(chosen).filter(|chosen| !chosen.is_empty()).ok_or_else(|| {
            let names = "selvedge, tcp, shm, net, sockets and udp";
            Declined(format!("prov_name {hint:?} and FI_PROVIDER={variable:?} allow none of {names}"))
        })
    }

    fn has(self, layer: &str) -> bool {
        self.name().to_bytes().split(|&byte| byte == b';').any(|own| own.eq_ignore_ascii_case(layer.trim().as_bytes()))
    }

    /// Under a borrowed name, callers insist on the protocol that goes with it. Our wire format is the same throughout.
    pub(crate) fn protocol(self, endpoint_type: u32, hint: u32) -> Offered<u32> {
        let protocol = match (self, endpoint_type) {
            (Self::Selvedge, _) => OWN_PROTOCOL,
            (Self::Tcp | Self::Net, FI_EP_RDM) => FI_PROTO_XNET,
            (Self::Tcp | Self::Net | Self::Sockets, _) => FI_PROTO_SOCK_TCP,
            (Self::Udp, _) => FI_PROTO_UDP,
            (Self::TcpRxm, _) => FI_PROTO_RXM,
            (Self::UdpRxd, _) => FI_PROTO_RXD,
            (Self::Shm, _) => FI_PROTO_SHM,
        };
        if hint == FI_PROTO_UNSPEC || hint == protocol {
            return Ok(protocol);
        }
        Err(Declined(format!("ep_attr->protocol is {}", crate::discovery::names::member(hint, PROTOCOLS))))
    }

    fn is(self, name: &str) -> bool {
        self.name().to_bytes().eq_ignore_ascii_case(name.trim().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::Provider::{self, *};

    #[test]
    fn borrowed_names_appear_only_when_asked_for() {
        let cases: [(&str, &str, &[Provider]); _] = [
            ("", "", &[Selvedge]),
            ("TCP", "", &[Tcp]),
            ("tcp;^ofi_rxm", "", &[Tcp]),
            ("tcp;ofi_rxm", "^psm3", &[TcpRxm]),
            ("ofi_rxm", "", &[TcpRxm]),
            ("verbs;ofi_rxm", "", &[]),
            ("", "udp;ofi_rxd", &[UdpRxd]),
            ("", "sockets,net", &[Net, Sockets]),
            ("tcp", "tcp;ofi_rxm", &[Tcp]),
            ("^ofi_rxm", "tcp;ofi_rxm", &[Tcp]),
            ("^ofi_rxm", "", &[Selvedge]),
            ("^selvedge", "", &[]),
            ("verbs", "", &[]),
            ("", "shm,tcp", &[Tcp, Shm]),
            ("", "tcp;ofi_rxm", &[TcpRxm]),
            ("", "^tcp,verbs", &[Selvedge]),
            ("", "^selvedge", &[]),
            ("tcp", "^tcp", &[]),
            ("tcp", "selvedge", &[]),
            ("shm", "^verbs", &[Shm]),
        ];
        for (hint, variable, expected) in cases {
            assert_eq!(Provider::chosen(hint, variable, false).unwrap_or_default(), expected, "{hint:?} {variable:?}");
        }
    }

    #[test]
    fn a_survey_sees_every_name_that_is_allowed() {
        assert_eq!(Provider::chosen("", "", true).unwrap_or_default(), [Selvedge, Tcp, Shm]);
        assert_eq!(Provider::chosen("^shm", "^selvedge", true).unwrap_or_default(), [Tcp]);
    }
}
