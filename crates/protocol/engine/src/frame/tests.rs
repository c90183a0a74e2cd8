use selvedge_domain::{AtomicOp, Datatype};
use selvedge_wire::Head;

use super::*;

const REMOTE: Remote = Remote { key: 1, address: 2, context: 3 };
const OPERATION: WireId<OperationId> = WireId::from_bits(4);
const NAME: Name = Name { rail: 5, bits: 6 };

/// A frame of each kind, with a body that fits it.
fn samples() -> Vec<(Frame, &'static [u8])> {
    let (operation, receive, remote) = (OPERATION, WireId::from_bits(7), REMOTE);
    let (origin, channel) = (Origin::Operation(operation, Ack::ON_MATCH), ChannelNumber(8));
    let message = MessageHead::Queued(Envelope { context: 9, data: Some(10), ..Envelope::tagged(11) });
    let announcement = Announcement {
        operation,
        message: MessageHead::Active { word: 12, header_len: 6 },
        len: 13,
        exposed: NAME,
        readable: true,
        ack_arrival: false,
        eager: true,
        short_of_credit: false,
    };
    let update = Update { atomic: Atomic { op: AtomicOp::Sum, datatype: Datatype::U64 }, count: 1, fetch: true };
    let part = BatchPart { batch: 30, offset: 31, last: true, notice: Some(32) };
    vec![
        (Frame::WriteList { origin, context: 33, listing: Listing::Part(part), placed: true }, b"ranges"),
        (Frame::Reachable { key: 40, bounds: Bounds { base: 41, len: 42, rights: Rights::WRITE } }, b"keys"),
        (Frame::ReadList { operation, context: 34, listing: Listing::Gathered }, b"ranges"),
        (Frame::Mappable { key: 35, memory: RemoteKey { key: 36, start: 37, len: 38, exporter: Some(39) } }, b""),
        (Frame::Message { origin, message }, b"payload"),
        (Frame::Announce(announcement), b"header"),
        (Frame::Write { origin: Origin::Channel(channel), remote }, b"payload"),
        (Frame::OpenWrite { origin, remote, len: 14, notice: Some(15), offer: Some(NAME), placed: false }, b"keys"),
        (Frame::OpenWrite { origin, remote, len: 14, notice: None, offer: None, placed: true }, b""),
        (Frame::Read { operation, remote, len: 16, offer: Some(NAME) }, b""),
        (Frame::Atomic { origin, remote, update }, b"operands"),
        (Frame::Ping { operation }, b""),
        (Frame::Data { flow: Flow::Write, offset: 17, ends_element: true }, b"payload"),
        (Frame::Data { flow: Flow::Read(operation), offset: 17, ends_element: false }, b"payload"),
        (Frame::Abort { flow: Flow::Message(receive), error: Error::PeerClosed }, b""),
        (Frame::Pull { operation, receive, len: 18, window: 19 }, b""),
        (Frame::Window { operation, receive, window: 20 }, b""),
        (Frame::Share { operation, ticket: 21, to: 22, len: 23 }, b""),
        (Frame::Done(Done { placed: true, ..Done::new(operation, Err(Error::Refused(-24))) }), b"fetched"),
        (Frame::Done(Done { served: 25, flushes: true, ..Done::new(operation, Err(Error::PeerClosed)) }), b""),
        (Frame::Refused { channel, work: Work::Atomic, error: Error::WrongKey }, b""),
        (Frame::Withdraw { operation }, b""),
        (Frame::Credit(Grant { frames: 26, bytes: 27, spent: false, full: true }), b""),
        (Frame::Park { served: 28, unused: true, answer: false }, b""),
        (Frame::Goodbye { served: 29 }, b""),
    ]
}

#[test]
fn a_frame_is_decoded_as_it_was_encoded() {
    for (frame, body) in samples() {
        let (head, fields) = frame.encode(body.len());
        assert_eq!(Frame::decode(&head, &[fields.bytes(), body].concat()), Ok((frame, body)));
    }
}

#[test]
fn a_frame_that_lacks_a_field_is_malformed() {
    for (frame, _) in samples() {
        let (head, fields) = frame.encode(0);
        for len in 0..fields.bytes().len() {
            let cut = Frame::decode(&Head { len: len as u32, ..head }, &fields.bytes()[..len]);
            assert!(matches!(cut, Err(Error::Malformed(_))), "{frame:?} was taken with {len} bytes");
        }
    }
}

#[test]
fn the_fast_path_writes_the_same_head() {
    let channel = ChannelNumber(8);
    assert_eq!(write_head(channel, REMOTE), Frame::Write { origin: Origin::Channel(channel), remote: REMOTE }.head(0));
}

#[test]
fn a_list_has_whole_ranges_that_are_not_empty_and_add_up() {
    let list = |lens: &[usize]| {
        let ranges: Vec<_> = lens.iter().map(|&len| REMOTE.range(len)).collect();
        zerocopy::IntoBytes::as_bytes(&ranges[..]).to_vec()
    };
    assert_eq!(ranges_of(&list(&[3, 4])), Ok((vec![REMOTE.range(3), REMOTE.range(4)], 7)));
    let cut = list(&[3, 4])[..40].to_vec();
    for bad in [list(&[]), list(&[3, 0]), list(&[usize::MAX, 2]), list(&[1; LIST_MAX + 1]), cut] {
        assert!(matches!(ranges_of(&bad), Err(Error::Malformed(_))));
    }
}
