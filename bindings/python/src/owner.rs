//! The list of this process's pools, each with what it is for.

use std::{
    process,
    sync::{Arc, Weak, atomic::AtomicBool},
};

use parking_lot::Mutex;
use pinpool::Pool;

/// It stays listed for as long as anything has a block of it.
pub struct Listed {
    pub pool: Pool,
    pub purpose: String,
    pub is_pinned: AtomicBool,
    /// Whether PyTorch's own pinned cache would hold this memory, so that emptying that empties this.
    pub is_cache: bool,
}

/// Each has the process that made it, since a forked child inherits the list.
static POOLS: Mutex<Vec<(u32, Weak<Listed>)>> = Mutex::new(Vec::new());

pub fn list(pool: Pool, purpose: &str, is_pinned: bool, is_cache: bool) -> Arc<Listed> {
    let listed =
        Arc::new(Listed { pool, purpose: purpose.into(), is_pinned: is_pinned.into(), is_cache });
    let mut pools = POOLS.lock();
    pools.retain(|(_, pool)| pool.strong_count() > 0);
    pools.push((process::id(), Arc::downgrade(&listed)));
    listed
}

pub fn all() -> Vec<Arc<Listed>> {
    let pools = POOLS.lock();
    pools
        .iter()
        .filter(|(maker, _)| *maker == process::id())
        .filter_map(|(_, pool)| pool.upgrade())
        .collect()
}
