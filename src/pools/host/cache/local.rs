//! How a thread finds its own cache for a pool, and gives it up when the thread ends.

use std::{
    cell::{Cell, RefCell},
    marker::PhantomData,
    mem, ptr,
    sync::{
        Arc, Once,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use super::{Counters, SharedCache, ThreadCache, rest::Rest};
use crate::base::{os::fork, sync::per_thread};
use crate::heap::{carve::Class, central::State};
use crate::pools::host::{Core, tier::Host};

/// A thread can use this many pools in turn at full speed, if they were built one after another.
const RECENT_POOLS: usize = 16;

/// A pool's place in each thread's table of recent pools. Pools that share one push each other out.
#[derive(Clone, Copy)]
pub(crate) struct RecentIndex(u8);

impl RecentIndex {
    pub(crate) fn next() -> RecentIndex {
        static POOLS_BUILT: AtomicU8 = AtomicU8::new(0);
        RecentIndex(POOLS_BUILT.fetch_add(1, Relaxed))
    }

    #[inline(always)]
    fn get(self) -> usize {
        usize::from(self.0) % RECENT_POOLS
    }
}

type Recent = Cell<(*const Core, *const SharedCache)>;

per_thread! {
    /// Shortcuts to some of `ENTRIES`. It has no destructor, so reading it takes only plain loads.
    static RECENT: [Recent; RECENT_POOLS] =
        [const { Cell::new((ptr::null(), ptr::null())) }; RECENT_POOLS];
    static ENTRIES: RefCell<Vec<Entry>> = RefCell::new(Vec::new());
}

/// This also runs in a forked child, so the warm path need not check whether it is in one.
extern "C" fn forget_recent() {
    _ = RECENT.try_with(|all| all.iter().for_each(|one| one.set((ptr::null(), ptr::null()))));
}

/// The calling thread's cache for a pool. It is only ever lent to a closure, and cannot leave it.
#[derive(Clone, Copy)]
pub(in crate::pools::host) struct LocalCache<'a> {
    pub(super) core: &'a Core,
    shared: &'a SharedCache,
    not_send: PhantomData<*const ()>,
}

impl Core {
    /// Runs `access` on this thread's cache, if the thread has used the pool recently.
    #[inline(always)]
    pub(in crate::pools::host) fn with_recent_cache<R>(
        &self,
        access: impl FnOnce(LocalCache<'_>) -> Option<R>,
    ) -> Option<R> {
        // An entry owns its pool's struct, so no other pool can have that address meanwhile.
        let (core, cache) = RECENT.try_with(|all| all[self.tier.recent.get()].get()).ok()?;
        if !ptr::eq(core, self) {
            return None;
        }
        // SAFETY: the two pointers are set and cleared together. The pool's struct owns the cache
        // until this thread ends, which cannot happen inside `access`.
        let shared = unsafe { &*cache };
        access(LocalCache { core: self, shared, not_send: PhantomData })
    }

    /// Runs `access` on this thread's cache, which is made if need be. A thread that is ending has
    /// none, and nor does a forked child.
    #[inline(always)]
    pub(in crate::pools::host) fn with_cache<R>(
        &self,
        access: impl FnOnce(LocalCache<'_>) -> Option<R>,
    ) -> Option<R> {
        if !self.is_recent() {
            self.make_recent();
        }
        self.with_recent_cache(access)
    }

    #[inline(always)]
    pub(super) fn is_recent(&self) -> bool {
        self.with_recent_cache(|_| Some(())).is_some()
    }

    #[inline(never)]
    fn make_recent(&self) {
        if self.process.forked() {
            return;
        }
        let find = |entries: &RefCell<Vec<Entry>>| {
            let mut entries = entries.try_borrow_mut().ok()?;
            if let Some(entry) = entries.iter().find(|entry| ptr::eq(&*entry.core, self)) {
                return Some(Arc::as_ptr(&entry.cache));
            }
            entries.retain(|entry| !entry.core.tier.is_torn_down());
            entries.push(Entry::new(self));
            entries.last().map(|entry| Arc::as_ptr(&entry.cache))
        };
        if let Ok(Some(cache)) = ENTRIES.try_with(find) {
            _ = RECENT.try_with(|all| all[self.tier.recent.get()].set((self, cache)));
        }
    }
}

impl<'a> LocalCache<'a> {
    #[inline(always)]
    pub(in crate::pools::host) fn counters(self) -> &'a Counters {
        &self.shared.counters
    }

    #[inline(always)]
    pub(super) fn rest(self) -> &'a Rest {
        &self.shared.rest
    }

    /// Runs `access` on the blocks, unless caches are disabled. It must not call into the pool.
    #[inline(always)]
    pub(super) fn with_blocks<R>(
        self,
        access: impl FnOnce(&mut ThreadCache) -> Option<R>,
    ) -> Option<R> {
        // SAFETY: this value cannot leave the owner's thread. Only `paths.rs` calls this, and its
        // closures use nothing but the blocks and the depot.
        unsafe { self.shared.try_access(&self.core.cache_flags, access) }
    }

    /// Runs `access` on the blocks and on the pool's locked state, unless caches are disabled.
    #[inline(always)]
    pub(super) fn with_lock<R>(
        self,
        access: impl FnOnce(&mut ThreadCache, &mut State<Host>) -> Option<R>,
    ) -> Option<R> {
        let mut state = self.core.lock_if_caching()?;
        // SAFETY: this is the owner, and it holds the lock that a visitor needs.
        unsafe {
            self.shared.access(
                #[inline(always)]
                |blocks| access(blocks, &mut state),
            )
        }
    }

    /// Notes that this thread leases the class, even while caches are disabled.
    #[cold]
    pub(super) fn note_demand(self, class: Class) {
        let _state = self.core.lock();
        // SAFETY: this is the owner, and it holds the lock that a visitor needs.
        unsafe { self.shared.access(|blocks| blocks.note_demand(class)) }
    }

    /// Bytes in the depot and in other threads' caches.
    pub(super) fn cached_elsewhere(self, state: &State<Host>) -> usize {
        self.core.tier.cached(&state.tier) - self.shared.bytes.load(Relaxed)
    }
}

/// One pool that this thread has used. It keeps the pool's struct alive, but not its memory. It is
/// dropped when the thread ends, or when the thread meets a new pool after this one is torn down.
struct Entry {
    core: Arc<Core>,
    cache: Arc<SharedCache>,
    /// Where the pool keeps its own reference to the cache.
    key: usize,
}

impl Entry {
    fn new(core: &Core) -> Entry {
        static WATCH: Once = Once::new();
        // SAFETY: the handler only stores to a thread-local that needs no initialising.
        WATCH.call_once(|| unsafe { fork::in_every_child(forget_recent) });
        let cache = Arc::new(SharedCache::new(core.tier.depot.policy));
        let key = core.with_tier_state(|tier| tier.caches.insert(Arc::clone(&cache)));
        Entry { core: core.share(), cache, key }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        forget_recent();
        if self.core.process.forked() {
            return mem::forget(Arc::clone(&self.core));
        }
        // The thread may not be ending, so the empty cache stays for as long as the pool's struct.
        if self.core.tier.is_torn_down() {
            return;
        }
        let mut state = self.core.lock();
        // SAFETY: this is the owner, and it holds the lock that a visitor needs.
        unsafe { self.cache.access(|blocks| blocks.drain(|block| state.give(block))) };
        state.tier.caches.remove(self.key);
        self.cache.counters.add_to(&self.core.tier.counters);
    }
}
