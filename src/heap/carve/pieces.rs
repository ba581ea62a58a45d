//! One range of addresses that is mapped piece by piece, and how it is cut.

use std::{iter, ops::Range};

/// A piece is at most this fraction of the addresses below it, so the last wastes 3% at most.
const SHARE_OF_OFFSET: usize = 32;

/// Pieces get longer along the range. A small pool then holds little, and a large one needs few calls.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pieces {
    pub(crate) base: usize,
    pub(crate) len: usize,
    /// The lengths of the first piece and of the last, both powers of two.
    pub(crate) shortest: usize,
    pub(crate) longest: usize,
}

impl Pieces {
    /// The pieces that hold any of `range`, which starts where one does.
    pub(super) fn covering(self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let piece_at = move |addr: usize| {
            let share = 1 << ((addr - self.base) / SHARE_OF_OFFSET).max(1).ilog2();
            (addr < range.end)
                .then(|| addr..addr + usize::clamp(share, self.shortest, self.longest))
        };
        iter::successors(piece_at(range.start), move |piece| piece_at(piece.end))
    }
}

pub(super) fn total(pieces: &[Range<usize>]) -> usize {
    pieces.iter().map(Range::len).sum()
}
