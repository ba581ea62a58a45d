//! Pinning memory that the caller owns, in place.

mod region;
mod registration;

use std::{
    fmt,
    marker::PhantomData,
    mem::{self, ManuallyDrop},
    ops::{Deref, DerefMut},
    ptr, slice,
    sync::Arc,
};

use bytemuck::Pod;
use cudarc::driver::CudaContext;
pub use registration::RegisterFlags;
use registration::Registration;

use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{Event, Fault},
    flight::{Exclusive, HostBuffer, Owned, Tables, download_methods, host_slice, upload_methods},
    order::Marker,
};

/// Marks a [`Registered`] buffer that the CPU and the GPU may write.
///
/// ```
/// use pinpool::{ReadWrite, Registered};
///
/// fn clear(buffer: &mut Registered<f32, ReadWrite>) {
///     buffer.fill(0.0);
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug)]
pub enum ReadWrite {}

/// Marks a [`Registered`] buffer that gives no `&mut` and has no `download`.
///
/// ```
/// use pinpool::{ReadOnly, Registered};
///
/// fn total(weights: &Registered<f32, ReadOnly>) -> f32 {
///     weights.iter().sum()
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug)]
pub enum ReadOnly {}

/// Memory of the caller's that is pinned in place until this drops. It derefs to `[T]`, and copies
/// as a [`Lease`](crate::Lease) does.
///
/// Registering and unregistering stall the process as growing a pool does, so this suits memory
/// that is copied many times. Dropping it, or an [`InFlight`](crate::InFlight) that holds it, waits
/// for its copy. Forgetting it leaks the memory, still registered.
///
/// [With cudarc's own copies](crate::Lease#with-cudarcs-own-copies) applies to this type too.
///
/// # Forks
///
/// On Linux before 5.9, a fork makes registered private memory, such as a `Vec`, copy-on-write.
/// The parent's next write then moves it to a new page while the GPU keeps the old one, so later
/// copies move stale bytes, with no error. On such a kernel, register after the last fork, or use
/// a pool's leases, which are not affected.
///
/// ```no_run
/// use pinpool::{RegisterFlags, Registered};
///
/// let ctx = pinpool::context(0)?;
/// let stream = ctx.default_stream();
/// let mut on_gpu = stream.alloc_zeros::<f32>(1024)?;
/// let table = Registered::new(&ctx, vec![1.0_f32; 1024], RegisterFlags::PORTABLE)?;
/// let table: Vec<f32> = table.upload(&mut on_gpu, &stream)?.wait()?.into_vec()?;
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct Registered<T: Pod, Access = ReadWrite> {
    registration: Registration,
    len: usize,
    /// The capacity of the `Vec` that the memory came from, if this owns it.
    capacity: Option<usize>,
    types: PhantomData<fn() -> (T, Access)>,
}

impl<T: Pod> Registered<T> {
    /// Registers the elements of a `Vec`.
    ///
    /// # Errors
    ///
    /// [`Error::Overlap`], a driver's error, or [`Error::Invalid`] for the flags `READ_ONLY` (use
    /// [`read_only`](Registered::read_only)) and `IO_MEMORY`. Nothing stays registered, and the
    /// `Vec` is [in the error](Error::take_buffer).
    pub fn new(context: &Arc<CudaContext>, values: Vec<T>, flags: RegisterFlags) -> Result<Self>
    where
        T: Send + Sync,
    {
        match writable(flags) {
            Ok(flags) => Registered::owning(context, values, flags),
            Err(error) => Err(error.with_buffer(values)),
        }
    }

    /// Registers borrowed memory.
    ///
    /// # Safety
    ///
    /// Until the registration has been dropped, the memory stays allocated and is used only
    /// through it. The borrow ends with this call, so the compiler does not check that.
    pub unsafe fn from_slice(
        context: &Arc<CudaContext>,
        values: &mut [T],
        flags: RegisterFlags,
    ) -> Result<Self> {
        // SAFETY: the slice is valid and exclusively borrowed, and the caller keeps it so until the guard ends.
        unsafe { Self::from_raw_parts(context, values.as_mut_ptr(), values.len(), flags) }
    }

    /// Registers a raw range, such as a mapped file or, with `IO_MEMORY`, another device's memory.
    ///
    /// # Safety
    ///
    /// As for [`from_slice`](Self::from_slice), and the range is initialised and writable.
    pub unsafe fn from_raw_parts(
        context: &Arc<CudaContext>,
        start: *mut T,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<Self> {
        // SAFETY: the caller gives the guard sole use of this memory, and keeps it mapped until the guard ends.
        unsafe { Registered::register(context, start, len, writable(flags)?) }
    }

    download_methods!();
}

impl<T: Pod> Registered<T, ReadOnly> {
    /// As [`new`](Registered::new), with the flag `READ_ONLY` added.
    pub fn read_only(
        context: &Arc<CudaContext>,
        values: Vec<T>,
        flags: RegisterFlags,
    ) -> Result<Self>
    where
        T: Send + Sync,
    {
        Registered::owning(context, values, flags | RegisterFlags::READ_ONLY)
    }

    /// Registers a raw range that need not be writable, such as a file mapped with `MAP_SHARED`.
    ///
    /// # Errors
    ///
    /// Also [`Error::Unsupported`] for a read-only `MAP_PRIVATE` mapping of a file, on which the
    /// driver can hang. A program's own constants are in one.
    ///
    /// # Safety
    ///
    /// Until the registration has been dropped, the range stays mapped, and nothing changes it.
    pub unsafe fn read_only_from_raw_parts(
        context: &Arc<CudaContext>,
        start: *const T,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the memory mapped and unchanged, and this type never writes.
        unsafe {
            Registered::register(context, start.cast_mut(), len, flags | RegisterFlags::READ_ONLY)
        }
    }
}

fn writable(flags: RegisterFlags) -> Result<RegisterFlags> {
    match flags.contains(RegisterFlags::READ_ONLY) {
        true => Err(Error::invalid("for the flag READ_ONLY, use `Registered::read_only`")),
        false => Ok(flags),
    }
}

impl<T: Pod, Access: 'static> Registered<T, Access> {
    fn owning(context: &Arc<CudaContext>, mut values: Vec<T>, flags: RegisterFlags) -> Result<Self>
    where
        T: Send + Sync,
    {
        let registered = match flags.contains(RegisterFlags::IO_MEMORY) {
            true => Err(Error::invalid("a Vec is not IO_MEMORY; use `Registered::from_raw_parts`")),
            // SAFETY: on success the registration takes over the allocation, just below.
            false => unsafe { Self::register(context, values.as_mut_ptr(), values.len(), flags) },
        };
        match registered {
            Ok(mut registered) => {
                registered.capacity = Some(ManuallyDrop::new(values).capacity());
                Ok(registered)
            }
            Err(error) if Registration::covers(values.as_ptr().addr(), &error) => {
                mem::forget(values);
                Err(error)
            }
            Err(error) => Err(error.with_buffer(values)),
        }
    }

    /// # Safety
    ///
    /// The range stays valid, and is used only through the result, until that drops.
    unsafe fn register(
        context: &Arc<CudaContext>,
        start: *mut T,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<Self> {
        let addr = start.expose_provenance();
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let end = bytes.and_then(|bytes| addr.checked_add(bytes));
        let Some(end) = end.filter(|_| !start.is_null() && start.is_aligned()) else {
            return Err(Error::invalid(format!(
                "cannot register {len} elements at {start:p}: it is null, misaligned or too long"
            )));
        };
        // SAFETY: the caller keeps these bytes mapped for as long as the guard has the registration.
        let mut registration = unsafe { Registration::new(context, addr..end, flags)? };
        registration.allow_kernel(end > addr);
        Ok(Registered { registration, len, capacity: None, types: PhantomData })
    }

    /// Where kernels see the first element, if the memory was registered with `DEVICE_MAP`. It may
    /// differ from the host address. Use it through [`lend`](Self::lend).
    pub fn device_address(&self) -> Option<u64> {
        self.registration.device_address
    }

    /// The flags that the memory is registered with.
    pub fn flags(&self) -> RegisterFlags {
        self.registration.flags
    }

    /// Allows or forbids the copy kernel, as [`Builder::copy_kernel`](crate::Builder::copy_kernel)
    /// does for a pool. It is allowed at first, so registering loads it.
    pub fn set_copy_kernel(&mut self, allowed: bool) {
        if crate::cuda::driver::check_process().is_ok() {
            self.registration.allow_kernel(allowed);
        }
    }

    /// Unregisters the memory, and gives back the `Vec` that it came from.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the memory is borrowed, or a driver's error. The registration is then
    /// [in the error](Error::take_buffer).
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        let borrowed = || Error::invalid("this registration does not own a Vec; just drop it");
        let values = self.capacity.ok_or_else(borrowed).and_then(|_| self.release());
        values.map(Option::unwrap_or_default).map_err(|error| error.with_buffer(self))
    }

    upload_methods!();
}

impl<T: Pod, Access> Registered<T, Access> {
    fn start(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.registration.range.start)
    }

    fn release(&mut self) -> Result<Option<Vec<T>>> {
        // SAFETY: no work is queued on a registration that can be reached.
        unsafe { self.registration.undo()? };
        // SAFETY: these are the parts of the `Vec` that `owning` took over, rebuilt only once.
        let rebuild = |capacity| unsafe { Vec::from_raw_parts(self.start(), self.len, capacity) };
        let values = self.capacity.map(rebuild);
        self.capacity = None;
        Ok(values)
    }
}

impl<T: Pod, Access> Drop for Registered<T, Access> {
    fn drop(&mut self) {
        match self.release() {
            Ok(_) | Err(Error::Forked { .. }) => {}
            Err(error) => tracing::warn!(%error, "cannot unregister memory, so it leaks"),
        }
    }
}

impl<T: Pod, Access> Deref for Registered<T, Access> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the constructors own the memory or were promised it, and no work is queued on
        // a registration that can be reached.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Registered<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`; the memory is writable, and this is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

host_slice!(Registered<T>);
host_slice!(Registered<T, ReadOnly>, read_only: "read-only memory; use `Registered::new`");

impl<T: Pod, Access: 'static> HostBuffer for Registered<T, Access> {
    type Item = T;

    fn is_managed(&self) -> bool {
        false
    }

    fn extent(&self) -> (usize, usize) {
        (self.registration.range.start, self.len)
    }

    fn tables(&self) -> Option<&dyn Tables> {
        Some(self.registration.tables.as_deref()?)
    }

    fn device_address(&self, context: &CudaContext) -> Option<u64> {
        self.registration.address_in(context)
    }
}

impl<T: Pod, Access: 'static> Owned for Registered<T, Access> {
    fn elements(&self) -> usize {
        self.len
    }

    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        Ok(Arc::new(Event::new(context)?))
    }

    fn abandon(self, marker: Marker) {
        if let Err(fault) = marker.event.get().wait() {
            self.lose(fault);
        }
    }

    fn lose(self, fault: Fault) {
        tracing::error!(%fault, "the end of a copy is unknown, so its memory stays registered");
        mem::forget(self);
    }
}

// SAFETY: the writable constructors own the memory, or were promised the only access to it.
unsafe impl<T: Pod> Exclusive for Registered<T> {}

impl<T: Pod, Access> fmt::Debug for Registered<T, Access> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Registered");
        f.field("ptr", &self.start()).field("len", &self.len);
        f.field("flags", &self.registration.flags).finish()
    }
}
