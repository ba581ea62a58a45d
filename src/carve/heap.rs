//! The chunks of one pool, and the blocks taken from them.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Class, Layout,
    runs::{Runs, State},
    slabs::Slabs,
};

/// A piece of a chunk. Whoever holds it owns those bytes, and gives it back exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) addr: usize,
    /// The run that it is, or the slab that it is a slot of. It fits 32 bits, but padding would
    /// make the compiler move blocks in ways that stall the processor.
    pub(crate) id: usize,
    pub(crate) class: Class,
}

impl Block {
    #[inline]
    pub(crate) fn size(self) -> usize {
        self.class.size()
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.addr..self.addr + self.size()
    }
}

/// A chunk on its way back to the source: no longer carved, but still counted as reserved.
pub(crate) struct Leaving {
    pub(crate) range: Range<usize>,
    run: u32,
}

pub(crate) struct Heap {
    pub(super) layout: Layout,
    pub(super) runs: Runs,
    slabs: Slabs,
    /// The start and length of every chunk.
    chunks: BTreeMap<usize, usize>,
    /// No chunk was ever shorter, so no shorter run needs looking at to find the free ones.
    shortest_chunk: usize,
    reserved: usize,
    taken: usize,
    peak_taken: usize,
}

impl Heap {
    pub(crate) fn new(layout: Layout) -> Heap {
        let mut runs = Runs::new();
        if let Layout::Pieces { base, len, .. } = layout {
            runs.insert(base, len, State::Hole);
        }
        Heap {
            layout,
            runs,
            slabs: Slabs::new(),
            chunks: BTreeMap::new(),
            shortest_chunk: Class::MAX_BYTES,
            reserved: 0,
            taken: 0,
            peak_taken: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, class: Class) -> Option<Block> {
        let (id, addr) = match class.is_run() {
            true => self.runs.take(class.size())?,
            false => self.slabs.take(&mut self.runs, class)?,
        };
        self.taken += class.size();
        self.peak_taken = self.peak_taken.max(self.taken);
        Some(Block { addr, id: id as usize, class })
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, block: Block) {
        self.taken -= block.size();
        match block.class.is_run() {
            true => self.runs.give(block.id as u32),
            false => self.slabs.give(&mut self.runs, block.class, block.id as u32, block.addr),
        }
    }

    pub(crate) fn add_chunk(&mut self, addr: usize, len: usize) {
        match self.runs.hole_at(addr) {
            Some(hole) => {
                let id = self.runs.take_range(hole, addr..addr + len);
                self.runs.give(id);
            }
            None => self.runs.insert(addr, len, State::Free),
        }
        self.chunks.insert(addr, len);
        self.shortest_chunk = self.shortest_chunk.min(len);
        self.reserved += len;
    }

    /// The chunks with nothing taken from them: shortest first, then from the highest address.
    pub(crate) fn free_chunks(&self) -> Vec<Range<usize>> {
        let mut chunks: Vec<_> = self.free_chunks_with_runs().map(|(_, chunk)| chunk).collect();
        chunks.sort_unstable_by_key(|chunk| (chunk.len(), !chunk.start));
        chunks
    }

    /// Stops carving these free chunks.
    pub(crate) fn withdraw(&mut self, chunks: &[Range<usize>]) -> Vec<Leaving> {
        let runs: BTreeMap<_, _> =
            self.free_chunks_with_runs().map(|(run, chunk)| (chunk.start, run)).collect();
        let mut chunks = chunks.to_vec();
        // From the top down, because the lower part of a split run keeps its id.
        chunks.sort_unstable_by_key(|chunk| !chunk.start);
        let leave = |range: Range<usize>| Leaving {
            run: self.runs.take_range(runs[&range.start], range.clone()),
            range,
        };
        chunks.into_iter().map(leave).collect()
    }

    /// Forgets a chunk that its source has taken back.
    pub(crate) fn remove_chunk(&mut self, chunk: Leaving) {
        self.chunks.remove(&chunk.range.start);
        self.reserved -= chunk.range.len();
        match self.layout {
            Layout::Chunks { .. } => self.runs.remove(chunk.run),
            Layout::Pieces { .. } => self.runs.unmap(chunk.run),
        }
    }

    /// Counts a chunk that its source refused to take back as taken for good.
    pub(crate) fn write_off(&mut self, chunk: Leaving) {
        self.taken += chunk.range.len();
    }

    pub(crate) fn reserved(&self) -> usize {
        self.reserved
    }

    /// Bytes in blocks that are out of the heap, wherever they are now.
    pub(crate) fn taken(&self) -> usize {
        self.taken
    }

    /// The most that was taken at once since the last call.
    pub(crate) fn reset_peak_taken(&mut self) -> usize {
        std::mem::replace(&mut self.peak_taken, self.taken)
    }

    pub(crate) fn largest_free_run(&self) -> usize {
        self.runs.largest_free()
    }

    /// Whether some chunk could hold a block of this class if all its blocks came back.
    pub(crate) fn has_chunk_for(&self, class: Class) -> bool {
        self.chunks.values().any(|&len| len >= class.span())
    }

    /// How many blocks of each class are taken, leaving out the classes with none.
    pub(crate) fn census(&self) -> BTreeMap<Class, usize> {
        let (mut counts, mut runs) =
            (BTreeMap::new(), self.runs.taken().collect::<BTreeMap<_, _>>());
        for (run, class, slots) in self.slabs.census() {
            runs.remove(&run);
            *counts.entry(class).or_default() += slots;
        }
        runs.into_values()
            .filter_map(Class::of)
            .for_each(|class| *counts.entry(class).or_default() += 1);
        counts
    }

    fn free_chunks_with_runs(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.runs.free_from(self.shortest_chunk).flat_map(|id| {
            let run = self.runs.get(id).range();
            let inside = self.chunks.range(run.clone()).map(|(&addr, &len)| addr..addr + len);
            inside.filter(move |chunk| chunk.end <= run.end).map(move |chunk| (id, chunk))
        })
    }
}
