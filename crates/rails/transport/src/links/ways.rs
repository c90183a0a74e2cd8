//! Reports the ways across a network that links have had.

use selvedge_wire::LinkId;

use crate::link::{Link, Open};
use crate::rail::Rail;
use crate::{Links, Tally};

impl Open {
    fn ways(&self, rail: &Rail) -> Vec<Tally> {
        let mut tallies = self.tallies.clone();
        tallies.add_rail(rail, true);
        let interfaces = self.route.as_ref().map_or(&[][..], |route| &route.link.port.interfaces);
        let mut ways = tallies.into_ways();
        for tally in ways.iter_mut().filter(|tally| tally.local.is_some()) {
            tally.interface = interfaces.iter().find(|it| Some(it.ip) == tally.local).map(|it| it.name.clone());
        }
        ways
    }
}

impl Links {
    /// The ways across a network that a link has, or has had.
    pub fn ways_of(&self, id: LinkId) -> Vec<Tally> {
        match self.table.get(id as usize) {
            Some(Link::Open(link)) => link.ways(&self.rails[id as usize]),
            _ => Vec::new(),
        }
    }

    /// The totals of all links so far, for each of our addresses. A rate is the highest that any link has had.
    pub fn ways(&self) -> Vec<Tally> {
        let mut totals = self.past_ways.clone();
        (0..self.table.len() as LinkId).for_each(|id| totals.add_link(self.ways_of(id)));
        totals.into_ways()
    }
}
