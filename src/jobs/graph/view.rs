//! Passing a capture's device memory to kernels and libraries.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::{Capture, DeviceKey};
use crate::base::error::Result;
use crate::cuda::{self, order::Recording};
use crate::pools::device::DeviceView;

/// Device memory of a [`Capture`], for work that is being recorded on its stream. It is a kernel's
/// pointer argument, and goes wherever cudarc takes a `DevicePtr` or a `DevicePtrMut`.
///
/// ```no_run
/// # use pinpool::{Capture, DeviceKey, cudarc::driver::*};
/// # fn f(capture: &Capture, kernel: &CudaFunction, stream: &CudaStream, logits: DeviceKey<f32>) -> pinpool::Result<()> {
/// let (logits, config) = (capture.view(logits)?, LaunchConfig::for_num_elems(1024));
/// // SAFETY: the argument is the one that the kernel declares.
/// unsafe { stream.launch_builder(kernel).arg(&logits).launch(config) }?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy)]
pub struct CapturedView<'a, T: Pod> {
    address: u64,
    view: DeviceView<'a, T>,
    capture: &'a Recording<'a>,
}

impl Capture<'_> {
    /// The key's memory, for kernels and libraries.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) for a key of another graph.
    pub fn view<T: Pod>(&self, key: DeviceKey<T>) -> Result<CapturedView<'_, T>> {
        let ((buffer, bytes), address) =
            (self.buffers.find(key.0)?, self.buffers.device_address(key)?);
        let view = self.buffers.device[buffer].slice(bytes)?.cast()?;
        Ok(CapturedView { address, view, capture: &self.capture })
    }
}

impl<T: Pod> CapturedView<'_, T> {
    /// The device address, for a call that takes a raw pointer and records its work on the stream.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Work that goes into the graph needs no guard. Any other is an ordinary use of the lease.
    fn guard<'s>(&'s self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
        let is_recorded = cuda::check_process().is_ok() && self.capture.includes(stream);
        let guard =
            if is_recorded { SyncOnDrop::Sync(None) } else { self.view.guard_as_writer(stream) };
        (self.address, guard)
    }
}

impl<T: Pod> DeviceSlice<T> for CapturedView<'_, T> {
    fn len(&self) -> usize {
        self.view.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.capture.stream
    }
}

impl<T: Pod> DevicePtr<T> for CapturedView<'_, T> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
        self.guard(stream)
    }
}

impl<T: Pod> DevicePtrMut<T> for CapturedView<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
        self.guard(stream)
    }
}

// SAFETY: the argument is a device pointer, and the graph keeps it valid for as long as it can run.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b CapturedView<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b CapturedView<'_, T>) -> &mut Self {
        self.arg(&view.address)
    }
}

impl<T: Pod> fmt::Debug for CapturedView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CapturedView").field(&self.view).finish()
    }
}
