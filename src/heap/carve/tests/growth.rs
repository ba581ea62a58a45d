//! What the heap asks its source for.

use super::*;

/// The MiB to give back and to ask for, given the MiB of some full chunks and of some free ones.
fn chunk_plan(full: usize, free: &[usize], request: usize, limit: usize) -> Option<(usize, usize)> {
    let mut heap = chunks(limit * MIB, &[]);
    if full > 0 {
        heap.add_chunk(BASE, full * MIB);
        take(&mut heap, full * MIB);
    }
    (1..).zip(free).for_each(|(index, len)| heap.add_chunk(address(index), len * MIB));
    let plan = heap.plan(class(request * MIB), Place::NONE)?;
    let Addition::Chunk { wanted, least } = plan.addition else { panic!("{plan:?}") };
    assert_eq!((least, wanted % MIB), (request * MIB, 0));
    Some((plan.traded.iter().map(|chunk| chunk.len() / MIB).sum(), wanted / MIB))
}

/// The pieces to give back and to map.
fn piece_plan(map: &str, request: usize, room: usize) -> Option<(Vec<usize>, Vec<usize>)> {
    let heap = pieces(map, room);
    let plan = heap.plan(class(request * MIB), Place::NONE)?;
    let Addition::Pieces(added) = plan.addition else { panic!("{plan:?}") };
    let index = |address| (address - BASE) / MIB;
    Some((
        plan.traded.iter().map(|t| index(t.start)).collect(),
        added.iter().map(|piece| index(piece.start)).collect(),
    ))
}

#[test]
fn a_chunk_is_a_share_of_the_pool_in_whole_requests() {
    for (why, full, request, limit, wanted) in [
        ("the first step", 0, 1, 9999, 32),
        ("whole requests", 0, 7, 9999, 28),
        ("one large request", 0, 100, 9999, 100),
        ("an eighth of the pool", 800, 1, 9999, 100),
        ("the longest step", 8000, 1, 9999, 256),
        ("four requests", 200, 20, 9999, 80),
        ("but no more than the pool has", 60, 20, 9999, 60),
        ("or than an eighth of the limit", 200, 20, 500, 60),
        ("or than four first steps", 800, 60, 9999, 120),
        ("what the limit leaves", 100, 3, 110, 9),
    ] {
        assert_eq!(chunk_plan(full, &[], request, limit), Some((0, wanted)), "{why}");
    }
}

#[test]
fn a_chunk_for_slots_is_whole_slabs() {
    let plan = chunks(GIB, &[]).plan(class(3 * KIB), Place::NONE).unwrap();
    let wanted = 2 * MIB / (12 * KIB) * 12 * KIB;
    assert_eq!(plan.addition, Addition::Chunk { wanted, least: PAGE });
}

#[test]
fn a_pool_of_free_chunks_that_are_all_too_small_gets_headroom() {
    assert_eq!(chunk_plan(150, &[50, 100], 102, 9999), Some((0, 200)));
    assert_eq!(chunk_plan(152, &[50, 100], 102, 9999), Some((0, 102)));
    assert_eq!(chunk_plan(0, &[1000], 1002, 9999), Some((0, 1002 + 256)));
    assert_eq!(chunk_plan(0, &[100], 1, 400), Some((0, 32)), "this one is not too small");
    assert_eq!(chunk_plan(0, &[100], 102, 250), Some((0, 150)));
}

#[test]
fn at_the_limit_the_shortest_free_chunks_are_traded() {
    assert_eq!(chunk_plan(40, &[10, 4, 6], 12, 72), Some((0, 12)));
    assert_eq!(chunk_plan(40, &[10, 4, 6], 12, 62), Some((10, 12)));
    assert_eq!(chunk_plan(40, &[10, 4, 6], 20, 60), Some((20, 20)));
    assert_eq!(chunk_plan(40, &[10, 4, 6], 21, 60), None);
}

#[test]
fn pieces_are_mapped_where_the_fewest_are_missing() {
    assert_eq!(piece_plan("#___", 2, 9), Some((vec![], vec![1, 2])));
    assert_eq!(piece_plan("___#..___", 3, 9), Some((vec![], vec![6])));
    assert_eq!(piece_plan("#_.._.#_____", 5, 9), Some((vec![], vec![1, 4])));
    assert_eq!(piece_plan("__#__", 3, 9), None);
}

#[test]
fn only_pieces_outside_the_new_block_are_traded_for_it() {
    assert_eq!(piece_plan(".#.._", 3, 0), Some((vec![0], vec![4])));
    assert_eq!(piece_plan("._..", 3, 0), Some((vec![3], vec![1])));
    assert_eq!(piece_plan("..#.__", 3, 1), Some((vec![1], vec![4, 5])));
    assert_eq!(piece_plan("#..__", 4, 1), None);
}

#[test]
fn a_reserve_is_one_range_that_is_rounded_as_a_lease_is_but_within_the_limit() {
    let chunk = |bytes| Some(Addition::Chunk { wanted: bytes, least: bytes });
    assert_eq!(chunks(GIB, &[]).plan_reserve(0), None);
    assert_eq!(chunks(GIB, &[]).plan_reserve(1), chunk(PAGE));
    assert_eq!(chunks(GIB, &[]).plan_reserve(33 * MIB), chunk(34 * MIB));
    assert_eq!(chunks(33 * MIB, &[]).plan_reserve(33 * MIB), chunk(33 * MIB));
    let pieces = pieces("____", 4).plan_reserve(MIB + 1);
    assert_eq!(pieces, Some(Addition::Pieces(vec![piece(0)..piece(1), piece(1)..piece(2)])));
}
