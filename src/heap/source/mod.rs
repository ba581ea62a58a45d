//! Where host chunks come from.

mod allocated;
#[cfg(target_os = "linux")]
mod arena;
mod auto;
mod expandable;
mod hygiene;
mod mapped;
mod unpinned;

use std::{ops::Range, str::FromStr, sync::Arc};

#[cfg(target_os = "linux")]
pub(crate) use arena::Arena;
use cudarc::driver::CudaContext;
pub(crate) use hygiene::Hygiene;
pub(crate) use unpinned::Unpinned;

use crate::base::{
    error::{Error, Result},
    os::{memory, threads},
    sizes::MIB,
};
use crate::cuda::driver;
use crate::heap::carve::Layout;

/// What the error says when the host has no more memory to pin.
/// Past its cap, the driver for Windows says only that it is out of memory, which reads as the GPU's.
const PINNING: &str = match cfg!(windows) {
    true => "pinning host memory, of which Windows allows about half,",
    false => "pinning host memory",
};

/// The first chunks of a large pool: 13 ms to pin, and room for hundreds of typical leases.
pub(crate) const MAX_FIRST_STEP: usize = 32 * MIB;

/// The kind of memory in a [`Pool`](crate::Pool). All the pinned kinds copy at the same speed.
///
/// ```
/// use pinpool::{Pool, Source};
///
/// let source: Source = "huge_pages".parse()?;
/// let builder = Pool::builder().source(source);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// `cuMemAllocHost`. It works everywhere, but other threads' launches stall while it grows.
    #[default]
    AllocHost,
    /// Transparent huge pages, registered with the driver. They pin several times as fast as
    /// `AllocHost`, but from Linux 6.1 on no faster than `Shared`. Where huge pages are off it
    /// still works, only slower. The gain was measured with pages of 4 KiB. Do not count on it
    /// where pages are 64 KiB, as on some ARM systems, whose huge pages are 512 MiB.
    HugePages,
    /// Pinned pieces mapped into one range of addresses, for a pool that grows and shrinks while it
    /// is in use. Free memory merges across pieces. It needs a driver for CUDA 12.2 or later.
    /// Other libraries may not take it for ordinary pinned memory: `cudaHostGetDevicePointer` answers
    /// with the start of a piece, whatever address it is given. `docs/tuning.md` has the rest.
    Expandable,
    /// Unified memory, which migrates on demand or by
    /// [`Lease::prefetch_to_device`](crate::Lease::prefetch_to_device). It needs a device with
    /// concurrent managed access.
    Managed,
    /// Shared memory, touched on several threads and then registered with the driver. A forked child can
    /// still read it, and the fork copies none of it. Before Linux 6.1 it pins several times more slowly
    /// than `HugePages`. Windows has no fork, so there both are ordinary memory.
    Shared,
    /// `Shared`, and `AllocHost` for each chunk that cannot be had that way. So it pins quickly where it
    /// can, and works wherever `AllocHost` does. A forked child can read all of it.
    Auto,
}

impl FromStr for Source {
    type Err = Error;

    /// Reads a variant's name in any case, with or without `-` or `_` between its words.
    fn from_str(text: &str) -> Result<Source> {
        Source::parse("source", text)
    }
}

impl Source {
    pub(crate) fn parse(key: &str, text: &str) -> Result<Source> {
        match text.trim().to_lowercase().replace(['-', '_'], "").as_str() {
            "allochost" => Ok(Source::AllocHost),
            "hugepages" => Ok(Source::HugePages),
            "expandable" => Ok(Source::Expandable),
            "managed" => Ok(Source::Managed),
            "shared" => Ok(Source::Shared),
            "auto" => Ok(Source::Auto),
            _ => Err(Error::config(
                key,
                format!(
                    "{text:?} is not one of alloc_host, huge_pages, shared, expandable, auto or managed"
                ),
            )),
        }
    }

    /// Whether kernels can use this memory in place, by its host address, without moving its pages.
    pub(crate) fn is_mapped(self, context: &CudaContext) -> bool {
        let same_address = driver::Attribute::HostPointerForRegisteredMemory;
        match self {
            Source::AllocHost | Source::Expandable | Source::Auto => true,
            Source::HugePages | Source::Shared => {
                driver::attribute(context, same_address).is_ok_and(|can| can != 0)
            }
            Source::Managed => false,
        }
    }

    pub(crate) fn open(
        self,
        context: &Arc<CudaContext>,
        limit: usize,
        numa_node: Option<u32>,
    ) -> Result<Box<dyn Chunks>> {
        driver::check_process()?;
        let node = || node_for(context, numa_node);
        Ok(match self {
            Source::HugePages => Box::new(mapped::Mapped::huge_pages(context, node())),
            Source::Shared => Box::new(mapped::Mapped::shared(context, node())),
            Source::Expandable => Box::new(expandable::Expandable::new(context, limit, node())?),
            Source::Auto => auto::open(context, node()),
            _ if numa_node.is_some() => {
                let problem = format!("{self:?} cannot place memory; use HugePages or Expandable");
                return Err(Error::config("numa_node", problem));
            }
            Source::AllocHost => Box::new(allocated::Allocated::pinned(context)),
            Source::Managed => Box::new(allocated::Allocated::managed(context)?),
        })
    }
}

/// The chosen NUMA node, or else the one nearest the GPU.
fn node_for(context: &CudaContext, chosen: Option<u32>) -> Option<u32> {
    let node = chosen.or_else(|| driver::nearest_numa_node(context));
    if node.is_none() {
        tracing::info!("neither the driver nor the system names the GPU's NUMA node");
    }
    node
}

/// A supplier of chunks. Its calls may be slow, and are never made under a pool's lock.
pub(crate) trait Chunks: Send + Sync {
    fn layout(&self, limit: usize) -> Layout {
        Layout::chunks(limit, MAX_FIRST_STEP)
    }

    /// How much memory of this kind there is in all.
    fn capacity(&self) -> usize {
        memory::usable().unwrap_or(0)
    }

    /// Whether it has one chunk, which stays until the pool is torn down.
    fn is_fixed(&self) -> bool {
        false
    }

    /// Whether a forked child goes on seeing what this process writes to the memory.
    fn is_shared_with_children(&self) -> bool {
        true
    }

    /// The address of `len` new bytes, aligned to a page. On the host they are initialised.
    fn acquire(&self, len: usize) -> Result<usize>;

    /// For [`Layout::Pieces`]: maps and initialises these in order, and counts them, until one fails.
    fn map(&self, _pieces: &[Range<usize>], _mapped: &mut usize) -> Result<()> {
        unreachable!("this source has no pieces")
    }

    /// # Safety
    ///
    /// The chunk came from `acquire` or `map`, and no lease or copy holds any of it.
    unsafe fn release(&self, chunk: Range<usize>) -> Result<()>;

    /// Whether no work is queued on a free chunk, after waiting for it if asked. Only device
    /// memory is freed while work is queued.
    fn is_drained(&self, _: Range<usize>, _wait: bool) -> bool {
        true
    }

    /// Completes earlier releases, for a source that only queues them.
    fn finish_releases(&self) -> Result<()> {
        Ok(())
    }

    /// Pins the chunks that there are and all later ones, for a source that can start unpinned.
    #[cfg(target_os = "linux")]
    fn pin_from_now_on(&self, _: &Arc<CudaContext>) -> Result<()> {
        Ok(())
    }

    /// Makes the memory usable from a device other than the one it was made for.
    fn admit(&self, _: &CudaContext) -> Result<()> {
        Ok(())
    }
}

/// Zeroes a chunk that the driver may have left dirty, which also takes its page faults now.
///
/// # Safety
///
/// The chunk is new, writable memory.
unsafe fn initialise(addr: usize, len: usize) -> usize {
    // SAFETY: the chunk is new, so nothing else uses it, and each thread fills its own part.
    threads::in_parallel(addr..addr + len, |part| unsafe { memory::fill(part, 0) });
    addr
}
