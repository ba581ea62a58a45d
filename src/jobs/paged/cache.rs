//! The handles of a cache and of its pages.

use std::{fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtrMut};

use super::{Layers, layers::write_all};
use crate::base::error::{Error, Result};
use crate::cuda;

/// Device memory of one buffer for each layer, divided into pages. Clones share one cache.
///
/// Page `i` is elements `i * page_len..(i + 1) * page_len` of every layer. Each use of a page waits,
/// on the device, for earlier conflicting uses of that page alone. The layers are dropped when the
/// last handle, page, flight and graph are gone. The host does not wait for that, unless the cache's
/// stream or a layer's is capturing just then. Avoid that: dropping a `CudaSlice` ruins a capture.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let layers = (0..64).map(|_| stream.alloc_zeros::<u16>(1000 * 4096)).collect::<Result<_, _>>()?;
/// let cache = pinpool::PagedCache::new(layers, 4096, &stream)?;
///
/// let pages = cache.take_pages(32).expect("all 1,000 are free");
/// let lease = pool.lease(32 * cache.host_len())?;
/// let (pages, leases) = cache.offload(pages, vec![lease], &stream)?.wait()?.into_parts();
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct PagedCache<T: Pod> {
    pub(crate) layers: Arc<Layers>,
    element: PhantomData<fn() -> T>,
}

/// The one handle of a page of a [`PagedCache`], across all its layers.
///
/// Dropping it frees the page at once. The page's next owner still follows all its queued work.
/// A page is not cleared: it holds an earlier owner's data.
///
/// ```
/// fn block_table(sequence: &[pinpool::Page<u16>]) -> Vec<u32> {
///     sequence.iter().map(pinpool::Page::index).collect()
/// }
/// ```
pub struct Page<T: Pod> {
    layers: Arc<Layers>,
    index: u32,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> PagedCache<T> {
    /// Takes over one buffer for each layer, such as [`DeviceLease`](crate::DeviceLease)s or
    /// `CudaSlice`s. A page has `page_len` elements in each. All pages are free, and their first
    /// uses follow the buffers' earlier ones. If this context has no pool yet, this loads the
    /// [copy kernel](crate::Builder::copy_kernel).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the layers are all the same whole number of pages long,
    /// [`Error::WrongContext`] or [`Error::Capturing`]. `layers` is then
    /// [in the error](Error::take_buffer).
    pub fn new<D: DevicePtrMut<T> + Send + Sync + 'static>(
        mut layers: Vec<D>,
        page_len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<PagedCache<T>> {
        let len = layers.first().map_or(0, D::len);
        let mut build = || {
            if let Some(other) = layers.iter().position(|layer| layer.len() != len) {
                return Err(Error::invalid(format!(
                    "layer {other} has {} elements, but layer 0 has {len}; give each length a cache \
                     of its own",
                    layers[other].len()
                )));
            }
            Layers::new::<T>(write_all(&mut layers, stream)?, len, page_len, stream)
        };
        match build() {
            Ok(mut cache) => {
                cache.own(layers);
                Ok(PagedCache { layers: Arc::new(cache), element: PhantomData })
            }
            Err(error) => Err(error.with_buffer(layers)),
        }
    }

    /// As [`new`](Self::new), over memory that the caller keeps. The first uses of pages follow all
    /// that is queued on `stream` now. When the last handle, page, flight and graph are gone,
    /// `stream` is made to wait for all their work.
    ///
    /// # Safety
    ///
    /// Each address is of `layer_len` elements of device memory in the stream's context, and no two
    /// overlap. The memory stays valid, and is used only through this cache, until that work has ended.
    pub unsafe fn from_raw_parts(
        addresses: &[u64],
        layer_len: usize,
        page_len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<PagedCache<T>> {
        let layers = Layers::new::<T>(addresses.to_vec(), layer_len, page_len, stream)?;
        Ok(PagedCache { layers: Arc::new(layers), element: PhantomData })
    }

    /// Takes this many free pages, or none if there are fewer.
    pub fn take_pages(&self, count: usize) -> Option<Vec<Page<T>>> {
        cuda::check_process().ok()?;
        let free = &mut self.layers.state.lock().free;
        let page = |index| Page { layers: Arc::clone(&self.layers), index, element: PhantomData };
        (count <= free.len()).then(|| free.drain(..count).map(page).collect())
    }

    /// How many pages are free.
    pub fn free_pages(&self) -> usize {
        cuda::check_process().map_or(0, |()| self.layers.state.lock().free.len())
    }

    /// How many layers there are.
    pub fn layer_count(&self) -> usize {
        self.layers.addresses.len()
    }

    /// How many elements one page takes in a host lease: its part of layer 0, then of layer 1, and so on.
    pub fn host_len(&self) -> usize {
        self.layers.page_bytes / size_of::<T>() * self.layer_count()
    }

    /// Fails unless `page`, the one at this position in a call, is of this cache.
    pub(super) fn check_own(&self, position: usize, page: &Page<T>) -> Result<()> {
        match Arc::ptr_eq(&page.layers, &self.layers) {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "the page at position {position} is of another cache; pass it to that one"
            ))),
        }
    }
}

impl<T: Pod> Page<T> {
    /// The page's number, for a kernel's block table.
    pub fn index(&self) -> u32 {
        self.index
    }
}

impl<T: Pod> Drop for Page<T> {
    fn drop(&mut self) {
        if cuda::check_process().is_ok() {
            let mut state = self.layers.state.lock();
            if state.pages[self.index as usize].unrecorded == 0 {
                state.free.push_back(self.index);
            }
        }
    }
}

impl<T: Pod> Clone for PagedCache<T> {
    fn clone(&self) -> Self {
        PagedCache { layers: Arc::clone(&self.layers), element: PhantomData }
    }
}

impl<T: Pod> fmt::Debug for PagedCache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("PagedCache");
        f.field("layers", &self.layer_count()).field("host_len", &self.host_len()).finish()
    }
}

impl<T: Pod> fmt::Debug for Page<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Page({})", self.index)
    }
}
