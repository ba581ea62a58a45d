//! Work queued on a stream that owns a host buffer until it ends.

pub(crate) mod copies;
pub(crate) mod direct;
mod guards;
mod in_flight;
mod launch;
mod marker;
mod methods;
mod queues;
mod readers;
mod shapes;
mod submission;
mod watcher;

use std::sync::Arc;

pub(crate) use copies::Exclusive;
pub use copies::{Loan, WorkResult};
use cudarc::driver::CudaContext;
pub(crate) use guards::Guards;
pub use in_flight::InFlight;
pub(crate) use launch::launch;
pub(crate) use marker::{Events, Marker, Position};
pub(crate) use methods::{download_methods, upload_methods};
pub(crate) use queues::{Probe, Queues};
pub(crate) use readers::Reads;
pub(crate) use shapes::resolve;
pub use shapes::{CopyRange, Pitched};
pub(crate) use submission::Submission;

use crate::{
    Result,
    driver::{Event, Fault},
};

/// A host buffer that an [`InFlight`] can own. Only this crate's buffers are one.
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
pub trait Buffer: HostBuffer {}

impl<B: HostBuffer> Buffer for B {}

/// What a flight needs from its buffer. Its memory must not move or be freed while it is alive.
pub(crate) trait HostBuffer: Sized + Send + Sync + Unpin + 'static {
    type Item;

    /// The address of the first element, and the number of elements.
    fn extent(&self) -> (usize, usize);

    fn is_managed(&self) -> bool;

    /// Readies the memory for work in this context, and supplies an event to mark its end.
    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>>;

    /// Work has been queued.
    fn work_queued(&self) {}

    /// The work has ended, and the buffer goes back to the caller.
    fn work_ended(&self, _: Arc<Event>) {}

    /// Nobody will wait for the work. The memory must outlast the marker.
    fn abandon(self, marker: Marker);

    /// The end of the work cannot be known. The memory must never be used or freed.
    fn lose(self, fault: Fault);
}
