//! The chunks of one pool, and the blocks taken from them.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Class, Layout,
    fit::Fit,
    runs::{self, Runs, State},
    slabs::Slabs,
};

/// A piece of a chunk. Whoever holds it owns those bytes, and gives it back exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) addr: usize,
    /// The id of the block's run, or of its slab if it is a slot. It would fit in 32 bits, but the
    /// padding would make the compiler move blocks in ways that stall the processor.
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

pub(super) struct Chunk {
    pub(super) len: usize,
    /// The run at its lowest address. A piece has none, since runs merge across pieces.
    pub(super) first_run: Option<u32>,
    /// Whether it was taken for the `reserve` setting.
    pub(super) is_reserve: bool,
}

pub(crate) struct Heap {
    pub(super) layout: Layout,
    /// The most that the chunks may add up to.
    pub(super) limit: usize,
    pub(super) fit: Fit,
    pub(super) runs: Runs,
    pub(super) slabs: Slabs,
    /// Every chunk, by its address.
    pub(super) chunks: BTreeMap<usize, Chunk>,
    /// The start and end of each chunk that has been free since [`Self::watch_free_chunks`].
    idle: BTreeMap<usize, usize>,
    reserved: usize,
    taken: usize,
    /// How many blocks are taken. It may wrap, since it only paces the search for a waiter's place.
    /// As a `usize`, the compiler would update it together with `taken`, which stalls the
    /// processor.
    blocks: u32,
    /// How many are taken of each class, by its index.
    counts: Vec<usize>,
}

impl Heap {
    pub(crate) fn new(layout: Layout, limit: usize) -> Heap {
        let mut runs = Runs::new();
        if let Layout::Pieces(pieces) = layout {
            runs.insert(pieces.base, pieces.len, State::Hole);
        }
        Heap {
            layout,
            limit,
            fit: Fit::new(layout, limit),
            runs,
            slabs: Slabs::new(),
            chunks: BTreeMap::new(),
            idle: BTreeMap::new(),
            reserved: 0,
            taken: 0,
            blocks: 0,
            counts: Vec::new(),
        }
    }

    /// Counts a block that has just been cut.
    #[inline(always)]
    pub(super) fn hand_out(&mut self, (id, addr): (u32, usize), class: Class) -> Block {
        let block = Block { addr, id: id as usize, class };
        self.taken += class.size();
        if class.index() >= self.counts.len() || !self.idle.is_empty() {
            self.note_use(block);
        }
        self.blocks = self.blocks.wrapping_add(1);
        self.counts[class.index()] += 1;
        block
    }

    #[cold]
    fn note_use(&mut self, block: Block) {
        self.counts.resize(self.counts.len().max(block.class.index() + 1), 0);
        while let Some((&start, &end)) = self.idle.range(..block.range().end).next_back()
            && end > block.addr
        {
            self.idle.remove(&start);
        }
    }

    #[inline(always)]
    fn uncount(&mut self, block: Block) {
        self.taken -= block.size();
        self.blocks = self.blocks.wrapping_sub(1);
        self.counts[block.class.index()] -= 1;
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, block: Block) {
        self.uncount(block);
        match block.class.is_run() {
            true => self.runs.give(block.id as u32),
            false => self.slabs.give(&mut self.runs, block.class, block.id as u32, block.addr),
        }
    }

    /// The most bytes that the block could grow to without moving. A slot cannot grow, and has
    /// `None`.
    pub(crate) fn reach(&self, block: Block) -> Option<usize> {
        block.class.is_run().then(|| block.size() + self.runs.free_after(block.id as u32))
    }

    /// Gives a block another class at the same address, if both are runs and there is room.
    pub(crate) fn resize(&mut self, block: Block, class: Class) -> Option<Block> {
        self.reach(block).filter(|&reach| class.is_run() && class.size() <= reach)?;
        self.runs.resize(block.id as u32, class.size());
        self.uncount(block);
        Some(self.hand_out((block.id as u32, block.addr), class))
    }

    pub(crate) fn add_chunk(&mut self, addr: usize, len: usize) {
        let first_run = match self.runs.hole_at(addr) {
            Some(hole) => {
                let id = self.runs.take_range(hole, addr..addr + len, State::Aside);
                self.runs.give(id);
                None
            }
            None => Some(self.runs.insert(addr, len, State::Free)),
        };
        self.chunks.insert(addr, Chunk { len, first_run, is_reserve: false });
        self.reserved += len;
    }

    /// Notes that the chunks added so far are the reserve.
    pub(crate) fn mark_reserve(&mut self) {
        self.chunks.values_mut().for_each(|chunk| chunk.is_reserve = true);
    }

    pub(crate) fn is_reserve(&self, chunk: &Range<usize>) -> bool {
        self.chunks[&chunk.start].is_reserve
    }

    pub(crate) fn starts_chunk(&self, addr: usize) -> bool {
        self.chunks.contains_key(&addr)
    }

    /// Every chunk, in order of address.
    pub(crate) fn chunks(&self) -> Vec<Range<usize>> {
        self.chunks.iter().map(|(&addr, chunk)| addr..addr + chunk.len).collect()
    }

    /// The chunks with nothing taken from them: shortest first, then from the highest address.
    pub(crate) fn free_chunks(&self) -> Vec<Range<usize>> {
        let mut chunks: Vec<_> =
            self.free_chunks_with_runs().into_iter().map(|(_, chunk)| chunk).collect();
        chunks.sort_unstable_by_key(|chunk| (chunk.len(), !chunk.start));
        chunks
    }

    /// Starts to watch which of the chunks that are free now stay so.
    pub(crate) fn watch_free_chunks(&mut self) {
        self.idle = self.free_chunks().into_iter().map(|chunk| (chunk.start, chunk.end)).collect();
    }

    /// Whether no block has been taken from a chunk since [`Self::watch_free_chunks`].
    pub(crate) fn is_idle(&self, chunk: &Range<usize>) -> bool {
        self.idle.contains_key(&chunk.start)
    }

    /// Stops carving these free chunks.
    pub(crate) fn withdraw(&mut self, chunks: &[Range<usize>]) -> Vec<Leaving> {
        let runs = self.free_chunks_with_runs().into_iter();
        let runs: BTreeMap<_, _> = runs.map(|(run, chunk)| (chunk.start, run)).collect();
        let mut chunks = chunks.to_vec();
        // From the top down, because the lower part of a split run keeps its id.
        chunks.sort_unstable_by_key(|chunk| !chunk.start);
        let leave = |range: Range<usize>| {
            self.idle.remove(&range.start);
            let run = self.runs.take_range(runs[&range.start], range.clone(), State::Aside);
            Leaving { run, range }
        };
        chunks.into_iter().map(leave).collect()
    }

    /// Forgets a chunk that its source has taken back.
    pub(crate) fn remove_chunk(&mut self, chunk: Leaving) {
        self.reserved -= chunk.range.len();
        match self.chunks.remove(&chunk.range.start).and_then(|chunk| chunk.first_run) {
            Some(_) => self.runs.remove(chunk.run),
            None => self.runs.unmap(chunk.run),
        }
    }

    /// Counts a chunk that its source refused to take back as taken for good.
    pub(crate) fn write_off(&mut self, chunk: Leaving) {
        self.taken += chunk.range.len();
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn reserved(&self) -> usize {
        self.reserved
    }

    /// Bytes of the limit that are not reserved.
    pub(crate) fn room(&self) -> usize {
        self.limit - self.reserved
    }

    /// Bytes in blocks that are out of the heap, wherever they are now.
    pub(crate) fn taken(&self) -> usize {
        self.taken
    }

    pub(crate) fn blocks(&self) -> usize {
        self.blocks as usize
    }

    /// Bytes of the limit that are not taken: the room, and all that is free.
    pub(crate) fn available(&self) -> usize {
        self.limit - self.taken
    }

    pub(crate) fn largest_free_run(&self) -> usize {
        self.runs.largest_free()
    }

    /// Whether some chunk could hold a block of this class if all its blocks came back.
    pub(crate) fn has_chunk_for(&self, class: Class) -> bool {
        self.chunks.values().any(|chunk| chunk.len >= class.span())
    }

    /// How many blocks of each class are taken, leaving out the classes with none.
    pub(crate) fn census(&self) -> BTreeMap<Class, usize> {
        let counts = self.counts.iter().enumerate().filter(|&(_, &count)| count > 0);
        counts
            .map(|(index, &count)| (Class::from_index(index).at_most(self.limit), count))
            .collect()
    }

    /// The run at the lowest address of each chunk, or of the one range that holds all pieces.
    pub(super) fn first_runs(&self) -> Vec<u32> {
        match self.layout {
            Layout::Chunks { .. } => self.chunks.values().filter_map(|c| c.first_run).collect(),
            Layout::Pieces(_) => vec![runs::FIRST],
        }
    }

    fn free_chunks_with_runs(&self) -> Vec<(u32, Range<usize>)> {
        let Layout::Pieces(pieces) = self.layout else {
            let if_free = |(&addr, chunk): (&usize, &Chunk)| {
                let (id, range) = (chunk.first_run?, addr..addr + chunk.len);
                let run = self.runs.get(id);
                (run.state == State::Free && run.range() == range).then_some((id, range))
            };
            return self.chunks.iter().filter_map(if_free).collect();
        };
        let pieces_in = |id| {
            let run = self.runs.get(id).range();
            let inside = self.chunks.range(run.clone());
            let inside = inside.map(move |(&addr, piece)| (id, addr..addr + piece.len));
            inside.filter(move |(_, piece)| piece.end <= run.end)
        };
        self.runs.free_from(pieces.shortest).flat_map(pieces_in).collect()
    }
}
