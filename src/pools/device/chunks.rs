//! Device chunks from a memory pool of the driver's, and the work still queued on free ranges.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::cuda::{
    driver::{Scope, memory::MemoryPool, stream},
    order::{Fence, Recorder},
};
use crate::heap::{
    carve::{Layout, least_step},
    source::{Chunks, MAX_FIRST_STEP},
};

/// The fences that the next user of each free range must wait for. The key is the range's start,
/// and the value has its end. They are kept apart from the runs, which can then split and merge
/// freely.
#[derive(Default)]
pub(super) struct FreeFences(Mutex<BTreeMap<usize, (usize, Fences)>>);

type Fences = Vec<Arc<Fence>>;

impl FreeFences {
    /// The caller owns `range`, which therefore has no entry.
    pub(super) fn insert(&self, range: Range<usize>, fences: Fences) {
        if !fences.is_empty() {
            self.0.lock().insert(range.start, (range.end, fences));
        }
    }

    /// Takes out the fences of `range`, which the caller has come to own.
    pub(super) fn remove(&self, range: Range<usize>) -> Fences {
        let (mut entries, mut found) = (self.0.lock(), Vec::new());
        while let Some((&start, &(end, _))) = entries.range(..range.end).next_back()
            && end > range.start
        {
            let (_, fences) = entries.remove(&start).expect("just seen");
            for rest in [start..range.start, range.end..end].into_iter().filter(|r| !r.is_empty()) {
                entries.insert(rest.start, (rest.end, fences.clone()));
            }
            found.extend(fences);
        }
        found.sort_unstable_by_key(Arc::as_ptr);
        found.dedup_by_key(|fence| Arc::as_ptr(fence));
        found
    }
}

pub(super) struct DeviceChunks {
    pub(super) pool: MemoryPool,
    pub(super) pending: Arc<FreeFences>,
    pub(super) recorder: Arc<Recorder>,
}

impl Chunks for DeviceChunks {
    /// It has no small start. Streams would take a small pool's blocks from each other, and never grow it.
    fn layout(&self, limit: usize) -> Layout {
        Layout::Chunks { step: least_step(limit, MAX_FIRST_STEP), small_request: 0 }
    }

    fn capacity(&self) -> usize {
        crate::cuda::driver::memory::device_total(&self.recorder.context).unwrap_or(0)
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let stream = self.recorder.stream();
        let addr = (self.pool.alloc(len, stream))
            .map_err(|fault| fault.allocating("allocating device memory", len))?;
        // Other streams may use the memory only after the allocation, in stream order.
        match self.recorder.mark(stream) {
            Ok(fence) => self.pending.insert(addr..addr + len, fence.into_iter().collect()),
            Err(fault) => {
                // SAFETY: the memory was allocated just above, on this stream, and never used.
                _ = unsafe { self.pool.free(addr, stream) };
                return Err(fault.into());
            }
        }
        Ok(addr)
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let (stream, scope) = (self.recorder.stream(), Scope::enter(&self.recorder.context)?);
        for fence in self.pending.remove(chunk.clone()) {
            fence.event().hold_back(stream, &scope)?;
        }
        // SAFETY: a chunk is released only when no lease holds any of it, and the stream now
        // follows all the work of those that did.
        Ok(unsafe { self.pool.free(chunk.start, stream) }?)
    }

    fn is_drained(&self, chunk: Range<usize>, wait: bool) -> bool {
        let fences: Fences = self
            .pending
            .0
            .lock()
            .range(chunk)
            .flat_map(|(_, (_, fences))| fences)
            .cloned()
            .collect();
        fences.iter().all(|fence| if wait { fence.event().wait().is_ok() } else { fence.is_done() })
    }

    fn finish_releases(&self) -> Result<()> {
        stream::synchronize(self.recorder.stream())?;
        Ok(self.pool.trim()?)
    }
}
