//! Copies of many ranges, which mean the same whether the kernel or the engine makes them.

use fastrand::Rng;

use crate::support::*;

const LEN: usize = 3 * MIB;

/// Ranges with lengths up to `longest`, all on multiples of `align`. They fill two device buffers
/// from the start, in a random order on both sides, unless they `may_overlap`.
fn random_ranges(rng: &mut Rng, longest: usize, align: usize, may_overlap: bool) -> Vec<CopyRange> {
    let (mut ranges, mut host, mut ends) = (Vec::new(), 0, [0; 2]);
    for _ in 0..rng.usize(1..1500) {
        let (len, buffer) = (rng.usize(..=longest) / align * align, rng.usize(..2));
        let gap = if rng.bool() { 0 } else { align };
        let back = if may_overlap { rng.usize(..=longest) / align * align } else { 0 };
        let (start, offset) = (
            usize::saturating_sub(host + gap, back),
            usize::saturating_sub(ends[buffer] + gap, back),
        );
        if start.max(offset) + len <= LEN {
            ranges.push(CopyRange { host: start..start + len, buffer, offset });
            (host, ends[buffer]) = (start + len, offset + len);
        }
    }
    let shuffled_from = rng.usize(..=ranges.len());
    rng.shuffle(&mut ranges[shuffled_from..]);
    ranges
}

/// Copies random ranges up and down through `$buffer`, and compares with copying them in turn.
macro_rules! check_both_ways {
    ($buffer:expr, $stream:expr, $rounds:expr) => {{
        let (mut buffer, stream) = ($buffer, $stream);
        for seed in search_seeds($rounds) {
            let mut rng = Rng::with_seed(seed);
            let longest = rng.choice([40, 5000, 100 * KIB, MIB]).unwrap();
            let (align, may_overlap) = (rng.choice([1, 4, 16, 16]).unwrap(), seed % 4 == 3);
            let ranges = random_ranges(&mut rng, longest, align, may_overlap);
            let (host, before) = (random(seed, LEN), [1, 2].map(|side| random(seed + side, LEN)));
            let (mut up, mut down) = (before.clone(), host.clone());
            for CopyRange { host: at, buffer, offset } in ranges.iter().cloned() {
                up[buffer][offset..][..at.len()].copy_from_slice(&host[at.clone()]);
                down[at.clone()].copy_from_slice(&before[buffer][offset..][..at.len()]);
            }
            let mut slices = before.each_ref().map(|bytes| on_device(stream, bytes));
            buffer.copy_from_slice(&host);
            buffer = buffer.download_ranges(&ranges, &slices, stream).unwrap().wait().unwrap();
            assert!(*buffer == *down, "seed {seed} came down wrong");
            buffer.copy_from_slice(&host);
            buffer = buffer.upload_ranges(&ranges, &mut slices, stream).unwrap().wait().unwrap();
            assert!(
                slices.each_ref().map(|slice| read(stream, slice)) == up,
                "seed {seed} went up wrong"
            );
        }
    }};
}

/// Every other `len` bytes of the device, from a packed host buffer.
fn strided(count: usize, len: usize) -> Vec<CopyRange> {
    let range = |at| CopyRange { host: at * len..(at + 1) * len, buffer: 0, offset: 2 * at * len };
    (0..count).map(range).collect()
}

/// How many launches and how many copies `upload` makes.
fn calls(upload: impl FnOnce()) -> [usize; 2] {
    let count =
        || ["cuLaunchKernel", "cuMemcpyHtoDAsync_v2"].map(|name| sim(&format!("calls {name}")));
    let before = count();
    upload();
    [0, 1].map(|index| count()[index] - before[index])
}

tests!(
    #[needs(Driver)]
    fn random_ranges_act_as_if_copied_in_turn_from_every_kind_of_buffer() {
        let (pool, stream) = setup(8 * MIB);
        check_both_ways!(pool.lease::<u8>(LEN).unwrap(), &stream, 40);
        let builder = || Pool::builder().limit(4 * MIB);
        let sources = [Source::HugePages, Source::Expandable, Source::Managed];
        for builder in sources
            .map(|source| builder().source(source))
            .into_iter()
            .chain([builder().copy_kernel(false)])
        {
            check_both_ways!(
                builder.build(stream.context()).unwrap().lease::<u8>(LEN).unwrap(),
                &stream,
                4
            );
        }
        check_both_ways!(unpinned(4 * MIB).lease::<u8>(LEN).unwrap(), &stream, 4);
        for flags in [RegisterFlags::empty(), RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP] {
            check_both_ways!(
                Registered::new(stream.context(), vec![0_u8; LEN], flags).unwrap(),
                &stream,
                4
            );
        }
    }

    #[needs(StandIn)]
    fn the_size_and_count_choose_between_kernel_and_engine() {
        let (pool, stream) = setup(16 * MIB);
        let mut slice = zeros(&stream, 32 * MIB);
        let mut upload = |ranges: &[CopyRange]| {
            calls(|| {
                drop(
                    pool.lease::<u8>(16 * MIB)
                        .unwrap()
                        .upload_ranges(ranges, [&mut slice], &stream)
                        .unwrap(),
                )
            })
        };
        let by_kernel = [(12, 64), (256, 4 * KIB), (12, 64 * KIB - 4), (12, 8 * KIB - 1)];
        by_kernel
            .into_iter()
            .for_each(|(count, len)| assert_eq!(upload(&strided(count, len)), [1, 0]));
        for (count, len) in [(11, 64), (12, MIB), (12, 64 * KIB + 4), (12, 8 * KIB + 1)] {
            assert_eq!(upload(&strided(count, len)), [0, count]);
        }
        assert_eq!(upload(&strided(1023, 4 * KIB)), [1, 1], "through a buffer on the device");
        let apart = Vec::from_iter(strided(24, 512 * KIB).into_iter().step_by(2));
        assert_eq!(upload(&apart), [1, 0], "over the link");
        assert_eq!(upload(&strided(1024, 16)), [2, 0]);
        assert_eq!(upload(&strided(30_000, 16)), [3, 0]);
        let long = CopyRange { host: 0..768 * KIB, buffer: 0, offset: MIB };
        assert_eq!(upload(&[strided(12, 64), vec![long]].concat()), [1, 1]);
        assert_eq!(upload(&[strided(12, 64), strided(1, 1)].concat()), [0, 13]);
        let neighbour = |range: CopyRange| CopyRange { offset: range.host.start, ..range };
        assert_eq!(upload(&Vec::from_iter(strided(100, 64).into_iter().map(neighbour))), [0, 1]);
    }

    #[needs(StandIn)]
    fn the_engine_serves_where_the_kernel_is_forbidden_or_fails() {
        let (context, ranges) = (context(), strided(20, 64));
        let stream = context.new_stream().unwrap();
        let upload = |builder: Builder, failing: Option<&str>| {
            let (pool, mut slice) =
                (builder.limit(MIB).build(&context).unwrap(), zeros(&stream, 2560));
            let lease = filled(&pool, 7, 1280).into_shared();
            failing.inspect(|name| _ = sim(&format!("fail {name} 801 0 9")));
            let [_, copies] =
                calls(|| drop(lease.upload_ranges(&ranges, [&mut slice], &stream).unwrap()));
            sim("heal");
            assert_eq!(read(&stream, &slice), [[7; 64], [0; 64]].concat().repeat(20));
            copies
        };
        assert_eq!(
            [true, false].map(|allowed| upload(Pool::builder().copy_kernel(allowed), None)),
            [0, 20]
        );
        for name in ["cuMemAllocHost_v2", "cuLaunchKernel"] {
            assert_eq!(upload(Pool::builder(), Some(name)), 20, "{name}");
        }
        sim("attribute 91 0");
        assert_eq!(upload(Pool::builder().source(Source::HugePages), None), 20);

        let mut slice = zeros(&stream, 2560);
        for (allowed, expected) in [(true, [1, 0]), (false, [0, 20])] {
            let mut own =
                Registered::new(&context, vec![0_u8; 1280], RegisterFlags::empty()).unwrap();
            own.set_copy_kernel(allowed);
            assert_eq!(
                calls(|| drop(own.upload_ranges(&ranges, [&mut slice], &stream).unwrap())),
                expected
            );
        }
    }

    #[needs(StandIn)]
    fn the_engine_serves_on_a_driver_that_cannot_load_the_kernel() {
        let driver = stand_in::path();
        quiet_child("without_libraries", &[("SUITE_DRIVER", driver.to_str().unwrap())]);
    }

    /// The kernel is compiled once for a process.
    #[needs(Child)]
    fn without_libraries() {
        sim("fail cuLibraryLoadData 801 0 99");
        let (pool, stream) = setup(MIB);
        let (lease, mut slice) = (filled(&pool, 7, 1280), zeros(&stream, 2560));
        let upload = || drop(lease.upload_ranges(&strided(20, 64), [&mut slice], &stream).unwrap());
        assert_eq!(calls(upload), [0, 20]);
        assert_eq!(read(&stream, &slice), [[7; 64], [0; 64]].concat().repeat(20));
    }

    #[needs(Driver)]
    fn a_table_outlasts_its_dropped_copy_and_no_copy_waits_for_one() {
        let (pool, stream) = setup(MIB);
        let (other, mut slices) = (another(&stream), [(); 2].map(|()| zeros(&stream, 2 * MIB)));
        let (first, second) = (filled(&pool, 1, MIB / 2), filled(&pool, 2, MIB / 2).into_shared());
        let gate = Gate::shut(&stream);
        first.upload_ranges(&strided(128, 4 * KIB), [&mut slices[0]], &stream).unwrap();
        for _ in 0..100 {
            let copy = second.clone().upload_ranges(&strided(2048, 16), [&mut slices[1]], &other);
            copy.unwrap().wait().unwrap();
        }
        gate.open();
        assert!(
            read(&stream, &slices[0])[..MIB] == [[1; 4 * KIB], [0; 4 * KIB]].concat().repeat(128)
        );
    }

    #[needs(StandIn)]
    fn trimming_unpins_the_tables_too() {
        let (before, (pool, stream)) = (sim("host"), setup(2 * MIB));
        let copy = filled(&pool, 1, MIB).upload_ranges(
            &strided(12, 64),
            [&mut zeros(&stream, MIB)],
            &stream,
        );
        copy.unwrap().wait().unwrap();
        assert!((3 * MIB..=4 * MIB).contains(&(sim("host") - before)));
        assert_eq!((pool.trim().unwrap(), sim("host")), (2 * MIB, before));
    }
);
