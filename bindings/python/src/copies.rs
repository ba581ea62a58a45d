//! The functions that the shim `copies.cpp` calls, on any thread and without Python.

use std::{
    panic::{self, AssertUnwindSafe},
    process,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
};

use pinpool::{Pool, RawBlocks, RawCopy, cudarc::driver::CudaContext};
use pyo3::prelude::*;

use crate::allocator;

/// The process that asked for staging. A child that it forks leaves its copies to PyTorch.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static STAGED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// As `Hooks` in the shim.
#[repr(C)]
struct Hooks {
    is_worth_staging: unsafe extern "C" fn(&RawCopy, usize) -> bool,
    stage: unsafe extern "C" fn(&RawCopy, usize) -> bool,
}

static HOOKS: Hooks = Hooks { is_worth_staging, stage };

/// The address of the table of functions, which serve this process from now on.
#[pyfunction]
pub fn copy_hooks() -> usize {
    PROCESS.store(process::id(), Relaxed);
    (&raw const HOOKS).expose_provenance()
}

#[pyfunction]
pub fn staged_bytes() -> usize {
    STAGED_BYTES.load(Relaxed)
}

/// Any failure is `false`, which leaves the copy to PyTorch.
fn with_pool(device: usize, call: impl FnOnce(&Pool, &Arc<CudaContext>) -> bool) -> bool {
    let call = || Ok(call(allocator::pool(device)?, &RawBlocks::global().context(device)?));
    matches!(panic::catch_unwind::<_, pinpool::Result<_>>(AssertUnwindSafe(call)), Ok(Ok(true)))
}

unsafe extern "C" fn is_worth_staging(copy: &RawCopy, device: usize) -> bool {
    PROCESS.load(Relaxed) == process::id()
        // SAFETY: the stream is PyTorch's current one for that device.
        && with_pool(device, |pool, context| unsafe { copy.is_worth_staging(pool, context) })
}

unsafe extern "C" fn stage(copy: &RawCopy, device: usize) -> bool {
    // SAFETY: PyTorch would give the driver this same copy, and it keeps both tensors meanwhile.
    let is_done = with_pool(device, |pool, context| unsafe { copy.run(pool, context) }.is_ok());
    STAGED_BYTES.fetch_add(if is_done { copy.bytes } else { 0 }, Relaxed);
    is_done
}
