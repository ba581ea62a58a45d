//! Shared memory under the system's settings: core dumps, `ulimit -f`, and no hole punching.

use std::os::unix::fs::MetadataExt;

use pinpool::ipc::Consumer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{memory_file, token_of, worker::*};
use crate::support::*;

/// Whether a core dump would leave out each of the mappings whose first line in `smaps` is chosen.
fn are_left_out(is_chosen: impl Fn(&str) -> bool) -> Vec<bool> {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let lines = Vec::from_iter(maps.lines());
    let mappings = lines.split_inclusive(|line| line.starts_with("VmFlags:"));
    let chosen = mappings.filter(|lines| is_chosen(lines[0]));
    chosen.map(|lines| lines.last().unwrap().contains(" dd")).collect()
}

#[track_caller]
fn assert_no_memory_file_is_dumped() {
    let left_out = are_left_out(|mapping| mapping.contains("/memfd:pinpool"));
    assert!(!left_out.is_empty() && !left_out.contains(&false), "{left_out:?}");
}

/// Lowers `ulimit -f` while `work` runs, which must print nothing, since the output may be a file.
fn with_longest_file<R>(bytes: usize, work: impl FnOnce() -> R) -> R {
    struct Restore(Rlimit);
    impl Drop for Restore {
        fn drop(&mut self) {
            setrlimit(Resource::Fsize, self.0).unwrap();
        }
    }
    let before = Restore(getrlimit(Resource::Fsize));
    setrlimit(Resource::Fsize, Rlimit { current: Some(bytes as u64), ..before.0 }).unwrap();
    work()
}

/// Grows and trims at random, and in the end leases the whole limit, which must be zeros.
fn churn(consumer: &Consumer, limit: usize) {
    let (mut producer, file) = (attach(consumer.address()).unwrap(), memory_file());
    let (mut rng, mut held, pool) = (fastrand::Rng::with_seed(0), Vec::new(), consumer.pool());
    for round in 1..=60_u8 {
        if let Ok(mut block) = producer.lease_timeout(rng.usize(1..limit / 3), Duration::ZERO) {
            block.fill(round);
            held.push((round, consumer.redeem::<u8>(block.into_token().unwrap()).unwrap()));
        }
        held.extract_if(.., |_| rng.bool()).for_each(|(byte, lease)| assert_all(&lease, byte));
        pool.trim().unwrap();
        assert!(file.metadata().unwrap().blocks() as usize * 512 <= limit);
    }
    drop(held);
    pool.trim().unwrap();
    assert_eq!((pool.stats().reserved, pool.stats().written_off), (0, 0));
    assert!(pool.stats().pin_calls > 20);
    assert_all(&producer.lease(limit).unwrap(), 0);
}

tests!(
    #[needs(Driver, MappingFlags)]
    fn shared_memory_and_huge_pages_are_left_out_of_core_dumps() {
        let consumer = consumer(MIB);
        assert_no_memory_file_is_dumped();
        let worker = Worker::fork(|| {
            let _producer = attach(consumer.address()).unwrap();
            assert_no_memory_file_is_dumped();
        });
        assert_eq!(worker.wait(), 0);
        for source in [Source::Shared, Source::HugePages] {
            let pool = Pool::builder().source(source).reserve(4 * MIB).build(&context()).unwrap();
            let holds_chunk = |mapping: &str| {
                let mut ends = mapping.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
                let [start, end] = [(); 2].map(|()| ends.next().unwrap().unwrap());
                (start..end).contains(&pool.chunks()[0].start)
            };
            assert_eq!(are_left_out(holds_chunk), [true], "{source:?}");
        }
    }

    #[needs(Driver, Ipc)]
    fn a_pool_works_if_its_limit_is_within_ulimit_f_and_else_names_it() {
        let context = context();
        for limit in [MIB, 15 * MIB] {
            let start = || Consumer::new(Pool::builder().limit(limit), &context);
            churn(&with_longest_file(limit, start).unwrap(), limit);
            let error = refused!(with_longest_file(limit - 1, start), Error::Connection { .. });
            assert_says(&error, &["ulimit -f", &limit.to_string()]);
        }
        let pool = Pool::builder().source(Source::Shared).limit(GIB).build(&context).unwrap();
        let [small, large] =
            with_longest_file(4 * MIB, || [MIB, 5 * MIB].map(|len| pool.lease::<u8>(len)));
        assert_eq!(small.unwrap().len(), MIB);
        assert_says(&refused!(large, Error::OutOfMemory { .. }), &["ulimit -f"]);
    }

    #[needs(Driver, Ipc, Seccomp)]
    fn where_holes_cannot_be_punched_memory_is_used_again_within_the_limit() {
        let context = context();
        forbid(libc::SYS_fallocate);
        churn(&consumer(24 * MIB), 24 * MIB);
        eventually("the first file is closed", || descriptors(&["/memfd:pinpool"]).is_empty());
        churn(&Consumer::new(Pool::builder().limit(24 * MIB), &context).unwrap(), 24 * MIB);
    }

    #[needs(Ipc)]
    fn in_a_short_file_a_producer_waits_for_the_lease_that_is_in_its_way() {
        let consumer = with_longest_file(24 * MIB, || consumer(24 * MIB));
        let (pool, mut producer) = (consumer.pool(), attach(consumer.address()).unwrap());
        let [first, middle, last] = [(); 3].map(|()| pool.lease::<u8>(8 * MIB).unwrap());
        drop((first, last));
        assert_says(
            &refused!(pool.lease::<u8>(16 * MIB), Error::OutOfMemory { .. }),
            &["ulimit -f"],
        );
        let refusals = pool.stats().refusals;
        thread::scope(|scope| {
            let asking = scope.spawn(|| token_of(&mut producer, &vec![3; 16 * MIB]));
            eventually("it has found no gap", || pool.stats().refusals > refusals);
            drop(middle);
            assert_all(&consumer.redeem(asking.join().unwrap()).unwrap(), 3);
        });
    }
);
