//! A key-value cache that clients read by RMA. The owner runs no code for a look-up.
//!
//! `cargo run --release --example rma_cache`

use selvedge::{AtomicOp, Endpoint, Error, Key, Peer, Region, Rights};

const SLOTS: usize = 1024;
/// A slot holds a checksum of the name and value, the value's length, and the value.
const SLOT_LEN: usize = 128;
const VALUE_AT: usize = 9;

struct Cache {
    table: Region<Vec<u8>>,
    hits: Region<Vec<u8>>,
}

struct Reader {
    endpoint: Endpoint,
    owner: Peer,
    table: Key,
    hits: Key,
}

fn main() -> Result<(), Error> {
    let owner = Endpoint::open()?;
    let cache = Cache {
        table: owner.expose(vec![0; SLOTS * SLOT_LEN], Rights::READ)?,
        hits: owner.expose(vec![0; 8], Rights::WRITE)?,
    };
    cache.put("warp", b"runs along the cloth")?;
    cache.put("weft", b"runs across it")?;

    // This text is all that a reader needs.
    let ticket = [owner.address().to_string(), cache.table.key().to_string(), cache.hits.key().to_string()];
    let endpoint = Endpoint::open()?;
    let reader =
        Reader { owner: endpoint.connect(&ticket[0])?, table: ticket[1].parse()?, hits: ticket[2].parse()?, endpoint };

    assert_eq!(reader.get("warp")?.as_deref(), Some(&b"runs along the cloth"[..]));
    assert_eq!(reader.get("nap")?, None);
    cache.put("weft", b"is also called the woof")?;
    assert_eq!(reader.get("weft")?.as_deref(), Some(&b"is also called the woof"[..]));

    assert_eq!(cache.hits.read(0, 8)?, 2u64.to_ne_bytes());
    println!("2 hits and 1 miss");
    Ok(())
}

impl Cache {
    fn put(&self, name: &str, value: &[u8]) -> Result<(), Error> {
        if value.len() > SLOT_LEN - VALUE_AT {
            return Err(Error::TooLarge("the value does not fit in a slot"));
        }
        self.table.write(offset_of(name), &[&hash(name, value).to_le_bytes()[..], &[value.len() as u8], value].concat())
    }
}

impl Reader {
    /// A slot that is empty, holds another name or is being rewritten fails its checksum, and counts as a miss.
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let slot = self.endpoint.read(self.owner, self.table, offset_of(name), vec![0; SLOT_LEN]).wait()?;
        let value = slot[VALUE_AT..].get(..slot[8].into()).filter(|value| slot[..8] == hash(name, value).to_le_bytes());
        if value.is_some() {
            self.endpoint.atomic(self.owner, self.hits, 0, AtomicOp::Sum, 1u64).wait()?;
        }
        Ok(value.map(Vec::from))
    }
}

fn offset_of(name: &str) -> usize {
    hash(name, &[]) as usize % SLOTS * SLOT_LEN
}

/// FNV-1a, which is the same in every process.
fn hash(name: &str, value: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    name.as_bytes().iter().chain(&[0]).chain(value).fold(0xcbf2_9ce4_8422_2325, mix)
}
