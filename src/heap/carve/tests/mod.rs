//! The heap never touches memory, so these tests make up addresses, and sizes cost nothing.

mod fit;
mod growth;
mod model;
mod place;

use super::{Addition, Block, Class, Heap, Layout, PAGE, Pieces, Place};
use crate::base::sizes::{GIB, KIB, MIB};

const STEP: usize = 32 * MIB;
const BASE: usize = 1 << 46;

fn class(bytes: usize) -> Class {
    Class::of(bytes).unwrap()
}

fn take(heap: &mut Heap, bytes: usize) -> Block {
    heap.take(class(bytes)).unwrap()
}

/// A heap of free chunks of these lengths, under a limit. Each starts at its [`address`].
fn chunks(limit: usize, lens: &[usize]) -> Heap {
    let mut heap = Heap::new(Layout::stepped(STEP), limit);
    lens.iter().enumerate().for_each(|(index, &len)| heap.add_chunk(address(index), len));
    heap
}

fn address(chunk: usize) -> usize {
    BASE + (chunk << 40)
}

/// A heap of 1 MiB pieces, from a map of them: `#` is taken, `.` is free, and `_` is a hole.
/// The limit leaves `room` for this many more.
fn pieces(map: &str, room: usize) -> Heap {
    let limit = (map.replace('_', "").len() + room) * MIB;
    let mut heap = Heap::new(Layout::even(BASE, map.len() * MIB, MIB), limit);
    for wanted in ["#", "."] {
        for (index, _) in map.match_indices(wanted) {
            heap.add_chunk(piece(index), MIB);
            if wanted == "#" {
                take(&mut heap, MIB);
            }
        }
    }
    heap
}

fn piece(index: usize) -> usize {
    BASE + index * MIB
}
