//! Chunks that the driver allocates whole: pinned by `cuMemAllocHost`, or managed.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, MAX_FIRST_STEP, PINNING, initialise};
use crate::base::{
    error::{Error, Result},
    sizes::MIB,
};
use crate::cuda::driver::{self, Attribute, Fault, RestoreContextOnDrop, memory};
use crate::heap::carve::{Layout, PAGE};

pub(super) struct Allocated {
    /// Destroying a context frees its memory.
    context: RestoreContextOnDrop<CudaContext>,
    action: &'static str,
    alloc: fn(&CudaContext, usize) -> Result<usize, Fault>,
    free: unsafe fn(&CudaContext, usize) -> Result<(), Fault>,
    first_step: usize,
    /// The driver's own address for each chunk.
    allocations: Mutex<BTreeMap<usize, usize>>,
}

impl Allocated {
    pub(super) fn pinned(context: &Arc<CudaContext>) -> Allocated {
        Allocated {
            context: RestoreContextOnDrop::new(context),
            action: PINNING,
            alloc: memory::alloc_host,
            free: memory::free_host,
            first_step: MAX_FIRST_STEP,
            allocations: Mutex::default(),
        }
    }

    pub(super) fn managed(context: &Arc<CudaContext>) -> Result<Allocated> {
        if driver::attribute(context, Attribute::ConcurrentManagedAccess)? == 0 {
            return Err(Error::unsupported(format!(
                "device {} has no concurrent managed access, so touching a managed lease during \
                 any kernel would crash; use Source::AllocHost",
                context.ordinal()
            )));
        }
        Ok(Allocated {
            action: "allocating managed memory",
            alloc: memory::alloc_managed,
            free: memory::free_managed,
            // Nothing is pinned, so growing is cheap.
            first_step: 2 * MIB,
            ..Allocated::pinned(context)
        })
    }

    fn allocate(&self, len: usize) -> Result<usize> {
        (self.alloc)(&self.context, len).map_err(|fault| fault.allocating(self.action, len))
    }
}

impl Chunks for Allocated {
    fn layout(&self, limit: usize) -> Layout {
        Layout::chunks(limit, self.first_step)
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let mut allocation = self.allocate(len)?;
        // The driver packs small allocations, other users' too, at multiples of 512 bytes, so a
        // chunk of a very small pool can miss a page boundary.
        if !allocation.is_multiple_of(PAGE) {
            // SAFETY: the allocation was made just above, and never used.
            unsafe { (self.free)(&self.context, allocation)? };
            allocation = self.allocate(len + PAGE)?;
        }
        let addr = allocation.next_multiple_of(PAGE);
        self.allocations.lock().insert(addr, allocation);
        // SAFETY: the driver has just allocated this range.
        Ok(unsafe { initialise(addr, len) })
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let allocation = self.allocations.lock().remove(&chunk.start).unwrap_or(chunk.start);
        // SAFETY: this is the allocation behind the chunk, and no lease or copy holds any of it.
        Ok(unsafe { (self.free)(&self.context, allocation) }?)
    }
}
