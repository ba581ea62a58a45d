//! What holds for every source, and for the unpinned pool. Each pool is small, since one is managed.

use crate::support::*;

const LIMIT: usize = 8 * MIB;

/// `None` is the unpinned pool.
#[derive(Clone, Copy)]
struct Kind(Option<Source>);

impl Kind {
    fn pool(self, reserve: usize) -> Pool {
        let builder = Pool::builder().limit(LIMIT).reserve(reserve);
        self.0
            .map_or_else(
                || builder.clone().build_unpinned(),
                |s| builder.clone().source(s).build(&context()),
            )
            .unwrap()
    }
}

pub fn tests() -> Vec<Test> {
    macro_rules! named {
        ($($needs:ident $name:ident),* $(,)?) => { [$((stringify!($name), Needs::$needs, $name as fn(Kind))),*] };
    }
    let cases = named![
        Nothing all_six_ways_lease,
        Nothing fresh_memory_is_initialised,
        Nothing every_size_is_aligned_and_tight,
        Nothing the_limit_is_hard_and_all_of_it_usable,
        Nothing small_blocks_become_a_large_one,
        Nothing trim_gives_back_only_what_is_free,
        Nothing leases_outlive_the_pool,
        Driver bytes_survive_a_round_trip,
        Driver nothing_is_unpinned_under_a_dropped_download,
    ];
    let sources =
        [Source::AllocHost, Source::HugePages, Source::Shared, Source::Expandable, Source::Managed];
    let kinds = sources.map(Some).into_iter().chain([None]);
    let mut tests = Vec::new();
    for (source, (name, needs, case)) in kinds.flat_map(|source| cases.map(|case| (source, case))) {
        // The driver copies to ordinary memory before it returns, so no such download is dropped.
        if source.is_some() || !name.contains("dropped_download") {
            let kind = source.map_or("Unpinned".into(), |source| format!("{source:?}"));
            let needs = if source.is_some() { Needs::Driver } else { needs };
            tests.push(Test::new(module_path!(), &format!("{name}::{kind}"), needs, move || {
                case(Kind(source))
            }));
        }
    }
    tests
}

fn all_six_ways_lease(kind: Kind) {
    let pool = kind.pool(0);
    pool.lease::<u32>(1000).unwrap().fill(7);
    assert_eq!(*pool.lease_zeroed::<u32>(1000).unwrap(), [0; 1000]);
    assert_eq!(*pool.lease_from_slice(&[1.5_f64, 2.5]).unwrap(), [1.5, 2.5]);
    assert_eq!(pool.try_lease::<u16>(3).unwrap().len(), 3);
    assert_eq!(pool.lease_timeout::<u8>(2 * MIB, FOREVER).unwrap().len(), 2 * MIB);
    assert_eq!(block_on(pool.lease_async::<u8>(4 * MIB)).unwrap().len(), 4 * MIB);
    assert_eq!(pool.stats().leased, 0);
    assert_matches_walk(&pool);
}

fn fresh_memory_is_initialised(kind: Kind) {
    assert_all(&kind.pool(0).lease(3 * MIB).unwrap(), 0);
}

fn every_size_is_aligned_and_tight(kind: Kind) {
    let pool = kind.pool(LIMIT);
    let mut held = std::collections::VecDeque::new();
    let steps = (6..=15).flat_map(|shift| (1..=32).map(move |count| count << shift));
    for len in steps.flat_map(|len| [len - 1, len, len + 1]) {
        let before = pool.stats().leased;
        let lease = pool.lease::<u8>(len).unwrap();
        let waste = pool.stats().leased - before - len;
        assert!(waste < 64.max(len / 16 + 1), "{len} wastes {waste}");
        let align = if len % 4096 == 0 {
            4096
        } else if len >= 4096 {
            256
        } else {
            64
        };
        assert_eq!(lease.as_ptr().addr() % align, 0, "{len}");
        held.push_back(lease);
        held.drain(..held.len().saturating_sub(2));
    }
}

fn the_limit_is_hard_and_all_of_it_usable(kind: Kind) {
    let pool = kind.pool(0);
    let held: Vec<_> = (0..8).map(|byte| filled(&pool, byte, MIB)).collect();
    refused!(pool.lease::<u8>(1), Error::Exhausted { cause: Shortage::Full, .. });
    refused!(pool.lease::<u8>(LIMIT + 1), Error::TooLarge { .. });
    held.iter().zip(0..).for_each(|(lease, byte)| assert_all(lease, byte));
    assert_eq!((pool.stats().leased, pool.stats().peak_reserved), (LIMIT, LIMIT));
}

fn small_blocks_become_a_large_one(kind: Kind) {
    let pool = kind.pool(0);
    let small: Vec<_> = (1..).map_while(|n| pool.lease::<u8>(n % 5000 + 1).ok()).collect();
    assert!(pool.stats().leased > LIMIT / 10 * 6);
    drop(small);
    pool.lease::<u8>(LIMIT).unwrap().fill(1);
    assert_matches_walk(&pool);
}

fn trim_gives_back_only_what_is_free(kind: Kind) {
    let pool = kind.pool(0);
    let kept = filled(&pool, 9, 2 * MIB);
    drop(pool.lease::<u8>(4 * MIB).unwrap());
    assert_eq!(pool.trim().unwrap(), 4 * MIB);
    assert_all(&kept, 9);
    drop(kept);
    assert_eq!((pool.trim().unwrap(), pool.trim().unwrap()), (2 * MIB, 0));
    assert_eq!((pool.stats().reserved, pool.stats().peak_reserved), (0, 6 * MIB));
    assert_all(&filled(&pool, 3, MIB), 3);
}

fn leases_outlive_the_pool(kind: Kind) {
    let pool = kind.pool(0);
    let (first, mut second) = (filled(&pool, 1, MIB), filled(&pool, 2, 100));
    drop(pool);
    assert_all(&first, 1);
    thread::spawn(|| drop(first)).join().unwrap();
    second.fill(3);
    assert_all(&second, 3);
}

fn bytes_survive_a_round_trip(kind: Kind) {
    // Longer than a piece of the expandable source, and not aligned to one.
    let (pool, stream, data) =
        (kind.pool(LIMIT), context().new_stream().unwrap(), random(1, 3 * MIB + 5));
    let (_first, mut slice) = (pool.lease::<u8>(100).unwrap(), zeros(&stream, data.len()));
    let copy = pool.lease_from_slice(&data).unwrap().upload(&mut slice, &stream).unwrap();
    assert!(*pool.download(&slice, &stream).unwrap().wait().unwrap() == data);
    assert!(copy.is_done().unwrap());
}

fn nothing_is_unpinned_under_a_dropped_download(kind: Kind) {
    let (pool, stream) = (kind.pool(LIMIT), context().new_stream().unwrap());
    let slice = zeros(&stream, MIB);
    let gate = Gate::shut(&stream);
    drop(pool.download(&slice, &stream).unwrap());
    assert_eq!((pool.stats().in_flight, pool.stats().leased), (MIB, 0));
    gate.holds_back(|| drop(pool));
    stream.synchronize().unwrap();
}
