//! Runs two workers' real [`Links`] over real shared memory and sockets, in every interleaving of their atomics.
//!
//! A side that goes to sleep returns. It was right to if it is done, or if its descriptor has become readable.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::thread::{self, JoinHandle};
use selvedge_base::error::Result;
use selvedge_base::settings::{Path, Settings};
use selvedge_wire::{Address, Head, Inbox, LinkId, Name, Outbox, PeerInfo, Pulled};

use crate::handshake::Medium;

use crate::shm::{Doorbell, Memory, ShmRail, Terms};
use crate::sync::modelled;
use crate::{Handshake, Links, Sleep, Socket};

const LINK: LinkId = 0;
const SLOTS: usize = 2;
const FRAMES_MAX: usize = 16;

/// Stands for plain memory, which loom does not see. It fails the model if two accesses are not ordered.
struct Witness(UnsafeCell<()>);

// SAFETY: it holds nothing.
unsafe impl Sync for Witness {}

/// One worker. Each frame has a witness that both sides touch as they do its slot and payload.
struct Side {
    links: Links,
    inbox: Arrivals,
    sent: usize,
}

struct Arrivals {
    count: usize,
    witnesses: Arc<[Witness; FRAMES_MAX]>,
}

/// Frames go in the slot and in the ring of bytes by turns.
fn payload(number: usize) -> Vec<u8> {
    vec![number as u8; if number.is_multiple_of(2) { 8 } else { 100 }]
}

impl Inbox for Arrivals {
    fn frame(&mut self, _: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.witnesses[self.count].0.with_mut(drop);
        assert_eq!((head.id as usize, part), (self.count, &payload(self.count)[..]));
        self.count += 1;
        Ok(())
    }

    fn more(&mut self, _: LinkId, _: &[u8]) -> Result<()> {
        unreachable!("every frame is whole")
    }
}

impl Side {
    fn put(&mut self) -> bool {
        let (witnesses, bytes) = (&self.inbox.witnesses, payload(self.sent));
        witnesses[self.sent].0.with_mut(drop);
        let head = Head { kind: 1, id: self.sent as u32, len: bytes.len() as u32, ..Head::default() };
        let taken = self.links.put(LINK, &head, &bytes, &[]);
        if taken {
            // It has taken the slot of this frame.
            self.sent.checked_sub(SLOTS).inspect(|&earlier| witnesses[earlier].0.with_mut(drop));
            self.sent += 1;
        }
        taken
    }

    fn poll(&mut self) {
        self.links.poll_hot(&mut self.inbox);
        if self.links.has_slow_work() {
            self.links.poll_rest(&mut self.inbox);
            self.links.finish_poll();
        }
    }

    /// Polls and works until the work is done, which gives true, or until the links allow sleep.
    fn work_or_sleep(&mut self, work: impl Fn(&mut Self) -> bool) -> bool {
        loop {
            self.poll();
            if work(self) {
                return true;
            } else if self.links.arm() != Sleep::No {
                return false;
            }
            thread::yield_now();
        }
    }

    /// The other side has been joined, which stands for the time until a second look.
    fn is_woken(&mut self) -> bool {
        self.links.mailbox.check_sockets() || self.links.rings.second_look.is_some() && self.links.arm() == Sleep::No
    }
}

/// A sender and a receiver, linked as a handshake would leave them.
fn pair() -> [Side; 2] {
    let all = [(); 2].map(|()| Links::new(&Settings::default()).unwrap());
    let mut doorbells = [1, 0].map(|other| Doorbell::open(&all[other].mailbox.doorbell_file).unwrap()).into_iter();
    let (mut sockets, (_, file)) = (Socket::pair().into_iter(), Memory::create(SLOTS).unwrap());
    let witnesses = Arc::new(std::array::from_fn(|_| Witness(UnsafeCell::new(()))));
    let mut sides = all.map(|mut links| {
        // Every run of a model must take the same steps, so the clock may not decide any.
        links.next_housekeeping += Duration::from_secs(1 << 20);
        let (dialled, pid) = (sockets.len() == 2, Some(std::process::id()));
        let terms = Terms { dialled, their_bell: 0, our_bell: 0, direct: true, pid };
        let memory = Memory::open(&file, SLOTS).unwrap();
        let link = ShmRail::new(sockets.next().unwrap(), memory, doorbells.next().unwrap(), terms);
        let end = ([127, 0, 0, 1], 0).into();
        let info = PeerInfo {
            address: Address::plain(end),
            aliases: Vec::new(),
            candidates: Vec::new(),
            ends: (end, end),
            pid,
            path: Path::Shm,
        };
        let medium = Medium::Shm(link);
        links.install(
            LINK,
            Handshake {
                info,
                data: Vec::new(),
                connection: false,
                medium,
                claim: None,
                serial: 0,
                turn: None,
                adverts: Vec::new(),
            },
        );
        Side { links, inbox: Arrivals { count: 0, witnesses: witnesses.clone() }, sent: 0 }
    });
    sides.iter_mut().for_each(|side| _ = side.poll());
    sides
}

/// Sends enough for the receiver to poll the ring directly.
fn heat(sender: &mut Side, receiver: &mut Side) {
    loop {
        assert!(sender.put());
        let rang = receiver.links.mailbox.doorbell.has_rung();
        receiver.poll();
        if !rang {
            return;
        }
    }
}

fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 15).spawn(run).unwrap()
}

fn check(model: impl Fn(Side, Side) + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        modelled::reset();
        let run = move || {
            let [sender, receiver] = pair();
            model(sender, receiver);
        };
        spawn(run).join().unwrap();
    });
}

/// Checks a model on a ring that rings the bell and on one that is polled.
fn check_each_ring(model: fn(Side, Side)) {
    for hot in [false, true] {
        check(move |mut sender, mut receiver| {
            if hot {
                heat(&mut sender, &mut receiver);
            }
            model(sender, receiver);
        });
    }
}

#[test]
fn a_ring_keeps_order_and_bytes_as_it_wraps() {
    check_each_ring(|mut sender, mut receiver| {
        let sending = spawn(move || {
            (0..=SLOTS).for_each(|_| _ = sender.put());
            sender
        });
        receiver.poll();
        let sender = sending.join().unwrap();
        receiver.poll();
        assert_eq!(receiver.inbox.count, sender.sent);
    });
}

#[test]
fn a_frame_wakes_a_sleeping_receiver() {
    check_each_ring(|mut sender, mut receiver| {
        let expected = sender.sent + 1;
        let sending = spawn(move || (assert!(sender.put()), sender));
        let received = receiver.work_or_sleep(|side| side.inbox.count == expected);
        let _sender = sending.join().unwrap();
        assert!(received || receiver.is_woken(), "the receiver sleeps on a frame");
    });
}

#[test]
fn a_second_frame_ends_a_second_nap() {
    check(|mut sender, mut receiver| {
        assert!(!receiver.work_or_sleep(|_| false));
        assert!(sender.put() && receiver.is_woken());
        let sending = spawn(move || (assert!(sender.put()), sender));
        let received = receiver.work_or_sleep(|side| side.inbox.count == 2);
        let _sender = sending.join().unwrap();
        assert!(received || receiver.is_woken(), "the receiver sleeps on a frame");
    });
}

#[test]
fn room_wakes_a_sleeping_sender() {
    check_each_ring(|mut sender, mut receiver| {
        while sender.put() {}
        let receiving = spawn(move || (receiver.poll(), receiver));
        let sent = sender.work_or_sleep(Side::put);
        let _receiver = receiving.join().unwrap();
        assert!(sent || sender.is_woken(), "the sender sleeps on room");
    });
}

/// Two chunks, and the values that the buffers have.
const COPY_LEN: usize = 8192;
const SENT: u8 = 1;
const REUSED: u8 = 2;

/// Checks a model of an open direct copy. It gets the two sides, the ticket, the source and the target.
fn check_copy(model: fn(Side, Side, u64, &'static mut [u8], &'static mut [u8])) {
    if let Err(error) = crate::direct_copy_allowed() {
        return eprintln!("skipped: {error}");
    }
    check(move |sender, mut receiver| {
        let mut memory = [vec![SENT; COPY_LEN], vec![0; COPY_LEN]];
        // SAFETY: the model has joined its threads when it returns.
        let [source, target] = memory.each_mut().map(|bytes| unsafe { &mut *std::ptr::from_mut(&mut bytes[..]) });
        // SAFETY: so the target outlasts the copy.
        let ticket = unsafe { receiver.links.grant(LINK, COPY_LEN, false) }.unwrap();
        model(sender, receiver, ticket, source, target);
    });
}

fn address_of(bytes: &mut [u8]) -> u64 {
    bytes.as_mut_ptr().expose_provenance() as u64
}

fn help(mut sender: Side, ticket: u64, source: &'static [u8], to: u64) -> JoinHandle<Side> {
    spawn(move || {
        // SAFETY: the models pass what the receiver has granted.
        while unsafe { sender.links.push(LINK, ticket, source, to) } {}
        sender
    })
}

fn pull_to_the_end(receiver: &mut Side, target: &mut [u8], from: Name) -> Pulled {
    loop {
        match receiver.links.pull(LINK, target, from) {
            Pulled::Some => {}
            Pulled::Waiting => thread::yield_now(),
            end => return end,
        }
    }
}

#[test]
fn a_direct_copy_is_whole_when_it_ends_and_lands_nothing_later() {
    check_copy(|mut sender, mut receiver, ticket, source, target| {
        let from = sender.links.expose(LINK, source).unwrap();
        let helping = help(sender, ticket, source, address_of(target));
        assert_eq!(pull_to_the_end(&mut receiver, target, from), Pulled::All);
        assert!(*target == [SENT; COPY_LEN]);
        target.fill(REUSED);
        // The sender's ticket is stale for this one, which is refused while the sender has a chunk of the last.
        // SAFETY: no address is told for it.
        unsafe { receiver.links.grant(LINK, COPY_LEN, false) };
        let _sender = helping.join().unwrap();
        assert!(*target == [REUSED; COPY_LEN]);
    });
}

#[test]
fn nothing_lands_after_the_receiver_revokes() {
    check_copy(|sender, mut receiver, ticket, source, target| {
        let helping = help(sender, ticket, source, address_of(target));
        receiver.links.revoke(LINK);
        target.fill(REUSED);
        let _sender = helping.join().unwrap();
        assert!(*target == [REUSED; COPY_LEN]);
    });
}

#[test]
fn nothing_is_believed_after_the_sender_revokes() {
    check_copy(|mut sender, mut receiver, _, source, target| {
        let from = sender.links.expose(LINK, source).unwrap();
        // Loom reorders only steps that touch one word, and it does not see the source. This word stands for it.
        let source_word = Arc::new(loom::sync::atomic::AtomicBool::new(false));
        let touch_source = move || source_word.swap(true, Relaxed);
        let touch_source_too = touch_source.clone();
        let revoking = spawn(move || {
            sender.links.revoke(LINK);
            touch_source_too();
            source.fill(REUSED);
            sender
        });
        touch_source();
        let end = pull_to_the_end(&mut receiver, target, from);
        let _sender = revoking.join().unwrap();
        assert!(end == Pulled::Failed || *target == [SENT; COPY_LEN]);
    });
}
