//! A pool of CUDA staging memory, in which touching a buffer in flight does not compile.
//!
//! A [`Pool`] leases pinned host memory as a [`Lease`], and a copy turns that into an [`InFlight`].
//! A [`DevicePool`] leases device memory as a [`DeviceLease`]. A [`Loader`] does both for a training
//! loop, and an inference engine adds a [`PagedCache`] and a [`Capture`]. Every call fails with one [`Error`].
//!
#![doc = include_str!("../docs/guide.md")]
#![warn(missing_docs, missing_debug_implementations)]

// The layers, from the top down. Each imports only from those below it.

#[cfg(feature = "safetensors")]
pub mod checkpoint;
// Blocks that other languages hold by address.
mod foreign;
#[cfg(target_os = "linux")]
pub mod ipc;
// The data loader.
mod loader;

// Whole jobs that are built on leases: copies of ordinary memory and of files, and packed batches.
mod staging;
// Marks the public types as safe to use after a caught panic.
mod unwind;

// CUDA graphs that own their memory.
mod graph;
// A paged KV cache, ordered by page.
mod paged;

// The device pool, and the order between the uses of its leases.
mod device;
// The caller's own memory, pinned in place, as one buffer or as a pool.
mod registered;

// The host pool: its leases, and the thread caches in front of the central pool.
mod host;

// What both pools share: one heap under one lock, the limit, growth, and the queue of waiters.
mod central;
// Queuing a copy, and keeping its buffers until it ends.
mod flight;

// Where host chunks come from.
mod source;

// The only raw CUDA calls.
mod driver;

// Cutting chunks into blocks, in safe code that never touches the memory.
mod carve;
// The only raw calls to the operating system.
mod os;

// The one error type.
mod error;
// The table of leases that are out as bare pointers.
mod raw;
// The statistics, and how they print.
mod stats;
// Locks and atomics, which loom replaces in its models.
mod sync;

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
mod misuse {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/tuning.md")]
#[doc = include_str!("../docs/inference.md")]
#[doc = include_str!("../docs/loading.md")]
mod manual {}

pub use bytemuck::{self, Pod};
pub use cudarc;

#[cfg(feature = "__audit")]
#[doc(hidden)]
pub use crate::stats::Audit;
pub use crate::{
    central::ChunkEvent,
    device::{
        DeviceBuilder, DeviceLease, DevicePool, DeviceView, DeviceViewMut, KernelArg, PendingSlice,
    },
    driver::{MemoryKind, PointerInfo, context, pointer_info},
    error::{Error, ErrorKind, PoolKind, Result, Returned, Shortage},
    flight::{Buffer, CopyRange, InFlight, Loan, Pitched, WorkResult},
    foreign::RawBlocks,
    graph::{Capture, CapturedView, DeviceKey, Graph, HostKey},
    host::{Builder, Config, Lease, LeaseBox, Pool, SharedLease, Writer},
    loader::{Batch, Draft, Loader, LoaderBuilder, Parts},
    os::file::{create_direct, open_direct},
    paged::{Page, PageGuard, PagedCache, Transfer},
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
