//! Deciding what to take from the source, and what to trade for it, when no free run fits.

use std::ops::Range;

use super::{Class, Heap, PAGE, Pieces, Place, pieces::total, policy, runs::State};

/// How a source's memory is laid out.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    /// Unrelated chunks, which no block may span. The pool asks for `step` bytes or more, but for its
    /// first chunks, if those are for blocks of at most `small_request`.
    Chunks { step: usize, small_request: usize },
    /// Pieces mapped into one range of addresses, where runs merge across pieces.
    Pieces(Pieces),
}

impl Layout {
    /// Chunks of `preferred` bytes or more, or smaller ones under a small limit.
    pub(crate) fn chunks(limit: usize, preferred: usize) -> Layout {
        Layout::stepped(policy::least_step(limit, preferred))
    }

    pub(crate) fn stepped(step: usize) -> Layout {
        Layout::Chunks { step, small_request: policy::SMALL_REQUEST }
    }

    /// Pieces of one length.
    #[cfg(test)]
    pub(crate) fn even(base: usize, len: usize, piece: usize) -> Layout {
        Layout::Pieces(Pieces { base, len, shortest: piece, longest: piece })
    }

    /// What the limit is rounded down to, so that all of it can be used.
    pub(crate) fn granule(self) -> usize {
        match self {
            Layout::Chunks { .. } => PAGE,
            Layout::Pieces(pieces) => pieces.longest,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Addition {
    /// One chunk of `wanted` bytes, or of as few as `least` if the source has no more.
    Chunk {
        wanted: usize,
        least: usize,
    },
    Pieces(Vec<Range<usize>>),
}

/// How to grow: first release the `traded` chunks, and then make the `addition`. In that order, the
/// pool never exceeds its limit.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) traded: Vec<Range<usize>>,
    pub(crate) addition: Addition,
}

impl Heap {
    /// How to make room for a block of `class` within the limit, leaving `avoid` as it is.
    pub(crate) fn plan(&self, class: Class, avoid: &Place) -> Option<Plan> {
        if class.size() > self.available() {
            return None;
        }
        let mut free = self.free_chunks();
        free.retain(|chunk| !avoid.overlaps(chunk));
        let room = self.room().saturating_sub(avoid.room());
        match self.layout {
            Layout::Chunks { step, small_request } => {
                self.plan_chunk(class, (step, small_request), &free, room)
            }
            Layout::Pieces(pieces) => self.plan_pieces(class.span(), pieces, &free, room, avoid),
        }
    }

    /// How to add `bytes`, rounded up but within the limit, as one range to an empty heap.
    pub(crate) fn plan_reserve(&self, bytes: usize) -> Option<Addition> {
        let limit = self.limit;
        // Rounded as a lease is, so that a lease of the same size fits.
        let class = Class::of(bytes.min(limit))?;
        let bytes = class.size().next_multiple_of(PAGE).min(limit);
        Some(match self.layout {
            Layout::Chunks { .. } => Addition::Chunk { wanted: bytes, least: bytes },
            Layout::Pieces(pieces) => {
                Addition::Pieces(pieces.covering(pieces.base..pieces.base + bytes).collect())
            }
        })
    }

    fn plan_chunk(
        &self,
        class: Class,
        (least_step, small_request): (usize, usize),
        free: &[Range<usize>],
        room: usize,
    ) -> Option<Plan> {
        let (least, lens) = (class.span(), free.iter().map(Range::len));
        let (traded, room) = trade(free.iter().cloned(), least, room)?;
        let pool = policy::Growing {
            limit: self.limit,
            least_step,
            small_request,
            reserved: self.reserved(),
            free_chunks: lens.clone().sum(),
            longest_free_chunk: lens.max().unwrap_or(0),
            room,
        };
        let wanted = pool.chunk_len(class);
        Some(Plan { traded, addition: Addition::Chunk { wanted, least } })
    }

    fn plan_pieces(
        &self,
        len: usize,
        pieces: Pieces,
        free: &[Range<usize>],
        room: usize,
        avoid: &Place,
    ) -> Option<Plan> {
        let windows = self.runs.holes().filter_map(|hole| self.window(hole, len, pieces));
        let mut windows: Vec<_> = windows.filter(|(window, _)| !avoid.overlaps(window)).collect();
        windows.sort_by_key(|(_, missing)| total(missing));
        windows.into_iter().find_map(|(window, missing)| {
            let outside = free.iter().filter(|chunk| !window.contains(&chunk.start)).cloned();
            let (traded, _) = trade(outside, total(&missing), room)?;
            Some(Plan { traded, addition: Addition::Pieces(missing) })
        })
    }

    /// A range of `len` bytes with no block in it, and the pieces that must be
    /// mapped to fill it. It starts at the free run before `hole`, or at the hole if there is none.
    fn window(
        &self,
        hole: u32,
        len: usize,
        pieces: Pieces,
    ) -> Option<(Range<usize>, Vec<Range<usize>>)> {
        let free_before =
            self.runs.before(hole).filter(|&id| self.runs.get(id).state == State::Free);
        let first = free_before.unwrap_or(hole);
        let start = self.runs.get(first).addr;
        let end = start + len;
        let mut missing = Vec::new();
        for run in self
            .runs
            .onwards(first)
            .map(|id| self.runs.get(id))
            .take_while(|run| matches!(run.state, State::Free | State::Hole))
        {
            if run.state == State::Hole {
                missing.extend(pieces.covering(run.addr..run.range().end.min(end)));
            }
            if run.range().end >= end {
                return Some((start..end, missing));
            }
        }
        None
    }
}

/// Picks chunks from the front of `free` until releasing them would raise `room` to `needed`.
/// Returns those chunks, and the room that there would then be.
pub(super) fn trade(
    free: impl IntoIterator<Item = Range<usize>>,
    needed: usize,
    mut room: usize,
) -> Option<(Vec<Range<usize>>, usize)> {
    let (mut free, mut traded) = (free.into_iter(), Vec::new());
    while room < needed {
        let chunk = free.next()?;
        room += chunk.len();
        traded.push(chunk);
    }
    Some((traded, room))
}
