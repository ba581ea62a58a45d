//! What the pool needs from the operating system. Every platform difference is in here.

pub(crate) mod backoff;
#[cfg(not(pinpool_loom))]
pub(crate) mod barrier;
pub(crate) mod children;
pub(crate) mod cores;
pub(crate) mod crew;
#[cfg(feature = "safetensors")]
pub(crate) mod durable;
#[cfg(target_os = "linux")]
pub(crate) mod exit;
pub(crate) mod file;
pub(crate) mod fork;
pub(crate) mod memory;
pub(crate) mod numa;
pub(crate) mod page_cache;
#[cfg(target_os = "linux")]
pub(crate) mod socket;
#[cfg(feature = "safetensors")]
pub(crate) mod stamp;
pub(crate) mod threads;
#[cfg(feature = "safetensors")]
pub(crate) mod uninherited;
pub(crate) mod wake;
#[cfg(windows)]
mod windows;
