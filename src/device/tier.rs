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
    chunks::Pending,
    fence::Recorder,
    uses::{Retired, Uses},
};
use crate::{
    ClassStats, PoolKind, Stats,
    carve::{Block, Class},
    central::{CLOSED, Tier},
    driver::{StreamId, stream},
};

/// Streams share this many locks. Ids count up, so streams made together never share one.
pub(super) const SHARDS: usize = 67;
/// A stream takes a fresh block sooner than wait for another stream, until it has this many of a
/// class in other streams' use. That is enough to overlap an upload, a kernel and a download,
/// and it bounds the memory of a loop that runs far ahead of the GPU.
const OVERLAP: usize = 3;

/// A shard keeps this many bins without asking whether their streams still exist.
const FEW_BINS: usize = 4;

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
pub(super) struct Idle {
    pub(super) block: Block,
    /// Boxed, because moving all of it at each lease and drop would slow them.
    pub(super) uses: Box<Uses>,
}

struct Bin {
    stream: Lifetime,
    /// Used only on their own stream, which can have them again at once.
    ready: Vec<Idle>,
    /// Used on other streams too, oldest first.
    strayed: VecDeque<Idle>,
}

/// Bins by their stream's key and their class.
type Bins = BTreeMap<(u64, Class), Bin>;

#[derive(Default)]
pub(super) struct Shard {
    bins: Bins,
    /// How many bins the last eviction left. The next waits for twice as many, so that each new
    /// bin pays for a constant share of it.
    kept: usize,
    cached: usize,
    hits: u64,
    pub(super) rounding: usize,
}

pub(super) struct Device {
    ordinal: u32,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    /// Held while blocks are between the shards and the heap, so that none is overlooked.
    sweeping: Mutex<()>,
    /// The source owns these, so that they go when the pool is torn down.
    pending: Weak<Pending>,
    recorder: Weak<Recorder>,
    pub(super) captured: Mutex<Vec<Idle>>,
}

impl Device {
    pub(super) fn new(pending: &Arc<Pending>, recorder: &Arc<Recorder>) -> Device {
        Device {
            ordinal: recorder.context.ordinal() as u32,
            shards: std::array::from_fn(|_| CachePadded::default()),
            sweeping: Mutex::default(),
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
    pub(super) fn take(&mut self, stream: StreamId, class: Class) -> Option<Idle> {
        let bin = self.bins.get_mut(&(stream.key, class))?;
        let idle = bin.ready.pop().or_else(|| {
            let plenty = bin.strayed.len() >= OVERLAP;
            let mut idle =
                bin.strayed.pop_front_if(|idle| idle.uses.is_ready_for(stream) || plenty)?;
            idle.uses.bequeath(stream);
            Some(idle)
        })?;
        self.cached -= class.size();
        self.hits += 1;
        Some(idle)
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
            core.sweep(None);
        }
    }
}

impl Core {
    /// Caches a block for the stream it was leased on. It is handed back if it is retired, or if
    /// requests are queued: whoever closes the gate locks each shard afterwards, so sees the rest.
    #[inline]
    pub(super) fn cache(
        &self,
        shard: &mut Shard,
        home: StreamId,
        lifetime: impl FnOnce() -> Lifetime,
        idle: Idle,
    ) -> Option<Idle> {
        if idle.uses.retired.is_some() || self.gate.load(Relaxed) & CLOSED != 0 {
            return Some(idle);
        }
        shard.cached += idle.block.size();
        let bin = shard.bins.entry((home.key, idle.block.class)).or_insert_with(|| Bin {
            stream: lifetime(),
            ready: Vec::new(),
            strayed: VecDeque::new(),
        });
        if idle.uses.strayed_from(home) {
            bin.strayed.push_back(idle)
        } else {
            bin.ready.push(idle)
        }
        None
    }

    /// Moves cached blocks to the heap: all, or those that `stream` could use without waiting.
    pub(super) fn sweep(&self, stream: Option<StreamId>) {
        let Some(recorder) = self.tier.recorder.upgrade() else { return };
        let (sweeping, mut leaving) = (self.tier.sweeping.lock(), Vec::new());
        for shard in &self.tier.shards {
            let bins = {
                let mut shard = shard.lock();
                (shard.cached, shard.kept) = (0, 0);
                mem::take(&mut shard.bins)
            };
            self.empty(bins, shard, stream, &recorder, &mut leaving);
        }
        self.uncache(leaving, Some(sweeping));
    }

    /// Moves the blocks of streams that have ended to the heap, if the shard of `stream` has many
    /// bins. A program that makes a stream for each request would otherwise fill the pool with
    /// blocks that no one asks for. Those that `stream` would have to wait for stay.
    pub(super) fn evict_ended(&self, stream: StreamId) {
        let shard = &self.tier.shards[shard_of(stream)];
        let is_crowded = |shard: &Shard| shard.bins.len() > FEW_BINS.max(2 * shard.kept);
        if !is_crowded(&shard.lock()) {
            return;
        }
        let Some(recorder) = self.tier.recorder.upgrade() else { return };
        let (sweeping, mut leaving) = (self.tier.sweeping.lock(), Vec::new());
        let ended: Bins = {
            let mut shard = shard.lock();
            let ended: Bins =
                shard.bins.extract_if(.., |_, bin| bin.stream.strong_count() == 0).collect();
            for ((_, class), bin) in &ended {
                shard.cached -= class.size() * (bin.ready.len() + bin.strayed.len());
            }
            ended
        };
        self.empty(ended, shard, Some(stream), &recorder, &mut leaving);
        let mut shard = shard.lock();
        shard.kept = shard.bins.len();
        drop(shard);
        self.uncache(leaving, Some(sweeping));
    }

    /// Adds the blocks of bins taken from `shard` to `leaving`, but puts back those that `stream`
    /// would have to wait for.
    fn empty(
        &self,
        bins: Bins,
        shard: &Mutex<Shard>,
        stream: Option<StreamId>,
        recorder: &Arc<Recorder>,
        leaving: &mut Vec<Idle>,
    ) {
        for ((key, _), bin) in bins {
            for mut idle in bin.ready.into_iter().chain(bin.strayed) {
                idle.uses.seal(recorder);
                leaving.extend(match stream {
                    Some(stream) if !idle.uses.is_ready_for(stream) => {
                        let home = StreamId { key, ..stream };
                        self.cache(&mut shard.lock(), home, || bin.stream.clone(), idle)
                    }
                    _ => Some(idle),
                });
            }
        }
    }

    /// Gives blocks to the heap, with their fences, or writes them off.
    #[cold]
    pub(super) fn uncache(&self, blocks: Vec<Idle>, sweeping: Option<MutexGuard<'_, ()>>) {
        let (Some(pending), Some(recorder)) =
            (self.tier.pending.upgrade(), self.tier.recorder.upgrade())
        else {
            return;
        };
        // Held until they are written off, which releasing them undoes.
        let mut captured = None;
        let prepare = |mut idle: Idle| {
            idle.uses.seal(&recorder);
            let (block, retired) = (idle.block, idle.uses.retired);
            match retired {
                None => pending.insert(block.range(), idle.uses.fences().cloned().collect()),
                Some(Retired::Captured) => {
                    captured.get_or_insert_with(|| self.tier.captured.lock()).push(idle)
                }
                Some(Retired::Lost(fault)) => {
                    tracing::error!(?fault, bytes = block.size(), "a device block is written off");
                }
            }
            (block, retired)
        };
        let blocks: Vec<_> = blocks.into_iter().map(prepare).collect();
        let mut state = self.lock();
        drop((sweeping, captured));
        for (block, retired) in blocks {
            match retired {
                None => state.give(block),
                Some(Retired::Captured) => state.write_off(block, None),
                Some(Retired::Lost(fault)) => state.write_off(block, fault),
            }
        }
    }

    /// The work that a block fresh from the heap must wait for.
    pub(super) fn inherit(&self, block: Block) -> Idle {
        let pending = self.tier.pending.upgrade().expect("a pool that leases has its source");
        let mut fences = pending.remove(block.range());
        fences.retain(|fence| !fence.is_done());
        Idle { block, uses: Box::new(Uses::after(fences)) }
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
    pub(super) fn audit(&self) -> crate::Audit {
        let mut cached = Vec::new();
        for shard in self.tier.shards.iter().map(|shard| shard.lock()) {
            let blocks = shard.bins.values().flat_map(|bin| bin.ready.iter().chain(&bin.strayed));
            cached.extend(blocks.map(|idle| idle.block));
        }
        self.lock().audit(cached.into_iter())
    }

    pub(super) fn class_stats(&self) -> ClassStats {
        let mut cached = BTreeMap::new();
        for shard in self.tier.shards.iter().map(|shard| shard.lock()) {
            for (&(_, class), bin) in &shard.bins {
                *cached.entry(class).or_insert(0) += bin.ready.len() + bin.strayed.len();
            }
        }
        self.lock().class_stats(|class| cached.get(&class).copied().unwrap_or(0))
    }
}
