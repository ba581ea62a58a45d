//! Contexts: opening one, asking about its device, and leaving the thread's own as it was.

use std::{ffi::CStr, marker::PhantomData, ops::Deref, ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream};

use super::{Fault, api::*};
use crate::{Error, Result, error::Returned, os};

/// Opens the primary context of a device.
///
/// This is [`CudaContext::new`], and likewise makes the context current on this thread, but it
/// returns an error where that would panic.
///
/// # Errors
///
/// [`Error::NoDriver`] or [`Error::NoDevice`] on a machine without that GPU.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>> {
    check_process()?;
    require(&[
        "cuInit",
        "cuGetErrorString",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuDevicePrimaryCtxRelease_v2",
        "cuCtxGetCurrent",
        "cuCtxSetCurrent",
    ])?;
    let mut count = 0;
    // SAFETY: `count` outlives the call.
    match unsafe { cuInit(0).and_then(|()| cuDeviceGetCount(&mut count)) } {
        Ok(()) if ordinal < count as usize => Ok(CudaContext::new(ordinal)?),
        Ok(()) | Err(Fault { code: Fault::NO_DEVICE, .. }) => {
            Err(Error::NoDevice { ordinal, count: count as usize })
        }
        Err(Fault { code: Fault::STUB_LIBRARY, .. }) => {
            Err(Error::NoDriver { reason: "the library found is the toolkit's stub".into() })
        }
        Err(fault) => Err(Error::NoDriver { reason: fault.to_string() }),
    }
}

/// Fails unless memory of one context may be used on this stream.
#[inline]
pub(crate) fn same_context(memory: &CudaContext, stream: &CudaStream) -> Result<()> {
    if memory.cu_ctx() == stream.context().cu_ctx() {
        return Ok(());
    }
    let (memory_device, stream_device) = (memory.ordinal(), stream.context().ordinal());
    Err(Error::WrongContext { memory_device, stream_device, buffer: Returned::NONE })
}

#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    ConcurrentManagedAccess = 89,
    VirtualMemoryManagement = 102,
    MemoryPools = 115,
    HostNumaId = 134,
    HostNumaVirtualMemoryManagement = 141,
}

pub(crate) fn attribute(context: &CudaContext, attribute: Attribute) -> Result<i32, Fault> {
    let mut value = 0;
    // SAFETY: `value` outlives the call. A driver that predates the attribute returns an error.
    unsafe { cuDeviceGetAttribute(&mut value, attribute as u32, context.cu_device())? };
    Ok(value)
}

/// The host's NUMA node nearest the device: from the driver since 12.2, else from the system.
pub(crate) fn nearest_numa_node(context: &CudaContext) -> Option<u32> {
    let from_driver = attribute(context, Attribute::HostNumaId).ok();
    from_driver.and_then(|node| node.try_into().ok()).or_else(|| {
        let mut id = [0_u8; 32];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, context.cu_device()).ok()? };
        os::numa::node_of_pci_device(CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?)
    })
}

fn current() -> Result<Handle, Fault> {
    let mut context = ptr::null_mut();
    // SAFETY: `context` outlives the call.
    unsafe { cuCtxGetCurrent(&mut context)? };
    Ok(context)
}

/// Makes a context current on this thread until it drops.
pub(crate) struct Scope<'a> {
    pushed: bool,
    /// The capture mode to put back.
    mode: Option<u32>,
    /// Borrows the context, and stays on this thread.
    context: PhantomData<(&'a CudaContext, *const ())>,
}

impl<'a> Scope<'a> {
    /// For queuing work on a stream.
    #[inline]
    pub(crate) fn enter(context: &'a CudaContext) -> Result<Scope<'a>, Fault> {
        let pushed = current()? != context.cu_ctx().cast();
        if pushed {
            // SAFETY: the context is alive for as long as the scope borrows it.
            unsafe { cuCtxPushCurrent_v2(context.cu_ctx().cast())? };
        }
        Ok(Scope { pushed, mode: None, context: PhantomData })
    }

    /// For calls that allocate, free, query or wait. Outside the relaxed capture mode, those
    /// would ruin a graph capture on any thread.
    pub(crate) fn relaxed(context: &'a CudaContext) -> Result<Scope<'a>, Fault> {
        const RELAXED: u32 = 2;
        let mut scope = Scope::enter(context)?;
        let mut mode = RELAXED;
        // SAFETY: `mode` is a valid mode, and outlives the call.
        unsafe { cuThreadExchangeStreamCaptureMode(&mut mode)? };
        scope.mode = Some(mode);
        Ok(scope)
    }
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: each call undoes one that this scope made on this thread, and its argument
        // outlives it. They can fail only once the driver has shut down.
        unsafe {
            if let Some(mode) = &mut self.mode {
                _ = cuThreadExchangeStreamCaptureMode(mode);
            }
            if self.pushed {
                _ = cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
        }
    }
}

/// A cudarc object whose drop makes its context current.
pub(crate) trait Binding {
    fn bound(&self) -> &CudaContext;
}

impl Binding for CudaContext {
    fn bound(&self) -> &CudaContext {
        self
    }
}

impl Binding for CudaStream {
    fn bound(&self) -> &CudaContext {
        self.context()
    }
}

/// Keeps a context or a stream alive. If this turns out to be its last owner, the dropping
/// thread's current context is put back afterwards; in a forked child, it is leaked.
pub(crate) struct Kept<T: Binding>(Option<Arc<T>>);

impl<T: Binding> Kept<T> {
    #[inline]
    pub(crate) fn new(object: &Arc<T>) -> Kept<T> {
        Kept(Some(Arc::clone(object)))
    }
}

impl<T: Binding> From<Arc<T>> for Kept<T> {
    fn from(object: Arc<T>) -> Kept<T> {
        Kept(Some(object))
    }
}

impl<T: Binding> Deref for Kept<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T: Binding> Drop for Kept<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            drop_last(last);
        }
    }
}

#[cold]
fn drop_last(last: impl Binding) {
    if check_process().is_err() {
        return std::mem::forget(last);
    }
    let (own, before) = (last.bound().cu_ctx().cast(), current());
    drop(last);
    if let Ok(before) = before
        && before != own
        && current().is_ok_and(|now| now != before)
    {
        // SAFETY: `before` is null or was current a moment ago, and is not the one that may just
        // have been destroyed. Destroying a context pops it, so then there is none to replace.
        _ = unsafe {
            match current() {
                Ok(now) if now != own && !before.is_null() => cuCtxPushCurrent_v2(before),
                _ => cuCtxSetCurrent(before),
            }
        };
    }
}
