//! Whole jobs that are built on leases. They use any layer below, but never `cuda::driver`.

#[cfg(feature = "safetensors")]
pub mod checkpoint;
pub(crate) mod graph;
#[cfg(target_os = "linux")]
pub mod ipc;
pub(crate) mod loader;
pub(crate) mod packed;
pub(crate) mod packing;
pub(crate) mod paged;
pub(crate) mod staging;
