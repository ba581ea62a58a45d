//! Settings, statistics, giving memory back, and the modes for finding bugs.

use crate::support::*;

fn from_json(json: &str) -> Result<Config, serde_json::Error> {
    serde_json::from_str(json)
}

fn from_env(variables: &[(&str, &str)]) -> String {
    let output =
        child("child_prints_its_settings", &[variables, &[("SUITE_DRIVER", "none")]].concat());
    String::from_utf8(output.stdout).unwrap()
}

tests!(
    #[needs(Child)]
    fn child_prints_its_settings() {
        match Config::from_env() {
            Ok(config) => print!("{:?} {:?} {:?}", config.limit, config.reserve, config.source),
            Err(error) => print!("{error}"),
        }
    }

    #[needs(Nothing)]
    fn the_environment_is_read_and_a_bad_value_named() {
        assert_eq!(from_env(&[]), "None None None");
        let all = [
            ("PINPOOL_LIMIT", "4GiB\r"),
            ("PINPOOL_RESERVE", " 1.5G"),
            ("PINPOOL_SOURCE", "Huge-Pages"),
        ];
        assert_eq!(from_env(&all), "Some(4294967296) Some(1500000000) Some(HugePages)");
        for (key, value) in
            [("PINPOOL_LIMIT", "lots"), ("PINPOOL_RESERVE", ""), ("PINPOOL_SOURCE", "disk")]
        {
            assert_says(&from_env(&[(key, value)]), &[key, &format!("{value:?}")]);
        }
    }

    #[needs(Child)]
    fn child_has_every_setting() {
        let json = r#"{"limit": 8192, "reserve": 4096, "source": "shared", "numa_node": 3,
            "release_idle_after": 1.5, "check": true, "scrub": true, "copy_kernel": false}"#;
        assert_eq!(Config::from_env().unwrap(), from_json(json).unwrap());
        assert!(!format!("{:?}", Config::from_env()).contains("None"));
    }

    #[needs(Nothing)]
    fn every_setting_has_a_variable() {
        let all = [
            ("PINPOOL_LIMIT", "8KiB"),
            ("PINPOOL_RESERVE", "4096"),
            ("PINPOOL_SOURCE", "shared"),
            ("PINPOOL_NUMA_NODE", "3"),
            ("PINPOOL_RELEASE_IDLE_AFTER", "1.5\r"),
            ("PINPOOL_CHECK", "True"),
            ("PINPOOL_SCRUB", "1"),
            ("PINPOOL_COPY_KERNEL", "0"),
        ];
        quiet_child("child_has_every_setting", &all);
        for (key, _) in all {
            assert_says(&from_env(&[(key, "-1")]), &[key, "\"-1\""]);
        }
    }

    #[needs(Nothing)]
    fn only_a_variable_that_looks_like_a_setting_is_refused() {
        let misspelt = [
            "PINPOOL_LIMT",
            "PINPOOL_LIMITS",
            "PINPOOL_RESREVED",
            "PINPOOL__SOURCE",
            "pinpool_limit",
            "PINPOOL_Source",
        ];
        for key in misspelt {
            assert_says(&from_env(&[(key, "1")]), &[key, "no such variable"]);
        }
        let of_services = [
            "PINPOOL_DEMO_SERVICE_PORT",
            "PINPOOL_PORT",
            "PINPOOL_SERVICE_HOST",
            "PINPOOL_PORT_80_TCP_ADDR",
            "PINPOOL_NAME",
            "PINPOOL_LIMIT_SERVICE_HOST",
            "PINPOOL_LIMIT_PORT",
            "PINPOOL_ENV_LIMIT",
            "PINPOOL_ENV_PINPOOL_LIMIT",
        ];
        assert_eq!(from_env(&of_services.map(|key| (key, "80"))), "None None None");
    }

    #[needs(Nothing)]
    fn sizes_are_read_as_people_write_them() {
        let size = |text: &str| {
            from_json(&format!(r#"{{"limit": {text}}}"#)).map(|config| config.limit.unwrap())
        };
        let sizes = [
            (r#""4GiB""#, 4 * GIB),
            (r#""4 gb""#, 4_000_000_000),
            (r#""1.5G""#, 1_500_000_000),
            (r#""512Mi""#, 512 * MIB),
            ("4096", 4096),
            ("1e9", 1_000_000_000),
        ];
        sizes
            .into_iter()
            .for_each(|(text, bytes)| assert_eq!(size(text).unwrap(), bytes, "{text}"));
        let (quarter, default) =
            (size(r#""25%""#).unwrap(), Pool::builder().build_unpinned().unwrap().stats().limit);
        assert!(default <= quarter && quarter - default < 16 * MIB);
        assert_eq!(size(r#""100 %""#).unwrap() / 4, quarter);
        for bad in [
            r#""1,5G""#,
            r#""1 5G""#,
            r#""101%""#,
            r#""nan%""#,
            "-1",
            "0.25",
            r#""4 GiBs""#,
            r#""99999EB""#,
            "true",
            "[1]",
        ] {
            assert_says(&size(bad).expect_err(bad), &["`limit`"]);
        }
    }

    #[needs(Nothing)]
    fn a_config_overrides_only_what_it_names() {
        let json = r#"{"reserve": "1MiB", "source": "expandable", "numa_node": 1, "release_idle_after": 1.5, "check": false, "scrub": true}"#;
        let config = from_json(json).unwrap();
        assert_eq!((config.source, config.numa_node), (Some(Source::Expandable), Some(1)));
        assert_eq!(
            (config.release_idle_after, config.check, config.scrub),
            (Some(Duration::from_millis(1500)), Some(false), Some(true))
        );
        let stats = Pool::builder()
            .limit(8 * MIB)
            .reserve(2 * MIB)
            .config(config)
            .build_unpinned()
            .unwrap()
            .stats();
        assert_eq!((stats.limit, stats.reserved), (8 * MIB, MIB));
        for (key, value) in [
            ("limt", "1"),
            ("check", "2"),
            ("numa_node", "-1"),
            ("release_idle_after", "-1"),
            ("source", "3"),
        ] {
            assert_says(
                &from_json(&format!(r#"{{"{key}": {value}}}"#)).unwrap_err(),
                &[&format!("`{key}`")],
            );
        }
    }

    #[needs(Driver)]
    fn statistics_add_up_print_and_serialise() {
        let (pool, stream) = setup(8 * MIB);
        let mut slice = zeros(&stream, 2 * MIB);
        let _held = [pool.lease::<u8>(1000).unwrap(), pool.lease::<u8>(1000).unwrap()];
        let _copy = filled(&pool, 1, 2 * MIB).upload(&mut slice, &stream).unwrap();
        (0..3).for_each(|_| drop(pool.lease::<u8>(MIB).unwrap()));
        let stats = assert_matches_walk(&pool);
        assert_eq!(
            (stats.leased, stats.in_flight, stats.cached, stats.rounding),
            (2048, 2 * MIB, MIB, 48)
        );
        assert_eq!(
            (stats.largest_free_run, stats.cache_hits, stats.cache_misses, stats.pin_calls),
            (5 * MIB - 4096, 2, 4, 1)
        );
        assert!(stats.pin_time > Duration::ZERO);
        assert_says(
            &stats,
            &[
                "  leased                     2048     2.00 KiB\n",
                "= reserved                8388608     8.00 MiB\n",
            ],
        );
        assert_eq!(serde_json::to_value(stats).unwrap()["in_flight"], 2 * MIB);

        let classes = pool.class_stats();
        let rows: Vec<_> =
            classes.classes.iter().map(|row| (row.block_size, row.in_use, row.cached)).collect();
        assert_eq!(rows, [(1024, 2, 0), (MIB, 0, 1), (2 * MIB, 1, 0)]);
        assert_says(&classes, &["1.00 KiB         2         0     2.00 KiB"]);
        drop(pool.lease::<u8>(MIB).unwrap());
        assert_eq!(pool.stats().cache_hits, 3, "reading the figures emptied a cache");
    }

    #[needs(Driver)]
    fn an_error_converts_to_an_io_error_and_back() {
        use std::io::{self, ErrorKind};
        let (pool, stream) = setup(MIB);
        let empty = tempfile::tempfile().unwrap();
        let short = pool.upload_file(&empty, 0..1, &mut zeros(&stream, 1), &stream).unwrap_err();
        let odd = filled(&pool, 1, MIB - 1).cast::<u16>().unwrap_err();
        let errors = [
            (short, ErrorKind::UnexpectedEof),
            (pool.lease::<u8>(1).unwrap_err(), ErrorKind::OutOfMemory),
            (pool.lease_timeout::<u8>(1, Duration::ZERO).unwrap_err(), ErrorKind::TimedOut),
            (pinpool::context(999).unwrap_err(), ErrorKind::NotFound),
            (odd, ErrorKind::InvalidInput),
        ];
        for (error, kind) in errors {
            let (message, error) = (error.to_string(), io::Error::from(error));
            assert_eq!((error.kind(), error.to_string()), (kind, message));
            let lease = error.downcast::<Error>().unwrap().take_buffer::<Lease<u8>>();
            assert_eq!(lease.is_some(), kind == ErrorKind::InvalidInput);
        }
    }

    #[needs(Nothing)]
    fn the_sizing_formula_for_a_loader_holds_for_any_batch() {
        let sizes = (1..70 * KIB).step_by(61).chain((70 * KIB..3 * MIB).step_by(99_991));
        let mut rng = fastrand::Rng::with_seed(1);
        for (batch, workers) in
            sizes.flat_map(|batch| [1, 3, 8, 40].map(|workers| (batch, workers)))
        {
            // As in docs/tuning.md.
            let pool = reserved(2 * workers * (batch + batch / 16).next_multiple_of(4 * KIB));
            let mut held = Vec::new();
            for _ in 0..3 {
                let lease = || {
                    pool.try_lease::<u8>(batch)
                        .unwrap_or_else(|error| panic!("{workers} workers: {error}"))
                };
                held.resize_with(2 * workers, lease);
                held.retain(|_| rng.bool());
            }
        }
    }

    #[needs(Nothing)]
    fn growth_and_trimming_are_logged() {
        let pool = unpinned(8 * MIB);
        assert_says(&logs(|| drop(pool.lease::<u8>(4 * MIB))), &["grew the pool", "bytes=4194304"]);
        assert_says(&logs(|| drop(pool.trim())), &["gave back a chunk", "bytes=4194304"]);
    }

    #[needs(Nothing)]
    fn trimming_stops_at_its_target() {
        let pool = unpinned(64 * MIB);
        drop([8, 10, 12, 16].map(|size| pool.lease::<u8>(size * MIB).unwrap()));
        let trimmed = [46, 36, 19, 8, 7].map(|target| pool.trim_to(target * MIB).unwrap() / MIB);
        assert_eq!(trimmed, [0, 10, 24, 12, 0]);
    }

    #[needs(Driver)]
    fn idle_memory_is_released_and_busy_memory_is_kept() {
        let (context, idle) = (context(), Duration::from_millis(50));
        let pool =
            Pool::builder().limit(64 * MIB).release_idle_after(idle).build(&context).unwrap();
        let held = filled(&pool, 1, 8 * MIB);
        drop(pool.lease::<u8>(16 * MIB).unwrap());
        eventually("the idle chunk goes", || pool.stats().reserved == 8 * MIB);
        assert_all(&held, 1);
        drop(held);
        eventually("the cached block goes too", || pool.stats().reserved == 0);

        let pool =
            Pool::builder().limit(64 * MIB).release_idle_after(10 * idle).build(&context).unwrap();
        for _ in 0..240 {
            drop(pool.lease::<u8>(8 * MIB).unwrap());
            thread::sleep(idle / 10);
        }
        assert_eq!(pool.stats().pin_calls, 1);

        let device = DevicePool::builder().release_idle_after(idle).build(&context).unwrap();
        drop(device.lease_zeroed::<u8>(MIB, &context.default_stream()).unwrap());
        eventually("the device's chunk goes", || device.stats().reserved == 0);
    }

    #[needs(Nothing)]
    fn checking_reports_a_write_after_return() {
        let pool = Pool::builder().limit(MIB).check(true).build_unpinned().unwrap();
        let stale = filled(&pool, 1, 4 * KIB).as_mut_ptr().wrapping_add(77);
        assert_all(&pool.lease::<u8>(4 * KIB).unwrap(), 0xDB);
        write_behind_the_pools_back(stale);
        let error = refused!(pool.lease::<u8>(MIB), Error::WriteAfterReturn { .. });
        assert_says(&error, &[&format!("{stale:p}")]);
        assert_all(&pool.lease::<u8>(MIB).unwrap(), 0xDB);
        write_behind_the_pools_back(stale);
        assert_says(&logs(|| drop(pool)), &["ERROR", &format!("{stale:p}")]);
    }

    #[needs(Driver)]
    fn scrubbing_leaves_no_tenants_bytes_and_spares_copies_in_flight() {
        let context = context();
        let (pool, stream) = (
            Pool::builder().limit(2 * MIB).scrub(true).build(&context).unwrap(),
            context.new_stream().unwrap(),
        );
        let (mut slice, mut short) =
            (on_device(&stream, &vec![9_u8; MIB]), filled(&pool, 1, 2 * MIB));
        short.truncate(1);
        drop(short);
        assert_all(&pool.lease::<u8>(2 * MIB).unwrap(), 0);
        let gate = Gate::shut(&stream);
        drop((
            pool.download(&slice, &stream).unwrap(),
            filled(&pool, 2, MIB).upload(&mut slice, &stream).unwrap(),
        ));
        assert_all(&gate.holds_back(|| pool.lease::<u8>(2 * MIB).unwrap()), 0);
        assert_all(&read(&stream, &slice), 2);
    }

    #[needs(Child)]
    fn child_reads_outside_a_lease() {
        let pool = unpinned(MIB);
        let mut lease = Some(filled(&pool, 1, 100));
        let mut pointer = lease.as_ref().unwrap().as_ptr();
        match std::env::var("WHERE").unwrap().as_str() {
            "returned" => lease = None,
            _ => pointer = pointer.wrapping_add(104),
        }
        // SAFETY: it is not; the sanitizer ends the process here. The memory is mapped, though.
        drop((unsafe { pointer.read_volatile() }, lease));
    }

    #[needs(Asan)]
    fn address_sanitizer_sees_free_blocks_as_poisoned() {
        for place in ["returned", "past the end"] {
            let output = child("child_reads_outside_a_lease", &[("WHERE", place)]);
            assert_says(&String::from_utf8_lossy(&output.stderr), &["use-after-poison"]);
        }
    }
);

/// Writes a zero as a stray DMA would, unseen by a sanitizer.
fn write_behind_the_pools_back(pointer: *mut u8) {
    #[cfg(asan)]
    {
        // SAFETY: this is the sanitizer's signature, and it writes only to its shadow memory.
        unsafe extern "C" {
            safe fn __asan_unpoison_memory_region(pointer: *mut u8, len: usize);
        }
        __asan_unpoison_memory_region(pointer, 1);
    }
    // SAFETY: the pool still has the memory mapped, and no reference to it is alive.
    unsafe { pointer.write_volatile(0) }
}
