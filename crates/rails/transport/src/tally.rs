//! What each way to a peer has carried and lost, over all the rails and sockets that it has had.

use std::net::IpAddr;

use selvedge_base::settings::Path;

use crate::rail::Rail;
use crate::tcp::{Sample, Subflow};

/// One way across a network. Only those over TCP have addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Tally {
    /// Its path.
    pub path: Path,
    /// Our address.
    pub local: Option<IpAddr>,
    /// The interface that has that, or the RDMA port.
    pub interface: Option<String>,
    /// The peer's address. A worker's totals have none.
    pub remote: Option<IpAddr>,
    /// How many sockets or queue pairs it has now.
    pub open: u64,
    /// The bytes sent. On TCP they include our headers, and what was sent again.
    pub bytes_sent: u64,
    /// Likewise, those received.
    pub bytes_received: u64,
    /// The bytes in a second that it sent while it was busy, if that has been measured.
    pub rate: Option<f64>,
    /// How many of its connections have broken or fallen silent.
    pub losses: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Tallies(Vec<Tally>);

impl Tallies {
    pub fn into_ways(self) -> Vec<Tally> {
        self.0
    }

    fn entry(&mut self, path: Path, local: Option<IpAddr>, remote: Option<IpAddr>) -> &mut Tally {
        self.find(path, local, remote, None)
    }

    fn find(&mut self, path: Path, local: Option<IpAddr>, remote: Option<IpAddr>, nic: Option<&str>) -> &mut Tally {
        let is_it = |it: &Tally| (it.path, it.local, it.remote) == (path, local, remote);
        let known = self.0.iter().position(|it| is_it(it) && (local.is_some() || it.interface.as_deref() == nic));
        let at = known.unwrap_or_else(|| {
            let (interface, (open, bytes_sent, bytes_received, losses, rate)) =
                (nic.map(str::to_owned), Default::default());
            self.0.reserve_exact(1);
            self.0.push(Tally { path, local, interface, remote, open, bytes_sent, bytes_received, rate, losses });
            self.0.len() - 1
        });
        &mut self.0[at]
    }

    /// Adds a further socket that has gone.
    pub fn add_socket(&mut self, subflow: &Subflow, is_lost: bool) {
        self.add_subflow(subflow, 0).losses += u64::from(is_lost);
    }

    fn add_subflow(&mut self, subflow: &Subflow, open: u64) -> &mut Tally {
        let tally = self.entry(Path::Tcp, Some(subflow.ends.0), Some(subflow.ends.1));
        tally.open += open;
        tally.bytes_sent += subflow.written;
        tally.bytes_received += subflow.read;
        tally
    }

    /// Notes the rate of each way of a rail. That stands when its sockets have gone.
    /// Sockets that share a way are busy by turns, so their sum may exceed what `all` have carried.
    pub fn note_rates(&mut self, subflows: &[Subflow], all: Sample) {
        for subflow in subflows {
            let together = subflows.iter().filter(|it| it.ends == subflow.ends).filter_map(Subflow::rate);
            let tally = self.entry(Path::Tcp, Some(subflow.ends.0), Some(subflow.ends.1));
            tally.rate = together.reduce(|sum, rate| sum + rate).map(|sum| sum.min(all.rate())).or(tally.rate);
        }
    }

    /// Adds a rail that `is_open`, or has gone.
    pub fn add_rail(&mut self, rail: &Rail, is_open: bool) {
        match rail {
            Rail::Tcp(rail) => rail.subflows().iter().for_each(|it| _ = self.add_subflow(it, is_open.into())),
            Rail::Packet(rail) => {
                let (mut sent, mut received) = (rail.traffic.bytes_sent, rail.traffic.bytes_received);
                for carried in &rail.carried {
                    let tally = self.find(rail.path, None, None, Some(&carried.nic));
                    tally.open += u64::from(is_open);
                    tally.bytes_sent += carried.written;
                    tally.bytes_received += carried.read;
                    tally.losses += carried.losses;
                    (sent, received) = (sent - carried.written, received - carried.read);
                }
                let tally = self.find(rail.path, None, None, rail.nic.as_deref());
                tally.open += u64::from(is_open);
                tally.bytes_sent += sent;
                tally.bytes_received += received;
            }
            _ => {}
        }
    }

    pub fn note_loss(&mut self, rail: &Rail) {
        match rail {
            Rail::Tcp(rail) => {
                let (local, remote) = rail.subflows()[0].ends;
                self.entry(Path::Tcp, Some(local), Some(remote)).losses += 1;
            }
            Rail::Packet(rail) => self.find(rail.path, None, None, rail.nic.as_deref()).losses += 1,
            _ => {}
        }
    }

    /// Adds a link's ways to a worker's totals, which keep our addresses apart but not the peers'.
    pub fn add_link(&mut self, ways: Vec<Tally>) {
        for way in ways {
            let total = self.find(way.path, way.local, None, way.interface.as_deref());
            total.interface = way.interface;
            total.open += way.open;
            total.bytes_sent += way.bytes_sent;
            total.bytes_received += way.bytes_received;
            total.rate = total.rate.into_iter().chain(way.rate).reduce(f64::max);
            total.losses += way.losses;
        }
    }
}
