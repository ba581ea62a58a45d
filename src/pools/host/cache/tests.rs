//! The thread cache and the depot, on made-up blocks.

use std::{cell::Cell, collections::BTreeSet};

use super::{policy::*, *};
use crate::base::sizes::{GIB, KIB, MIB};
use crate::heap::carve::{Block, Class};

/// Its caches hold the most that any do, 32 MiB.
const AMPLE: usize = 8 * GIB;

fn class(bytes: usize) -> Class {
    Class::of(bytes).unwrap()
}

fn block(bytes: usize) -> Block {
    thread_local!(static NEXT: Cell<usize> = const { Cell::new(0) });
    NEXT.set(NEXT.get() + 1);
    Block { addr: NEXT.get() << 32, id: NEXT.get(), class: class(bytes) }
}

/// The cache of a thread that has leased these sizes.
fn leasing(sizes: &[usize]) -> ThreadCache {
    let mut cache = ThreadCache::new(Policy::new(AMPLE));
    sizes.iter().for_each(|&bytes| cache.note_demand(class(bytes)));
    cache
}

/// The cache of a thread that has leased these sizes, and dropped one block of each in this order.
fn holding(sizes: &[usize]) -> ThreadCache {
    let mut cache = leasing(sizes);
    sizes.iter().for_each(|&bytes| assert!(cache.put(block(bytes))));
    cache
}

/// How many blocks of one size the cache takes before it refuses one.
fn fill(cache: &mut ThreadCache, bytes: usize) -> usize {
    (0..2000).take_while(|_| cache.put(block(bytes))).count()
}

/// The sizes of the blocks that `act` gives away.
fn given<R>(act: impl FnOnce(&mut dyn FnMut(Block)) -> R) -> Vec<usize> {
    let mut sizes = Vec::new();
    act(&mut |block| sizes.push(block.size()));
    sizes
}

#[test]
fn the_bounds_follow_the_limit() {
    let bounds = |limit| {
        let policy = Policy::new(limit);
        (policy.cache_bytes, policy.depot_bytes(), policy.batch_len(class(128 * KIB)))
    };
    assert_eq!(bounds(4 * KIB), (16, 32, 1));
    assert_eq!(bounds(256 * MIB), (MIB, 2 * MIB, 4));
    assert_eq!(bounds(100 * GIB), (32 * MIB, 64 * MIB, 16));
    assert_eq!(Class::from_index(CLASSES - 1).size(), 32 * MIB);
}

#[test]
fn the_last_block_may_have_any_size_and_others_go_beside_it() {
    let (mut cache, huge, small) = (leasing(&[GIB, KIB]), block(GIB), block(KIB));
    assert!(cache.put_last(huge) && !cache.put_last(small) && cache.put(small));
    assert_eq!((cache.bytes(), cache.put(block(GIB))), (GIB + KIB, false));
    assert_eq!(
        [2 * GIB, KIB, GIB].map(|len| cache.take(class(len))),
        [None, Some(small), Some(huge)]
    );
    assert_eq!((cache.bytes(), cache.take(class(GIB))), (0, None));
}

#[test]
fn blocks_come_back_newest_first() {
    let (mut cache, blocks) = (leasing(&[KIB]), [(); 3].map(|()| block(KIB)));
    blocks.iter().for_each(|&block| assert!(cache.put(block)));
    assert!(std::iter::from_fn(|| cache.take(class(KIB))).eq(blocks.into_iter().rev()));
}

#[test]
fn a_cache_is_bounded_in_bytes_in_blocks_and_for_each_class() {
    assert_eq!(fill(&mut leasing(&[MIB]), MIB), 32 + 1);
    let sizes = Vec::from_iter((1..=9).map(|count| count * KIB));
    let mut cache = leasing(&sizes);
    let counts = Vec::from_iter(sizes.iter().map(|&bytes| fill(&mut cache, bytes)));
    assert_eq!((counts[0], counts.iter().sum()), (128 + 1, MAX_BLOCKS + 1));

    let freed = given(|give| cache.make_room(block(9 * KIB), give));
    assert_eq!((freed.len(), cache.blocks().count()), (256 + 1, 768 + 1));
}

#[test]
fn a_full_cache_frees_its_largest_blocks_down_to_three_quarters() {
    let mut cache = holding(&[4 * MIB, 20 * MIB, 5 * MIB, 3 * MIB, 2 * MIB]);
    assert!(!cache.put(block(3 * MIB)));
    assert_eq!(given(|give| cache.make_room(block(3 * MIB), give)), [2 * MIB, 20 * MIB]);
    assert_eq!(cache.bytes(), 15 * MIB);

    let mut cache = leasing(&[MIB]);
    fill(&mut cache, MIB);
    cache.make_room(block(MIB), drop);
    assert_eq!(cache.bytes(), 25 * MIB);
}

#[test]
fn a_miss_frees_large_blocks_and_a_huge_miss_frees_all() {
    let freed_by = |miss| {
        let mut cache = holding(&[64, MIB, MIB + 1, 30 * MIB, 2 * MIB]);
        given(|give| cache.make_way_for(class(miss), give))
    };
    let large = [30 * MIB, 2 * MIB, MIB + 64 * KIB];
    assert_eq!([freed_by(64), freed_by(8 * MIB - 256 * KIB)], [large; 2]);
    assert_eq!(freed_by(8 * MIB), [&large[..], &[MIB, 64]].concat());

    let mut cache = holding(&[MIB, MIB, 31 * MIB]);
    cache.note_demand(class(64));
    assert_eq!(given(|give| cache.make_way_for(class(64), give)), [31 * MIB]);
    let mut cache = holding(&[32 * MIB, MIB]);
    assert_eq!(given(|give| cache.make_way_for(class(64), give)), [32 * MIB]);
}

#[test]
fn a_miss_frees_nothing_while_one_block_of_each_size_would_fit() {
    let mut cache = holding(&[20 * MIB, 12 * MIB]);
    cache.note_demand(class(12 * MIB));
    assert_eq!(given(|give| cache.make_way_for(class(12 * MIB), give)), [0; 0]);
    cache.note_demand(class(64));
    assert_eq!(given(|give| cache.make_way_for(class(64), give)), [12 * MIB, 20 * MIB]);
}

#[test]
fn a_thread_that_only_drops_keeps_less_than_a_batch() {
    for (bytes, batch) in
        [(64, 32), (64 * KIB, 32), (640 * KIB, 3), (MIB, 2), (3 * MIB, 1), (GIB, 1)]
    {
        let mut cache = leasing(&[]);
        assert!(!cache.put_last(block(bytes)));
        assert_eq!((fill(&mut cache, bytes), cache.is_surplus(class(bytes))), (batch - 1, true));
        assert_eq!(given(|give| cache.make_room(block(bytes), give)), vec![bytes; batch]);
    }
    let mut cache = leasing(&[KIB]);
    fill(&mut cache, KIB);
    assert_eq!(given(|give| cache.make_room(block(KIB), give)), [KIB; 32]);
}

/// Has a thread that only drops send one batch of this size. Returns whether the depot took it.
fn send(depot: &Depot, bytes: usize) -> bool {
    let mut cache = leasing(&[]);
    let held = fill(&mut cache, bytes);
    let taken = depot.absorb(&mut cache, block(bytes));
    assert_eq!(cache.bytes(), if taken { 0 } else { held * bytes });
    taken
}

#[test]
fn the_depot_is_bounded_in_bytes_and_in_batches() {
    for (bytes, batches, held) in
        [(64, 32, 64 * KIB), (64 * KIB, 32, 64 * MIB), (16 * MIB, 4, 64 * MIB), (34 * MIB, 0, 0)]
    {
        let depot = Depot::new(Policy::new(AMPLE));
        assert_eq!((0..100).take_while(|_| send(&depot, bytes)).count(), batches);
        assert_eq!(depot.bytes(), held);
        assert_eq!(given(|give| depot.visit(give)).iter().sum::<usize>(), held);
        assert_eq!(given(|give| depot.drain(give)).iter().sum::<usize>(), held);
        assert_eq!((depot.bytes(), given(|give| depot.visit(give))), (0, vec![]));
    }
    let depot = Depot::new(Policy::new(AMPLE));
    assert!(send(&depot, 32 * MIB) && send(&depot, 31 * MIB) && !send(&depot, 64 * KIB));
}

#[test]
fn the_depot_supplies_only_a_cache_with_room_for_the_batch() {
    let is_supplied = |others: &[(usize, usize)]| {
        let (depot, mut cache) = (Depot::new(Policy::new(AMPLE)), leasing(&[32 * KIB]));
        for &(bytes, count) in others {
            cache.note_demand(class(bytes));
            (0..count).for_each(|_| assert!(cache.push(block(bytes))));
        }
        assert!(send(&depot, 32 * KIB) && depot.supply(&mut cache, class(KIB)).is_none());
        let before = cache.bytes();
        let supplied = depot.supply(&mut cache, class(32 * KIB)).is_some();
        let moved = if supplied { (31 * 32 * KIB, 0) } else { (0, MIB) };
        assert_eq!((cache.bytes() - before, depot.bytes()), moved);
        assert_eq!(depot.has(class(32 * KIB)), !supplied);
        supplied
    };
    assert!(is_supplied(&[(MIB, 31), (16 * KIB, 2)]) && !is_supplied(&[(MIB, 31), (16 * KIB, 3)]));
    assert!(is_supplied(&[(32 * KIB, 96)]) && !is_supplied(&[(32 * KIB, 97)]));
    let many = |rest| Vec::from_iter((1..8).map(|n| (64 * n, 128)).chain([(KIB, rest)]));
    assert!(is_supplied(&many(97)) && !is_supplied(&many(98)));
}

#[test]
fn no_block_is_lost_or_doubled() {
    for (seed, limit) in [MIB, 64 * MIB, GIB, AMPLE].into_iter().enumerate() {
        let (mut rng, policy) = (fastrand::Rng::with_seed(seed as u64), Policy::new(limit));
        let (depot, mut caches) = (Depot::new(policy), [(); 2].map(|()| ThreadCache::new(policy)));
        let (mut leased, mut cached) = (Vec::new(), BTreeSet::new());
        let key = |block: Block| (block.addr, block.id, block.class);
        for _ in 0..5000 {
            if rng.bool() {
                let (cache, class) = (&mut caches[0], class(1 << rng.u8(6..27)));
                cache.note_demand(class);
                let hit = cache.take(class).or_else(|| depot.supply(cache, class));
                match hit {
                    Some(hit) => assert!(hit.class == class && cached.remove(&key(hit))),
                    None => {
                        _ = cache.make_way_for(class, |freed| assert!(cached.remove(&key(freed))))
                    }
                }
                leased.push(hit.unwrap_or_else(|| block(class.size())));
            } else if let Some(block) = leased.pop() {
                let cache = &mut caches[rng.usize(..2)];
                cached.insert(key(block));
                if !(cache.put(block)
                    || cache.is_surplus(block.class) && depot.absorb(cache, block))
                {
                    cache.make_room(block, |freed| assert!(cached.remove(&key(freed))));
                }
            }
            let bytes = depot.bytes() + caches.iter().map(ThreadCache::bytes).sum::<usize>();
            assert_eq!(bytes, cached.iter().map(|(.., class)| class.size()).sum::<usize>());
        }
        let mut give = |freed| assert!(cached.remove(&key(freed)));
        caches.iter_mut().for_each(|cache| cache.drain(&mut give));
        depot.drain(give);
        assert_eq!(cached.len(), 0);
    }
}
