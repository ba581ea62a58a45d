//! Host leases as bare pointers.

use std::ptr;

use bytemuck::Pod;

use super::{
    Lease,
    claim::{Claim, empty_address},
};
use crate::base::error::{Error, Result};
use crate::pools::raw::RawTable;

/// Each claim, with the length of its lease in bytes.
static OUT: RawTable<(Claim, usize)> = RawTable::new();

impl<T: Pod> Lease<T> {
    /// Gives up the guard but keeps the block, until [`from_raw`](Self::from_raw) is given this
    /// pointer. It is never null. The pair can serve as a C library's `malloc` and `free`.
    #[must_use = "the block leaks unless this pointer is passed to `from_raw`"]
    pub fn into_raw(self) -> *mut T {
        let (address, bytes) = (self.claim.addr(), size_of_val(&*self));
        if !self.claim.is_empty() {
            OUT.insert(address, (self.claim, bytes));
        }
        ptr::with_exposed_provenance_mut(address)
    }

    /// Takes back a lease from any pool by its pointer alone. `T` need not be the type that it
    /// had: the length is as many `T` as fit in its bytes.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`] for a pointer that is null, foreign or already taken back, and
    /// [`Error::Invalid`] for one that is not aligned for `T`.
    ///
    /// # Safety
    ///
    /// The caller owns the pointer, and nothing uses it any more, queued work included. In
    /// particular it is not a stale copy of one that `into_raw` has since handed to someone else.
    pub unsafe fn from_raw(pointer: *mut T) -> Result<Lease<T>> {
        Lease::reclaim(pointer.addr(), 0)
    }

    /// As `from_raw`, for a lease of at least `least` elements.
    pub(super) fn reclaim(address: usize, least: usize) -> Result<Lease<T>> {
        let len = |bytes: usize| bytes.checked_div(size_of::<T>()).unwrap_or(least);
        let (claim, bytes) = if address == empty_address(align_of::<T>()) {
            Error::check_len("lease", len(0), least)?;
            (Claim::empty(align_of::<T>()), 0)
        } else {
            OUT.remove(address, |&(_, bytes)| match address.is_multiple_of(align_of::<T>()) {
                true => Error::check_len("lease", len(bytes), least),
                false => Err(Error::invalid(format!(
                    "{address:#x} is not aligned to {}; take it back as the type that it had",
                    align_of::<T>()
                ))),
            })?
        };
        // SAFETY: the alignment was checked, and that many elements fit in the lease's bytes.
        Ok(unsafe { Lease::new(claim, len(bytes)) })
    }
}
