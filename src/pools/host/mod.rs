//! The host pool: leases of pinned memory, and the caches in front of the central pool.

#[cfg(feature = "ndarray")]
mod array;
mod boxed;
mod builder;
mod cache;
mod claim;
mod config;
mod dropped;
mod lease;
mod pool;
mod raw;
mod shared;
mod tables;
mod tier;
mod writer;

pub use boxed::LeaseBox;
pub use builder::Builder;
pub use config::Config;
pub use lease::Lease;
pub use pool::Pool;
pub use shared::SharedLease;
pub(crate) use tables::TablePool;
pub use writer::Writer;

type Core = crate::heap::central::Central<tier::Host>;
