//! What the host pool adds to the central pool: its state, its figures and its end.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use crossbeam::utils::CachePadded;

use super::{
    Core,
    cache::{self, Cache, Tally},
    depot::Depot,
    dropped::{Dropped, Inbox},
    shelf,
};
use crate::{
    ClassStats, Source, Stats,
    central::{Guard, State, Tier},
    flight::{Events, Queues},
    os::backoff::Backoff,
    source::Hygiene,
    sync::Mutex,
};

pub(super) struct Host {
    pub(super) hygiene: Hygiene,
    /// The source and its device, unless the pool is unpinned.
    pub(super) origin: Option<(Source, i32)>,
    torn_down: AtomicBool,
    pub(super) depot: Depot,
    /// The figures of threads that have no cache, or have ended.
    pub(super) tally: CachePadded<Tally>,
    pub(super) events: CachePadded<Events>,
    /// Held while the driver is asked, which is why drops go to [`Locked::inbox`] instead.
    pub(super) copies: Mutex<Queues<Dropped>>,
}

#[derive(Default)]
pub(super) struct Locked {
    pub(super) caches: slab::Slab<Arc<Cache>>,
    pub(super) inbox: Inbox,
    /// The pool's hold on itself, which stands in for a reference count in every lease.
    pub(super) keep_alive: Option<Arc<Core>>,
    /// Whether every `Pool` handle is gone.
    closed: bool,
}

impl Host {
    pub(super) fn new(limit: usize, hygiene: Hygiene, origin: Option<(Source, i32)>) -> Host {
        Host {
            hygiene,
            origin,
            torn_down: AtomicBool::new(false),
            depot: Depot::new(shelf::bound(limit)),
            tally: CachePadded::default(),
            events: CachePadded::default(),
            copies: Mutex::default(),
        }
    }

    pub(super) fn is_torn_down(&self) -> bool {
        self.torn_down.load(Relaxed)
    }
}

impl Tier for Host {
    type Locked = Locked;

    fn reclaim(core: &Core, state: &mut State<Host>) {
        let State { heap, local, .. } = state;
        let empty = |shelf: &mut shelf::Shelf| {
            shelf.drain(|block| heap.give(block));
            shelf.credit.shortage();
        };
        // SAFETY: the state is the locked one, and the gate has just closed.
        unsafe { cache::visit_all(&local.caches, empty) };
        core.tier.depot.drain(|block| heap.give(block));
    }

    fn collect(core: &Core, _: bool) {
        core.collect(true);
    }
}

impl Core {
    /// Adds to one of the figures, from any thread.
    #[inline]
    pub(super) fn count(&self, figure: impl Fn(&Tally) -> &AtomicUsize, amount: usize) {
        match cache::Own::find(self) {
            Some(own) => cache::bump(figure(&own.cache().tally), amount),
            None => _ = figure(&self.tier.tally).fetch_add(amount, Relaxed),
        }
    }

    /// Called when the last `Pool` handle drops.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.local.closed = true;
        self.stop_caching(&mut state);
        self.let_go(state);
    }

    /// Unlocks after an owner has given up its hold, and ends the pool if that was the last.
    /// The caller must keep this struct alive by other means.
    pub(super) fn let_go(&self, mut state: Guard<'_, Host>) {
        let held = state.heap.taken() - state.dropped - state.stats.written_off;
        let last =
            if state.local.closed && held == 0 { state.local.keep_alive.take() } else { None };
        self.settle(state);
        if last.is_some() {
            let backoff = Backoff::new();
            self.collect(true);
            while self.lock().dropped > 0 {
                backoff.pause();
                self.collect(true);
            }
            self.tier.events.clear();
            self.tear_down();
            self.tier.torn_down.store(true, Relaxed);
        }
    }

    pub(super) fn stats(&self) -> Stats {
        self.collect(true);
        let state = self.lock();
        let caches = || state.local.caches.iter().map(|(_, cache)| cache);
        let sum = |figure: fn(&Tally) -> &AtomicUsize| {
            let tallies = caches().map(|cache| &cache.tally).chain([&*self.tier.tally]);
            let sum =
                tallies.fold(0_usize, |sum, tally| sum.wrapping_add(figure(tally).load(Relaxed)));
            // Read on the move, a subtraction can be seen without its addition.
            sum.cast_signed().max(0).cast_unsigned()
        };
        let cached = caches().map(|cache| cache.bytes.load(Relaxed)).sum::<usize>();
        Stats {
            cache_hits: sum(|tally| &tally.hits) as u64,
            rounding: sum(|tally| &tally.rounding),
            ..state.stats(cached + self.tier.depot.bytes(), sum(|tally| &tally.flying))
        }
    }

    pub(super) fn class_stats(&self) -> ClassStats {
        self.collect(true);
        let state = self.lock();
        let mut cached = state.heap.census();
        cached.iter_mut().for_each(|(&class, count)| *count = self.tier.depot.count(class));
        self.pause(&state, || {
            let count = |shelf: &mut shelf::Shelf| {
                cached.iter_mut().for_each(|(&class, count)| *count += shelf.count(class));
            };
            // SAFETY: the state is locked, and `pause` keeps the gate closed.
            unsafe { cache::visit_all(&state.local.caches, count) };
        });
        state.class_stats(|class| cached[&class])
    }
}
