//! The blocks that one thread keeps for itself: plain data, with no sharing and no allocation.

#![forbid(unsafe_code)]

use std::iter;

use super::{
    lists::FreeLists,
    policy::{CLASSES, Demand, MAX_BLOCKS, Policy},
};
use crate::heap::carve::{Block, Class};

pub(crate) struct ThreadCache {
    /// The block dropped last. It has a fixed address, which makes it the fastest to lease again.
    last: Option<Block>,
    lists: FreeLists,
    policy: Policy,
    /// By the index of the class. All classes past [`CLASSES`] share the final entry.
    demand: [Demand; CLASSES + 1],
    /// The total size of one block of each class that the thread has leased.
    variety: usize,
}

impl ThreadCache {
    pub(super) fn new(policy: Policy) -> ThreadCache {
        let demand = [Demand::NeverLeased; CLASSES + 1];
        ThreadCache { last: None, lists: FreeLists::new(), policy, demand, variety: 0 }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        self.lists.bytes() + self.last.map_or(0, Block::size)
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.lists.blocks().chain(self.last)
    }

    /// This is all that a warm lease does.
    #[inline(always)]
    pub(super) fn take(&mut self, class: Class) -> Option<Block> {
        match self.last {
            Some(last) if last.size() == class.size() => {
                self.last = None;
                Some(last)
            }
            _ if self.lists.bytes() == 0 => None,
            _ => self.pop(class),
        }
    }

    /// Takes a block of the class, but not the last one.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class) -> Option<Block> {
        self.lists.pop(class)
    }

    /// Notes that this thread leases the class, so that blocks of it are worth keeping.
    #[inline]
    pub(super) fn note_demand(&mut self, class: Class) {
        if self.demand(class) == Demand::NeverLeased {
            self.demand[class.index().min(CLASSES)] = Demand::Leased;
            self.variety += class.size();
        }
    }

    /// Keeps the block, if no other has to move for it. This is all that a warm drop does.
    #[inline(always)]
    pub(super) fn put_last(&mut self, block: Block) -> bool {
        let keeps = self.last.is_none() && self.demand(block.class) == Demand::Leased;
        if keeps {
            self.last = Some(block);
        }
        keeps
    }

    /// Keeps the block, if no other has to be freed for it.
    #[inline(always)]
    pub(super) fn put(&mut self, block: Block) -> bool {
        if self.demand(block.class) == Demand::Leased
            && self.last.is_none_or(|last| self.push_if_room(last, Demand::Leased))
        {
            self.last = Some(block);
            return true;
        }
        self.push(block)
    }

    /// Adds a block to its list, if the policy and the bounds allow it.
    #[inline(always)]
    pub(super) fn push(&mut self, block: Block) -> bool {
        self.push_if_room(block, self.demand(block.class))
    }

    #[inline(always)]
    fn push_if_room(&mut self, block: Block, demand: Demand) -> bool {
        self.lists.bytes() + block.size() <= self.policy.cache_bytes
            && !self.policy.is_surplus(block.class, demand, self.lists.len(block.class))
            && self.lists.push(block)
    }

    /// Whether this many blocks of a class can be pushed.
    pub(super) fn has_room_for(&self, class: Class, blocks: usize) -> bool {
        self.lists.bytes() + blocks * class.size() <= self.policy.cache_bytes
            && self.lists.count() + blocks <= MAX_BLOCKS
            && !self.policy.is_surplus(class, self.demand(class), self.lists.len(class) + blocks)
    }

    /// Whether one more block of this class completes a batch that the thread has no use for.
    #[inline(always)]
    pub(super) fn is_surplus(&self, class: Class) -> bool {
        self.policy.is_surplus(class, self.demand(class), self.lists.len(class))
    }

    /// Finds a home for a block that [`Self::put`] refused. If the thread has no use for it, it
    /// goes to `give` with the rest of its batch. Otherwise it becomes the `last` block, and the
    /// largest cached blocks go to `give` to make room.
    #[inline]
    pub(super) fn make_room(&mut self, block: Block, mut give: impl FnMut(Block)) {
        if self.demand(block.class) == Demand::NeverLeased || self.is_surplus(block.class) {
            give(block);
            let rest = 1..self.policy.batch_len(block.class);
            return rest.map_while(|_| self.pop(block.class)).for_each(give);
        }
        self.last.replace(block).into_iter().for_each(&mut give);
        while self.policy.evicts_more(self.lists.bytes(), self.lists.count()) {
            self.lists.pop_largest(Class::LEAST).into_iter().for_each(&mut give);
        }
    }

    /// Frees the blocks that might be in the way of a new one of this class, and counts them.
    #[inline(always)]
    pub(super) fn make_way_for(&mut self, class: Class, give: impl FnMut(Block)) -> usize {
        if self.bytes() == 0 {
            return 0;
        }
        let Some(least) = self.policy.least_freed_by_miss(class, self.variety) else { return 0 };
        let last = self.last.take_if(|last| last.class >= least);
        last.into_iter().chain(iter::from_fn(|| self.lists.pop_largest(least))).map(give).count()
    }

    pub(crate) fn drain(&mut self, give: impl FnMut(Block)) {
        let last = self.last.take();
        iter::from_fn(|| self.lists.pop_largest(Class::LEAST)).chain(last).for_each(give);
    }

    #[inline(always)]
    fn demand(&self, class: Class) -> Demand {
        self.demand[class.index().min(CLASSES)]
    }
}
