//! Copies of ordinary memory and of files, through a few leases.

mod file;
mod file_io;
mod pieces;
mod ring;
mod slices;

#[cfg(feature = "safetensors")]
pub(crate) use file_io::Named;
