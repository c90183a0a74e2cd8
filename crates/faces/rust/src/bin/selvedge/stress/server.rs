//! A server process: it stores one block for each lane of each client.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use selvedge::{Active, Endpoint, Error, Event, Memory, Peer, Place};
use tokio::sync::{Mutex, mpsc};

use super::Plan;
use super::protocol::Request;
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::pair::Role;
use crate::pattern;
use crate::status::Status;

/// An operation takes the memory out while it uses it.
type Block = Arc<Mutex<Option<Memory>>>;

struct Store {
    endpoint: Endpoint,
    place: Place,
    blocks: Mutex<HashMap<Peer, HashMap<u16, Block>>>,
}

pub fn serve(channel: &mut Channel) -> Result<()> {
    let plan: Plan = channel.receive(PATIENCE)?;
    let endpoint = Endpoint::builder().timeout(plan.stall.0).open()?;
    let store = Store { endpoint, place: plan.placement.place(Role::Server)?, blocks: Mutex::default() };
    let store: &'static Store = Box::leak(Box::new(store));
    channel.send(&store.endpoint.address())?;

    let (end, mut ended) = mpsc::unbounded_channel();
    let (mut orders, stop) = (channel.receiver()?, end.clone());
    std::thread::spawn(move || stop.send(orders.receive::<()>(None)));
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.spawn(store.free_the_blocks_of_the_dead());
    runtime.spawn(async move {
        let accepted = store.accept(&end).await;
        end.send(accepted)
    });
    runtime.block_on(ended.recv()).unwrap_or(Ok(()))
}

impl Store {
    /// Starts a task for each request. One that fails for any reason but its client's death ends the server.
    async fn accept(&'static self, end: &mpsc::UnboundedSender<Result<()>>) -> Result<()> {
        loop {
            let (active, end) = (self.endpoint.next_active().timeout(Duration::MAX).await?, end.clone());
            tokio::spawn(async move {
                let client = active.sender();
                match self.answer(active).await {
                    Ok(()) => {}
                    Err(error) if Status::of(&error) == Status::Lost => _ = self.blocks.lock().await.remove(&client),
                    Err(error) => _ = end.send(Err(error)),
                }
            });
            tokio::task::yield_now().await;
        }
    }

    async fn answer(&self, active: Active<'_>) -> Result<()> {
        let request: Request = serde_json::from_slice(active.header()).context("a request's header is damaged")?;
        let block =
            self.blocks.lock().await.entry(active.sender()).or_default().entry(request.lane).or_default().clone();
        let mut block = block.lock().await;
        let answered = match request.store {
            Some((seed, len)) => self.store(active, &request, seed, len).await,
            None => self.fetch(active, &request, block.take()).await,
        };
        *block = Some(answered.with_context(|| format!("{request:?}"))?);
        Ok(())
    }

    async fn store(&self, active: Active<'_>, request: &Request, seed: u64, len: usize) -> Result<Memory> {
        let (client, id, room) = (active.sender(), active.id(), Memory::zeroed(self.place, len)?);
        let block = match request.key {
            Some(key) => self.endpoint.read(client, key, 0, room).await.map_err(Error::from)?,
            None => active.recv(room).await.map_err(Error::from)?.buffer,
        };
        pattern::verify(seed, &block.to_vec()?)?;
        self.endpoint.send_tagged(client, id, ()).await.map_err(Error::from)?;
        Ok(block)
    }

    async fn fetch(&self, active: Active<'_>, request: &Request, block: Option<Memory>) -> Result<Memory> {
        let (client, id) = (active.sender(), active.id());
        if let (None, Some(error)) = (&block, self.endpoint.peer_error(client)) {
            return Err(error.into());
        }
        let block = block.context("a client read a block that it had not written")?;
        let Some(key) = request.key else {
            return Ok(self.endpoint.send_tagged(client, id, block).await.map_err(Error::from)?);
        };
        let block = self.endpoint.write(client, key, 0, block).await.map_err(Error::from)?;
        self.endpoint.send_tagged(client, id, ()).await.map_err(Error::from)?;
        Ok(block)
    }

    async fn free_the_blocks_of_the_dead(&self) {
        while let Ok(event) = self.endpoint.next_event().timeout(Duration::MAX).await {
            if let Event::PeerDown(client, _) = event {
                self.blocks.lock().await.remove(&client);
            }
        }
    }
}
