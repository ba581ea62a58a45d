//! Allocating, registering and freeing.

use std::{ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream};

use super::{EventRef, RestoreContextOnDrop, Scope, StreamRef, api::*, sys::*};

/// Pinned memory. With unified addressing, every context counts it as pinned.
pub(crate) fn alloc_host(context: &CudaContext, bytes: usize) -> Result<usize, Fault> {
    let (_scope, mut host) = (Scope::relaxed(context)?, 0);
    // SAFETY: `host` outlives the call.
    unsafe { cuMemAllocHost_v2(&mut host, bytes)? };
    Ok(host)
}

/// # Safety
///
/// `host` came from [`alloc_host`], and nothing uses it any more.
pub(crate) unsafe fn free_host(context: &CudaContext, host: usize) -> Result<(), Fault> {
    let _scope = Scope::relaxed(context)?;
    // SAFETY: the address is a pinned allocation that nothing uses any more.
    unsafe { cuMemFreeHost(host) }
}

pub(crate) fn alloc_managed(context: &CudaContext, bytes: usize) -> Result<usize, Fault> {
    let (_scope, mut address) = (Scope::relaxed(context)?, 0);
    // SAFETY: `address` outlives the call.
    unsafe { cuMemAllocManaged(&mut address, bytes, MEM_ATTACH_GLOBAL)? };
    Ok(address as usize)
}

/// # Safety
///
/// `address` came from [`alloc_managed`], and nothing uses it any more.
pub(crate) unsafe fn free_managed(context: &CudaContext, address: usize) -> Result<(), Fault> {
    let _scope = Scope::relaxed(context)?;
    // SAFETY: the address is a managed allocation that nothing uses any more.
    unsafe { cuMemFree_v2(address as u64) }
}

/// # Safety
///
/// The range stays mapped until it is unregistered.
pub(crate) unsafe fn register(
    context: &CudaContext,
    host: usize,
    bytes: usize,
    flags: u32,
) -> Result<(), Fault> {
    let _scope = Scope::relaxed(context)?;
    // SAFETY: the range stays mapped for as long as the driver has it pinned.
    unsafe { cuMemHostRegister_v2(host, bytes, flags) }
}

/// # Safety
///
/// The caller registered `host`, and no queued work uses it.
pub(crate) unsafe fn unregister(context: &CudaContext, host: usize) -> Result<(), Fault> {
    let _scope = Scope::relaxed(context)?;
    // SAFETY: the address starts a registration of ours that no queued work uses.
    unsafe { cuMemHostUnregister(host) }
}

/// Where kernels of this context see memory that [`register`] pinned. It is not for other memory: inside
/// a mapped piece, the driver answers with the start of the piece.
pub(crate) fn device_address(context: &CudaContext, host: usize) -> Result<u64, Fault> {
    let (_scope, mut address) = (Scope::relaxed(context)?, 0);
    // SAFETY: `address` outlives the call, and `host` is only looked up.
    unsafe { cuMemHostGetDevicePointer_v2(&mut address, host, 0)? };
    Ok(address)
}

pub(crate) fn device_total(context: &CudaContext) -> Result<usize, Fault> {
    let mut bytes = 0;
    // SAFETY: `bytes` outlives the call.
    unsafe { cuDeviceTotalMem_v2(&mut bytes, context.cu_device())? };
    Ok(bytes)
}

/// Frees device memory that cudarc allocated, once `event` has been reached. Only a device with no
/// memory pools makes the caller wait.
///
/// It goes on a stream of its own. Queued on a per-thread stream, it would hold up that thread's end.
///
/// # Safety
///
/// The caller owns the allocation, and `event` follows every use of it.
pub(crate) unsafe fn free_after(address: u64, event: EventRef<'_>) -> Result<(), Fault> {
    let (_scope, mut stream) = (Scope::relaxed(event.context)?, ptr::null_mut());
    // SAFETY: the allocation is ours, and is freed only after the event that follows its uses.
    // A destroyed stream still runs the work that it has.
    unsafe {
        if !event.context.has_async_alloc() {
            return event.wait().and_then(|()| cuMemFree_v2(address));
        }
        cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)?;
        let freed = cuStreamWaitEvent(stream, event.handle, EVENT_WAIT_DEFAULT)
            .and_then(|()| cuMemFreeAsync(address, stream));
        freed.and(cuStreamDestroy_v2(stream))
    }
}

/// A stream-ordered memory pool of the driver's.
pub(crate) struct MemoryPool {
    handle: Handle,
    context: RestoreContextOnDrop<CudaContext>,
}

// SAFETY: the driver lets any thread use a memory pool, and locks it by itself.
unsafe impl Send for MemoryPool {}
// SAFETY: as above.
unsafe impl Sync for MemoryPool {}

impl MemoryPool {
    /// Its release threshold stays at zero: the caller keeps chunks for as long as it wants them,
    /// so whatever it frees should go back to the device.
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<MemoryPool, Fault> {
        let properties = Properties::pinned(Location::device(context.cu_device()));
        let (_scope, mut handle) = (Scope::relaxed(context)?, ptr::null_mut());
        // SAFETY: both arguments outlive the call.
        unsafe { cuMemPoolCreate(&mut handle, &properties)? };
        Ok(MemoryPool { handle, context: RestoreContextOnDrop::new(context) })
    }

    /// Memory that exists once `stream` has reached this point.
    pub(crate) fn alloc<'a>(
        &self,
        bytes: usize,
        stream: impl Into<StreamRef<'a>>,
    ) -> Result<usize, Fault> {
        let (_scope, mut address) = (Scope::relaxed(&self.context)?, 0);
        // SAFETY: the pool and the stream are alive, and `address` outlives the call.
        unsafe { cuMemAllocFromPoolAsync(&mut address, bytes, self.handle, stream.into().handle)? };
        Ok(address as usize)
    }

    /// # Safety
    ///
    /// `address` came from [`Self::alloc`], and `stream` is ordered after every use of it.
    pub(crate) unsafe fn free(&self, address: usize, stream: &CudaStream) -> Result<(), Fault> {
        let _scope = Scope::relaxed(&self.context)?;
        // SAFETY: the allocation is this pool's, and the stream frees it after every use.
        unsafe { cuMemFreeAsync(address as u64, stream.cu_stream().cast()) }
    }

    /// Gives the memory of completed frees back to the device.
    pub(crate) fn trim(&self) -> Result<(), Fault> {
        let _scope = Scope::relaxed(&self.context)?;
        // SAFETY: the pool is alive, and live allocations are left alone.
        unsafe { cuMemPoolTrimTo(self.handle, 0) }
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        let _scope = Scope::relaxed(&self.context);
        // SAFETY: the handle is ours, and the driver keeps the pool while it has allocations.
        _ = unsafe { cuMemPoolDestroy(self.handle) };
    }
}
