//! Registered shared memory, which pins quickly, and `cuMemAllocHost` wherever that is refused.
//!
//! Confidential computing has no registering, a sandbox may forbid files in memory, and `ulimit -f`
//! bounds them. The driver's own allocation works wherever anything can be pinned.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cudarc::driver::CudaContext;

use super::{Chunks, Source, allocated::Allocated, mapped::Mapped};
use crate::base::error::{Error, Result};
use crate::heap::carve::Layout;

struct Auto {
    shared: Mapped,
    allocated: Allocated,
    /// Each try fills a whole chunk before it fails, so none follows a refusal that is not for size.
    is_refused: AtomicBool,
}

pub(super) fn open(context: &Arc<CudaContext>, node: Option<u32>) -> Box<dyn Chunks> {
    let allocated = Allocated::pinned(context);
    // Other libraries expect kernels to see pinned memory at the host's own addresses.
    if !Source::Shared.is_mapped(context) {
        return Box::new(allocated);
    }
    Box::new(Auto { shared: Mapped::shared(context, node), allocated, is_refused: false.into() })
}

impl Chunks for Auto {
    fn layout(&self, limit: usize) -> Layout {
        self.shared.layout(limit)
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        if self.is_refused.load(Relaxed) {
            return self.allocated.acquire(len);
        }
        self.shared.acquire(len).or_else(|error| {
            tracing::info!(len, %error, "cannot pin shared memory; asking the driver for its own");
            let addr = self.allocated.acquire(len)?;
            self.is_refused.store(!matches!(error, Error::OutOfMemory { .. }), Relaxed);
            Ok(addr)
        })
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let source: &dyn Chunks =
            if self.shared.has(chunk.start) { &self.shared } else { &self.allocated };
        // SAFETY: the chunk came from that source, and the caller answers for the rest.
        unsafe { source.release(chunk) }
    }
}
