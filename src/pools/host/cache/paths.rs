//! The paths of a block to and from a thread, nearest first: its cache, the depot, the heap.

use std::{num::NonZero, sync::atomic::Ordering::Relaxed};

use super::{bump, local::LocalCache};
use crate::heap::carve::{Block, Class};
use crate::pools::host::Core;

impl LocalCache<'_> {
    /// A block from the cache, the depot or a free run, with no driver call.
    #[inline(always)]
    pub(in crate::pools::host) fn take(self, class: Class) -> Option<Block> {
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
        let passed_on = if self.core.tier.depot.has(class) { self.take_batch(class) } else { None };
        let block = passed_on.or_else(
            #[inline(always)]
            || self.carve(class),
        )?;
        Some((NonZero::new(block.addr)?, block.id))
    }

    #[inline(never)]
    fn take_batch(self, class: Class) -> Option<Block> {
        let block = self.with_blocks(|blocks| {
            blocks.note_demand(class);
            self.core.tier.depot.supply(blocks, class)
        });
        block.inspect(|_| bump(&self.counters().hits, 1))
    }

    /// Carves a block, unless dropped copies must be collected or other caches emptied first.
    #[inline(always)]
    fn carve(self, class: Class) -> Option<Block> {
        let carved = self.with_lock(
            #[inline(always)]
            |blocks, state| {
                blocks.note_demand(class);
                let freed = blocks.make_way_for(class, |block| state.give(block));
                self.rest().freed(freed, self.counters().hits.load(Relaxed));
                let must_wait = state.tier.inbox.collection_is_due()
                    || self.core.needs_empty_caches(class) && self.cached_elsewhere(state) > 0;
                Some(if must_wait { None } else { state.take(class) })
            },
        );
        if carved.is_none() {
            self.note_demand(class);
        }
        carved?
    }

    /// The warm drop. It returns whether the block was kept.
    #[inline(always)]
    pub(in crate::pools::host) fn put_last(self, block: Block) -> bool {
        !self.rest().is_on()
            && self.with_blocks(|blocks| blocks.put_last(block).then_some(())).is_some()
    }

    /// Keeps the block if no other has to be freed for it, or frees it if the cache is resting.
    /// It returns whether it did either.
    #[inline(always)]
    pub(in crate::pools::host) fn put(self, block: Block) -> bool {
        if self.rest().is_on() {
            return self.give_straight(block.addr, block.id, block.class);
        }
        self.with_blocks(|blocks| blocks.put(block).then_some(())).is_some()
    }

    #[inline(never)]
    fn give_straight(self, addr: usize, id: usize, class: Class) -> bool {
        let Some(mut state) = self.core.try_lock_if_caching() else {
            self.rest().dropped(false);
            return false;
        };
        state.give(Block { addr, id, class });
        self.rest().dropped(true);
        true
    }

    /// Keeps a block or passes it on. It returns false only if caches are disabled.
    #[inline]
    pub(in crate::pools::host) fn put_or_pass_on(self, block: Block) -> bool {
        let without_lock = self.with_blocks(|blocks| match blocks.is_surplus(block.class) {
            true => self.core.tier.depot.absorb(blocks, block).then_some(()),
            false => blocks.put(block).then_some(()),
        });
        let with_lock = || {
            self.with_lock(|blocks, state| {
                blocks.make_room(block, |block| state.give(block));
                Some(())
            })
        };
        without_lock.or_else(with_lock).is_some()
    }
}

impl Core {
    /// A block, if one can be had without growing or waiting.
    pub(in crate::pools::host) fn take_ready(&self, class: Class) -> Option<Block> {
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
