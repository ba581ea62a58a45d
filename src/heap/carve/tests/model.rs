//! Random programs, beside a model that is only a list of chunks and a list of blocks.

use std::{collections::BTreeMap, ops::Range};

use super::*;

struct Model {
    heap: Heap,
    limit: usize,
    chunks: Vec<Range<usize>>,
    held: Vec<Block>,
    /// Separate chunks lie end to end, and still must not merge.
    next_address: usize,
}

impl Model {
    /// The ranges that a block may lie in: the chunks, or whole rows of pieces.
    fn extents(&self) -> Vec<Range<usize>> {
        let mut extents = self.chunks.clone();
        extents.sort_by_key(|chunk| chunk.start);
        extents.dedup_by(|next, row| {
            let joins = row.end == next.start && row.end < BASE + 2 * self.limit;
            row.end = if joins { next.end } else { row.end };
            joins
        });
        extents
    }

    /// The lengths between blocks. It fails if blocks overlap, or if one is not within an extent.
    fn gaps(&self) -> Vec<usize> {
        let mut held: Vec<_> = self.held.iter().map(|block| block.range()).collect();
        held.sort_by_key(|block| block.start);
        let (mut held, mut gaps) = (held.into_iter().peekable(), Vec::new());
        for Range { mut start, end } in self.extents() {
            while let Some(block) = held.next_if(|block| block.end <= end) {
                gaps.push(block.start.checked_sub(start).expect("a block is out of place"));
                start = block.end;
            }
            gaps.push(end - start);
        }
        assert_eq!(held.next(), None);
        gaps
    }

    fn unused_chunks(&self) -> Vec<Range<usize>> {
        let unused = |chunk: &&Range<usize>| {
            self.held.iter().all(|b| b.range().end <= chunk.start || chunk.end <= b.addr)
        };
        let mut chunks: Vec<_> = self.chunks.iter().filter(unused).cloned().collect();
        chunks.sort_by_key(|chunk| (chunk.len(), std::cmp::Reverse(chunk.start)));
        chunks
    }

    fn release(&mut self, chunks: &[Range<usize>]) {
        assert!(chunks.iter().all(|chunk| self.unused_chunks().contains(chunk)));
        self.chunks.retain(|chunk| !chunks.contains(chunk));
        self.heap.withdraw(chunks).into_iter().for_each(|chunk| self.heap.remove_chunk(chunk));
    }

    fn grow(&mut self, class: Class) -> Option<Block> {
        let plan = self.heap.plan(class, Place::NONE)?;
        self.release(&plan.traded);
        let added: Vec<_> = match plan.addition {
            Addition::Pieces(pieces) => pieces,
            Addition::Chunk { wanted, .. } => {
                self.next_address += wanted;
                std::iter::once(self.next_address - wanted..self.next_address).collect()
            }
        };
        added.iter().for_each(|chunk| self.heap.add_chunk(chunk.start, chunk.len()));
        self.chunks.extend(added);
        Some(
            self.heap.take_outside(class, Place::NONE, false).expect("the plan was for this block"),
        )
    }

    fn lease(&mut self, class: Class, only_runs: bool) {
        let fits = self.gaps().into_iter().any(|gap| gap >= class.size());
        let block = self.heap.take_outside(class, Place::NONE, false);
        assert!(block.is_some() == fits || !only_runs);
        let Some(block) = block.or_else(|| self.grow(class)) else { return };
        let align = PAGE.min(1 << class.size().trailing_zeros());
        assert_eq!((block.class, block.addr % align), (class, 0));
        self.held.push(block);
    }

    /// A slab also takes bytes that no block holds, so only runs let the model know what is free.
    fn check(&self, only_runs: bool) {
        let (heap, mut gaps) = (&self.heap, self.gaps());
        gaps.retain(|&gap| gap > 0);
        assert_eq!(heap.reserved(), self.chunks.iter().map(Range::len).sum::<usize>());
        assert_eq!(heap.taken(), self.held.iter().map(|block| block.size()).sum::<usize>());
        assert!(heap.reserved() <= self.limit);
        let mut census = BTreeMap::new();
        self.held.iter().for_each(|block| *census.entry(block.class).or_default() += 1);
        assert_eq!(heap.census(), census);
        let walk = heap.walk();
        assert_eq!((walk.reserved, walk.free), (heap.reserved(), gaps.iter().sum()));
        assert!(walk.taken.into_iter().eq(census.iter().map(|(class, &n)| (class.size(), n))));
        assert_eq!(
            (heap.blocks(), heap.largest_free_run()),
            (self.held.len(), walk.largest_free_run)
        );
        if only_runs {
            assert_eq!(heap.runs.free_from(0).count(), gaps.len());
            assert_eq!(heap.largest_free_run(), gaps.into_iter().max().unwrap_or(0));
            assert_eq!(heap.free_chunks(), self.unused_chunks());
        }
    }
}

/// Leases sizes that `size` picks, under a limit that is often reached, and then gives all back.
fn run(limit: usize, only_runs: bool, size: fn(&mut fastrand::Rng) -> usize) {
    let pieces = Layout::even(BASE, 2 * limit, limit / 32);
    let rising =
        Pieces { base: BASE, len: 2 * limit, shortest: PAGE.max(limit / 512), longest: limit / 32 };
    let chunks = Layout::stepped(STEP.min(limit / 8));
    for layout in [chunks, pieces, Layout::Pieces(rising)] {
        let (heap, mut rng) = (Heap::new(layout, limit), fastrand::Rng::with_seed(1));
        let mut model =
            Model { heap, limit, chunks: vec![], held: vec![], next_address: BASE + 4 * limit };
        for step in 0..1200 {
            // Waves, so that the heap fills and empties.
            let drops = if step / 100 % 2 == 0 { 25 } else { 70 };
            match rng.u32(..100) {
                0..4 => {
                    let mut free = model.heap.free_chunks();
                    free.retain(|_| rng.bool());
                    model.release(&free);
                }
                roll if roll < drops && !model.held.is_empty() => {
                    model.heap.give(model.held.swap_remove(rng.usize(..model.held.len())));
                }
                _ => model.lease(class(size(&mut rng)), only_runs),
            }
            model.check(only_runs);
        }
        model.held.drain(..).for_each(|block| model.heap.give(block));
        model.check(true);
        model.lease(class(limit), true);
        assert_eq!(model.held.len(), 1, "the memory did not merge again");
    }
}

#[test]
fn short_runs_match_the_model() {
    run(MIB, true, |rng| rng.usize(1..=16) * PAGE);
}

#[test]
fn runs_of_every_size_match_the_model() {
    run(8 * GIB, true, |rng| (rng.usize(1..=64) * PAGE) << rng.u32(..13));
}

#[test]
fn slots_match_the_model() {
    run(256 * KIB, false, |rng| [256, 1024, 1536, 2048, 6144, 8192][rng.usize(..6)]);
    run(MIB, false, |rng| rng.usize(1..=64) << rng.u32(..10));
}
