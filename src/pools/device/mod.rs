//! The device pool: stream-ordered leases over the same central pool as the host's.
//!
//! Order comes from events alone. Every use of a lease records a *fence*, and first waits for the
//! fences of conflicting uses on other streams. A block keeps its fences when it is dropped, and
//! the next lease of those bytes inherits them. Which block goes to which stream is thus only a
//! matter of speed.

#[cfg(feature = "ndarray")]
mod array;
mod builder;
mod chunks;
mod claim;
mod handoff;
mod kernel;
mod lease;
mod lease_fences;
mod pool;
#[cfg(all(test, any(target_os = "linux", windows)))]
mod tests;
mod tier;
mod uses;
mod view;

pub use builder::DeviceBuilder;
pub use handoff::PendingSlice;
pub(crate) use handoff::allocate_bytes;
#[cfg(feature = "safetensors")]
pub(crate) use handoff::retype;
pub use kernel::KernelArg;
pub use lease::DeviceLease;
pub use pool::DevicePool;
pub use view::{DeviceView, DeviceViewMut};

type Core = crate::heap::central::Central<tier::Device>;

/// What CUDA's own allocators align to, and so what libraries expect.
pub(crate) const ALIGN: usize = 256;
