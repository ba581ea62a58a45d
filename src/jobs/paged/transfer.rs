//! Moving pages to and from host leases.

use std::{fmt, ops::Range, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream};

use super::{
    Layers, Page, PageGuard, PagedCache,
    order::{PageFence, PageUses, Waits},
};
use crate::base::error::{Error, Result};
use crate::cuda::{
    self, Direction, Event, Fault,
    flight::{self, HostBuffer, InFlight, Owned, Scatter},
    order::{Access, Marker, Submission},
};
use crate::pools::host::Lease;

/// The pages and leases of one offload or restore. Its [`InFlight`] gives it back when the copy ends,
/// and so does the error of a call that was refused.
///
/// ```no_run
/// # use pinpool::*;
/// # fn f(cache: &PagedCache<u16>, pages: Vec<Page<u16>>, leases: Vec<Lease<u16>>) -> Result<()> {
/// # let stream = context(0)?.new_stream()?;
/// let (pages, leases) = match cache.restore(pages, leases, &stream) {
///     Ok(copy) => copy.wait()?.into_parts(),
///     Err(mut error) => error.take_buffer::<Transfer<u16>>().ok_or(error)?.into_parts(),
/// };
/// # Ok(()) }
/// ```
pub struct Transfer<T: Pod> {
    pages: Vec<Page<T>>,
    leases: Vec<Lease<T>>,
    layers: Arc<Layers>,
    /// For a restore by layer, the fence that follows each.
    arrivals: Vec<PageFence>,
}

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Offload,
    Restore,
    RestoreByLayer,
}

impl<T: Pod> PagedCache<T> {
    /// Queues one copy of all these pages to the host. They fill the leases in order, so each lease
    /// is a whole number of [`host_len`](Self::host_len)s, and there is one of those for each page.
    ///
    /// Dropping the flight gives up both: the pages are free at once, and the leases when the copy ends.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a page of another cache or a lease of the wrong length,
    /// [`Error::WrongContext`] or [`Error::Capturing`], before anything is queued. The [`Transfer`]
    /// is then [in the error](Error::take_buffer). A page cannot be named twice, since it has one handle.
    pub fn offload(
        &self,
        pages: Vec<Page<T>>,
        leases: Vec<Lease<T>>,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Transfer<T>>> {
        self.transfer(Job::Offload, pages, leases, stream)
    }

    /// As [`offload`](Self::offload), the other way. The pages need not be those that were offloaded.
    pub fn restore(
        &self,
        pages: Vec<Page<T>>,
        leases: Vec<Lease<T>>,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Transfer<T>>> {
        self.transfer(Job::Restore, pages, leases, stream)
    }

    /// As [`restore`](Self::restore), one layer after another. Through [`InFlight::write_on`], a
    /// kernel can start on layer 0 while layer 1 is on its way. Each layer costs a launch of its own.
    pub fn restore_by_layer(
        &self,
        pages: Vec<Page<T>>,
        leases: Vec<Lease<T>>,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Transfer<T>>> {
        self.transfer(Job::RestoreByLayer, pages, leases, stream)
    }

    fn transfer(
        &self,
        job: Job,
        pages: Vec<Page<T>>,
        leases: Vec<Lease<T>>,
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Transfer<T>>> {
        let direction = if job == Job::Offload { Direction::Down } else { Direction::Up };
        let transfer =
            Transfer { pages, leases, layers: Arc::clone(&self.layers), arrivals: Vec::new() };
        flight::launch(transfer, stream, |launch| {
            let (transfer, submission, queued) = launch.parts();
            cuda::same_context(self.layers.stream.context(), stream)?;
            self.check(transfer)?;
            transfer.follow_earlier_work(submission)?;
            let all = 0..self.layer_count();
            if job != Job::RestoreByLayer {
                return transfer.queue(direction, all, submission, queued);
            }
            for layer in all {
                transfer.queue(direction, layer..layer + 1, submission, queued)?;
                transfer.arrivals.push(PageFence::record(submission, &self.layers.events)?);
            }
            Ok(())
        })
    }

    fn check(&self, Transfer { pages, leases, .. }: &Transfer<T>) -> Result<()> {
        pages.iter().enumerate().try_for_each(|(position, page)| self.check_own(position, page))?;
        let each = self.host_len();
        if let Some(odd) =
            leases.iter().position(|lease| lease.is_empty() || lease.len() % each != 0)
        {
            return Err(Error::invalid(format!(
                "lease {odd} has {} elements, but a page takes {each}; lease one page or more, whole",
                leases[odd].len()
            )));
        }
        let room: usize = leases.iter().map(|lease| lease.len() / each).sum();
        if room != pages.len() {
            return Err(Error::invalid(format!(
                "the leases have room for {room} pages of {each} elements, but {} were named",
                pages.len()
            )));
        }
        Ok(())
    }
}

impl<T: Pod> Transfer<T> {
    /// The pages and the leases, in the order given.
    pub fn into_parts(self) -> (Vec<Page<T>>, Vec<Lease<T>>) {
        (self.pages, self.leases)
    }

    fn for_each_page(&self, mut visit: impl FnMut(&mut PageUses)) {
        let mut state = self.layers.state.lock();
        self.pages.iter().for_each(|page| visit(&mut state.pages[page.index() as usize]));
    }

    /// An offload waits for readers too, so that its fence can stand for all work on its pages.
    fn follow_earlier_work(&self, submission: &Submission<'_>) -> Result<()> {
        let (mut waits, state) = (Waits::new(Some(submission.id)), self.layers.state.lock());
        for index in self.pages.iter().map(Page::index) {
            state.pages[index as usize].check(index, Access::Write)?;
            waits.add(&state.pages[index as usize], Access::Write);
        }
        drop(state);
        Ok(waits.hold_back(submission)?)
    }

    /// Queues the copy of these layers of every page. The lengths have been checked.
    fn queue(
        &self,
        direction: Direction,
        layers: Range<usize>,
        submission: &Submission<'_>,
        queued: &mut bool,
    ) -> Result<()> {
        let (addresses, starts) = (&self.layers.addresses, &self.layers.starts);
        let extent = |lease: &Lease<T>| lease.extent().0..lease.extent().0 + size_of_val(&**lease);
        let on_host = self.leases.iter().flat_map(|lease| {
            // Some of a page's layers never reach to the next lease.
            let may_not_join = layers.len() == addresses.len() && lease.starts_chunk();
            let hosts = extent(lease).step_by(self.layers.host_bytes()).enumerate();
            hosts.map(move |(position, host)| (host, position == 0 && may_not_join))
        });
        // In the host's order, so that neighbouring leases cross the link as one copy.
        let mut pages = Vec::from_iter(on_host.zip(self.pages.iter().map(Page::index)));
        pages.sort_unstable();
        // A pool has tables only if kernels see its memory at the host's own addresses.
        let all_allow = || self.leases.iter().all(|lease| lease.tables().is_some());
        let kernel = || Some((self.leases.first()?.tables().filter(|_| all_allow())?, 0));
        let managed =
            Vec::from_iter(self.leases.iter().filter(|lease| lease.is_managed()).map(extent));
        let is_managed = |host| managed.iter().any(|lease| lease.contains(&host));
        let tables = flight::head_start(&pages, layers.len()).map(|pages| {
            let mut scatter = Scatter::new(direction, pages.len() * layers.len());
            for &((host, starts_chunk), page) in pages {
                if starts_chunk {
                    scatter.end_run();
                }
                for layer in layers.clone() {
                    let bytes = starts[layer + 1] - starts[layer];
                    let device = addresses[layer] + u64::from(page) * bytes as u64;
                    scatter.push(host + starts[layer], device, bytes, false);
                }
            }
            // SAFETY: each range is within a lease and a layer, and no page or lease is named twice.
            // The flight owns the leases, and the pages' fences keep later work and the cache's end
            // behind it.
            unsafe { scatter.queue(kernel, is_managed, submission, queued) }
        });
        tables.collect::<Result<Vec<_>>>().map(drop)
    }
}

impl<T: Pod> InFlight<Transfer<T>> {
    /// A guard for kernels on `stream` that use this transfer's pages after it, with no wait on the
    /// host. After [`restore_by_layer`](PagedCache::restore_by_layer), the stream waits for each layer
    /// only when [`PageGuard::layer`] is asked for it.
    ///
    /// # Errors
    ///
    /// As for [`PagedCache::read_on`].
    pub fn write_on<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<PageGuard<'a>> {
        let Transfer { pages, layers, arrivals, .. } = self.owned()?;
        PageGuard::new(
            layers,
            pages.iter().map(Page::index).collect(),
            Access::Write,
            arrivals,
            stream,
        )
    }
}

impl<T: Pod> Owned for Transfer<T> {
    fn elements(&self) -> usize {
        self.leases.iter().map(Lease::elements).sum()
    }

    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        self.leases.iter().try_for_each(|lease| lease.admit(context))?;
        Ok(self.layers.events.take(context)?)
    }

    fn work_queued(&self) {
        self.leases.iter().for_each(Lease::work_queued);
    }

    fn work_marked(&self, marker: &Marker) {
        // A restore by layer reuses its last layer's fence, which guards know to skip when they
        // wait layer by layer. One that failed half way has no such fence, and uses the marker.
        let last_layer = self.arrivals.get(self.layers.addresses.len() - 1).cloned();
        let fence = last_layer.unwrap_or_else(|| PageFence::of(marker, &self.layers.events));
        self.for_each_page(|uses| uses.replace(&fence));
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.leases.iter().for_each(|lease| lease.work_ended(Arc::clone(&event)));
        // compute-sanitizer learns that the copy has ended from a wait, but not from a query.
        _ = event.get().synchronize();
        self.for_each_page(|uses| uses.forget(&event));
        self.layers.events.give([event]);
    }

    fn abandon(self, marker: Marker) {
        self.leases.into_iter().for_each(|lease| lease.abandon(marker.share()));
    }

    fn lose(self, fault: Fault) {
        self.for_each_page(|uses| uses.begin(Access::Write));
        self.leases.into_iter().for_each(|lease| lease.lose(fault));
    }
}

impl<T: Pod> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("pages", &self.pages)
            .field("leases", &self.leases)
            .finish()
    }
}
