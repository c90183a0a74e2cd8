//! Times 8-byte messages between two threads, with the loops of `bench/programs/native.c`.
//!
//! `cargo run --release --example small_messages [blocking|async] [ROUNDS]`

use std::time::Instant;

use selvedge::{Endpoint, Error, Filter, Peer};

const WINDOW: usize = 64;
const PING: u64 = 0;
const DATA: u64 = 1;
/// A receiver asks for each window once it has posted the receives.
const MORE: u64 = 2;

/// Defines one side, with `$wait` as its way to end an operation. It gives the seconds for a trip and for a message.
macro_rules! side {
    ($name:ident, $operation:ident => $wait:expr) => {
        async fn $name(endpoint: Endpoint, peer: Peer, leads: bool, rounds: u64) -> Result<(f64, f64), Error> {
            macro_rules! wait {
                ($started:expr) => {{
                    let $operation = $started;
                    $wait?
                }};
            }
            let (mut word, mut began) = (vec![0; 8], Instant::now());
            for round in 0..rounds + rounds / 4 {
                if round == rounds / 4 {
                    began = Instant::now();
                }
                let receive = endpoint.recv_tagged(PING, word);
                if leads {
                    wait!(endpoint.send_tagged(peer, PING, b"8 bytes."));
                }
                word = wait!(receive).buffer;
                if !leads {
                    wait!(endpoint.send_tagged(peer, PING, b"8 bytes."));
                }
                assert_eq!(word, b"8 bytes.");
            }
            let trip = began.elapsed().as_secs_f64() / rounds as f64 / 2.0;

            let (mut words, mut receives) = (vec![vec![0; 8]; WINDOW], Vec::new());
            let (windows, began) = (rounds.div_ceil(8), Instant::now());
            for _ in 0..windows {
                if leads {
                    word = wait!(endpoint.recv_with(Filter::tagged(MORE), word)).buffer;
                    for _ in 0..WINDOW {
                        wait!(endpoint.send_tagged(peer, DATA, b"a window"));
                    }
                    continue;
                }
                receives.extend(words.drain(..).map(|word| endpoint.recv_tagged(DATA, word)));
                wait!(endpoint.send_tagged(peer, MORE, b"8 bytes."));
                for receive in receives.drain(..) {
                    words.push(wait!(receive).buffer);
                }
                assert_eq!(words[WINDOW - 1], b"a window");
            }
            Ok((trip, began.elapsed().as_secs_f64() / windows as f64 / WINDOW as f64))
        }
    };
}

side!(blocking, operation => operation.wait());
side!(awaiting, operation => operation.await);

fn main() -> Result<(), Error> {
    let is_async = std::env::args().nth(1).is_some_and(|way| way == "async");
    let rounds = std::env::args().nth(2).map_or(100, |rounds| rounds.parse().expect("ROUNDS is a number"));
    let run = move |endpoint, peer, leads| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().expect("no runtime");
        match is_async {
            true => runtime.block_on(awaiting(endpoint, peer, leads, rounds)),
            false => runtime.block_on(blocking(endpoint, peer, leads, rounds)),
        }
    };
    let (first, second) = (Endpoint::open()?, Endpoint::open()?);
    let (to_second, to_first) = (first.connect(second.address())?, second.connect(first.address())?);
    let other = std::thread::spawn(move || run(second, to_first, false));
    let (trip, gap) = run(first.clone(), to_second, true)?;
    other.join().expect("the other thread panicked")?;
    println!("latency-8B {:.4}\nrate-8B {:.4}", trip * 1e6, 1e-6 / gap);
    Ok(())
}
