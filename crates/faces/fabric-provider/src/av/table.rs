//! The entries of an address vector. An entry costs its address and no more, until it is used.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard};

use crate::abi::*;
use crate::discovery::address::Format;
use selvedge_worker::{Address, PeerInfo};

use super::named::NamedFile;
use crate::call::*;

#[derive(Default)]
pub struct Table {
    entries: Vec<Option<Address>>,
    holes: BTreeSet<usize>,
    /// What completions call an entry, where the caller has chosen that.
    labels: HashMap<usize, fi_addr_t>,
    /// Each entry's digest and index. It is made when a stranger first has to be looked up.
    reverse: Option<BTreeSet<(u64, usize)>>,
    hasher: RandomState,
}

impl Table {
    pub fn get(&self, index: usize) -> Option<Address> {
        *self.entries.get(index)?
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The lowest index that is not in use.
    pub fn next_index(&self) -> usize {
        self.holes.first().copied().unwrap_or(self.entries.len())
    }

    /// Changes an entry, or adds the one after the last.
    pub fn set(&mut self, index: usize, address: Option<Address>) {
        if index == self.entries.len() {
            self.entries.push(None);
        }
        let before = std::mem::replace(&mut self.entries[index], address);
        if address.is_some() {
            self.holes.remove(&index)
        } else {
            self.holes.insert(index)
        };
        if before.is_some() {
            self.labels.remove(&index);
        }
        if let Some(reverse) = &mut self.reverse {
            before.inspect(|before| _ = reverse.remove(&(digest(&self.hasher, before), index)));
            reverse.extend(address.map(|address| (digest(&self.hasher, &address), index)));
        }
    }

    fn find(&mut self, names: impl Iterator<Item = Address>) -> Option<usize> {
        let reverse = self.reverse.get_or_insert_with(|| {
            let entries = self.entries.iter().enumerate();
            entries.filter_map(|(index, address)| Some((digest(&self.hasher, address.as_ref()?), index))).collect()
        });
        let mut digests = names.map(|name| digest(&self.hasher, &name));
        digests
            .find_map(|digest| reverse.range((digest, 0)..=(digest, usize::MAX)).next_back())
            .map(|&(_, index)| index)
    }
}

/// Equal for two addresses that name the same endpoint in the same way.
fn digest(hasher: &RandomState, address: &Address) -> u64 {
    address.identity().map_or_else(|| hasher.hash_one(address), |identity| identity.0)
}

/// A table that workers and callers share.
pub struct Addresses {
    pub format: Format,
    /// Whether an entry has no label until the caller gives it one.
    pub by_user_id: bool,
    table: Mutex<Table>,
    named: Option<NamedFile>,
}

impl Addresses {
    pub fn new(format: Format, by_user_id: bool, named: Option<NamedFile>) -> Self {
        Self { format, by_user_id, table: Mutex::default(), named }
    }

    /// The table, with what other processes have changed in it.
    fn current(&self) -> MutexGuard<'_, Table> {
        let mut table = lock(&self.table);
        if let Some(Err(error)) = self.named.as_ref().map(|named| named.load(&mut table)) {
            selvedge_base::fault!("a named address vector cannot be read: {error}");
        }
        table
    }

    fn label(&self, table: &Table, index: usize) -> fi_addr_t {
        let unlabelled = if self.by_user_id { FI_ADDR_NOTAVAIL } else { index as fi_addr_t };
        table.labels.get(&index).copied().unwrap_or(unlabelled)
    }

    pub fn is_named(&self) -> bool {
        self.named.is_some()
    }

    pub fn get(&self, index: usize) -> Option<Address> {
        self.current().get(index)
    }

    /// An entry, and what completions call it.
    pub fn labelled(&self, index: usize) -> Option<(Address, fi_addr_t)> {
        let table = self.current();
        Some((table.get(index)?, self.label(&table, index)))
    }

    /// What completions call a peer, if it has an entry.
    pub fn label_of(&self, peer: &PeerInfo) -> Option<fi_addr_t> {
        let mut table = self.current();
        let names = std::iter::once(peer.address).chain(peer.aliases.iter().copied().map(Address::plain));
        table.find(names).map(|index| self.label(&table, index))
    }

    pub fn set_label(&self, index: usize, label: fi_addr_t) -> Result {
        let mut table = self.current();
        table.get(index).map_or_else(unknown_address, Ok)?;
        table.labels.insert(index, label);
        Ok(())
    }

    pub fn insert(&self, address: Address) -> Result<usize> {
        self.change(Some(address), |table| Ok(table.next_index()))
    }

    pub fn remove(&self, index: usize) -> Result {
        self.change(None, |table| table.get(index).map_or_else(unknown_address, |_| Ok(index))).map(drop)
    }

    fn change(&self, address: Option<Address>, choose: impl FnOnce(&Table) -> Result<usize>) -> Result<usize> {
        let mut table = lock(&self.table);
        let writer = self.named.as_ref().map(|named| named.writer(&mut table)).transpose()?;
        let index = choose(&table)?;
        if let Some(writer) = writer {
            writer.store(index, address)?;
        }
        table.set(index, address);
        Ok(index)
    }
}

pub fn unknown_address<T>() -> Result<T> {
    refuse(FI_EINVAL, "the address vector has no such entry")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_found_while_any_of_its_entries_stands() {
        let address = Address::plain(([10, 0, 0, 1], 7).into());
        for (removed, looked_early) in [(0, false), (0, true), (1, false), (1, true)] {
            let mut table = Table::default();
            table.set(0, Some(address));
            assert!(!looked_early || table.find([address].into_iter()) == Some(0));
            table.set(1, Some(address));
            assert!(table.find([address].into_iter()).is_some());
            table.set(removed, None);
            assert_eq!(table.find([address].into_iter()), Some(1 - removed));
        }
    }
}
