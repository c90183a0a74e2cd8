//! What a dialler is asked to do.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use selvedge_wire::Address;

use super::candidates::{Candidate, Confidence, arrange};
use super::local_port::LocalPort;
use super::resume::Resumption;

/// Whom to dial, and how.
#[derive(Clone)]
pub struct Call {
    pub port: Arc<LocalPort>,
    pub address: Address,
    /// Where to look for it, best first.
    pub candidates: Vec<SocketAddr>,
    /// Whether a link has gone through the first of them.
    pub has_worked: bool,
    /// Whether to wait for somebody to start listening.
    pub patient: bool,
    pub connection: Option<Connection>,
    pub resumption: Option<Resumption>,
    /// How long it may keep failing, and how long the peer has been out of reach before it.
    pub timeout: Duration,
    pub failing_for: Duration,
}

/// What a call to a listener has.
#[derive(Clone)]
pub struct Connection {
    /// Our end. The address may be the wildcard, and the port zero.
    pub from: SocketAddr,
    /// Our end and the listener's, from the moment that the server may hear of the request.
    pub ends: Arc<Mutex<Option<(SocketAddr, SocketAddr)>>>,
    pub data: Vec<u8>,
}

impl Call {
    /// A call to wherever `address` says.
    pub fn new(port: Arc<LocalPort>, address: Address) -> Self {
        let candidates = match address.is_plain() {
            true => vec![address.socket_addr()],
            false => address.hosts().map(|ip| SocketAddr::new(ip, address.port())).collect(),
        };
        let (timeout, failing_for) = (port.settings.timeout(true), Duration::ZERO);
        Self {
            port,
            address,
            candidates,
            has_worked: false,
            patient: false,
            connection: None,
            resumption: None,
            timeout,
            failing_for,
        }
    }

    /// Whether it must go through shared memory or must not, if that is settled.
    pub(super) fn is_local(&self) -> Option<bool> {
        self.resumption.as_ref().map(|resumption| resumption.link.is_local)
    }

    pub(super) fn arrange(&self) -> Vec<Candidate> {
        let mut candidates =
            arrange(&self.candidates, !self.address.is_plain(), &self.port.interfaces, &self.port.settings);
        let worked = self.candidates.first().filter(|_| self.has_worked);
        for candidate in &mut candidates {
            if Some(&candidate.address) == worked && candidate.confidence == Confidence::Likely {
                candidate.confidence = Confidence::Proven;
            }
        }
        match &self.resumption {
            Some(Resumption { link, .. }) if link.is_local => {
                let own = candidates.iter().find(|it| it.own).map(|it| it.address);
                let address = own.unwrap_or((Ipv4Addr::LOCALHOST, self.address.port()).into());
                candidates = vec![Candidate { address, own: true, confidence: Confidence::Likely }];
            }
            // A refusal where it was shows that its process has ended, and need not wait for addresses that stay silent.
            Some(Resumption { hung_up: true, .. }) => {
                let others = candidates.iter_mut().filter(|it| it.confidence != Confidence::Ambiguous).skip(1);
                others.for_each(|other| other.confidence = Confidence::Guess);
            }
            _ => {}
        }
        candidates
    }
}
