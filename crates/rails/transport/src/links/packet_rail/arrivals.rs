//! Takes what the adapters deliver to each link's replay.

use selvedge_base::error::Result;
use selvedge_base::settings::Settings;
use selvedge_wire::replay::Replay;
use selvedge_wire::{Head, Inbox, LinkId};

use crate::link::{self, Link};
use crate::link_set::LinkSet;
use crate::rail::Rail;

pub struct Arrivals<'a, I> {
    pub rails: &'a mut [Rail],
    pub table: &'a mut [Link],
    pub settings: &'a Settings,
    pub active: &'a mut LinkSet,
    pub unfed: &'a mut LinkSet,
    pub inbox: &'a mut I,
}

impl<I: Inbox> Arrivals<'_, I> {
    #[inline]
    fn pass(
        &mut self,
        id: LinkId,
        begins: bool,
        len: usize,
        pass: impl FnOnce(&mut Replay, &mut I) -> Result<()>,
    ) -> Result<()> {
        let (Some(link), Rail::Packet(rail)) = (link::open(self.table, id), &mut self.rails[id as usize]) else {
            return Ok(());
        };
        // A frame shows that the peer has agreed on the path, and may come before its word does.
        rail.attach(&mut link.replay, self.settings);
        rail.traffic.received(begins, len);
        pass(&mut link.replay, self.inbox)?;
        link.replay.acknowledge_if_due();
        self.active.push(id);
        if link.replay.has_unsent() {
            self.unfed.push(id);
        }
        Ok(())
    }
}

impl<I: Inbox> Inbox for Arrivals<'_, I> {
    fn frame(&mut self, id: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.pass(id, head.kind != selvedge_wire::replay::OWN, part.len(), |replay, inbox| {
            replay.arrivals(inbox).frame(id, head, part)
        })
    }

    fn more(&mut self, id: LinkId, part: &[u8]) -> Result<()> {
        self.pass(id, false, part.len(), |replay, inbox| replay.arrivals(inbox).more(id, part))
    }
}
