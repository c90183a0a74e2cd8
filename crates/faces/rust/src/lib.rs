//! Messages, tags, active messages, RMA and atomics between processes, over shared memory, TCP and RDMA.
//!
//! ```
//! use selvedge::Endpoint;
//!
//! fn main() -> Result<(), selvedge::Error> {
//!     let server = Endpoint::listen("127.0.0.1:0")?;
//!     let client = Endpoint::open()?;
//!
//!     let peer = client.connect(server.socket_addr())?;
//!     client.send(peer, "ping").wait()?; // or .await, on any runtime
//!
//!     let request = server.recv(vec![0; 64]).wait()?;
//!     assert_eq!(request.bytes(), b"ping");
//!     server.send(request.header.from, "pong").wait()?;
//!
//!     let reply = client.recv(vec![0; 64]).wait()?;
//!     println!("{}", String::from_utf8_lossy(reply.bytes()));
//!     Ok(())
//! }
//! ```
//!
//! # How calls work
//!
//! A call such as [`Endpoint::send`] starts an [`Operation`] and returns at once. Block on it with
//! [`wait`](Operation::wait), or `.await` it. Neither uses the processor while idle, and neither ever says "busy": an
//! operation that finds no room waits in line. Operations to one peer start in the order of the calls.
//!
//! An operation owns its buffer and gives it back, in the result or in the [`Failure`]. So dropping or forgetting one
//! is sound. Reuse the buffers, and a steady exchange of small messages allocates nothing.
//!
//! | To | Use |
//! | --- | --- |
//! | Open an endpoint | [`Endpoint::open`], [`Endpoint::listen`], [`Builder`] |
//! | Name a peer | [`Endpoint::connect`], [`Address`], [`Header::from`] |
//! | Send and receive | [`Endpoint::send`], [`Endpoint::recv`], their `_tagged` and `_with` forms |
//! | Receive a message of unknown length | [`Endpoint::claim`] |
//! | Send a request and get its reply | [`Endpoint::call`], [`Endpoint::reply`] |
//! | Have a stream | [`Endpoint::messages`], [`Endpoint::events`], [`Endpoint::notices`] |
//! | Give an operation to another task | [`Operation::into_owned`] |
//! | Use slices | [`Endpoint::blocking`] |
//! | Use memory that you have | [`Source`], [`Elements`], [`Shard`], [`Region::parts`], [`Memory::from_raw_parts`] |
//! | Send a request with a header | [`Endpoint::send_active`], [`Endpoint::next_active`] |
//! | Read and write a peer's memory | [`Endpoint::expose`], [`Endpoint::read`], [`Endpoint::write`] |
//! | Move many ranges of it at once | [`Endpoint::read_batch`], [`Endpoint::write_batch`] |
//! | Let local peers copy straight to and from ours | [`Endpoint::allocate`] |
//! | Update it atomically | [`Endpoint::fetch_atomic`], [`Endpoint::compare_swap`] |
//! | Use GPU memory | [`Memory`] |
//! | Hear of a peer's death | [`Error::is_peer_failure`], [`Endpoint::next_event`] |
//! | Know that all has arrived | [`Endpoint::flush`], [`Endpoint::close`] |
//! | Limit a wait | [`Operation::timeout`], [`Builder::timeout`] |
//! | Give up | [`Operation::abort`], [`Operation::abort_after`], [`Endpoint::disconnect`] |

#![warn(missing_docs)]

mod address;
mod arrivals;
mod atomic;
mod blocking;
mod buffer;
mod builder;
mod call;
mod claim;
mod completion_table;
mod elements;
mod endpoint;
mod failure;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod key;
mod memory;
mod message;
mod next;
mod operation;
mod options;
mod owned;
mod region;
mod region_part;
mod rma;
mod shard;
mod slots;
mod unheard;
mod waiter;

pub use address::{Address, ToAddress};
pub use arrivals::Arrivals;
pub use atomic::Element;
pub use blocking::Blocking;
pub use buffer::{Part, Sink, Source};
pub use builder::Builder;
pub use call::Call;
pub use claim::{Active, Claimed};
pub use elements::Elements;
pub use endpoint::{Endpoint, Event, Peer};
pub use failure::Failure;
pub use key::{Key, KeyRange};
pub use memory::Memory;
pub use message::{Header, Message};
pub use next::Next;
pub use operation::{Operation, Outcome};
pub use options::{Filter, Options};
pub use owned::OwnedOperation;
pub use region::Region;
pub use region_part::RegionPart;
pub use rma::Notice;
pub use selvedge_base::settings::{Path, SettingError, Settings};
pub use selvedge_domain::{Atomic, AtomicOp, Datatype, Device, Kind, Place, Rights};
pub use selvedge_worker::{ACTIVE_HEADER_MAX, ATOMIC_MAX, BATCH_MAX, Error, Level, Limits, Protocol, Result};
pub use shard::Shard;

/// Implements serde's traits through `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
use serde_as_text;

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/guide.md")]
struct Guide;
