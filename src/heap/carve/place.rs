//! Finding a place that will hold a block once certain other blocks have come back.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{Block, Class, Heap, Layout, growth::trade, runs::State};

/// Memory that is set aside for one request: a window of addresses, or chunks to trade, or both.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Place {
    /// In order of address, and disjoint.
    ranges: Vec<Range<usize>>,
    /// Bytes of the limit that must stay unreserved as well.
    room: usize,
}

/// Runs that follow each other in memory, none of which is expected to stay taken.
struct Stretch {
    range: Range<usize>,
    runs: Vec<(Range<usize>, State)>,
}

impl Place {
    /// Sets nothing aside.
    pub(crate) const NONE: &Place = &Place { ranges: Vec::new(), room: 0 };

    fn new(mut ranges: Vec<Range<usize>>, room: usize) -> Place {
        ranges.sort_unstable_by_key(|range| range.start);
        Place { ranges, room }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn room(&self) -> usize {
        self.room
    }

    pub(crate) fn overlaps(&self, range: &Range<usize>) -> bool {
        self.ending_after(range.start).first().is_some_and(|first| first.start < range.end)
    }

    /// The address of `len` bytes of `run` that lie outside this place.
    pub(super) fn gap_in(&self, run: Range<usize>, len: usize) -> Option<usize> {
        let mut start = run.start;
        for range in self.ending_after(run.start) {
            if start + len <= range.start {
                break;
            }
            start = range.end;
        }
        (start + len <= run.end).then_some(start)
    }

    fn ending_after(&self, addr: usize) -> &[Range<usize>] {
        &self.ranges[self.ranges.partition_point(|range| range.end <= addr)..]
    }
}

impl Heap {
    /// A place that will hold a block of `class` once the `returning` blocks in it have come back.
    /// It involves growth only if it must, and only if the request `may_grow`.
    ///
    /// This looks at every run.
    pub(crate) fn find_place(
        &self,
        class: Class,
        may_grow: bool,
        returning: impl Iterator<Item = Block>,
    ) -> Option<Place> {
        let (len, stretches) = (class.span(), self.stretches(&self.returning_runs(returning)));
        let mapped = stretches.iter().flat_map(|s| s.runs.split(|run| run.1 == State::Hole));
        if let Some((_, start)) = mapped.filter_map(|runs| emptiest_window(runs, len)).min() {
            return Some(Place::new(std::iter::once(start..start + len).collect(), 0));
        }
        if !may_grow {
            return None;
        }
        let whole_chunks = stretches.iter().flat_map(|stretch| {
            let inside = self.chunks.range(stretch.range.clone());
            let inside = inside.map(|(&addr, chunk)| addr..addr + chunk.len);
            inside.filter(|chunk| chunk.end <= stretch.range.end)
        });
        let mut chunks: Vec<_> = whole_chunks.collect();
        chunks.sort_by_key(|chunk| chunk.len());
        // Finds a place by trading free chunks for `needed` bytes of new memory, which go in the
        // window if there is one.
        let by_trading = |window: Option<Range<usize>>, needed: usize| {
            let is_inside = |chunk: &Range<usize>| {
                window.as_ref().is_some_and(|window| window.contains(&chunk.start))
            };
            let outside = chunks.iter().filter(|chunk| !is_inside(chunk)).cloned();
            let (mut ranges, room) = trade(outside, needed, self.room())?;
            ranges.extend(window);
            Some(Place::new(ranges, needed.saturating_sub(room - self.room())))
        };
        let Layout::Pieces(pieces) = self.layout else { return by_trading(None, len) };
        let windows =
            stretches.iter().filter(|stretch| stretch.range.len() >= len).map(|stretch| {
                let window = stretch.range.start..stretch.range.start + len;
                let holes = stretch.runs.iter().filter(|run| run.1 == State::Hole);
                let missing = holes
                    .flat_map(|(hole, _)| pieces.covering(hole.start..hole.end.min(window.end)));
                (missing.map(|piece| piece.len()).sum::<usize>(), window)
            });
        let mut windows: Vec<_> = windows.collect();
        windows.sort_by_key(|&(missing, _)| missing);
        windows.into_iter().find_map(|(missing, window)| by_trading(Some(window), missing))
    }

    /// The runs that will be free once these blocks have come back.
    fn returning_runs(&self, blocks: impl Iterator<Item = Block>) -> BTreeSet<u32> {
        let (mut runs, mut slots) = (BTreeSet::new(), BTreeMap::new());
        for block in blocks {
            match block.class.is_run() {
                true => _ = runs.insert(block.id as u32),
                false => *slots.entry(block.id as u32).or_insert(0) += 1,
            }
        }
        slots.retain(|&slab, count| self.slabs.taken_slots(slab) == *count);
        runs.extend(slots.into_keys().map(|slab| self.slabs.run_of(slab)));
        runs
    }

    fn stretches(&self, returning: &BTreeSet<u32>) -> Vec<Stretch> {
        let mut stretches = Vec::new();
        for first in self.first_runs() {
            let mut current: Option<Stretch> = None;
            for id in self.runs.onwards(first) {
                let run = self.runs.get(id);
                if matches!(run.state, State::Free | State::Hole) || returning.contains(&id) {
                    let start = || Stretch { range: run.range(), runs: Vec::new() };
                    let stretch = current.get_or_insert_with(start);
                    stretch.range.end = run.range().end;
                    stretch.runs.push((run.range(), run.state));
                } else {
                    stretches.extend(current.take());
                }
            }
            stretches.extend(current);
        }
        stretches
    }
}

/// Finds the window of `len` bytes in `runs` that overlaps the fewest taken bytes, and returns that
/// count and the window's address. Only windows that start where a run does are tried.
fn emptiest_window(runs: &[(Range<usize>, State)], len: usize) -> Option<(usize, usize)> {
    let taken_in = |(range, state): &(Range<usize>, State)| match state {
        State::Free => 0,
        _ => range.len(),
    };
    let (mut ahead, mut end, mut taken) = (runs.iter(), 0, 0);
    let windows = runs.iter().map_while(|first| {
        while end < first.0.start + len {
            let run = ahead.next()?;
            (end, taken) = (run.0.end, taken + taken_in(run));
        }
        let window = (taken, first.0.start);
        taken -= taken_in(first);
        Some(window)
    });
    windows.min()
}
