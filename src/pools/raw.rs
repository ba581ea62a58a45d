//! The leases that `into_raw` has turned into bare pointers, so that `from_raw` needs only the
//! pointer and can refuse a wrong one.

use std::{collections::BTreeMap, sync::OnceLock};

use parking_lot::Mutex;

use crate::base::{
    error::{Error, Result},
    os::fork::Process,
};

/// Enough that a C library's threads seldom meet.
const SHARDS: usize = 61;

pub(crate) struct RawTable<V> {
    shards: [Mutex<BTreeMap<usize, V>>; SHARDS],
    process: OnceLock<Process>,
}

impl<V> RawTable<V> {
    pub(crate) const fn new() -> Self {
        RawTable {
            shards: [const { Mutex::new(BTreeMap::new()) }; SHARDS],
            process: OnceLock::new(),
        }
    }

    pub(crate) fn insert(&self, address: usize, value: V) {
        match self.shard(address) {
            Ok(shard) => _ = shard.lock().insert(address, value),
            Err(_) => std::mem::forget(value),
        }
    }

    /// Takes the entry out, unless `accept` refuses it.
    pub(crate) fn remove(
        &self,
        address: usize,
        accept: impl FnOnce(&V) -> Result<()>,
    ) -> Result<V> {
        let mut shard = self.shard(address)?.lock();
        shard.get(&address).map(accept).transpose()?;
        shard.remove(&address).ok_or(Error::UnknownPointer { address })
    }

    fn shard(&self, address: usize) -> Result<&Mutex<BTreeMap<usize, V>>> {
        self.process.get_or_init(Process::current).check()?;
        Ok(&self.shards[address % SHARDS])
    }
}
