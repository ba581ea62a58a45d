//! Who waits for what, and in which order.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    task::Poll,
    time::Instant,
};

use crate::support::*;

/// A request that is known to be in the queue.
fn queued(pool: &Pool, len: usize) -> impl Future<Output = Result<Lease<u8>>> + Unpin {
    let mut request = Box::pin(pool.lease_async(len));
    assert!(poll_once(&mut request).is_pending());
    request
}

/// Eight threads keep leases of this size for this long, while the whole pool is asked for.
fn large_waiter_outlasts_churn(small: usize, hold: Duration) {
    let (pool, served) = (reserved(64 * MIB), AtomicBool::new(false));
    on_threads(9, |index| {
        if index == 8 {
            eventually("the churn starts", || pool.stats().leased > 0);
            let large = pool.lease_timeout::<u8>(64 * MIB, Duration::from_secs(30));
            served.store(true, SeqCst);
            return drop(large.unwrap());
        }
        thread::sleep(hold * index as u32 / 8);
        while !served.load(SeqCst) {
            let _lease = pool.lease_timeout::<u8>(small, FOREVER).unwrap();
            thread::sleep(hold);
        }
    });
}

tests!(
    #[needs(Driver)]
    fn a_full_pool_refuses_times_out_and_wakes() {
        let (pool, _) = setup(64 * MIB);
        let all = pool.lease::<u8>(64 * MIB).unwrap();
        assert_says(&refused!(pool.try_lease::<u8>(1), Error::Exhausted { .. }), &["`reserve`"]);
        refused!(pool.lease::<u8>(1), Error::Exhausted { .. });
        refused!(pool.lease::<u8>(64 * MIB + 1), Error::TooLarge { .. });
        refused!(pool.lease_timeout::<u8>(1, Duration::ZERO), Error::Timeout { .. });
        let (started, timeout) = (Instant::now(), Duration::from_millis(100));
        assert_says(
            &refused!(pool.lease_timeout::<u8>(1, timeout), Error::Timeout { .. }),
            &["100ms", "67108864"],
        );
        assert!(started.elapsed() >= timeout);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| pool.lease_timeout::<u8>(MIB, FOREVER));
            eventually("it queues", || pool.stats().waits == 2);
            drop(all);
            assert_eq!(waiter.join().unwrap().unwrap().len(), MIB);
        });
        assert_eq!(pool.stats().refusals, 5);
    }

    #[needs(Driver)]
    fn a_zero_timeout_grows_but_does_not_wait_for_a_copy() {
        let context = context();
        let (pool, stream) = (
            Pool::builder().limit(2 * MIB).build(&context).unwrap(),
            context.new_stream().unwrap(),
        );
        let (lease, mut slice) =
            (pool.lease_timeout::<u8>(2 * MIB, Duration::ZERO).unwrap(), zeros(&stream, 2 * MIB));
        let gate = Gate::shut(&stream);
        drop(lease.upload(&mut slice, &stream).unwrap());
        refused!(pool.lease_timeout::<u8>(1, Duration::ZERO), Error::Timeout { .. });
        refused!(pool.try_lease::<u8>(1), Error::Exhausted { .. });
        gate.open();
        stream.synchronize().unwrap();
        assert_eq!(pool.try_lease::<u8>(2 * MIB).unwrap().len(), 2 * MIB);
    }

    #[needs(Driver)]
    fn every_waiting_form_takes_the_copy_that_ends_first() {
        type Form = fn(&Pool) -> Result<Lease<u8>>;
        let forms: [Form; 3] = [
            |pool| pool.lease(MIB),
            |pool| pool.lease_timeout(MIB, FOREVER),
            |pool| block_on(pool.lease_async(MIB)),
        ];
        for form in forms {
            let (pool, slow) = setup(2 * MIB);
            let fast = another(&slow);
            let (mut first, mut second) = (zeros(&slow, MIB), zeros(&fast, MIB));
            let (slow_gate, fast_gate) = (Gate::shut(&slow), Gate::shut(&fast));
            drop(filled(&pool, 1, MIB).upload(&mut first, &slow).unwrap());
            drop(filled(&pool, 2, MIB).upload(&mut second, &fast).unwrap());
            assert_all(&fast_gate.holds_back(|| form(&pool)).unwrap(), 2);
            assert_eq!(pool.stats().waits, 1);
            slow_gate.open();
        }
    }

    #[needs(Driver)]
    fn lease_does_not_wait_for_copies_that_cannot_help() {
        let (pool, stream) = setup(4 * MIB);
        let mut slice = zeros(&stream, 2 * MIB);
        let gate = Gate::shut(&stream);
        let _held = filled(&pool, 1, 2 * MIB).upload(&mut slice, &stream).unwrap();
        drop(filled(&pool, 2, MIB).upload(&mut slice, &stream).unwrap());
        refused!(pool.lease::<u8>(3 * MIB), Error::Exhausted { .. });
        gate.open();
    }

    #[needs(Driver)]
    fn waiting_for_a_copy_is_preferred_to_unpinning() {
        let context = context();
        let (pool, stream) = (
            Pool::builder().limit(8 * MIB).build(&context).unwrap(),
            context.new_stream().unwrap(),
        );
        let mut slice = zeros(&stream, 4 * MIB);
        let [first, second, large] = [2, 2, 4].map(|size| pool.lease::<u8>(size * MIB).unwrap());
        let gate = Gate::shut(&stream);
        drop((first, second, large.upload(&mut slice, &stream).unwrap()));
        gate.holds_back(|| pool.lease::<u8>(4 * MIB)).unwrap();
        assert_eq!(pool.stats().pin_calls, 3);
    }

    #[needs(Nothing)]
    fn equal_waiters_are_served_oldest_first() {
        let pool = reserved(MIB);
        let mut held = pool.lease::<u8>(MIB).unwrap();
        let mut waiters: Vec<_> = (0..5).map(|_| queued(&pool, MIB)).collect();
        while !waiters.is_empty() {
            drop(held);
            assert!(waiters[1..].iter_mut().all(|later| poll_once(later).is_pending()));
            let Poll::Ready(lease) = poll_once(&mut waiters.remove(0)) else {
                panic!("the oldest waits")
            };
            held = lease.unwrap();
        }
    }

    /// A place is given up after 10 ms, so a turn that the scheduler held up for that long is repeated.
    #[needs(Nothing)]
    fn memory_is_kept_for_a_waiter_once_only_later_leases_are_in_its_way() {
        for _ in 0..100 {
            let pool = reserved(64 * MIB);
            let [first, second] = [(); 2].map(|()| pool.lease::<u8>(32 * MIB).unwrap());
            let mut large = queued(&pool, 64 * MIB);
            drop(first);
            let passed = pool.try_lease::<u8>(30 * MIB).unwrap();
            let start = Instant::now();
            drop((pool.try_lease::<u8>(KIB).unwrap(), second));
            let late = pool.try_lease::<u8>(KIB);
            if late.is_ok() && start.elapsed() >= Duration::from_millis(10) {
                continue;
            }
            refused!(late, Error::Exhausted { cause: Shortage::KeptForWaiter, .. });
            drop(passed);
            assert!(matches!(poll_once(&mut large), Poll::Ready(Ok(_))));
            return;
        }
        panic!("no turn was quick enough to tell");
    }

    #[needs(Nothing)]
    fn small_leases_do_not_starve_a_large_waiter() {
        large_waiter_outlasts_churn(4 * KIB, Duration::from_micros(50));
    }

    #[needs(Nothing)]
    fn slow_holders_do_not_starve_a_large_waiter() {
        large_waiter_outlasts_churn(7 * MIB, Duration::from_millis(900));
    }

    #[needs(Driver)]
    fn a_second_small_lease_does_not_deadlock_behind_a_large_waiter() {
        let pool = Pool::builder().limit(GIB).build(&context()).unwrap();
        on_threads(8, |_| {
            for _ in 0..50 {
                let images = pool.lease_timeout::<u8>(147 * MIB, Duration::from_secs(60)).unwrap();
                thread::sleep(Duration::from_micros(200));
                drop((images, pool.lease_timeout::<u8>(2 * KIB, Duration::from_secs(60)).unwrap()));
            }
        });
    }

    #[needs(Nothing)]
    fn a_second_lease_of_any_size_does_not_deadlock_behind_a_waiter() {
        let pool = reserved(64 * MIB);
        let (older, held) = (pool.lease::<u8>(MIB).unwrap(), pool.lease::<u8>(16 * MIB).unwrap());
        let mut large = queued(&pool, 64 * MIB);
        for _ in 0..200 {
            drop(pool.lease_timeout::<u8>(32 * MIB, Duration::from_secs(20)).unwrap());
        }
        // A lease that passed wants another while the queue drains for the large one.
        let passed = pool.lease::<u8>(KIB).unwrap();
        drop((older, held));
        drop((pool.lease_timeout::<u8>(KIB, Duration::from_secs(20)).unwrap(), passed));
        assert!(matches!(poll_once(&mut large), Poll::Ready(Ok(_))));
    }

    #[needs(Nothing)]
    fn a_cancelled_waiter_gives_up_its_place_and_its_block() {
        let pool = reserved(MIB);
        let held = pool.lease::<u8>(MIB).unwrap();
        let (early, granted, mut last) =
            (queued(&pool, MIB), queued(&pool, MIB), queued(&pool, MIB));
        drop((early, held, granted));
        assert!(matches!(poll_once(&mut last), Poll::Ready(Ok(_))));
        drop(pool.lease::<u8>(MIB).unwrap());
        assert_eq!((pool.stats().leased, pool.stats().cached), (0, MIB));
    }

    /// One thread drops the only block while another asks for it. Once both calls have returned, the
    /// request has the block or has been woken.
    #[needs(Nothing)]
    fn no_wake_up_is_lost() {
        let (pool, (to_drop, leases), (has_dropped, drops)) =
            (reserved(4 * KIB), mpsc::channel::<Lease<u8>>(), mpsc::channel());
        let dropper = thread::spawn(move || {
            leases.into_iter().map(drop).for_each(|()| has_dropped.send(()).unwrap());
        });
        let (mut held, mut waits) = (pool.lease::<u8>(4 * KIB).unwrap(), 0);
        for round in 0..20_000 {
            let (wakes, mut request) =
                (Arc::<Wakes>::default(), Box::pin(pool.lease_async(4 * KIB)));
            // Some rounds queue before the drop, whatever the scheduler does.
            assert!(round % 100 != 0 || wakes.poll(&mut request).is_pending());
            to_drop.send(held).unwrap();
            (0..round % 300).for_each(|_| std::hint::spin_loop());
            let mut outcome = wakes.poll(&mut request);
            drops.recv().unwrap();
            if outcome.is_pending() {
                assert!(wakes.count() > 0, "the waiter of round {round} was not woken");
                (outcome, waits) = (wakes.poll(&mut request), waits + 1);
            }
            let Poll::Ready(lease) = outcome else { panic!("round {round} woke it for nothing") };
            held = lease.unwrap();
        }
        drop(to_drop);
        dropper.join().unwrap();
        assert!(waits > 0, "no request had to wait");
    }

    /// With no timeout to end its sleep, a thread that is not woken hangs the test.
    #[needs(Nothing)]
    fn no_wake_up_of_a_sleeping_thread_is_lost() {
        let pool = reserved(4 * KIB);
        let held = Mutex::new(pool.lease::<u8>(4 * KIB).ok());
        on_threads(5, |index| match index {
            0 => {
                eventually("all four sleep", || pool.stats().waits == 4);
                held.lock().unwrap().take();
            }
            _ => {
                (0..20_000).for_each(|_| drop(pool.lease_timeout::<u8>(4 * KIB, FOREVER).unwrap()))
            }
        });
    }

    #[needs(StandIn)]
    fn a_blocked_pin_call_holds_up_no_one_else() {
        let pool = Pool::builder().limit(64 * MIB).reserve(8 * MIB).build(&context()).unwrap();
        sim("block cuMemAllocHost_v2");
        let mut growing = queued(&pool, 32 * MIB);
        eventually("the helper is in the driver", || sim("blocked") == 1);
        on_threads(4, |_| (0..100).for_each(|_| drop(pool.lease::<u8>(MIB).unwrap())));
        assert_eq!(pool.stats().reserved, 8 * MIB);
        refused!(
            pool.lease_timeout::<u8>(16 * MIB, Duration::from_millis(20)),
            Error::Timeout { .. }
        );
        refused!(pool.try_lease::<u8>(16 * MIB), Error::Exhausted { .. });
        assert!(poll_once(&mut growing).is_pending());
        sim("heal");
        assert_eq!(block_on(growing).unwrap().len(), 32 * MIB);
    }

    #[needs(Nothing)]
    fn threads_that_start_together_pin_once() {
        let (pool, barrier) = (unpinned(GIB), std::sync::Barrier::new(8));
        on_threads(8, |_| {
            barrier.wait();
            let _lease = pool.lease::<u8>(MIB).unwrap();
            barrier.wait();
        });
        assert_eq!(pool.stats().pin_calls, 1);
    }
);
