//! Lets root, or a process of the same user, ask what this one's workers hold and wait for.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use selvedge_base::error::{Error, Result};
use selvedge_base::system::{Singleton, process};
use selvedge_engine::{Face, Item};
use selvedge_transport::service::{Service, Task, readable, sleep, within};
use selvedge_transport::{LocalName, Socket};
use serde_json::{Value, json};

use crate::Stats;
use crate::state::State;
use crate::stats::describe_rail;

/// Each of our libraries in a process has a socket of its own.
const LIBRARIES_MAX: usize = 4;
/// The most operations, and the most messages, that one worker lists. They are its oldest.
const LISTED_MAX: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(5);

fn name(user: u32, pid: u32, library: usize) -> LocalName {
    LocalName::of_user(user, format_args!("inspect/{pid}/{library}"))
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The user and the id of each process that listens, as far as we may ask them.
fn listeners() -> BTreeSet<(u32, u32)> {
    let sockets = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
    let listener = |line: &str| {
        let (user, rest) = line.split_once("@selvedge/")?.1.split_once("/inspect/")?;
        Some((user.parse().ok()?, rest.split_once('/')?.0.parse().ok()?))
    };
    sockets.lines().filter_map(listener).filter(|&(user, _)| [0, user].contains(&own_user())).collect()
}

/// The processes that [`inspect`] can ask.
pub fn inspectable() -> Vec<u32> {
    listeners().into_iter().map(|(_, pid)| pid).collect()
}

/// Answers until the last worker drops the result. A process that cannot be inspected still works.
pub fn serve(service: &Service) -> Option<Arc<Task>> {
    static SERVER: Singleton<Task> = Singleton::new();
    SERVER.get_or_make(|| start_server(service).ok_or(())).ok()
}

fn start_server(service: &Service) -> Option<Task> {
    let listen = |library| Socket::listen_local(&name(own_user(), std::process::id(), library)).ok();
    let listener = (0..LIBRARIES_MAX).find_map(listen)?;
    Some(service.spawn(async move {
        loop {
            match listener.accept() {
                Ok(asker) if [0, own_user()].contains(&asker.local_user()) => {
                    let workers: Vec<_> = process::members().iter().map(|member| member.describe()).collect();
                    let answer = format!("[{}]", workers.join(","));
                    within(PATIENCE, asker.send_all(answer.as_bytes(), &[])).await;
                }
                Err(Errno::AGAIN) => readable(listener.as_fd(), None).await,
                _ => sleep(Duration::from_millis(100)).await,
            }
        }
    }))
}

/// Asks a live process of the same user, or as root of any, in the same network namespace, about its workers. The answer is JSON:
/// `{"pid", "workers": [{"ports", "peers", "operations", "messages", "operation_count", "message_count", "stats"}]}`.
pub fn inspect(pid: u32) -> Result<String> {
    let mut workers = Vec::new();
    let users = listeners().into_iter().filter(|&(_, listener)| listener == pid).map(|(user, _)| user);
    let connect =
        |user| (0..LIBRARIES_MAX).filter_map(move |it| Socket::connect_to_user(user, &name(user, pid, it)).ok());
    let sockets: Vec<_> = users.flat_map(connect).collect();
    if sockets.is_empty() {
        return Err(Error::Unreachable("no process of this user with this id has opened a Selvedge endpoint here"));
    }
    for socket in sockets {
        let mut answer = Vec::new();
        let read = socket.as_fd().try_clone_to_owned().map(UnixStream::from).and_then(|mut stream| {
            stream.set_nonblocking(false)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.read_to_end(&mut answer)
        });
        read.map_err(|_| Error::Unreachable("the process does not answer; it may be stopped"))?;
        workers.extend(
            serde_json::from_slice::<Vec<Value>>(&answer).map_err(|_| Error::Malformed("the answer is not JSON"))?,
        );
    }
    Ok(json!({ "pid": pid, "workers": workers }).to_string())
}

pub fn describe<F: Face>(state: &mut State<F>) -> String {
    let stats = Stats::of(state).to_json();
    let State { engine, links, ages, .. } = state;
    ages.mark(engine.sequence());
    let ports = links.addresses().map(|(port, address)| json!({ "port": port.0, "address": format!("{address:?}") }));
    let peers = engine.peer_reports().map(|peer| {
        json!({
            "peer": peer.id.index,
            "port": peer.port.0,
            "address": format!("{:?}", peer.address),
            "pid": peer.info.and_then(|info| info.pid),
            "path": peer.info.map(|info| info.path.name()),
            "state": peer.state,
            "rails": links.ways_of(peer.id.index).iter().map(describe_rail).collect::<Vec<_>>(),
        })
    });
    let mut items: Vec<_> = engine.items().collect();
    items.sort_unstable_by_key(|item| item.sequence);
    let (messages, operations): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| item.kind == "message");
    let describe = |item: &Item| {
        json!({
            "kind": item.kind,
            "peer": item.peer,
            "tag": item.tag,
            "ignore": item.ignore,
            "len": item.len,
            "age_ms": ages.of(item.sequence).as_millis() as u64,
            "waits_for": item.waits_for,
        })
    };
    let list = |items: &[Item]| items.iter().take(LISTED_MAX).map(describe).collect::<Vec<_>>();
    json!({
        "interface": F::NAME,
        "ports": ports.collect::<Vec<_>>(),
        "peers": peers.collect::<Vec<_>>(),
        "operations": list(&operations),
        "operation_count": operations.len(),
        "messages": list(&messages),
        "message_count": messages.len(),
        "stats": stats,
    })
    .to_string()
}
