//! The heap with nothing around it but its lock, which the benchmarks use as their floor.

use super::{
    carve::{Addition, Block, Class, Heap, Layout, PAGE, Place},
    source::MAX_FIRST_STEP,
};
use crate::base::sync::Lock;

/// A heap over addresses that have no memory behind them.
pub struct BareHeap(Lock<Heap>);

/// A block of a [`BareHeap`], which goes back when this drops.
pub struct BareBlock<'a>(&'a BareHeap, Block);

impl BareHeap {
    pub fn new(limit: usize) -> BareHeap {
        BareHeap(Lock::new(Heap::new(Layout::chunks(limit, MAX_FIRST_STEP), limit)))
    }

    /// `None` for no bytes, or if the limit has no room for them.
    #[inline]
    pub fn take(&self, bytes: usize) -> Option<BareBlock<'_>> {
        let (class, mut heap) = (Class::of(bytes)?, self.0.lock());
        let block = heap.take(class).or_else(|| grow(&mut heap, class))?;
        Some(BareBlock(self, block))
    }
}

#[cold]
fn grow(heap: &mut Heap, class: Class) -> Option<Block> {
    let plan = heap.plan(class, Place::NONE).filter(|plan| plan.traded.is_empty())?;
    let Addition::Chunk { wanted, .. } = plan.addition else { return None };
    heap.add_chunk(PAGE + heap.reserved(), wanted);
    heap.take_outside(class, Place::NONE, false)
}

impl Drop for BareBlock<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.lock().give(self.1);
    }
}
