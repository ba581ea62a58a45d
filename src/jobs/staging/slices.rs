//! Copies between ordinary memory and the device.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::ring::Ring;
use crate::base::{
    error::{Error, Result},
    sizes::MIB,
};
use crate::cuda::{
    Direction, Rows,
    flight::{Launch, direct},
    order::Submission,
};
use crate::pools::host::{Lease, Pool};

/// Below this, starting threads costs more than they gain over the driver's own staging.
const DIRECT: usize = 16 * MIB;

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
    /// Up to fifteen threads pass the data through a few leases, so any size fits through any
    /// pool; copies under 16 MiB go straight to the driver. It never waits for room: if the pool
    /// is full, the copy logs a warning and goes through ordinary memory.
    pub fn upload_slice<T: Pod, D: DevicePtrMut<T>>(
        &self,
        src: &[T],
        dst: &mut D,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        if size_of_val(src) < DIRECT {
            return direct::upload(src, dst, stream);
        }
        Error::check_len("device buffer", dst.len(), src.len())?;
        let mut submission = Submission::open(stream)?;
        let (device, ring) = (submission.write(dst)?, Ring::new(self, size_of_val(src))?);
        let (bytes, size): (&[u8], _) = (bytemuck::cast_slice(src), ring.piece);
        ring.run(
            Direction::Up,
            stream,
            bytes.chunks(size).zip((device..).step_by(size)).map(Ok),
            |(piece, _), lease| {
                lease[..piece.len()].copy_from_slice(piece);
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
        if size_of_val(dst) < DIRECT {
            return direct::download(src, dst, stream);
        }
        Error::check_len("device buffer", src.len(), dst.len())?;
        let mut submission = Submission::open(stream)?;
        let (device, ring) = (submission.read(src)?, Ring::new(self, size_of_val(dst))?);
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
