//! The only raw CUDA calls.
//!
//! cudarc's `sys` changes with its version feature and panics on a missing symbol, so the pool
//! looks up what it calls by itself. Each signature and constant here is from `cuda.h`.

mod api;
mod code;
mod context;
pub(crate) mod copy;
mod current;
mod event;
mod fault;
pub(crate) mod graph;
pub(crate) mod kernel;
pub(crate) mod memory;
mod mirror;
pub(crate) mod packed;
mod pointer;
pub(crate) mod stream;
mod sys;
pub(crate) mod vmm;

pub(crate) use api::check_process;
pub use context::context;
pub(crate) use context::{Attribute, attribute, nearest_numa_node, same_context};
pub(crate) use current::{RestoreContextOnDrop, Scope, keeping_current};
pub(crate) use event::{Event, EventRef};
pub use mirror::Mirror;
pub use pointer::{MemoryKind, PointerInfo, pointer_info};
pub(crate) use stream::{StreamId, StreamRef, StreamState};
pub(crate) use sys::{Fault, STREAM_PER_THREAD};
