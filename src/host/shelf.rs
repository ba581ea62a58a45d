//! The blocks that one thread keeps for itself: plain data, with no sharing and no allocation.

#![forbid(unsafe_code)]

use super::credit::Credit;
use crate::{
    MIB,
    carve::{Block, Class},
};

/// The classes of up to 32 MiB, the most that a shelf's bins ever hold.
pub(super) const BINS: usize = 256;
/// Enough for a batch of 256 files with room to spare, in 16 KiB.
const NODES: usize = 1024;
const END: u16 = u16::MAX;
/// How many blocks of one class a thread may keep, if it leases that class itself.
const KEPT: u8 = 128;
/// Small blocks move between threads this many at a time, or as many as make `BATCH_BYTES`.
pub(super) const MAX_BATCH: usize = 32;
const BATCH_BYTES: usize = 2 * MIB;
/// Small blocks push out large ones, so sizes that are no longer used could fill a shelf for good.
/// It is emptied after this many evictions, which adds little to their cost.
const EVICTIONS_PER_SWEEP: u32 = 1 << 15;

/// How many bytes a thread may keep in its bins. More would fragment a tight pool.
pub(super) fn bound(limit: usize) -> usize {
    (limit / 256).min(32 * MIB)
}

/// How many blocks of this class move between threads together.
pub(super) fn batch_len(class: Class, bound: usize) -> usize {
    (BATCH_BYTES.min(bound / 2) / class.size()).clamp(1, MAX_BATCH)
}

#[derive(Clone, Copy)]
struct Bin {
    head: u16,
    len: u8,
    /// [`KEPT`] once the thread has leased this class. Until then it is one short of a batch, so
    /// a thread that only drops hoards nothing.
    capacity: u8,
}

#[derive(Clone, Copy)]
struct Node {
    addr: usize,
    id: u32,
    next: u16,
}

pub(super) struct Shelf {
    /// Bytes in the bins.
    binned: usize,
    /// The block dropped last, whatever its size. It has a fixed address, which makes leasing it
    /// again faster than going through a bin.
    last: Option<Block>,
    unused: u16,
    /// Whether the thread has leased a class too large to have a bin.
    leases_huge: bool,
    bound: usize,
    pub(super) credit: Credit,
    evictions: u32,
    /// The class of the latest misses, and how many there were in a row.
    streak: (Class, usize),
    /// One bit for each bin that may have blocks.
    stocked: [u64; BINS / 64],
    bins: [Bin; BINS],
    nodes: [Node; NODES],
}

impl Shelf {
    pub(super) fn new(bound: usize) -> Shelf {
        let capacity = |index| batch_len(Class::from_index(index), bound) as u8 - 1;
        let next = |index| if index + 1 < NODES { index as u16 + 1 } else { END };
        Shelf {
            binned: 0,
            last: None,
            unused: 0,
            leases_huge: false,
            bound,
            credit: Credit::new(),
            evictions: 0,
            streak: (Class::from_index(0), 0),
            stocked: [0; BINS / 64],
            bins: std::array::from_fn(|i| Bin { head: END, len: 0, capacity: capacity(i) }),
            nodes: std::array::from_fn(|i| Node { addr: 0, id: 0, next: next(i) }),
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.binned + self.last.map_or(0, Block::size)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        let node = |index: u16| self.nodes.get(usize::from(index));
        let binned = self.bins.iter().enumerate().flat_map(move |(index, bin)| {
            let nodes = std::iter::successors(node(bin.head), move |before| node(before.next));
            nodes.map(move |node| Block {
                addr: node.addr,
                id: node.id as usize,
                class: Class::from_index(index),
            })
        });
        binned.chain(self.last)
    }

    fn count(&self, class: Class) -> usize {
        let last = self.last.is_some_and(|block| block.class == class);
        self.bins.get(class.index()).map_or(0, |bin| bin.len.into()) + usize::from(last)
    }

    #[inline(always)]
    pub(super) fn take(&mut self, class: Class) -> Option<Block> {
        match self.last {
            Some(last) if last.size() == class.size() => {
                self.last = None;
                Some(last)
            }
            _ => self.pop(class).inspect(|_| self.credit.hit()),
        }
    }

    /// Keeps the block, if no other has to move for it.
    #[inline(always)]
    pub(super) fn put_last(&mut self, block: Block) -> bool {
        let keeps = self.last.is_none() && self.leases(block.class);
        if keeps {
            self.last = Some(block);
        }
        keeps
    }

    /// Keeps the block, if that needs nothing to be evicted.
    #[inline(always)]
    pub(super) fn put(&mut self, block: Block) -> bool {
        if !self.leases(block.class) {
            return self.push(block);
        }
        if self.last.is_none_or(|last| self.keep(last)) {
            self.last = Some(block);
            return true;
        }
        self.keep(block)
    }

    /// Notes that this thread leases the class, so that blocks of it are worth keeping.
    #[inline]
    pub(super) fn wants(&mut self, class: Class) {
        match self.bins.get_mut(class.index()) {
            Some(bin) => bin.capacity = KEPT,
            None => self.leases_huge = true,
        }
    }

    /// Notes that this thread found no block of the class, and says how many to fetch beyond the
    /// one it needs. A run of misses in one class is a producer, which is refilled in batches.
    #[inline]
    pub(super) fn missed(&mut self, class: Class) -> usize {
        self.wants(class);
        self.streak = (class, if self.streak.0 == class { self.streak.1 + 1 } else { 1 });
        match self.streak.1 {
            ..4 => 0,
            misses => (misses - 3).min(batch_len(class, self.bound) - 1),
        }
    }

    /// Whether this block and its bin make a batch that the thread has no use for.
    #[inline]
    pub(super) fn has_surplus(&self, class: Class) -> bool {
        self.bins.get(class.index()).is_some_and(|bin| bin.len == bin.capacity)
    }

    /// Keeps or gives away a block that [`Self::put`] refused, and whatever must make way for it.
    #[inline]
    pub(super) fn make_room(&mut self, block: Block, mut give: impl FnMut(Block)) {
        if self.has_surplus(block.class) || !self.leases(block.class) {
            give(block);
            for _ in 1..batch_len(block.class, self.bound) {
                self.pop(block.class).into_iter().for_each(&mut give);
            }
        } else {
            self.settle_last(give);
            self.put(block);
        }
    }

    /// Empties the place of the last block: into a bin if larger blocks can make way, since one
    /// of those is worth many small ones; or else to `give`.
    #[inline]
    pub(super) fn settle_last(&mut self, mut give: impl FnMut(Block)) {
        let Some(last) = self.last.take() else { return };
        if !self.keep(last) {
            match self.pop_largest_above(last.class) {
                Some(larger) => {
                    give(larger);
                    if !self.keep(last) {
                        give(last);
                    }
                }
                None => give(last),
            }
            self.evictions += 1;
            if self.credit.evicted() || self.evictions == EVICTIONS_PER_SWEEP {
                self.drain(give);
            }
        }
    }

    pub(super) fn drain(&mut self, mut give: impl FnMut(Block)) {
        self.last.take().into_iter().for_each(&mut give);
        while let Some(class) = self.largest() {
            self.pop(class).into_iter().for_each(&mut give);
        }
        self.evictions = 0;
    }

    #[inline]
    pub(super) fn has_room_for(&self, class: Class, blocks: usize) -> bool {
        let next = |&node: &u16| Some(self.nodes.get(usize::from(node))?.next);
        self.binned + blocks * class.size() <= self.bound
            && self.count(class) + blocks <= KEPT.into()
            && std::iter::successors(Some(self.unused), next).nth(blocks).is_some()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, block: Block) -> bool {
        let (index, size, slot) = (block.class.index(), block.size(), self.unused);
        let (Some(bin), Some(node)) =
            (self.bins.get_mut(index), self.nodes.get_mut(usize::from(slot)))
        else {
            return false;
        };
        if self.binned + size > self.bound || bin.len >= bin.capacity {
            return false;
        }
        self.unused = node.next;
        *node = Node { addr: block.addr, id: block.id as u32, next: bin.head };
        bin.head = slot;
        bin.len += 1;
        self.stocked[index / 64] |= 1 << (index % 64);
        self.binned += size;
        true
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class) -> Option<Block> {
        let bin = self.bins.get_mut(class.index())?;
        let slot = bin.head;
        let node = self.nodes.get_mut(usize::from(slot))?;
        bin.head = std::mem::replace(&mut node.next, self.unused);
        bin.len -= 1;
        self.unused = slot;
        self.binned -= class.size();
        Some(Block { addr: node.addr, id: node.id as usize, class })
    }

    /// Bins a block for this thread to lease again, unless the bins are resting.
    #[inline(always)]
    fn keep(&mut self, block: Block) -> bool {
        self.credit.is_good() && self.push(block)
    }

    #[inline]
    fn leases(&self, class: Class) -> bool {
        self.bins.get(class.index()).map_or(self.leases_huge, |bin| bin.capacity == KEPT)
    }

    #[inline]
    fn pop_largest_above(&mut self, class: Class) -> Option<Block> {
        let largest = self.largest().filter(|&largest| largest > class)?;
        self.pop(largest)
    }

    #[inline]
    fn largest(&mut self) -> Option<Class> {
        for word in (0..BINS / 64).rev() {
            while let Some(bit) = self.stocked[word].checked_ilog2() {
                let index = word * 64 + bit as usize;
                if self.bins[index].len > 0 {
                    return Some(Class::from_index(index));
                }
                self.stocked[word] ^= 1 << bit;
            }
        }
        None
    }
}
