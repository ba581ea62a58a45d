//! An upload, a kernel and a download on three streams, with no sync between them.

use std::sync::Arc;

use pinpool::{
    DevicePool, InFlight, Lease, Pool, Result,
    cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg},
};

pub const SCALE: f32 = 1.5;
pub const ADD: f32 = -3.0;
/// Batches on their way at once: one for each stage.
pub const DEPTH: usize = 3;

pub struct Stages {
    pub pool: Pool,
    pub device: DevicePool,
    pub kernel: CudaFunction,
    pub copy: Arc<CudaStream>,
    pub compute: Arc<CudaStream>,
    pub back: Arc<CudaStream>,
}

impl Stages {
    /// Reserves for [`DEPTH`] batches of `bytes` on their way, an input and an output each.
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Stages> {
        let memory = 2 * DEPTH * (bytes + bytes / 16);
        Ok(Stages {
            pool: Pool::builder().reserve(memory).build(context)?,
            device: DevicePool::builder().reserve(memory).build(context)?,
            kernel: super::kernel::scale_add(context)?,
            copy: context.new_stream()?,
            compute: context.new_stream()?,
            back: context.new_stream()?,
        })
    }

    /// Queues all three stages for one batch, and returns at once.
    pub fn submit(&self, batch: Lease<f32>) -> Result<InFlight<Lease<f32>>> {
        let len = batch.len() as u32;
        let input = self.device.upload(batch, &self.copy)?;
        let mut output = self.device.lease::<f32>(input.len(), &self.compute)?;
        {
            let (from, to) = (input.read_on(&self.compute)?, output.write_on(&self.compute)?);
            let mut launch = self.compute.launch_builder(&self.kernel);
            launch.arg(&from).arg(&to).arg(&len).arg(&SCALE).arg(&ADD);
            // SAFETY: these are the kernel's parameters, and both buffers have `len` floats.
            unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
        }
        // Both device leases drop here, while their work is still queued.
        self.pool.download(&output, &self.back)
    }
}
