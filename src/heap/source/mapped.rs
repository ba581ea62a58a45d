//! Chunks that the system maps, as huge pages or as shared memory. They are touched on several
//! threads and then registered.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, MAX_FIRST_STEP, PINNING};
use crate::base::{
    error::{Error, Result},
    os::{
        memory::{self, HUGE_PAGE, Mapping},
        numa, threads,
    },
    sizes::MIB,
};
use crate::cuda::driver::{self, RestoreContextOnDrop};
use crate::heap::carve::{Layout, SMALL_REQUEST, least_step};

/// Pinned for every context, and visible to kernels, as `cuMemAllocHost` memory is.
const PORTABLE_AND_MAPPED: u32 = 1 | 2;

/// Pins memory that the system has just mapped.
pub(super) struct Pinner {
    context: RestoreContextOnDrop<CudaContext>,
    node: Option<u32>,
    /// Whether the memory gets huge pages only by [`memory::collapse`].
    collapses: bool,
}

impl Pinner {
    pub(super) fn new(context: &Arc<CudaContext>, node: Option<u32>) -> Pinner {
        Pinner { context: RestoreContextOnDrop::new(context), node, collapses: false }
    }

    pub(super) fn of_shared_memory(context: &Arc<CudaContext>, node: Option<u32>) -> Pinner {
        Pinner { collapses: true, ..Pinner::new(context, node) }
    }

    /// # Safety
    ///
    /// The chunk is writable memory, and stays mapped until `unpin` succeeds. If it `is_new`, it is zeroed
    /// and nothing uses it yet.
    pub(super) unsafe fn pin(&self, chunk: Range<usize>, is_new: bool) -> Result<()> {
        if let Some(node) = self.node
            && let Err(error) = numa::prefer(chunk.clone(), node)
        {
            tracing::info!(node, %error, "cannot bind to the NUMA node; going on without");
        }
        // The kernel zeroes a page at its first touch. Left to the register call, that would run
        // on one thread, with every other thread's launches stalled.
        threads::in_parallel(chunk.clone(), |part| {
            if self.collapses {
                memory::collapse(part.clone());
            }
            if !memory::populate(part.clone(), true) && is_new {
                let pages = part.step_by(memory::page_size());
                // SAFETY: each byte is in the chunk, which is zeroed, and which nothing else uses yet.
                pages.for_each(|page| unsafe { memory::fill(page..page + 1, 0) });
            }
        });
        // SAFETY: the caller keeps the chunk mapped until it has been unregistered.
        unsafe {
            driver::memory::register(&self.context, chunk.start, chunk.len(), PORTABLE_AND_MAPPED)
        }
        .map_err(|fault| fault.allocating(PINNING, chunk.len()))
    }

    /// # Safety
    ///
    /// `pin` registered a chunk that starts there, and no copy uses it.
    pub(super) unsafe fn unpin(&self, start: usize) -> Result<()> {
        // SAFETY: the address starts a registration of ours, on which no work is queued.
        Ok(unsafe { driver::memory::unregister(&self.context, start) }?)
    }
}

pub(super) struct Mapped {
    pinner: Pinner,
    map: fn(usize) -> io::Result<Mapping>,
    /// See [`Layout::Chunks`].
    small_request: usize,
    mappings: Mutex<BTreeMap<usize, Mapping>>,
}

impl Mapped {
    pub(super) fn huge_pages(context: &Arc<CudaContext>, node: Option<u32>) -> Mapped {
        let map = |len| Mapping::new(len, HUGE_PAGE).inspect(Mapping::prepare_for_pinning);
        let pinner = Pinner::new(context, node);
        Mapped { pinner, map, small_request: SMALL_REQUEST, mappings: Mutex::default() }
    }

    pub(super) fn shared(context: &Arc<CudaContext>, node: Option<u32>) -> Mapped {
        let pinner = Pinner::of_shared_memory(context, node);
        // This stands in for other libraries' allocators, which hold little in a small program.
        Mapped { pinner, map: Mapping::shared, small_request: MIB, mappings: Mutex::default() }
    }

    pub(super) fn has(&self, chunk_start: usize) -> bool {
        self.mappings.lock().contains_key(&chunk_start)
    }
}

impl Chunks for Mapped {
    fn layout(&self, limit: usize) -> Layout {
        let step = least_step(limit, MAX_FIRST_STEP);
        Layout::Chunks { step, small_request: self.small_request }
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let mapping = (self.map)(len).map_err(|error| Error::out_of_memory(PINNING, len, error))?;
        let addr = mapping.addr;
        // SAFETY: nothing else knows of the new mapping, which is kept until `release` has unpinned it.
        unsafe { self.pinner.pin(addr..addr + len, true)? };
        self.mappings.lock().insert(addr, mapping);
        Ok(addr)
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        // SAFETY: `acquire` registered the chunk, and no copy uses it. On failure the mapping stays.
        unsafe { self.pinner.unpin(chunk.start)? };
        self.mappings.lock().remove(&chunk.start);
        Ok(())
    }
}
