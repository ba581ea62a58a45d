//! Which free bytes a block is cut from.
//!
//! It is the shortest free run that fits, with three refinements that keep small blocks out of the
//! way of large ones:
//!
//! - Small blocks are cut from the top of a run, and all others from the bottom.
//! - A small block does not split a large free chunk, if the pool may grow by a small one instead.
//! - A run that mapping more pieces could extend counts as very long, so it is used last.

use super::{
    Block, Class, Heap, Layout, Place, policy,
    runs::{End, Run, State},
};

/// A block is small if it is at most the limit divided by this. That includes every block that a
/// thread cache's lists can hold, so a cached block never splits a long run.
const SMALL_BLOCK: usize = 256;
/// A chunk is large if it exceeds the limit divided by this, as only a chunk made for one request
/// does. One long-lived block in it would keep the whole chunk from being traded.
const LARGE_CHUNK: usize = policy::SHARE_OF_LIMIT;
/// A block of more than this fraction of a large chunk is worth splitting it for.
const WORTH_SPLITTING: usize = 8;
/// The pool grows to keep a large chunk whole only until small chunks are this fraction of the limit.
const SMALL_CHUNKS: usize = 4;
/// Only a trimmed heap has several runs that can be extended, so the search for another is short.
const ALTERNATIVES: usize = 4;

/// The sizes above, in bytes, for one heap.
pub(super) struct Fit {
    small_block: usize,
    large_chunk: usize,
}

impl Fit {
    pub(super) fn new(layout: Layout, limit: usize) -> Fit {
        let large_chunk = match layout {
            Layout::Chunks { step, .. } => step.max(limit / LARGE_CHUNK),
            Layout::Pieces(_) => usize::MAX,
        };
        Fit { small_block: limit / SMALL_BLOCK, large_chunk }
    }
}

impl Heap {
    /// Takes a block, unless that would split a large free chunk for a small block.
    #[inline(always)]
    pub(crate) fn take(&mut self, class: Class) -> Option<Block> {
        let cut = match class.is_run() {
            true => self.take_run(class.size())?,
            false => self.take_slot(class, self.slabs.first_open(class), Heap::take_run)?,
        };
        Some(self.hand_out(cut, class))
    }

    /// Takes a block that lies outside `avoid`. If the caller `may_grow`, this returns `None`
    /// rather than split a large free chunk for a small block.
    #[cold]
    pub(crate) fn take_outside(
        &mut self,
        class: Class,
        avoid: &Place,
        may_grow: bool,
    ) -> Option<Block> {
        if avoid.is_empty()
            && let Some(block) = self.take(class)
        {
            return Some(block);
        }
        let take_run = |heap: &mut Heap, len| {
            let gaps = heap.runs.free_from(len).filter_map(|id| {
                let run = heap.runs.get(id);
                Some((id, avoid.gap_in(run.range(), len)?, heap.would_waste(run, len)))
            });
            let mut wasteful = None;
            let mut gaps = gaps.inspect(|&gap| _ = wasteful.get_or_insert(gap));
            let good = gaps.find(|&(.., wastes)| !wastes);
            drop(gaps);
            let grows = || may_grow && heap.has_room_for_small_chunk(len + avoid.room());
            let (id, addr, _) = good.or_else(|| wasteful.filter(|_| !grows()))?;
            Some((heap.runs.take_range(id, addr..addr + len, State::Taken), addr))
        };
        let cut = match class.is_run() {
            true => take_run(self, class.size())?,
            false => {
                let outside =
                    |&slab: &u32| !avoid.overlaps(&self.runs.get(self.slabs.run_of(slab)).range());
                let open = self.slabs.all_open(class).find(outside);
                self.take_slot(class, open, take_run)?
            }
        };
        Some(self.hand_out(cut, class))
    }

    /// Whether any free bytes could serve the class.
    pub(crate) fn fits(&self, class: Class) -> bool {
        self.runs.best_fit(class.span()).is_some()
            || !class.is_run() && self.slabs.first_open(class).is_some()
    }

    #[inline]
    fn take_run(&mut self, len: usize) -> Option<(u32, usize)> {
        let id = self.runs.best_fit(len)?;
        if self.runs.get(id).len > self.fit.large_chunk || self.runs.has_holes() {
            return self.take_run_with_care(id, len);
        }
        Some(self.runs.cut(id, len, self.end_for(len)))
    }

    /// As [`Self::take_run`], where the `best` fit may be a run that is better left alone.
    #[inline(never)]
    fn take_run_with_care(&mut self, best: u32, len: usize) -> Option<(u32, usize)> {
        let fitting = || self.runs.free_from(len).filter(|&id| self.runs.get(id).len >= len);
        let id = if self.would_waste(self.runs.get(best), len) {
            fitting().find(|&id| !self.would_waste(self.runs.get(id), len))?
        } else if self.is_extensible(best) {
            fitting().take(ALTERNATIVES).find(|&id| !self.is_extensible(id)).unwrap_or(best)
        } else {
            best
        };
        // A block at the top of an extensible run would cut it off from new pieces.
        let end = if self.is_extensible(id) { End::Bottom } else { self.end_for(len) };
        Some(self.runs.cut(id, len, end))
    }

    /// Takes a slot of the `open` slab, or else of a new one on a run from `take_run`.
    #[inline]
    fn take_slot(
        &mut self,
        class: Class,
        open: Option<u32>,
        take_run: impl Fn(&mut Heap, usize) -> Option<(u32, usize)>,
    ) -> Option<(u32, usize)> {
        let slab = open.or_else(|| {
            // A short slab wastes its tail, but a tight pool is not refused for want of a full one.
            let full = take_run(self, class.slots() * class.size());
            let (run, _) = full.or_else(|| take_run(self, class.span()))?;
            Some(self.slabs.add(class, run, self.runs.get(run).range()))
        })?;
        Some((slab, self.slabs.take(slab)))
    }

    #[inline(always)]
    fn end_for(&self, len: usize) -> End {
        if len <= self.fit.small_block { End::Top } else { End::Bottom }
    }

    /// Whether cutting `len` bytes from the run would tie up a large free chunk for little.
    fn would_waste(&self, run: &Run, len: usize) -> bool {
        run.len > self.fit.large_chunk
            && run.is_alone()
            && len <= run.len / WORTH_SPLITTING
            && !self.chunks[&run.addr].is_reserve
    }

    fn has_room_for_small_chunk(&self, len: usize) -> bool {
        let lens = self.chunks.values().map(|chunk| chunk.len);
        let small: usize = lens.filter(|&len| len <= self.fit.large_chunk).sum();
        len <= self.room() && small < self.limit / SMALL_CHUNKS
    }

    /// Whether more memory could be mapped at the end of this run.
    fn is_extensible(&self, id: u32) -> bool {
        self.runs.is_before_hole(id) && self.room() > 0
    }
}
