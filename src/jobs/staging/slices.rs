//! Copies between ordinary memory and the device.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut};

use super::ring::{self, Ring, Shape};
use crate::base::{
    error::{Error, Result},
    os::{self, crew},
    sizes::MIB,
    streaming::copy_past_caches,
};
use crate::cuda::{
    Direction, Rows,
    flight::{Launch, direct},
    order::Submission,
};
use crate::pools::host::{Lease, Pool};

/// Below this, waking threads costs more than they gain over the driver's own staging.
const DIRECT: usize = 2 * MIB;

/// The leases for a copy of `total` bytes, or `None` if the driver's own staging is as fast.
pub(super) fn ring_for(
    pool: &Pool,
    context: &CudaContext,
    total: usize,
    direction: Direction,
) -> Result<Option<Ring>> {
    // One thread of ours uploads at twice the rate that it downloads, and the driver is the other way round.
    let (fewest_cores, shape) =
        if direction == Direction::Up { (2, Shape::SLICE_UP) } else { (4, Shape::SLICE_DOWN) };
    if total < DIRECT
        || os::threads::cores() < fewest_cores
        || pool.context().is_none()
        || direct::needs_no_staging(context)
    {
        return Ok(None);
    }
    let ring = Ring::from_pool(pool, total, shape)?;
    if ring.is_none() {
        ring::warn_of_full_pool(total);
    }
    Ok(ring.filter(|ring| ring.keeps_busy(fewest_cores)))
}

/// Gives each piece of `size` bytes its address on the device, and deals them out from stretches that lie
/// far apart. Threads that fill new memory side by side would each clear the same huge page.
fn spread<P>(
    pieces: impl ExactSizeIterator<Item = P>,
    device: u64,
    size: usize,
) -> impl Iterator<Item = Result<(P, u64)>> {
    let per_stretch = pieces.len().div_ceil(crew::MOST_THREADS + 1).max(2);
    let mut pieces = Vec::from_iter(pieces.enumerate());
    pieces.sort_by_key(|(index, _)| index % per_stretch);
    pieces.into_iter().map(move |(index, piece)| Ok((piece, device + (index * size) as u64)))
}

/// Queues the copy of the `len` bytes at the start of a lease.
///
/// # Safety
///
/// The lease is that long. So is the range at `device`, in a buffer that a submission has taken.
unsafe fn copy(
    direction: Direction,
    launch: &mut Launch<'_, Lease<u8>>,
    device: u64,
    len: usize,
) -> Result<()> {
    // SAFETY: the caller has checked both sides, and a lease is writable.
    unsafe { launch.copy(direction, Rows::one(launch.extent().0, device, len)) }
}

impl Pool {
    /// Copies ordinary memory to the start of `dst`, several times faster than the driver does.
    /// It blocks until the copy has ended.
    ///
    /// Up to fifteen threads pass the data through a few leases, so any size fits through any pool.
    /// They are started once for the process, keep to the caller's cores, and sleep when idle.
    /// It never waits for room: the copy goes straight to the driver if the pool is full. So does
    /// one that the driver makes as fast: under 2 MiB, or with one core, or a download with under four,
    /// or where the GPU reads ordinary memory at full speed, as on Grace Hopper and Jetson.
    pub fn upload_slice<T: Pod, D: DevicePtrMut<T>>(
        &self,
        src: &[T],
        dst: &mut D,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let Some(ring) = ring_for(self, stream.context(), size_of_val(src), Direction::Up)? else {
            return direct::upload(src, dst, stream);
        };
        Error::check_len("device buffer", dst.len(), src.len())?;
        let mut submission = Submission::open(stream)?;
        let device = submission.write(dst)?;
        let (bytes, size): (&[u8], _) = (bytemuck::cast_slice(src), ring.piece);
        ring.run(
            Direction::Up,
            stream,
            spread(bytes.chunks(size), device, size),
            |(piece, _), lease| {
                copy_past_caches(&mut lease[..piece.len()], piece);
                Ok(())
            },
            // SAFETY: the pieces are at most a lease long, and add up to no more than `dst`.
            |(piece, at), launch| unsafe { copy(Direction::Up, launch, *at, piece.len()) },
        )
    }

    /// Fills ordinary memory from the start of `src`, as [`upload_slice`](Self::upload_slice)
    /// does the other way. It blocks until the copy has ended.
    pub fn download_slice<T: Pod, D: DevicePtr<T>>(
        &self,
        src: &D,
        dst: &mut [T],
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let Some(ring) = ring_for(self, stream.context(), size_of_val(dst), Direction::Down)?
        else {
            return direct::download(src, dst, stream);
        };
        Error::check_len("device buffer", src.len(), dst.len())?;
        let mut submission = Submission::open(stream)?;
        let device = submission.read(src)?;
        let (bytes, size): (&mut [u8], _) = (bytemuck::cast_slice_mut(dst), ring.piece);
        ring.run(
            Direction::Down,
            stream,
            spread(bytes.chunks_mut(size), device, size),
            |(piece, _), lease| {
                piece.copy_from_slice(&lease[..piece.len()]);
                Ok(())
            },
            // SAFETY: the pieces are at most a lease long, and add up to no more than `src`.
            |(piece, at), launch| unsafe { copy(Direction::Down, launch, *at, piece.len()) },
        )
    }
}
