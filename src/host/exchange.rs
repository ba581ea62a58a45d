//! The ways of a block to and from a thread, nearest first: its shelf, the depot, the free runs.

use std::num::NonZero;

use super::{
    Core,
    cache::{Own, bump},
};
use crate::carve::{Block, Class};

impl Own<'_> {
    /// A block from the shelf, the depot or a free run, with no driver call.
    #[inline(always)]
    pub(super) fn take(self, class: Class) -> Option<Block> {
        if let Some(block) = self.with_shelf(|shelf| shelf.take(class)) {
            bump(&self.cache().tally.hits, 1);
            return Some(block);
        }
        self.refill(class).map(|(addr, id)| Block { addr: addr.get(), id, class })
    }

    /// The lease that the shelf cannot serve, if the depot or a free run can. It returns the
    /// block's address and id, which come back in registers as a whole block would not.
    #[inline(never)]
    fn refill(self, class: Class) -> Option<(NonZero<usize>, usize)> {
        let mut ahead = 0;
        let passed_on = self.with_shelf(|shelf| {
            ahead = shelf.missed(class);
            self.core.tier.depot.supply(shelf, class)
        });
        let block = match passed_on {
            Some(block) => {
                bump(&self.cache().tally.hits, 1);
                block
            }
            None => self.carve(class, ahead)?,
        };
        Some((NonZero::new(block.addr)?, block.id))
    }

    /// The warm drop. It returns whether the block was kept.
    #[inline(always)]
    pub(super) fn put(self, block: Block) -> bool {
        self.with_shelf(|shelf| shelf.put_last(block).then_some(())).is_some()
    }

    /// Gets rid of a block, unless the gate is closed.
    #[inline]
    pub(super) fn pass_on(self, block: Block) -> bool {
        let without_lock = self.with_shelf(|shelf| {
            let depot = &self.core.tier.depot;
            (shelf.put(block) || shelf.has_surplus(block.class) && depot.absorb(shelf, block))
                .then_some(())
        });
        let with_lock = || {
            self.with_lock(|shelf, state| {
                (!state.is_gate_closed()).then(|| shelf.make_room(block, |block| state.give(block)))
            })
        };
        without_lock.or_else(with_lock).is_some()
    }

    /// Carves a block, and `ahead` more for the shelf, unless something else must happen first.
    #[inline(always)]
    fn carve(self, class: Class, ahead: usize) -> Option<Block> {
        self.with_lock(|shelf, state| {
            if state.is_gate_closed() || state.local.inbox.collection_is_due() {
                shelf.wants(class);
                return None;
            }
            let before = shelf.bytes();
            shelf.settle_last(|block| state.give(block));
            let was_last = before - shelf.bytes();
            if self.core.needs_empty_caches(class) && self.core.tier.cached(&state.local) > was_last
            {
                return None;
            }
            let block = state.take(class)?;
            for _ in 0..ahead {
                let Some(extra) = state.take_ahead(class) else { break };
                if !shelf.push(extra) {
                    state.give(extra);
                    break;
                }
            }
            Some(block)
        })
    }
}

impl Core {
    /// A block, if one can be had without taking from other threads, growing or waiting.
    pub(super) fn take_ready(&self, class: Class) -> Option<Block> {
        // The cache is looked up each time, since collecting can run wakers.
        let take = || Own::find(self).and_then(|own| own.take(class));
        let after_collecting = |exact| {
            self.collect(exact);
            take().or_else(|| self.carve(class))
        };
        let untried = Own::recent(self).is_none();
        untried
            .then(take)
            .flatten()
            .or_else(|| [false, true].into_iter().find_map(after_collecting))
    }

    /// A block from a free run, without the thread's cache.
    fn carve(&self, class: Class) -> Option<Block> {
        let mut state = self.lock();
        if self.needs_empty_caches(class) {
            self.close_gate(&mut state);
        }
        state.take(class)
    }
}
