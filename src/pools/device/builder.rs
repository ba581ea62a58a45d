//! Building a device pool.

use std::{sync::Arc, time::Duration};

use cudarc::driver::CudaContext;

use super::{
    Core, DevicePool,
    chunks::{DeviceChunks, FreeFences},
    claim::Owner,
    tier::Device,
};
use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{
        self, Attribute,
        memory::{self, MemoryPool},
    },
    order::Recorder,
};
use crate::heap::central::{ChunkEvent, Limits, Observer};

/// The settings of a [`DevicePool`], from [`DevicePool::builder`].
///
/// ```no_run
/// use pinpool::{DevicePool, GIB};
///
/// let device = DevicePool::builder().limit(8 * GIB).build(&pinpool::context(0)?)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    limit: Option<usize>,
    reserve: usize,
    idle: Option<Duration>,
    observer: Observer,
}

impl DeviceBuilder {
    /// The most bytes that the pool may ever take. The default is all of the device's memory.
    ///
    /// Timed and async leases wait for other holders only at this limit. If the device runs out
    /// first, they fail with [`Error::OutOfMemory`].
    pub fn limit(self, bytes: usize) -> DeviceBuilder {
        DeviceBuilder { limit: Some(bytes), ..self }
    }

    /// Bytes to allocate at once, as one range. The default is none.
    pub fn reserve(self, bytes: usize) -> DeviceBuilder {
        DeviceBuilder { reserve: bytes, ..self }
    }

    /// Gives back free chunks that have not been needed for this long, within twice that time.
    /// It is off by default.
    pub fn release_idle_after(self, idle: Duration) -> DeviceBuilder {
        DeviceBuilder { idle: Some(idle), ..self }
    }

    /// As [`Builder::on_chunk`](crate::Builder::on_chunk), with device addresses. Device memory is
    /// allocated and freed in stream order, so a chunk may have work queued on it at either event.
    pub fn on_chunk(self, callback: impl Fn(ChunkEvent) + Send + Sync + 'static) -> DeviceBuilder {
        DeviceBuilder { observer: Observer::new(callback), ..self }
    }

    /// Builds the pool, for streams of this context.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] for a bad setting, [`Error::Unsupported`] on a device without memory
    /// pools, and [`Error::OutOfMemory`] if the reserve cannot be allocated.
    pub fn build(self, context: &Arc<CudaContext>) -> Result<DevicePool> {
        driver::check_process()?;
        let limit = self.limit.map_or_else(|| memory::device_total(context), Ok)?;
        let limits = Limits { limit, reserve: self.reserve, idle: self.idle }.check()?;
        if driver::attribute(context, Attribute::MemoryPools)? == 0 {
            return Err(Error::unsupported(format!(
                "device {} has no stream-ordered memory pools; upload into cudarc's own slices",
                context.ordinal()
            )));
        }
        let (pool, recorder) = (MemoryPool::new(context)?, Recorder::new(context)?);
        let pending = Arc::new(FreeFences::default());
        let tier = Device::new(&pending, &recorder);
        let chunks = DeviceChunks { pool, pending, recorder: Arc::clone(&recorder) };
        let pool =
            DevicePool::around(Owner::new(Core::new(Box::new(chunks), limits, tier), recorder));
        pool.core().observe(self.observer);
        pool.core().start(limits.reserve)?;
        Ok(pool)
    }
}
