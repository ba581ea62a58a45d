//! Missing and old drivers, other devices, drop orders, exit, fork and graph capture.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::support::*;

/// Runs a child on a copy of the stand-in that lacks these symbols.
fn without_symbols(child: &str, symbols: &[&str]) {
    let mut library = std::fs::read(stand_in::path()).unwrap();
    for symbol in symbols {
        // The exported names come first in the file. Windows needs them to stay in order.
        let name = format!("\0{symbol}\0");
        let at = library.windows(name.len()).position(|bytes| bytes == name.as_bytes()).unwrap();
        library[at + symbol.len()] -= 1;
    }
    let folder = tempfile::tempdir_in(stand_in::path().parent().unwrap()).unwrap();
    let copy = folder.path().join(stand_in::path().file_name().unwrap());
    std::fs::write(&copy, library).unwrap();
    quiet_child(child, &[("SUITE_DRIVER", copy.to_str().unwrap())]);
}

/// Runs `work` in a forked child, and returns whether it succeeded within ten seconds.
#[cfg(unix)]
pub fn in_fork(work: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `work`, and leaves without running anything of the parent's.
    unsafe {
        let (pid, mut status) = (libc::fork(), 0);
        if pid == 0 {
            libc::alarm(10);
            libc::_exit(i32::from(!work()));
        }
        libc::waitpid(pid, &mut status, 0) == pid && status == 0
    }
}

#[cfg(not(unix))]
pub fn in_fork(_: impl FnOnce() -> bool) -> bool {
    unreachable!("the test needs Unix")
}

tests!(
    #[needs(Child)]
    fn child_without_a_gpu() {
        let error = refused!(pinpool::context(0), Error::NoDriver { .. } | Error::NoDevice { .. });
        assert_says(&error, &[&std::env::var("EXPECTED").unwrap(), "build_unpinned"]);
        assert!(!format!("{error:?}").is_empty());
        assert_all(&filled(&unpinned(MIB), 1, 100), 1);
    }

    #[needs(StandIn)]
    fn no_driver_and_a_stub_are_clear_errors() {
        let variables = [
            ("SUITE_DRIVER", "none"),
            ("LD_LIBRARY_PATH", ""),
            ("CUDA_VISIBLE_DEVICES", ""),
            ("EXPECTED", "no CUDA d"),
        ];
        quiet_child("child_without_a_gpu", &variables);
        quiet_child("child_without_a_gpu", &[("SIM_CUDA_INIT", "34"), ("EXPECTED", "stub")]);
    }

    #[needs(Driver)]
    fn no_device_is_a_clear_error() {
        let variables =
            [("SIM_CUDA_INIT", "100"), ("CUDA_VISIBLE_DEVICES", ""), ("EXPECTED", "sees 0")];
        let driver = if on_stand_in() { &[][..] } else { &[("SUITE_DRIVER", "none")] };
        quiet_child("child_without_a_gpu", &[&variables[..], driver].concat());
        refused!(pinpool::context(usize::MAX), Error::NoDevice { .. });
    }

    #[needs(Child)]
    fn child_on_an_old_driver() {
        let context = context();
        let expandable = Pool::builder().source(Source::Expandable).build(&context);
        assert_says(&refused!(expandable, Error::Unsupported { .. }), &["12.2"]);
        assert_says(
            &refused!(DevicePool::new(&context), Error::Unsupported { .. }),
            &["cuMemPoolCreate"],
        );
        let tests =
            [crate::reuse::tests, crate::copies::tests].into_iter().flat_map(|tests| tests());
        let wanted =
            |test: &Test| test.name.contains("per_thread") || test.name.contains("before_a_gate");
        tests.filter(wanted).for_each(|test| (test.body)());
    }

    #[needs(Child)]
    fn child_without_stream_ids() {
        crate::device_order::tests().into_iter().for_each(|test| (test.body)());
        assert_eq!(sim("violations"), 0);
    }

    #[needs(Child)]
    fn child_on_a_library_that_is_no_driver() {
        assert_says(&refused!(pinpool::context(0), Error::NoDriver { .. }), &["cuDeviceGet"]);
    }

    #[needs(StandIn)]
    fn an_old_driver_works_and_says_what_it_lacks() {
        without_symbols(
            "child_on_an_old_driver",
            &["cuStreamGetId", "cuMemPoolCreate", "cuMemGetAllocationGranularity"],
        );
        without_symbols("child_without_stream_ids", &["cuStreamGetId"]);
        without_symbols("child_on_a_library_that_is_no_driver", &["cuDeviceGet"]);
    }

    #[needs(Child)]
    fn child_without_membarrier() {
        forbid_membarrier();
        let tests =
            [crate::threads::tests, crate::waiting::tests].into_iter().flat_map(|tests| tests());
        let wanted = |test: &Test| test.name.contains("thieves") || test.name.contains("wake_up");
        tests.filter(wanted).for_each(|test| (test.body)());
        let pool = unpinned(MIB);
        (0..10).for_each(|_| drop(pool.lease::<u8>(100).unwrap()));
        assert_eq!(pool.stats().cache_hits, 9);
    }

    #[needs(Seccomp)]
    fn caches_work_where_membarrier_is_forbidden() {
        quiet_child("child_without_membarrier", &[("SUITE_DRIVER", "none")]);
    }

    #[needs(StandIn)]
    fn a_pool_on_another_device_leaves_device_0_and_each_threads_context_alone() {
        for (source, bound) in [
            (Source::AllocHost, false),
            (Source::HugePages, true),
            (Source::Shared, true),
            (Source::Expandable, true),
        ] {
            let (zero, one) = (context(), pinpool::context(1).unwrap());
            let stream = one.new_stream().unwrap();
            let thread = thread::spawn(move || {
                if bound {
                    zero.bind_to_thread().unwrap();
                }
                let (before, touched) = (current_context(), sim("touched 0"));
                let pool = Pool::builder().limit(8 * MIB).source(source).build(&one).unwrap();
                let device = device_pool(&one, 8 * MIB);
                let uploaded = device
                    .upload(pool.lease_timeout::<u8>(100, FOREVER).unwrap(), &stream)
                    .unwrap();
                let copy = pool.download(&uploaded, &stream).unwrap();
                drop(block_on(pool.download(&uploaded, &stream).unwrap()).unwrap());
                drop(filled(&pool, 1, 100).upload_to_slice(&stream).unwrap());
                pool.trim().unwrap();
                assert_eq!((current_context(), sim("touched 0")), (before, touched));
                // The pool's handles become the last owners of the stream and the context.
                drop((one, stream, device, pool, uploaded, copy));
                assert_eq!(current_context(), before);
            });
            thread.join().unwrap();
        }
    }

    #[needs(Driver)]
    fn a_thread_with_no_context_is_left_with_none() {
        let (pool, stream) = setup(MIB);
        let (device, mut slice) = (device_pool(stream.context(), MIB), zeros(&stream, 100));
        thread::scope(|scope| {
            scope.spawn(|| {
                let lease =
                    filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap().wait().unwrap();
                assert_eq!(
                    device.upload(lease, &stream).unwrap().to_vec(&stream).unwrap(),
                    [1; 100]
                );
                drop((pool, device));
                assert_eq!(current_context(), 0);
            });
        });
    }

    #[needs(StandIn)]
    fn one_host_pool_feeds_two_devices() {
        for source in [Source::AllocHost, Source::HugePages, Source::Expandable] {
            let streams = [context(), pinpool::context(1).unwrap()]
                .map(|context| context.new_stream().unwrap());
            let pool =
                Pool::builder().limit(16 * MIB).source(source).build(streams[0].context()).unwrap();
            let mut held = Vec::new();
            for (byte, stream) in (0..6).zip(streams.iter().cycle()) {
                let mut slice = zeros(stream, 2 * MIB);
                held.push(
                    filled(&pool, byte, 2 * MIB)
                        .upload(&mut slice, stream)
                        .unwrap()
                        .wait()
                        .unwrap(),
                );
                assert_all(&read(stream, &slice), byte);
            }
        }
    }

    #[needs(Driver)]
    fn every_drop_order_is_clean() {
        let orders = (0..256_usize).map(|n| [n & 3, n >> 2 & 3, n >> 4 & 3, n >> 6]);
        for order in orders.filter(|order| (0..4).all(|index| order.contains(&index))) {
            // On the stand-in nothing else holds this context, so it is really destroyed.
            let context = if on_stand_in() { pinpool::context(1).unwrap() } else { context() };
            let (stream, pool) = (
                context.new_stream().unwrap(),
                Pool::builder().limit(2 * MIB).build(&context).unwrap(),
            );
            let device = device_pool(&context, 2 * MIB);
            let leases =
                (filled(&pool, 1, 100), device.upload(filled(&pool, 2, 100), &stream).unwrap());
            let address = leases.0.as_ptr();
            let mut owners: [Option<Box<dyn Send>>; 4] = [
                Some(Box::new(context)),
                Some(Box::new(stream)),
                Some(Box::new((pool, device))),
                Some(Box::new(leases)),
            ];
            order.into_iter().for_each(|index| owners[index] = None);
            assert_eq!(pointer_info(&self::context(), address).unwrap().kind, MemoryKind::Pageable);
        }
    }

    #[needs(Child)]
    fn child_exits_with_copies_in_flight() {
        static POOL: OnceLock<Pool> = OnceLock::new();
        #[cfg(unix)]
        // SAFETY: this only sets a timer, which turns a start or an exit that hangs into a failure.
        unsafe {
            libc::alarm(60)
        };
        let stream = context().new_stream().unwrap();
        let pool =
            POOL.get_or_init(|| Pool::builder().limit(8 * MIB).build(stream.context()).unwrap());
        let mut slice = zeros(&stream, MIB);
        let mut upload =
            || pool.lease_timeout::<u8>(MIB, FOREVER).unwrap().upload(&mut slice, &stream).unwrap();
        (0..20).for_each(|_| drop(upload()));
        let mut awaited = upload();
        _ = poll_once(&mut awaited);
        std::process::exit(0);
    }

    #[needs(Driver)]
    fn a_hundred_processes_exit_with_copies_in_flight() {
        // A context with the suite's 32 queues takes over a second to start.
        let run = |_| {
            quiet_child(
                "child_exits_with_copies_in_flight",
                &[("CUDA_DEVICE_MAX_CONNECTIONS", "1")],
            )
        };
        on_threads(4, |_| (0..25).for_each(run));
    }

    #[needs(Driver, Fork)]
    fn a_forked_child_gets_errors_and_leaves_the_parent_intact() {
        let (pool, stream) = setup(8 * MIB);
        let (device, stop) = (device_pool(stream.context(), 2 * MIB), AtomicBool::new(false));
        let mut slice = zeros(&stream, 100);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    while !stop.load(SeqCst) {
                        drop((
                            pool.lease::<u8>(300 * KIB),
                            pool.lease::<u8>(200 * KIB),
                            pool.stats(),
                        ));
                        thread::yield_now();
                    }
                });
            }
            let survived = (0..20).all(|_| {
                drop(filled(&pool, 0, 100));
                let (lease, copy) = (
                    filled(&pool, 7, KIB),
                    filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap(),
                );
                let mut owned =
                    Some((lease, copy, device.lease::<u8>(100, &stream).unwrap(), pool.clone()));
                let forked = |error| matches!(error, Some(Error::Forked { .. }));
                let fine = in_fork(|| {
                    let (lease, copy, on_device, clone) = owned.take().unwrap();
                    let errors = [
                        pool.lease::<u8>(100).err(),
                        pool.lease::<u8>(0).err(),
                        pool.trim().err(),
                        copy.is_done().err(),
                        device.lease::<u8>(100, &stream).err(),
                        on_device.to_vec(&stream).err(),
                        Pool::new(stream.context()).err(),
                        lease.upload(&mut slice, &stream).err(),
                    ];
                    drop((copy, on_device, clone));
                    errors.into_iter().all(forked) && pool.stats().reserved == 0
                });
                fine && *owned.unwrap().0 == [7; KIB]
            });
            stop.store(true, SeqCst);
            assert!(survived);
        });
    }

    #[needs(Fork)]
    fn a_future_dropped_in_a_forked_child_wakes_no_one() {
        let (pool, task) = (reserved(MIB), Arc::new(Wakes::default()));
        let held = pool.lease::<u8>(MIB).unwrap();
        let [mut granted, mut next] = [(); 2].map(|()| Box::pin(pool.lease_async::<u8>(MIB)));
        assert!(poll_once(&mut granted).is_pending() && task.poll(&mut next).is_pending());
        drop(held);
        assert!(in_fork(|| {
            drop(granted);
            task.count() == 0
        }));
        eventually("the parent's own drop passes the block on", || task.count() == 1);
    }

    #[needs(Driver)]
    fn growing_and_polling_break_no_other_threads_capture() {
        let context = untracked_context();
        let (captured, stream) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let (mut target, mut slice) = (on_device(&captured, &[1_u8; 100]), zeros(&stream, 4 * MIB));
        begin_capture(&captured);
        captured.memset_zeros(&mut target).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                for source in [Source::AllocHost, Source::HugePages, Source::Expandable] {
                    let pool =
                        Pool::builder().limit(16 * MIB).source(source).build(&context).unwrap();
                    let device = device_pool(&context, 8 * MIB);
                    let copy = filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap();
                    copy.is_done().unwrap();
                    drop(device.upload(copy.wait().unwrap(), &stream).unwrap());
                    drop(block_on(pool.download(&slice, &stream).unwrap()).unwrap());
                    drop(pool.lease_timeout::<u8>(6 * MIB, FOREVER).unwrap());
                    pool.upload_slice(&[2_u8; 100], &mut slice, &stream).unwrap();
                    assert!(pool.trim().unwrap() > 0 && device.trim().unwrap() > 0);
                }
                drop(
                    Registered::new(&context, vec![0_u8; 100], RegisterFlags::DEVICE_MAP).unwrap(),
                );
            });
        });
        end_capture(&captured).launch().unwrap();
        assert_all(&read(&captured, &target), 0);
    }
);
