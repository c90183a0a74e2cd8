//! A server on tokio that answers many clients at once, and hears when each leaves.
//!
//! `cargo run --release --example tokio_server`

use std::net::SocketAddr;
use std::time::Duration;

use selvedge::{Endpoint, Error, Event, Filter};
use tokio::task::JoinSet;

const CLIENTS: usize = 32;
const REQUESTS: u64 = 10;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let server = Endpoint::listen("127.0.0.1:0")?;
        tokio::spawn(serve(server.clone()));

        let mut clients: JoinSet<_> = (0..CLIENTS).map(|number| client(number, server.socket_addr())).collect();
        while let Some(finished) = clients.join_next().await {
            finished??;
        }

        let mut left = 0;
        while left < CLIENTS {
            if let Event::PeerDown(_, cause) = server.next_event().await? {
                assert_eq!(cause, Error::PeerClosed);
                left += 1;
            }
        }
        println!("{CLIENTS} clients made {REQUESTS} requests each, and left");
        Ok(())
    })
}

/// Answers each request in capitals, under the tag that it came with.
async fn serve(server: Endpoint) -> Result<(), Error> {
    loop {
        let request = match server.recv_with(Filter::tagged(0).ignore(!0), vec![0; 1024]).await {
            Ok(request) => request,
            // One client's long message, or its death, must not stop the server.
            Err(failure) if failure.header.is_some() => continue,
            Err(failure) => return Err(failure.error),
        };
        // A task for each reply, so that a slow client holds up no other.
        let server = server.clone();
        tokio::spawn(async move {
            let (header, answer) = (request.header, request.bytes().to_ascii_uppercase());
            if let Err(failure) = server.send_tagged(header.from, header.tag, answer).await {
                eprintln!("cannot answer {:?}: {failure}", header.from);
            }
        });
    }
}

async fn client(number: usize, server: SocketAddr) -> Result<(), Error> {
    let endpoint = Endpoint::builder().timeout(Duration::from_secs(60)).open()?;
    let server = endpoint.connect(server)?;
    for tag in 0..REQUESTS {
        endpoint.send_tagged(server, tag, format!("request {tag} of client {number}")).await?;
        let reply = endpoint.recv_with(Filter::tagged(tag).from(server), vec![0; 1024]).await?;
        assert_eq!(reply.bytes(), format!("REQUEST {tag} OF CLIENT {number}").as_bytes());
    }
    Ok(())
}
