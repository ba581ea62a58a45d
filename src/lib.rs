//! A pool of CUDA staging memory, in which touching a buffer in flight does not compile.
//!
//! A [`Pool`] leases pinned host memory as a [`Lease`], and a copy turns that into an [`InFlight`].
//! A [`DevicePool`] leases device memory as a [`DeviceLease`]. A [`Loader`] does both for a training
//! loop, and an inference engine adds a [`PagedCache`] and a [`Capture`]. Every call fails with one [`Error`].
//!
#![doc = include_str!("../docs/guide.md")]
#![warn(missing_docs, missing_debug_implementations)]

// From the bottom up, the layers are base, cuda, heap, pools and jobs. `.ci/layers` checks that imports point down.
mod base;
mod cuda;
mod heap;
mod jobs;
#[cfg(pinpool_loom)]
#[doc(hidden)]
pub mod model;
mod pools;
mod unwind;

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

pub use base::{
    error::{Error, ErrorKind, PoolKind, Result, Returned, Shortage},
    os::file::{create_direct, open_direct},
    sizes::{GIB, KIB, MIB},
    stats::{ClassRow, ClassStats, Stats},
};
pub use cuda::{
    driver::{MemoryKind, PointerInfo, context, pointer_info},
    flight::{Buffer, CopyRange, InFlight, Loan, Pitched, WorkResult},
    order::{DeviceSpan, borrow_stream},
};
pub use heap::{central::ChunkEvent, source::Source};
#[cfg(feature = "safetensors")]
pub use jobs::checkpoint;
#[cfg(target_os = "linux")]
pub use jobs::ipc;
pub use jobs::{
    graph::{Capture, CapturedView, DeviceKey, Graph, HostKey},
    loader::{Batch, Draft, Loader, LoaderBuilder, Parts},
    packed::Packed,
    packing::{Packer, Part},
    paged::{Page, PageGuard, PagedCache, Transfer},
    staging::RawCopy,
};
pub use pools::{
    device::{
        DeviceBuilder, DeviceLease, DevicePool, DeviceView, DeviceViewMut, KernelArg, PendingSlice,
    },
    foreign::RawBlocks,
    host::{Builder, Config, Lease, LeaseBox, Pool, SharedLease, Writer},
    registered::{ReadOnly, ReadWrite, RegisterFlags, Registered},
};
#[doc(hidden)]
pub use {base::os::memory::available_memory, cuda::driver::Mirror};
#[cfg(feature = "__audit")]
#[doc(hidden)]
pub use {
    base::{os::cores::assume_cores, stats::Audit},
    heap::bare::{BareBlock, BareHeap},
};
