//! Address vectors (`fi_av(3)`). Maps and tables are alike: an `fi_addr_t` is an index.

mod contents;
mod named;
mod table;

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::discovery::address::{self, Format};
use selvedge_worker::{Address, NO_LABEL, PortId};

pub use table::{Addresses, unknown_address};

use crate::call::*;
use crate::domain::{Domain, Owner};
use crate::object::*;
use named::NamedFile;

/// The most bits of an `fi_addr_t` that may name a receive context.
const MAX_CONTEXT_BITS: c_int = 16;

pub struct AddressVector {
    pub domain: Arc<Domain>,
    pub addresses: Arc<Addresses>,
    /// How many of an `fi_addr_t`'s top bits name a receive context.
    pub context_bits: u32,
    /// The ports that may have turned entries into peers, by the numbers of worker and port.
    users: Mutex<BTreeMap<(u64, u32), (Owner, PortId)>>,
    /// The `fi_addr_t` of each entry of a named vector, which `map_addr` shows.
    map: Vec<fi_addr_t>,
}

/// Splits an `fi_addr_t` into its index and its receive context.
#[inline]
pub fn split(address: fi_addr_t, context_bits: u32) -> (usize, u16) {
    let index = address & u64::MAX >> context_bits;
    (index as usize, (address ^ index).rotate_left(context_bits) as u16)
}

impl AddressVector {
    pub fn add_user(&self, owner: &Owner, port: PortId) {
        lock(&self.users).insert((owner.id, port.0), (owner.clone(), port));
    }

    pub fn remove_user(&self, owner: &Owner, port: PortId) {
        lock(&self.users).remove(&(owner.id, port.0));
    }

    /// Makes every port forget what it has made of an entry.
    fn forget(&self, index: usize) -> Result {
        for (owner, port) in lock(&self.users).values() {
            let mut session = owner.enter()?;
            if let Some(peer) = session.face().port(*port).peers.get_mut(index).and_then(Option::take) {
                session.set_label(peer, NO_LABEL);
                session.release(peer);
            }
        }
        Ok(())
    }

    fn insert_one(&self, address: Address, label: Option<fi_addr_t>) -> Result<usize> {
        if address.is_plain() && (address.port() == 0 || address.socket_addr().ip().is_unspecified()) {
            return refuse(FI_EADDRNOTAVAIL, "a peer's address needs a host and a port");
        }
        let index = self.addresses.insert(address)?;
        // Another process may have removed the entry that had this index.
        if self.addresses.is_named() {
            self.forget(index)?;
        }
        label.map_or(Ok(()), |label| self.addresses.set_label(index, label)).map(|()| index)
    }

    /// Inserts each address that is good, and returns their number.
    ///
    /// # Safety
    /// `out` is null or has an `fi_addr_t` for each address. With `FI_SYNC_ERR`, `context` likewise has an `int`.
    unsafe fn insert(
        &self,
        addresses: impl Iterator<Item = Result<Address>>,
        out: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<usize> {
        if flags & !(FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID) != 0 {
            return refuse(FI_EBADFLAGS, "the insertion has a flag that is not supported");
        }
        let (labelled, with_errors) = (flags & FI_AV_USER_ID != 0, flags & FI_SYNC_ERR != 0);
        if labelled && (out.is_null() || self.addresses.by_user_id) || with_errors && context.is_null() {
            return refuse(FI_EINVAL, "the insertion's flags do not suit its arguments or the address vector");
        }
        let mut inserted = 0;
        for (at, address) in addresses.enumerate() {
            // SAFETY: `out` has a label for each address, and was checked for null.
            let index =
                address.and_then(|address| self.insert_one(address, labelled.then(|| unsafe { out.add(at).read() })));
            if !out.is_null() {
                // SAFETY: `out` has a place for each address.
                unsafe { out.add(at).write(index.map_or(FI_ADDR_NOTAVAIL, |index| index as fi_addr_t)) };
            }
            if with_errors {
                // SAFETY: `context` has a place for each address, and was checked for null.
                unsafe { context.cast::<c_int>().add(at).write(index.err().map_or(0, |Errno(number)| number)) };
            }
            inserted += usize::from(index.is_ok());
        }
        Ok(inserted)
    }

    /// The first address of a node and a service that suits the domain.
    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        let found = address::resolve(node, service, 0)?;
        let wants_v6 = self.domain.info.addr_format == FI_SOCKADDR_IN6;
        Ok(*found.iter().find(|address| address.socket_addr().is_ipv6() == wants_v6).unwrap_or(&found[0]))
    }
}

impl Object for AddressVector {
    type Head = fid_av;
    const CLASSES: &[usize] = &[FI_CLASS_AV];
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set,
    insert_auth_key,
    lookup_auth_key,
    set_user_id,
};

declined! {
    fn av_set(*mut fid_av, *mut c_void, *mut *mut c_void, *mut c_void) -> c_int;
    fn insert_auth_key(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64) -> c_int;
    fn lookup_auth_key(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int;
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the domain's table led here, and `attr` and `out` are null or valid.
        let (domain, attr, out) = unsafe { (own::<Domain>(domain)?, required_mut(attr)?, required_mut(out)?) };
        if attr.r#type > FI_AV_TABLE || !(0..=MAX_CONTEXT_BITS).contains(&attr.rx_ctx_bits) {
            return refuse(FI_EINVAL, "the address vector's type or rx_ctx_bits is out of range");
        }
        if attr.flags & !(FI_READ | FI_SYMMETRIC | FI_AV_USER_ID) != 0 {
            return refuse(FI_ENOSYS, "the address vector has a flag that is not supported");
        }
        let read_only = attr.flags & FI_READ != 0;
        // SAFETY: the name is null or a C string.
        let named = unsafe { text(attr.name) }?.map(|name| NamedFile::open(name, read_only)).transpose()?;
        if read_only && named.is_none() {
            return refuse(FI_EINVAL, "only a named address vector can be opened for reading");
        }
        let mut map = Vec::new();
        if named.is_some() {
            let count = attr.count.max(1);
            map.try_reserve_exact(count).or(Err(Errno(FI_ENOMEM)))?;
            map.extend(0..count as fi_addr_t);
        }
        let vector = AddressVector {
            domain: domain.clone(),
            addresses: Arc::new(Addresses::new(domain.format, attr.flags & FI_AV_USER_ID != 0, named)),
            context_bits: attr.rx_ctx_bits as u32,
            users: Mutex::default(),
            map,
        };
        if !vector.map.is_empty() {
            attr.map_addr = vector.map.as_ptr().cast_mut().cast();
        }
        if attr.r#type == FI_AV_UNSPEC {
            attr.r#type = FI_AV_TABLE;
        }
        *out = publish(fid_av { fid: fid_for::<AddressVector>(FI_CLASS_AV, context), ops: &OPS }, Arc::new(vector));
        Ok(())
    })
}

/// # Safety
/// While the result lasts, `next` is null or has `count` addresses in this format, or pointers to as many texts.
unsafe fn read_addresses(
    format: Format,
    mut next: *const c_void,
    count: usize,
) -> Result<impl Iterator<Item = Result<Address>>> {
    // SAFETY: each address has at least a byte.
    unsafe { array(next.cast::<u8>(), count, c_int::MAX as usize) }?;
    // The man page asks for pointers to text, and many callers pass the text itself. Only a pointer has a zero
    // among its first eight bytes.
    // SAFETY: a pointer has eight bytes, and text ends with a zero.
    let indirect = format == Format::Text && count > 0 && unsafe { libc::strnlen(next.cast(), 8) } < 8;
    // SAFETY: `next` steps over one item at a time, `count` times.
    Ok((0..count).map(move |_| unsafe {
        let at = if indirect { next.cast::<*const c_void>().read_unaligned() } else { next };
        next = next.byte_add(if indirect { size_of::<usize>() } else { format.len_at(at) });
        Ok(format.read(at)?)
    }))
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    first: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    counted(|| {
        // SAFETY: the vector's table led here.
        let vector = unsafe { own::<AddressVector>(vector) }?;
        // SAFETY: there are `count` addresses in the vector's format, and the arrays for results are as long.
        unsafe { vector.insert(read_addresses(vector.addresses.format, first, count)?, out, flags, context) }
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract is the same, for one node and one service.
    unsafe { insertsym(vector, node, 1, service, 1, out, flags, context) }
}

/// The node that comes `steps` after `first`: a later IP address, or a name with a higher number at its end.
fn later_node(first: &str, steps: usize) -> Option<String> {
    match first.parse() {
        _ if steps == 0 => Some(first.to_owned()),
        Ok(IpAddr::V4(ip)) => Some(Ipv4Addr::from_bits(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string()),
        Ok(IpAddr::V6(ip)) => Some(Ipv6Addr::from_bits(ip.to_bits().checked_add(steps as u128)?).to_string()),
        Err(_) => {
            let (stem, digits) = first.split_at(first.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            Some(format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len()))
        }
    }
}

/// The address that comes `steps` ports after `first`.
fn later_service(first: Address, steps: usize) -> Result<Address> {
    let mut socket = first.socket_addr();
    match u16::try_from(usize::from(socket.port()) + steps) {
        _ if steps == 0 => return Ok(first),
        Ok(port) if first.is_plain() => socket.set_port(port),
        _ => return refuse(FI_EINVAL, "a service lies beyond the last port"),
    }
    Ok(Address::plain(socket))
}

unsafe extern "C" fn insertsym(
    vector: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    counted(|| {
        // SAFETY: the vector's table led here, and each name is null or a C string.
        let (vector, first, service) =
            unsafe { (own::<AddressVector>(vector)?, text(node)?.unwrap_or_default(), text(service)?) };
        let fits = nodes.checked_mul(services).is_some_and(|count| count <= c_int::MAX as usize);
        if first.is_empty() || !fits || later_node(first, nodes.saturating_sub(1)).is_none() {
            return refuse(FI_EINVAL, "the node is missing, or the nodes cannot be counted from it");
        }
        let addresses = (0..nodes).flat_map(|steps| {
            let first = vector.resolve(later_node(first, steps).as_deref(), service);
            (0..services).map(move |steps| later_service(first?, steps))
        });
        // SAFETY: the arrays for results have a place for each node and service.
        unsafe { vector.insert(addresses, out, flags, context) }
    }) as c_int
}

unsafe extern "C" fn remove(vector: *mut fid_av, entries: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the vector's table led here.
        let vector = unsafe { own::<AddressVector>(vector) }?;
        if flags != 0 {
            return refuse(FI_EINVAL, "a removal takes no flags");
        }
        let mut outcome = Ok(());
        // SAFETY: the array has `count` entries.
        for &entry in unsafe { array(entries, count, c_int::MAX as usize) }? {
            let (index, _) = split(entry, vector.context_bits);
            // Ports forget first: once the entry is gone, another thread may fill its index again.
            outcome = outcome.and(vector.forget(index).and_then(|()| vector.addresses.remove(index)));
        }
        outcome
    })
}

unsafe extern "C" fn lookup(vector: *mut fid_av, entry: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    status(|| {
        // SAFETY: the vector's table led here, and `out` has room for `*len` bytes.
        let (vector, out) = unsafe { (own::<AddressVector>(vector)?, OutBuffer::new(out, len)) };
        let address = vector.addresses.get(split(entry, vector.context_bits).0).map_or_else(unknown_address, Ok)?;
        match out.fill(&vector.addresses.format.encode(&address)) {
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            outcome => outcome,
        }
    })
}

unsafe extern "C" fn straddr(
    vector: *mut fid_av,
    address: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    let failure = status(|| {
        // SAFETY: the vector's table led here, the address is null or in its format, and `len` is null or valid.
        let (address, len) =
            unsafe { (this::<AddressVector>(vector).addresses.format.read(address)?, required_mut(len)?) };
        let text = address::to_text(&address);
        let room = std::mem::replace(len, text.len() + 1);
        if room > 0 && !out.is_null() {
            // SAFETY: `out` has the room that `len` gave.
            unsafe { copy_text(text.as_bytes(), out, room) };
        }
        Ok(())
    });
    if failure == 0 { out } else { std::ptr::null() }
}

unsafe extern "C" fn set_user_id(vector: *mut fid_av, entry: fi_addr_t, label: fi_addr_t, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the vector's table led here.
        let vector = unsafe { own::<AddressVector>(vector) }?;
        if flags != 0 || !vector.addresses.by_user_id {
            return refuse(FI_EINVAL, "user ids need an address vector opened with FI_AV_USER_ID, and no flags");
        }
        let (index, _) = split(entry, vector.context_bits);
        vector.addresses.set_label(index, label)?;
        for (owner, port) in lock(&vector.users).values() {
            let mut session = owner.enter()?;
            if let Some(peer) = session.face().peer(*port, index) {
                session.set_label(peer, label);
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_up() {
        assert_eq!(later_node("10.1.1.255", 2).as_deref(), Some("10.1.2.1"));
        assert_eq!(later_node("fd00::ffff", 1).as_deref(), Some("fd00::1:0"));
        assert_eq!(later_node("node009", 1).as_deref(), Some("node010"));
        assert_eq!(later_node("node", 0).as_deref(), Some("node"));
        assert_eq!(later_node("node", 1), None);
        assert_eq!(later_node("255.255.255.255", 1), None);
    }

    #[test]
    fn the_top_bits_name_a_context() {
        assert_eq!(split(7, 0), (7, 0));
        assert_eq!(split(FI_ADDR_UNSPEC, 0), (usize::MAX, 0));
        assert_eq!(split(5 << 61 | 7, 3), (7, 5));
    }
}
