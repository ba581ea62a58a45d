//! Memory as blocks, with no element type and no leases. It uses `base` and `cuda`.
//!
//! From the bottom up: [`carve`] cuts chunks into blocks without touching them, [`source`] supplies the
//! chunks, and [`central`] puts one heap, its limit and its queue of waiters under one lock.

#[cfg(feature = "__audit")]
#[expect(missing_docs, missing_debug_implementations)]
pub(crate) mod bare;
pub(crate) mod carve;
pub(crate) mod central;
pub(crate) mod source;
