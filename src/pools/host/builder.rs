//! Building a host pool.

use std::{sync::Arc, time::Duration};

use cudarc::driver::CudaContext;

use super::{Config, Core, Pool, tier::Host};
use crate::base::{error::Result, os, sizes::MIB};
use crate::heap::{
    central::{ChunkEvent, Limits, Observer},
    source::{Chunks, Hygiene, Source, Unpinned},
};

/// The settings of a [`Pool`], from [`Pool::builder`]. A later setting replaces an earlier one.
///
/// ```no_run
/// use pinpool::{GIB, MIB, Pool};
///
/// let pool = Pool::builder().limit(GIB).reserve(64 * MIB).build(&pinpool::context(0)?)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    pub(crate) config: Config,
    observer: Observer,
}

impl Builder {
    /// The most bytes that the pool may ever take from the driver. It is rounded down to whole
    /// pages, or to whole pieces of 2 MiB for [`Source::Expandable`].
    ///
    /// The default is a quarter of the memory that the process may use: the machine's, or its
    /// container's if that is less.
    pub fn limit(self, bytes: usize) -> Builder {
        Builder { config: Config { limit: Some(bytes), ..self.config }, ..self }
    }

    /// Bytes to pin at once, as one range, rounded up as a lease of that size would be. It is a
    /// head start and not a floor: trimming may give it back. The default is none.
    ///
    /// Where the driver refuses so large a range, it is pinned in parts, and no lease spans two.
    pub fn reserve(self, bytes: usize) -> Builder {
        Builder { config: Config { reserve: Some(bytes), ..self.config }, ..self }
    }

    /// The kind of memory. The default is [`Source::AllocHost`].
    pub fn source(self, source: Source) -> Builder {
        Builder { config: Config { source: Some(source), ..self.config }, ..self }
    }

    /// The NUMA node for every source but [`Source::AllocHost`] and [`Source::Managed`]. The
    /// default is the one nearest the GPU. Where binding fails, the pool logs why and works
    /// without it.
    pub fn numa_node(self, node: u32) -> Builder {
        Builder { config: Config { numa_node: Some(node), ..self.config }, ..self }
    }

    /// Gives back free chunks that have not been needed for this long, within twice that time.
    /// It is off by default, because [unpinning](Pool::trim) stalls the process.
    pub fn release_idle_after(self, idle: Duration) -> Builder {
        Builder { config: Config { release_idle_after: Some(idle), ..self.config }, ..self }
    }

    /// For finding bugs: fills returned blocks with `0xDB`, and checks them before reuse. A write
    /// after return fails the next lease of those bytes with
    /// [`WriteAfterReturn`](crate::Error::WriteAfterReturn), or is logged when they are unpinned.
    /// Thread caches are off.
    pub fn check(self, on: bool) -> Builder {
        Builder { config: Config { check: Some(on), ..self.config }, ..self }
    }

    /// For programs that mix tenants' data: zeroes each block when it comes back, so that no
    /// lease holds an earlier one's data. Thread caches are off.
    pub fn scrub(self, on: bool) -> Builder {
        Builder { config: Config { scrub: Some(on), ..self.config }, ..self }
    }

    /// Whether copies of many ranges or pages may use a kernel, which is many times faster than the
    /// copy engine for small ones. The default is on.
    ///
    /// Ranges that lie together on the host go through a buffer of 32 MiB on the device. The pool makes
    /// up to two on each GPU as it needs them, counts them in [`Stats::bounce_buffers`](crate::Stats), and
    /// frees them when it is trimmed. Without a buffer the kernel crosses the link, on four multiprocessors.
    ///
    /// The first pool of a context loads the kernel when it is built, which waits for all work on
    /// that GPU. On another context's stream, the first such copy does. The kernel's tables take 2 to
    /// 16 MiB of pinned memory from the first such copy on, which the limit does not count.
    pub fn copy_kernel(self, allowed: bool) -> Builder {
        Builder { config: Config { copy_kernel: Some(allowed), ..self.config }, ..self }
    }

    /// Reports each chunk before its first lease, and again before it is given back, so that a network
    /// library can register the pool's memory. [`Pool::chunks`] lists them at any time.
    ///
    /// The callback runs on the thread that grows, trims or drops the pool, one call at a time. It must
    /// not lease from this pool, trim it, or own a handle to it. If it panics, the pool carries on.
    pub fn on_chunk(self, callback: impl Fn(ChunkEvent) + Send + Sync + 'static) -> Builder {
        Builder { observer: Observer::new(callback), ..self }
    }

    /// Applies the settings that `config` has, and keeps the others.
    pub fn config(self, config: Config) -> Builder {
        Builder { config: config.or(self.config), ..self }
    }

    /// Builds the pool. It can feed streams of any context, and keeps this one alive.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::Error::Config) for a bad setting,
    /// [`Unsupported`](crate::Error::Unsupported) for a source that the driver or device lacks,
    /// and [`OutOfMemory`](crate::Error::OutOfMemory) if the reserve cannot be pinned.
    pub fn build(self, context: &Arc<CudaContext>) -> Result<Pool> {
        let (limits, source) = (self.limits()?, self.config.source.unwrap_or_default());
        let chunks = source.open(context, limits.limit, self.config.numa_node)?;
        self.finish(chunks, limits, Some((source, context)))
    }

    /// Builds the same pool over ordinary memory, with no CUDA: for laptops and for tests. The
    /// source and the NUMA node play no part.
    pub fn build_unpinned(self) -> Result<Pool> {
        let limits = self.limits()?;
        self.finish(Box::new(Unpinned::default()), limits, None)
    }

    pub(crate) fn limits(&self) -> Result<Limits> {
        // A multiple of every source's largest piece.
        let default = || os::memory::usable().map(|all| (all / 4 / (16 * MIB)).max(1) * 16 * MIB);
        let (limit, reserve) =
            (self.config.limit.map_or_else(default, Ok)?, self.config.reserve.unwrap_or(0));
        Limits { limit, reserve, idle: self.config.release_idle_after }.check()
    }

    pub(crate) fn finish(
        self,
        chunks: Box<dyn Chunks>,
        limits: Limits,
        pinned: Option<(Source, &Arc<CudaContext>)>,
    ) -> Result<Pool> {
        let hygiene = Hygiene {
            check: self.config.check == Some(true),
            scrub: self.config.scrub == Some(true),
        };
        let host = Host::new(limits.limit, hygiene, pinned, self.config.copy_kernel != Some(false));
        let core = Core::new(chunks, limits, host);
        core.observe(self.observer);
        if hygiene.is_on() {
            core.disable_caches_for_good(&mut core.lock());
        }
        // Made first, so that a failure to start tears down what was pinned.
        let pool = Pool::around(Arc::clone(&core));
        core.start(limits.reserve)?;
        Ok(pool)
    }
}
