//! Whatever a peer writes to a ring, both ends stay inside it. Until it has lied, every byte arrives in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_base::error::Result;
use selvedge_base::system::pages::{Pages, Spot};
use selvedge_test_kit::{Harness, Input, noise, noises};
use selvedge_wire::{Head, INLINE_MAX, Inbox, LinkId};

use super::*;
use crate::Traffic;

pub const RING: Harness = Harness { run, samples: noises };
/// A sanitizer cannot see past the end of a mapping, so this many bytes on each side must stay zero.
const GUARD: usize = 64 << 10;
/// Enough for the ring of bytes to wrap twice.
const SENT_MAX: usize = 2 * DATA;

/// The pieces that are in the ring, each with whether it begins a frame.
#[derive(Default)]
pub(super) struct Expected<'a>(pub VecDeque<(bool, &'a [u8])>);

impl Inbox for Expected<'_> {
    fn frame(&mut self, _: LinkId, _: &Head, part: &[u8]) -> Result<()> {
        assert!(self.0.pop_front() == Some((true, part)), "a frame began wrongly");
        Ok(())
    }

    fn more(&mut self, _: LinkId, part: &[u8]) -> Result<()> {
        assert!(self.0.pop_front() == Some((false, part)), "a frame went on wrongly");
        Ok(())
    }
}

pub(super) fn send<'a>(
    producer: &mut Producer,
    expected: &mut Expected<'a>,
    bytes: &'a [u8],
    piece: Option<usize>,
) -> bool {
    let head = Head { kind: 1, len: bytes.len() as u32, ..Head::default() };
    let Some(piece) = piece else {
        let sent = match bytes.len() {
            ..=INLINE_MAX => producer.put(&head, bytes, &[]),
            _ => producer.put_piece(Some(&head), bytes).is_some(),
        };
        expected.0.extend(sent.then_some((true, bytes)));
        return sent;
    };
    let reserved = producer.reserve(bytes.len(), piece);
    for (number, part) in bytes.chunks(piece).enumerate().filter(|_| reserved) {
        producer.put_reserved((number == 0).then_some(&head), part);
        expected.0.push_back((number == 0, part));
    }
    reserved
}

struct Watcher<'a> {
    ring: Range<usize>,
    expected: Expected<'a>,
    is_honest: bool,
}

impl Watcher<'_> {
    fn check(&self, part: &[u8]) {
        let start = part.as_ptr().addr();
        assert!(self.ring.start <= start && start + part.len() <= self.ring.end, "a payload lies outside the ring");
    }
}

impl Inbox for Watcher<'_> {
    fn frame(&mut self, link: LinkId, head: &Head, part: &[u8]) -> Result<()> {
        self.check(part);
        if self.is_honest { self.expected.frame(link, head, part) } else { Ok(()) }
    }

    fn more(&mut self, link: LinkId, part: &[u8]) -> Result<()> {
        self.check(part);
        if self.is_honest { self.expected.more(link, part) } else { Ok(()) }
    }
}

/// Writes a slot near the consumer's `position`, or the words that the producer reads.
fn scribble(area: &Area, position: u32, input: &mut Input) {
    let mut number = |edges: &[usize]| input.near(&Vec::from_iter(edges.iter().map(|&edge| edge as u64))) as u32;
    let at = position.wrapping_add(number(&[0, 0, 4, 8, 1024]));
    let sizes = [0, INLINE, SHORT, PIECE_MAX, DATA - PIECE_MAX, DATA - INLINE, DATA, u32::MAX as usize];
    let (stamp, len, piece) = (at ^ number(&[0, 1, 2, 3]), number(&sizes), [number(&sizes), number(&sizes)]);
    if input.one_in(3) {
        area.control().consumed.0.store(u64::from(piece[0]) << 32 | u64::from(stamp), Relaxed);
        area.control().wants_room.0.store(len, Relaxed);
        return area.control().watch.0.store(piece[1], Relaxed);
    }
    let [first, rest @ ..]: [u64; 4] = zerocopy::transmute!(Head { link: stamp, len, ..Head::default() });
    let body = zerocopy::transmute!([piece; INLINE / 8]);
    // SAFETY: the slot is in the ring, and nothing borrows it.
    unsafe { area.slot(at).write(Slot { first: first.into(), rest, body }) };
}

fn run(bytes: &[u8]) {
    static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| noise(0, PIECE_MAX + 256));
    let input = &mut Input(bytes);
    let slots = input.pick(&[2, 16, 256]);
    let control_at = (2 * GUARD + footprint(slots)).next_multiple_of(align_of::<Control>());
    // SAFETY: the kernel chooses the spot.
    let pages = unsafe { Pages::private(control_at + size_of::<Control>(), Spot::ANYWHERE) }.unwrap();
    // SAFETY: the pages are zeroed, hold the ring and then its control, and outlive all three.
    let (mut producer, mut consumer, area) = unsafe {
        let (control, start) = (pages.start().add(control_at).cast().as_ref(), pages.start().add(GUARD));
        (Producer::new(control, start, slots), Consumer::new(control, start, slots), Area::new(control, start, slots))
    };
    let start = area.data(0).addr();
    let mut inbox = Watcher { ring: start..start + footprint(slots), expected: Expected::default(), is_honest: true };
    let (mut sent, traffic) = (0, &mut Traffic::default());
    while !input.is_empty() && sent < SENT_MAX {
        let before = consumer.progress();
        let result = match input.below(16) {
            0..6 => {
                let len = input.near(&[1, 32, 512, 4096, 32_767].map(|len| len - 1)) as usize % PIECE_MAX + 1;
                let (text, piece) = (&TEXT[input.below(256)..][..len], input.pick(&[None, Some(1000), Some(8192)]));
                for _ in 0..input.pick(&[1, 1, 1, 3, 20]) {
                    sent += if send(&mut producer, &mut inbox.expected, text, piece) { len } else { 0 };
                }
                if input.one_in(4) {
                    producer.prepare(len, piece.unwrap_or(len));
                }
                _ = (producer.needs_bell(), producer.ask_for_room(), producer.got_room());
                Ok(())
            }
            6..10 => consumer.deliver(0, &mut inbox, traffic, input.one_in(2)),
            10..13 => {
                let take = |head: &Head, payload: &[u8]| {
                    assert_eq!(payload.len(), head.len as usize);
                    inbox.frame(0, head, payload).ok()
                };
                match consumer.next_frame() {
                    // SAFETY: it has just been found.
                    Some(next) if input.one_in(2) => unsafe {
                        consumer.take_one::<true, ()>(next, input.one_in(2), take)
                    },
                    // SAFETY: it has just been found.
                    Some(next) => unsafe { consumer.take_one::<false, ()>(next, input.one_in(2), take) },
                    None => None,
                };
                Ok(())
            }
            13 => consumer.check(),
            _ => {
                scribble(&area, before, input);
                inbox.is_honest = false;
                Ok(())
            }
        };
        assert!(consumer.progress().wrapping_sub(before) <= 64 * STEP, "a delivery went on and on");
        assert!(result.is_ok() || !inbox.is_honest, "a sound ring was refused");
    }
    while inbox.is_honest && !inbox.expected.0.is_empty() {
        assert!(consumer.has_frame(), "a frame was lost");
        consumer.deliver(0, &mut inbox, traffic, false).unwrap();
    }
    for at in [0, GUARD + footprint(slots)] {
        // SAFETY: each guard lies in the pages.
        assert!(unsafe { pages.start().add(at).cast::<[u8; GUARD]>().as_ref() } == &[0; GUARD], "a guard was written");
    }
}

#[test]
fn seeded_inputs() {
    RING.check(500);
}
