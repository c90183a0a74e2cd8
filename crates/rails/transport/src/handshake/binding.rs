//! An identity and the sockets on which it listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use rustix::io::{self, Errno};
use selvedge_base::error::{Error, Result};
use selvedge_base::settings::{Path, Settings};
use selvedge_base::system::{Singleton, random};
use selvedge_wire::{Address, Incarnation};

use super::accept::{Nobody, Sockets};
use super::local_port::LocalPort;
use super::message::Header;
use super::permits::AllPermits;
use crate::interfaces::{needs_scope, with_scope};
use crate::service::{Service, Task};
use crate::{Interface, LocalName, Socket, interfaces};

/// How a port listens.
#[derive(Clone, Debug, Default)]
pub struct PortOptions {
    /// Where. Without an IP address it listens on all, and without a port on a free one.
    pub listen: Option<SocketAddr>,
    /// Whether peers may connect with a plain socket address.
    pub admit_anyone: bool,
    /// The key that peers must have, in place of that of the settings.
    pub key: Option<Vec<u8>>,
}

/// A port that no worker has yet. Callers wait in the kernel until one has.
pub struct Binding {
    pub(crate) port: Arc<LocalPort>,
    pub(crate) sockets: Sockets,
}

/// Listens for the ports that do not, so that their connections can be resumed from either end. It admits nobody new.
struct ResumeListener {
    port: Arc<LocalPort>,
    _tasks: Vec<Task>,
}

impl ResumeListener {
    fn get(settings: &Settings) -> Result<Arc<Self>> {
        static LISTENER: Singleton<ResumeListener> = Singleton::new();
        LISTENER.get_or_make(|| {
            let Binding { port, sockets } = Binding::open(settings, &PortOptions::default())?;
            Ok(Self { _tasks: sockets.answer(&Service::get()?, &port, Nobody), port })
        })
    }
}

impl Binding {
    /// Takes a new identity and starts to listen.
    pub fn open(settings: &Settings, options: &PortOptions) -> Result<Self> {
        let all = interfaces::all();
        let mut usable = interfaces::advertised(&all, settings);
        settings.warn_of_absent_interfaces(all.iter().map(|it| (&*it.name, it.ip)));
        selvedge_base::system::strict::note_use();
        if options.listen.is_none() && !options.admit_anyone {
            // A plain address has room for one, which must be the one that strangers can reach.
            interfaces::demote_slow(&mut usable, settings);
        }
        let wanted = options.listen.unwrap_or((Ipv6Addr::UNSPECIFIED, 0).into());
        let mut hosts: Vec<_> = usable.iter().map(|interface| interface.ip).collect();
        if !wanted.ip().is_unspecified() {
            hosts = vec![wanted.ip().to_canonical()];
        } else if hosts.is_empty() && !settings.interfaces.is_empty() && settings.alias_of("INTERFACES").is_none() {
            // UCX and libfabric still serve local peers, so their variables are no reason to fail.
            return Err(Error::Invalid("no interface that SELVEDGE_INTERFACES allows is up and has an address"));
        }
        let (sockets, bound) = bind(settings, with_scope(wanted, &all)).map_err(Error::system("listening"))?;
        // A caller that names a family gets its own plain address in that family.
        let named =
            |ip: &IpAddr| options.listen.is_none_or(|wanted| wanted.ip().to_canonical().is_ipv4() == ip.is_ipv4());
        hosts.retain(|ip| named(ip) && (bound.is_ipv6() || ip.is_ipv4()));
        if options.listen.is_some() && usable.iter().any(|it| !it.loopback && !needs_scope(it.ip)) {
            // Without a scope it is of no use to other programs, so it is the last resort of a plain address.
            hosts.retain(|&ip| !needs_scope(ip) || ip == wanted.ip());
        }
        if hosts.iter().any(|ip| !ip.is_loopback()) {
            hosts.retain(|ip| !ip.is_loopback());
        } else if hosts.is_empty() {
            let v6 = options.listen.is_some() && bound.is_ipv6();
            hosts.push(if v6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() });
        }
        let flags = if wanted.ip().is_unspecified() { Header::EVERYWHERE } else { 0 };
        Ok(Self { port: Arc::new(new_port(settings, options, bound.port(), &hosts, flags, &all)?), sockets })
    }

    /// Takes a new identity that only makes and accepts connections.
    pub fn private(settings: &Settings) -> Result<Self> {
        let resume_listener = ResumeListener::get(settings)?;
        let LocalPort { address, ips, interfaces, .. } = &*resume_listener.port;
        let port = new_port(settings, &PortOptions::default(), address.port(), ips, Header::EVERYWHERE, interfaces)?;
        Ok(Self {
            port: Arc::new(LocalPort { _resume_listener: Some(resume_listener), ..port }),
            sockets: Sockets::default(),
        })
    }

    /// Its full address.
    pub fn address(&self) -> Address {
        self.port.address
    }

    /// Its plain address.
    pub fn socket_addr(&self) -> SocketAddr {
        self.port.address.socket_addr()
    }
}

fn new_port(
    settings: &Settings,
    options: &PortOptions,
    port: u16,
    hosts: &[IpAddr],
    mut flags: u8,
    all: &[Interface],
) -> Result<LocalPort> {
    let incarnation = Incarnation(random()?);
    flags |= if settings.direct_copy { Header::DIRECT } else { 0 };
    Ok(LocalPort {
        settings: settings.clone(),
        paths: selvedge_packet::usable_paths(settings).iter().map(Path::on_wire).collect(),
        incarnation,
        identity: incarnation.identity(),
        address: Address::full(incarnation, port, hosts),
        key: options.key.as_ref().or(settings.key.as_ref()).cloned().unwrap_or_default(),
        admits_anyone: options.admit_anyone,
        flags,
        ips: hosts.to_vec(),
        interfaces: all.to_vec(),
        permits: AllPermits::get(),
        claimed: Default::default(),
        id: Default::default(),
        is_closing: false.into(),
        _resume_listener: None,
    })
}

/// Takes the port that is asked for, or else the first free one that the settings allow.
fn bind(settings: &Settings, wanted: SocketAddr) -> io::Result<(Sockets, SocketAddr)> {
    /// A port that the kernel picks may have its local name taken, by a process that is just ending.
    const TRIES: usize = 16;
    let ports: Vec<u16> = match (wanted.port(), &settings.port_range) {
        (0, Some(range)) => range.clone().collect(),
        (0, None) => vec![0; TRIES],
        (port, _) => vec![port],
    };
    let on_port = |port| {
        let mut address = wanted;
        address.set_port(port);
        match bind_at(settings, address) {
            Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                bind_at(settings, (Ipv4Addr::UNSPECIFIED, port).into())
            }
            result => result,
        }
    };
    ports
        .into_iter()
        .map(on_port)
        .find(|result| !matches!(result, Err(Errno::ADDRINUSE)))
        .unwrap_or(Err(Errno::ADDRINUSE))
}

/// The TCP port is taken even if only shm is allowed, since it names the local socket and can say no.
fn bind_at(settings: &Settings, address: SocketAddr) -> io::Result<(Sockets, SocketAddr)> {
    let network = Socket::bind(address, true)?;
    let bound = SocketAddr::new(address.ip(), network.ends().0.port());
    let local = settings.transports.contains(Path::Shm).then(|| Socket::listen_local(&LocalName::beside(bound)));
    let local = local.transpose()?;
    // In this order, a caller that gets through by TCP is sure to find the local socket too.
    Ok((Sockets { network: Some(network.start_listening()?), local }, bound))
}
