//! The ways of a block to and from a thread, nearest first: its shelf, the depot, the free runs.

use super::{
    Core,
    cache::{Own, bump},
    tier::Host,
};
use crate::{
    carve::{Block, Class},
    central::State,
};

impl Own<'_> {
    /// The warm lease.
    #[inline(always)]
    pub(super) fn take(self, class: Class) -> Option<Block> {
        let block = self.with_shelf(|shelf| shelf.take(class))?;
        bump(&self.cache().tally.hits, 1);
        Some(block)
    }

    /// The warm drop. It returns whether the block was kept.
    #[inline(always)]
    pub(super) fn put(self, block: Block) -> bool {
        self.with_shelf(|shelf| shelf.put(block).then_some(())).is_some()
    }

    /// Gets rid of a block, unless the gate is closed.
    #[inline]
    pub(super) fn pass_on(self, core: &Core, block: Block) -> bool {
        let without_lock = self.with_shelf(|shelf| {
            let surplus = shelf.has_surplus(block.class);
            (surplus && core.tier.depot.absorb(shelf, block) || shelf.put(block)).then_some(())
        });
        let with_lock = || {
            self.with_lock(|shelf, state| {
                (!state.is_gated()).then(|| shelf.make_room(block, |block| state.heap.give(block)))
            })
        };
        without_lock.or_else(with_lock).is_some()
    }

    /// Takes a block from the shelf or the depot, or else says how many more to carve for later.
    #[inline]
    fn take_nearby(self, core: &Core, class: Class) -> Result<Block, usize> {
        let mut ahead = 0;
        let block = self.with_shelf(|shelf| {
            shelf.take(class).or_else(|| {
                ahead = shelf.missed(class);
                core.tier.depot.supply(shelf, class)
            })
        });
        block.inspect(|_| bump(&self.cache().tally.hits, 1)).ok_or(ahead)
    }

    /// Carves a block, and `ahead` more for the shelf, if the state is `ready`.
    #[inline]
    fn carve(
        self,
        class: Class,
        ahead: usize,
        ready: impl Fn(&State<Host>) -> bool,
    ) -> Option<Block> {
        self.with_lock(|shelf, state| {
            if state.is_gated() {
                shelf.wants(class);
                return None;
            }
            shelf.settle_last(|block| state.heap.give(block));
            let block = if ready(state) { state.take(class)? } else { return None };
            for _ in 0..ahead {
                let Some(extra) = state.heap.take(class) else { break };
                if !shelf.push(extra) {
                    state.heap.give(extra);
                    break;
                }
            }
            Some(block)
        })
    }
}

impl Core {
    /// A block, if one can be had without taking from other threads, growing or waiting.
    #[inline]
    pub(super) fn take_ready(&self, class: Class) -> Option<Block> {
        let mut ahead = 0;
        if let Some(own) = Own::find(self) {
            match own.take_nearby(self, class) {
                Ok(block) => return Some(block),
                Err(more) => ahead = more,
            }
            let block = own.carve(class, ahead, |state| !state.local.collection_is_due());
            if block.is_some() {
                return block;
            }
        }
        self.take_after_collecting(class, ahead)
    }

    #[inline(never)]
    fn take_after_collecting(&self, class: Class, ahead: usize) -> Option<Block> {
        [false, true].into_iter().find_map(|exact| {
            self.collect(exact);
            // Looked up again, since collecting can run wakers.
            let cached = Own::find(self).and_then(|own| own.carve(class, ahead, |_| true));
            cached.or_else(|| self.lock().take(class))
        })
    }
}
