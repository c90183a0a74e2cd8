//! What a link keeps of its first handshake, in order to call its peer again.

use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_wire::Address;

use super::resume::Resumable;
use crate::interfaces::Advert;

pub(crate) struct Route {
    pub link: Arc<Resumable>,
    pub address: Address,
    pub candidates: Vec<SocketAddr>,
    /// The peer's interfaces. A local one's are left out.
    pub adverts: Vec<Advert>,
}
