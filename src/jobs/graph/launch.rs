//! A finished graph: reaching its buffers between launches, and launching it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream};

use super::{DeviceKey, HostKey, keys::Buffers};
use crate::base::error::Result;
use crate::cuda::{
    self, Event, Executable, Fault,
    flight::{self, InFlight, Owned},
    order::{Events, Fence, Marker},
};
use crate::jobs::paged::PageGuard;
use crate::pools::{
    device::{DeviceView, DeviceViewMut},
    host::Lease,
};

/// A CUDA graph with the memory that it uses, from [`Capture::finish`](crate::Capture::finish).
///
/// A launch takes it by value, so its buffers cannot be touched while it runs. Dropping it, or its
/// flight, gives them back to their pools with no wait on the host.
///
/// ```
/// # use pinpool::{Graph, HostKey, Page, PagedCache, Result, cudarc::driver::CudaStream};
/// async fn decode(
///     mut graph: Graph, token: HostKey<u32>,
///     cache: &PagedCache<u16>, pages: &mut [Page<u16>], stream: &std::sync::Arc<CudaStream>,
/// ) -> Result<Graph> {
///     graph.host_mut(token)?[0] = 42;
///     let step = graph.launch(stream, [cache.write_on(pages, stream)?])?;
///     step.await
/// }
/// ```
pub struct Graph {
    /// It is declared first so as to drop before the buffers.
    last_run: LastRun,
    executable: Executable,
    buffers: Buffers,
    /// For each device buffer, whether it may have been used outside the graph since the last launch.
    /// The others need no ordering, since a graph comes back only when its launch has ended.
    used_outside: Vec<AtomicBool>,
    /// Follows the captured stream's earlier work, until the first launch has waited for that.
    earlier_work: Option<Event>,
    events: Events,
}

/// The fence that follows the latest launch, in case nobody waits for that.
struct LastRun(Option<Result<Arc<Fence>, Fault>>);

impl Drop for LastRun {
    /// Queries the fence, because compute-sanitizer does not otherwise learn that the launch has
    /// ended.
    fn drop(&mut self) {
        if let (Some(Ok(fence)), Ok(())) = (&self.0, cuda::check_process()) {
            fence.is_done();
        }
    }
}

impl Graph {
    pub(super) fn new(
        executable: Executable,
        buffers: Buffers,
        earlier_work: Option<Event>,
    ) -> Graph {
        let used_outside = buffers.device.iter().map(|_| AtomicBool::new(true)).collect();
        Graph {
            executable,
            buffers,
            used_outside,
            earlier_work,
            last_run: LastRun(None),
            events: Events::default(),
        }
    }

    /// The elements of a host buffer, such as the last launch's output.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) for a key of another graph, here and in the next three.
    pub fn host<T: Pod>(&self, key: HostKey<T>) -> Result<&[T]> {
        let (buffer, bytes) = self.buffers.find(key.0)?;
        let bytes = &self.buffers.host[buffer][bytes];
        Ok(if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) })
    }

    /// The elements of a host buffer, such as the next launch's input.
    pub fn host_mut<T: Pod>(&mut self, key: HostKey<T>) -> Result<&mut [T]> {
        let (buffer, bytes) = self.buffers.find(key.0)?;
        let bytes = &mut self.buffers.host[buffer][bytes];
        Ok(if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) })
    }

    /// A device buffer, for reading on any stream. The next launch follows those reads.
    pub fn device<T: Pod>(&self, key: DeviceKey<T>) -> Result<DeviceView<'_, T>> {
        let (buffer, bytes) = self.buffers.find(key.0)?;
        self.used_outside[buffer].store(true, Relaxed);
        self.buffers.device[buffer].slice(bytes)?.cast()
    }

    /// A device buffer, for writing on any stream. The next launch follows those writes.
    pub fn device_mut<T: Pod>(&mut self, key: DeviceKey<T>) -> Result<DeviceViewMut<'_, T>> {
        let (buffer, bytes) = self.buffers.find(key.0)?;
        self.used_outside[buffer].store(true, Relaxed);
        self.buffers.device[buffer].slice_mut(bytes)?.cast()
    }

    /// Queues one run of the graph on `stream`, which need not be the one that was captured.
    ///
    /// `pages` are guards, made on this stream, for all the pages that this run uses. The run
    /// follows earlier work on those pages, and later work on them follows it. Other streams can
    /// wait for the whole run with [`InFlight::make_wait`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) for a guard of another stream,
    /// [`WrongContext`](crate::Error::WrongContext) or [`Capturing`](crate::Error::Capturing),
    /// before anything is queued. The graph is then [in the error](crate::Error::take_buffer).
    pub fn launch<'a>(
        self,
        stream: &Arc<CudaStream>,
        pages: impl IntoIterator<Item = PageGuard<'a>>,
    ) -> Result<InFlight<Graph>> {
        let guards = Vec::from_iter(pages);
        flight::launch(self, stream, |launch| {
            let (graph, submission, queued) = launch.parts();
            cuda::same_context(&graph.executable.context, stream)?;
            guards.iter().try_for_each(|guard| guard.cover_launch(stream))?;
            if let Some(event) = &graph.earlier_work {
                event.get().hold_back(stream, &submission.scope)?;
            }
            for (lease, used) in graph.buffers.device.iter_mut().zip(&graph.used_outside) {
                if used.load(Relaxed) {
                    drop(lease.write_on(stream)?);
                }
            }
            // SAFETY: the flight owns the graph and all its buffers. The stream now follows their
            // earlier uses, and `abandon` keeps their later ones behind the run.
            unsafe { graph.executable.launch(stream, &submission.scope)? };
            *queued = true;
            graph.used_outside.iter().for_each(|used| used.store(false, Relaxed));
            graph.earlier_work = None;
            graph.last_run.0 =
                graph.buffers.device.first().map(|lease| lease.fence_after(stream.into()));
            Ok(())
        })
    }
}

impl Owned for Graph {
    fn elements(&self) -> usize {
        self.buffers.host.iter().map(Lease::elements).sum()
    }

    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        Ok(self.events.take(context)?)
    }

    fn work_queued(&self) {
        self.buffers.host.iter().for_each(Lease::work_queued);
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.buffers.host.iter().for_each(|lease| lease.work_ended(Arc::clone(&event)));
        self.events.give([event]);
    }

    fn abandon(mut self, marker: Marker) {
        if let Some(fence) = self.last_run.0.take() {
            self.buffers.device.iter().for_each(|lease| lease.follow(fence.clone()));
        }
        self.buffers.caches.iter().for_each(|cache| cache.outlast(&marker));
        self.buffers.host.into_iter().for_each(|lease| lease.abandon(marker.share()));
    }

    fn lose(self, fault: Fault) {
        self.buffers.device.iter().for_each(|lease| lease.follow(Err(fault)));
        self.buffers.caches.iter().for_each(|cache| cache.lose());
        self.buffers.host.into_iter().for_each(|lease| lease.lose(fault));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Buffers { host, device, .. } = &self.buffers;
        f.debug_struct("Graph").field("host", host).field("device", device).finish()
    }
}
