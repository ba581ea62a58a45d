//! The caches between host leases and the central pool.
//!
//! Each thread has a [`ThreadCache`] for each pool, which it uses with no lock. Threads that drop
//! what others lease pass blocks on through the pool's [`Depot`]. `policy.rs` says what is kept.

mod blocks;
mod depot;
mod lists;
mod local;
mod paths;
mod policy;
mod rest;
mod shared;
#[cfg(test)]
mod tests;

pub(super) use blocks::ThreadCache;
pub(super) use depot::Depot;
pub(super) use local::RecentIndex;
pub(super) use policy::Policy;
pub(super) use shared::{Counters, SharedCache, bump, visit_all};
