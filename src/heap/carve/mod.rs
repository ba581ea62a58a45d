//! Carving chunks into blocks: safe code over addresses and ids that never touches the memory.
//!
//! - A **chunk** is one range from a source.
//! - A **run** is a range of whole pages in a chunk. Runs split and merge.
//! - A **slab** is a run cut into equal slots.
//! - A **block** is what a lease holds: one run, or one slot.

#![forbid(unsafe_code)]

mod class;
mod fit;
mod growth;
mod heap;
mod pieces;
mod place;
mod policy;
mod runs;
mod slabs;
#[cfg(test)]
mod tests;
#[cfg(any(test, feature = "__audit"))]
mod walk;

pub(crate) use class::Class;
pub(crate) use growth::{Addition, Layout};
pub(crate) use heap::{Block, Heap, Leaving};
pub(crate) use pieces::Pieces;
pub(crate) use place::Place;
pub(crate) use policy::{SMALL_REQUEST, least_step};

/// The unit of runs, and the alignment that `O_DIRECT` needs. The system's own pages can be larger, so
/// calls that take whole pages go by `memory::page_size`.
pub(crate) const PAGE: usize = 4096;
