//! A pool of CUDA staging memory, in which touching a buffer in flight does not compile.
//!
//! A [`Pool`] leases pinned host memory as a [`Lease`], and a copy turns that into an [`InFlight`].
//! A [`DevicePool`] leases device memory as a [`DeviceLease`]. Every call fails with one [`Error`].
//!
#![doc = include_str!("../docs/guide.md")]
#![warn(missing_docs, missing_debug_implementations)]

// The layers, from the top down. Each imports only from those below it, and from the last row.
mod staging;
mod unwind;

mod device;
mod registered;

mod host;

mod central;
mod flight;

mod source;

mod driver;

mod carve;
mod os;

mod error;
mod raw;
mod stats;
mod sync;

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
mod misuse {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/tuning.md")]
mod manual {}

pub use bytemuck::{self, Pod};
pub use cudarc;

#[cfg(feature = "__audit")]
#[doc(hidden)]
pub use crate::stats::Audit;
pub use crate::{
    device::{
        DeviceBuilder, DeviceLease, DevicePool, DeviceView, DeviceViewMut, KernelArg, PendingSlice,
    },
    driver::{MemoryKind, PointerInfo, context, pointer_info},
    error::{Error, PoolKind, Result, Returned, Shortage},
    flight::{Buffer, CopyRange, InFlight, Loan, Pitched, WorkResult},
    host::{Builder, Config, Lease, LeaseBox, Pool, SharedLease},
    os::file::open_direct,
    registered::{ReadOnly, ReadWrite, RegisterFlags, Registered},
    source::Source,
    staging::{Packer, Part},
    stats::{ClassRow, ClassStats, Stats},
};

/// 1,024 bytes.
pub const KIB: usize = 1 << 10;
/// 1,024 KiB.
pub const MIB: usize = 1 << 20;
/// 1,024 MiB.
pub const GIB: usize = 1 << 30;
