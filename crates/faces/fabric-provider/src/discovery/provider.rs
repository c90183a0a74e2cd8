//! The names that we answer to, and who may choose among them.

use std::ffi::CStr;

use crate::abi::*;

use crate::discovery::attributes::{Declined, Offered};

/// `fi_endpoint(3)`: a protocol of a provider's own has the top bit set.
const OWN_PROTOCOL: u32 = 1 << 31 | 0x53;

/// A provider's name. All three are the same code: the last two serve callers that have fixed lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Selvedge,
    Tcp,
    Shm,
}

impl Provider {
    const ALL: [Self; 3] = [Self::Selvedge, Self::Tcp, Self::Shm];

    /// The provider that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|provider| provider.is(name))
    }

    /// Its `prov_name`.
    pub const fn name(self) -> &'static CStr {
        match self {
            Self::Selvedge => c"selvedge",
            Self::Tcp => c"tcp",
            Self::Shm => c"shm",
        }
    }

    /// The providers that both the `prov_name` of the hints and `FI_PROVIDER` allow. A borrowed name must be asked for,
    /// unless the caller surveys all that there is.
    pub(crate) fn chosen(hint: &str, variable: &str, surveys: bool) -> Offered<Vec<Self>> {
        // The hint is a stack of layers, `core;utility`, each of which `^` may rule out. We are one layer.
        let layers = || hint.split(';').map(str::trim).filter(|layer| !layer.is_empty());
        let fits_hint = |provider: Self| {
            layers().all(|layer| layer.strip_prefix('^').map_or(provider.is(layer), |banned| !provider.is(banned)))
        };
        // The variable is a list, and a `^` before it turns it into a list of those to leave out.
        let excluding = variable.trim().strip_prefix('^');
        let listed = |provider: Self| excluding.unwrap_or(variable).split([',', ';']).any(|name| provider.is(name));
        let fits_variable = |provider| variable.trim().is_empty() || listed(provider) == excluding.is_none();

        let wanted = |provider: Self| {
            surveys || provider == Self::Selvedge || listed(provider) || layers().any(|l| provider.is(l))
        };
        let chosen = Self::ALL.into_iter().filter(|&each| wanted(each) && fits_hint(each) && fits_variable(each));
        Some(chosen.collect::<Vec<_>>()).filter(|chosen| !chosen.is_empty()).ok_or_else(|| {
            Declined(format!("prov_name {hint:?} and FI_PROVIDER={variable:?} allow none of selvedge, tcp and shm"))
        })
    }

    /// Under a borrowed name, callers insist on the protocol that goes with it. Our wire format is the same throughout.
    pub(crate) fn protocol(self, endpoint_type: u32, hint: u32) -> Offered<u32> {
        let protocol = match (self, endpoint_type) {
            (Self::Selvedge, _) => OWN_PROTOCOL,
            (Self::Tcp, FI_EP_RDM) => FI_PROTO_XNET,
            (Self::Tcp, _) => FI_PROTO_SOCK_TCP,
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
            ("tcp;ofi_rxm", "", &[]),
            ("^ofi_rxm", "", &[Selvedge]),
            ("^selvedge", "", &[]),
            ("verbs", "", &[]),
            ("", "shm,tcp", &[Tcp, Shm]),
            ("", "tcp;ofi_rxm", &[Tcp]),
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
