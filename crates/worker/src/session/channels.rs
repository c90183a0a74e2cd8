//! A session's calls on channels and groups. Each lends the links to the engine's call of the same name.

use selvedge_base::error::Result;
use selvedge_engine::{ChannelId, Face, GroupId, Posted};
use selvedge_wire::PeerId;

use crate::Session;
use crate::state::State;

impl<F: Face> Session<'_, F> {
    /// Opens one more channel to a peer. It lasts until it is closed or cancelled, or the peer is forgotten.
    pub fn open_channel(&mut self, peer: PeerId) -> Result<ChannelId> {
        self.entry.engine.open_channel(peer)
    }

    /// Ends as a flush does, but also waits for every rendezvous, and then closes the channel.
    pub fn close_channel(&mut self, channel: ChannelId, token: F::Token) -> Result<Posted> {
        self.note_closing(channel);
        self.post(|engine, links| engine.close_channel(links, channel, token))
    }

    /// Cancels a channel's operations and flushes, and closes it. Other channels to the peer go on.
    pub fn cancel_channel(&mut self, channel: ChannelId) {
        self.note_closing(channel);
        let State { engine, links, .. } = &mut *self.entry;
        engine.cancel_channel(links, channel);
    }

    fn note_closing(&mut self, channel: ChannelId) {
        let State { engine, links, .. } = &mut *self.entry;
        engine.link_of(channel.peer).inspect(|&link| links.note_unused(link));
        self.shared.mailbox.hurry();
    }

    /// Whether a flush would succeed at once.
    #[inline]
    pub fn is_flushed(&self, channel: impl Into<ChannelId>) -> bool {
        self.entry.engine.is_flushed(channel)
    }

    /// Whether the peer is known to have served every access, so that one by other means would pass none.
    #[inline]
    pub fn has_served_accesses(&self, channel: ChannelId) -> bool {
        self.entry.engine.has_served_accesses(channel)
    }

    /// Ends when everything before it on the channel is delivered and has ended, but for rendezvous that no receive has
    /// matched. It fails if any of that does, or did without a request to carry the failure.
    #[inline]
    pub fn flush(&mut self, channel: impl Into<ChannelId>, token: F::Token) -> Result<Posted> {
        self.post(|engine, links| engine.flush_channel(links, channel, token))
    }

    /// Flushes every channel. A peer that has gone is an error only if it took something with it.
    pub fn flush_channels(&mut self, token: F::Token) -> Result<Posted> {
        self.post(|engine, links| engine.flush_channels(links, token))
    }

    /// Orders all later operations after all earlier ones.
    pub fn fence(&mut self) {
        self.entry.engine.fence();
    }

    /// Lets `post` add the parts of one outcome, which is their first failure or its own.
    pub fn group(&mut self, token: F::Token, post: impl FnOnce(&mut Self, GroupId) -> Result<()>) -> Result<Posted> {
        let group = self.entry.engine.open_group(token)?;
        let posted = post(self, group);
        self.entry.engine.close_group(group, posted)
    }
}
