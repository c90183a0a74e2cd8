//! Keeps the bytes that have come ahead of their turn, so that their sockets can go on.

use std::collections::BTreeMap;
use std::ops::Range;

use selvedge_base::error::{Error, Result};
use selvedge_wire::replay::WINDOW;

const BLOCK: u64 = 128 << 10;
/// No honest peer gets further ahead than this, or leaves more gaps.
const AHEAD_MAX: u64 = 2 * WINDOW;
const RUNS_MAX: usize = 1 << 18;

#[derive(Default)]
pub struct Early {
    /// The ends of the runs that have come, by their starts. None touches another.
    runs: BTreeMap<u64, u64>,
    /// The stream's blocks that hold any of them, by number.
    blocks: BTreeMap<u64, Vec<u8>>,
    spare: Vec<Vec<u8>>,
}

impl Early {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Keeps `bytes`, which belong at `offset`, beyond the byte that is `next`.
    pub fn keep(&mut self, offset: u64, mut bytes: &[u8], next: u64) -> Result<()> {
        let run = offset..offset + bytes.len() as u64;
        if run.end - next > AHEAD_MAX || self.runs.len() == RUNS_MAX {
            return Err(Error::Malformed("a piece lies too far ahead"));
        }
        while !bytes.is_empty() {
            let at = run.end - bytes.len() as u64;
            let (within, part);
            within = (at % BLOCK) as usize;
            (part, bytes) = bytes.split_at(bytes.len().min(BLOCK as usize - within));
            self.block(at / BLOCK)?[within..][..part.len()].copy_from_slice(part);
        }
        self.add_run(run);
        Ok(())
    }

    fn block(&mut self, number: u64) -> Result<&mut [u8]> {
        if !self.blocks.contains_key(&number) {
            let mut block = self.spare.pop().unwrap_or_default();
            block.try_reserve_exact(BLOCK as usize - block.len()).map_err(|_| Error::OutOfMemory)?;
            block.resize(BLOCK as usize, 0);
            self.blocks.insert(number, block);
        }
        Ok(self.blocks.get_mut(&number).expect("it has just been made"))
    }

    fn add_run(&mut self, mut run: Range<u64>) {
        while let Some((&start, &end)) = self.runs.range(..=run.end).next_back().filter(|(_, end)| **end >= run.start) {
            self.runs.remove(&start);
            run = start.min(run.start)..end.max(run.end);
        }
        self.runs.insert(run.start, run.end);
    }

    /// Some of the bytes from `next` on, if they have come. It forgets all that lies before.
    pub fn bytes_at(&mut self, next: u64) -> Option<&[u8]> {
        while self.runs.first_entry().filter(|run| *run.get() <= next).map(|run| run.remove()).is_some() {}
        let first_used = self.runs.first_key_value().map_or(u64::MAX, |(&start, _)| start.max(next) / BLOCK);
        while let Some(block) = self.blocks.first_entry().filter(|block| *block.key() < first_used) {
            self.spare.push(block.remove());
        }
        let (_, &end) = self.runs.first_key_value().filter(|(start, _)| **start <= next)?;
        let rest = &self.blocks[&(next / BLOCK)][(next % BLOCK) as usize..];
        Some(&rest[..rest.len().min((end - next) as usize)])
    }
}
