//! Which free bytes a block is taken from.

use super::*;

#[test]
fn the_shortest_run_that_fits_is_taken() {
    let lens = [GIB, 33 * PAGE, 3 * PAGE, 66 * MIB, 32 * PAGE, 64 * MIB, PAGE];
    for (bytes, chunk) in
        [(PAGE, 6), (2 * PAGE, 2), (4 * PAGE, 4), (34 * PAGE, 5), (66 * MIB, 3), (68 * MIB, 0)]
    {
        assert_eq!(take(&mut chunks(&lens), bytes).addr, address(chunk), "{bytes}");
    }
}

/// From 128 MiB up, a bin has runs on both sides of a class.
#[test]
fn a_run_just_too_short_is_passed_over() {
    let mut heap = chunks(&[GIB, 260 * MIB, 258 * MIB]);
    let taken = [(); 2].map(|()| take(&mut heap, 260 * MIB).addr);
    assert_eq!(taken, [address(1), address(0)]);
    assert_eq!(chunks(&[258 * MIB]).take(class(260 * MIB)), None);
}

#[test]
fn a_run_that_could_be_extended_is_taken_last() {
    assert_eq!(take(&mut pieces("...#._"), MIB).addr, piece(0));
    assert_eq!(take(&mut pieces("...#._#."), MIB).addr, piece(7));
    assert_eq!(take(&mut pieces(".#.._"), 2 * MIB).addr, piece(2));
    assert_eq!(take(&mut pieces(".._._"), MIB).addr, piece(3));
}

#[test]
fn slots_fill_whole_pages_and_are_reused_before_a_new_slab_is_cut() {
    let mut heap = chunks(&[MIB]);
    let slots = [(); 12].map(|()| take(&mut heap, 3 * KIB));
    assert_eq!(slots.map(|slot| slot.addr), std::array::from_fn(|index| BASE + index * 3 * KIB));
    // One slot of each of the three slabs, and then the rest of the second.
    [1, 6, 11, 4, 5, 7].into_iter().for_each(|index| heap.give(slots[index]));
    assert_eq!([(); 2].map(|()| take(&mut heap, 3 * KIB)), [slots[11], slots[1]]);
    assert_eq!(take(&mut heap, 12 * KIB).addr, slots[4].addr);
}

#[test]
fn a_short_slab_serves_where_a_full_one_has_no_room() {
    let mut heap = chunks(&[PAGE]);
    let slots = [(); 3].map(|()| heap.take(class(1536)).map(|slot| slot.addr));
    assert_eq!(slots, [Some(BASE), Some(BASE + 1536), None]);
}

#[test]
fn a_chunk_on_its_way_out_is_not_carved_and_counts_until_it_has_gone() {
    let mut heap = chunks(&[MIB, 2 * MIB]);
    let mut leaving = heap.withdraw(&heap.free_chunks());
    assert_eq!((heap.take(class(PAGE)), heap.reserved()), (None, 3 * MIB));
    assert!(heap.has_chunk_for(class(2 * MIB)) && !heap.has_chunk_for(class(2 * MIB + 1)));
    heap.remove_chunk(leaving.remove(0));
    heap.write_off(leaving.remove(0));
    assert_eq!((heap.reserved(), heap.taken()), (MIB, MIB));
    assert!(!heap.has_chunk_for(class(2 * MIB)));
}

#[test]
fn the_peak_starts_again_from_what_is_taken() {
    let mut heap = chunks(&[MIB]);
    let [_kept, given] = [PAGE, 2 * PAGE].map(|bytes| take(&mut heap, bytes));
    heap.give(given);
    assert_eq!([(); 2].map(|()| heap.reset_peak_taken()), [3 * PAGE, PAGE]);
}

#[test]
fn bookkeeping_is_reused() {
    let mut heap = chunks(&[]);
    for _ in 0..100 {
        heap.add_chunk(BASE, MIB);
        let blocks = [PAGE, PAGE, 64].map(|bytes| take(&mut heap, bytes));
        assert!(blocks.iter().all(|block| block.id <= 4), "{blocks:?}");
        blocks.into_iter().for_each(|block| heap.give(block));
        heap.withdraw(&heap.free_chunks()).into_iter().for_each(|chunk| heap.remove_chunk(chunk));
    }
}
