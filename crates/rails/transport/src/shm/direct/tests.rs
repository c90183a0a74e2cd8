//! Both ends are in this process, so that a test can hold one of them at any step.

use std::process::{Command, Stdio};

use super::*;

const LEN: usize = 64 << 10;

struct Pair {
    sender: Direct,
    receiver: Direct,
    sockets: [Socket; 2],
    source: Vec<u8>,
    target: Vec<u8>,
    _sides: Box<[Side; 2]>,
}

impl Pair {
    fn new() -> Option<Self> {
        let source = 1u8;
        let own = foreign::read(std::process::id(), [(&mut [0][..], (&raw const source).expose_provenance() as u64)]);
        own.inspect_err(|error| eprintln!("skipped: {error}")).ok()?;
        // SAFETY: zeros are valid atomics, and the pair keeps the sides.
        unsafe {
            let sides: Box<[Side; 2]> = Box::new(std::mem::zeroed());
            let [sender, receiver] =
                [0, 1].map(|at| Direct::new(&sides[at], &sides[1 - at], true, Some(std::process::id())));
            let (source, target) = (vec![7; LEN], vec![0; LEN]);
            Some(Self { sender, receiver, sockets: Socket::pair(), source, target, _sides: sides })
        }
    }

    fn expose(&mut self) -> u64 {
        self.sender.expose(&self.source).unwrap()
    }

    fn grant(&mut self) -> Option<u64> {
        self.receiver.grant(LEN, false, &self.sockets[1])
    }

    fn pull(&mut self, name: u64) -> Pulled {
        loop {
            match self.receiver.pull(&mut self.target, name, &self.sockets[1]).unwrap() {
                Pulled::Some | Pulled::Waiting => {}
                end => return end,
            }
        }
    }

    fn claim(&mut self, ticket: u64) -> Option<usize> {
        self.sender.claim_last(ticket, &self.sockets[0])
    }

    fn write(&mut self, index: usize) -> bool {
        let to = self.target.as_mut_ptr().expose_provenance() as u64;
        self.sender.write_chunk(&self.source, to, index, &self.sockets[0]).is_some()
    }

    fn copies_with_help(&mut self) -> bool {
        self.target.fill(0);
        let (name, ticket) = (self.expose(), self.grant().unwrap());
        self.claim(ticket).is_some_and(|index| self.write(index))
            && self.pull(name) == Pulled::All
            && self.target == self.source
    }
}

#[test]
fn a_revocation_ends_what_came_before_it_and_nothing_later() {
    let Some(mut pair) = Pair::new() else { return };
    for _ in 0..3 {
        let old = pair.expose();
        pair.sender.revoke(&pair.sockets[0]);
        assert!(pair.copies_with_help());
        assert!(pair.receiver.is_revoked(old));
        pair.grant().unwrap();
        assert_eq!(pair.pull(old), Pulled::Failed);

        let (name, ticket) = (pair.expose(), pair.grant().unwrap());
        pair.receiver.revoke(&pair.sockets[1]);
        assert_eq!((pair.claim(ticket), pair.pull(name)), (None, Pulled::Failed));
        assert!(pair.copies_with_help());
    }
}

#[test]
fn a_sender_that_stops_with_a_chunk_delays_nothing_and_writes_nothing_later() {
    for revokes in [false, true] {
        let Some(mut pair) = Pair::new() else { return };
        assert!(pair.copies_with_help());
        pair.target.fill(0);
        let (name, ticket) = (pair.expose(), pair.grant().unwrap());
        let index = pair.claim(ticket).unwrap();
        if revokes {
            pair.receiver.revoke(&pair.sockets[1]);
        } else {
            assert!(pair.pull(name) == Pulled::All && pair.target == pair.source);
        }
        pair.target.fill(1);
        assert_eq!(pair.grant(), None);
        assert!(!pair.write(index) && pair.target == [1; LEN]);
        assert!(pair.copies_with_help());
    }
}

#[test]
fn another_program_under_the_peers_pid_is_neither_read_nor_written() {
    let mut other = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    if let Some(mut pair) = Pair::new() {
        let (name, ticket) = (pair.expose(), pair.grant().unwrap());
        let index = pair.claim(ticket).unwrap();
        (pair.sender.pid, pair.receiver.pid) = (Some(other.id()), Some(other.id()));
        assert!(!pair.write(index));
        assert_eq!((pair.claim(ticket), pair.pull(name), pair.grant()), (None, Pulled::Failed, None));
    }
    other.wait().unwrap();
}

#[test]
fn a_process_with_the_same_addresses_and_another_secret_is_not_believed() {
    let Some(mut pair) = Pair::new() else { return };
    let (name, ticket) = (pair.expose(), pair.grant().unwrap());
    (*pair.sender.secret, *pair.receiver.secret) = (1, 1);
    assert_eq!((pair.claim(ticket), pair.pull(name), pair.grant()), (None, Pulled::Failed, None));
}

#[test]
fn a_bad_buffer_is_found_by_its_owner() {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let Some(mut pair) = Pair::new() else { return };
    // SAFETY: only the kernel touches the range.
    let bad = unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), LEN, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
        std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN)
    };
    let name = pair.sender.expose(bad).unwrap();
    pair.grant().unwrap();
    assert_eq!(pair.pull(name), Pulled::Failed);
    assert!(pair.sender.is_bad_source(bad) && !pair.sender.is_bad_source(&pair.source));

    let name = pair.expose();
    pair.grant().unwrap();
    assert!(matches!(pair.receiver.pull(bad, name, &pair.sockets[1]), Err(Error::System(_, libc::EFAULT))));
}

#[test]
fn in_an_exchange_one_call_takes_both_halves() {
    let Some(mut pair) = Pair::new() else { return };
    let (name, ticket) = (pair.expose(), pair.receiver.grant(LEN, true, &pair.sockets[1]).unwrap());
    assert_eq!(pair.receiver.pull(&mut pair.target, name, &pair.sockets[1]), Ok(Pulled::All));
    assert!(pair.claim(ticket).is_none() && pair.target == pair.source);
}
