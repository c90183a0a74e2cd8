//! A process talks to more peers than it may have descriptors, and stays within half of those.

mod support;

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use selvedge_base::system::process::descriptor_use;
use selvedge_worker::*;
use support::{Node, settings};

const PORTS_EACH: usize = 200;
const HOST: &str = "SELVEDGE_TEST_HOST_OF_PORTS";

fn limit_descriptors(most: Option<u64>) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: most.or(limit.maximum), ..limit }).unwrap();
}

/// Opens ports, prints their addresses, and serves them until its input ends.
fn host_ports(path: &str) {
    limit_descriptors(None);
    let settings = settings(&[("TRANSPORTS", path), ("CLOSE_TIMEOUT", "1ms"), ("LOG_LEVEL", "off")]);
    settings.start_logging();
    let node = Node::new(&settings);
    for _ in 0..PORTS_EACH {
        let options = PortOptions { listen: Some(([127, 0, 0, 1], 0).into()), ..Default::default() };
        let binding = Binding::open(&settings, &options).unwrap();
        println!("\nport {}", binding.address());
        node.enter().open_port(binding, &[node.queue]).unwrap();
    }
    _ = std::io::stdin().read(&mut [0]);
}

fn talk_to_a_crowd(test: &str, descriptors: u64, hosts: usize) {
    if let Ok(path) = std::env::var(HOST) {
        return host_ports(&path);
    }
    for path in ["shm", "tcp"] {
        let start = |_| {
            let mut host = Command::new(std::env::current_exe().unwrap());
            host.args([test, "--exact", "--include-ignored", "--nocapture"]).env(HOST, path);
            host.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
        };
        let mut hosts: Vec<Child> = (0..hosts).map(start).collect();
        limit_descriptors(Some(descriptors));
        let hub = Node::new(&settings(&[("TRANSPORTS", path)]));
        let mut peers = Vec::new();
        for host in &mut hosts {
            let lines = BufReader::new(host.stdout.as_mut().unwrap()).lines().map_while(|line| line.ok());
            let addresses = lines.filter_map(|line| line.strip_prefix("port ")?.parse::<Address>().ok());
            peers.extend(addresses.take(PORTS_EACH).map(|address| hub.peer(&address)));
        }
        assert_eq!(peers.len(), hosts.len() * PORTS_EACH);
        for _ in 0..2 {
            let how = How { level: Level::Delivery, ..How::default() };
            let sends: Vec<_> = peers.iter().map(|&peer| hub.send_as(peer, 0, b"hello", how)).collect();
            for send in sends {
                let outcome = hub.wait(|session| {
                    assert!(descriptor_use().held as u64 <= descriptors / 2, "on {path}, {:?}", descriptor_use());
                    session.face().sent.remove(&send)
                });
                assert_eq!(outcome, Ok(()), "on {path}");
            }
        }
        assert!(hub.enter().face().down.is_empty());
        assert_eq!(hub.worker.close_port(hub.port), Ok(()), "on {path}");
        for host in hosts {
            assert!(host.wait_with_output().unwrap().status.success());
        }
    }
}

#[test]
fn six_hundred_peers_with_256_descriptors() {
    talk_to_a_crowd("six_hundred_peers_with_256_descriptors", 256, 3);
}

#[test]
#[ignore = "it needs the machine and its limit on descriptors to itself, so `make soak` runs it"]
fn five_thousand_peers_with_1024_descriptors() {
    talk_to_a_crowd("five_thousand_peers_with_1024_descriptors", 1024, 25);
}
