//! The handle of a host pool, and the ways to lease from it.

use std::{alloc::Layout, fmt, ops::Range, sync::Arc, time::Duration};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr};

use super::{
    Builder, Core, Lease,
    claim::{Claim, Request},
};
use crate::base::{
    error::{Error, Result},
    stats::{ClassStats, Stats},
};
use crate::cuda::flight::InFlight;
use crate::heap::central::Wait;

/// A pool of pinned host memory. Clones share one pool.
///
/// | Call | Grows | Waits for dropped copies | Waits for other holders | Otherwise |
/// |---|---|---|---|---|
/// | [`try_lease`](Self::try_lease) | no | no | no | [`Error::Exhausted`] |
/// | [`lease`](Self::lease) and its variants | yes | yes | no | [`Error::Exhausted`] |
/// | [`lease_timeout`](Self::lease_timeout) | yes | yes | yes | [`Error::Timeout`] |
/// | [`lease_async`](Self::lease_async) | yes | yes | yes | waits until dropped |
///
/// Each takes back cached blocks and ended copies before it grows or fails. A size that the limit
/// can never hold is [`Error::TooLarge`] at once, and a size of zero takes no memory.
///
/// At the limit, the pool trades wholly free chunks for a larger one as a last resort. Unpinning
/// waits for all work on the GPU, so that is the one case in which a lease waits for unrelated
/// work. [`Source::Expandable`](crate::Source::Expandable) can avoid that wait.
///
/// The memory is freed when the last handle, lease and [`InFlight`] are gone. That last drop waits
/// for the pool's dropped copies.
///
/// ```no_run
/// let pool = pinpool::Pool::new(&pinpool::context(0)?)?;
/// let mut batch = pool.lease::<f32>(1024)?;
/// batch.fill(0.5);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    core: Arc<Core>,
    _handles: Arc<Handles>,
}

/// Dropped with the last clone of a [`Pool`].
struct Handles(Arc<Core>);

impl Drop for Handles {
    fn drop(&mut self) {
        if !self.0.process.forked() {
            self.0.close();
        }
    }
}

impl Pool {
    /// A pool with all defaults. It pins nothing until the first lease.
    pub fn new(context: &Arc<CudaContext>) -> Result<Pool> {
        Pool::builder().build(context)
    }

    /// Starts a pool with a chosen limit, reserve or source.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(super) fn around(core: Arc<Core>) -> Pool {
        core.with_tier_state(|locked| locked.keep_alive = Some(Arc::clone(&core)));
        Pool { _handles: Arc::new(Handles(Arc::clone(&core))), core }
    }

    /// Leases `len` elements, which may hold an earlier lease's data.
    ///
    /// It never waits for another lease's holder, so it cannot deadlock on leases.
    #[inline(always)]
    pub fn lease<T: Pod>(&self, len: usize) -> Result<Lease<T>> {
        self.lease_within(len, Wait::ForCopies)
    }

    /// As [`lease`](Self::lease), with every byte set to zero.
    #[inline]
    pub fn lease_zeroed<T: Pod>(&self, len: usize) -> Result<Lease<T>> {
        let mut lease = self.lease(len)?;
        bytemuck::fill_zeroes(&mut lease);
        Ok(lease)
    }

    /// As [`lease`](Self::lease), with a copy of `data`.
    #[inline]
    pub fn lease_from_slice<T: Pod>(&self, data: &[T]) -> Result<Lease<T>> {
        let mut lease = self.lease(data.len())?;
        lease.copy_from_slice(data);
        Ok(lease)
    }

    /// Leases from the memory that the pool already has. It never pins and never waits.
    #[inline(always)]
    pub fn try_lease<T: Pod>(&self, len: usize) -> Result<Lease<T>> {
        self.lease_within(len, Wait::Never)
    }

    /// Leases, waiting up to `timeout` for growth, for copies and for other holders.
    ///
    /// A zero timeout grows but never waits, and [`Duration::MAX`] waits for ever. Waiters of one
    /// size are served oldest first, and any request that fits may pass one that does not. Once
    /// only such requests are in a waiter's way, the memory that it needs is kept for it, so
    /// [`lease`](Self::lease) may briefly fail.
    #[inline(always)]
    pub fn lease_timeout<T: Pod>(&self, len: usize, timeout: Duration) -> Result<Lease<T>> {
        self.lease_within(len, Wait::Within(timeout))
    }

    /// As [`lease_timeout`](Self::lease_timeout), for any executor, and for as long as the future
    /// is kept. The pool's helper thread does any pinning, so the executor is never blocked by it.
    pub async fn lease_async<T: Pod>(&self, len: usize) -> Result<Lease<T>> {
        let (core, element) = (&*self.core, Layout::new::<T>());
        let claim = match Claim::warm(core, element, len) {
            Some(claim) => claim,
            None => match Request::new(core, element, len)? {
                None => Claim::empty(element.align()),
                Some(request) => {
                    let block = match core.take_ready(request.class) {
                        Some(block) => block,
                        None => core.acquire_async(request.class, request.bytes).await?,
                    };
                    Claim::of(core, block, request)?
                }
            },
        };
        // SAFETY: the claim was made for `len` of this layout.
        Ok(unsafe { Lease::new(claim, len) })
    }

    #[inline(always)]
    pub(crate) fn lease_within<T: Pod>(&self, len: usize, wait: Wait) -> Result<Lease<T>> {
        let claim = match Claim::warm(&self.core, Layout::new::<T>(), len) {
            Some(claim) => claim,
            None => Claim::new(&self.core, Layout::new::<T>(), len, wait)?,
        };
        // SAFETY: the claim was made for `len` of this layout.
        Ok(unsafe { Lease::new(claim, len) })
    }

    /// As [`try_lease`](Self::try_lease), for a caller that has another way if there is no room.
    pub(crate) fn lease_if_ready(&self, len: usize) -> Option<Result<Lease<u8>>> {
        let claim = Claim::ready(&self.core, Layout::new::<u8>(), len)?;
        // SAFETY: the claim was made for `len` of this layout.
        Some(claim.map(|claim| unsafe { Lease::new(claim, len) }))
    }

    /// Leases as many elements as `src` has, and queues a [download](Lease::download) into them.
    pub fn download<T: Pod, D: DevicePtr<T>>(
        &self,
        src: &D,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Lease<T>>> {
        self.lease(src.len())?.download(src, stream).map_err(Error::without_buffer)
    }

    /// Gives every wholly free chunk back to the driver, and returns their bytes.
    ///
    /// Unpinning waits for all work on the GPU, and stalls other threads meanwhile.
    /// [`Source::Expandable`](crate::Source::Expandable) can avoid both.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }

    /// As [`trim`](Self::trim), but it stops once at most `target` bytes are reserved.
    pub fn trim_to(&self, target: usize) -> Result<usize> {
        let released = self.core.trim_to(target)?;
        if let (0, Some(tables)) = (target, &self.core.tier.tables) {
            tables.trim()?;
        }
        Ok(released)
    }

    /// As [`trim`](Self::trim), but the chunks of the [`reserve`](Builder::reserve) stay.
    pub fn trim_to_reserve(&self) -> Result<usize> {
        self.core.trim_to_reserve()
    }

    /// What the pool holds and has done. Other threads' warm leases go on undisturbed. In a forked
    /// child every figure is zero.
    pub fn stats(&self) -> Stats {
        if self.core.process.forked() { Stats::default() } else { self.core.stats() }
    }

    /// The blocks by size class. Counting them holds up other threads for some microseconds.
    pub fn class_stats(&self) -> ClassStats {
        if self.core.process.forked() { ClassStats::default() } else { self.core.class_stats() }
    }

    /// The addresses of the chunks that the pool has now, in order.
    pub fn chunks(&self) -> Vec<Range<usize>> {
        self.core.chunks()
    }

    #[cfg(feature = "__audit")]
    #[doc(hidden)]
    pub fn audit(&self) -> crate::base::stats::Audit {
        self.core.audit()
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn pin_from_now_on(&self, context: &Arc<CudaContext>) -> Result<()> {
        self.check_process()?;
        self.core.with_source(|source| source.pin_from_now_on(context))
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        self.core.process.check()
    }

    /// The context that the pool was built for, unless it is unpinned.
    pub(crate) fn context(&self) -> Option<Arc<CudaContext>> {
        self.core.tier.context.upgrade()
    }

    /// The `Timeout` error with this pool's figures, for a caller that timed its own wait.
    pub(crate) fn time_out(&self, requested: usize, timeout: Duration) -> Error {
        self.core.time_out(&mut self.core.lock(), requested, timeout)
    }

    pub(crate) fn limit(&self) -> usize {
        self.core.limit()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.core.tier.origin.map(|(source, _)| source);
        f.debug_struct("Pool").field("source", &source).field("limit", &self.limit()).finish()
    }
}
