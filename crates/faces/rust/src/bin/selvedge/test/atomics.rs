//! The cases for atomics. The leader starts them, and the other side owns the region.

use anyhow::{Context, Result, ensure};
use selvedge::{ATOMIC_MAX, Atomic, AtomicOp, Datatype, Key, Memory, Peer, Place, Rights};

use super::trial::Trial;
use crate::pattern;

const ADDS: u64 = 50;

/// Both sides add to one counter at once and no addition is lost. Then single numbers of several types are updated.
pub fn counter(trial: &Trial) -> Result<()> {
    let endpoint = &trial.endpoint;
    let add = |peer, key| {
        let adds: Vec<_> = (0..ADDS).map(|_| endpoint.fetch_atomic(peer, key, 0, AtomicOp::Sum, 1u64)).collect();
        adds.into_iter().map(|add| trial.end(add)).collect::<Result<Vec<_>, _>>()
    };
    if !trial.leads {
        let region = trial.offer(Memory::zeroed(trial.place, 64)?, Rights::READ | Rights::WRITE)?;
        trial.tell(&add(endpoint.connect(endpoint.address())?, region.key())?)?;
        return trial.sync();
    }
    let (peer, key) = (trial.peer, trial.key()?);
    let mut seen = [add(peer, key)?, trial.hear()?].concat();
    seen.sort_unstable();
    ensure!(seen.iter().copied().eq(0..2 * ADDS), "the additions fetched {seen:?}");

    let missed = trial.end(endpoint.compare_swap(peer, key, 0, 1u64, 2))?;
    let swapped = trial.end(endpoint.compare_swap(peer, key, 0, 2 * ADDS, 7))?;
    let left = trial.end(endpoint.fetch_atomic(peer, key, 0, AtomicOp::Read, 0u64))?;
    ensure!([missed, swapped, left] == [2 * ADDS, 2 * ADDS, 7], "the swaps fetched {missed}, {swapped} and {left}");

    trial.end(endpoint.atomic(peer, key, 8, AtomicOp::Sum, 1.5f64))?;
    trial.end(endpoint.atomic(peer, key, 8, AtomicOp::Product, -3.0f64))?;
    trial.end(endpoint.atomic(peer, key, 16, AtomicOp::Min, -5i32))?;
    trial.end(endpoint.atomic(peer, key, 32, AtomicOp::BitXor, u128::MAX))?;
    let numbers = (
        trial.end(endpoint.fetch_atomic(peer, key, 8, AtomicOp::Write, 0f64))?,
        trial.end(endpoint.fetch_atomic(peer, key, 16, AtomicOp::Max, 0i32))?,
        trial.end(endpoint.fetch_atomic(peer, key, 32, AtomicOp::BitAnd, 0u128))?,
    );
    ensure!(numbers == (-4.5, -5, u128::MAX), "the updates left {numbers:?}");
    trial.sync()
}

/// Every operation on every datatype, and one array of the greatest length. Each has a range of its own.
fn requests() -> Vec<(Atomic, usize)> {
    let of_type = |&datatype: &Datatype| AtomicOp::ALL.iter().map(move |&op| Atomic { op, datatype });
    let all = Datatype::ALL.iter().flat_map(of_type).filter(|atomic| atomic.is_valid()).map(|atomic| (atomic, 64));
    all.chain([(Atomic { op: AtomicOp::Sum, datatype: Datatype::U32 }, ATOMIC_MAX)]).collect()
}

/// The results must equal those that this process gets by itself, in host memory.
pub fn arrays(trial: &Trial) -> Result<()> {
    let start = numbers(trial.seed, requests().iter().map(|(_, len)| len).sum());
    let both = Rights::READ | Rights::WRITE;
    if !trial.leads {
        let _region = trial.offer(Memory::from_vec(trial.place, start)?, both)?;
        return trial.sync();
    }
    let (key, own) = (trial.key()?, trial.endpoint.connect(trial.endpoint.address())?);
    let model = trial.endpoint.expose(start.clone(), both)?;
    let expected = apply_all(trial, own, model.key(), Place::Host, &start).context("within this process")?;
    ensure!(model.read(0, start.len())? != start, "the atomics changed nothing");
    let fetched = apply_all(trial, trial.peer, key, trial.place, &start)?;
    let results = trial.end(trial.endpoint.read(trial.peer, key, 0, vec![0; start.len()]))?;

    let (model, mut offset) = (model.into_inner(), 0);
    for (index, (atomic, len)) in requests().into_iter().enumerate() {
        let range = offset..offset + len;
        pattern::compare(&fetched[index], &expected[index]).with_context(|| format!("fetched by {atomic:?}"))?;
        pattern::compare(&results[range.clone()], &model[range]).with_context(|| format!("left by {atomic:?}"))?;
        offset += len;
    }
    trial.sync()
}

/// Starts all the requests at once, with their buffers in `place`, and returns what each fetched.
fn apply_all(trial: &Trial, peer: Peer, key: Key, place: Place, start: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (mut started, mut offset) = (Vec::new(), 0);
    for (index, (atomic, len)) in requests().into_iter().enumerate() {
        let operand = numbers(index as u64, if atomic.has_operand() { len } else { 0 });
        // Half of the elements compare equal.
        let equal = [&start[offset..offset + len / 2], &numbers(!trial.seed, len / 2)].concat();
        let compare = if atomic.has_compare() { equal } else { Vec::new() };
        let fetches = !atomic.has_operand() || (index + usize::from(trial.role as u8)).is_multiple_of(2);
        let (operand, compare) = (Memory::from_vec(place, operand)?, Memory::from_vec(place, compare)?);
        let fetched = Memory::zeroed(place, if fetches { len } else { 0 })?;
        started.push((atomic, trial.endpoint.atomic_array(peer, key, offset, atomic, (&operand, &compare), fetched)));
        offset += len;
    }
    let finish = |(atomic, operation)| trial.end::<Memory>(operation)?.to_vec().with_context(|| format!("{atomic:?}"));
    started.into_iter().map(finish).collect()
}

/// Bytes that make a finite number of any type.
fn numbers(seed: u64, len: usize) -> Vec<u8> {
    pattern::bytes(seed, len).into_iter().map(|byte| byte & 0x3F).collect()
}
