//! The paths of a block to and from a thread, nearest first: its cache, the depot, the heap.

use std::num::NonZero;

use super::{bump, local::LocalCache};
use crate::{
    carve::{Block, Class},
    host::Core,
};

impl LocalCache<'_> {
    /// A block from the cache, the depot or a free run, with no driver call.
    #[inline(always)]
    pub(in crate::host) fn take(self, class: Class) -> Option<Block> {
        if let Some(block) = self.with_blocks(|blocks| blocks.take(class)) {
            bump(&self.counters().hits, 1);
            return Some(block);
        }
        self.take_slowly(class).map(|(addr, id)| Block { addr: addr.get(), id, class })
    }

    /// The part of [`Self::take`] that is not inlined into the caller. It returns the block's
    /// address and id, which come back in registers as a whole block would not.
    #[inline(never)]
    fn take_slowly(self, class: Class) -> Option<(NonZero<usize>, usize)> {
        let cached = self.with_blocks(|blocks| {
            blocks.note_demand(class);
            self.core.tier.depot.supply(blocks, class)
        });
        let block =
            cached.inspect(|_| bump(&self.counters().hits, 1)).or_else(|| self.carve(class))?;
        Some((NonZero::new(block.addr)?, block.id))
    }

    /// Carves a block, unless dropped copies must be collected or other caches emptied first.
    #[inline(always)]
    fn carve(self, class: Class) -> Option<Block> {
        self.with_lock(|blocks, state| {
            if state.are_caches_disabled() || state.tier.inbox.collection_is_due() {
                blocks.note_demand(class);
                return None;
            }
            blocks.make_way_for(class, |block| state.give(block));
            if self.core.needs_empty_caches(class) && self.cached_elsewhere(state) > 0 {
                return None;
            }
            state.take(class)
        })
    }

    /// The warm drop. It returns whether the block was kept.
    #[inline(always)]
    pub(in crate::host) fn put_last(self, block: Block) -> bool {
        self.with_blocks(|blocks| blocks.put_last(block).then_some(())).is_some()
    }

    /// Keeps a block or passes it on. It returns false only if caches are disabled.
    #[inline]
    pub(in crate::host) fn put(self, block: Block) -> bool {
        let without_lock = self.with_blocks(|blocks| {
            let depot = &self.core.tier.depot;
            (blocks.put(block) || blocks.is_surplus(block.class) && depot.absorb(blocks, block))
                .then_some(())
        });
        let with_lock = || {
            self.with_lock(|blocks, state| {
                let enabled = !state.are_caches_disabled();
                enabled.then(|| blocks.make_room(block, |block| state.give(block)))
            })
        };
        without_lock.or_else(with_lock).is_some()
    }
}

impl Core {
    /// A block, if one can be had without growing or waiting.
    pub(in crate::host) fn take_ready(&self, class: Class) -> Option<Block> {
        let take = || self.with_cache(|cache| cache.take(class));
        let after_collecting = |exact| {
            self.collect(exact);
            take().or_else(|| self.carve(class))
        };
        // If the pool is a recent one, the warm path has just tried the cache.
        let first_try = if self.is_recent() { None } else { take() };
        first_try.or_else(|| [false, true].into_iter().find_map(after_collecting))
    }

    /// A block from a free run, without the thread's cache.
    fn carve(&self, class: Class) -> Option<Block> {
        let mut state = self.lock();
        if self.needs_empty_caches(class) {
            self.disable_caches(&mut state);
        }
        state.take(class)
    }
}
