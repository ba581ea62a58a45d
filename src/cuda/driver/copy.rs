//! Work queued on a stream: copies, fills and prefetches.
//!
//! # Safety
//!
//! Every function here has one contract: the ranges that it names are valid, and stay so and free
//! of conflicting use until the stream has run the work.

use super::{Scope, StreamRef, api::*, sys::*};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

/// `rows` rows of `width` bytes each. A plain range is one row.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) host: usize,
    pub(crate) host_pitch: usize,
    pub(crate) device: u64,
    pub(crate) device_pitch: usize,
    pub(crate) width: usize,
    pub(crate) rows: usize,
    /// Whether the host side is managed memory. Named as host memory, the driver would treat it as
    /// pageable, and block.
    pub(crate) managed: bool,
}

impl Rows {
    #[inline]
    pub(crate) fn one(host: usize, device: u64, width: usize) -> Rows {
        Rows {
            host,
            host_pitch: width,
            device,
            device_pitch: width,
            width,
            rows: 1,
            managed: false,
        }
    }
}

/// # Safety
///
/// See the module.
#[inline]
pub(crate) unsafe fn transfer(
    direction: Direction,
    copy: Rows,
    stream: StreamRef<'_>,
    _: &Scope<'_>,
) -> Result<(), Fault> {
    let (Rows { host, device, width, rows, .. }, stream) = (copy, stream.handle);
    // SAFETY: both sides' rows stay valid and free of conflicting use until the copy has run. The
    // driver reads the description before it returns.
    unsafe {
        match (rows, direction) {
            _ if width == 0 || rows == 0 => Ok(()),
            (1, Direction::Up) if copy.managed => {
                cuMemcpyDtoDAsync_v2(device, host as u64, width, stream)
            }
            (1, Direction::Down) if copy.managed => {
                cuMemcpyDtoDAsync_v2(host as u64, device, width, stream)
            }
            (1, Direction::Up) => cuMemcpyHtoDAsync_v2(device, host, width, stream),
            (1, Direction::Down) => cuMemcpyDtoHAsync_v2(host, device, width, stream),
            _ => {
                let kind = if copy.managed { MEMORY_TYPE_UNIFIED } else { MEMORY_TYPE_HOST };
                let host = Side::new(kind, host as u64, copy.host_pitch);
                let device = Side::new(MEMORY_TYPE_DEVICE, device, copy.device_pitch);
                let (from, to) =
                    if direction == Direction::Up { (host, device) } else { (device, host) };
                cuMemcpy2DAsync_v2(&Memcpy2D { from, to, width, rows }, stream)
            }
        }
    }
}

/// # Safety
///
/// See the module.
pub(crate) unsafe fn on_device(
    to: u64,
    from: u64,
    bytes: usize,
    stream: StreamRef<'_>,
    _: &Scope<'_>,
) -> Result<(), Fault> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: both ranges stay valid and free of conflicting use until the copy has run.
    unsafe { cuMemcpyDtoDAsync_v2(to, from, bytes, stream.handle) }
}

/// # Safety
///
/// See the module.
pub(crate) unsafe fn fill(
    device: u64,
    byte: u8,
    bytes: usize,
    stream: StreamRef<'_>,
    _: &Scope<'_>,
) -> Result<(), Fault> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the range stays valid and free of conflicting use until the fill has run.
    unsafe { cuMemsetD8Async(device, byte, bytes, stream.handle) }
}

/// Moves managed memory to the stream's device, or down to the host.
///
/// # Safety
///
/// See the module.
pub(crate) unsafe fn prefetch(
    direction: Direction,
    address: usize,
    bytes: usize,
    stream: StreamRef<'_>,
    _: &Scope<'_>,
) -> Result<(), Fault> {
    let device = if direction == Direction::Up { stream.context().cu_device() } else { DEVICE_CPU };
    // SAFETY: the range is managed memory that outlasts the prefetch, which changes no byte.
    // This is the symbol's first version, which every driver keeps.
    unsafe { cuMemPrefetchAsync(address as u64, bytes, device, stream.handle) }
}
