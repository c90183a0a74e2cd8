//! Starts and kills the servers, on the director's orders.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};

use anyhow::Result;
use selvedge::Address;

use super::Plan;
use super::protocol::{Berth, News, Order};
use crate::bootstrap::PATIENCE;
use crate::channel::Channel;
use crate::helper::{Helper, Job};

enum Heard {
    Order(Result<Order>),
    /// A server has said where it is, or has ended.
    Server {
        slot: usize,
        life: u64,
        said: Result<Address>,
    },
}

pub fn keep(director: &mut Channel, plan: &Plan) -> Result<()> {
    let (tell, heard) = mpsc::channel();
    director.forward(tell.clone(), Heard::Order)?;
    let mut servers: HashMap<usize, (u64, Helper, Channel)> = HashMap::new();
    loop {
        match heard.recv()? {
            Heard::Order(order) => match order? {
                Order::Start { slot, life } => {
                    servers.remove(&slot);
                    servers.insert(slot, start(plan, slot, life, tell.clone())?);
                }
                Order::Stop => break,
            },
            Heard::Server { slot, life, said } if servers[&slot].0 == life => {
                director.send(&News::Started(Berth { slot, life, address: said? }))?;
            }
            Heard::Server { .. } => {}
        }
    }
    for (_, helper, mut channel) in servers.into_values() {
        channel.send(&())?;
        helper.finish_within(PATIENCE)?;
    }
    director.send(&News::Stopped)
}

fn start(plan: &Plan, slot: usize, life: u64, tell: Sender<Heard>) -> Result<(u64, Helper, Channel)> {
    let (helper, mut channel) = Helper::start(Job::StressServer, format!("server {slot}"))?;
    channel.send(plan)?;
    channel.forward(tell, move |said| Heard::Server { slot, life, said })?;
    Ok((life, helper, channel))
}
