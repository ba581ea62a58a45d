//! A data loader: workers fill batches, and the consumer gets them in order, on the device.
//!
//! Three kinds of thread pass messages. *Workers* run the user's function. The *consumer* takes
//! finished batches. One *dispatcher* does all that may wait: it leases memory, strictly in batch
//! order, and it uploads. So a later batch can never hold what an earlier one needs.

#![forbid(unsafe_code)]

mod batch;
mod builder;
mod consumer;
mod dispatcher;
mod draft;
mod outbox;
mod schedule;

pub use batch::Batch;
pub use builder::LoaderBuilder;
pub use consumer::Loader;
pub use draft::{Draft, Parts};
