//! The memory behind a cache, from taking it over to letting it go.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, marker::PhantomData, mem, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtrMut};
use parking_lot::Mutex;

use super::order::{PageFence, PageUses, Waits};
use crate::base::error::{Error, Result};
use crate::cuda::{
    self, CopyKernel, RestoreContextOnDrop,
    order::{Access, Events, Marker, Submission},
};

/// A cache, with no element type. Its handles, pages and graphs all share it.
pub(crate) struct Layers {
    pub(crate) addresses: Vec<u64>,
    /// Where each layer's part of a page starts in a host lease, in bytes, and where the last ends.
    pub(super) starts: Vec<usize>,
    pub(super) state: Mutex<State>,
    pub(super) events: Arc<Events>,
    /// What the addresses point into, unless the caller keeps that.
    buffers: Option<Box<dyn Buffers>>,
    /// The stream that the cache was made on. When the cache drops, it is made to wait for all work
    /// on pages.
    pub(crate) stream: RestoreContextOnDrop<CudaStream>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) pages: Vec<PageUses>,
    /// Pages are taken from the front, so that one which is still being copied has time to finish.
    pub(super) free: VecDeque<u32>,
    /// Work that named no page, which only the cache's end waits for.
    others: PageUses,
}

trait Buffers: Send + Sync {
    /// Makes later uses of the buffers, and their freeing, follow all that is queued on `stream`.
    fn follow(&mut self, stream: &Arc<CudaStream>) -> Result<()>;
}

impl<T, D: DevicePtrMut<T> + Send + Sync> Buffers for (Vec<D>, PhantomData<fn() -> T>) {
    fn follow(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        write_all(&mut self.0, stream).map(drop)
    }
}

/// Orders `stream` as a writer of all the buffers, and gives their addresses.
pub(super) fn write_all<'a, T, D: DevicePtrMut<T> + 'a>(
    buffers: impl IntoIterator<Item = &'a mut D>,
    stream: &Arc<CudaStream>,
) -> Result<Vec<u64>> {
    let mut submission = Submission::open(stream)?;
    buffers.into_iter().map(|buffer| submission.write(buffer)).collect()
}

impl Layers {
    /// Layers of `len` elements of `T`, whose first uses follow all that is queued on `stream`.
    pub(super) fn new<T>(
        addresses: Vec<u64>,
        len: usize,
        page_len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<Layers> {
        let count = len.checked_div(page_len).filter(|_| len.is_multiple_of(page_len));
        let count = count.and_then(|count| u32::try_from(count).ok()).unwrap_or(0);
        if count == 0 || addresses.is_empty() || size_of::<T>() == 0 {
            return Err(Error::invalid(format!(
                "{} layers of {len} elements of {} bytes cannot be divided into pages of {page_len}; \
                 give one layer or more, each a whole number of pages",
                addresses.len(),
                size_of::<T>()
            )));
        }
        let layers = addresses.into_iter().map(|address| (address, page_len * size_of::<T>()));
        Layers::of_pages(layers.collect(), count, stream)
    }

    /// As [`Self::new`], given each layer's address and the bytes of one of its `count` pages.
    pub(super) fn of_pages(
        layers: Vec<(u64, usize)>,
        count: u32,
        stream: &Arc<CudaStream>,
    ) -> Result<Layers> {
        let (mut addresses, mut starts) = (Vec::new(), vec![0]);
        for (address, page_bytes) in layers {
            starts.push(starts[addresses.len()] + page_bytes);
            addresses.push(address);
        }
        let (submission, events) = (Submission::open(stream)?, Arc::default());
        _ = CopyKernel::load(stream.context());
        let made = PageFence::record(&submission, &events)?;
        let mut state = State { free: (0..count).collect(), ..State::default() };
        state.pages.resize_with(count as usize, PageUses::default);
        state.pages.iter_mut().for_each(|uses| uses.replace(&made));
        Ok(Layers {
            addresses,
            starts,
            state: Mutex::new(state),
            events,
            buffers: None,
            stream: RestoreContextOnDrop::new(stream),
        })
    }

    /// The bytes of one page in a host lease.
    pub(super) fn host_bytes(&self) -> usize {
        self.starts[self.addresses.len()]
    }

    pub(super) fn own<T: 'static>(
        &mut self,
        buffers: Vec<impl DevicePtrMut<T> + Send + Sync + 'static>,
    ) {
        self.buffers = Some(Box::new((buffers, PhantomData::<fn() -> T>)));
    }

    /// Keeps the memory until `marker`, for work that may have used it without naming a page.
    pub(crate) fn outlast(&self, marker: &Marker) {
        self.state.lock().others.add(Access::Write, &PageFence::of(marker, &self.events));
    }

    /// Never frees the memory, since some work on it has no known end.
    pub(crate) fn lose(&self) {
        self.state.lock().others.begin(Access::Write);
    }

    /// Makes the freeing of the buffers follow all work on pages.
    fn end(&mut self) -> Result<()> {
        cuda::check_process()?;
        let state = self.state.get_mut();
        let all = || state.pages.iter().chain([&state.others]);
        if all().any(|uses| uses.unrecorded > 0) {
            return Err(Error::invalid("a use of its pages has no known end"));
        }
        let waits = |stream| {
            let mut waits = Waits::new(stream);
            all().for_each(|uses| waits.add(uses, Access::Write));
            waits
        };
        // An error that is parked in the context is someone else's, and must not stop this.
        let parked = self.stream.context().check_err();
        let ordered = Submission::open(&*self.stream).and_then(|submission| {
            waits(Some(submission.id)).hold_back(&submission)?;
            self.buffers.as_mut().map_or(Ok(()), |buffers| buffers.follow(&self.stream))
        });
        // A capturing stream cannot wait for an event from outside its graph, so then the host does.
        let ended = ordered.or_else(|_| Ok(waits(None).block()?));
        if ended.is_ok() {
            self.buffers = None;
        }
        self.stream.context().record_err(parked);
        ended
    }
}

impl Drop for Layers {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            if !matches!(error, Error::Forked { .. }) {
                tracing::error!(%error, "a paged cache's memory leaks");
            }
            mem::forget(self.buffers.take());
        }
    }
}
