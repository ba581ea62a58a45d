//! CUDA graphs that own their memory.
//!
//! A graph names its buffers by address, and may be launched at any time. So each buffer moves into
//! the [`Capture`], and then into the [`Graph`], and the caller keeps a key to it. A launch takes the
//! graph by value, which leaves no way to reach the buffers while it runs.

mod capture;
mod keys;
mod launch;
mod view;

pub use capture::Capture;
pub use keys::{DeviceKey, HostKey};
pub use launch::Graph;
pub use view::CapturedView;
