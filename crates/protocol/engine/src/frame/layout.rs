//! The numbers on the wire. Only this folder reads them, and tests that make or watch frames.

pub const MESSAGE: u8 = 1;
pub const ANNOUNCE: u8 = 2;
pub const WRITE: u8 = 3;
pub const WRITE_OPEN: u8 = 4;
pub const READ: u8 = 5;
pub const ATOMIC: u8 = 6;
pub const PING: u8 = 7;
pub const WRITE_DATA: u8 = 8;
pub const PULL: u8 = 9;
pub const SHARE: u8 = 10;
pub const DATA: u8 = 11;
pub const READ_DATA: u8 = 12;
pub const DONE: u8 = 13;
pub const CREDIT: u8 = 14;
pub const GOODBYE: u8 = 15;
pub const REFUSED: u8 = 16;
pub const WITHDRAW: u8 = 17;
pub const WINDOW: u8 = 18;
pub const PARK: u8 = 19;
pub const WRITE_LIST: u8 = 20;
pub const READ_LIST: u8 = 21;
pub const MAPPABLE: u8 = 22;
pub const REACHABLE: u8 = 23;
pub const OFFER: u8 = 24;
pub const TAKEN: u8 = 25;

// The flags of messages and announcements. Other requests use those that apply.
pub const TAGGED: u8 = 1;
pub const ACTIVE: u8 = 2;
pub const HAS_DATA: u8 = 4;
pub const ACK_ARRIVAL: u8 = 8;
pub const ACK_MATCH: u8 = 0x10;
pub const ACK: u8 = ACK_ARRIVAL | ACK_MATCH;
pub const SHORT_OF_CREDIT: u8 = 0x20;
pub const EXPOSED: u8 = 0x40;
pub const EAGER: u8 = 0x80;

// Each of these is for the one kind that it names.
pub const ATOMIC_FETCH: u8 = 1;
pub const DATA_ABORTED: u8 = 1;
pub const DATA_ENDS_ELEMENT: u8 = 2;
pub const DONE_FLUSHES: u8 = 1;
pub const DONE_PLACED: u8 = 0x40;
pub const LIST_PART: u8 = 1;
pub const LIST_LAST: u8 = 2;
pub const WRITE_PLACED: u8 = 0x80;
pub const REACHABLE_READ: u8 = 1;
pub const REACHABLE_WRITE: u8 = 2;
pub const CREDIT_SPENT: u8 = 1;
pub const CREDIT_FULL: u8 = 2;
pub const OFFER_READ: u8 = 1;
pub const TAKEN_COPIED: u8 = 1;
pub const PARK_UNUSED: u8 = 1;
pub const PARK_ANSWER: u8 = 2;
