//! Batches, and regions that peers map.

use std::time::Duration;

use selvedge::{BATCH_MAX, Endpoint, Error, Level, Options, Path, Peer, Rights};

const BOTH: fn() -> Rights = || Rights::READ | Rights::WRITE;

/// Runs `test` with an owner of regions, another endpoint, and that one's name for the owner.
fn on_each_path(test: impl Fn(Path, Endpoint, Endpoint, Peer)) {
    for path in [Path::Shm, Path::Tcp] {
        let builder = Endpoint::builder().transports([path]).timeout(Duration::from_secs(60));
        let [owner, other] = [(); 2].map(|()| builder.listen("127.0.0.1:0").unwrap());
        let peer = other.connect(owner.address()).unwrap();
        test(path, owner, other, peer);
    }
}

fn bytes(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at * 31 + seed) % 251) as u8 + 1).collect()
}

#[test]
fn a_batch_scatters_over_two_regions_and_has_one_notice() {
    on_each_path(|_, owner, other, peer| {
        for (pages, page) in [(2, 8), (700, 3), (700, 4096), (9, 300_000)] {
            let regions = [(); 2].map(|()| owner.expose(vec![0; pages * page], BOTH()).unwrap());
            // Backwards, and by turns. So each region has gaps that must stay empty.
            let ranges = || (0..pages).map(|at| regions[at / 3 % 2].key().range((pages - 1 - at) * page, page));
            let sent =
                other.write_batch(peer, ranges(), Options::new().data(7), bytes(pages * page, page)).wait().unwrap();
            let notice = owner.next_notice().wait().unwrap();
            assert_eq!((notice.data, notice.offset, notice.len), (7, (pages - 1) * page, pages * page));
            for (at, expected) in sent.chunks(page).enumerate() {
                let held = |region: usize| regions[region % 2].read((pages - 1 - at) * page, page).unwrap();
                assert!(held(at / 3) == expected && held(at / 3 + 1) == vec![0; page], "page {at} of {page} bytes");
            }
            assert!(other.read_batch(peer, ranges(), vec![0; pages * page]).wait().unwrap() == sent);
        }
    });
}

#[test]
fn a_batch_with_one_bad_range_fails_and_has_no_notice() {
    on_each_path(|_, owner, other, peer| {
        let region = owner.expose(vec![0; 6000], BOTH()).unwrap();
        for bad in [0, 255, 256, 599] {
            let ranges = || (0..600).map(|at| region.key().range(if at == bad { 5999 } else { 10 * at }, 10));
            let written = other.write_batch(peer, ranges(), Options::new().data(1), vec![1; 6000]).wait();
            let read = other.read_batch(peer, ranges(), vec![0; 6000]).wait();
            assert_eq!([written, read].map(|it| it.unwrap_err().error), [Error::OutOfBounds; 2]);
        }
        other.write_with(peer, region.key(), 0, Options::new().data(2), ()).wait().unwrap();
        assert_eq!(owner.next_notice().wait().unwrap().data, 2);
    });
}

#[test]
fn a_batch_has_at_most_a_million_ranges_which_add_up() {
    on_each_path(|_, owner, other, peer| {
        let region = owner.expose(vec![0; BATCH_MAX + 1], BOTH()).unwrap();
        let write = |count, len| {
            let ranges = (0..count).rev().map(|at| region.key().range(at, 1));
            other.write_batch(peer, ranges, Options::new(), bytes(len, 0)).wait().map_err(|failure| failure.error)
        };
        assert!(matches!(write(BATCH_MAX + 1, BATCH_MAX + 1), Err(Error::TooLarge(_))));
        assert!(matches!([write(3, 4), write(0, 0)], [Err(Error::Invalid(_)), Err(Error::Invalid(_))]));
        let sent = write(BATCH_MAX, BATCH_MAX).unwrap();
        assert!(region.read(0, BATCH_MAX).unwrap().iter().eq(sent.iter().rev()));
    });
}

#[test]
fn an_allocated_region_is_reached_by_plain_copies_until_it_is_closed() {
    on_each_path(|path, owner, other, peer| {
        let region = owner.allocate(1 << 20, BOTH()).unwrap();
        let key = region.key();
        other.write(peer, key, 0, "first").wait().unwrap();
        // A write that need not be acknowledged is in place on return only if we made the copy.
        let is_in_place = |seed| {
            other.flush(peer).wait().unwrap();
            let mut write = other.write(peer, key, 5, bytes(100_000, seed));
            format!("{write:?}").contains("collected: true") & write.is_done(Duration::from_secs(60))
        };
        assert_eq!((0..20).any(is_in_place), path == Path::Shm);
        other.write_with(peer, key, 0, Options::new().level(Level::Inject), "again").wait().unwrap();
        region.write(9, b"owner").unwrap();
        let read = other.read_batch(peer, [key.range(9, 5), key.range(0, 5)], vec![0; 10]).wait().unwrap();
        assert_eq!(read, b"owneragain");
        assert_eq!(other.write(peer, key, 1 << 20, "x").wait().unwrap_err().error, Error::OutOfBounds);
        drop(region);
        assert_eq!(other.write(peer, key, 0, "x").wait().unwrap_err().error, Error::WrongKey);
        assert_eq!(other.read(peer, key, 0, vec![0]).wait().unwrap_err().error, Error::WrongKey);
    });
}

#[test]
fn an_allocated_region_keeps_its_rights_and_the_order_of_accesses() {
    on_each_path(|_, owner, other, peer| {
        let (closed, open) = (owner.allocate(8, Rights::READ).unwrap(), owner.allocate(1 << 20, BOTH()).unwrap());
        for round in 0..20 {
            other.read(peer, closed.key(), 0, vec![0; 8]).wait().unwrap();
            assert_eq!(other.write(peer, closed.key(), 0, "x").wait().unwrap_err().error, Error::NotAllowed);
            // The first goes as frames because of its notice, and the second must not pass it.
            let first = other.write_with(peer, open.key(), 0, Options::new().data(0), vec![0; 1 << 20]);
            other.write(peer, open.key(), (1 << 20) - 1, vec![round + 1]).wait().unwrap();
            first.wait().unwrap();
            assert_eq!(open.read((1 << 20) - 1, 1).unwrap(), [round + 1]);
        }
    });
}
