//! Owners of memory that users hold: leases of the host and of the device, the caller's own memory
//! pinned in place, and blocks that other languages hold by address. It uses `base`, `cuda` and `heap`.

pub(crate) mod device;
pub(crate) mod foreign;
pub(crate) mod host;
mod raw;
pub(crate) mod registered;
