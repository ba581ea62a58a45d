//! Recording a graph.

use std::{fmt, mem, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DeviceSlice};

use super::{DeviceKey, Graph, HostKey, keys::Buffers};
use crate::base::error::{Error, Result};
use crate::cuda::{
    self, Direction, Event, Rows, StreamId,
    flight::HostBuffer,
    order::{Recording, Submission},
};
use crate::heap::central::Wait;
use crate::jobs::paged::PagedCache;
use crate::pools::{
    device::{DeviceLease, DevicePool},
    host::Lease,
};

/// A stream that is recording a [`Graph`], and the memory that the graph will own.
///
/// Give it leases, and it gives back keys. Record copies between those, and launch kernels on the
/// stream with their [views](Self::view). Nothing runs until the graph is launched. Dropping this
/// abandons the capture: the leases go back to their pools, and the stream is usable again.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, device) = (pinpool::Pool::new(&ctx)?, pinpool::DevicePool::new(&ctx)?);
/// # let stream = ctx.new_stream()?;
/// let mut capture = pinpool::Capture::begin(&stream)?;
/// let (input, output) = (capture.host(pool.lease::<u32>(8)?)?, capture.host(pool.lease(8)?)?);
/// let scratch = capture.lease::<u32>(&device, 8)?;
/// capture.upload(input, scratch)?;
/// // Launch kernels on `stream` here.
/// capture.download(scratch, output)?;
///
/// let mut graph = capture.finish()?;
/// for step in 0..100 {
///     graph.host_mut(input)?.fill(step);
///     graph = graph.launch(&stream, [])?.wait()?;
///     assert_eq!(graph.host(output)?, [step; 8]);
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
///
/// # Other memory
///
/// **The graph keeps only the memory that moved into the capture.** cudarc records its own calls on
/// the stream whatever they name, and the pool cannot see that. So give them only views from here: a
/// `Vec`, a `CudaSlice` or a lease from outside is used by every launch, in no order with its other
/// uses, and even after it has been dropped. While cudarc is tracking events, a `CudaSlice` also
/// ruins the capture. For a kernel's weights, take their address beforehand and keep them alive.
///
/// Do not end the capture through cudarc. The buffers then leak, since that graph may name them.
pub struct Capture<'a> {
    pub(super) capture: Recording<'a>,
    pub(super) buffers: Buffers,
    /// The stream's identity, which cannot be asked for while it captures.
    home: StreamId,
    /// Follows the stream's work from before the capture. `None` once the capture has been ended.
    earlier_work: Option<Event>,
}

impl<'a> Capture<'a> {
    /// Starts to capture `stream`. Other threads and other streams go on as they were.
    ///
    /// # Errors
    ///
    /// [`Error::Capturing`] if it already is, and [`Error::Unsupported`] for the legacy default
    /// stream, which CUDA cannot capture.
    pub fn begin(stream: &'a Arc<CudaStream>) -> Result<Capture<'a>> {
        let (submission, event) = (Submission::open(stream)?, Event::new(stream.context())?);
        event.get().record(stream, &submission.scope)?;
        let (capture, buffers) = (Recording::begin(stream)?, Buffers::default());
        Ok(Capture { capture, buffers, home: submission.id, earlier_work: Some(event) })
    }

    /// Moves a host lease into the graph, as an input or an output.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for a lease of an unpinned pool, which is then
    /// [in the error](Error::take_buffer).
    pub fn host<T: Pod>(&mut self, lease: Lease<T>) -> Result<HostKey<T>> {
        let admitted = match lease.is_unpinned() {
            true => Err(Error::unsupported(
                "a graph needs pinned memory; `build` the pool on a context",
            )),
            false => lease.admit(self.capture.stream.context()),
        };
        match admitted {
            Ok(()) => self.buffers.add_host(lease),
            Err(error) => Err(error.with_buffer(lease)),
        }
    }

    /// Moves a device lease into the graph, with its contents. The first launch follows its earlier uses.
    ///
    /// # Errors
    ///
    /// [`Error::WrongContext`], with the lease [in it](Error::take_buffer).
    pub fn device<T: Pod>(&mut self, lease: DeviceLease<T>) -> Result<DeviceKey<T>> {
        match cuda::same_context(lease.stream().context(), self.capture.stream) {
            Ok(()) => Ok(self.buffers.add_device(lease)),
            Err(error) => Err(error.with_buffer(lease)),
        }
    }

    /// Leases scratch memory for the graph, as [`DevicePool::lease`] does. It is not cleared, and
    /// keeps its contents from one launch to the next.
    pub fn lease<T: Pod>(&mut self, pool: &DevicePool, len: usize) -> Result<DeviceKey<T>> {
        let lease = pool.lease_for(self.home, len, self.capture.stream, Wait::ForCopies)?;
        Ok(self.buffers.add_device(lease))
    }

    /// The address of each layer of a cache, which the graph then keeps alive. This orders nothing:
    /// each [launch](Graph::launch) names the pages that it uses.
    ///
    /// # Errors
    ///
    /// [`Error::WrongContext`].
    pub fn layers<T: Pod>(&mut self, cache: &PagedCache<T>) -> Result<Vec<u64>> {
        cuda::same_context(cache.layers.stream.context(), self.capture.stream)?;
        self.buffers.caches.push(Arc::clone(&cache.layers));
        Ok(cache.layers.addresses.clone())
    }

    /// Records a copy of all of `src` to the start of `dst`.
    ///
    /// # Errors
    ///
    /// [`Error::TooShort`], or [`Error::Invalid`] for a key of another graph. The capture is intact.
    pub fn upload<T: Pod>(&self, src: HostKey<T>, dst: DeviceKey<T>) -> Result<()> {
        self.transfer(Direction::Up, src, dst)
    }

    /// Records a copy that fills all of `dst` from the start of `src`. Its errors are those of
    /// [`upload`](Self::upload).
    pub fn download<T: Pod>(&self, src: DeviceKey<T>, dst: HostKey<T>) -> Result<()> {
        self.transfer(Direction::Down, dst, src)
    }

    /// Records setting every byte of `dst` to `byte`.
    pub fn fill_bytes<T: Pod>(&self, dst: DeviceKey<T>, byte: u8) -> Result<()> {
        let (address, bytes) = (self.buffers.device_address(dst)?, dst.len() * size_of::<T>());
        // SAFETY: the graph owns the range.
        unsafe { self.capture.fill(address, byte, bytes) }
    }

    /// Records a copy of all of `src` to the start of `dst`. Its errors are those of
    /// [`upload`](Self::upload), and [`Error::Invalid`] if the two overlap.
    pub fn copy<T: Pod>(&self, src: DeviceKey<T>, dst: DeviceKey<T>) -> Result<()> {
        let (from, to) = (self.buffers.device_address(src)?, self.buffers.device_address(dst)?);
        Error::check_len("destination", dst.len(), src.len())?;
        let bytes = src.len() * size_of::<T>();
        if from.abs_diff(to) < bytes as u64 {
            return Err(Error::invalid(
                "the two sides of a copy overlap; go through scratch memory",
            ));
        }
        // SAFETY: the graph owns both ranges.
        unsafe { self.capture.copy(to, from, bytes) }
    }

    /// Ends the capture, and makes the graph. The driver sometimes waits for other work on the GPU
    /// in order to do that, so make graphs at startup.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if some call ruined the capture. The leases go back to their pools, and the
    /// stream is usable again.
    pub fn finish(mut self) -> Result<Graph> {
        self.capture.check_not_taken()?;
        let executable = self.capture.finish();
        let earlier_work = self.earlier_work.take();
        Ok(Graph::new(executable?, mem::take(&mut self.buffers), earlier_work))
    }

    fn transfer<T: Pod>(
        &self,
        direction: Direction,
        host: HostKey<T>,
        device: DeviceKey<T>,
    ) -> Result<()> {
        let ((buffer, bytes), address) =
            (self.buffers.find(host.0)?, self.buffers.device_address(device)?);
        Error::check_len("device buffer", device.len(), host.len())?;
        let lease = &self.buffers.host[buffer];
        let rows = Rows::one(lease.extent().0 + bytes.start, address, bytes.len());
        // SAFETY: the graph owns both ranges, and the length was checked.
        unsafe { self.capture.transfer(direction, Rows { managed: lease.is_managed(), ..rows }) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.earlier_work.is_none() {
            return;
        }
        match self.capture.check_not_taken() {
            Ok(()) => self.capture.discard(),
            // A graph that is not ours may name the buffers, and be launched at any time.
            Err(_) => mem::forget(mem::take(&mut self.buffers)),
        }
    }
}

impl fmt::Debug for Capture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}
