//! The order of work across streams.
//!
//! Work is queued inside a [`Submission`], which orders it with the other uses of its device buffers. A
//! [`Marker`] or a [`Fence`] then follows it, and whoever owns the memory keeps those in a [`Pending`].

mod alias;
mod borrowed;
mod fence;
mod guards;
mod marker;
mod pending;
mod queues;
mod readers;
mod recording;
mod submission;

pub use borrowed::{DeviceSpan, borrow_stream};
pub(crate) use fence::{Fence, Recorder};
pub(crate) use guards::Guards;
pub(crate) use marker::{Events, Marker, Position};
pub(crate) use pending::{Access, FEW, Pending};
pub(crate) use queues::{Probe, Queues};
pub(crate) use readers::Reads;
pub(crate) use recording::Recording;
pub(crate) use submission::Submission;
