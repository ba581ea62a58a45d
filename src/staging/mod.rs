//! Whole jobs, built on leases: copies of ordinary memory, files, and packed batches.

mod file;
mod file_io;
mod packed;
mod pieces;
mod ring;
mod slices;
mod workers;

#[cfg(feature = "safetensors")]
pub(crate) use file_io::Named;
pub use packed::{Packer, Part};
