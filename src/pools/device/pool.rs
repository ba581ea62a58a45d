//! The handle of a device pool, and the ways to lease from it.

use std::{alloc::Layout, fmt, mem::ManuallyDrop, sync::Arc, time::Duration};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream};

use super::{
    ALIGN, Core, DeviceBuilder, DeviceLease,
    claim::{Claim, Owner, Share},
    tier::{DeviceBlock, SHARDS, shard_of},
};
use crate::base::{
    error::{Error, Result},
    stats::{ClassStats, Stats},
};
use crate::cuda::{
    driver::{self, Fault, RestoreContextOnDrop, StreamId, StreamState},
    flight,
};
use crate::heap::{
    carve::{Block, Class},
    central::Wait,
};
use crate::pools::host::Lease;

/// A pool of stream-ordered device memory. Clones share one pool.
///
/// It takes its chunks from a driver memory pool of its own, and leaves the device's default pool
/// alone. The ways to lease are those of [`Pool`](crate::Pool), except that none ever waits for
/// the GPU: a block that is still in use is handed out at once, and its new uses wait on the
/// device.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let device = pinpool::DevicePool::new(&ctx)?;
/// let on_gpu = device.upload(pool.lease_from_slice(&[1.0_f32; 1024])?, &stream)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone)]
pub struct DevicePool {
    shares: Arc<[Arc<Share>; SHARDS]>,
}

/// A request whose stream has been checked. It has no class if it needs no memory.
struct Request<'a> {
    class: Option<Class>,
    bytes: usize,
    len: usize,
    stream: &'a Arc<CudaStream>,
    home: StreamId,
}

impl DevicePool {
    /// A pool with all defaults. It allocates nothing until the first lease.
    pub fn new(context: &Arc<CudaContext>) -> Result<DevicePool> {
        DevicePool::builder().build(context)
    }

    /// Starts a pool with a chosen limit or reserve.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    pub(super) fn around(owner: Owner) -> DevicePool {
        let owner = Arc::new(owner);
        DevicePool { shares: Arc::new(std::array::from_fn(|_| Share(Arc::clone(&owner)).into())) }
    }

    /// Leases `len` elements, for use on `stream` or any other.
    ///
    /// The lease is not cleared: it holds an earlier lease's data, or whatever the driver left.
    /// When dropped, its block is kept for `stream`.
    ///
    /// # Errors
    ///
    /// Besides want of memory: [`WrongContext`](crate::Error::WrongContext) and
    /// [`Capturing`](crate::Error::Capturing).
    #[inline]
    pub fn lease<T: Pod>(&self, len: usize, stream: &Arc<CudaStream>) -> Result<DeviceLease<T>> {
        self.lease_within(len, stream, Wait::ForCopies)
    }

    /// As [`lease`](Self::lease), and queues zeroing it.
    pub fn lease_zeroed<T: Pod>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        let mut lease = self.lease(len, stream)?;
        lease.fill_bytes(0, stream)?;
        Ok(lease)
    }

    /// As [`lease`](Self::lease), with a copy of `data`. It blocks until the copy has ended.
    /// [`Pool::upload_slice`](crate::Pool::upload_slice) is faster for large data.
    pub fn lease_from_slice<T: Pod>(
        &self,
        data: &[T],
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        let mut lease = self.lease(data.len(), stream)?;
        flight::direct::upload(data, &mut lease, stream)?;
        Ok(lease)
    }

    /// Leases from the memory that the pool already has.
    #[inline]
    pub fn try_lease<T: Pod>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        self.lease_within(len, stream, Wait::Never)
    }

    /// Leases, waiting up to `timeout` for other holders, as
    /// [`Pool::lease_timeout`](crate::Pool::lease_timeout) does.
    #[inline]
    pub fn lease_timeout<T: Pod>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
        timeout: Duration,
    ) -> Result<DeviceLease<T>> {
        self.lease_within(len, stream, Wait::Within(timeout))
    }

    /// Leases, waiting for other holders for as long as the future is kept.
    pub async fn lease_async<T: Pod>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        let request = self.request(Layout::new::<T>(), len, stream, StreamState::of_shared)?;
        let (core, Some(class)) = (self.core(), request.class) else {
            return Ok(self.finish(&request, None));
        };
        if let Some(entry) = self.take_cached(class, &request) {
            return Ok(self.finish(&request, Some(entry)));
        }
        let block = match self.take_free(class, request.home) {
            Some(block) => block,
            None => core.acquire_async(class, request.bytes).await?,
        };
        Ok(self.finish(&request, Some(self.adopt(block, &request))))
    }

    /// Leases as many elements as `buffer` has, and queues the copy. The host block goes back to
    /// its pool by itself when the copy ends. Any stream may use the result at once.
    ///
    /// # Errors
    ///
    /// As for [`lease`](Self::lease). The buffer is then [in the error](crate::Error::take_buffer).
    pub fn upload<T: Pod>(
        &self,
        buffer: Lease<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        upload_into(self.lease(buffer.len(), stream), buffer, stream)
    }

    /// As [`upload`](Self::upload), waiting up to `timeout` for other holders of device memory.
    pub fn upload_timeout<T: Pod>(
        &self,
        buffer: Lease<T>,
        stream: &Arc<CudaStream>,
        timeout: Duration,
    ) -> Result<DeviceLease<T>> {
        upload_into(self.lease_timeout(buffer.len(), stream, timeout), buffer, stream)
    }

    /// As [`upload`](Self::upload), waiting for other holders for as long as the future is kept.
    pub async fn upload_async<T: Pod>(
        &self,
        buffer: Lease<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        upload_into(self.lease_async(buffer.len(), stream).await, buffer, stream)
    }

    /// Gives every wholly free chunk back to the device, and returns their bytes. It waits for
    /// the work that is still queued on those chunks.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }

    /// As [`trim`](Self::trim), but it stops once at most `target` bytes are reserved.
    pub fn trim_to(&self, target: usize) -> Result<usize> {
        self.core().trim_to(target)
    }

    /// Makes the blocks of dropped leases that graphs captured available again, and returns their
    /// bytes. Until then they count as [written off](Stats::written_off), and outlive the pool.
    ///
    /// # Safety
    ///
    /// No graph that captured a dropped lease of this pool is running, or will be launched again.
    pub unsafe fn release_captured(&self) -> Result<usize> {
        let core = self.core();
        core.process.check()?;
        let mut blocks = std::mem::take(&mut *core.tier.captured.lock());
        blocks.iter_mut().for_each(|entry| entry.uses.retired = None);
        let bytes = blocks.iter().map(|entry| entry.block.size()).sum();
        core.lock().undo_write_off(bytes);
        core.uncache(blocks, None);
        Ok(bytes)
    }

    /// What the pool holds and has done. A dropped block counts as cached or free at once, even if
    /// work is still queued on it. In a forked child every figure is zero.
    pub fn stats(&self) -> Stats {
        if self.core().process.forked() { Stats::default() } else { self.core().stats() }
    }

    /// The blocks by size class.
    pub fn class_stats(&self) -> ClassStats {
        if self.core().process.forked() { ClassStats::default() } else { self.core().class_stats() }
    }

    /// The device addresses of the chunks that the pool has now, in order.
    pub fn chunks(&self) -> Vec<std::ops::Range<usize>> {
        self.core().chunks()
    }

    #[cfg(feature = "__audit")]
    #[doc(hidden)]
    pub fn audit(&self) -> crate::base::stats::Audit {
        self.core().audit()
    }

    /// The `Timeout` error with this pool's figures, for a caller that timed its own wait.
    pub(crate) fn time_out(&self, requested: usize, timeout: Duration) -> Error {
        self.core().time_out(&mut self.core().lock(), requested, timeout)
    }

    #[inline]
    pub(super) fn core(&self) -> &Core {
        &self.shares[0].0.core
    }

    #[inline]
    fn lease_within<T: Pod>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
        wait: Wait,
    ) -> Result<DeviceLease<T>> {
        self.serve(&self.request(Layout::new::<T>(), len, stream, StreamState::of_shared)?, wait)
    }

    /// As [`Self::lease`], for a caller that knows which stream the block is to be kept for. `stream` only
    /// becomes the lease's own, so it may be capturing, or stand in for one that cudarc has no object for.
    pub(crate) fn lease_for<T: Pod>(
        &self,
        home: StreamId,
        len: usize,
        stream: &Arc<CudaStream>,
        wait: Wait,
    ) -> Result<DeviceLease<T>> {
        self.core().process.check()?;
        let known = |_: &_| Ok(StreamState::Running(home));
        self.serve(&self.request(Layout::new::<T>(), len, stream, known)?, wait)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.shares[0].0.recorder.context
    }

    #[inline(always)]
    fn serve<T: Pod>(&self, request: &Request<'_>, wait: Wait) -> Result<DeviceLease<T>> {
        let Some(class) = request.class else { return Ok(self.finish(request, None)) };
        let entry = match self.take_cached(class, request) {
            Some(entry) => entry,
            None => {
                let acquire = || self.core().acquire(class, request.bytes, wait);
                self.adopt(self.take_free(class, request.home).map_or_else(acquire, Ok)?, request)
            }
        };
        Ok(self.finish(request, Some(entry)))
    }

    /// Checks a request, and finds its size class. `state` gives the stream's id and capture status, and
    /// is called only once the stream is known to be of this pool's context.
    #[inline(always)]
    fn request<'a>(
        &self,
        element: Layout,
        len: usize,
        stream: &'a Arc<CudaStream>,
        state: impl FnOnce(&Arc<CudaStream>) -> Result<StreamState, Fault>,
    ) -> Result<Request<'a>> {
        driver::same_context(self.context(), stream)?;
        let home = state(stream)?.refuse_capture()?;
        let bytes = element.size() as u128 * len as u128;
        let padded =
            bytes.next_multiple_of(ALIGN as u128) + element.align().saturating_sub(ALIGN) as u128;
        let class = if bytes == 0 { None } else { Some(self.core().class_for(bytes, padded)?) };
        Ok(Request { class, bytes: bytes as usize, len, stream, home })
    }

    #[inline(always)]
    fn take_cached(&self, class: Class, request: &Request<'_>) -> Option<DeviceBlock> {
        let mut shard = self.core().tier.shard(request.home);
        let entry = shard.take(request.home, class)?;
        shard.rounding += class.size() - request.bytes;
        Some(entry)
    }

    #[cold]
    fn take_free(&self, class: Class, stream: StreamId) -> Option<Block> {
        let core = self.core();
        core.evict_ended(stream);
        let block = if core.needs_empty_caches(class) { None } else { core.lock().take(class) };
        block.or_else(|| {
            core.flush_caches(Some(stream));
            core.lock().take(class)
        })
    }

    #[cold]
    fn adopt(&self, block: Block, request: &Request<'_>) -> DeviceBlock {
        self.core().tier.shard(request.home).rounding += block.size() - request.bytes;
        self.core().inherit(block)
    }

    #[inline(always)]
    fn finish<T: Pod>(&self, request: &Request<'_>, entry: Option<DeviceBlock>) -> DeviceLease<T> {
        let (block, uses) = entry.map(|entry| (entry.block, entry.uses)).unzip();
        let claim = Claim {
            block,
            rounding: block.map_or(0, |block| block.size() - request.bytes),
            uses: ManuallyDrop::new(uses.unwrap_or_default()).into(),
            stream: RestoreContextOnDrop::new(request.stream),
            home: request.home,
            share: Arc::clone(&self.shares[shard_of(request.home)]),
        };
        let address = block.map_or(0, |block| block.addr.next_multiple_of(align_of::<T>()));
        DeviceLease::new(claim, address as u64, request.len)
    }
}

fn upload_into<T: Pod>(
    lease: Result<DeviceLease<T>>,
    buffer: Lease<T>,
    stream: &Arc<CudaStream>,
) -> Result<DeviceLease<T>> {
    match lease {
        Ok(mut lease) => buffer.upload(&mut lease, stream).map(|_| lease),
        Err(error) => Err(error.with_buffer(buffer)),
    }
}

impl fmt::Debug for DevicePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.context().ordinal();
        f.debug_struct("DevicePool")
            .field("device", &device)
            .field("limit", &self.core().limit())
            .finish()
    }
}
