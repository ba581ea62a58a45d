//! The functions that the shim `allocator.cpp` calls, on any thread and without Python.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use pinpool::{Builder, Pool, RawBlocks, Result};
use pyo3::prelude::*;

use crate::{
    Class, describe,
    owner::{self, Listed},
    settings::Settings,
};

/// The pool's settings, and the device that the user chose for it.
static SETTINGS: Mutex<Option<(Builder, Option<usize>)>> = Mutex::new(None);
/// Built for the first pinned tensor, and never dropped, since tensors can outlive the interpreter.
static POOL: OnceLock<Arc<Listed>> = OnceLock::new();

/// As `Hooks` in the shim.
#[repr(C)]
struct Hooks {
    allocate: extern "C" fn(usize, usize, &mut usize) -> Failure,
    free: unsafe extern "C" fn(usize) -> usize,
    record: unsafe extern "C" fn(usize, usize, usize) -> bool,
    empty_cache: extern "C" fn() -> Failure,
    figures: extern "C" fn(&mut Figures),
}

/// As `Failure` in the shim. The text is null after a success.
#[repr(C)]
struct Failure {
    text: *const c_char,
    class: Class,
}

/// As `Figures` in the shim.
#[repr(C)]
struct Figures {
    reserved: i64,
    chunks: i64,
    pin_calls: i64,
    pin_microseconds: i64,
}

static HOOKS: Hooks = Hooks { allocate, free, record, empty_cache, figures };

/// The address of the table of functions.
#[pyfunction]
pub fn torch_hooks() -> usize {
    (&raw const HOOKS).expose_provenance()
}

#[pyfunction]
pub fn configure_torch(settings: &Settings, device: Option<usize>) {
    *SETTINGS.lock() = Some((settings.builder(), device));
}

pub fn pool(device: usize) -> Result<&'static Pool> {
    if let Some(listed) = POOL.get() {
        return Ok(&listed.pool);
    }
    let settings = SETTINGS.lock();
    let (builder, chosen) = settings.clone().unwrap_or_default();
    if POOL.get().is_none() {
        let pool = builder.build(&RawBlocks::global().context(chosen.unwrap_or(device))?)?;
        _ = POOL.set(owner::list(pool, "tensors", true, true));
    }
    Ok(&POOL.get().expect("it was set under the lock").pool)
}

/// The text is valid until this thread's next error.
fn error_of(call: impl FnOnce() -> Result<()>) -> Failure {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let (class, text) = match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return Failure { text: ptr::null(), class: Class::Runtime },
        Ok(Err(error)) => describe(&error),
        Err(_) => (Class::Runtime, "it panicked".into()),
    };
    let keep = |kept: &RefCell<CString>| {
        kept.replace(CString::new(text).unwrap_or_default());
        kept.borrow().as_ptr()
    };
    Failure { text: TEXT.try_with(keep).unwrap_or(c"its thread is ending".as_ptr()), class }
}

/// `device` is where to open the pool, if this is the first tensor.
extern "C" fn allocate(bytes: usize, device: usize, address: &mut usize) -> Failure {
    error_of(|| {
        *address = RawBlocks::global().lease_on_host(pool(device)?, bytes, None)?;
        Ok(())
    })
}

/// Returns the block's length, or zero in a forked child.
unsafe extern "C" fn free(address: usize) -> usize {
    // SAFETY: the tensor's storage owned the block, and PyTorch has recorded its copies.
    let free = || unsafe { RawBlocks::global().free_counting(address) }.unwrap_or(0);
    panic::catch_unwind(free).unwrap_or(0)
}

/// Says whether the address is in one of our blocks.
unsafe extern "C" fn record(address: usize, device: usize, stream: usize) -> bool {
    let stream = ptr::with_exposed_provenance_mut(stream);
    // SAFETY: PyTorch never destroys its streams, and its own allocator relies on the same.
    unsafe { RawBlocks::global().defer_use(address, device, stream) }.is_ok()
}

/// Entering a graph's capture calls this, so the reserve stays, as PyTorch's own does.
extern "C" fn empty_cache() -> Failure {
    error_of(|| {
        RawBlocks::global().reclaim();
        let mut caches = owner::all().into_iter().filter(|listed| listed.is_cache);
        caches.try_for_each(|listed| listed.pool.trim_to_reserve().map(drop))
    })
}

extern "C" fn figures(figures: &mut Figures) {
    let (stats, chunks) =
        POOL.get().map(|it| (it.pool.stats(), it.pool.chunks().len())).unwrap_or_default();
    *figures = Figures {
        reserved: stats.reserved as i64,
        chunks: chunks as i64,
        pin_calls: stats.pin_calls as i64,
        pin_microseconds: stats.pin_time.as_micros() as i64,
    };
}
