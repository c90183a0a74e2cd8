//! Who waits for whom, among the processes of this host.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Item, Process, Worker};
use crate::console::{self, table};

/// The bits of a tag in which an MPI names the sender and the communicator, when it uses UCP.
struct TagLayout {
    rank_variable: &'static str,
    source: (u32, u64),
    communicator: (u32, u64),
    /// The highest number that stands for `MPI_COMM_WORLD`.
    world: u64,
}

const LAYOUTS: [TagLayout; 2] = [
    TagLayout { rank_variable: "OMPI_COMM_WORLD_RANK", source: (20, 0xf_ffff), communicator: (0, 0xf_ffff), world: 0 },
    TagLayout { rank_variable: "PMI_RANK", source: (32, 0xffff), communicator: (48, 0xffff), world: 1 },
];

/// A process's place in its job, as its launcher has told it.
struct Rank {
    job: String,
    number: u64,
    layout: &'static TagLayout,
}

impl Rank {
    fn of(pid: u32) -> Option<Self> {
        let environment = String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/environ")).ok()?).into_owned();
        let variable = |name| environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let (layout, number) = LAYOUTS.iter().find_map(|it| Some((it, variable(it.rank_variable)?.parse().ok()?)))?;
        // Hydra names no job, and one proxy starts all the ranks of a job on a host.
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let job = variable("PMIX_NAMESPACE").or_else(|| status.lines().find(|line| line.starts_with("PPid:")))?;
        Some(Self { job: job.to_owned(), number, layout })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
enum Awaited {
    Process(u32),
    Other(String),
}

#[derive(Serialize)]
struct Wait {
    pid: u32,
    rank: Option<u64>,
    waits_for: Awaited,
    operations: usize,
    oldest_ms: u64,
}

#[derive(Serialize)]
pub struct Waits {
    waits: Vec<Wait>,
    /// In each, every process waits for the next, and the last for the first.
    cycles: Vec<Vec<u32>>,
    #[serde(skip)]
    ranks: BTreeMap<u32, Rank>,
}

impl Waits {
    pub fn among(processes: &[Process]) -> Self {
        let ranks = processes.iter().filter_map(|it| Some((it.pid, Rank::of(it.pid)?))).collect();
        let mut this = Self { waits: Vec::new(), cycles: Vec::new(), ranks };
        for process in processes {
            let mut awaited = BTreeMap::<_, (usize, u64)>::new();
            for worker in &process.workers {
                for item in &worker.operations {
                    let (count, oldest) =
                        awaited.entry(this.awaited(processes, process.pid, worker, item)).or_default();
                    (*count, *oldest) = (*count + 1, item.age_ms.max(*oldest));
                }
            }
            let (pid, rank) = (process.pid, this.ranks.get(&process.pid).map(|rank| rank.number));
            let wait = |(waits_for, (operations, oldest_ms))| Wait { pid, rank, waits_for, operations, oldest_ms };
            this.waits.extend(awaited.into_iter().map(wait));
        }
        let edge = |it: &Wait| if let Awaited::Process(other) = it.waits_for { Some((it.pid, other)) } else { None };
        this.cycles = cycles(&this.waits.iter().filter_map(edge).collect());
        this
    }

    fn awaited(&self, processes: &[Process], pid: u32, worker: &Worker, item: &Item) -> Awaited {
        if let Some(peer) = worker.peers.iter().find(|peer| Some(peer.peer) == item.peer) {
            let listens =
                |it: &&Process| it.workers.iter().flat_map(|it| &it.ports).any(|it| it.address == peer.address);
            let local = processes.iter().find(listens).map(|process| process.pid).or(peer.pid);
            return local.map_or(Awaited::Other(peer.address.clone()), Awaited::Process);
        }
        let anyone = Awaited::Other("anyone".to_owned());
        let (Some(rank), Some(tag), "ucp") = (self.ranks.get(&pid), item.tag, &*worker.interface) else {
            return anyone;
        };
        let field = |bits: u64, (shift, mask)| bits >> shift & mask;
        let (source, communicator) = (field(tag, rank.layout.source), field(tag, rank.layout.communicator));
        let is_source = |(_, other): &(&u32, &Rank)| other.job == rank.job && other.number == source;
        match self.ranks.iter().find(is_source) {
            _ if field(item.ignore, rank.layout.source) != 0 => anyone,
            _ if communicator > rank.layout.world => {
                Awaited::Other(format!("rank {source} of communicator {communicator}"))
            }
            Some((&pid, _)) => Awaited::Process(pid),
            None => Awaited::Other(format!("rank {source}")),
        }
    }

    fn name(&self, pid: u32) -> String {
        self.ranks.get(&pid).map_or(pid.to_string(), |rank| format!("{pid} (rank {})", rank.number))
    }

    pub fn print(&self) {
        let row = |wait: &Wait| {
            let awaited = match &wait.waits_for {
                Awaited::Process(pid) => self.name(*pid),
                Awaited::Other(name) => name.clone(),
            };
            vec![self.name(wait.pid), awaited, wait.operations.to_string(), super::age(wait.oldest_ms)]
        };
        let heading = ["process", "waits for", "operations", "oldest"].map(String::from).to_vec();
        let rows: Vec<_> = [heading].into_iter().chain(self.waits.iter().map(row)).collect();
        console::text(if self.waits.is_empty() { "Nobody waits".to_owned() } else { table("", &rows) });
        for cycle in &self.cycles {
            let names: Vec<_> = cycle.iter().chain(&cycle[..1]).map(|&pid| self.name(pid)).collect();
            console::text(format_args!("Cycle: {}", names.join(" -> ")));
        }
    }
}

/// Cycles that share no process. There is one whenever the edges have any.
fn cycles(edges: &BTreeSet<(u32, u32)>) -> Vec<Vec<u32>> {
    let (mut found, mut finished) = (Vec::new(), BTreeSet::new());
    for &(start, _) in edges {
        let mut path = Vec::from_iter(Some(start).filter(|it| !finished.contains(it)));
        while let Some(&last) = path.last() {
            match edges.range((last, 0)..=(last, u32::MAX)).map(|edge| edge.1).find(|it| !finished.contains(it)) {
                None => finished.extend(path.pop()),
                Some(next) => match path.iter().position(|&pid| pid == next) {
                    None => path.push(next),
                    Some(at) => finished.extend(found.push_mut(path.split_off(at)).iter().copied()),
                },
            }
        }
    }
    found
}

#[test]
fn only_those_in_a_cycle_are_named() {
    let of = |edges: &[(u32, u32)]| cycles(&edges.iter().copied().collect());
    assert_eq!(of(&[(1, 2), (1, 3), (2, 4), (3, 4)]), [[0; 0]; 0]);
    assert_eq!(of(&[(1, 2), (2, 3), (2, 5), (5, 6), (6, 2), (7, 7), (8, 6)]), [vec![2, 5, 6], vec![7]]);
}
