//! Copies of ordinary memory and of files, through a few leases.

mod file;
mod file_io;
#[cfg(feature = "safetensors")]
mod joined;
#[cfg(feature = "safetensors")]
mod on_host;
mod pieces;
mod raw;
mod ring;
mod slices;

pub use raw::RawCopy;
#[cfg(feature = "safetensors")]
pub(crate) use {file_io::Named, on_host::read_each};
