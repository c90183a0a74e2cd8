//! A paged KV store on tokio. A client asks where a sequence's pages are, and reads them all into one buffer.
//!
//! ```sh
//! cargo run --release --example kv_store                        # both ends, on a small store
//! cargo run --release --example kv_store -- serve 0.0.0.0:7000 16384
//! cargo run --release --example kv_store -- fetch node1:7000 16384
//! ```

#![forbid(unsafe_code)]

use std::io::{Error, Result};
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapMut};
use selvedge::{Elements, Endpoint, Filter, Key, Peer, Rights};

/// A sequence has this many pages, and the store has twice as many.
const PAGES: usize = 4096;
const LOOK_UP: u64 = 1;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match &words[..] {
        [verb, at, page] if verb == "serve" => serve(Endpoint::listen(at)?, page.parse().map_err(Error::other)?).await,
        [verb, at, page] if verb == "fetch" => measure(at, page.parse().map_err(Error::other)?, 1000).await,
        _ => {
            let store = Endpoint::listen("127.0.0.1:0")?;
            tokio::spawn(serve(store.clone(), 512));
            measure(&store.socket_addr().to_string(), 512, 0).await
        }
    }
}

/// Where in the store a page of a sequence lies.
fn place_of(sequence: u64, index: usize) -> usize {
    (sequence as usize + 2741 * index) % (2 * PAGES)
}

/// Scattered copies are faster in huge pages, where the kernel has them.
fn memory(len: usize) -> Result<MmapMut> {
    MmapMut::map_anon(len).inspect(|memory| _ = memory.advise(Advice::HugePage))
}

async fn serve(store: Endpoint, page: usize) -> Result<()> {
    let mut pages = memory(2 * PAGES * page)?;
    pages.chunks_mut(page).enumerate().for_each(|(place, bytes)| bytes.fill(place as u8));
    let pages = store.expose(pages, Rights::READ)?;
    println!("serving at {}", store.socket_addr());

    let mut requests = store.messages(Filter::tagged(LOOK_UP), size_of::<u64>());
    while let Some(request) = requests.next().await {
        // One client's bad request, or its death, must not stop the store.
        let Ok(request) = request else { continue };
        let Ok(sequence) = request.bytes().try_into().map(u64::from_ne_bytes) else { continue };
        let offsets = (0..PAGES).map(|index| (place_of(sequence, index) * page) as u64).collect();
        tokio::spawn(store.reply(&request.header, (pages.key().to_bytes().to_vec(), Elements(offsets))).into_owned());
    }
    Ok(())
}

/// Fills `cache` with the pages of a sequence. They go straight from the store's memory into it.
async fn fetch(client: &Endpoint, store: Peer, sequence: u64, cache: MmapMut) -> Result<MmapMut> {
    let room = (vec![0; Key::LEN], Elements(vec![0u64; PAGES]));
    let (_, reply) = client.call(store, LOOK_UP, Elements(vec![sequence]), room).await?;
    let (key, Elements(offsets)) = reply.buffer;
    let (key, page) = (Key::from_bytes(&key)?, cache.len() / PAGES);
    Ok(client.read_batch(store, offsets.iter().map(|&offset| key.range(offset as usize, page)), cache).await?)
}

async fn measure(at: &str, page: usize, milliseconds: u64) -> Result<()> {
    let client = Endpoint::builder().timeout(Duration::from_secs(60)).open()?;
    let (store, mut cache, mut times) = (client.connect(at)?, memory(PAGES * page)?, Vec::new());
    while times.len() < 3 || times.iter().sum::<Duration>() < Duration::from_millis(milliseconds) {
        let (sequence, began) = (times.len() as u64, Instant::now());
        cache = fetch(&client, store, sequence, cache).await?;
        times.push(began.elapsed());
        for (index, bytes) in cache.chunks(page).enumerate() {
            assert_eq!([bytes[0], bytes[page - 1]], [place_of(sequence, index) as u8; 2]);
        }
    }
    times.sort();
    let rate = cache.len() as f64 / times[times.len() / 2].as_secs_f64();
    println!("{PAGES} pages of {page} bytes at {:.2} GB/s", rate / 1e9);
    Ok(())
}
