//! Does the same seeded work twice on the same queues, through `libmlx5` and directly, and compares every byte.

#[allow(dead_code, reason = "the tests of links use the rest")]
#[path = "../../../tests/links/card.rs"]
mod card;

use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::sync::Arc;

use card::SoftCard;
use fastrand::Rng;

use super::Mlx5;
use crate::memory::{Access, Pinned, Registrar, Span};
use crate::verbs::abi::*;
use crate::verbs::domain::Domain;
use crate::verbs::owned::Owned;
use crate::verbs::pair::QueuePair;
use crate::verbs::provider::Provider;
use crate::verbs::rings::{Completion, CompletionRing, Opcode, QueueAccess, ReceiveRing, Request, SendRing};
use crate::verbs::settings::VerbsSettings;
use crate::verbs::survey::domains;

const DEPTH: usize = 8;
const BUFFERS: u32 = 24;
const BUFFER: u32 = 512;

/// Memory that both ways write.
struct Shared(Vec<(*mut u8, usize)>);

impl Shared {
    fn read(&self) -> Vec<Vec<u8>> {
        // SAFETY: the queues are open, and the card is held.
        self.0.iter().map(|&(start, len)| unsafe { std::slice::from_raw_parts(start, len) }.to_vec()).collect()
    }

    /// Does a step both ways from the same state, and expects the same bytes after each.
    fn compare<T, U>(
        &self,
        what: impl std::fmt::Debug,
        by_provider: impl FnOnce() -> T,
        directly: impl FnOnce() -> U,
    ) -> (T, U) {
        let (before, theirs, expected) = (self.read(), by_provider(), self.read());
        for (&(start, len), bytes) in self.0.iter().zip(&before) {
            // SAFETY: as in `read`.
            unsafe { start.copy_from(bytes.as_ptr(), len) };
        }
        let ours = directly();
        for (index, (ours, theirs)) in self.read().iter().zip(&expected).enumerate() {
            let place = || ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs);
            assert!(ours == theirs, "range {index} differs at {:?} after {what:?}", place());
        }
        (theirs, ours)
    }
}

/// One way to the queues.
struct Rings<A: QueueAccess> {
    sends: A::Sends,
    receives: A::Receives,
    completions: A::Completions,
}

/// A completion, in terms that both ways share: its request or buffer, its status, and its word and packet.
type Seen = (u32, u32, u32, u32, Option<(u32, Vec<u8>)>);

impl<A: QueueAccess> Rings<A> {
    unsafe fn new(access: &A, pair: &QueuePair, shared: *mut ibv_srq, queue: *mut ibv_cq) -> Self {
        // SAFETY: the caller's promise.
        let (sends, receives, completions) =
            unsafe { (access.sends(pair, DEPTH), access.receives(shared), access.completions(queue)) };
        Self { sends: sends.unwrap(), receives: receives.unwrap(), completions: completions.unwrap() }
    }

    fn poll(&mut self, sender: u32, buffers: &[u8], inside: &mut usize) -> Vec<Seen> {
        let mut seen = Vec::new();
        let mut each = |it: &Completion, packet: Option<&[u8]>| {
            let vendor_status = if it.status == IBV_WC_SUCCESS { 0 } else { it.vendor_status };
            let number = if it.pair == sender { self.sends.serial_of(it) } else { self.receives.take(it) };
            *inside += usize::from(packet.is_some());
            let bytes = || packet.unwrap_or_else(|| &buffers[(number * BUFFER) as usize..][..it.len as usize]).to_vec();
            let arrived = (it.pair != sender && it.status == IBV_WC_SUCCESS).then(|| (it.word, bytes()));
            seen.push((it.pair, number, it.status, vendor_status, arrived));
        };
        while self.completions.poll(&mut each) {}
        seen
    }
}

fn pin(domain: &Arc<Domain>, bytes: &mut [u8], access: Access) -> Pinned {
    // SAFETY: each caller keeps the bytes for longer than the pin.
    unsafe { domain.clone().register(selvedge_domain::Extent::host(bytes.as_mut_ptr(), bytes.len()), access) }.unwrap()
}

fn connect(domain: &Domain, pair: &QueuePair, dest_qp_num: u32) {
    let port = domain.port();
    let attributes = ibv_qp_attr {
        port_num: port.number,
        pkey_index: port.pkey_index,
        qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        ah_attr: port.route(&port.contact()).unwrap(),
        path_mtu: 1,
        dest_qp_num,
        max_rd_atomic: 1,
        max_dest_rd_atomic: 1,
        retry_cnt: 7,
        ..Default::default()
    };
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    pair.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, attributes).unwrap();
    pair.enter(IBV_QPS_RTR, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, attributes).unwrap();
    pair.enter(IBV_QPS_RTS, sending, attributes).unwrap();
}

fn random_request(rng: &mut Rng, serial: u32, inline: u32, local: &Pinned, remote: &Pinned) -> Request {
    let opcode = [Opcode::Send, Opcode::SendWord, Opcode::SendWord, Opcode::Write, Opcode::Read][rng.usize(..5)];
    let is_inline = opcode != Opcode::Read && rng.bool();
    let count = if is_inline || opcode == Opcode::Read { 1 } else { rng.usize(..3) };
    let longest = if rng.bool() { 40 } else { inline };
    let ranges = [(); 2].map(|()| Span {
        address: local.base + rng.u64(..1000),
        len: rng.u32(1..=longest),
        key: local.local_key,
    });
    let (is_signalled, is_solicited, word) = (rng.bool(), rng.bool(), rng.u32(..));
    let (address, key) = (remote.base + rng.u64(..1000), remote.remote_key);
    Request { serial, opcode, is_signalled, is_solicited, is_inline, word, ranges, count, address, key, queue_key: 0 }
}

/// Ends with an error of a kind that depends on the seed. Returns the statuses, and how many packets lay in entries.
fn play(card: &SoftCard, domain: &Arc<Domain>, seed: u64, rounds: usize) -> (BTreeSet<u32>, usize) {
    let (rng, verbs, direct) = (&mut Rng::with_seed(seed), domain.verbs(), Mlx5::open(domain).unwrap());
    let mut memory = [(); 3].map(|()| (0..BUFFERS * BUFFER).map(|_| rng.u8(..)).collect::<Vec<_>>());
    let [buffers, local, remote] = &mut memory;
    let (intake, local) = (pin(domain, buffers, Access::Fill), pin(domain, local, Access::Fill));
    let remote = pin(domain, remote, Access::PeerShares);
    // SAFETY: each object is dropped before those that it was made from.
    unsafe {
        let channel = (verbs.ibv_create_comp_channel)(domain.context.get());
        let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel, "").unwrap();
        rustix::io::ioctl_fionbio(std::os::fd::BorrowedFd::borrow_raw((*channel.get()).fd), true).unwrap();
        let queue = (verbs.ibv_create_cq)(domain.context.get(), 31, null_mut(), channel.get(), 0);
        let queue = Owned::new(queue, verbs.ibv_destroy_cq, "").unwrap();
        let mut wanted = ibv_srq_init_attr { max_wr: BUFFERS, max_sge: 1, ..Default::default() };
        let shared = Owned::new((verbs.ibv_create_srq)(domain.pd(), &mut wanted), verbs.ibv_destroy_srq, "").unwrap();
        let cap = ibv_qp_cap { max_send_wr: DEPTH as u32, max_send_sge: 2, ..Default::default() };
        let (send_cq, recv_cq, srq) = (queue.get(), queue.get(), shared.get());
        let wanted = ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
        let [sender, receiver] = [(); 2].map(|()| QueuePair::new(domain, direct.pd(domain), wanted).unwrap());
        connect(domain, &sender, receiver.number());
        connect(domain, &receiver, sender.number());

        let (mut qp, mut cq, mut list) = (mlx5dv_qp::default(), mlx5dv_cq::default(), mlx5dv_srq::default());
        let all =
            mlx5dv_obj { qp: sender.get(), qp_out: &mut qp, cq: queue.get(), cq_out: &mut cq, srq, srq_out: &mut list };
        direct.locate(all, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ).unwrap();
        let written = Shared(vec![
            (qp.sq_buf, (qp.sq_wqe_cnt * qp.sq_stride) as usize),
            (qp.dbrec.cast(), 8),
            (qp.bf_reg, 2 * qp.bf_size as usize),
            (list.buf, ((list.tail + 1) * list.stride) as usize),
            (list.dbrec.cast(), 4),
            (cq.dbrec.cast(), 8),
            (cq.cq_uar, 64),
        ]);
        let mut theirs = Rings::new(&Provider, &sender, srq, queue.get());
        let mut ours = Rings::new(&direct, &sender, srq, queue.get());

        let span = |number: u32| Span {
            address: intake.base + u64::from(number * BUFFER),
            len: BUFFER,
            key: intake.local_key,
        };
        let (mut free, mut serial, mut statuses, mut inside) =
            ((0..BUFFERS).collect::<Vec<_>>(), 0, BTreeSet::new(), 0);
        for round in 1..=rounds {
            let (count, is_last) = (if rng.bool() { 1 } else { rng.u32(1..=DEPTH as u32) }, round == rounds);
            let serials = serial..serial + if is_last { DEPTH as u32 } else { count };
            let mut chain: Vec<_> =
                serials.map(|serial| random_request(rng, serial, sender.inline, &local, &remote)).collect();
            serial += chain.len() as u32;
            chain.last_mut().unwrap().is_signalled = true;
            if is_last {
                let bad = &mut chain[2];
                (bad.is_inline, bad.count, bad.opcode) = (false, 1, Opcode::Write);
                match seed % 4 {
                    0 => bad.key += 1,
                    1 => bad.ranges[0].key = u32::MAX,
                    2 => (bad.opcode, bad.ranges[0].len) = (Opcode::Send, BUFFER + 1),
                    _ => receiver.enter(IBV_QPS_ERR, 0, Default::default()).unwrap(),
                }
            }
            let held = card.hold();
            rng.shuffle(&mut free);
            let buffers_to_post = || free.iter().map(|&number| (number, span(number)));
            if !free.is_empty() {
                let by_provider = || theirs.receives.post(buffers_to_post()).unwrap();
                written.compare("receives", by_provider, || ours.receives.post(buffers_to_post()).unwrap());
            }
            let solicited_only = rng.bool();
            written.compare(
                "arming",
                || theirs.completions.arm(solicited_only),
                || ours.completions.arm(solicited_only),
            );
            let by_provider = || theirs.sends.post(chain.iter().copied()).unwrap();
            written.compare(&chain, by_provider, || ours.sends.post(chain.iter().copied()).unwrap());
            drop(held);
            card.run();

            let _held = card.hold();
            let (mut named, mut context) = (null_mut(), null_mut());
            let has_event = (verbs.ibv_get_cq_event)(channel.get(), &mut named, &mut context) == 0;
            if has_event {
                (verbs.ibv_ack_cq_events)(named, 1);
                ours.completions.note_event();
            }
            let wakes = |it: &Request| it.is_solicited && matches!(it.opcode, Opcode::Send | Opcode::SendWord);
            assert_eq!(has_event, !solicited_only || is_last || chain.iter().any(wakes));
            let by_provider = || theirs.poll(sender.number(), buffers, &mut 0);
            let (mut expected, mut seen) =
                written.compare("polling", by_provider, || ours.poll(sender.number(), buffers, &mut inside));
            // Without a word, the provider leaves what was there.
            let mut sends = chain.iter().filter(|it| matches!(it.opcode, Opcode::Send | Opcode::SendWord));
            for packets in expected.iter_mut().zip(&mut seen).filter_map(|(a, b)| a.4.as_mut().zip(b.4.as_mut())) {
                let sent = sends.next().unwrap();
                assert_eq!(packets.1.1.len() as u32, sent.ranges[..sent.count].iter().map(|range| range.len).sum());
                if sent.opcode == Opcode::Send {
                    (packets.0.0, packets.1.0) = (0, 0);
                }
            }
            assert_eq!(seen, expected);
            assert_eq!(seen.iter().rfind(|it| it.0 == sender.number()).unwrap().1, serial - 1);
            statuses.extend(seen.iter().map(|it| it.2));
            free = seen.iter().filter(|it| it.0 != sender.number()).map(|it| it.1).collect();
        }
        (statuses, inside)
    }
}

#[test]
fn rings_doorbells_and_completions_equal_the_providers() {
    let Some(card) = SoftCard::start() else { return };
    for entry_size in ["64", "128"] {
        // SAFETY: this process runs one test, and the card's thread reads no variable.
        unsafe { std::env::set_var("MLX5_CQE_SIZE", entry_size) };
        let domain = domains(&VerbsSettings::of(&card.settings("soft_ib"))).unwrap().remove(0);
        // The longest run takes the counters of 16 bits round.
        let runs =
            (0..16).map(|seed| play(&card, &domain, seed, if (seed, entry_size) == (0, "64") { 45_000 } else { 200 }));
        let (statuses, inside): (Vec<_>, Vec<_>) = runs.unzip();
        let errors = [IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR];
        let expected = errors.into_iter().chain([IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_SUCCESS]);
        assert_eq!(statuses.into_iter().flatten().collect::<BTreeSet<_>>(), expected.collect());
        assert!(inside.iter().all(|&count| count > 20));
    }
}
