//! A driver that fails.

use std::task::Poll;

use crate::support::*;

const ILLEGAL_ADDRESS: u32 = 700;

fn fail(call: &str, code: u32, skip: usize, times: usize) {
    sim(&format!("fail {call} {code} {skip} {times}"));
}

/// A little of everything. Whatever is not an error must be right.
fn workout(
    context: &Arc<CudaContext>,
    streams: &[Arc<CudaStream>; 2],
    slice: &mut CudaSlice<u8>,
    source: Source,
) -> Result<()> {
    let [a, b] = streams;
    let pool = Pool::builder().limit(2 * MIB).source(source).build(context)?;
    let lease = |byte| {
        pool.lease_timeout::<u8>(2 * MIB, FOREVER).map(|mut lease| {
            lease.truncate(100);
            lease.fill(byte);
            lease
        })
    };
    drop(lease(1)?.upload(slice, b)?);
    assert_all(&block_on(lease(2)?.download(slice, a)?)?, 1);
    let device = DevicePool::builder().limit(2 * MIB).build(context)?;
    let uploaded = device.upload(lease(3)?, a)?;
    assert_all(&pool.download(&uploaded, b)?.wait()?, 3);
    drop(uploaded);
    assert_all(&device.lease_zeroed::<u8>(2 * MIB, b)?.slice(..9)?.to_vec(a)?, 0);
    let registered = Registered::new(context, vec![4_u8; 100], RegisterFlags::DEVICE_MAP)?;
    drop(registered.upload(slice, a)?);
    pool.trim().map(drop)
}

/// Fails `times` calls from the Nth on, for each N until the workout gets through untouched.
fn fail_at_every_call(source: Source, times: usize) {
    allow_leaks();
    for skip in 0.. {
        // A thread's stack of contexts does not survive failing calls, so each round has its own.
        let round = thread::spawn(move || {
            let context = context();
            let streams = [(); 2].map(|()| context.new_stream().unwrap());
            let (mut slice, before) = (zeros(&streams[0], 100), sim("calls *"));
            fail("*", ILLEGAL_ADDRESS, skip, times);
            let result = workout(&context, &streams, &mut slice, source);
            let untouched = sim("calls *") - before <= skip;
            sim("heal");
            _ = context.check_err();
            context.synchronize().unwrap();
            assert!(result.map_err(|error| error.to_string()).is_ok() || !untouched);
            untouched
        });
        if round.join().unwrap() {
            return assert!(skip > 100);
        }
    }
}

tests!(
    #[needs(StandIn)]
    fn every_call_failing_from_the_nth_on_neither_panics_nor_hangs() {
        [Source::AllocHost, Source::Expandable]
            .into_iter()
            .for_each(|source| fail_at_every_call(source, usize::MAX / 4));
    }

    #[needs(StandIn)]
    fn any_one_call_failing_gives_an_error_or_the_right_bytes() {
        fail_at_every_call(Source::HugePages, 1);
    }

    #[needs(StandIn)]
    fn a_failed_event_record_writes_the_block_off() {
        allow_leaks();
        let (pool, stream) = setup(2 * MIB);
        let (mut slice, pinned) = (zeros(&stream, MIB), sim("host"));
        let gate = Gate::shut(&stream);
        let lease = filled(&pool, 1, MIB);
        let other = pool.lease::<u8>(MIB).unwrap();
        let mut waiter = Box::pin(pool.lease_async::<u8>(MIB));
        assert!(poll_once(&mut waiter).is_pending());
        fail("cuEventRecord", ILLEGAL_ADDRESS, 0, 1);
        let mut error =
            refused!(lease.upload(&mut slice, &stream), Error::Lost { call: "cuEventRecord", .. });
        assert_says(&error, &["ILLEGAL_ADDRESS", "700"]);
        assert!(error.take_buffer::<Lease<u8>>().is_none());
        assert!(matches!(poll_once(&mut waiter), Poll::Ready(Err(Error::Lost { .. }))));

        // A request that other holders can still serve waits for them; one they cannot fails.
        refused!(pool.lease_timeout::<u8>(MIB, Duration::from_millis(10)), Error::Timeout { .. });
        refused!(pool.lease_timeout::<u8>(2 * MIB, FOREVER), Error::Lost { .. });
        drop((other, waiter));
        drop(filled(&pool, 2, MIB));
        let stats = pool.stats();
        assert_eq!(
            (stats.written_off, stats.in_flight, stats.leased, pool.trim().unwrap()),
            (MIB, MIB, 0, 0)
        );
        assert_says(&logs(|| drop(pool)), &["WARN", "leaks"]);
        assert_eq!(sim("host"), pinned);
        gate.open();
        assert_all(&read(&stream, &slice), 1);
    }

    #[needs(StandIn)]
    fn a_fault_reaches_whoever_waits_for_a_copy() {
        allow_leaks();
        let (pool, stream) = setup(4 * MIB);
        let mut slice = zeros(&stream, MIB);
        let gate = Gate::shut(&stream);
        let [polled, awaited, dropped] =
            [(); 3].map(|()| filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap());
        let shared = filled(&pool, 1, MIB).into_shared();
        let shared_copy = shared.clone().upload(&mut slice, &stream).unwrap();
        drop(dropped);
        thread::scope(|scope| {
            let waiters = [
                scope.spawn(|| block_on(awaited)),
                scope.spawn(|| pool.lease_timeout(MIB, FOREVER)),
            ];
            eventually("it queues", || pool.stats().waits == 1);
            fail("cuEventQuery", ILLEGAL_ADDRESS, 0, 1 << 40);
            refused!(polled.is_done(), Error::Lost { .. });
            for result in
                waiters.map(|waiter| waiter.join().unwrap()).into_iter().chain([polled.wait()])
            {
                refused!(result, Error::Lost { .. });
            }
        });
        refused!(shared_copy.wait(), Error::Lost { .. });
        drop(shared);
        assert_eq!(pool.stats().written_off, 4 * MIB);
        gate.open();
    }

    #[needs(StandIn)]
    fn a_copy_that_fails_gives_its_lease_back_only_if_nothing_was_queued() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, 100);
        let gate = Gate::shut(&stream);
        fail("cuMemcpyHtoDAsync_v2", 1, 0, 1);
        let lease: Lease<u8> =
            refused!(filled(&pool, 1, 64).upload(&mut slice, &stream), Error::Driver { .. })
                .take_buffer()
                .unwrap();
        fail("cuMemcpyHtoDAsync_v2", 1, 1, 1);
        let ranges = [0..1, 1..2].map(|host| CopyRange { host, buffer: 0, offset: 0 });
        let mut error =
            refused!(lease.upload_ranges(&ranges, [&mut slice], &stream), Error::Driver { .. });
        assert!(error.take_buffer::<Lease<u8>>().is_none());
        assert_eq!((pool.stats().in_flight, pool.stats().written_off), (64, 0));
        gate.open();
    }

    #[needs(StandIn)]
    fn a_driver_that_refuses_to_pin_more_gets_smaller_chunks_and_then_a_clear_error() {
        for source in [Source::AllocHost, Source::HugePages, Source::Shared, Source::Expandable] {
            let pool = Pool::builder().limit(GIB).source(source).build(&context()).unwrap();
            sim(&format!("cap host {}", 256 * MIB));
            let mut held: Vec<_> = std::iter::from_fn(|| pool.lease::<u8>(3 * MIB).ok()).collect();
            assert_eq!(held.len(), 85);
            for result in [
                pool.lease::<u8>(3 * MIB),
                pool.lease_timeout(3 * MIB, FOREVER),
                block_on(pool.lease_async(3 * MIB)),
            ] {
                let error = refused!(result, Error::OutOfMemory { .. });
                assert_says(&error, &["pinning host memory", &pool.stats().reserved.to_string()]);
            }
            held.pop();
            assert_all(&filled(&pool, 1, 3 * MIB), 1);
            drop(held);
            assert_eq!(pool.lease::<u8>(200 * MIB).unwrap().len(), 200 * MIB);
        }
        refused!(Pool::builder().reserve(257 * MIB).build(&context()), Error::OutOfMemory { .. });
    }

    #[needs(StandIn)]
    fn when_the_driver_refuses_to_pin_a_lease_waits_for_dropped_copies() {
        let (pool, stream) = (
            Pool::builder().limit(GIB).reserve(2 * MIB).build(&context()).unwrap(),
            context().new_stream().unwrap(),
        );
        let mut slice = zeros(&stream, 2 * MIB);
        sim("cap host 0");
        for timeout in [None, Some(FOREVER)] {
            let gate = Gate::shut(&stream);
            drop(filled(&pool, 1, 2 * MIB).upload(&mut slice, &stream).unwrap());
            refused!(pool.lease::<u8>(4 * MIB), Error::OutOfMemory { .. });
            let lease = || {
                timeout.map_or_else(
                    || pool.lease::<u8>(MIB),
                    |timeout| pool.lease_timeout(MIB, timeout),
                )
            };
            gate.holds_back(lease).unwrap();
        }
    }

    #[needs(StandIn)]
    fn a_failure_to_unpin_is_reported_and_stays_counted() {
        allow_leaks();
        let (pool, _) = setup(2 * MIB);
        fail("cuMemFreeHost", ILLEGAL_ADDRESS, 0, 1);
        let logged =
            logs(|| drop(refused!(pool.trim(), Error::Driver { call: "cuMemFreeHost", .. })));
        assert_says(&logged, &["WARN", "could not give back"]);
        assert_eq!(
            (pool.stats().reserved, pool.stats().written_off, pool.stats().free),
            (2 * MIB, 2 * MIB, 0)
        );
        refused!(pool.lease::<u8>(1), Error::Exhausted { .. });
    }

    #[needs(StandIn)]
    fn a_device_use_that_goes_unrecorded_writes_the_block_off() {
        allow_leaks();
        let context = context();
        let stream = context.new_stream().unwrap();
        for through_cudarc in [true, false] {
            let device = device_pool(&context, MIB);
            let lease = device.lease::<u8>(MIB, &stream).unwrap();
            let guards = (
                through_cudarc.then(|| lease.device_ptr(&stream)),
                (!through_cudarc).then(|| lease.read_on(&stream)),
            );
            fail("cuEventRecord", ILLEGAL_ADDRESS, 0, 1);
            drop(guards);
            refused!(lease.read_on(&stream), Error::Driver { .. });
            drop(lease);
            refused!(device.lease_timeout::<u8>(1, &stream, FOREVER), Error::Lost { .. });
        }
    }
);
