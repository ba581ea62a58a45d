//! The limit, and how the pool grows towards it.

use std::sync::Barrier;

use crate::support::*;

fn growing(limit: usize) -> Pool {
    Pool::builder().limit(limit).build(&context()).unwrap()
}

tests!(
    #[needs(Driver)]
    fn large_leases_are_not_rounded_to_a_power_of_two() {
        let pool = growing(8 * GIB);
        let held: Vec<_> = (0..28).map(|_| pool.lease::<u8>(135_790_592).unwrap()).collect();
        assert!(pool.stats().reserved as f64 <= 1.05 * (held.len() * 135_790_592) as f64);
    }

    #[needs(Driver)]
    fn free_chunks_are_traded_for_a_larger_one() {
        let (pool, before) = (growing(GIB), on_stand_in().then(|| sim("host")));
        drop(pool.lease::<u8>(512 * MIB).unwrap());
        drop(pool.lease::<u8>(768 * MIB).unwrap());
        pool.trim().unwrap();
        let small: Vec<_> = std::iter::from_fn(|| pool.lease::<u8>(4 * KIB).ok()).collect();
        assert_eq!(small.len(), GIB / (4 * KIB));
        drop(small);
        drop(pool.lease::<u8>(768 * MIB).unwrap());
        assert!(
            before.is_none_or(|before| sim("peak host") <= before + GIB),
            "the limit was passed during a trade"
        );
    }

    #[needs(Nothing)]
    fn a_trade_gives_up_no_more_than_it_needs() {
        let pool = unpinned(64 * MIB);
        drop([8, 8, 8, 16].map(|size| pool.lease::<u8>(size * MIB).unwrap()));
        let _large = pool.lease::<u8>(32 * MIB).unwrap();
        assert_eq!((pool.stats().reserved, pool.stats().largest_free_run), (64 * MIB, 16 * MIB));
    }

    #[needs(Driver)]
    fn parked_threads_give_up_their_caches() {
        let (pool, barrier) = (growing(64 * MIB), Barrier::new(17));
        on_threads(17, |index| {
            let lease = (index < 16).then(|| pool.lease::<u8>(4 * MIB).unwrap());
            barrier.wait();
            drop(lease);
            barrier.wait();
            let large = (index == 16).then(|| (pool.stats().cached, pool.lease::<u8>(32 * MIB)));
            barrier.wait();
            if let Some((cached, large)) = large {
                assert_eq!((cached, large.unwrap().len()), (64 * MIB, 32 * MIB));
            }
        });
    }

    #[needs(Driver)]
    fn a_rising_size_does_not_pin_at_every_step() {
        // Each piece is a call, but a short one that stalls no other thread.
        for (source, calls) in [(Source::AllocHost, 20), (Source::Expandable, 100)] {
            let pool = Pool::builder().limit(4 * GIB).source(source).build(&context()).unwrap();
            (MIB..=256 * MIB)
                .step_by(256 * KIB)
                .for_each(|len| drop(pool.lease::<u8>(len).unwrap()));
            assert!(
                pool.stats().reserved < GIB && pool.stats().pin_calls < calls,
                "{}",
                pool.stats()
            );
        }
    }

    #[needs(Nothing)]
    fn growth_keeps_pace_with_the_pool_and_overshoots_little() {
        let pool = unpinned(64 * GIB);
        let mut held = Vec::new();
        for count in 1..=4096 {
            held.push(pool.lease::<u8>(3 * MIB).unwrap());
            let spare = pool.stats().reserved - count * 3 * MIB;
            assert!(
                spare <= (count * 3 * MIB / 4).clamp(32 * MIB, 256 * MIB)
                    && spare.is_multiple_of(3 * MIB)
            );
        }
        assert!(pool.stats().pin_calls < 100, "{}", pool.stats());
    }

    #[needs(Driver)]
    fn nothing_stays_pinned_after_a_trim_or_the_last_drop() {
        let barrier = Barrier::new(2);
        let pinned = |address: usize| pointer_info(&context(), address as *const u8).unwrap().kind;
        for drop_pool in [false, true] {
            let pool = growing(2 * GIB);
            thread::scope(|scope| {
                let (clone, barrier) = (pool.clone(), &barrier);
                scope.spawn(move || {
                    drop((clone.lease::<u8>(KIB).unwrap(), clone));
                    barrier.wait();
                    barrier.wait();
                });
                barrier.wait();
                let address = pool.lease::<u8>(GIB).unwrap().as_ptr().addr();
                let before = pinned(address);
                let left =
                    (!drop_pool).then(|| (pool.trim().unwrap() > GIB, pool.stats().reserved));
                drop(pool);
                let after = pinned(address);
                barrier.wait();
                assert_eq!((before, after), (MemoryKind::Pinned, MemoryKind::Pageable));
                assert!(left.is_none_or(|left| left == (true, 0)));
            });
        }
    }

    #[needs(Driver)]
    fn batches_that_fit_the_reserve_pin_nothing_more() {
        let context = context();
        let pool = Pool::builder().limit(GIB).reserve(256 * MIB).build(&context).unwrap();
        let (stream, mut rng) = (context.new_stream().unwrap(), fastrand::Rng::with_seed(1));
        let mut slice = zeros(&stream, 8 * MIB);
        for _ in 0..100 {
            let (images, labels) =
                (pool.lease::<u8>(rng.usize(MIB..8 * MIB)), pool.lease::<i64>(256));
            images.unwrap().upload(&mut slice, &stream).unwrap().wait().unwrap();
            drop(labels.unwrap());
        }
        assert_eq!((pool.stats().pin_calls, pool.stats().reserved), (1, 256 * MIB));
    }

    #[needs(Nothing)]
    fn a_reserve_holds_a_lease_of_the_same_size() {
        for len in [1, 5000, 1_000_000, 135_790_592] {
            let pool = Pool::builder().limit(GIB).reserve(len).build_unpinned().unwrap();
            assert_eq!(pool.try_lease::<u8>(len).unwrap().len(), len);
        }
    }

    #[needs(Nothing)]
    fn sizes_that_can_never_fit_are_refused_at_once() {
        let pool = unpinned(MIB);
        let error = refused!(pool.lease::<u64>(usize::MAX), Error::TooLarge { limit: MIB, .. });
        assert_says(&error, &["147573952589676412920", "1048576", "raise `limit`"]);
        refused!(pool.try_lease::<u8>(usize::MAX), Error::TooLarge { .. });
        refused!(pool.lease_timeout::<u8>(MIB + 1, FOREVER), Error::TooLarge { .. });
        refused!(block_on(pool.lease_async::<u8>(isize::MAX as usize)), Error::TooLarge { .. });
        assert_eq!((pool.lease::<u8>(MIB).unwrap().len(), pool.stats().refusals), (MIB, 4));
    }

    #[needs(Nothing)]
    fn empty_leases_take_no_memory() {
        let pool = unpinned(MIB);
        assert!(pool.try_lease::<f64>(0).unwrap().is_empty());
        assert!(block_on(pool.lease_async::<f64>(0)).unwrap().is_empty());
        assert_eq!(pool.lease_zeroed::<()>(5).unwrap().len(), 5);
        assert_eq!(pool.lease::<[u8; 0]>(usize::MAX).unwrap().len(), usize::MAX);
        assert_eq!(pool.stats().reserved, 0);
    }

    #[needs(Driver)]
    fn the_smallest_pools_work() {
        let pool = growing(8 * KIB + 100);
        let odd = pool.lease::<u8>(4 * KIB + 1).unwrap();
        refused!(pool.lease::<u8>(4 * KIB), Error::Exhausted { .. });
        drop(odd);
        assert_eq!(pool.lease::<u8>(8 * KIB).unwrap().as_ptr().addr() % 4096, 0);
    }

    #[needs(Nothing)]
    fn bad_settings_are_named() {
        let build = |builder: Builder| refused!(builder.build_unpinned(), Error::Config { .. });
        assert_says(
            &build(Pool::builder().limit(MIB).reserve(MIB + 1)),
            &["`reserve`", "1048577", "1048576"],
        );
        assert_says(&build(Pool::builder().limit(4095)), &["`limit`", "4095"]);
        assert_says(
            &build(Pool::builder().release_idle_after(Duration::ZERO)),
            &["`release_idle_after`"],
        );
        assert_eq!(unpinned(4096).lease::<u8>(4096).unwrap().len(), 4096);
        assert_eq!(unpinned(usize::MAX).lease::<u8>(10).unwrap().len(), 10);
    }

    #[needs(Nothing)]
    fn exhaustion_names_its_cause() {
        let pool = unpinned(4 * MIB);
        let error = refused!(
            pool.try_lease::<u8>(1),
            Error::Exhausted { cause: Shortage::NotReserved, .. }
        );
        assert_says(&error, &["`reserve`"]);
        refused!(
            pool.try_lease::<u8>(4 * MIB),
            Error::Exhausted { cause: Shortage::NotReserved, .. }
        );
        let mut held: Vec<_> = (0..4).map(|_| Some(pool.lease::<u8>(MIB).unwrap())).collect();
        refused!(pool.lease::<u8>(MIB), Error::Exhausted { cause: Shortage::Full, free: 0, .. });
        (held[0], held[2]) = (None, None);
        const TWO: usize = 2 * MIB;
        let error = refused!(
            pool.lease::<u8>(TWO),
            Error::Exhausted {
                cause: Shortage::Fragmented,
                requested: TWO,
                free: TWO,
                largest_free_run: MIB,
                ..
            }
        );
        assert_says(&error, &["fragmented", "2097152", "4194304"]);
        assert_eq!((pool.stats().refusals, pool.stats().waits), (4, 0));
    }
);
