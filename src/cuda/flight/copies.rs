//! The copies that every host buffer has, written once.

use std::{ops::RangeBounds, ptr, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{CopyRange, HostBuffer, InFlight, Pitched, Scatter, head_start, launch, resolve};
use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{copy::Direction, pointer_info},
    order::Submission,
};

/// A buffer that only its flight can reach while it flies, so that the GPU may write to it.
///
/// # Safety
///
/// The memory is writable, and no reference to it exists apart from the buffer.
pub(crate) unsafe trait Exclusive: HostBuffer {}

/// The addresses of a buffer that is on loan to queued work.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// use pinpool::cudarc::driver::result::memset_d8_async;
///
/// let fill = |loan: pinpool::Loan<u8>| {
///     // SAFETY: the loan is `len` bytes, and stays valid until the stream has run this.
///     Ok(unsafe { memset_d8_async(loan.device, 7, loan.len, stream.cu_stream()) }?)
/// };
/// // SAFETY: the only work is on `stream`, and stays within the buffer.
/// let sevens = unsafe { pool.lease::<u8>(64)?.lend(&stream, fill) }?.wait()?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Loan<T> {
    /// The first element, for calls that take a host pointer.
    pub host: *mut T,
    /// The same element as kernels on the stream see it. It is 0 for an empty buffer.
    pub device: u64,
    /// The number of elements.
    pub len: usize,
}

/// What the closure given to `lend` or to a loader returns, so that `?` works on any error.
pub type WorkResult<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The device side of a copy, which fixes its direction.
pub(crate) trait DeviceSide<'a, B: HostBuffer> {
    const DIRECTION: Direction;
    fn len(&self) -> usize;
    fn address(self, submission: &mut Submission<'a>) -> Result<u64>;
}

impl<'a, B: HostBuffer, D: DevicePtrMut<B::Item> + ?Sized> DeviceSide<'a, B> for &'a mut D {
    const DIRECTION: Direction = Direction::Up;

    fn len(&self) -> usize {
        D::len(self)
    }

    #[inline]
    fn address(self, submission: &mut Submission<'a>) -> Result<u64> {
        submission.write(self)
    }
}

impl<'a, B: Exclusive, D: DevicePtr<B::Item> + ?Sized> DeviceSide<'a, B> for &'a D {
    const DIRECTION: Direction = Direction::Down;

    fn len(&self) -> usize {
        D::len(self)
    }

    #[inline]
    fn address(self, submission: &mut Submission<'a>) -> Result<u64> {
        submission.read(self)
    }
}

/// Copies the rectangle that `shape` gives for the host buffer's length.
#[inline]
pub(crate) fn pitched<'a, B: HostBuffer, D: DeviceSide<'a, B>>(
    buffer: B,
    device: D,
    stream: &'a Arc<CudaStream>,
    shape: impl FnOnce(usize) -> Result<Pitched>,
) -> Result<InFlight<B>> {
    launch(buffer, stream, |launch| {
        let (host, len) = launch.extent();
        let shape = shape(len)?;
        shape.check(len, device.len())?;
        let device = device.address(&mut launch.submission)?;
        // SAFETY: the shape was checked against both buffers, and only an exclusive buffer has a
        // device side that copies down.
        unsafe { launch.copy(D::DIRECTION, shape.at::<B::Item>(host, device)) }
    })
}

#[inline]
pub(crate) fn range<'a, B: HostBuffer>(
    buffer: B,
    bounds: impl RangeBounds<usize>,
    device: impl DeviceSide<'a, B>,
    stream: &'a Arc<CudaStream>,
) -> Result<InFlight<B>> {
    pitched(buffer, device, stream, |len| Ok(Pitched::row(resolve(bounds, len)?, 0)))
}

pub(crate) fn ranges<'a, B: HostBuffer, D: DeviceSide<'a, B>>(
    buffer: B,
    ranges: &[CopyRange],
    devices: Vec<D>,
    stream: &'a Arc<CudaStream>,
) -> Result<InFlight<B>> {
    launch(buffer, stream, |launch| {
        let (host, len) = launch.extent();
        let mut used = vec![false; devices.len()];
        for (index, CopyRange { host, buffer, offset }) in ranges.iter().enumerate() {
            let device = devices.get(*buffer).ok_or_else(|| {
                let count = devices.len();
                Error::invalid(format!(
                    "range {index} names device buffer {buffer} of only {count}"
                ))
            })?;
            let fits_device = offset.checked_add(host.len()).is_some_and(|end| end <= device.len());
            // The full check costs more than the rest of a range's handling, so it only words the error.
            if !(host.start <= host.end && host.end <= len && fits_device) {
                resolve(host.clone(), len)
                    .and_then(|host| Pitched::row(host, *offset).check(len, device.len()))
                    .map_err(|error| error.in_range(index, *buffer))?;
            }
            used[*buffer] = true;
        }
        let addresses = (devices.into_iter().zip(used))
            .map(|(device, used)| if used { device.address(&mut launch.submission) } else { Ok(0) })
            .collect::<Result<Vec<_>>>()?;
        let (size, (buffer, submission, queued)) = (size_of::<B::Item>(), launch.parts());
        let tables = head_start(ranges, 1).map(|ranges| {
            let (mut scatter, mut previous) = (Scatter::new(D::DIRECTION, ranges.len()), None);
            for CopyRange { host: at, buffer, offset } in ranges {
                let device = addresses[*buffer] + (offset * size) as u64;
                let same_buffers = previous.replace(buffer) == Some(buffer);
                scatter.push(host + at.start * size, device, at.len() * size, same_buffers);
            }
            let kernel = || {
                let tables = buffer.tables().filter(|_| !scatter.overlaps())?;
                let seen_at = buffer.device_address(stream.context())?;
                Some((tables, seen_at.wrapping_sub(host as u64)))
            };
            // SAFETY: every range was checked against both buffers, which the flight and the
            // submission keep. Only an exclusive buffer has a device side that copies down.
            unsafe { scatter.queue(kernel, |_| buffer.is_managed(), submission, queued) }
        });
        tables.collect::<Result<Vec<_>>>().map(drop)
    })
}

pub(crate) fn lend<B: HostBuffer>(
    buffer: B,
    stream: &Arc<CudaStream>,
    work: impl FnOnce(Loan<B::Item>) -> WorkResult,
) -> Result<InFlight<B>> {
    launch(buffer, stream, |launch| {
        let (host, len) = (ptr::with_exposed_provenance_mut(launch.extent().0), launch.extent().1);
        let device = match len * size_of::<B::Item>() {
            0 => 0,
            _ => pointer_info(stream.context(), host)?.device_address.ok_or_else(|| {
                Error::unsupported(
                    "the stream's device cannot address this buffer; lease it from a pinned pool, \
                     or register it with DEVICE_MAP and PORTABLE",
                )
            })?,
        };
        launch.queued = true;
        work(Loan { host, device, len }).map_err(|cause| Error::Work { cause })
    })
}
