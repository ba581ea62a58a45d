//! Which place is found for a waiter, and what is still carved beside it.

use super::*;

/// A heap of 1 MiB blocks from a map of them, and those that are expected back: `#` stays, `o`
/// returns, `.` is free, and `_` is a hole. With a `|` in it, the map is of separate chunks.
fn heap_of(map: &str, room: usize) -> (Heap, Vec<Block>) {
    let limit = (map.replace(['_', '|'], "").len() + room) * MIB;
    let layout = match map.contains('|') {
        true => Layout::stepped(STEP),
        false => Layout::even(BASE, map.len() * MIB, MIB),
    };
    let (mut heap, mut at, mut blocks) = (Heap::new(layout, limit), 0, Vec::new());
    for chunk in map.split_inclusive(|sign| sign == '|' || !map.contains('|')) {
        let signs = chunk.trim_matches(['|', '_']);
        if !signs.is_empty() {
            heap.add_chunk(piece(at), signs.len() * MIB);
        }
        blocks.extend(signs.chars().map(|sign| (sign, take(&mut heap, MIB))));
        at += chunk.len();
    }
    blocks.extract_if(.., |(sign, _)| *sign == '.').for_each(|(_, block)| heap.give(block));
    (heap, blocks.into_iter().filter(|&(sign, _)| sign == 'o').map(|(_, block)| block).collect())
}

/// The place for `size` MiB, as the map with an `x` for each MiB in it, and its MiB of room.
fn place(map: &str, room: usize, size: usize) -> Option<(String, usize)> {
    let (heap, returning) = heap_of(map, room);
    let place = heap.find_place(class(size * MIB), true, returning.into_iter())?;
    let mark = |(at, sign)| if place.overlaps(&(piece(at)..piece(at + 1))) { 'x' } else { sign };
    Some((map.char_indices().map(mark).collect(), place.room() / MIB))
}

#[test]
fn the_window_is_the_one_with_least_to_wait_for() {
    assert_eq!(place("ooo#o.o..o#.|", 9, 3), Some(("ooo#oxxx.o#.|".into(), 0)));
    assert_eq!(place("oo#.o|o.o", 0, 3), Some(("oo#.o|xxx".into(), 0)));
    assert_eq!(place("..#oo_ooo", 9, 3), Some(("..#oo_xxx".into(), 0)));
    assert_eq!(place("o.#.o|o#", 0, 3), None);
}

#[test]
fn with_no_window_it_is_the_shortest_chunks_and_the_room_that_they_lack() {
    assert_eq!(place("ooo|o#|.o|o", 2, 4), Some(("ooo|o#|xx|x".into(), 1)));
    assert_eq!(place("ooo|o#|.o|o", 0, 4), Some(("xxx|o#|xx|x".into(), 0)));
    assert_eq!(place("ooo|o#|.o|o", 0, 7), None);
    let (heap, returning) = heap_of("oo|oo", 0);
    assert_eq!(heap.find_place(class(3 * MIB), false, returning.into_iter()), None);
}

#[test]
fn among_pieces_it_is_the_window_that_lacks_fewest_and_the_pieces_to_move_there() {
    assert_eq!(place("o___#oo_o__", 1, 4), Some(("o___#xxxx__".into(), 1)));
    assert_eq!(place("o#.#oo___", 1, 4), Some(("x#.#xxxx_".into(), 1)));
    assert_eq!(place("o#.#oo___", 0, 5), None);
}

#[test]
fn a_slab_returns_only_with_all_of_its_slots() {
    let mut heap = chunks(PAGE, &[PAGE]);
    let slots = [(); 2].map(|()| take(&mut heap, KIB));
    let finds = |count| heap.find_place(class(PAGE), true, slots.into_iter().take(count));
    assert_eq!([1, 2].map(|count| finds(count).is_some()), [false, true]);
}

#[test]
fn nothing_is_carved_traded_or_mapped_in_a_place() {
    let (mut heap, returning) = heap_of("#.o..#|", 0);
    let place = heap.find_place(class(3 * MIB), true, returning.iter().copied()).unwrap();
    heap.give(returning[0]);
    let slot = heap.take_outside(class(KIB), &place, true).unwrap();
    assert_eq!((slot.addr, heap.take_outside(class(MIB), &place, true)), (piece(4), None));

    let mut heap = chunks(2 * PAGE, &[2 * PAGE]);
    let slot = take(&mut heap, KIB);
    let place = heap.find_place(class(2 * PAGE), true, [slot].into_iter()).unwrap();
    assert_eq!((heap.take_outside(class(KIB), &place, true), heap.fits(class(KIB))), (None, true));

    let (heap, returning) = heap_of("o|.", 4);
    let place = heap.find_place(class(5 * MIB), true, returning.into_iter()).unwrap();
    assert_eq!([1, 2].map(|size| heap.plan(class(size * MIB), &place).is_some()), [true, false]);

    let (heap, returning) = heap_of("o__#_", 3);
    let place = heap.find_place(class(3 * MIB), true, returning.into_iter()).unwrap();
    let addition = heap.plan(class(MIB), &place).unwrap().addition;
    assert_eq!(addition, Addition::Pieces(std::iter::once(piece(4)..piece(5)).collect()));
}
