//! Passing a device lease to a kernel.

use std::{fmt, marker::PhantomData, sync::Arc};

use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg};

use super::{claim::Claim, uses::Retired, view::Span};
use crate::base::error::Result;
use crate::cuda::{
    driver::{self, Fault, Scope, StreamState},
    order::{Access, Fence},
};

/// A device lease as a kernel's pointer argument, from `read_on` or `write_on`.
///
/// Making it has the stream wait for earlier conflicting work, and dropping it records the use.
/// So launch on the stream that it names, and drop it after the launch. cudarc's launch builder
/// hides its stream, which is why a lease is not an argument by itself.
///
/// ```no_run
/// # use pinpool::{DeviceLease, cudarc::driver::*};
/// # fn scale(
/// #     kernel: &CudaFunction, stream: &CudaStream,
/// #     input: &DeviceLease<f32>, output: &mut DeviceLease<f32>,
/// # ) -> pinpool::Result<()> {
/// let len = input.len() as u32;
/// let (from, to) = (input.read_on(stream)?, output.write_on(stream)?);
/// let config = LaunchConfig::for_num_elems(len);
/// // SAFETY: the arguments are those that the kernel declares.
/// unsafe { stream.launch_builder(kernel).arg(&from).arg(&to).arg(&len).launch(config) }?;
/// # Ok(()) }
/// ```
#[must_use = "the use is recorded when this drops, so keep it until the kernel is launched"]
pub struct KernelArg<'a> {
    address: u64,
    claim: &'a Claim,
    stream: &'a CudaStream,
    fence: Option<Arc<Fence>>,
    /// On another thread, the per-thread stream would be another stream.
    same_thread: PhantomData<*const ()>,
}

impl<'a> KernelArg<'a> {
    pub(super) fn new(span: Span<'a>, stream: &'a CudaStream, access: Access) -> Result<Self> {
        let (Span { claim, address, .. }, recorder) = (span, &span.claim.owner().recorder);
        driver::check_process()?;
        driver::same_context(&recorder.context, stream)?;
        let mut uses = claim.uses.lock();
        let fence = uses.begin(recorder, stream, access)?.cloned();
        uses.open += 1;
        Ok(KernelArg { address, claim, stream, fence, same_thread: PhantomData })
    }

    /// The device address, for a call that takes a raw pointer and queues its work on the stream
    /// before this drops.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Returns false if the work went into a graph.
    fn record(&self) -> Result<bool, Fault> {
        let (Some(fence), StreamState::Running(_)) = (&self.fence, StreamState::of(self.stream)?)
        else {
            return Ok(false);
        };
        fence.event().record(self.stream, &Scope::enter(self.stream.context())?).map(|()| true)
    }
}

impl Drop for KernelArg<'_> {
    fn drop(&mut self) {
        if driver::check_process().is_err() {
            return;
        }
        let recorded = self.record();
        let mut uses = self.claim.uses.lock();
        uses.open -= 1;
        match recorded {
            Ok(true) => {}
            Ok(false) => _ = uses.retired.get_or_insert(Retired::Captured),
            Err(fault) => uses.retired = Some(Retired::Lost(Some(fault))),
        }
    }
}

// SAFETY: the argument is a device pointer, and the guard keeps it valid until after the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&arg.address)
    }
}

impl fmt::Debug for KernelArg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelArg({:#x})", self.address)
    }
}
