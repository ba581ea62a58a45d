//! Whole jobs, built on leases: copies of ordinary memory, files, and packed batches.

mod file;
mod packed;
mod ring;
mod slices;
mod workers;

pub use packed::{Packer, Part};
