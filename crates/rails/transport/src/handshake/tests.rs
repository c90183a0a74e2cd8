//! Whatever bytes a caller sends, the handshake's parser takes one message or refuses.

use std::net::IpAddr;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use selvedge_wire::Incarnation;
use zerocopy::IntoBytes;

use super::fuzz::parse;
use super::message::{ADDRESSES_MAX, CONNECT_DATA_MAX, Header, Message, Prover, Refusal, Step, Stop};
use crate::interfaces::Advert;

fn commit(data: &[u8], adverts: &[Advert]) -> Message {
    Message { adverts: adverts.into(), ..Message::new(Header::new(Step::Commit), data) }
}

fn addresses(most: usize) -> impl Strategy<Value = Vec<Advert>> {
    let parts = (any::<IpAddr>(), prop::option::of(1u32..), prop::option::of(1u32..));
    prop::collection::vec(parts.prop_map(|(ip, nic, speed)| Advert { ip: ip.to_canonical(), nic, speed }), 0..=most)
}

fn prover(incarnation: u128, key: &[u8]) -> Prover {
    Prover::new(Some(Incarnation(incarnation)), key, &Header::new(Step::Hello), &Header::new(Step::Challenge))
}

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..=most)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_message_is_read_to_its_end_and_no_further(
        data in bytes(CONNECT_DATA_MAX),
        ips in addresses(ADDRESSES_MAX),
        frames in bytes(64),
    ) {
        let sent = prover(1, b"key").sign(commit(&data, &ips));
        let (message, rest) = parse(&[sent.encode(), frames.clone()].concat());
        let message = message.unwrap();
        prop_assert_eq!((&message.data, &message.adverts, rest), (&data, &ips, frames));
        prop_assert!(prover(1, b"key").verify(&message).is_ok());
        prop_assert!(prover(2, b"key").verify(&message).is_err() && prover(1, b"key\0").verify(&message).is_err());
    }

    #[test]
    fn a_cut_message_is_a_broken_socket(data in bytes(64), ips in addresses(2), cut: Index) {
        let whole = commit(&data, &ips).encode();
        prop_assert!(matches!(parse(&whole[..cut.index(whole.len())]).0, Err(Stop::Socket(_))));
    }

    #[test]
    fn no_changed_bit_passes(data in bytes(16), ips in addresses(2), at: Index, bit in 0..8) {
        let mut changed = prover(1, b"").sign(commit(&data, &ips)).encode();
        *at.get_mut(&mut changed) ^= 1u8 << bit;
        changed.extend([0; CONNECT_DATA_MAX]);
        prop_assert!(parse(&changed).0.and_then(|message| prover(1, b"").verify(&message)).is_err());
    }

    #[test]
    fn junk_after_a_sound_start_is_refused_or_bounded(sound in 0..16usize, junk in bytes(2000)) {
        let stream = [&Header::new(Step::Commit).as_bytes()[..sound], &junk].concat();
        match parse(&stream).0 {
            Ok(message) => prop_assert!(message.data.len() <= CONNECT_DATA_MAX && stream.starts_with(b"SELVEDGE")),
            Err(Stop::Refusing(refusal)) => prop_assert!(matches!(refusal, Refusal::Stranger | Refusal::Version)),
            Err(stop) => prop_assert!(matches!(stop, Stop::Socket(_) | Stop::Refused(..))),
        }
    }
}
