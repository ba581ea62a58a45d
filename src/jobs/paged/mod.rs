//! A paged KV cache, ordered by page rather than by buffer.
//!
//! Each page keeps the fences of its own uses. One piece of work records one event, which all of its
//! pages share, so work on some pages never waits for work on others.

mod cache;
mod guard;
mod layers;
mod order;
mod transfer;

pub use cache::{Page, PagedCache};
pub use guard::PageGuard;
pub(crate) use layers::Layers;
pub use transfer::Transfer;
