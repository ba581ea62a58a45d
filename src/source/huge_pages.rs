//! Chunks of transparent huge pages, touched on several threads and then registered.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, PINNING};
use crate::{
    Error, MIB, Result,
    carve::PAGE,
    driver::{self, RestoreContextOnDrop},
    os::{
        memory::{self, Mapping},
        numa, threads,
    },
};

const HUGE_PAGE: usize = 2 * MIB;
/// Pinned for every context, and visible to kernels, as `cuMemAllocHost` memory is.
const PORTABLE_AND_MAPPED: u32 = 1 | 2;

pub(super) struct HugePages {
    context: RestoreContextOnDrop<CudaContext>,
    node: Option<u32>,
    mappings: Mutex<BTreeMap<usize, Mapping>>,
}

impl HugePages {
    pub(super) fn new(context: &Arc<CudaContext>, node: Option<u32>) -> HugePages {
        HugePages { context: RestoreContextOnDrop::new(context), node, mappings: Mutex::default() }
    }
}

impl Chunks for HugePages {
    fn acquire(&self, _: Option<usize>, len: usize) -> Result<usize> {
        let mapping = Mapping::new(len, HUGE_PAGE)
            .map_err(|error| Error::out_of_memory(PINNING, len, error))?;
        let addr = mapping.addr;
        mapping.prepare_for_pinning();
        if let Some(node) = self.node
            && let Err(error) = numa::prefer(addr..addr + len, node)
        {
            tracing::info!(node, %error, "cannot bind to the NUMA node; going on without");
        }
        // The kernel zeroes a page at its first touch. Left to the register call, that would run
        // on one thread, with every other thread's launches stalled.
        threads::in_parallel(addr..addr + len, |part| {
            // SAFETY: each byte is in the new mapping, which nothing else knows of yet.
            part.step_by(PAGE).for_each(|page| unsafe { memory::fill(page..page + 1, 0) });
        });
        // SAFETY: the mapping is kept until `release` has unregistered it.
        unsafe { driver::memory::register(&self.context, addr, len, PORTABLE_AND_MAPPED) }
            .map_err(|fault| fault.allocating(PINNING, len))?;
        self.mappings.lock().insert(addr, mapping);
        Ok(addr)
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        // SAFETY: `acquire` registered the chunk, and no copy uses it. On failure the mapping stays.
        unsafe { driver::memory::unregister(&self.context, chunk.start)? };
        self.mappings.lock().remove(&chunk.start);
        Ok(())
    }
}
