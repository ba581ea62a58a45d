//! The virtual memory calls: pinned host memory mapped piece by piece into reserved addresses.

use std::sync::Arc;

use cudarc::driver::CudaContext;

pub(crate) use super::sys::Location;
use super::{RestoreContextOnDrop, Scope, api::*, sys::*};

/// The size that every piece must be a multiple of.
pub(crate) fn granularity(context: &CudaContext, location: Location) -> Result<usize, Fault> {
    let (_scope, mut bytes) = (Scope::relaxed(context)?, 0);
    // SAFETY: both arguments outlive the call.
    unsafe {
        cuMemGetAllocationGranularity(
            &mut bytes,
            &Properties::pinned(location),
            GRANULARITY_MINIMUM,
        )?
    };
    Ok(bytes)
}

/// A range of addresses. Every piece must be unmapped before it drops, or else it is leaked.
pub(crate) struct Reservation {
    pub(crate) base: usize,
    pub(crate) len: usize,
    context: RestoreContextOnDrop<CudaContext>,
}

impl Reservation {
    pub(crate) fn new(context: &Arc<CudaContext>, len: usize) -> Result<Reservation, Fault> {
        let (_scope, mut base) = (Scope::relaxed(context)?, 0);
        // SAFETY: `base` outlives the call.
        unsafe { cuMemAddressReserve(&mut base, len, 0, 0, 0)? };
        Ok(Reservation { base: base as usize, len, context: RestoreContextOnDrop::new(context) })
    }

    /// Maps new memory at `at`, which no one may touch until it is [`grant`](Self::grant)ed.
    pub(crate) fn map(&self, at: usize, len: usize, location: Location) -> Result<(), Fault> {
        debug_assert!(self.base <= at && at + len <= self.base + self.len);
        let (_scope, mut handle) = (Scope::relaxed(&self.context)?, 0);
        // SAFETY: the arguments outlive the calls, and the driver refuses to map over a piece.
        // The mapping keeps the memory alive once the handle is released.
        unsafe {
            cuMemCreate(&mut handle, len, &Properties::pinned(location), 0)?;
            let mapped = cuMemMap(at as u64, len, 0, handle, 0);
            if let Err(fault) = cuMemRelease(handle) {
                tracing::warn!(%fault, len, "a pinned piece will leak");
            }
            mapped
        }
    }

    /// Lets the host or devices read and write a piece.
    pub(crate) fn grant(
        &self,
        at: usize,
        len: usize,
        to: impl IntoIterator<Item = Location>,
    ) -> Result<(), Fault> {
        let _scope = Scope::relaxed(&self.context)?;
        let access = Vec::from_iter(
            to.into_iter().map(|location| Access { location, flags: ACCESS_READ_WRITE }),
        );
        // SAFETY: that many descriptions are passed, and they outlive the call. Access only widens.
        unsafe { cuMemSetAccess(at as u64, len, access.as_ptr(), access.len()) }
    }

    /// # Safety
    ///
    /// The range is one whole piece that nothing uses any more. The driver does not wait.
    pub(crate) unsafe fn unmap(&self, at: usize, len: usize) -> Result<(), Fault> {
        let _scope = Scope::relaxed(&self.context)?;
        // SAFETY: the range is one whole piece, which neither the host nor queued work uses.
        unsafe { cuMemUnmap(at as u64, len) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _scope = Scope::relaxed(&self.context);
        // SAFETY: the range is ours, and the driver refuses while a piece is still mapped.
        _ = unsafe { cuMemAddressFree(self.base as u64, self.len) };
    }
}
