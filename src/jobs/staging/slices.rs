//! Copies between ordinary memory and the device.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::ring::{self, Ring, SHARE};
use crate::base::{
    error::{Error, Result},
    os,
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
fn ring_for(pool: &Pool, total: usize, direction: Direction) -> Result<Option<Ring>> {
    // One thread of ours uploads at twice the rate that it downloads, and the driver is the other way round.
    let (fewest_cores, share) =
        if direction == Direction::Up { (2, 2 * SHARE) } else { (4, SHARE) };
    if total < DIRECT || os::threads::cores() < fewest_cores || pool.context().is_none() {
        return Ok(None);
    }
    let ring = Ring::from_pool(pool, total, share)?;
    if ring.is_none() {
        ring::warn_of_full_pool(total);
    }
    Ok(ring.filter(|ring| ring.keeps_busy(fewest_cores)))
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
    /// one that the driver makes as fast: under 2 MiB, or with one core, or a download with under four.
    pub fn upload_slice<T: Pod, D: DevicePtrMut<T>>(
        &self,
        src: &[T],
        dst: &mut D,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let Some(ring) = ring_for(self, size_of_val(src), Direction::Up)? else {
            return direct::upload(src, dst, stream);
        };
        Error::check_len("device buffer", dst.len(), src.len())?;
        let mut submission = Submission::open(stream)?;
        let device = submission.write(dst)?;
        let (bytes, size): (&[u8], _) = (bytemuck::cast_slice(src), ring.piece);
        ring.run(
            Direction::Up,
            stream,
            bytes.chunks(size).zip((device..).step_by(size)).map(Ok),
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
        let Some(ring) = ring_for(self, size_of_val(dst), Direction::Down)? else {
            return direct::download(src, dst, stream);
        };
        Error::check_len("device buffer", src.len(), dst.len())?;
        let mut submission = Submission::open(stream)?;
        let device = submission.read(src)?;
        let (bytes, size): (&mut [u8], _) = (bytemuck::cast_slice_mut(dst), ring.piece);
        ring.run(
            Direction::Down,
            stream,
            bytes.chunks_mut(size).zip((device..).step_by(size)).map(Ok),
            |(piece, _), lease| {
                piece.copy_from_slice(&lease[..piece.len()]);
                Ok(())
            },
            // SAFETY: the pieces are at most a lease long, and add up to no more than `src`.
            |(piece, at), launch| unsafe { copy(Direction::Down, launch, *at, piece.len()) },
        )
    }
}
