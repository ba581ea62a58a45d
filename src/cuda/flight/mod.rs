//! Work queued on a stream that owns a host buffer until it ends.

mod bounce;
pub(crate) mod copies;
pub(crate) mod direct;
mod host_slice;
mod in_flight;
mod launch;
mod methods;
mod moves;
mod scatter;
mod shapes;
mod span;
mod watcher;

use std::sync::Arc;

pub(crate) use bounce::Bounces;
pub(crate) use copies::Exclusive;
pub use copies::{Loan, WorkResult};
use cudarc::driver::CudaContext;
pub(crate) use host_slice::host_slice;
pub use in_flight::InFlight;
pub(crate) use launch::{Launch, launch};
pub(crate) use methods::{download_methods, upload_methods};
pub(crate) use moves::{TableInUse, Tables};
pub(crate) use scatter::{Scatter, head_start};
pub(crate) use shapes::resolve;
pub use shapes::{CopyRange, Pitched};

use crate::base::error::Result;
use crate::cuda::{
    driver::{Event, Fault},
    order::Marker,
};

/// What an [`InFlight`] can own: one of this crate's host buffers, a [`Transfer`](crate::Transfer)
/// or a [`Graph`](crate::Graph).
///
/// ```
/// use pinpool::{Buffer, InFlight, Result};
///
/// fn wait_for_all<B: Buffer>(copies: Vec<InFlight<B>>) -> Result<Vec<B>> {
///     copies.into_iter().map(InFlight::wait).collect()
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
#[expect(private_bounds, reason = "a public bound would let users call its methods")]
pub trait Buffer: Owned {}

impl<B: Owned> Buffer for B {}

/// One range of host memory that can be copied.
pub(crate) trait HostBuffer: Owned {
    type Item;

    /// The address of the first element, and the number of elements.
    fn extent(&self) -> (usize, usize);

    fn is_managed(&self) -> bool;

    /// Where the copy kernel's tables for this buffer come from, unless it may not use the kernel.
    fn tables(&self) -> Option<&dyn Tables>;

    /// Where kernels of the context see the first element, if they can.
    fn device_address(&self, context: &CudaContext) -> Option<u64>;
}

/// What a flight needs from all that it owns. The memory must not move or be freed while this is alive.
pub(crate) trait Owned: Sized + Send + Sync + Unpin + 'static {
    /// How many elements of host memory it has.
    fn elements(&self) -> usize;

    /// Readies the memory for work in this context, and supplies an event to mark its end.
    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>>;

    /// Work has been queued.
    fn work_queued(&self) {}

    /// The end of the work has been marked.
    fn work_marked(&self, _: &Marker) {}

    /// The work has ended, and the buffer goes back to the caller.
    fn work_ended(&self, _: Arc<Event>) {}

    /// Nobody will wait for the work. The memory must outlast the marker.
    fn abandon(self, marker: Marker);

    /// The end of the work cannot be known. The memory must never be used or freed.
    fn lose(self, fault: Fault);
}
