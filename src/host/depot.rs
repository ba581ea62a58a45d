//! Batches of blocks on their way from threads that drop to threads that lease, with no lock.

#![forbid(unsafe_code)]

use std::sync::{
    OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crossbeam::{queue::ArrayQueue, utils::CachePadded};

use super::shelf::{BINS, MAX_BATCH, Shelf, batch_len};
use crate::carve::{Block, Class};

/// Batches of one class: two for each of sixteen producers.
const QUEUE_LEN: usize = 32;

/// The address and id of each block. A class's batches all have the same length.
type Batch = [(usize, usize); MAX_BATCH];

/// It is used only from inside a thread's cache, so a closed gate freezes it as well.
pub(super) struct Depot {
    queues: [OnceLock<Box<ArrayQueue<Batch>>>; BINS],
    bytes: CachePadded<AtomicUsize>,
    /// The bound of every shelf, which fixes the length of batches. The depot holds twice that.
    pub(super) bound: usize,
}

impl Depot {
    pub(super) fn new(bound: usize) -> Depot {
        Depot { queues: [const { OnceLock::new() }; BINS], bytes: Default::default(), bound }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Shows `visit` every block. No other thread may be using the depot.
    pub(super) fn visit(&self, mut visit: impl FnMut(Block)) {
        for class in (0..BINS).map(Class::from_index) {
            let Some(queue) = self.queue(class) else { continue };
            for batch in (0..queue.len()).filter_map(|_| queue.pop()) {
                let entries = &batch[..batch_len(class, self.bound)];
                entries.iter().for_each(|&(addr, id)| visit(Block { addr, id, class }));
                queue.force_push(batch);
            }
        }
    }

    /// Takes `block` and the rest of a batch from a shelf that has a surplus of them.
    pub(super) fn absorb(&self, shelf: &mut Shelf, block: Block) -> bool {
        let class = block.class;
        let len = batch_len(class, self.bound);
        if self.bytes() + len * class.size() > 2 * self.bound {
            return false;
        }
        let mut batch = [(block.addr, block.id); MAX_BATCH];
        for entry in &mut batch[1..len] {
            let block = shelf.pop(class).expect("a bin with a surplus holds the rest of a batch");
            *entry = (block.addr, block.id);
        }
        let queue = self.queues[class.index()].get_or_init(|| ArrayQueue::new(QUEUE_LEN).into());
        self.bytes.fetch_add(len * class.size(), Relaxed);
        let full = queue.push(batch).is_err();
        if full {
            self.unpack(class, &batch).skip(1).for_each(|block| assert!(shelf.push(block)));
        }
        !full
    }

    /// Moves a batch to a shelf that has none of its class, but for one block, which it returns.
    #[inline]
    pub(super) fn supply(&self, shelf: &mut Shelf, class: Class) -> Option<Block> {
        let queue = self.queue(class).filter(|queue| !queue.is_empty())?;
        let fits = shelf.has_room_for(class, batch_len(class, self.bound) - 1);
        let batch = if fits { queue.pop()? } else { return None };
        let mut blocks = self.unpack(class, &batch);
        let first = blocks.next();
        blocks.for_each(|block| assert!(shelf.push(block)));
        first
    }

    pub(super) fn drain(&self, mut give: impl FnMut(Block)) {
        for class in (0..BINS).map(Class::from_index) {
            while let Some(batch) = self.queue(class).and_then(ArrayQueue::pop) {
                self.unpack(class, &batch).for_each(&mut give);
            }
        }
    }

    #[inline]
    fn queue(&self, class: Class) -> Option<&ArrayQueue<Batch>> {
        self.queues.get(class.index())?.get().map(|queue| &**queue)
    }

    /// The blocks of a batch that has left the depot.
    fn unpack(&self, class: Class, batch: &Batch) -> impl Iterator<Item = Block> {
        let len = batch_len(class, self.bound);
        self.bytes.fetch_sub(len * class.size(), Relaxed);
        batch[..len].iter().map(move |&(addr, id)| Block { addr, id, class })
    }
}
