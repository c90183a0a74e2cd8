//! The memory that an operation reads or writes.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::slice;
use std::task::Poll;

use selvedge_base::error::{Error, Result};

use crate::{Extent, Registration};

/// A [`Staged`] buffer must be able to have this many bytes fetched at once.
pub const STAGED_WHOLE: usize = 64 << 10;

/// How a caller wants staged memory to get to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// By a device's copy or a NIC, where that pays.
    Best,
    /// By a NIC, however short it is.
    Nic,
    /// Through the host.
    Host,
}

/// Memory that the processor cannot touch. Its bytes pass through the host in copies that finish later.
///
/// Dropping it waits until no copy touches the memory.
///
/// # Safety
/// Its [`extents`](Self::extents) must lie where they say, and be valid while it lives. If it
/// [can grow](Self::can_grow), it only borrows them, so they outlast it.
pub unsafe trait Staged: Send {
    /// Says how many of the `want` bytes at `offset` are on the host, perhaps none yet, and starts copies for more.
    /// Bytes before `offset` are not needed again. If `want` is at most [`STAGED_WHOLE`], all become ready in time.
    fn fetch(&mut self, offset: usize, want: usize) -> Result<usize>;

    /// As [`fetch`](Self::fetch), for one step of a stream. Also says whether the bytes end where an element does.
    fn fetch_step(&mut self, offset: usize, want: usize) -> Result<(usize, bool)> {
        Ok((self.fetch(offset, want)?.min(want), false))
    }

    /// The length above which a stream, whose steps overlap, beats one frame. It is at most [`STAGED_WHOLE`].
    fn overlaps_from(&self) -> usize {
        STAGED_WHOLE
    }

    /// Some of the bytes at `offset` that [`fetch`](Self::fetch) has called ready: at least one.
    fn fetched(&self, offset: usize) -> &[u8];

    /// Takes bytes for `offset`. A failure shows in [`settle`](Self::settle).
    fn store(&mut self, offset: usize, bytes: &[u8]);

    /// As [`store`](Self::store), for bytes that end where an element does.
    fn store_elements(&mut self, offset: usize, bytes: &[u8]) {
        self.store(offset, bytes);
    }

    /// Whether everything stored or pulled has reached the memory.
    fn settle(&mut self) -> Poll<Result<()>>;

    /// How many more bytes it should be given to store for now.
    fn appetite(&mut self) -> usize {
        usize::MAX
    }

    /// A buffer for a range of the same memory.
    ///
    /// # Safety
    /// As [`Buffer::part`], and the range must lie within it.
    unsafe fn part(&self, offset: usize, len: usize) -> Box<dyn Staged>;

    /// At most `room` bytes with which another process on this host may [`pull`](Self::pull), until this is dropped.
    fn offer(&mut self, _room: usize) -> Option<&[u8]> {
        None
    }

    /// Starts to copy `len` bytes from the memory behind a peer's offer, or returns false if it cannot.
    fn pull(&mut self, _offer: &[u8], _len: usize) -> bool {
        false
    }

    /// The memory, if a NIC may reach it.
    fn extents(&self) -> Option<Vec<Extent>> {
        None
    }

    /// With [`Passage::Host`] it has no offer, pull or extents.
    fn passage(&self) -> Passage {
        Passage::Best
    }

    /// Sets the [`passage`](Self::passage), of later parts too. It comes before any other use.
    fn set_passage(&mut self, _: Passage) {}

    /// Whether it only borrows its [`extents`](Self::extents), and can take more.
    fn can_grow(&self) -> bool {
        false
    }

    /// Lays more memory after its own.
    ///
    /// # Safety
    /// It [can grow](Self::can_grow). Each extent lies where it says, is not empty, and stays valid as its own do.
    unsafe fn grow(&mut self, _more: &[Extent]) {}
}

/// Waits for a short copy. After a while it yields the core, which a driver's thread may need.
#[inline]
pub(crate) fn wait_for<T>(mut poll: impl FnMut() -> Poll<T>) -> T {
    const SPINS: usize = 200;
    for tries in 0.. {
        match poll() {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending if tries < SPINS => std::hint::spin_loop(),
            Poll::Pending => std::thread::yield_now(),
        }
    }
    unreachable!("the count does not run out")
}

/// One range of host memory. It is laid out as `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    /// The first byte.
    pub start: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

enum Backing {
    Borrowed,
    /// Keeps the range in `Buffer::start` alive.
    Owned(#[expect(dead_code, reason = "held for its drop")] Vec<u8>),
    /// Each segment with its offset in the buffer. None is empty.
    Vector(Vec<(usize, Segment)>),
    Staged(Box<dyn Staged>),
}

/// What the usual buffer does without.
struct Details {
    backing: Backing,
    registration: Option<Registration>,
}

impl Details {
    fn borrowed() -> Box<Self> {
        Box::new(Self { backing: Backing::Borrowed, registration: None })
    }
}

impl Backing {
    fn boxed(self) -> ManuallyDrop<Option<Box<Details>>> {
        ManuallyDrop::new(Some(Box::new(Details { backing: self, registration: None })))
    }
}

/// The source or target of an operation: one range, several, or staged memory.
pub struct Buffer {
    /// Null unless the bytes are one range of host memory.
    start: *mut u8,
    len: usize,
    details: ManuallyDrop<Option<Box<Details>>>,
}

// SAFETY: the constructors require memory that any thread may use while the buffer lives.
unsafe impl Send for Buffer {}

impl Drop for Buffer {
    /// Spares the fast path a call for the usual buffer, which has nothing to free.
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn free(_: Box<Details>) {}
        if let Some(details) = self.details.take() {
            free(details);
        }
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self { start: NonNull::dangling().as_ptr(), len: 0, details: ManuallyDrop::new(None) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), details: Backing::Owned(bytes).boxed() }
    }
}

impl Buffer {
    /// Borrows a range of host memory.
    ///
    /// # Safety
    /// Until the buffer and its parts are dropped, the range must stay readable, and writable if the buffer is
    /// written. `start` may be null only if `len` is zero.
    #[inline(always)]
    pub unsafe fn host(start: *const u8, len: usize) -> Self {
        let start = if start.is_null() { NonNull::dangling().as_ptr() } else { start.cast_mut() };
        Self { start, len, details: ManuallyDrop::new(None) }
    }

    /// Borrows several ranges of host memory.
    ///
    /// # Safety
    /// As [`host`](Self::host), for each segment.
    pub unsafe fn vector(segments: &[Segment]) -> Self {
        if let [only] = segments {
            // SAFETY: the caller's promise.
            return unsafe { Self::host(only.start, only.len) };
        }
        let (mut placed, mut len) = (Vec::with_capacity(segments.len()), 0);
        for &segment in segments.iter().filter(|segment| segment.len > 0) {
            placed.push((len, segment));
            len += segment.len;
        }
        match len {
            0 => Self::default(),
            len => Self { start: std::ptr::null_mut(), len, details: Backing::Vector(placed).boxed() },
        }
    }

    /// Wraps `len` bytes of staged memory.
    pub fn staged(memory: Box<dyn Staged>, len: usize) -> Self {
        if len == 0 {
            return Self::default();
        }
        Self { start: std::ptr::null_mut(), len, details: Backing::Staged(memory).boxed() }
    }

    #[inline]
    fn backing(&self) -> Option<&Backing> {
        self.details.as_deref().map(|details| &details.backing)
    }

    /// Makes it, and its later parts, carry the handle by which the caller named its memory.
    pub fn carry(&mut self, registration: &Registration) {
        self.details.get_or_insert_with(Details::borrowed).registration = Some(registration.clone());
    }

    /// Whether both only borrow memory of one kind, under the same handle, so that [`append`](Self::append) may join them.
    pub fn can_append(&self, next: &Self) -> bool {
        let borrows = |it: &Self| matches!(it.backing(), None | Some(Backing::Borrowed | Backing::Vector(_)));
        (borrows(self) && borrows(next) || self.is_on_device() && next.is_on_device())
            && self.registration() == next.registration()
    }

    /// Whether it borrows device memory that a peer's device or a NIC may reach.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        matches!(self.backing(), Some(Backing::Staged(memory)) if memory.can_grow())
    }

    /// Lays the bytes of `next` after its own.
    ///
    /// # Panics
    /// Unless it [can](Self::can_append), or either is empty.
    pub fn append(&mut self, next: Self) {
        if self.is_empty() {
            return *self = next;
        } else if next.is_empty() {
            return;
        }
        assert!(self.can_append(&next), "the buffers cannot be joined");
        if let Some(memory) = self.as_staged() {
            // SAFETY: `next` only borrowed them, for as long as this buffer borrows its own.
            unsafe { memory.grow(&next.as_extents(next.len).expect("it can grow")) };
            return self.len += next.len;
        }
        let first = Segment { start: std::mem::take(&mut self.start), len: self.len };
        let details = self.details.get_or_insert_with(Details::borrowed);
        if let Backing::Borrowed = details.backing {
            details.backing = Backing::Vector((first.len > 0).then_some((0, first)).into_iter().collect());
        }
        let Backing::Vector(segments) = &mut details.backing else { unreachable!("it borrows") };
        for segment in next.segments(0, next.len) {
            segments.push((self.len, segment));
            self.len += segment.len;
        }
    }

    /// The handle that it carries.
    pub fn registration(&self) -> Option<&Registration> {
        self.details.as_deref()?.registration.as_ref()
    }

    /// Whether any of it is known to lie in `extent`.
    pub fn overlaps(&self, extent: Extent) -> bool {
        let meets = |start: usize, len: usize| start.max(extent.start) < (start + len).min(extent.start + extent.len);
        match self.backing() {
            Some(Backing::Vector(segments)) => segments.iter().any(|(_, it)| meets(it.start.addr(), it.len)),
            _ => self.as_extent(self.len).is_some_and(|it| meets(it.start, it.len)),
        }
    }

    /// How many more bytes it should be given for now. Only staged memory has a limit.
    pub fn appetite(&mut self) -> usize {
        self.as_staged().map_or(usize::MAX, |memory| memory.appetite())
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// All the bytes, if they are one range of host memory.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<&[u8]> {
        // SAFETY: a start that is not null is that of a readable range.
        (!self.start.is_null()).then(|| unsafe { slice::from_raw_parts(self.start, self.len) })
    }

    /// All the bytes for writing, if they are one range of host memory.
    #[inline(always)]
    pub fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: a start that is not null is that of a range, which is writable if the buffer is written.
        (!self.start.is_null()).then(|| unsafe { slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// The first `len` bytes for writing, if the buffer only borrows one range of host memory, and so need not be dropped.
    #[inline(always)]
    pub fn borrowed_mut(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.details.is_some() || len > self.len {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: a buffer without details is one range, which is writable if the buffer is written.
        Some(unsafe { slice::from_raw_parts_mut(NonNull::new_unchecked(self.start).as_ptr(), len) })
    }

    /// The first `len` bytes, if they are one range that a NIC may reach.
    pub fn as_extent(&self, len: usize) -> Option<Extent> {
        let whole = match self.backing() {
            Some(Backing::Staged(memory)) => memory.extents().filter(|all| all.len() == 1)?[0],
            _ => Extent::host(self.contiguous()?.as_ptr(), self.len),
        };
        Some(Extent { len: len.min(whole.len), ..whole })
    }

    /// The first `len` bytes, if a NIC may reach them. No range is empty.
    pub fn as_extents(&self, len: usize) -> Option<Vec<Extent>> {
        Some(match self.backing() {
            Some(Backing::Staged(memory)) => Extent::slice(&memory.extents()?, 0, len).collect(),
            _ => self.segments(0, len).map(|it| Extent::host(it.start, it.len)).collect(),
        })
    }

    /// The staged memory behind the buffer, if it is of that kind.
    #[inline]
    pub fn as_staged(&mut self) -> Option<&mut dyn Staged> {
        match &mut self.details.as_deref_mut()?.backing {
            Backing::Staged(memory) => Some(memory.as_mut()),
            _ => None,
        }
    }

    /// How many of the `want` bytes at `offset` can be read now. Host memory always has all.
    #[inline]
    pub fn fetch(&mut self, offset: usize, want: usize) -> Result<usize> {
        match self.as_staged() {
            Some(memory) if want > 0 => Ok(memory.fetch(offset, want)?.min(want)),
            _ => Ok(want),
        }
    }

    /// As [`fetch`](Self::fetch), for one step of a stream. Also says whether the bytes end where an element does.
    #[inline]
    pub fn fetch_step(&mut self, offset: usize, want: usize) -> Result<(usize, bool)> {
        self.as_staged().filter(|_| want > 0).map_or(Ok((want, false)), |memory| memory.fetch_step(offset, want))
    }

    /// The longest run of fetched bytes that starts at `offset`, up to `limit` of them.
    #[inline]
    pub fn run(&self, offset: usize, limit: usize) -> &[u8] {
        let run = match self.backing() {
            Some(Backing::Staged(memory)) if limit > 0 => memory.fetched(offset),
            // SAFETY: the segment lies in a readable range.
            _ => self.segment_at(offset).map_or(&[][..], |at| unsafe { slice::from_raw_parts(at.start, at.len) }),
        };
        &run[..run.len().min(limit)]
    }

    /// The longest run of host memory that starts at `offset`, for writing. It is empty for staged memory.
    #[inline]
    pub fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        // SAFETY: the segment lies in a range that is writable if the buffer is written.
        self.segment_at(offset).map_or(&mut [], |at| unsafe { slice::from_raw_parts_mut(at.start, at.len) })
    }

    /// Stores `bytes` at `offset`, and drops those that do not fit.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.write_piece(offset, bytes, 0);
    }

    /// As [`write`](Self::write), for bytes that end where an element does.
    #[inline]
    pub fn write_elements(&mut self, offset: usize, bytes: &[u8]) {
        let fits = !bytes.is_empty() && offset + bytes.len() <= self.len;
        match self.as_staged().filter(|_| fits) {
            Some(memory) => memory.store_elements(offset, bytes),
            None => self.write(offset, bytes),
        }
    }

    /// As [`write`](Self::write), for one piece of a transfer of `whole` bytes.
    #[inline]
    pub fn write_piece(&mut self, mut offset: usize, bytes: &[u8], whole: usize) {
        let mut bytes = &bytes[..bytes.len().min(self.len.saturating_sub(offset))];
        while !bytes.is_empty() {
            if let Some(memory) = self.as_staged() {
                return memory.store(offset, bytes);
            }
            let run = self.run_mut(offset);
            let (now, later) = bytes.split_at(bytes.len().min(run.len()));
            crate::copy::copy_piece(run, now, whole);
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    /// As [`write`](Self::write), for memory that its owner may be watching. See [`put`](crate::put).
    #[inline]
    pub fn put(&mut self, mut bytes: &[u8]) {
        if let Some(memory) = self.as_staged() {
            return memory.store(0, bytes);
        }
        let mut offset = 0;
        while let Some(run) = self.segment_at(offset).filter(|_| !bytes.is_empty()) {
            let (now, later) = bytes.split_at(bytes.len().min(run.len));
            // SAFETY: the segment lies in a range that is writable if the buffer is written.
            unsafe { crate::put(now.as_ptr(), run.start, now.len()) };
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    /// Whether everything written has reached the memory.
    #[inline]
    pub fn settle(&mut self) -> Poll<Result<()>> {
        self.as_staged().map_or(Poll::Ready(Ok(())), |memory| memory.settle())
    }

    /// Waits until everything written has reached the memory. It is for short copies.
    #[inline]
    pub fn settle_now(&mut self) -> Result<()> {
        wait_for(|| self.settle())
    }

    /// Appends `len` bytes from `offset` to `out`, waiting for staged ones. It is for short copies, and loads as
    /// [`get`](crate::get) does.
    pub fn read_now(&mut self, offset: usize, len: usize, out: &mut Vec<u8>) -> Result<()> {
        out.try_reserve(len).map_err(|_| Error::OutOfMemory)?;
        // SAFETY: the runs add up to `len` bytes, for which there is room, and each is written before it counts.
        self.read_runs(offset, len, |run| unsafe {
            crate::get(run.as_ptr(), out.as_mut_ptr().add(out.len()), run.len());
            out.set_len(out.len() + run.len());
        })
    }

    /// Fills `out` from `offset`, waiting for staged bytes.
    pub fn read_into(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        self.read_runs(offset, out.len(), |run| {
            out[filled..][..run.len()].copy_from_slice(run);
            filled += run.len();
        })
    }

    fn read_runs(&mut self, mut offset: usize, len: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        let end = offset + len;
        assert!(end <= self.len, "read past the end of a buffer");
        while offset < end {
            let ready = wait_for(|| match self.fetch(offset, end - offset) {
                Ok(0) => Poll::Pending,
                outcome => Poll::Ready(outcome),
            })?;
            let run = self.run(offset, ready);
            take(run);
            offset += run.len();
        }
        Ok(())
    }

    /// Says how its device memory is to get to a peer.
    #[inline]
    pub fn set_passage(&mut self, passage: Passage) {
        if let Some(memory) = self.as_staged() {
            memory.set_passage(passage);
        }
    }

    /// Whether a NIC is to move it, however short it is.
    #[inline]
    pub fn needs_nic(&self) -> bool {
        matches!(self.backing(), Some(Backing::Staged(memory)) if memory.passage() == Passage::Nic)
    }

    /// As [`Extent::flush_nic_writes`].
    pub fn flush_nic_writes(&mut self) -> Result<()> {
        self.as_staged().and_then(|memory| memory.extents()).map_or(Ok(()), |all| Extent::flush_nic_writes(&all))
    }

    /// A buffer for a range of the same memory.
    ///
    /// # Safety
    /// The memory must stay valid while the part is used. What this buffer owns is valid only until it is dropped.
    pub unsafe fn part(&self, offset: usize, len: usize) -> Self {
        // SAFETY: the caller's promise.
        let mut part = unsafe { self.bare_part(offset, len) };
        if let Some(registration) = self.registration() {
            part.carry(registration);
        }
        part
    }

    /// # Safety
    /// As [`part`](Self::part).
    unsafe fn bare_part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "part past the end of a buffer");
        if let Some(Backing::Staged(memory)) = self.backing() {
            // SAFETY: the caller's promise.
            return Self::staged(unsafe { memory.part(offset, len) }, len);
        }
        if !self.start.is_null() {
            // SAFETY: the range lies in this buffer, which outlives the part.
            return unsafe { Self::host(self.start.add(offset), len) };
        }
        // SAFETY: as above.
        unsafe { Self::vector(&self.segments(offset, len).collect::<Vec<_>>()) }
    }

    /// The runs of host memory among the `len` bytes at `offset`. None is empty.
    #[inline]
    pub(crate) fn segments(&self, offset: usize, len: usize) -> impl Iterator<Item = Segment> {
        let whole = (!self.start.is_null()).then_some((0, Segment { start: self.start, len: self.len }));
        let listed = match self.backing() {
            Some(Backing::Vector(all)) => &all[all.partition_point(|(start, it)| start + it.len <= offset)..],
            _ => &[],
        };
        whole.into_iter().chain(listed.iter().copied()).map_while(move |(start, it)| {
            let (from, to) = (start.max(offset), (start + it.len).min(offset + len));
            (from < to).then(|| Segment { start: it.start.wrapping_add(from - start), len: to - from })
        })
    }

    #[inline]
    fn segment_at(&self, offset: usize) -> Option<Segment> {
        let rest = |of: Segment, skip| Segment { start: of.start.wrapping_add(skip), len: of.len - skip };
        if !self.start.is_null() {
            return (offset < self.len).then(|| rest(Segment { start: self.start, len: self.len }, offset));
        }
        let Some(Backing::Vector(segments)) = self.backing() else { return None };
        let &(start, segment) = segments.get(segments.partition_point(|(start, it)| start + it.len <= offset))?;
        Some(rest(segment, offset - start))
    }
}
