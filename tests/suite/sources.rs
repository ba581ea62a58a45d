//! What is particular to each source.

use crate::{environment::in_fork, support::*};

fn build(source: Source, limit: usize) -> Result<Pool> {
    Pool::builder().limit(limit).source(source).build(&context())
}

/// The NUMA policy of the mapping that holds `address`.
fn numa_policy(address: usize) -> String {
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap_or_default();
    let below = |line: &&str| {
        usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap() <= address
    };
    maps.lines().rfind(below).and_then(|line| line.split(' ').nth(1)).unwrap_or("none").into()
}

tests!(
    #[needs(Driver)]
    fn a_program_that_pins_little_holds_little() {
        for (source, most) in
            [(Source::AllocHost, 30_000), (Source::Expandable, 900_000), (Source::Auto, 900_000)]
        {
            let pool = build(source, 8 * GIB).unwrap();
            let _few = [most, 100, 4096, 40_000].map(|len| filled(&pool, 1, len));
            assert!(pool.stats().reserved <= 2 * MIB, "{source:?}: {}", pool.stats());
        }
    }

    #[needs(StandIn, Windows)]
    fn past_half_of_the_memory_an_error_says_that_windows_pins_no_more() {
        let quarter = Pool::new(&context()).unwrap().stats().limit;
        let pool = build(Source::AllocHost, 4 * quarter).unwrap();
        let error = refused!(pool.lease::<u8>(3 * quarter), Error::OutOfMemory { .. });
        assert_says(&error, &["pinning host memory", "Windows", "half"]);
        assert_all(&filled(&pool, 1, MIB), 1);
    }

    /// vLLM, for one, reaches pinned memory from its kernels through this call.
    #[needs(Driver)]
    fn the_driver_gives_the_right_device_address_for_any_byte_of_any_source_but_expandable() {
        let is_right = |source| {
            let (context, pool) = (context(), build(source, GIB).unwrap());
            let leases = [100, 4096, 300_000, 5 * MIB, 40 * MIB].map(|len| filled(&pool, 1, len));
            context.bind_to_thread().unwrap();
            leases.iter().flat_map(|lease| [&lease[0], &lease[lease.len() - 1]]).all(|byte| {
                let (host, mut seen) = (std::ptr::from_ref(byte).cast_mut(), 0);
                // SAFETY: `seen` outlives the call, and the address is only looked up.
                unsafe {
                    cudarc::driver::sys::cuMemHostGetDevicePointer_v2(&mut seen, host.cast(), 0)
                }
                .result()
                .unwrap();
                seen == host.addr() as u64
            })
        };
        assert!([Source::Auto, Source::AllocHost, Source::HugePages].into_iter().all(is_right));
        assert!(!on_stand_in() || !is_right(Source::Expandable));
    }

    #[needs(StandIn)]
    fn auto_has_the_driver_allocate_wherever_registering_is_refused() {
        for (refusal, tries) in [
            ("fail cuMemHostRegister_v2 801 0 99", 1),
            ("fail cuMemHostRegister_v2 800 1 99", 2),
            ("fail cuMemHostRegister_v2 2 1 1", 3),
            ("attribute 91 0", 0),
        ] {
            ["reset", refusal].into_iter().for_each(|command| _ = sim(command));
            let (pool, stream) =
                (build(Source::Auto, GIB).unwrap(), context().new_stream().unwrap());
            let leases = [1, 2, 3].map(|byte| filled(&pool, byte, 128 * MIB));
            assert_eq!(sim("calls cuMemHostRegister_v2"), tries, "{refusal}");
            for (mut lease, byte) in leases.into_iter().zip(1..) {
                let mut slice = zeros(&stream, MIB);
                lease.truncate(MIB);
                lease.upload(&mut slice, &stream).unwrap().wait().unwrap();
                assert_all(&read(&stream, &slice), byte);
            }
            assert_eq!(pool.trim().unwrap(), 384 * MIB, "{refusal}");
        }
    }

    #[needs(Driver, Fork)]
    fn auto_serves_its_whole_limit_to_the_gpu_and_to_a_forked_child() {
        const LIMIT: usize = 601 * MIB + 4096;
        let (pool, stream) = (build(Source::Auto, LIMIT).unwrap(), context().new_stream().unwrap());
        let (mut leases, mut slice) = (
            [5 * MIB, 544 * MIB].map(|len| pool.lease::<u8>(len).unwrap()),
            zeros(&stream, 4 * MIB),
        );
        assert!(pool.chunks().iter().any(|chunk| chunk.len() == 544 * MIB), "{:?}", pool.chunks());
        leases.iter_mut().for_each(|lease| lease[..4 * MIB].fill(7));
        let starts = leases.each_ref().map(|lease| &lease[..4 * MIB]);
        assert!(in_fork(|| starts == [&vec![7; 4 * MIB]; 2]));
        for lease in leases {
            stream.memset_zeros(&mut slice).unwrap();
            let range = [CopyRange { host: 0..4 * MIB, buffer: 0, offset: 0 }];
            lease.upload_ranges(&range, [&mut slice], &stream).unwrap().wait().unwrap();
            assert_all(&read(&stream, &slice), 7);
        }
        drop(pool.lease::<u8>(LIMIT).unwrap());
        assert_eq!((pool.trim().unwrap(), pool.stats().peak_reserved), (LIMIT, LIMIT));
    }

    #[needs(Driver)]
    fn expandable_runs_merge_across_pieces() {
        let pool = build(Source::Expandable, 64 * MIB).unwrap();
        drop([(); 16].map(|()| pool.lease::<u8>(MIB).unwrap()));
        let _merged = pool.lease::<u8>(20 * MIB).unwrap();
        assert_eq!((pool.stats().reserved, pool.stats().pin_calls), (20 * MIB, 10));
    }

    #[needs(Driver)]
    fn expandable_trims_and_trades_between_leases_without_waiting_for_the_gpu() {
        let (pool, stream) =
            (build(Source::Expandable, 32 * MIB).unwrap(), context().new_stream().unwrap());
        let mut slice = zeros(&stream, 2 * MIB);
        let mut leases: Vec<_> = (0..16).map(|byte| filled(&pool, byte, 2 * MIB)).collect();
        let gate = Gate::shut(&stream);
        drop(leases.remove(7).upload(&mut slice, &stream).unwrap());
        leases.retain(|lease| lease[0] % 4 == 0);
        assert_eq!(pool.trim_to(28 * MIB).unwrap(), 4 * MIB);
        assert_all(&filled(&pool, 99, 22 * MIB), 99);
        assert_eq!(pool.trim().unwrap(), 22 * MIB);
        gate.open();
        assert_all(&read(&stream, &slice), 7);
        leases.iter().zip([0, 4, 8, 12]).for_each(|(lease, byte)| assert_all(lease, byte));
    }

    #[needs(Driver)]
    fn expandable_rounds_its_limit_down_to_whole_pieces() {
        assert_eq!(build(Source::Expandable, 1_000_000_000).unwrap().stats().limit, 952 * MIB);
        assert_says(
            &refused!(build(Source::Expandable, MIB), Error::Config { .. }),
            &["`limit`", "2097152"],
        );
    }

    /// Caches are sized from the limit, and must agree on it though it is rounded.
    #[needs(Driver)]
    fn blocks_of_every_small_class_pass_between_threads_under_a_rounded_limit() {
        let pool = build(Source::Expandable, 100_000_000).unwrap();
        for len in (256..64 * KIB).step_by(256) {
            let leases: Vec<_> = (0..40).map(|_| pool.lease::<u8>(len).unwrap()).collect();
            thread::spawn(|| drop(leases)).join().unwrap();
        }
        assert_eq!(pool.stats().leased, 0);
    }

    #[needs(StandIn)]
    fn a_source_that_the_device_lacks_says_why() {
        for (attribute, source, reason) in [
            (141, Source::Expandable, "host memory"),
            (102, Source::Expandable, "virtual memory"),
            (89, Source::Managed, "concurrent"),
        ] {
            sim(&format!("attribute {attribute} 0"));
            assert_says(&refused!(build(source, 8 * MIB), Error::Unsupported { .. }), &[reason]);
        }
    }

    #[needs(Driver)]
    fn managed_leases_are_prefetched_to_either_side() {
        let (pool, stream) =
            (build(Source::Managed, 2 * MIB).unwrap(), context().new_stream().unwrap());
        let lease = filled(&pool, 5, MIB).prefetch_to_device(&stream).unwrap().wait().unwrap();
        assert_all(&lease.prefetch_to_host(&stream).unwrap().wait().unwrap(), 5);
        assert!(!on_stand_in() || sim("calls cuMemPrefetchAsync") == 2);
        pool.lease::<u8>(0).unwrap().prefetch_to_device(&stream).unwrap();
        let mut error = refused!(
            filled(&setup(MIB).0, 1, 9).prefetch_to_device(&stream),
            Error::Unsupported { .. }
        );
        assert!(error.take_buffer::<Lease<u8>>().is_some());
    }

    #[needs(Driver)]
    fn copies_of_managed_leases_do_not_block() {
        let (pool, stream) =
            (build(Source::Managed, 2 * MIB).unwrap(), context().new_stream().unwrap());
        let (mut slice, shape) = (zeros(&stream, 8), Pitched::new(2, 2).device(4, 2));
        let trip = |slice: &mut CudaSlice<u8>| {
            drop(filled(&pool, 1, 8).upload(slice, &stream).unwrap());
            drop(filled(&pool, 2, 4).upload_pitched(shape, slice, &stream).unwrap());
            let tile = filled(&pool, 0, 4).download_pitched(shape.device(3, 2), slice, &stream);
            [pool.download(slice, &stream), tile].map(Result::unwrap)
        };
        // The driver copies these with kernels, and waits for the GPU when it first loads one.
        drop(trip(&mut slice));
        let gate = Gate::shut(&stream);
        let copies = trip(&mut slice);
        gate.open();
        assert_eq!(
            copies.map(|copy| copy.wait().unwrap().to_vec()),
            [vec![1, 1, 1, 1, 2, 2, 2, 2], vec![1, 2, 2, 2]]
        );
    }

    #[needs(StandIn)]
    fn expandable_pins_on_the_nearest_or_the_named_node() {
        let node = |builder: Builder| {
            builder
                .limit(8 * MIB)
                .reserve(MIB)
                .source(Source::Expandable)
                .build(&context())
                .unwrap();
            sim("node")
        };
        sim("attribute 134 2");
        assert_eq!((node(Pool::builder()), node(Pool::builder().numa_node(3))), (2, 3));
        assert_says(
            &logs(|| assert_eq!(node(Pool::builder().numa_node(9)), 0)),
            &["cannot pin on the NUMA node", "node=9"],
        );
        sim("attribute 134 -1");
        assert_says(&logs(|| assert_eq!(node(Pool::builder()), 0)), &["names the GPU's NUMA node"]);
        refused!(Pool::builder().numa_node(0).build(&context()), Error::Config { .. });
    }

    #[needs(StandIn)]
    fn huge_pages_are_bound_to_the_node_or_say_why_not() {
        for node in [0, 999] {
            sim(&format!("attribute 134 {node}"));
            let (pool, mut lease) = (build(Source::HugePages, 8 * MIB).unwrap(), None);
            let logged = logs(|| lease = Some(filled(&pool, 1, MIB)));
            let address = lease.as_ref().unwrap().as_ptr().addr();
            // Node 0 is refused too where the kernel has no NUMA, or a container forbids binding.
            let bound = numa_policy(address) == format!("prefer:{node}");
            assert_eq!(
                logged.contains(&format!("going on without node={node}")),
                !bound,
                "{logged}"
            );
            assert_eq!(address % (2 * MIB), 0);
        }
    }
);
