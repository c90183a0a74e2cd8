//! A vector of numbers, or of other plain data, as a buffer.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::buffer::{Lend, LendMut};
use crate::{Sink, Source};

/// Makes a buffer of a `Vec<T>`, whose bytes travel as they lie in memory. Lengths and offsets still count bytes.
///
/// `T` is a number, an array of them, or a type that derives `zerocopy`'s traits.
///
/// ```
/// use selvedge::{Elements, Endpoint};
///
/// let endpoint = Endpoint::open()?;
/// endpoint.send(endpoint.connect(endpoint.address())?, Elements(vec![1.5f32, 2.5])).wait()?;
/// assert_eq!(endpoint.recv(Elements(vec![0f32; 2])).wait()?.buffer.0, [1.5, 2.5]);
/// # Ok::<(), selvedge::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Elements<T>(pub Vec<T>);

impl<T: IntoBytes + Immutable + Send + Unpin + 'static> Source for Elements<T> {}
impl<T: FromBytes + IntoBytes + Immutable + Send + Unpin + 'static> Sink for Elements<T> {}

impl<T: IntoBytes + Immutable + Send + Unpin + 'static> Lend for Elements<T> {
    #[inline]
    fn size(&self) -> usize {
        size_of_val(&self.0[..])
    }

    #[inline]
    fn host(&self) -> Option<&[u8]> {
        Some(self.0.as_bytes())
    }
}

impl<T: FromBytes + IntoBytes + Immutable + Send + Unpin + 'static> LendMut for Elements<T> {
    #[inline]
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.0.as_mut_bytes())
    }
}
