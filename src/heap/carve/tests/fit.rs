//! Which free bytes a block is taken from.

use super::*;

#[test]
fn the_shortest_run_that_fits_is_taken() {
    let lens = [GIB, 33 * PAGE, 3 * PAGE, 66 * MIB, 32 * PAGE, 64 * MIB, PAGE];
    for (bytes, chunk) in
        [(PAGE, 6), (2 * PAGE, 2), (4 * PAGE, 4), (34 * PAGE, 5), (66 * MIB, 3), (68 * MIB, 0)]
    {
        let addr = take(&mut chunks(16 * GIB, &lens), bytes).addr;
        assert!((address(chunk)..address(chunk + 1)).contains(&addr), "{bytes}");
    }
}

/// From 128 MiB up, a bin has runs on both sides of a class.
#[test]
fn a_run_just_too_short_is_passed_over() {
    let mut heap = chunks(2 * GIB, &[GIB, 260 * MIB, 258 * MIB]);
    let taken = [(); 2].map(|()| take(&mut heap, 260 * MIB).addr);
    assert_eq!(taken, [address(1), address(0)]);
    assert_eq!(chunks(2 * GIB, &[258 * MIB]).take(class(260 * MIB)), None);
}

#[test]
fn a_run_that_could_be_extended_is_taken_last() {
    assert_eq!(take(&mut pieces("...#._", 1), MIB).addr, piece(0));
    assert_eq!(take(&mut pieces("...#._#.", 1), MIB).addr, piece(7));
    assert_eq!(take(&mut pieces(".#.._", 1), 2 * MIB).addr, piece(2));
    assert_eq!(take(&mut pieces(".._._", 1), MIB).addr, piece(3));
}

#[test]
fn slots_fill_whole_pages_and_are_reused_before_a_new_slab_is_cut() {
    let mut heap = chunks(MIB, &[MIB]);
    let slots = [(); 12].map(|()| take(&mut heap, 3 * KIB));
    assert_eq!(slots.map(|slot| slot.addr), std::array::from_fn(|index| BASE + index * 3 * KIB));
    // One slot of each of the three slabs, and then the rest of the second.
    [1, 6, 11, 4, 5, 7].into_iter().for_each(|index| heap.give(slots[index]));
    assert_eq!([(); 2].map(|()| take(&mut heap, 3 * KIB)), [slots[11], slots[1]]);
    assert_eq!(take(&mut heap, 12 * KIB).addr, slots[4].addr);
}

#[test]
fn a_short_slab_serves_where_a_full_one_has_no_room() {
    let mut heap = chunks(2 * GIB, &[PAGE]);
    let slots = [(); 3].map(|()| heap.take(class(1536)).map(|slot| slot.addr));
    assert_eq!(slots, [Some(BASE), Some(BASE + 1536), None]);
}

#[test]
fn a_chunk_on_its_way_out_is_not_carved_and_counts_until_it_has_gone() {
    let mut heap = chunks(2 * GIB, &[MIB, 2 * MIB]);
    let mut leaving = heap.withdraw(&heap.free_chunks());
    assert_eq!((heap.take(class(PAGE)), heap.reserved()), (None, 3 * MIB));
    assert!(heap.has_chunk_for(class(2 * MIB)) && !heap.has_chunk_for(class(2 * MIB + 1)));
    heap.remove_chunk(leaving.remove(0));
    heap.write_off(leaving.remove(0));
    assert_eq!((heap.reserved(), heap.taken()), (MIB, MIB));
    assert!(!heap.has_chunk_for(class(2 * MIB)));
}

#[test]
fn small_blocks_are_cut_from_the_top_unless_the_run_could_be_extended() {
    let mut heap = chunks(256 * MIB, &[8 * MIB]);
    let offsets = [MIB, MIB + 1, PAGE].map(|bytes| take(&mut heap, bytes).addr - BASE);
    assert_eq!(offsets, [7 * MIB, 0, 7 * MIB - PAGE]);
    assert_eq!(
        [1, 0].map(|room| take(&mut pieces(".._", room), PAGE).addr),
        [BASE, piece(2) - PAGE]
    );
}

#[test]
fn a_small_block_leaves_a_large_free_chunk_whole_if_the_pool_can_grow_instead() {
    let splits = |heap: &mut Heap, size, may_grow| {
        let block = heap.take_outside(class(size * MIB), Place::NONE, may_grow);
        block.inspect(|&block| heap.give(block)).is_some()
    };
    let mut heap = chunks(400 * MIB, &[200 * MIB]);
    assert_eq!([25, 26].map(|size| splits(&mut heap, size, true)), [false, true]);
    assert!(splits(&mut heap, 1, false) && heap.fits(class(MIB)));
    take(&mut heap, 100 * MIB);
    assert!(splits(&mut heap, 1, true), "it is split already");
    assert_eq!(
        [50, 52].map(|len| splits(&mut chunks(400 * MIB, &[len * MIB]), 1, true)),
        [true, false]
    );
    assert_eq!(
        [1, 0].map(|room| splits(&mut chunks((200 + room) * MIB, &[200 * MIB]), 1, true)),
        [false, true]
    );

    for (small, expected) in [(48, false), (50, true)] {
        let mut heap = chunks(400 * MIB, &[200 * MIB, 50 * MIB, small * MIB]);
        [50, small].into_iter().for_each(|size| _ = take(&mut heap, size * MIB));
        assert_eq!(splits(&mut heap, 1, true), expected, "beside full small chunks");
    }

    let mut heap = chunks(999 * MIB, &[300 * MIB]);
    heap.mark_reserve();
    heap.add_chunk(address(1), 200 * MIB);
    assert!(take(&mut heap, MIB).addr < address(1), "the reserve is the longer run, but has room");
}

#[test]
fn a_chunk_is_idle_until_any_byte_of_it_is_taken() {
    let mut heap = pieces("#....", 0);
    let idle = |heap: &Heap| [0, 1, 2, 3, 4].map(|at| heap.is_idle(&(piece(at)..piece(at + 1))));
    assert_eq!(idle(&heap), [false; 5]);
    heap.watch_free_chunks();
    let block = take(&mut heap, 2 * MIB);
    heap.give(block);
    assert_eq!(idle(&heap), [false, false, false, true, true]);
}

#[test]
fn bookkeeping_is_reused() {
    let mut heap = chunks(2 * GIB, &[]);
    for _ in 0..100 {
        heap.add_chunk(BASE, MIB);
        let blocks = [PAGE, PAGE, 64].map(|bytes| take(&mut heap, bytes));
        assert!(blocks.iter().all(|block| block.id <= 4), "{blocks:?}");
        blocks.into_iter().for_each(|block| heap.give(block));
        heap.withdraw(&heap.free_chunks()).into_iter().for_each(|chunk| heap.remove_chunk(chunk));
    }
}
