//! Many slices of mixed types in one lease, so that they cross in one copy.

#![forbid(unsafe_code)]

use std::{fmt, marker::PhantomData, ops::Range, time::Duration};

use bytemuck::Pod;

use crate::base::{
    error::{Error, Result},
    os,
    sizes::MIB,
};
use crate::cuda::flight;
use crate::pools::{
    device::{self, DeviceLease, DeviceView, DeviceViewMut},
    host::{Lease, Pool},
};

/// Lays out a packed batch. Each part starts at a multiple of 256 bytes.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, device) = (pinpool::Pool::new(&ctx)?, pinpool::DevicePool::new(&ctx)?);
/// # let stream = ctx.default_stream();
/// let mut packer = pinpool::Packer::new();
/// let images = packer.reserve::<f32>(8 * 784); // to be written in place
/// let labels = packer.push(&[3_i64, 1, 4, 1, 5, 9, 2, 6]); // to be copied
///
/// let mut batch = packer.pack(&pool)?;
/// batch.part_mut(images)?.fill(0.5);
///
/// let batch = device.upload(batch, &stream)?;
/// let (images, labels) = (batch.part(images)?, batch.part(labels)?); // typed device views
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Packer<'a> {
    /// What to copy, and to which offset.
    copies: Vec<(usize, &'a [u8])>,
    /// It saturates, so that a layout that overflows fails in `pack`.
    bytes: usize,
    align: usize,
}

/// Where one slice of `T` lies in every batch that its [`Packer`] makes.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let mut packer = pinpool::Packer::new();
/// let (flags, labels) = (packer.push(&[1_u8]), packer.push(&[3_i64, 1]));
/// assert_eq!(labels.bytes(), 256..272);
/// assert_eq!(packer.pack(&pool)?.part(labels)?, [3, 1]);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Part<T: Pod> {
    start: usize,
    end: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Part<T> {
    /// The part's bytes within the batch, for slicing a device buffer of cudarc's.
    pub fn bytes(self) -> Range<usize> {
        self.start..self.end
    }
}

impl<'a> Packer<'a> {
    /// An empty layout.
    pub fn new() -> Packer<'a> {
        Packer::default()
    }

    /// Adds a part that [`pack`](Self::pack) fills with a copy of `data`.
    pub fn push<T: Pod>(&mut self, data: &'a [T]) -> Part<T> {
        let part = self.reserve(data.len());
        if part.end > part.start {
            self.copies.push((part.start, bytemuck::cast_slice(data)));
        }
        part
    }

    /// Adds a part of `len` elements, to be written in place through [`Lease::part_mut`].
    pub fn reserve<T: Pod>(&mut self, len: usize) -> Part<T> {
        let align = align_of::<T>().max(device::ALIGN);
        let start = self.bytes.checked_next_multiple_of(align).unwrap_or(usize::MAX);
        self.bytes = start.saturating_add(len.saturating_mul(size_of::<T>()));
        self.align = self.align.max(align);
        Part { start, end: self.bytes, element: PhantomData }
    }

    /// Leases one batch, as [`Pool::lease`] does, and copies the pushed slices into it, on up to
    /// four threads if they are megabytes. Reserved parts and the gaps are not cleared.
    pub fn pack(&self, pool: &Pool) -> Result<Lease<u8>> {
        Ok(self.fill(pool.lease(self.len())?))
    }

    /// As [`pack`](Self::pack), waiting for other holders as [`Pool::lease_timeout`] does.
    pub fn pack_timeout(&self, pool: &Pool, timeout: Duration) -> Result<Lease<u8>> {
        Ok(self.fill(pool.lease_timeout(self.len(), timeout)?))
    }

    /// As [`pack`](Self::pack), waiting for other holders as [`Pool::lease_async`] does. The slices
    /// are copied in the task.
    pub async fn pack_async(&self, pool: &Pool) -> Result<Lease<u8>> {
        Ok(self.fill(pool.lease_async(self.len()).await?))
    }

    /// The length of a batch. It is rounded up, because a lease's alignment follows from its
    /// length.
    pub(crate) fn len(&self) -> usize {
        self.bytes.checked_next_multiple_of(self.align.max(1)).unwrap_or(usize::MAX)
    }

    fn fill(&self, mut batch: Lease<u8>) -> Lease<u8> {
        // A core copies a megabyte in twice the time that a thread takes to start.
        let threads = (self.copies.iter().map(|(_, data)| data.len()).sum::<usize>() / MIB).min(4);
        let (mut rest, mut base) = (&mut batch[..], 0);
        let groups = self.copies.chunks(self.copies.len().div_ceil(16).max(1)).map(|group| {
            let end = group.last().map_or(base, |(start, data)| start + data.len());
            let bytes = rest.split_off_mut(..end - base).expect("every part is in the batch");
            (std::mem::replace(&mut base, end), bytes, group)
        });
        os::threads::share_out(groups, threads, |(base, bytes, group)| {
            for &(start, data) in group {
                bytes[start - base..][..data.len()].copy_from_slice(data);
            }
        });
        batch
    }
}

impl fmt::Debug for Packer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packer").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

fn misaligned<T>(_: bytemuck::PodCastError) -> Error {
    let name = std::any::type_name::<T>();
    Error::invalid(format!("the part is not aligned for `{name}`; use a lease from its own packer"))
}

impl Lease<u8> {
    /// One part of a packed batch.
    ///
    /// It fails only if the part is out of bounds or misaligned. A lease does not remember its
    /// layout, so a part from another [`Packer`] gives whatever bytes lie at its place. A
    /// [`Batch`](crate::Batch) does remember.
    pub fn part<T: Pod>(&self, part: Part<T>) -> Result<&[T]> {
        let bytes = flight::resolve(part.bytes(), self.len())?;
        bytemuck::try_cast_slice(&self[bytes]).map_err(misaligned::<T>)
    }

    /// As [`part`](Self::part), for writing.
    pub fn part_mut<T: Pod>(&mut self, part: Part<T>) -> Result<&mut [T]> {
        let bytes = flight::resolve(part.bytes(), self.len())?;
        bytemuck::try_cast_slice_mut(&mut self[bytes]).map_err(misaligned::<T>)
    }
}

impl DeviceLease<u8> {
    /// One part of an uploaded packed batch. As with [`Lease::part`], only the part's bounds and
    /// alignment are checked.
    pub fn part<T: Pod>(&self, part: Part<T>) -> Result<DeviceView<'_, T>> {
        self.slice(part.bytes())?.cast()
    }

    /// As [`part`](Self::part), for writing.
    pub fn part_mut<T: Pod>(&mut self, part: Part<T>) -> Result<DeviceViewMut<'_, T>> {
        self.slice_mut(part.bytes())?.cast()
    }
}
