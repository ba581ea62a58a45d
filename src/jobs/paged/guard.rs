//! Giving kernels the layers' addresses, for some pages on one stream.

#![forbid(unsafe_code)]

use std::{fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::CudaStream;

use super::{
    Layers, Page, PagedCache,
    order::{PageFence, Waits},
};
use crate::base::error::{Error, Result};
use crate::cuda::{
    self,
    order::{Access, Submission},
};

/// The use of some pages by kernels on one stream, from [`PagedCache::read_on`] or
/// [`write_on`](PagedCache::write_on).
///
/// Making it has the stream wait for earlier conflicting work on those pages, and dropping it records
/// the use. So launch on the stream that it names, touch only its pages, and drop it after the launch,
/// before the stream begins any capture. The pages of a guard that is forgotten are never reused.
///
/// ```no_run
/// # use pinpool::{Page, PagedCache, cudarc::driver::*};
/// # fn step(
/// #     cache: &PagedCache<u16>, pages: &mut [Page<u16>], attention: &CudaFunction,
/// #     config: LaunchConfig, stream: &std::sync::Arc<CudaStream>,
/// # ) -> pinpool::Result<()> {
/// let guard = cache.write_on(pages, stream)?;
/// let table = stream.clone_htod(guard.indices())?;
/// for layer in 0..cache.layer_count() {
///     let address = guard.layer(layer)?;
///     // SAFETY: the arguments are those that the kernel declares.
///     unsafe { stream.launch_builder(attention).arg(&address).arg(&table).launch(config) }?;
/// }
/// # Ok(()) }
/// ```
#[must_use = "the use is recorded when this drops, so keep it until the kernels are launched"]
pub struct PageGuard<'a> {
    layers: &'a Layers,
    indices: Vec<u32>,
    access: Access,
    /// For a restore by layer that is under way, the fence that follows each layer.
    arrivals: &'a [PageFence],
    stream: &'a Arc<CudaStream>,
    /// On another thread, the per-thread stream would be another stream.
    same_thread: PhantomData<*const ()>,
}

impl<T: Pod> PagedCache<T> {
    /// A guard for kernels that only read these pages, and are launched on `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a page of another cache, [`Error::WrongContext`], or
    /// [`Error::Capturing`]. In a graph, name the pages at each [launch](crate::Graph::launch).
    pub fn read_on<'a>(
        &'a self,
        pages: impl IntoIterator<Item = &'a Page<T>>,
        stream: &'a Arc<CudaStream>,
    ) -> Result<PageGuard<'a>> {
        PageGuard::new(&self.layers, self.indices(pages)?, Access::Read, &[], stream)
    }

    /// As [`read_on`](Self::read_on), for kernels that also write.
    pub fn write_on<'a>(
        &'a self,
        pages: impl IntoIterator<Item = &'a mut Page<T>>,
        stream: &'a Arc<CudaStream>,
    ) -> Result<PageGuard<'a>> {
        let indices = self.indices(pages.into_iter().map(|page| &*page))?;
        PageGuard::new(&self.layers, indices, Access::Write, &[], stream)
    }

    fn indices<'a>(&self, pages: impl IntoIterator<Item = &'a Page<T>>) -> Result<Vec<u32>> {
        let index = |(position, page)| self.check_own(position, page).map(|()| Page::index(page));
        pages.into_iter().enumerate().map(index).collect()
    }
}

impl<'a> PageGuard<'a> {
    /// With `arrivals`, the stream waits for each layer only when it is asked for.
    pub(super) fn new(
        layers: &'a Layers,
        indices: Vec<u32>,
        access: Access,
        arrivals: &'a [PageFence],
        stream: &'a Arc<CudaStream>,
    ) -> Result<PageGuard<'a>> {
        let submission = Submission::open(stream)?;
        cuda::same_context(layers.stream.context(), stream)?;
        let (mut waits, state) = (Waits::new(Some(submission.id)), layers.state.lock());
        waits.except = arrivals.last();
        for &index in &indices {
            state.pages[index as usize].check(index, access)?;
            waits.add(&state.pages[index as usize], access);
        }
        // Queuing on a full stream blocks, so unlock first, or work on other pages would block too.
        drop(state);
        waits.hold_back(&submission)?;
        let mut state = layers.state.lock();
        indices.iter().for_each(|&index| state.pages[index as usize].begin(access));
        Ok(PageGuard { layers, indices, access, arrivals, stream, same_thread: PhantomData })
    }

    /// The address of a layer's first element, which is that of page 0.
    ///
    /// During a [restore by layer](PagedCache::restore_by_layer), this makes the stream wait for
    /// that layer. So ask for each just before the kernels that need it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such layer.
    pub fn layer(&self, layer: usize) -> Result<u64> {
        let address = self.layers.addresses.get(layer).ok_or_else(|| {
            let count = self.layers.addresses.len();
            Error::invalid(format!("there is no layer {layer} in a cache of {count}"))
        })?;
        if let Some(arrival) = self.arrivals.get(layer) {
            arrival.event().get().hold_back(self.stream, &Submission::open(self.stream)?.scope)?;
        }
        Ok(*address)
    }

    /// The [index](Page::index) of each page, in the order given.
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// Readies all layers for a graph that is about to be launched on `stream`.
    pub(crate) fn cover_launch(&self, stream: &CudaStream) -> Result<()> {
        cuda::same_context(self.stream.context(), stream)?;
        if self.stream.cu_stream() != stream.cu_stream() {
            return Err(Error::invalid("a guard of pages names another stream than the launch"));
        }
        self.layer(self.layers.addresses.len() - 1).map(drop)
    }
}

impl Drop for PageGuard<'_> {
    fn drop(&mut self) {
        let fence = match Submission::open(self.stream)
            .and_then(|work| Ok(PageFence::record(&work, &self.layers.events)?))
        {
            Ok(fence) => fence,
            Err(Error::Forked { .. }) => return,
            // The use stays unrecorded, so the pages are never copied or reused.
            Err(error) => return tracing::error!(%error, "cannot record a use of pages"),
        };
        let mut state = self.layers.state.lock();
        for &index in &self.indices {
            let uses = &mut state.pages[index as usize];
            match self.access {
                Access::Write if self.arrivals.is_empty() => uses.replace(&fence),
                access => uses.add(access, &fence),
            }
            uses.unrecorded -= 1;
            // No guard is made while a write is unrecorded, so any such write was this one.
            uses.has_unrecorded_write = false;
        }
    }
}

impl fmt::Debug for PageGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageGuard")
            .field("access", &self.access)
            .field("pages", &self.indices)
            .finish()
    }
}
