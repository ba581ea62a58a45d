//! Why pools and their buffers may be used after a panic has been caught.
//!
//! The compiler cannot see this, because each of them reaches a pool's locks and cells. The traits
//! ask whether a panic can leave something half changed for later code to find, and it cannot:
//!
//! - A pool's bookkeeping is changed only by this crate's code. A caller's code, such as a waker or
//!   the closure given to `lend`, never runs in the middle of such a change.
//! - Unwinding drops a buffer or a copy in the ordinary way, so a block still outlasts the work
//!   that is queued on it, even if the panic came while that work was being queued.
//! - The elements are `Pod`, so they have no cells, and any bytes are valid. As with a `Vec`, safe
//!   code changes them only through `&mut` or by owning the buffer.
//!
//! Arrow, for one, asks this of whatever owns the memory of its buffers.

use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::cuda::flight::{Buffer, InFlight};
use crate::jobs::{
    graph::Graph,
    paged::{Page, PagedCache, Transfer},
};
use crate::pools::{
    device::{DeviceLease, DevicePool, DeviceView, DeviceViewMut, PendingSlice},
    host::{Lease, LeaseBox, Pool, SharedLease},
    registered::Registered,
};
use bytemuck::Pod;

macro_rules! unwind_safe {
    ($([$($generics:tt)*] $name:ty,)*) => {$(
        impl<$($generics)*> UnwindSafe for $name {}
        impl<$($generics)*> RefUnwindSafe for $name {}
    )*};
}

unwind_safe! {
    [] Pool,
    [T: Pod] Lease<T>,
    [T: Pod] LeaseBox<T>,
    [T: Pod] SharedLease<T>,
    [T: Pod, Access] Registered<T, Access>,
    [B: Buffer] InFlight<B>,
    [] DevicePool,
    [T: Pod] DeviceLease<T>,
    [T: Pod] DeviceView<'_, T>,
    [T: Pod] DeviceViewMut<'_, T>,
    [T] PendingSlice<T>,
    [T: Pod] PagedCache<T>,
    [T: Pod] Page<T>,
    [T: Pod] Transfer<T>,
    [] Graph,
}
