//! The cases for messages. The leader sends.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use selvedge::{Error, Filter, Level, Message, Options};

use super::trial::Trial;
use crate::pattern;

/// Receives get more room than they need, which must stay untouched.
const SPARE: usize = 6;

pub fn plain(trial: &Trial) -> Result<()> {
    if trial.leads {
        trial.sync()?;
        let sent = trial.end(trial.endpoint.send(trial.peer, trial.source()?))?;
        return trial.check(sent, &trial.payload()).context("the sender's buffer");
    }
    let receive = trial.endpoint.recv_with(Filter::plain().from(trial.peer), trial.blank(trial.size + SPARE)?);
    trial.sync()?;
    trial.check_message(trial.end(receive)?)
}

/// A tagged message with data, for a receive that is waiting.
pub fn expected(trial: &Trial, options: Options) -> Result<()> {
    if trial.leads {
        trial.sync()?;
        trial.end(trial.endpoint.send_with(trial.peer, options.tag(trial.seed).data(!trial.seed), trial.source()?))?;
        return Ok(());
    }
    let receive = trial.endpoint.recv_with(trial.tagged(trial.seed), trial.blank(trial.size + SPARE)?);
    trial.sync()?;
    let message = trial.end(receive)?;
    let header = message.header;
    ensure!((header.tag, header.data) == (trial.seed, Some(!trial.seed)), "the message came with {header:?}");
    trial.check_message(message)
}

pub fn unexpected(trial: &Trial) -> Result<()> {
    if trial.leads {
        let send = trial.endpoint.send_tagged(trial.peer, trial.seed, trial.source()?);
        trial.sync()?;
        trial.end(send)?;
        return Ok(());
    }
    trial.sync()?;
    receive(trial)
}

pub fn synchronous(trial: &Trial) -> Result<()> {
    if !trial.leads {
        trial.sync()?;
        trial.sync()?;
        return receive(trial);
    }
    let options = Options::new().tag(trial.seed).level(Level::Match);
    let mut send = trial.endpoint.send_with(trial.peer, options, trial.source()?);
    trial.sync()?;
    ensure!(!send.is_done(Duration::ZERO), "the send ended before a receive was posted");
    trial.sync()?;
    trial.end(send)?;
    Ok(())
}

pub fn truncated(trial: &Trial) -> Result<()> {
    if trial.leads {
        return send(trial);
    }
    let room = trial.size / 2;
    let receive = trial.endpoint.recv_with(trial.tagged(trial.seed), trial.blank(room)?);
    match receive.timeout(trial.time_left()).wait() {
        Ok(message) if room == trial.size => trial.check_message(message),
        Ok(_) => bail!("the receive did not report truncation"),
        Err(failure) if failure.error == Error::Truncated => {
            let len = failure.header.map(|header| header.len);
            ensure!(len == Some(trial.size), "the message's length was given as {len:?}");
            trial.check(failure.buffer.context("the buffer was lost")?, &trial.payload()[..room])
        }
        Err(failure) => Err(failure.error.into()),
    }
}

pub fn vector(trial: &Trial) -> Result<()> {
    if trial.leads {
        trial.end(trial.endpoint.send_tagged(trial.peer, trial.seed, trial.scatter(&trial.payload())?))?;
        return Ok(());
    }
    let pieces = trial.scatter(&vec![0; trial.size])?;
    let message = trial.end(trial.endpoint.recv_with(trial.tagged(trial.seed), pieces))?;
    trial.check_scattered(message.buffer, &trial.payload())
}

/// Two messages are probed and claimed. The first is discarded, and the second received.
pub fn claim(trial: &Trial) -> Result<()> {
    if trial.leads {
        trial.end(trial.endpoint.send_tagged(trial.peer, trial.seed, trial.blank(trial.size)?))?;
        return send(trial);
    }
    let filter = trial.tagged(trial.seed);
    let header = trial.take(trial.endpoint.probe(filter))?;
    ensure!((header.tag, header.len) == (trial.seed, trial.size), "the probe found {header:?}");
    drop(trial.take(trial.endpoint.claim(filter))?);
    let claimed = trial.take(trial.endpoint.claim(filter))?;
    let buffer = trial.blank(claimed.header.len)?;
    trial.check_message(trial.end(claimed.recv(buffer))?)
}

pub fn active(trial: &Trial) -> Result<()> {
    let header = pattern::bytes(trial.seed + 1, trial.size % 100);
    if trial.leads {
        trial.end(trial.endpoint.send_active(trial.peer, trial.seed, &header, trial.source()?))?;
        return Ok(());
    }
    let active = trial.take(trial.endpoint.next_active())?;
    ensure!(active.id() == trial.seed, "the message came with the id {}", active.id());
    pattern::compare(active.header(), &header).context("the header")?;
    let buffer = trial.blank(active.payload_len())?;
    trial.check_message(trial.end(active.recv(buffer))?)
}

pub fn both_ways(trial: &Trial) -> Result<()> {
    let send = trial.endpoint.send_tagged(trial.peer, trial.seed, trial.source()?);
    receive(trial)?;
    trial.end(send)?;
    Ok(())
}

pub fn to_self(trial: &Trial) -> Result<()> {
    if trial.leads {
        let own = trial.endpoint.connect(trial.endpoint.address())?;
        let send = trial.endpoint.send_tagged(own, trial.seed, trial.source()?);
        let message = trial.end(trial.endpoint.recv_tagged(trial.seed, trial.blank(trial.size)?))?;
        ensure!(message.header.from == own, "the message came with {:?}", message.header);
        trial.end(send)?;
        trial.check(message.buffer, &trial.payload())?;
    }
    Ok(())
}

/// A burst of one tag and many sizes must match in order. Half the receives are posted before it.
pub fn order(trial: &Trial) -> Result<()> {
    let sizes = [8, 70_001, 0, 4097, 100, 300_000, 1, 9000, 64].map(|size| trial.size.min(size));
    let payloads: Vec<_> = (0..72).map(|index| pattern::bytes(trial.seed + index as u64, sizes[index % 9])).collect();
    if trial.leads {
        trial.sync()?;
        let start = |payload: &Vec<u8>| Ok(trial.endpoint.send_tagged(trial.peer, trial.seed, trial.holding(payload)?));
        let sends = payloads.iter().map(start).collect::<Result<Vec<_>>>()?;
        trial.sync()?;
        return sends.into_iter().try_for_each(|send| Ok(trial.end(send).map(drop)?));
    }
    let mut receives = Vec::new();
    for (index, payload) in payloads.iter().enumerate() {
        if index == payloads.len() / 2 {
            trial.sync()?;
            trial.sync()?;
        }
        receives.push(trial.endpoint.recv_with(trial.tagged(trial.seed), trial.blank(payload.len())?));
    }
    for (index, (receive, payload)) in receives.into_iter().zip(&payloads).enumerate() {
        let checked = trial.end(receive).map_err(Into::into).and_then(|message| trial.check(message.buffer, payload));
        checked.with_context(|| format!("message {index}"))?;
    }
    Ok(())
}

/// Receives take waiting messages by tag and mask, the oldest first.
pub fn wildcard(trial: &Trial) -> Result<()> {
    let payload = |low: u64| pattern::bytes(trial.seed + low, 24);
    if trial.leads {
        let start = |low| Ok(trial.endpoint.send_tagged(trial.peer, trial.seed + low, trial.holding(&payload(low))?));
        let sends = [0x11, 0x21, 0x12, 0x22].into_iter().map(start).collect::<Result<Vec<_>>>()?;
        trial.sync()?;
        return sends.into_iter().try_for_each(|send| Ok(trial.end(send).map(drop)?));
    }
    trial.sync()?;
    for (low, ignore, found) in [(0x22, 0, 0x22), (0x02, 0xF0, 0x12), (0x20, 0x0F, 0x21), (0, 0xFF, 0x11)] {
        let filter = Filter::tagged(trial.seed + low).ignore(ignore);
        let Message { header, buffer } = trial.end(trial.endpoint.recv_with(filter, trial.blank(24)?))?;
        ensure!(header.tag == trial.seed + found, "{filter:?} matched {header:?}");
        trial.check(buffer, &payload(found))?;
    }
    Ok(())
}

/// A cancelled receive stays empty, and the next one gets the message.
pub fn cancel(trial: &Trial) -> Result<()> {
    if trial.leads {
        trial.sync()?;
        return send(trial);
    }
    let mut withdrawn = trial.endpoint.recv_with(trial.tagged(trial.seed), trial.blank(trial.size)?);
    ensure!(withdrawn.cancel(), "an unmatched receive could not be cancelled");
    let failure = withdrawn.wait().err().context("a cancelled receive succeeded")?;
    ensure!(failure.error == Error::Cancelled, "a cancelled receive ended with: {failure}");
    trial.sync()?;
    receive(trial)?;
    trial.check(failure.buffer.context("the buffer was lost")?, &[])
}

fn send(trial: &Trial) -> Result<()> {
    trial.end(trial.endpoint.send_tagged(trial.peer, trial.seed, trial.source()?))?;
    Ok(())
}

fn receive(trial: &Trial) -> Result<()> {
    let receive = trial.endpoint.recv_with(trial.tagged(trial.seed), trial.blank(trial.size + SPARE)?);
    trial.check_message(trial.end(receive)?)
}
