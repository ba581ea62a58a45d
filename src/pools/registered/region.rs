//! A pool over memory that the caller mapped.

use std::{
    any::Any,
    mem,
    ops::{DerefMut, Range},
    sync::Arc,
};

use cudarc::driver::CudaContext;

use super::{RegisterFlags, Registration};
use crate::base::{
    error::{Error, Result},
    os::{memory, threads},
};
use crate::heap::{
    carve::PAGE,
    central::Limits,
    source::{Chunks, Source},
};
use crate::pools::host::{Builder, Pool};

impl Builder {
    /// Builds a pool that pins and carves the caller's memory: a shared mapping, a file on hugetlbfs,
    /// or a buffer that a network library has registered. The pool owns `region`, and drops it once the
    /// last lease and copy have ended.
    ///
    /// The pool's one chunk is the region's whole pages of 4 KiB, up to the [limit](Self::limit) if one is set.
    /// It never grows, and trimming does nothing, so the source, the reserve, the NUMA node and the idle
    /// time play no part. A new lease holds what the region held, unless [`scrub`](Self::scrub) is on.
    ///
    /// ```no_run
    /// let region = vec![0_u8; 64 * pinpool::MIB]; // or a `memmap2::MmapMut`
    /// let pool = pinpool::Pool::builder().build_over(region, &pinpool::context(0)?)?;
    /// let chunk = &pool.chunks()[0];
    /// assert!(chunk.contains(&pool.lease::<f32>(1024)?.as_ptr().addr()));
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the region has no whole page, [`Error::Overlap`] if CUDA has registered some
    /// of it already, and [`Error::Unsupported`] or [`Error::OutOfMemory`] if the driver refuses it.
    /// [`Error::take_buffer`] gives the region back, unchanged.
    pub fn build_over<R>(self, region: R, context: &Arc<CudaContext>) -> Result<Pool>
    where
        R: DerefMut<Target = [u8]> + Send + Sync + 'static,
    {
        // In an `Arc` the region never moves and is never borrowed again, so even bytes that are
        // stored inline in `R` keep their address.
        let mut owner = Arc::new(region);
        let bytes = Arc::get_mut(&mut owner).expect("it is new").deref_mut();
        let (addr, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let start = addr.next_multiple_of(PAGE);
        let usable =
            (addr + len).saturating_sub(start).min(self.config.limit.unwrap_or(usize::MAX));
        let chunk = start..start + usable / PAGE * PAGE;
        let flags = RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP;
        let registered = if chunk.is_empty() {
            Err(Error::invalid(format!(
                "a pool needs a whole page of 4 KiB, and the region and the limit leave it {usable} bytes"
            )))
        } else {
            threads::in_parallel(chunk.clone(), |part| _ = memory::populate(part, true));
            // SAFETY: the owner keeps the bytes mapped, and is dropped only after they are unregistered.
            unsafe { Registration::new(context, chunk.clone(), flags) }
        };
        let registration = match registered {
            Ok(registration) => registration,
            Err(error) if !chunk.is_empty() && Registration::covers(start, &error) => {
                mem::forget(owner);
                return Err(error);
            }
            Err(error) => {
                return Err(error.with_buffer(Arc::into_inner(owner).expect("it has no clone")));
            }
        };
        if self.config.scrub == Some(true) {
            // SAFETY: the region is ours alone, and each thread fills its own part.
            threads::in_parallel(chunk.clone(), |part| unsafe { memory::fill(part, 0) });
        }
        let limits = Limits { limit: chunk.len(), reserve: chunk.len(), idle: None };
        self.finish(
            Box::new(Region { registration, owner }),
            limits,
            Some((Source::Shared, context)),
        )
    }
}

struct Region {
    registration: Registration,
    owner: Arc<dyn Any + Send + Sync>,
}

impl Chunks for Region {
    fn is_fixed(&self) -> bool {
        true
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let chunk = &self.registration.range;
        assert_eq!(len, chunk.len(), "a pool whose reserve is its limit asks once, for all of it");
        Ok(chunk.start)
    }

    /// The drop that follows does the work.
    unsafe fn release(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: a pool drops its source only when no lease or copy holds any of its memory.
        if let Err(error) = unsafe { self.registration.undo() } {
            tracing::warn!(%error, "could not unpin the pool's region, so it leaks");
            mem::forget(Arc::clone(&self.owner));
        }
    }
}
