//! What the host pool adds to the central pool: its state, its figures and its end.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use crossbeam::utils::CachePadded;
use cudarc::driver::CudaContext;

use super::{
    Core, TablePool,
    cache::{self, Counters, Depot, Policy, RecentIndex, SharedCache, ThreadCache},
    dropped::{self, Dropped, Inbox},
};
use crate::base::{
    error::PoolKind,
    os::backoff::Backoff,
    stats::{ClassStats, Stats},
    sync::Mutex,
};
use crate::cuda::{
    flight::Tables,
    order::{Events, Queues},
};
use crate::heap::{
    carve::Block,
    central::{Guard, Tier},
    source::{Hygiene, Source},
};

pub(super) struct Host {
    pub(super) recent: RecentIndex,
    pub(super) hygiene: Hygiene,
    /// The source and its device, unless the pool is unpinned.
    pub(super) origin: Option<(Source, i32)>,
    /// The source keeps this alive.
    pub(super) context: Weak<CudaContext>,
    /// Whether kernels see the memory at the addresses that the host does.
    pub(super) is_mapped: bool,
    /// `None` if copies may not use the kernel.
    pub(super) tables: Option<TablePool>,
    torn_down: AtomicBool,
    pub(super) depot: Depot,
    /// The figures of threads that have no cache, or have ended.
    pub(super) counters: CachePadded<Counters>,
    pub(super) events: CachePadded<Events>,
    /// Held while the driver is asked, which is why drops go to [`Locked::inbox`] instead.
    pub(super) copies: Mutex<Queues<Dropped>>,
}

#[derive(Default)]
pub(super) struct Locked {
    pub(super) caches: slab::Slab<Arc<SharedCache>>,
    pub(super) inbox: Inbox,
    /// The pool's hold on itself, which stands in for a reference count in every lease.
    pub(super) keep_alive: Option<Arc<Core>>,
    /// Whether every `Pool` handle is gone.
    closed: bool,
}

impl Host {
    pub(super) fn new(
        limit: usize,
        hygiene: Hygiene,
        pinned: Option<(Source, &Arc<CudaContext>)>,
        copy_kernel: bool,
    ) -> Host {
        let is_mapped = pinned.is_some_and(|(source, context)| source.is_mapped(context));
        let tables = pinned.filter(|_| is_mapped && copy_kernel);
        Host {
            recent: RecentIndex::next(),
            hygiene,
            origin: pinned.map(|(source, context)| (source, context.cu_device())),
            context: pinned.map_or_else(Weak::new, |(_, context)| Arc::downgrade(context)),
            is_mapped,
            tables: tables.and_then(|(source, context)| TablePool::new(context, source)),
            torn_down: AtomicBool::new(false),
            depot: Depot::new(Policy::new(limit)),
            counters: CachePadded::default(),
            events: CachePadded::default(),
            copies: Mutex::default(),
        }
    }

    /// One of the figures, over all threads.
    fn sum(&self, locked: &Locked, figure: fn(&Counters) -> &AtomicUsize) -> usize {
        let all = locked.caches.iter().map(|(_, cache)| &cache.counters).chain([&*self.counters]);
        let sum =
            all.fold(0_usize, |sum, counters| sum.wrapping_add(figure(counters).load(Relaxed)));
        // While threads run, a subtraction can be seen before its addition.
        sum.cast_signed().max(0).cast_unsigned()
    }

    /// Bytes in the thread caches and the depot.
    pub(super) fn cached(&self, locked: &Locked) -> usize {
        let caches = locked.caches.iter().map(|(_, cache)| cache.bytes.load(Relaxed));
        caches.sum::<usize>() + self.depot.bytes()
    }

    pub(super) fn is_torn_down(&self) -> bool {
        self.torn_down.load(Relaxed)
    }
}

impl Tier for Host {
    type Locked = Locked;

    fn kind(&self) -> PoolKind {
        PoolKind::Host
    }

    fn hygiene(&self) -> Option<Hygiene> {
        Some(self.hygiene)
    }

    fn reclaim(&self, locked: &Locked, mut give: impl FnMut(Block)) {
        // SAFETY: `locked` is under the central lock, and caches have just been disabled.
        unsafe { cache::visit_all(&locked.caches, |cache| cache.drain(&mut give)) };
        self.depot.drain(give);
    }

    fn held_in_flight(&self, locked: &Locked) -> usize {
        self.sum(locked, |counters| &counters.in_flight)
    }

    fn collect(core: &Core, _: bool) {
        core.collect(true);
    }
}

impl Core {
    /// Adds to one of the figures, from any thread.
    #[inline]
    pub(super) fn count(&self, figure: impl Fn(&Counters) -> &AtomicUsize, amount: usize) {
        let counted = self.with_cache(|cache| {
            cache::bump(figure(cache.counters()), amount);
            Some(())
        });
        if counted.is_none() {
            figure(&self.tier.counters).fetch_add(amount, Relaxed);
        }
    }

    /// Frees the blocks of dropped copies that have ended. Unless `exact`, a few may stay.
    pub(super) fn collect(&self, exact: bool) {
        if !self.lock().has_dropped_copies() {
            return;
        }
        let mut copies = self.tier.copies.lock();
        let new = self.with_tier_state(|locked| locked.inbox.take());
        let (ended, markers) = dropped::take_ended(&mut copies, new, exact);
        for (block, _) in ended.iter().filter(|(_, result)| result.is_ok()) {
            // SAFETY: the block's last copy has ended, and its lease is gone.
            unsafe { self.tier.hygiene.returned(block.range()) };
        }
        // Dropping the markers lets go of their streams, which may call the driver.
        let events: Vec<_> = markers.into_iter().map(|marker| marker.event).collect();
        self.tier.events.give(events);

        // Locked before the queues are let go, so the next collector finds these blocks free.
        let mut state = self.lock();
        state.tier.inbox.streams = copies.streams();
        drop(copies);
        ended.iter().for_each(|&(block, result)| state.copy_ended(block, result));
        drop(state);
        for (block, fault) in ended.iter().filter_map(|(block, r)| Some((block, r.err()?))) {
            tracing::error!(%fault, bytes = block.size(), "a dropped copy's block is written off");
        }
    }

    /// Called when the last `Pool` handle drops.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.tier.closed = true;
        self.disable_caches_for_good(&mut state);
        self.unlock_and_maybe_end(state);
    }

    /// Unlocks after an owner has given up its hold, and ends the pool if that was the last.
    /// The caller must keep this struct alive by other means.
    pub(super) fn unlock_and_maybe_end(&self, mut state: Guard<'_, Host>) {
        let is_last = state.tier.closed && state.held() == 0;
        let last = if is_last { state.tier.keep_alive.take() } else { None };
        drop(state);
        if last.is_some() {
            let backoff = Backoff::new();
            self.collect(true);
            while self.lock().has_dropped_copies() {
                backoff.pause();
                self.collect(true);
            }
            self.tier.events.clear();
            self.tier.tables.iter().for_each(TablePool::close);
            self.tear_down();
            self.tier.torn_down.store(true, Relaxed);
        }
    }

    pub(super) fn stats(&self) -> Stats {
        self.collect(true);
        let bounce_buffers = self.tier.tables.as_ref().map_or(0, |tables| tables.bounces().bytes());
        let state = self.lock();
        let (tier, locked) = (&self.tier, &state.tier);
        Stats {
            bounce_buffers,
            cache_hits: tier.sum(locked, |counters| &counters.hits) as u64,
            rounding: tier.sum(locked, |counters| &counters.rounding),
            ..state.stats(tier.cached(locked), tier.held_in_flight(locked))
        }
    }

    pub(super) fn class_stats(&self) -> ClassStats {
        self.collect(true);
        let (state, mut cached) = (self.lock(), std::collections::BTreeMap::new());
        self.visit_cached(&state, |block| *cached.entry(block.class).or_insert(0) += 1);
        state.class_stats(|class| cached.get(&class).copied().unwrap_or(0))
    }

    #[cfg(feature = "__audit")]
    pub(super) fn audit(&self) -> crate::base::stats::Audit {
        let (state, mut cached) = (self.lock(), Vec::new());
        self.visit_cached(&state, |block| cached.push(block));
        state.audit(cached.into_iter())
    }

    /// Shows `visit` every cached block, and leaves each where it is.
    fn visit_cached(&self, state: &Guard<'_, Host>, mut visit: impl FnMut(Block)) {
        self.pause_caches(state, || {
            let each = |cache: &mut ThreadCache| cache.blocks().for_each(&mut visit);
            // SAFETY: the state is locked, and `pause_caches` keeps caches disabled.
            unsafe { cache::visit_all(&state.tier.caches, each) };
            self.tier.depot.visit(visit);
        });
    }
}
