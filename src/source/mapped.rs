//! Chunks that the system maps, as huge pages or as shared memory. They are touched on several threads and then registered.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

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

pub(super) struct Mapped {
    context: RestoreContextOnDrop<CudaContext>,
    node: Option<u32>,
    map: fn(usize) -> io::Result<Mapping>,
    mappings: Mutex<BTreeMap<usize, Mapping>>,
}

impl Mapped {
    pub(super) fn huge_pages(context: &Arc<CudaContext>, node: Option<u32>) -> Mapped {
        let map = |len| Mapping::new(len, HUGE_PAGE).inspect(Mapping::prepare_for_pinning);
        Mapped {
            context: RestoreContextOnDrop::new(context),
            node,
            map,
            mappings: Mutex::default(),
        }
    }

    pub(super) fn shared(context: &Arc<CudaContext>, node: Option<u32>) -> Result<Mapped> {
        if !cfg!(target_os = "linux") {
            return Err(Error::unsupported("Source::Shared needs Linux; use Source::AllocHost"));
        }
        Ok(Mapped { map: Mapping::shared, ..Mapped::huge_pages(context, node) })
    }
}

impl Chunks for Mapped {
    fn acquire(&self, _: Option<usize>, len: usize) -> Result<usize> {
        let mapping = (self.map)(len).map_err(|error| Error::out_of_memory(PINNING, len, error))?;
        let addr = mapping.addr;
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
