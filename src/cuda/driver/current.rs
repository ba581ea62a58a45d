//! Leaving the thread's current context as it was, across our own calls and cudarc's drops.

use std::{marker::PhantomData, ops::Deref, ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream};

use super::{api::*, sys::*};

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
        let mut scope = Scope::enter(context)?;
        let mut mode = CAPTURE_MODE_RELAXED;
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
pub(crate) trait BindsContextOnDrop {
    fn bound(&self) -> &CudaContext;
}

impl BindsContextOnDrop for CudaContext {
    fn bound(&self) -> &CudaContext {
        self
    }
}

impl BindsContextOnDrop for CudaStream {
    fn bound(&self) -> &CudaContext {
        self.context()
    }
}

/// Keeps a context or a stream alive. If this turns out to be its last owner, the dropping
/// thread's current context is put back afterwards; in a forked child, it is leaked.
pub(crate) struct RestoreContextOnDrop<T: BindsContextOnDrop>(Option<Arc<T>>);

impl<T: BindsContextOnDrop> RestoreContextOnDrop<T> {
    #[inline]
    pub(crate) fn new(object: &Arc<T>) -> RestoreContextOnDrop<T> {
        RestoreContextOnDrop(Some(Arc::clone(object)))
    }
}

impl<T: BindsContextOnDrop> From<Arc<T>> for RestoreContextOnDrop<T> {
    fn from(object: Arc<T>) -> RestoreContextOnDrop<T> {
        RestoreContextOnDrop(Some(object))
    }
}

impl<T: BindsContextOnDrop> Deref for RestoreContextOnDrop<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T: BindsContextOnDrop> Drop for RestoreContextOnDrop<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            drop_last(last);
        }
    }
}

/// Runs a call that may change the thread's context, or start the driver, and then changes it back.
pub(crate) fn keeping_current<R>(call: impl FnOnce() -> R) -> R {
    // A driver that has not been started has no context.
    let before = current().unwrap_or(ptr::null_mut());
    let result = call();
    if current().is_ok_and(|now| now != before) {
        // SAFETY: this is null, or the context that the thread had a moment ago.
        _ = unsafe { cuCtxSetCurrent(before) };
    }
    result
}

#[cold]
fn drop_last(last: impl BindsContextOnDrop) {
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
