//! Contexts: opening one, and asking about its device.

use std::{ffi::CStr, sync::Arc};

use cudarc::driver::CudaContext;

use super::{Fault, StreamRef, api::*};
use crate::base::{
    error::{Error, Result, Returned},
    os,
};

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
    // SAFETY: the call has no preconditions.
    match unsafe { cuInit(0) }.and_then(|()| device_count()) {
        Ok(count) if ordinal < count => Ok(CudaContext::new(ordinal)?),
        Ok(count) => Err(Error::NoDevice { ordinal, count }),
        Err(Fault { code: Fault::NO_DEVICE, .. }) => Err(Error::NoDevice { ordinal, count: 0 }),
        Err(Fault { code: Fault::STUB_LIBRARY, .. }) => {
            Err(Error::NoDriver { reason: "the library found is the toolkit's stub".into() })
        }
        Err(fault) => Err(Error::NoDriver { reason: fault.to_string() }),
    }
}

fn device_count() -> Result<usize, Fault> {
    let mut count = 0;
    // SAFETY: `count` outlives the call.
    unsafe { cuDeviceGetCount(&mut count)? };
    Ok(count as usize)
}

/// Fails unless memory of one context may be used on this stream.
#[inline]
pub(crate) fn same_context<'a>(
    memory: &CudaContext,
    stream: impl Into<StreamRef<'a>>,
) -> Result<()> {
    let stream = stream.into();
    if memory.cu_ctx() == stream.context().cu_ctx() {
        return Ok(());
    }
    let (memory_device, stream_device) = (memory.ordinal(), stream.context().ordinal());
    Err(Error::WrongContext { memory_device, stream_device, buffer: Returned::NONE })
}

#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    Integrated = 18,
    ConcurrentManagedAccess = 89,
    HostPointerForRegisteredMemory = 91,
    PageableAccessUsesHostPageTables = 100,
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
