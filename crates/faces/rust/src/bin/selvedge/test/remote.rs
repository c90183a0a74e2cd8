//! The cases for reads and writes. The leader starts them, and the other side owns the region.

use anyhow::{Context, Result, ensure};
use selvedge::{AtomicOp, Error, Level, Options, Rights};

use super::trial::Trial;
use crate::pattern;

/// Where in the region most operations start.
const OFFSET: usize = 10;

pub fn write(trial: &Trial) -> Result<()> {
    if trial.leads {
        trial.end(trial.endpoint.write(trial.peer, trial.key()?, OFFSET, trial.source()?))?;
        return trial.sync();
    }
    be_written(trial, || trial.sync())
}

pub fn write_with_data(trial: &Trial) -> Result<()> {
    if trial.leads {
        let options = Options::new().data(trial.seed);
        trial.end(trial.endpoint.write_with(trial.peer, trial.key()?, OFFSET, options, trial.source()?))?;
        return Ok(());
    }
    be_written(trial, || {
        let notice = trial.take(trial.endpoint.next_notice())?;
        let told = (notice.from, notice.data, notice.offset, notice.len);
        ensure!(told == (trial.peer, trial.seed, OFFSET, trial.size), "the write came with {notice:?}");
        Ok(())
    })
}

pub fn write_then_flush(trial: &Trial) -> Result<()> {
    if trial.leads {
        let options = Options::new().level(Level::Inject);
        trial.end(trial.endpoint.write_with(trial.peer, trial.key()?, OFFSET, options, trial.source()?))?;
        trial.end(trial.endpoint.flush(trial.peer))?;
        return trial.sync();
    }
    be_written(trial, || trial.sync())
}

/// Offers a region, and checks that it holds the payload as soon as `written` returns.
fn be_written(trial: &Trial, written: impl FnOnce() -> Result<()>) -> Result<()> {
    let region = trial.offer(trial.blank(OFFSET + trial.size + 2)?, Rights::WRITE)?;
    written()?;
    trial.check(region.into_inner(), &at_offset(trial))
}

fn at_offset(trial: &Trial) -> Vec<u8> {
    [&[0; OFFSET][..], &trial.payload()].concat()
}

pub fn read(trial: &Trial) -> Result<()> {
    if trial.leads {
        let buffer = trial.end(trial.endpoint.read(trial.peer, trial.key()?, OFFSET, trial.blank(trial.size)?))?;
        trial.check(buffer, &trial.payload())?;
        return trial.sync();
    }
    let _region = trial.offer(trial.holding(&at_offset(trial))?, Rights::READ)?;
    trial.sync()
}

/// A write and then a read, with every buffer in pieces. The read is started at once, and must follow the write.
pub fn vector(trial: &Trial) -> Result<()> {
    let (payload, zeros) = (trial.payload(), vec![0; trial.size]);
    if trial.leads {
        let key = trial.key()?;
        let write = trial.endpoint.write(trial.peer, key, 0, trial.scatter(&payload)?);
        let read = trial.endpoint.read(trial.peer, key, 0, trial.scatter(&zeros)?);
        trial.end(write)?;
        trial.check_scattered(trial.end(read)?, &payload).context("the read")?;
        return trial.sync();
    }
    let region = trial.offer(trial.scatter(&zeros)?, Rights::READ | Rights::WRITE)?;
    trial.sync()?;
    trial.check_scattered(region.into_inner(), &payload).context("the write")
}

/// A fenced write must not overtake the read before it.
pub fn fence(trial: &Trial) -> Result<()> {
    let later = pattern::bytes(trial.seed + 1, trial.size);
    if trial.leads {
        let (key, source) = (trial.key()?, trial.holding(&later)?);
        let read = trial.endpoint.read(trial.peer, key, 0, trial.blank(trial.size)?);
        trial.end(trial.endpoint.write_with(trial.peer, key, 0, Options::new().fence(), source))?;
        trial.check(trial.end(read)?, &trial.payload()).context("the read")?;
        return trial.sync();
    }
    let region = trial.offer(trial.source()?, Rights::READ | Rights::WRITE)?;
    trial.sync()?;
    trial.check(region.into_inner(), &later).context("the write")
}

/// The owner checks key, bounds and rights, and a refusal changes nothing and harms no later operation.
pub fn refused(trial: &Trial) -> Result<()> {
    let len = trial.size.max(8);
    let contents = pattern::bytes(trial.seed, len);
    if !trial.leads {
        let readable = trial.offer(trial.holding(&contents)?, Rights::READ)?;
        let writable = trial.offer(trial.blank(len)?, Rights::WRITE)?;
        let closed = trial.endpoint.expose(trial.blank(len)?, Rights::READ | Rights::WRITE)?.key();
        trial.tell(&closed)?;
        trial.sync()?;
        trial.check(readable.into_inner(), &contents)?;
        return trial.check(writable.into_inner(), &[]);
    }
    let (endpoint, peer) = (&trial.endpoint, trial.peer);
    let (readable, writable, closed) = (trial.key()?, trial.key()?, trial.key()?);
    let expect = |what: &str, cause: Error, got: Option<Error>| {
        ensure!(got == Some(cause), "{what} ended with {got:?}, not {cause:?}");
        Ok(())
    };
    for size in [8, len] {
        let source = || trial.holding(&pattern::bytes(trial.seed + 1, size));
        let write = |key, offset| Ok::<_, anyhow::Error>(trial.end(endpoint.write(peer, key, offset, source()?)).err());
        let read = |key, at| Ok::<_, anyhow::Error>(trial.end(endpoint.read(peer, key, at, trial.blank(size)?)).err());
        expect("a write to a closed region", Error::WrongKey, write(closed, 0)?)?;
        expect("a read of a closed region", Error::WrongKey, read(closed, 0)?)?;
        expect("a write without the right", Error::NotAllowed, write(readable, 0)?)?;
        expect("a read without the right", Error::NotAllowed, read(writable, 0)?)?;
        expect("a write past the end", Error::OutOfBounds, write(writable, len - size + 1)?)?;
        expect("a read past the end", Error::OutOfBounds, read(readable, len - size + 1)?)?;
    }
    let atomic = trial.end(endpoint.atomic(peer, readable, 0, AtomicOp::Sum, 1u8)).err();
    expect("an atomic without the right", Error::NotAllowed, atomic)?;
    trial.check(trial.end(endpoint.read(peer, readable, 0, trial.blank(len)?))?, &contents)?;
    trial.sync()
}
