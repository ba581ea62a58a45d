//! What every layer needs: the error, the statistics, locks, the packed form, and all calls to the operating system.
//!
//! It knows nothing of CUDA, and uses no other layer.

pub(crate) mod codec;
pub(crate) mod error;
#[cfg_attr(pinpool_loom, expect(dead_code))]
pub(crate) mod lock;
pub(crate) mod os;
pub(crate) mod sizes;
pub(crate) mod stats;
pub(crate) mod streaming;
pub(crate) mod sync;
pub(crate) mod wait;
