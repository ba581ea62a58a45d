//! Batches of blocks on their way from threads that drop to threads that lease, with no lock.

#![forbid(unsafe_code)]

use std::sync::{
    OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crossbeam::{queue::ArrayQueue, utils::CachePadded};

use super::{
    ThreadCache,
    policy::{CLASSES, DEPOT_BATCHES, MAX_BATCH, Policy},
};
use crate::heap::carve::{Block, Class};

/// The address and id of each block. A class's batches all have the same length.
type Batch = [(usize, usize); MAX_BATCH];

/// A thread uses the depot only while it uses its own cache, so disabling caches stops both.
pub(crate) struct Depot {
    queues: [OnceLock<Box<ArrayQueue<Batch>>>; CLASSES],
    bytes: CachePadded<AtomicUsize>,
    pub(super) policy: Policy,
}

impl Depot {
    pub(crate) fn new(policy: Policy) -> Depot {
        Depot { queues: [const { OnceLock::new() }; CLASSES], bytes: Default::default(), policy }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Shows `visit` every block. No other thread may be using the depot.
    pub(crate) fn visit(&self, mut visit: impl FnMut(Block)) {
        for class in (0..CLASSES).map(Class::from_index) {
            let Some(queue) = self.queue(class) else { continue };
            for batch in (0..queue.len()).filter_map(|_| queue.pop()) {
                self.blocks(class, &batch).for_each(&mut visit);
                queue.force_push(batch);
            }
        }
    }

    /// Takes `block` and the rest of a batch from a cache that has a surplus of its class. If the
    /// depot has no room, it returns false and leaves the cache as it was.
    pub(super) fn absorb(&self, cache: &mut ThreadCache, block: Block) -> bool {
        let (class, len) = (block.class, self.policy.batch_len(block.class));
        let fits = self.bytes() + len * class.size() <= self.policy.depot_bytes();
        let Some(queue) = self.queues.get(class.index()).filter(|_| fits) else { return false };
        let mut batch = [(block.addr, block.id); MAX_BATCH];
        for entry in &mut batch[1..len] {
            let block = cache.pop(class).expect("a surplus holds the rest of a batch");
            *entry = (block.addr, block.id);
        }
        self.bytes.fetch_add(len * class.size(), Relaxed);
        let full = queue.get_or_init(|| ArrayQueue::new(DEPOT_BATCHES).into()).push(batch).is_err();
        if full {
            self.remove(class, &batch).skip(1).for_each(|block| assert!(cache.push(block)));
        }
        !full
    }

    #[inline(always)]
    pub(super) fn has(&self, class: Class) -> bool {
        self.bytes() > 0 && self.queue(class).is_some_and(|queue| !queue.is_empty())
    }

    /// Returns one block of a batch, and moves the rest to a cache that has just missed the class.
    pub(super) fn supply(&self, cache: &mut ThreadCache, class: Class) -> Option<Block> {
        let queue = self.queue(class)?;
        let fits = cache.has_room_for(class, self.policy.batch_len(class) - 1);
        let batch = if fits { queue.pop()? } else { return None };
        let mut blocks = self.remove(class, &batch);
        let first = blocks.next();
        blocks.for_each(|block| assert!(cache.push(block)));
        first
    }

    pub(crate) fn drain(&self, mut give: impl FnMut(Block)) {
        for class in (0..CLASSES).map(Class::from_index) {
            while let Some(batch) = self.queue(class).and_then(ArrayQueue::pop) {
                self.remove(class, &batch).for_each(&mut give);
            }
        }
    }

    #[inline]
    fn queue(&self, class: Class) -> Option<&ArrayQueue<Batch>> {
        self.queues.get(class.index())?.get().map(|queue| &**queue)
    }

    /// Stops counting a batch that is in no queue, and returns its blocks.
    fn remove(&self, class: Class, batch: &Batch) -> impl Iterator<Item = Block> {
        self.bytes.fetch_sub(self.policy.batch_len(class) * class.size(), Relaxed);
        self.blocks(class, batch)
    }

    fn blocks(&self, class: Class, batch: &Batch) -> impl Iterator<Item = Block> {
        let entries = &batch[..self.policy.batch_len(class)];
        entries.iter().map(move |&(addr, id)| Block { addr, id, class })
    }
}
