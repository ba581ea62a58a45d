//! A thread's shelf, made safe for other threads to take from; and how a thread finds its own.
//!
//! # The protocol
//!
//! The owner sets `busy`, then reads the pool's gate. A thief holds the central lock, closes the
//! gate, then reads `busy`. With a fence between each side's store and load, at least one sees the
//! other: the owner backs off, or the thief waits for it. The owner's fence is only for the
//! compiler, because the thief's is a `membarrier`, which fences every thread. So the owner pays
//! for no atomic read-modify-write, and writes only to lines of its own.
//!
//! An owner that holds the central lock needs none of this, since no thief can be at work.

use std::{
    cell::{Cell, RefCell},
    mem,
    ptr::{self, NonNull},
    sync::{
        Arc, Once,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
};

use super::{Core, shelf::Shelf, tier::Host};
use crate::{
    central::{CLOSED, State},
    os::fork,
    sync::{self, AtomicBool, UnsafeCell, barrier, per_thread},
};

/// Figures that wrap, and mean something only when summed over all threads.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) hits: AtomicUsize,
    pub(super) rounding: AtomicUsize,
    /// Bytes of the leases that an `InFlight` holds.
    pub(super) flying: AtomicUsize,
}

/// Adds to a counter that only this thread writes.
#[inline(always)]
pub(super) fn bump(counter: &AtomicUsize, amount: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

#[repr(C, align(128))]
pub(super) struct Cache {
    busy: AtomicBool,
    /// A copy of the shelf's bytes, for statistics.
    pub(super) bytes: AtomicUsize,
    pub(super) tally: Tally,
    shelf: UnsafeCell<Shelf>,
}

// SAFETY: the protocol above gives one thread at a time the shelf, and the rest is atomic.
unsafe impl Sync for Cache {}

impl Cache {
    /// # Safety
    ///
    /// The caller has the shelf to itself.
    #[inline(always)]
    unsafe fn access<R>(&self, access: impl FnOnce(&mut Shelf) -> R) -> R {
        self.shelf.with_mut(|shelf| {
            // SAFETY: the caller's promise.
            let shelf = unsafe { &mut *shelf };
            let result = access(shelf);
            self.bytes.store(shelf.bytes(), Relaxed);
            result
        })
    }
}

/// Gives `visit` every thread's shelf in turn.
///
/// # Safety
///
/// `caches` is borrowed from under the central lock, and the gate is closed throughout.
pub(super) unsafe fn visit_all(caches: &slab::Slab<Arc<Cache>>, mut visit: impl FnMut(&mut Shelf)) {
    if !caches.is_empty() {
        barrier::heavy();
    }
    for (_, cache) in caches {
        // An owner is busy for nanoseconds, unless it was preempted. `Acquire` pairs with its
        // `Release`, so that all it did to the shelf is visible.
        while cache.busy.load(Acquire) {
            sync::yield_now();
        }
        // SAFETY: the owner is not at work, and will see the gate before it starts again.
        unsafe { cache.access(&mut visit) }
    }
}

/// The calling thread's cache for a pool.
#[derive(Clone, Copy)]
pub(super) struct Own<'a> {
    pub(super) core: &'a Core,
    /// A pointer, so that this stays on its thread.
    cache: NonNull<Cache>,
}

/// Keeps a thread's cache, and the pool's struct, alive until the thread ends.
struct Slot {
    core: Arc<Core>,
    cache: Arc<Cache>,
    key: usize,
}

per_thread! {
    /// The slot used last. It has no destructor, so reading it is two plain loads.
    static RECENT: Cell<(*const Core, *const Cache)> = Cell::new((ptr::null(), ptr::null()));
    static SLOTS: RefCell<Vec<Slot>> = RefCell::new(Vec::new());
}

/// It also runs in a forked child, which spares the warm path from checking for one.
extern "C" fn forget_recent() {
    _ = RECENT.try_with(|recent| recent.set((ptr::null(), ptr::null())));
}

impl<'a> Own<'a> {
    /// The cache, if this is the pool that the thread used last.
    #[inline(always)]
    pub(super) fn recent(core: &'a Core) -> Option<Own<'a>> {
        // A slot owns its pool's struct, so no other pool can have that address meanwhile.
        let (recent, cache) = RECENT.try_with(Cell::get).ok()?;
        if !ptr::eq(recent, core) {
            return None;
        }
        // SAFETY: the two pointers are set and cleared together.
        Some(Own { core, cache: unsafe { NonNull::new_unchecked(cache.cast_mut()) } })
    }

    /// The cache, made if need be. There is none in a thread that is ending, or in a forked child.
    #[inline]
    pub(super) fn find(core: &'a Core) -> Option<Own<'a>> {
        Own::recent(core).or_else(|| Own::switch_to(core))
    }

    #[inline(never)]
    fn switch_to(core: &'a Core) -> Option<Own<'a>> {
        if core.process.forked() {
            return None;
        }
        let find = |slots: &RefCell<Vec<Slot>>| {
            let mut slots = slots.try_borrow_mut().ok()?;
            if let Some(slot) = slots.iter().find(|slot| ptr::eq(&*slot.core, core)) {
                return Some(Arc::as_ptr(&slot.cache));
            }
            // Another pool's slot is not in use further up this stack: see `Own::cache`.
            slots.retain(|slot| !slot.core.tier.is_torn_down());
            slots.push(Slot::new(core));
            slots.last().map(|slot| Arc::as_ptr(&slot.cache))
        };
        let cache = SLOTS.try_with(find).ok()??;
        RECENT.try_with(|recent| recent.set((core, cache))).ok()?;
        Own::recent(core)
    }

    #[inline(always)]
    pub(super) fn cache(self) -> &'a Cache {
        // SAFETY: a slot is dropped only by its own thread, when that ends or looks up another
        // pool. No `Own` is kept across a call that could do either.
        unsafe { self.cache.as_ref() }
    }

    /// Runs `access` on the shelf, unless the gate is closed. It must not take the central lock.
    #[inline(always)]
    pub(super) fn with_shelf<R>(self, access: impl FnOnce(&mut Shelf) -> Option<R>) -> Option<R> {
        let cache = self.cache();
        cache.busy.store(true, Relaxed);
        barrier::light();
        // `Acquire` pairs with the `Release` that reopens the gate after a thief's visit.
        let open = self.core.gate.load(Acquire) == 0 || self.is_open_after_fence();
        // SAFETY: a thief that closed the gate after that load will see `busy`, and wait.
        let result = if open { unsafe { cache.access(access) } } else { None };
        cache.busy.store(false, Release);
        result
    }

    /// For a gate that is not plainly open: it is closed, or the system has no asymmetric fence.
    #[cfg_attr(target_os = "linux", cold)]
    #[inline]
    fn is_open_after_fence(self) -> bool {
        sync::fence(SeqCst);
        self.core.gate.load(Acquire) & CLOSED == 0
    }

    /// Runs `access` on the shelf and on this pool's locked state. While the gate is closed, it
    /// must put nothing on the shelf.
    #[inline(always)]
    pub(super) fn with_lock<R>(self, access: impl FnOnce(&mut Shelf, &mut State<Host>) -> R) -> R {
        let mut state = self.core.lock();
        // SAFETY: this is the owner, and it holds the lock that a thief needs.
        unsafe { self.cache().access(|shelf| access(shelf, &mut state)) }
    }
}

impl Slot {
    fn new(core: &Core) -> Slot {
        static WATCH: Once = Once::new();
        // SAFETY: the handler only stores to a thread-local that needs no initialising.
        WATCH.call_once(|| unsafe { fork::in_every_child(forget_recent) });
        let cache = Arc::new(Cache {
            busy: AtomicBool::new(false),
            bytes: AtomicUsize::new(0),
            tally: Tally::default(),
            shelf: UnsafeCell::new(Shelf::new(core.tier.depot.bound)),
        });
        let key = core.with_local(|local| local.caches.insert(Arc::clone(&cache)));
        Slot { core: core.share(), cache, key }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        forget_recent();
        if self.core.process.forked() {
            return mem::forget(Arc::clone(&self.core));
        }
        let mut state = self.core.lock();
        // While requests are queued the shelf is empty, so there is no one to wake.
        // SAFETY: this is the owner, and it holds the lock that a thief needs.
        unsafe { self.cache.access(|shelf| shelf.drain(|block| state.give(block))) };
        state.local.caches.remove(self.key);
        let (own, all) = (&self.cache.tally, &self.core.tier.tally);
        for (own, all) in
            [(&own.hits, &all.hits), (&own.rounding, &all.rounding), (&own.flying, &all.flying)]
        {
            all.fetch_add(own.load(Relaxed), Relaxed);
        }
    }
}
