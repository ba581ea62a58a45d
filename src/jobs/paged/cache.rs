//! The handles of a cache and of its pages.

use std::{fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtrMut};

use super::{Layers, layers::write_all};
use crate::base::error::{Error, Result};
use crate::cuda;

/// Device memory of one buffer for each layer, divided into pages. Clones share one cache.
///
/// Page `i` is elements `i * page_len..(i + 1) * page_len` of every layer; for other layouts, see
/// [`from_planes`](Self::from_planes). Each use of a page waits,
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
                    "layer {other} has {} elements, but layer 0 has {len}; use \
                     `from_planes` for layers that differ",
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

    /// As [`new`](Self::new), for buffers that differ in length, or that hold several planes.
    ///
    /// Each buffer comes with its number of planes, which divide it equally, and each plane has `pages`
    /// pages. Keys and values of the shape `[2, pages, ..]` are two planes. Every plane counts as a layer,
    /// in order. For elements of several types, such as FP8 data and its scales, make a cache of bytes.
    ///
    /// ```no_run
    /// # let stream = pinpool::context(0)?.new_stream()?;
    /// let keys_and_values = stream.alloc_zeros::<u8>(2 * 1000 * 16_384)?;
    /// let scales = stream.alloc_zeros::<u8>(1000 * 512)?;
    /// let cache = pinpool::PagedCache::from_planes(vec![(keys_and_values, 2), (scales, 1)], 1000, &stream)?;
    /// assert_eq!((cache.layer_count(), cache.host_len()), (3, 2 * 16_384 + 512));
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), if a buffer does not divide into that many planes and pages.
    pub fn from_planes<D: DevicePtrMut<T> + Send + Sync + 'static>(
        mut buffers: Vec<(D, usize)>,
        pages: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<PagedCache<T>> {
        let mut build = || {
            let count = u32::try_from(pages).ok().filter(|_| !buffers.is_empty()).ok_or_else(|| {
                let count = buffers.len();
                Error::invalid(format!("{count} buffers of {pages} pages make no cache; give one buffer or more, of fewer than 2^32 pages"))
            })?;
            let (addresses, mut layers) =
                (write_all(buffers.iter_mut().map(|(buffer, _)| buffer), stream)?, Vec::new());
            for (position, (&(ref buffer, planes), address)) in
                buffers.iter().zip(addresses).enumerate()
            {
                let (len, parts) = (buffer.len(), planes.saturating_mul(pages));
                if buffer.num_bytes() == 0 || !len.is_multiple_of(parts) {
                    return Err(Error::invalid(format!(
                        "buffer {position} has {len} elements, which do not make {planes} planes of {pages} pages"
                    )));
                }
                let page_bytes = buffer.num_bytes() / parts;
                layers.extend(
                    (address..)
                        .step_by(pages * page_bytes)
                        .take(planes)
                        .map(|plane| (plane, page_bytes)),
                );
            }
            Layers::of_pages(layers, count, stream)
        };
        match build() {
            Ok(mut cache) => {
                cache.own(buffers.into_iter().map(|(buffer, _)| buffer).collect());
                Ok(PagedCache { layers: Arc::new(cache), element: PhantomData })
            }
            Err(error) => Err(error.with_buffer(buffers)),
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
        self.layers.host_bytes() / size_of::<T>()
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
