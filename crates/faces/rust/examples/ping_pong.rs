//! Bounces a message between two endpoints with the blocking calls, and prints the latency.
//!
//! `cargo run --release --example ping_pong`

use std::time::Instant;

use selvedge::{Address, Endpoint, Error, Filter};

const ROUNDS: u32 = 1000;

fn main() -> Result<(), Error> {
    let endpoint = Endpoint::open()?;
    // An address can travel as text: on a command line, in a file, or through a job launcher.
    let address = endpoint.address().to_string();
    let other = std::thread::spawn(move || ping(address.parse()?));

    let mut buffer = vec![0; 8];
    for _ in 0..ROUNDS {
        let message = endpoint.recv(buffer).wait()?;
        buffer = endpoint.send(message.header.from, message.buffer).wait()?;
    }
    other.join().expect("the other thread panicked")
}

fn ping(address: Address) -> Result<(), Error> {
    let endpoint = Endpoint::open()?;
    let peer = endpoint.connect(address)?;

    let (mut buffer, began) = (vec![0; 8], Instant::now());
    for round in 0..u64::from(ROUNDS) {
        buffer.copy_from_slice(&round.to_le_bytes());
        // Each operation gives its buffer back, so the loop allocates nothing.
        buffer = endpoint.send(peer, buffer).wait()?;
        buffer.fill(0xFF);
        // A receive from one peer fails if that peer dies.
        buffer = endpoint.recv_with(Filter::plain().from(peer), buffer).wait()?.buffer;
        assert_eq!(buffer, round.to_le_bytes());
    }
    println!("{ROUNDS} round trips, {:.2?} each way", began.elapsed() / ROUNDS / 2);
    Ok(())
}
