//! Asking the driver what an address is.

use cudarc::driver::CudaContext;

use super::{Scope, api::*, sys::*};
use crate::base::error::Result;

/// What an address points into.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// use pinpool::{MemoryKind, pointer_info};
///
/// let values = vec![0_u8; 64];
/// assert_eq!(pointer_info(&ctx, values.as_ptr())?.kind, MemoryKind::Pageable);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory, or nothing that the driver knows.
    Pageable,
    /// Host memory that the driver allocated or that was registered with it.
    Pinned,
    /// A GPU's own memory.
    Device,
    /// Memory that moves between the host and GPUs on demand.
    Managed,
}

/// The answer of [`pointer_info`].
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let lease = pool.lease::<f32>(64)?;
/// let info = pinpool::pointer_info(&ctx, lease.as_ptr())?;
/// assert_eq!((info.kind, info.device), (pinpool::MemoryKind::Pinned, Some(0)));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The ordinal of the device that it was allocated or registered for.
    pub device: Option<usize>,
    /// Where kernels of the context see the same byte.
    pub device_address: Option<u64>,
}

/// Says what kind of memory `pointer` points into. It is never dereferenced.
///
/// Pass a device address as `address as *const u8`.
pub fn pointer_info<T: ?Sized>(context: &CudaContext, pointer: *const T) -> Result<PointerInfo> {
    check_process()?;
    let _scope = Scope::relaxed(context)?;
    let (mut memory_type, mut address, mut managed, mut device) = (0_u32, 0_u64, 0_u32, -1_i32);
    let mut names =
        [POINTER_MEMORY_TYPE, POINTER_DEVICE_POINTER, POINTER_IS_MANAGED, POINTER_DEVICE_ORDINAL];
    let mut values: [Handle; 4] = [
        (&raw mut memory_type).cast(),
        (&raw mut address).cast(),
        (&raw mut managed).cast(),
        (&raw mut device).cast(),
    ];
    // SAFETY: each value has the type that its attribute is written as, and outlives the call.
    unsafe {
        cuPointerGetAttributes(4, names.as_mut_ptr(), values.as_mut_ptr(), pointer.addr() as u64)?;
    }
    let kind = match memory_type {
        _ if managed != 0 => MemoryKind::Managed,
        MEMORY_TYPE_HOST => MemoryKind::Pinned,
        MEMORY_TYPE_DEVICE => MemoryKind::Device,
        _ => MemoryKind::Pageable,
    };
    let known = kind != MemoryKind::Pageable;
    Ok(PointerInfo {
        kind,
        device: usize::try_from(device).ok().filter(|_| known),
        device_address: (known && address != 0).then_some(address),
    })
}
