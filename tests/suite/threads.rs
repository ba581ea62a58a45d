//! Thread caches: what they keep, and what they give up.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::{Cell, RefCell},
    sync::mpsc,
};

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the layout is not empty, as `GlobalAlloc` requires of its callers.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` above had `System` allocate this pointer, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

tests!(
    #[needs(StandIn)]
    fn a_warm_lease_calls_no_driver_allocates_nothing_and_logs_nothing() {
        let pool = Pool::builder().limit(GIB).build(&context()).unwrap();
        for len in [1, 4 * KIB, 64 * KIB, 16 * MIB, 100 * MIB] {
            drop(pool.lease::<u8>(len).unwrap());
            let (before, calls) = (pool.stats(), sim("calls *"));
            let logged = logs(|| {
                let allocations = ALLOCATIONS.get();
                (0..1000).for_each(|_| drop(pool.lease::<u8>(len).unwrap()));
                assert_eq!(ALLOCATIONS.get(), allocations);
            });
            assert_eq!((sim("calls *"), &*logged), (calls, ""));
            assert_eq!(
                (pool.stats().cache_hits, pool.stats().cache_misses),
                (before.cache_hits + 1000, before.cache_misses)
            );
        }
    }

    #[needs(Nothing)]
    fn blocks_that_are_never_hit_go_straight_to_the_heap_until_a_size_repeats() {
        let pool = reserved(256 * MIB);
        let leave_cached = |step: usize| {
            drop(pool.lease::<u8>((2 + step % 7) * MIB).unwrap());
            pool.stats().cached > 0
        };
        assert!((0..3000).filter(|&step| leave_cached(step)).count() < 150);
        let before = pool.stats().cache_hits;
        (0..3000).for_each(|_| _ = leave_cached(0));
        assert!(pool.stats().cache_hits - before > 1900, "{}", pool.stats());
    }

    #[needs(Nothing)]
    fn a_cache_that_mostly_hits_keeps_caching_through_its_misses() {
        let (pool, mut rng) = (reserved(256 * MIB), fastrand::Rng::with_seed(1));
        for _ in 0..10_000 {
            let len = if rng.u8(..50) == 0 { rng.usize(2..9) * MIB } else { rng.usize(1..4) * KIB };
            drop(pool.lease::<u8>(len).unwrap());
        }
        assert!(pool.stats().cache_hits > 9000, "{}", pool.stats());
    }

    #[needs(Nothing)]
    fn a_cache_is_bounded_by_the_limit_but_for_the_last_block() {
        let pool = reserved(256 * MIB);
        drop((1..100).map(|count| pool.lease::<u8>(count * KIB).unwrap()).collect::<Vec<_>>());
        assert!((MIB / 2..=MIB + 100 * KIB).contains(&pool.stats().cached), "{}", pool.stats());
        let pool = reserved(256 * MIB);
        drop(pool.lease::<u8>(100 * MIB).unwrap());
        assert!((100 * MIB..=101 * MIB).contains(&pool.stats().cached), "{}", pool.stats());
    }

    #[needs(Nothing)]
    fn a_few_sizes_in_turn_are_all_cached_even_after_the_pool_has_grown() {
        let pool = unpinned(16 * GIB);
        let round = || [KIB, 2 * MIB, 9 * MIB, 12 * MIB].map(|len| drop(pool.lease::<u8>(len)));
        (0..3).for_each(|_| _ = round());
        let misses = pool.stats().cache_misses;
        (0..100).for_each(|_| _ = round());
        assert_eq!(pool.stats().cache_misses, misses);
    }

    #[needs(Nothing)]
    fn one_thread_keeps_a_cache_for_each_of_many_pools() {
        let pools: Vec<_> = (0..40).map(|_| unpinned(MIB)).collect();
        for _ in 0..10 {
            pools.iter().for_each(|pool| drop(pool.lease::<u8>(KIB).unwrap()));
        }
        for stats in pools.iter().map(Pool::stats) {
            assert_eq!((stats.cache_misses, stats.cache_hits, stats.cached), (1, 9, KIB));
        }
    }

    #[needs(Nothing)]
    fn a_thread_that_only_drops_hoards_nothing() {
        for len in [100, 64 * KIB, 3 * MIB, 40 * MIB] {
            let pool = unpinned(16 * GIB);
            let (sender, receiver) = mpsc::sync_channel(4);
            thread::scope(|scope| {
                for sender in vec![sender; 4] {
                    let pool = &pool;
                    scope.spawn(move || {
                        (0..5000).for_each(|_| sender.send(pool.lease::<u8>(len).unwrap()).unwrap())
                    });
                }
                receiver.iter().for_each(drop);
            });
            let stats = pool.stats();
            assert!(stats.peak_reserved <= 32 * MIB + 12 * len, "{stats}");
            assert!(
                len > 32 * MIB || stats.cache_hits > 19_000,
                "blocks did not flow back:\n{stats}"
            );
            assert_eq!((stats.leased, stats.rounding), (0, 0));
        }
    }

    #[needs(Nothing)]
    fn a_thread_that_ends_gives_back_its_cache_and_its_figures() {
        let pool = unpinned(GIB);
        let kept = std::sync::Mutex::new(Vec::new());
        on_threads(4, |_| {
            drop([1000, MIB].map(|len| pool.lease::<u8>(len).unwrap()));
            kept.lock().unwrap().push(pool.lease::<u8>(1000).unwrap());
        });
        let stats = pool.stats();
        assert_eq!((stats.cached, stats.leased, stats.rounding), (0, 4 * 1024, 4 * 24));
        assert_eq!(stats.cache_hits + stats.cache_misses, 12);
    }

    #[needs(Driver)]
    fn a_thread_locals_destructor_may_use_and_drop_anything() {
        struct Late(Pool, Option<InFlight<Lease<u8>>>, #[expect(dead_code)] Lease<u8>);
        impl Drop for Late {
            fn drop(&mut self) {
                self.1.take().unwrap().wait().unwrap();
                assert_all(&filled(&self.0, 4, 100), 4);
            }
        }
        thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
        // Destructors run in reverse, so these come before and after the pool's own.
        for registered_first in [true, false] {
            let (pool, stream) = setup(MIB);
            let (mut slice, watched) = (zeros(&stream, 100), pool.clone());
            let thread = thread::spawn(move || {
                if registered_first {
                    LATE.set(None);
                }
                let (copy, lease) = (
                    filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap(),
                    filled(&pool, 2, 100),
                );
                LATE.set(Some(Late(pool, Some(copy), lease)));
            });
            thread.join().unwrap();
            assert_eq!((watched.stats().free, watched.stats().rounding), (MIB, 0));
        }
    }

    #[needs(Nothing)]
    fn one_thread_keeps_its_pools_apart() {
        let mut pools: Vec<_> = (0..3).map(|_| unpinned(MIB)).collect();
        for round in 0..30 {
            pools[round % 3] = unpinned(MIB);
            let leases: Vec<_> =
                pools.iter().zip(0..).map(|(pool, byte)| filled(pool, byte, MIB)).collect();
            leases.into_iter().zip(0..).for_each(|(lease, byte)| assert_all(&lease, byte));
            assert!(pools.iter().all(|pool| pool.stats().cached == MIB));
        }
    }

    #[needs(Nothing)]
    fn busy_threads_never_share_a_byte_with_thieves_at_work() {
        let pool = unpinned(16 * MIB);
        on_threads(6, |index| {
            let (mut rng, mut held) =
                (fastrand::Rng::with_seed(index as u64), Vec::<(Lease<u8>, u8)>::new());
            for step in 0..5000 {
                if index == 0 && step % 16 == 0 {
                    pool.trim_to(8 * MIB).unwrap();
                    pool.class_stats();
                }
                let most = 1 << rng.u32(1..18);
                if let Ok(mut lease) = pool.lease::<u8>(rng.usize(1..most)) {
                    let byte = rng.u8(..);
                    lease.fill(byte);
                    held.push((lease, byte));
                }
                if held.len() > 20 {
                    let (lease, byte) = held.swap_remove(rng.usize(..held.len()));
                    assert_all(&lease, byte);
                }
            }
        });
        assert_eq!(pool.lease::<u8>(16 * MIB).unwrap().len(), 16 * MIB);
    }
);
