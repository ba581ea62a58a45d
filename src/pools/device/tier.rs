//! What the device pool adds to the central pool: a cache of dropped blocks for each stream.

#![forbid(unsafe_code)]

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
};

use crossbeam::utils::CachePadded;
use cudarc::driver::CudaStream;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Core,
    chunks::FreeFences,
    uses::{Retired, Uses},
};
use crate::base::{
    error::PoolKind,
    stats::{ClassStats, Stats},
};
use crate::cuda::{
    driver::{StreamId, stream},
    order::Recorder,
};
use crate::heap::{
    carve::{Block, Class},
    central::{CACHES_DISABLED, Tier},
};

/// Streams share this many locks. Ids count up, so streams made together never share one.
pub(super) const SHARDS: usize = 67;
/// A stream takes a fresh block rather than wait for one that another stream is still using, until
/// this many of its blocks of that class are in such use. That is enough to overlap an upload, a
/// kernel and a download, and it bounds the memory of a loop that runs far ahead of the GPU.
const OVERLAP: usize = 3;

/// A shard keeps this many lists without asking whether their streams still exist.
const FEW_LISTS: usize = 4;

/// Something that ends about when a stream does. It only guides the cache, and may be wrong.
type Lifetime = Weak<dyn Any + Send + Sync>;

#[cold]
pub(super) fn lifetime_of(stream: &Arc<CudaStream>) -> Lifetime {
    thread_local!(static THREAD: Arc<()> = Arc::new(()));
    match stream::is_per_thread(stream) {
        true => THREAD.try_with(Arc::downgrade).unwrap_or_default(),
        false => Arc::<CudaStream>::downgrade(stream),
    }
}

pub(super) fn shard_of(stream: StreamId) -> usize {
    (stream.key % SHARDS as u64) as usize
}

/// A block that no lease holds, with the work that may still be using it.
pub(super) struct DeviceBlock {
    pub(super) block: Block,
    /// Boxed, because moving all of it at each lease and drop would slow them.
    pub(super) uses: Box<Uses>,
}

struct BlockList {
    stream: Lifetime,
    /// Used only on their own stream, which can have them again at once.
    ready: Vec<DeviceBlock>,
    /// Used on other streams too, oldest first.
    used_elsewhere: VecDeque<DeviceBlock>,
}

/// Lists by their stream's key and their class.
type Lists = BTreeMap<(u64, Class), BlockList>;

#[derive(Default)]
pub(super) struct Shard {
    lists: Lists,
    /// How many lists the last eviction left. The next eviction comes when there are twice as many,
    /// which keeps the average cost of adding a list constant.
    after_pruning: usize,
    cached: usize,
    hits: u64,
    pub(super) rounding: usize,
}

pub(super) struct Device {
    ordinal: u32,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    /// Held while blocks are between the shards and the heap, so that none is overlooked.
    flushing: Mutex<()>,
    /// The source owns these, so that they go when the pool is torn down.
    pending: Weak<FreeFences>,
    recorder: Weak<Recorder>,
    pub(super) captured: Mutex<Vec<DeviceBlock>>,
}

impl Device {
    pub(super) fn new(pending: &Arc<FreeFences>, recorder: &Arc<Recorder>) -> Device {
        Device {
            ordinal: recorder.context.ordinal() as u32,
            shards: std::array::from_fn(|_| CachePadded::default()),
            flushing: Mutex::default(),
            pending: Arc::downgrade(pending),
            recorder: Arc::downgrade(recorder),
            captured: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn shard(&self, stream: StreamId) -> MutexGuard<'_, Shard> {
        self.shards[shard_of(stream)].lock()
    }
}

impl Shard {
    #[inline]
    pub(super) fn take(&mut self, stream: StreamId, class: Class) -> Option<DeviceBlock> {
        let list = self.lists.get_mut(&(stream.key, class))?;
        let entry = list.ready.pop().or_else(|| {
            let plenty = list.used_elsewhere.len() >= OVERLAP;
            let mut entry = list
                .used_elsewhere
                .pop_front_if(|entry| entry.uses.is_ready_for(stream) || plenty)?;
            entry.uses.inherit_other_streams(stream);
            Some(entry)
        })?;
        self.cached -= class.size();
        self.hits += 1;
        Some(entry)
    }
}

impl Tier for Device {
    type Locked = ();

    fn kind(&self) -> PoolKind {
        PoolKind::Device(self.ordinal)
    }

    /// Emptying a shard takes driver calls, so it is done here and not in `reclaim`.
    fn collect(core: &Core, short: bool) {
        if short {
            core.flush_caches(None);
        }
    }
}

impl Core {
    /// Caches a block for the stream it was leased on. It returns the block instead if that is
    /// retired, or if caches are disabled. No block is missed, because whoever disables the caches
    /// then locks each shard and empties it.
    #[inline]
    pub(super) fn cache(
        &self,
        shard: &mut Shard,
        home: StreamId,
        lifetime: impl FnOnce() -> Lifetime,
        entry: DeviceBlock,
    ) -> Option<DeviceBlock> {
        if entry.uses.retired.is_some() || self.cache_flags.load(Relaxed) & CACHES_DISABLED != 0 {
            return Some(entry);
        }
        shard.cached += entry.block.size();
        let list = shard.lists.entry((home.key, entry.block.class)).or_insert_with(|| BlockList {
            stream: lifetime(),
            ready: Vec::new(),
            used_elsewhere: VecDeque::new(),
        });
        if entry.uses.was_used_off(home) {
            list.used_elsewhere.push_back(entry)
        } else {
            list.ready.push(entry)
        }
        None
    }

    /// Moves cached blocks to the heap: all, or those that `stream` could use without waiting.
    pub(super) fn flush_caches(&self, stream: Option<StreamId>) {
        let Some(recorder) = self.tier.recorder.upgrade() else { return };
        let (flushing, mut leaving) = (self.tier.flushing.lock(), Vec::new());
        for shard in &self.tier.shards {
            let lists = {
                let mut shard = shard.lock();
                (shard.cached, shard.after_pruning) = (0, 0);
                mem::take(&mut shard.lists)
            };
            self.empty(lists, shard, stream, &recorder, &mut leaving);
        }
        self.uncache(leaving, Some(flushing));
    }

    /// Moves the blocks of streams that have ended to the heap, if the shard of `stream` has many
    /// lists. A program that makes a stream for each request would otherwise fill the pool with
    /// blocks that no one asks for. Those that `stream` would have to wait for stay.
    pub(super) fn evict_ended(&self, stream: StreamId) {
        let shard = &self.tier.shards[shard_of(stream)];
        let is_crowded = |shard: &Shard| shard.lists.len() > FEW_LISTS.max(2 * shard.after_pruning);
        if !is_crowded(&shard.lock()) {
            return;
        }
        let Some(recorder) = self.tier.recorder.upgrade() else { return };
        let (flushing, mut leaving) = (self.tier.flushing.lock(), Vec::new());
        let ended: Lists = {
            let mut shard = shard.lock();
            let ended: Lists =
                shard.lists.extract_if(.., |_, list| list.stream.strong_count() == 0).collect();
            for ((_, class), list) in &ended {
                shard.cached -= class.size() * (list.ready.len() + list.used_elsewhere.len());
            }
            ended
        };
        self.empty(ended, shard, Some(stream), &recorder, &mut leaving);
        let mut shard = shard.lock();
        shard.after_pruning = shard.lists.len();
        drop(shard);
        self.uncache(leaving, Some(flushing));
    }

    /// Adds the blocks of lists taken from `shard` to `leaving`, but puts back those that `stream`
    /// would have to wait for.
    fn empty(
        &self,
        lists: Lists,
        shard: &Mutex<Shard>,
        stream: Option<StreamId>,
        recorder: &Arc<Recorder>,
        leaving: &mut Vec<DeviceBlock>,
    ) {
        for ((key, _), list) in lists {
            for mut entry in list.ready.into_iter().chain(list.used_elsewhere) {
                entry.uses.record_lease_stream(recorder);
                leaving.extend(match stream {
                    Some(stream) if !entry.uses.is_ready_for(stream) => {
                        let home = StreamId { key, ..stream };
                        self.cache(&mut shard.lock(), home, || list.stream.clone(), entry)
                    }
                    _ => Some(entry),
                });
            }
        }
    }

    /// Gives blocks to the heap, with their fences, or writes them off.
    #[cold]
    pub(super) fn uncache(&self, blocks: Vec<DeviceBlock>, flushing: Option<MutexGuard<'_, ()>>) {
        let (Some(pending), Some(recorder)) =
            (self.tier.pending.upgrade(), self.tier.recorder.upgrade())
        else {
            return;
        };
        // This lock is held until the captured blocks count as written off, since
        // `release_captured` subtracts them from that count.
        let mut captured = None;
        let prepare = |mut entry: DeviceBlock| {
            entry.uses.record_lease_stream(&recorder);
            let (block, retired) = (entry.block, entry.uses.retired);
            match retired {
                None => pending.insert(block.range(), entry.uses.fences().cloned().collect()),
                Some(Retired::Captured) => {
                    captured.get_or_insert_with(|| self.tier.captured.lock()).push(entry)
                }
                Some(Retired::Lost(fault)) => {
                    tracing::error!(?fault, bytes = block.size(), "a device block is written off");
                }
            }
            (block, retired)
        };
        let blocks: Vec<_> = blocks.into_iter().map(prepare).collect();
        let mut state = self.lock();
        drop((flushing, captured));
        for (block, retired) in blocks {
            match retired {
                None => state.give(block),
                Some(Retired::Captured) => state.write_off(block, None),
                Some(Retired::Lost(fault)) => state.write_off(block, fault),
            }
        }
    }

    /// The work that a block fresh from the heap must wait for.
    pub(super) fn inherit(&self, block: Block) -> DeviceBlock {
        let pending = self.tier.pending.upgrade().expect("a pool that leases has its source");
        let mut fences = pending.remove(block.range());
        fences.retain(|fence| !fence.is_done());
        DeviceBlock { block, uses: Box::new(Uses::after(fences)) }
    }

    pub(super) fn stats(&self) -> Stats {
        let (mut cached, mut cache_hits, mut rounding) = (0, 0, 0);
        for shard in self.tier.shards.iter().map(|shard| shard.lock()) {
            cached += shard.cached;
            cache_hits += shard.hits;
            rounding += shard.rounding;
        }
        Stats { cache_hits, rounding, ..self.lock().stats(cached, 0) }
    }

    #[cfg(feature = "__audit")]
    pub(super) fn audit(&self) -> crate::base::stats::Audit {
        let mut cached = Vec::new();
        for shard in self.tier.shards.iter().map(|shard| shard.lock()) {
            let blocks =
                shard.lists.values().flat_map(|list| list.ready.iter().chain(&list.used_elsewhere));
            cached.extend(blocks.map(|cached| cached.block));
        }
        self.lock().audit(cached.into_iter())
    }

    pub(super) fn class_stats(&self) -> ClassStats {
        let mut cached = BTreeMap::new();
        for shard in self.tier.shards.iter().map(|shard| shard.lock()) {
            for (&(_, class), list) in &shard.lists {
                *cached.entry(class).or_insert(0) += list.ready.len() + list.used_elsewhere.len();
            }
        }
        self.lock().class_stats(|class| cached.get(&class).copied().unwrap_or(0))
    }
}
