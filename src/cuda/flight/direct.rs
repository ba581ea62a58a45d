//! Work that needs no flight: it stays on the device, or has ended when the call returns.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut};

use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{
        Attribute, Event, MemoryKind, Scope, attribute,
        copy::{self, Direction, Rows},
        pointer_info,
    },
    order::{Reads, Submission},
};

/// Has the driver copy from any host memory by itself, and waits.
pub(crate) fn upload<T: Pod>(
    src: &[T],
    dst: &mut impl DevicePtrMut<T>,
    stream: &Arc<CudaStream>,
) -> Result<()> {
    Error::check_len("device buffer", dst.len(), src.len())?;
    let mut submission = Submission::open(stream)?;
    let rows =
        Rows::one(src.as_ptr().expose_provenance(), submission.write(dst)?, size_of_val(src));
    // SAFETY: the lengths were checked, and both buffers stay borrowed until the copy has ended.
    unsafe { submission.copy_and_wait(Direction::Up, rows) }
}

/// Has the driver copy to any host memory by itself, and waits.
pub(crate) fn download<T: Pod>(
    src: &impl DevicePtr<T>,
    dst: &mut [T],
    stream: &Arc<CudaStream>,
) -> Result<()> {
    Error::check_len("device buffer", src.len(), dst.len())?;
    let mut submission = Submission::open(stream)?;
    let rows =
        Rows::one(dst.as_mut_ptr().expose_provenance(), submission.read(src)?, size_of_val(dst));
    // SAFETY: as for `upload`, and any bytes are a valid `Pod`.
    unsafe { submission.copy_and_wait(Direction::Down, rows) }
}

/// Whether the driver knows nothing of this address, as of ordinary memory.
pub(crate) fn is_pageable(address: usize, context: &CudaContext) -> Result<bool> {
    Ok(pointer_info(context, address as *const u8)?.kind == MemoryKind::Pageable)
}

/// Whether the GPU reaches ordinary memory as fast as pinned memory. It does if it shares the host's
/// memory, as on Jetson, or walks the host's page tables, as on Grace Hopper. A GPU that only imitates
/// the latter in software, by page faults, has neither attribute.
pub(crate) fn needs_no_staging(context: &CudaContext) -> bool {
    [Attribute::Integrated, Attribute::PageableAccessUsesHostPageTables]
        .into_iter()
        .any(|it| attribute(context, it).is_ok_and(|has| has != 0))
}

/// Refuses the bare addresses of a copy that cannot be right, such as two that were swapped. Otherwise it
/// says whether the host's side is pageable.
pub(crate) fn check_sides(
    host: usize,
    device: u64,
    bytes: usize,
    context: &CudaContext,
) -> Result<bool> {
    let kind = pointer_info(context, host as *const u8)?.kind;
    if host == 0 || kind == MemoryKind::Device || bytes > isize::MAX as usize {
        return Err(Error::invalid(format!("the host has no {bytes} bytes at {host:#x}")));
    }
    if is_pageable(device as usize, context)? {
        return Err(Error::invalid(format!("{device:#x} is not a GPU's memory")));
    }
    Ok(kind == MemoryKind::Pageable)
}

pub(crate) fn fill<T>(
    dst: &mut impl DevicePtrMut<T>,
    byte: u8,
    stream: &Arc<CudaStream>,
) -> Result<()> {
    let (bytes, mut submission) = (dst.num_bytes(), Submission::open(stream)?);
    if bytes > 0 {
        // SAFETY: the range is the whole buffer, which the submission keeps in order.
        unsafe {
            copy::fill(submission.write(dst)?, byte, bytes, stream.into(), &submission.scope)?
        };
    }
    Ok(())
}

/// A copy that reads a slice of cudarc's, and may not have ended. Keep it until it has.
pub(crate) struct Reading {
    event: Arc<Event>,
    _reads: Reads,
}

impl Reading {
    pub(crate) fn is_done(&self) -> bool {
        matches!(self.event.get().is_done(), Ok(true))
    }
}

pub(crate) fn on_device<T>(
    src: &impl DevicePtr<T>,
    dst: &mut impl DevicePtrMut<T>,
    stream: &Arc<CudaStream>,
) -> Result<Option<Reading>> {
    Error::check_len("destination", dst.len(), src.len())?;
    let (bytes, mut submission) = (src.num_bytes(), Submission::open(stream)?);
    if bytes == 0 {
        return Ok(None);
    }
    let (from, to) = (submission.read(src)?, submission.write(dst)?);
    let event = submission.has_reads().then(|| Event::new(stream.context())).transpose()?;
    // SAFETY: the lengths were checked, and the submission keeps both buffers in order.
    unsafe { copy::on_device(to, from, bytes, stream.into(), &submission.scope)? };
    let Some(event) = event.map(Arc::new) else { return Ok(None) };
    event.get().record(stream, &submission.scope)?;
    Ok(Some(Reading { _reads: submission.list_reads(&event), event }))
}

/// cudarc's `new_stream`, but it leaves the thread's context, and any other thread's capture, as they were.
pub(crate) fn new_stream(context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
    let _scope = Scope::relaxed(context)?;
    Ok(context.new_stream()?)
}
