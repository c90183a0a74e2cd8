//! Atomic operations on a peer's memory.

use std::borrow::Cow;

use selvedge_worker::{AtomicRequest, Remote};

use crate::buffer::{lend, lend_mut};
use crate::operation::State;
use crate::slots::{Ended, Party};
use crate::{
    Atomic, AtomicOp, Datatype, Endpoint, Error, Key, Level, Operation, Options, Outcome, Peer, Result, Sink, Source,
};

/// A number that atomics work on: any of Rust's integers of fixed size, `f32` or `f64`.
pub trait Element: Outcome<Buffer = Vec<u8>> + Copy {
    /// Its name in [`Endpoint::atomic_array`].
    const DATATYPE: Datatype;

    #[doc(hidden)]
    fn bytes(self) -> impl AsRef<[u8]>;
}

macro_rules! elements {
    ($($type:ty: $datatype:ident),*) => {$(
        impl Element for $type {
            const DATATYPE: Datatype = Datatype::$datatype;

            #[inline]
            fn bytes(self) -> impl AsRef<[u8]> {
                self.to_ne_bytes()
            }
        }

        impl Outcome for $type {
            type Buffer = Vec<u8>;

            #[inline]
            fn from_success(buffer: Vec<u8>, _: &Ended) -> Self {
                Self::from_ne_bytes(*buffer.first_chunk().expect("the buffer was made for one element"))
            }
        }
    )*};
}

elements!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, i128: I128, u128: U128);
elements!(f32: F32, f64: F64);

impl Endpoint {
    /// Applies `op` with `operand` to the number at `offset` in a peer's region. It ends when that has happened.
    pub fn atomic<T: Element>(&self, to: Peer, key: Key, offset: usize, op: AtomicOp, operand: T) -> Operation<'_, ()> {
        let atomic = Atomic { op, datatype: T::DATATYPE };
        Operation::start(self, (), |none| {
            self.post_atomic(to, key.at(offset), atomic, operand.bytes().as_ref(), &[], none)
        })
    }

    /// As [`atomic`](Self::atomic), and gives the number as it was before. [`AtomicOp::Read`] ignores `operand`.
    ///
    /// ```
    /// use selvedge::{AtomicOp, Endpoint, Rights};
    ///
    /// let (owner, other) = (Endpoint::open()?, Endpoint::open()?);
    /// let counter = owner.expose(vec![0; 8], Rights::READ | Rights::WRITE)?;
    ///
    /// let peer = other.connect(owner.address())?;
    /// assert_eq!(other.fetch_atomic(peer, counter.key(), 0, AtomicOp::Sum, 5u64).wait()?, 0);
    /// assert_eq!(other.compare_swap(peer, counter.key(), 0, 5u64, 7).wait()?, 5);
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    pub fn fetch_atomic<T: Element>(
        &self,
        to: Peer,
        key: Key,
        offset: usize,
        op: AtomicOp,
        operand: T,
    ) -> Operation<'_, T> {
        let (atomic, operand) = (Atomic { op, datatype: T::DATATYPE }, operand.bytes());
        let operand = if atomic.has_operand() { operand.as_ref() } else { &[] };
        Operation::start(self, vec![0; size_of::<T>()], |fetched| {
            self.post_atomic(to, key.at(offset), atomic, operand, &[], fetched)
        })
    }

    /// Stores `new` if the number at `offset` in a peer's region equals `expected`. It gives the number as it was.
    pub fn compare_swap<T: Element>(&self, to: Peer, key: Key, offset: usize, expected: T, new: T) -> Operation<'_, T> {
        let atomic = Atomic { op: AtomicOp::SwapIfEqual, datatype: T::DATATYPE };
        Operation::start(self, vec![0; size_of::<T>()], |fetched| {
            self.post_atomic(to, key.at(offset), atomic, new.bytes().as_ref(), expected.bytes().as_ref(), fetched)
        })
    }

    /// Applies any operation to an array of any datatype, atomically for each element.
    ///
    /// The two `operands` are the elements to apply and those to compare; pass `&()` for one that the operation lacks.
    /// They are copied at once, and each holds at most [`ATOMIC_MAX`](crate::ATOMIC_MAX) bytes. `fetched` gets the
    /// elements as they were, unless it is empty. Each of the three may be on a device.
    pub fn atomic_array<B: Sink>(
        &self,
        to: Peer,
        key: Key,
        offset: usize,
        atomic: Atomic,
        operands: (&impl Source, &impl Source),
        fetched: B,
    ) -> Operation<'_, B> {
        Operation::start(self, fetched, |fetched| {
            self.post_atomic(to, key.at(offset), atomic, &on_host(operands.0)?, &on_host(operands.1)?, fetched)
        })
    }

    /// `fetched` must be the buffer of the operation that is being started.
    fn post_atomic(
        &self,
        to: Peer,
        remote: Remote,
        atomic: Atomic,
        operand: &[u8],
        compare: &[u8],
        fetched: &mut impl Sink,
    ) -> Result<State> {
        let len = if atomic.has_operand() { operand.len() } else { fetched.size() };
        if compare.is_empty() && atomic.has_compare() {
            return Err(Error::Invalid("this atomic operation needs values to compare"));
        }
        if !len.is_multiple_of(atomic.size()) || ![0, len].contains(&fetched.size()) {
            return Err(Error::Invalid("the buffers of an atomic must hold the same whole number of elements"));
        }
        let (mut session, to) = self.enter_for(to)?;
        // SAFETY: the operation keeps the buffer until the engine reports its token.
        let result = (fetched.size() > 0).then(|| unsafe { lend_mut(fetched) }).transpose()?;
        let request = AtomicRequest { atomic, count: len / atomic.size(), operand, compare, result };
        let how = Options::new().how(Level::Delivery);
        Ok(State::posting(&mut session, Party::To(to), |session, token| {
            session.atomic(to, remote, request, how, token)
        }))
    }
}

fn on_host(source: &impl Source) -> Result<Cow<'_, [u8]>> {
    if let Some(bytes) = source.host() {
        return Ok(bytes.into());
    }
    let mut bytes = Vec::new();
    // SAFETY: what is lent is dropped in this statement.
    unsafe { lend(source) }?.read_now(0, source.size(), &mut bytes)?;
    Ok(bytes.into())
}
