//! A corrupted ring costs its two ends their link, and nothing else. It is alone here, since it looks for every ring.

mod support;

use std::time::{Duration, Instant};

use selvedge_worker::*;
use support::{Node, deadline, pattern, settings};

/// The start and length of each mapping of a pair's memory in this process.
fn rings() -> Vec<(usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        ends.next().zip(ends.next()).map(|(start, end)| (start, end - start))
    };
    maps.lines().filter(|line| line.contains("selvedge-ring")).filter_map(range).collect()
}

#[test]
fn a_corrupted_ring_costs_only_its_link() {
    let settings = settings(&[("TRANSPORTS", "shm")]);
    let (survivor, bystander) = (Node::new(&settings), Node::new(&settings));
    let to_bystander = survivor.peer(&bystander.address);
    survivor.reaches(to_bystander, &bystander);
    let sound = rings();

    for seed in 0..8 {
        let vandal = Node::new(&settings);
        let (peer, back) = (survivor.peer(&vandal.address), vandal.peer(&survivor.address));
        (0..=3 * seed).for_each(|_| vandal.reaches(back, &survivor));
        let waiting = survivor.send_as(peer, 0, &pattern(seed, 1 << 20), How::default());

        let sessions = (survivor.enter(), vandal.enter());
        let (start, len) = rings().into_iter().find(|ring| !sound.contains(ring)).expect("the pair has a ring");
        // SAFETY: neither end can unmap the memory during its session, and any bytes are valid in it.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start).copy_from(pattern(seed, len).as_ptr(), len) };
        drop(sessions);

        // Only a worker that is awake looks at its rings. Either end may be the first to notice.
        let deadline = deadline();
        while survivor.enter().peer_error(peer).is_none() {
            assert!(Some(Instant::now()) < deadline, "nobody noticed");
            survivor.enter().progress();
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(matches!(survivor.outcome(waiting), Err(Error::Malformed(_) | Error::PeerDied)));
        vandal.wait(|session| session.face().down.remove(&back));
        survivor.reaches(to_bystander, &bystander);
        assert_eq!(rings(), sound);
    }
}
