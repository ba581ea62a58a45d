//! The loader: its order, its bounds, its batches and its failures.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
    mpsc,
};

use crate::support::*;

const BRIEF: Duration = Duration::from_millis(20);

fn tokens(index: usize) -> Vec<u32> {
    (0..index as u32 * 37 % 500).map(|at| at + 1000 * index as u32).collect()
}

/// Parts of three types, whose lengths differ from batch to batch, all written at once.
fn mixed(index: usize, draft: Draft<'_>) -> WorkResult {
    thread::sleep(Duration::from_micros(index as u64 * 7919 % 500));
    let draft = draft.part::<u8>("flags", index % 3).part::<u32>("tokens", tokens(index).len());
    let mut parts = draft.part::<f64>("weight", 1).lease()?;
    let (weight, flags) = (parts.take::<f64>("weight")?, parts.take::<u8>("flags")?);
    parts.take::<u32>("tokens")?.copy_from_slice(&tokens(index));
    flags.fill(index as u8);
    weight[0] = index as f64;
    Ok(())
}

fn check_mixed(batch: Result<Batch>) -> usize {
    let batch = batch.unwrap();
    let index = batch.index();
    assert_eq!(batch.to_vec::<u8>("flags").unwrap(), vec![index as u8; index % 3]);
    assert_eq!(batch.to_vec::<u32>("tokens").unwrap(), tokens(index));
    assert_eq!(batch.to_vec::<f64>("weight").unwrap(), [index as f64]);
    index
}

/// One part of `len(index)` bytes, all of which are the index.
fn bytes(len: fn(usize) -> usize) -> impl Fn(usize, Draft<'_>) -> WorkResult {
    move |index, draft| {
        draft.part::<u8>("bytes", len(index)).lease()?.take("bytes")?.fill(index as u8);
        Ok(())
    }
}

fn with_limits(host: usize, device: usize) -> (LoaderBuilder, Pool, DevicePool) {
    let context = context();
    let (pool, device) =
        (Pool::builder().limit(host).build(&context).unwrap(), device_pool(&context, device));
    (pool.loader().workers(4).device(&device, &context.new_stream().unwrap()), pool, device)
}

/// A loader of `mixed` batches with a depth of four, and the numbers that its function has been called for.
fn watched(builder: LoaderBuilder, count: usize) -> (Loader, impl Fn() -> Vec<usize>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let theirs = Arc::clone(&calls);
    let fill = move |index, draft: Draft<'_>| {
        theirs.lock().unwrap().push(index);
        mixed(index, draft)
    };
    (builder.workers(2).depth(4).start(count, fill).unwrap(), move || calls.lock().unwrap().clone())
}

tests!(
    #[needs(Driver)]
    fn a_part_that_is_not_taken_is_zeros() {
        const NAMES: [&str; 3] = ["a", "b", "c"];
        // The bits of a batch's number say which parts it takes, and the first takes all.
        let takes = |index: usize, part: usize| index >> part & 1 == 0;
        let fill = move |index, draft: Draft<'_>| {
            let draft = NAMES.into_iter().fold(draft, |draft, name| draft.part::<u8>(name, 1300));
            let mut parts = draft.lease()?;
            for (part, name) in NAMES.into_iter().enumerate() {
                match takes(index, part) {
                    true => parts.take(name)?.fill(7_u8),
                    false => assert!(parts.take::<u32>(name).is_err()),
                }
            }
            Ok(())
        };
        for builder in [reserved(8 * KIB).loader(), with_limits(8 * KIB, 8 * KIB).0] {
            for index in 0..8 {
                let fill = move |number: usize, draft: Draft<'_>| fill(number * index, draft);
                let batch =
                    builder.start(2, fill).unwrap().map(Result::unwrap).fold(None, |_, batch| {
                        Some(NAMES.map(|name| batch.to_vec::<u8>(name).unwrap()))
                    });
                for (part, bytes) in batch.unwrap().iter().enumerate() {
                    assert_all(bytes, if takes(index, part) { 7 } else { 0 });
                }
            }
        }
    }

    #[needs(Driver)]
    fn skipping_fills_only_the_batches_under_way() {
        type Way = fn(Loader) -> Vec<usize>;
        fn all(batches: impl IntoIterator<Item = Result<Batch>>) -> Vec<usize> {
            batches.into_iter().map(check_mixed).collect()
        }
        let ways: [(Way, &[usize]); 9] = [
            (|loader| all(loader.skip(500)), &[500, 501, 502]),
            (|loader| loader.skip(502).fold(vec![], |_, batch| all([batch])), &[502]),
            (|mut loader| all(loader.by_ref().skip(501)), &[501, 502]),
            (|mut loader| all(loader.nth(502)), &[502]),
            (|mut loader| all(block_on(loader.nth_async(502))), &[502]),
            (|loader| all(loader.last()), &[502]),
            (|loader| all(loader.skip(usize::MAX)), &[]),
            (|mut loader| all(loader.nth(503).or(loader.next())), &[]),
            (|loader| Vec::with_capacity(loader.count()), &[]),
        ];
        for builder in [unpinned(MIB).loader(), with_limits(4 * KIB, 4 * KIB).0] {
            for (way, expected) in ways {
                let (loader, calls) = watched(builder.clone(), 503);
                assert_eq!(way(loader), expected);
                let mut later = Vec::from_iter(calls().into_iter().filter(|&index| index >= 4));
                later.sort_unstable();
                assert_eq!(later, expected);
            }
            let (loader, calls) = watched(builder, 503);
            assert_eq!(all(loader.step_by(100)), [0, 100, 200, 300, 400, 500]);
            assert!(calls().iter().all(|index| index % 100 <= 4), "{:?}", calls());
        }
    }

    #[needs(Nothing)]
    fn a_skipped_batch_that_no_worker_has_is_not_filled_and_its_error_is_dropped() {
        let ((has_begun, begun), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let released = Mutex::new(released);
        let fill = move |index, draft: Draft<'_>| {
            has_begun.send(index)?;
            if index == 0 {
                released.lock().unwrap().recv()?;
            }
            mixed(index, draft)
        };
        let loader = unpinned(MIB).loader().workers(1).depth(8).start(7, fill).unwrap();
        assert_eq!(begun.recv(), Ok(0));
        let rest = loader.skip(5);
        drop(release);
        assert!(rest.map(check_mixed).eq(5..7) && begun.iter().eq(5..7));
    }

    #[needs(Nothing)]
    fn any_mix_of_skips_gives_the_batches_and_the_length_that_a_range_would() {
        for seed in search_seeds(100) {
            let (mut rng, pool) = (fastrand::Rng::with_seed(seed), unpinned(64 * KIB));
            let (count, in_order) = (rng.usize(..30), rng.bool());
            let (mut loader, _) = watched(pool.loader().in_order(in_order), count);
            let mut left = Vec::from_iter(0..count);
            while !left.is_empty() {
                assert_eq!(loader.size_hint(), (left.len(), Some(left.len())), "seed {seed}");
                let n = rng.usize(..7) * rng.usize(..2);
                left.drain(..n.min(left.len()));
                let Some(index) = loader.nth(n).map(check_mixed) else { break };
                let at = left.binary_search(&index).unwrap_or_else(|_| panic!("seed {seed}"));
                assert!(at == 0 || !in_order, "seed {seed}");
                left.remove(at);
            }
            assert!(left.is_empty() && loader.len() == 0 && loader.next().is_none(), "seed {seed}");
            drop(loader);
            assert_eq!(pool.stats().leased, 0);
        }
        let start = || unpinned(MIB).loader().start(10, mixed).unwrap();
        assert_eq!([start().count(), start().skip(3).len(), start().step_by(4).len()], [10, 7, 3]);
    }

    #[needs(Nothing)]
    fn an_unpinned_pool_yields_host_batches_in_order() {
        let pool = unpinned(MIB);
        assert!(pool.loader().workers(5).start(200, mixed).unwrap().map(check_mixed).eq(0..200));
        assert!(pool.loader().start(0, mixed).unwrap().next().is_none());
        let batch = pool.loader().start(usize::MAX, mixed).unwrap().nth(2).unwrap().unwrap();
        assert_eq!(
            (batch.is_on_device(), batch.host::<u32>("tokens").unwrap()),
            (false, &*tokens(2))
        );
        assert_says(&batch.device::<u32>("tokens").unwrap_err(), &["on the host"]);
        assert_says(&pool.loader().workers(0).start(1, mixed).unwrap_err(), &["workers"]);
        assert_says(&pool.loader().depth(0).start(1, mixed).unwrap_err(), &["depth"]);
    }

    #[needs(Driver)]
    fn a_pinned_pool_yields_device_batches_of_one_copy_each_blocking_or_awaited() {
        let (pool, stream) = setup(MIB);
        assert!(pool.loader().workers(5).start(100, mixed).unwrap().map(check_mixed).eq(0..100));
        assert!(!on_stand_in() || sim("calls cuMemcpyHtoDAsync_v2") == 100);

        let mut loader = pool.loader().start(50, mixed).unwrap();
        fn sendable<F: Send>(future: F) -> F {
            future
        }
        for index in 0..49 {
            assert_eq!(check_mixed(block_on(sendable(loader.next_async())).unwrap()), index);
        }
        let mut batch = loader.next().unwrap().unwrap();
        assert!(batch.is_on_device() && block_on(loader.next_async()).is_none());
        drop(loader);
        batch.device_mut::<f64>("weight").unwrap().fill_bytes(0, &stream).unwrap();
        assert_eq!(read(&stream, &batch.device::<f64>("weight").unwrap()), [0.0]);
        assert_eq!(batch.device::<u32>("tokens").unwrap().device_ptr(&stream).0 % 256, 0);
        assert_says(&batch.host::<u32>("tokens").unwrap_err(), &["on the device"]);
    }

    #[needs(Nothing)]
    fn a_wrong_name_or_type_is_an_error_and_never_other_bytes() {
        let misuse = |index, draft: Draft<'_>| {
            let mut parts = draft.part::<u32>("a", 1).part::<u8>(["b", "a"][index], 1).lease()?;
            assert_says(&parts.take::<f32>("a").unwrap_err(), &["`u32`", "`f32`"]);
            parts.take::<u32>("a")?;
            assert_says(&parts.take::<u32>("a").unwrap_err(), &["already"]);
            Ok(())
        };
        let mut loader = unpinned(MIB).loader().start(2, misuse).unwrap();
        let batch = loader.next().unwrap().unwrap();
        assert_says(&batch.host::<u8>("c").unwrap_err(), &[r#"no part "c", only ["a", "b"]"#]);
        assert_says(&batch.to_vec::<i32>("a").unwrap_err(), &["`u32`", "`i32`"]);
        assert_says(&loader.next().unwrap().unwrap_err(), &["two parts"]);
    }

    #[needs(Driver)]
    fn any_limits_that_hold_one_batch_make_progress() {
        let len = |index| [MIB, 300 * KIB, 700 * KIB, 1, MIB - 1][index % 5];
        for (host, device, in_order) in
            [(MIB, MIB, true), (MIB, MIB, false), (MIB, 9 * MIB, true), (9 * MIB, MIB, true)]
        {
            let (builder, pool, device) = with_limits(host, device);
            // Later batches ask first.
            let fill = move |index, draft: Draft<'_>| {
                thread::sleep(Duration::from_micros(300 * (3 - index as u64 % 4)));
                bytes(len)(index, draft)
            };
            let check = |batch: Result<Batch>| {
                let batch = batch.unwrap();
                assert!(
                    batch.to_vec::<u8>("bytes").unwrap()
                        == vec![batch.index() as u8; len(batch.index())]
                );
            };
            assert_eq!(builder.in_order(in_order).start(25, fill).unwrap().map(check).count(), 25);
            assert_eq!((pool.stats().leased, device.stats().leased), (0, 0));
        }
    }

    #[needs(Driver)]
    fn a_batch_that_a_pool_can_never_hold_fails_alone() {
        for (host, device, kind) in
            [(MIB, 4 * MIB, PoolKind::Host), (4 * MIB, MIB, PoolKind::Device(0))]
        {
            let mut loader =
                with_limits(host, device).0.start(3, bytes(|index| index % 2 * MIB + 1)).unwrap();
            assert!(loader.next().unwrap().is_ok());
            assert!(
                matches!(loader.next(), Some(Err(Error::TooLarge { pool, .. })) if pool == kind)
            );
            assert_eq!(loader.next().unwrap().unwrap().index(), 2);
        }
    }

    #[needs(Nothing)]
    fn batches_arrive_as_they_finish_if_asked() {
        let (release, released) = mpsc::channel::<()>();
        let released = Mutex::new(released);
        let fill = move |index, draft: Draft<'_>| {
            mixed(index, draft)?;
            _ = (index == 0).then(|| released.lock().unwrap().recv());
            Ok(())
        };
        let mut loader = unpinned(MIB).loader().workers(2).in_order(false).start(9, fill).unwrap();
        let (release, first) = (release, Vec::from_iter(loader.by_ref().take(8).map(check_mixed)));
        drop(release);
        assert!(first.into_iter().eq(1..9) && loader.map(check_mixed).eq([0]));
    }

    #[needs(Driver)]
    fn depth_bounds_the_batches_begun_and_the_host_memory_even_behind_a_stuck_stream() {
        let ((pool, stream), begun) = (setup(8 * MIB), Arc::new(AtomicUsize::new(0)));
        let builder =
            pool.loader().workers(2).depth(3).device(&device_pool(stream.context(), GIB), &stream);
        builder.start(3, bytes(|_| 64 * KIB)).unwrap().for_each(drop);
        let (counter, gate) = (Arc::clone(&begun), Gate::shut(&stream));
        let fill = move |index, draft: Draft<'_>| {
            counter.fetch_add(1, SeqCst);
            bytes(|_| 64 * KIB)(index, draft)
        };
        let mut loader = builder.start(100, fill).unwrap();
        eventually("three uploads are queued", || pool.stats().in_flight == 3 * 64 * KIB);
        assert!(poll_once(&mut Box::pin(loader.next_async())).is_pending());
        thread::sleep(BRIEF);
        assert_eq!(begun.load(SeqCst), 3);
        gate.open();
        assert_eq!(loader.next().unwrap().unwrap().index(), 0);
        eventually("one more is begun", || begun.load(SeqCst) == 4);
    }

    #[needs(Driver)]
    fn a_dropped_batch_is_not_overwritten_under_the_consumers_queued_work() {
        let (builder, pool, _) = with_limits(MIB, 64 * KIB);
        let (mut loader, compute) =
            (builder.start(3, bytes(|_| 64 * KIB)).unwrap(), context().new_stream().unwrap());
        let (batch, lease) = (loader.nth(1).unwrap().unwrap(), filled(&pool, 9, 64 * KIB));
        let gate = Gate::shut(&compute);
        let seen = lease.download(&batch.device("bytes").unwrap(), &compute).unwrap();
        drop(batch);
        let next = gate.holds_back(|| loader.next().unwrap().unwrap());
        assert_all(&seen.wait().unwrap(), 1);
        assert_all(&next.to_vec("bytes").unwrap(), 2);
    }

    #[needs(Driver)]
    fn kept_batches_cause_a_timeout_that_loses_nothing() {
        let on_host = reserved(2 * MIB).loader();
        let context = context();
        let device = DevicePool::builder().limit(2 * MIB).reserve(2 * MIB).build(&context).unwrap();
        let on_device = setup(8 * MIB).0.loader().device(&device, &context.new_stream().unwrap());
        for (builder, kind) in [(on_host, PoolKind::Host), (on_device, PoolKind::Device(0))] {
            let mut loader = builder.timeout(BRIEF).start(5, bytes(|_| MIB)).unwrap();
            let kept = Vec::from_iter(loader.by_ref().take(2).map(Result::unwrap));
            for _ in 0..2 {
                let error = loader.next().unwrap().unwrap_err();
                assert!(
                    matches!(error, Error::Timeout { pool, timeout: BRIEF, requested: MIB, .. } if pool == kind)
                );
                assert_eq!(loader.len(), 3);
            }
            // A wait that is given up leaves no error behind.
            assert!(poll_once(&mut Box::pin(loader.next_async())).is_pending());
            thread::sleep(2 * BRIEF);
            drop(kept);
            let rest = loader.filter(|batch| !matches!(batch, Err(Error::Timeout { .. })));
            assert!(rest.map(|batch| batch.unwrap().index()).eq(2..5));
        }
    }

    #[needs(Nothing)]
    fn neither_a_slow_consumer_nor_a_slow_worker_causes_a_timeout() {
        let timeout = Duration::from_millis(300);
        let slow_first = move |index, draft: Draft<'_>| {
            bytes(|_| MIB)(index, draft)?;
            thread::sleep(if index == 0 { timeout + BRIEF } else { Duration::ZERO });
            Ok(())
        };
        let mut loader =
            reserved(MIB).loader().workers(2).timeout(timeout).start(2, slow_first).unwrap();
        let first = loader.next().unwrap().unwrap();
        thread::sleep(timeout + BRIEF);
        drop(first);
        assert_eq!(loader.next().unwrap().unwrap().index(), 1);
    }

    #[needs(Driver)]
    fn an_error_or_a_panic_arrives_in_place_of_its_batch() {
        let fill = |index, draft: Draft<'_>| match index {
            1 => Err("no such file".into()),
            3 => mixed(index, draft).and(Err("a bad label".into())),
            4 => std::panic::resume_unwind(Box::new(format!(
                "out of range: {:?}",
                mixed(4, draft).is_ok()
            ))),
            5 => Ok(()),
            _ => mixed(index, draft),
        };
        let (builder, pool, _) = with_limits(4 * KIB, 4 * KIB);
        let mut loader = builder.start(7, fill).unwrap();
        for (index, words) in
            ["", "no such file", "", "a bad label", "panicked: out of range", "", ""]
                .iter()
                .enumerate()
        {
            match loader.next().unwrap() {
                Ok(batch) => assert_eq!((batch.index(), *words), (index, "")),
                Err(error) => {
                    assert!(
                        matches!(error, Error::Batch { index: at, .. } if at == index && !words.is_empty())
                    );
                    assert_says(&error, &[words]);
                }
            }
        }
        assert!(loader.next().is_none() && pool.stats().leased == 0);
    }

    #[needs(Driver)]
    fn dropping_it_half_way_stops_it_and_returns_every_block() {
        for (host, device) in [(MIB, 8 * MIB), (8 * MIB, MIB), (64 * MIB, 64 * MIB)] {
            let ((builder, pool, device), begun) =
                (with_limits(host, device), Arc::new(AtomicUsize::new(0)));
            let counter = Arc::clone(&begun);
            let fill = move |index, draft: Draft<'_>| {
                counter.fetch_add(1, SeqCst);
                bytes(|_| MIB)(index, draft)
            };
            let mut loader = builder.timeout(FOREVER).start(usize::MAX, fill).unwrap();
            let kept = loader.nth(2).unwrap().unwrap();
            drop(loader);
            assert!(Arc::strong_count(&begun) == 1 && begun.load(SeqCst) <= 3 + 8);
            assert_eq!((pool.stats().leased, device.stats().leased), (0, MIB));
            assert_all(&kept.to_vec("bytes").unwrap(), 2);
            eventually("the last copies end", || pool.stats().in_flight == 0);
        }
    }

    #[needs(Nothing)]
    fn workers_end_once_every_batch_is_filled() {
        let (pool, held) = (Pool::builder().limit(MIB).build_unpinned().unwrap(), Arc::new(()));
        let theirs = Arc::clone(&held);
        let fill = move |index, draft: Draft<'_>| {
            let _theirs = &theirs;
            bytes(|_| 1)(index, draft)
        };
        let mut loader = pool.loader().workers(2).depth(3).start(5, fill).unwrap();
        loader.nth(1).unwrap().unwrap();
        eventually("they drop the function", || Arc::strong_count(&held) == 1);
        assert_eq!(loader.flatten().count(), 3);
    }

    #[needs(Nothing)]
    fn the_example_turns_big_endian_numbers_and_nothing_else() {
        let fields = "[('a', '>f4'), ('b', '<u2'), ('c', '|S2'), ('d', '>i2', (2,)), ('e', '>c8'), ('f', '>U1')]";
        let turned =
            [3, 2, 1, 0, 4, 5, 6, 7, 9, 8, 11, 10, 15, 14, 13, 12, 19, 18, 17, 16, 23, 22, 21, 20];
        let cases =
            [(fields, &turned[..]), ("'>f8'", &[7, 6, 5, 4, 3, 2, 1, 0]), ("'<f2'", &[0, 1])];
        for (descr, item) in cases {
            let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': (1, 2), }}");
            let (header, data) = (format!("{header:245}\n"), Vec::from_iter(0..item.len() as u8));
            let file =
                file_of(&[b"\x93NUMPY\x01\x00\xF6\x00", header.as_bytes(), &data, &data].concat());
            let records = Arc::new(crate::records::Records::open(file.path()).unwrap());
            let batch =
                records.epoch(&unpinned(MIB).loader(), 0, 1).unwrap().next().unwrap().unwrap();
            assert_eq!(batch.host::<u8>("records").unwrap(), item.repeat(2));
        }
    }

    #[needs(StandIn)]
    fn a_failed_upload_fails_only_its_batch() {
        let (builder, ..) = with_limits(MIB, MIB);
        sim("fail cuMemcpyHtoDAsync_v2 1 1 1");
        let outcomes = builder.depth(1).start(3, mixed).unwrap().map(|batch| batch.is_ok());
        assert!(outcomes.eq([true, false, true]));
    }
);
