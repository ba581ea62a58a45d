//! Requests that compete for a pool that is nearly full, on every kind of pool.
//!
//! These tests count what is served and refused. The times are in `benches/targets/waiting.rs`.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::Poll,
};

use crate::support::*;

const LONG: Duration = Duration::from_secs(20);

type Held = Box<dyn Send>;

/// A host pool, or a device pool with a stream.
enum AnyPool {
    Host(Pool),
    Device(DevicePool, Arc<CudaStream>),
}

impl AnyPool {
    /// One of each kind that can have this much memory.
    fn all(limit: usize, reserve: usize) -> impl Iterator<Item = AnyPool> {
        let builder = move || Pool::builder().limit(limit).reserve(reserve);
        let pinned = [Source::AllocHost, Source::HugePages, Source::Expandable].into_iter();
        let pinned = pinned.map(move |source| builder().source(source).build(&context()));
        let hosts = pinned.chain([builder().build_unpinned()]);
        let device = std::iter::once_with(move || {
            let (context, builder) = (context(), DevicePool::builder());
            let pool = builder.limit(limit).reserve(reserve).build(&context).unwrap();
            AnyPool::Device(pool, context.new_stream().unwrap())
        });
        hosts.map(|pool| AnyPool::Host(pool.unwrap())).chain(device)
    }

    fn lease(&self, len: usize) -> Result<Held> {
        Ok(match self {
            AnyPool::Host(pool) => Box::new(pool.lease::<u8>(len)?),
            AnyPool::Device(pool, stream) => Box::new(pool.lease::<u8>(len, stream)?),
        })
    }

    fn try_lease(&self, len: usize) -> Result<Held> {
        Ok(match self {
            AnyPool::Host(pool) => Box::new(pool.try_lease::<u8>(len)?),
            AnyPool::Device(pool, stream) => Box::new(pool.try_lease::<u8>(len, stream)?),
        })
    }

    fn within(&self, len: usize, timeout: Duration) -> Result<Held> {
        Ok(match self {
            AnyPool::Host(pool) => Box::new(pool.lease_timeout::<u8>(len, timeout)?),
            AnyPool::Device(pool, stream) => {
                Box::new(pool.lease_timeout::<u8>(len, stream, timeout)?)
            }
        })
    }

    fn stats(&self) -> Stats {
        match self {
            AnyPool::Host(pool) => pool.stats(),
            AnyPool::Device(pool, _) => pool.stats(),
        }
    }
}

/// Runs `work` while this many threads each run `again` over and over.
fn beside<R>(threads: usize, again: impl Fn() + Sync, work: impl FnOnce() -> R) -> R {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for _ in 0..threads {
            scope.spawn(|| {
                while !stopped.load(SeqCst) {
                    again();
                }
            });
        }
        work()
    })
}

/// A reserve of 64 MiB, and a small lease in its middle.
fn split_reserve(builder: Builder) -> (Pool, Lease<u8>) {
    let pool = builder.reserve(64 * MIB).build_unpinned().unwrap();
    let halves = [32 * MIB, 30 * MIB, 2 * MIB - 4 * KIB].map(|len| pool.lease::<u8>(len).unwrap());
    let [low, high, rest] = halves;
    drop(low);
    let low = pool.lease::<u8>(30 * MIB).unwrap();
    let middle = pool.lease::<u8>(4 * KIB).unwrap();
    drop((low, high, rest));
    pool.trim_to(64 * MIB).unwrap();
    assert!(pool.stats().largest_free_run < 40 * MIB, "{}", pool.stats());
    (pool, middle)
}

tests!(
    #[needs(Driver)]
    fn small_leases_do_not_keep_a_waiter_from_trading_their_chunk() {
        for (reserve, large) in [(32, 33), (0, 60), (16, 64)] {
            for pool in AnyPool::all(64 * MIB, reserve * MIB) {
                let hold = || {
                    let _held = pool.within(64 * KIB, LONG).unwrap();
                    thread::sleep(Duration::from_millis(2));
                };
                beside(4, hold, || {
                    eventually("the small leases start", || pool.stats().leased > 0);
                    drop(pool.within(large * MIB, LONG).unwrap());
                });
            }
        }
    }

    #[needs(Nothing)]
    fn a_waiter_that_cannot_be_served_keeps_nothing_from_a_worker() {
        for size in [4 * KIB, 100, MIB, 9 * MIB] {
            let (pool, _lasting) = split_reserve(Pool::builder().limit(64 * MIB));
            let mut hopeless = Box::pin(pool.lease_async::<u8>(40 * MIB));
            assert!(poll_once(&mut hopeless).is_pending());
            let mut last = pool.try_lease::<u8>(size).unwrap();
            for _ in 0..2000 {
                drop(std::mem::replace(&mut last, pool.try_lease(size).unwrap()));
            }
            assert!(poll_once(&mut hopeless).is_pending());
        }
    }

    /// An output that waits for 90 ms counts as held up. A busy machine may do that to a few.
    #[needs(Nothing)]
    fn workers_that_each_need_a_second_lease_all_finish() {
        for output in [512 * KIB, 576 * KIB, MIB, 1400 * KIB] {
            let pool = reserved(11 * MIB);
            let slow = std::sync::atomic::AtomicUsize::new(0);
            on_threads(4, |_| {
                for _ in 0..200 {
                    let _input = pool.lease_timeout::<u8>(4 * MIB, LONG).unwrap();
                    thread::sleep(Duration::from_micros(200));
                    let output = pool.lease_timeout::<u8>(output, Duration::from_millis(90));
                    slow.fetch_add(usize::from(output.is_err()), SeqCst);
                }
            });
            assert!(slow.load(SeqCst) < 8, "{slow:?} outputs of {output} bytes were held up");
        }
    }

    #[needs(Driver)]
    fn a_request_that_keeps_timing_out_refuses_no_one_else() {
        for pool in AnyPool::all(64 * MIB, 64 * MIB) {
            let _held = pool.lease(40 * MIB).unwrap();
            let retry = || {
                _ = refused!(
                    pool.within(32 * MIB, Duration::from_millis(20)),
                    Error::Timeout { .. }
                )
            };
            beside(1, retry, || {
                while pool.stats().refusals < 3 {
                    drop([5 * MIB, 9 * MIB].map(|len| pool.lease(len).unwrap()));
                }
            });
        }
    }

    /// The cost is checked every hundred steps, so that one that grew with the queue fails at once.
    #[needs(Nothing)]
    fn a_hundred_thousand_futures_queue_and_are_served_in_order_at_a_constant_cost() {
        const MOST_LOOKS_A_STEP: u64 = 100;
        let (pool, mut steps, mut before) = (reserved(MIB), 0, 0);
        let mut count_step = || {
            steps += 1;
            if steps % 100 == 0 {
                let looks = pool.audit().looks_at_waiters;
                let each = (looks - std::mem::replace(&mut before, looks)) / 100;
                assert!((1..=MOST_LOOKS_A_STEP).contains(&each), "{each} looks at step {steps}");
            }
        };
        let mut held = pool.lease::<u8>(MIB).unwrap();
        let sizes = [MIB, 900 * KIB, 600 * KIB].into_iter().cycle().take(100_000);
        let mut futures: Vec<_> = sizes.map(|len| Box::pin(pool.lease_async::<u8>(len))).collect();
        for future in &mut futures {
            assert!(poll_once(future).is_pending());
            count_step();
        }
        for mut future in futures {
            drop(held);
            let Poll::Ready(lease) = poll_once(&mut future) else { panic!("the oldest waits") };
            held = lease.unwrap();
            count_step();
        }
    }

    #[needs(Driver)]
    fn a_dropped_small_lease_splits_nothing() {
        for (small, parts) in [(4 * KIB, 2), (100, 4), (300 * KIB, 2), (3 * MIB, 16), (20 * MIB, 1)]
        {
            for pool in AnyPool::all(64 * MIB, 64 * MIB) {
                drop(pool.lease(small).unwrap());
                let held: Result<Vec<_>> =
                    (0..parts).map(|_| pool.try_lease(64 * MIB / parts)).collect();
                assert_eq!(held.unwrap().len(), parts);
            }
        }
    }

    #[needs(Driver)]
    fn a_small_lease_does_not_tie_up_a_large_idle_chunk() {
        for (first, small, second) in [(200, 4 * KIB, 220), (120, 3 * MIB, 300)] {
            for pool in AnyPool::all(400 * MIB, 0) {
                drop(pool.lease(first * MIB).unwrap());
                let _small = pool.lease(small).unwrap();
                drop(pool.lease(second * MIB).unwrap());
            }
        }
    }

    #[needs(Driver)]
    fn keeping_small_leases_apart_pins_nothing_in_a_reserve_and_refuses_nothing() {
        for pool in AnyPool::all(400 * MIB, 200 * MIB) {
            let pins = pool.stats().pin_calls;
            drop(pool.lease(4 * KIB).unwrap());
            assert_eq!(pool.stats().pin_calls, pins);
        }
        for pool in AnyPool::all(400 * MIB, 0) {
            drop(pool.lease(200 * MIB).unwrap());
            drop(pool.try_lease(4 * KIB).unwrap());
        }
    }

    #[needs(Driver)]
    fn the_limit_that_the_statistics_give_can_be_leased() {
        for limit in [33 * MIB, 10_000_000, 5 * MIB + 1] {
            for reserve in [0, limit] {
                for pool in AnyPool::all(limit, reserve) {
                    drop(pool.lease(4 * KIB).unwrap());
                    drop(pool.lease(pool.stats().limit).unwrap());
                    refused!(pool.lease(pool.stats().limit + 1), Error::TooLarge { .. });
                }
            }
        }
        let pool = unpinned(1_000_000_000);
        assert_eq!(
            pool.lease::<u8>(pool.stats().limit).unwrap().len(),
            1_000_000_000 / 4096 * 4096
        );
    }

    #[needs(StandIn)]
    fn a_reserve_that_the_driver_refuses_whole_is_pinned_in_parts() {
        sim("fail cuMemAllocHost_v2 2 0 2");
        let pool = Pool::builder().limit(100 * MIB).reserve(100 * MIB).build(&context()).unwrap();
        assert_eq!((pool.stats().reserved, pool.stats().largest_free_run), (100 * MIB, 32 * MIB));
        sim("cap host 50000000");
        refused!(Pool::builder().reserve(100 * MIB).build(&context()), Error::OutOfMemory { .. });
    }

    #[needs(Nothing)]
    fn a_chunk_that_is_in_steady_use_is_not_idle() {
        let idle = Duration::from_millis(200);
        let (pool, _lasting) = split_reserve(Pool::builder().limit(GIB).release_idle_after(idle));
        for _ in 0..1000 {
            drop(pool.lease::<u8>(40 * MIB).unwrap());
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(pool.stats().pin_calls, 2);
        eventually("the chunk is released", || pool.stats().reserved == 64 * MIB);
    }

    #[needs(Driver)]
    fn a_refusal_names_its_pool_and_memory_that_is_only_in_flight() {
        let (pool, stream) = setup(2 * MIB);
        let (device, mut slice) = (device_pool(stream.context(), 2 * MIB), zeros(&stream, MIB));
        let _all = device.lease::<u8>(2 * MIB, &stream).unwrap();
        let error = refused!(
            device.lease::<u8>(1, &stream),
            Error::Exhausted { pool: PoolKind::Device(0), .. }
        );
        assert_says(&error, &["device pool of GPU 0"]);

        let (_held, evicted, gate) =
            (filled(&pool, 1, MIB), filled(&pool, 2, MIB), Gate::shut(&stream));
        refused!(
            pool.try_lease::<u8>(MIB),
            Error::Exhausted { cause: Shortage::Full, in_flight: 0, .. }
        );
        drop(evicted.upload(&mut slice, &stream).unwrap());
        let error = refused!(
            pool.try_lease::<u8>(MIB),
            Error::Exhausted {
                pool: PoolKind::Host,
                cause: Shortage::InFlight,
                in_flight: MIB,
                ..
            }
        );
        assert_says(&error, &["host pool", "in flight"]);
        refused!(pool.try_lease::<u8>(2 * MIB), Error::Exhausted { cause: Shortage::Full, .. });
        gate.holds_back(|| pool.lease::<u8>(MIB)).unwrap();
    }

    #[needs(Nothing)]
    fn a_waker_that_panics_or_calls_the_pool_strands_no_other_request() {
        struct Rude(Pool, bool);
        impl std::task::Wake for Rude {
            fn wake(self: Arc<Self>) {
                drop(self.0.lease::<u8>(9 * MIB));
                _ = self.0.trim();
                drop(self.0.lease_timeout::<u8>(9 * MIB, FOREVER));
                _ = self.0.trim();
                assert!(!self.1, "a waker panics");
            }
        }
        for panics in [false, true] {
            let pool = unpinned(64 * MIB);
            let (held, waker) =
                (pool.lease::<u8>(64 * MIB).unwrap(), Arc::new(Rude(pool.clone(), panics)).into());
            let mut first = Box::pin(pool.lease_async::<u8>(MIB));
            assert!(first.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
            drop((held, first));
            pool.trim().unwrap();
            // Now the pool must grow, so it is the helper thread that calls the waker.
            let mut second = Box::pin(pool.lease_async::<u8>(MIB));
            _ = second.as_mut().poll(&mut std::task::Context::from_waker(&waker));
            drop(pool.lease_timeout::<u8>(40 * MIB, LONG).unwrap());
        }
    }
);
