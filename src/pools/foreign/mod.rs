//! Blocks for callers in other languages, who know them by address and streams by handle.

mod entry;
mod table;

use std::{
    collections::BTreeMap,
    fmt, mem,
    ops::{ControlFlow, Range},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::{CudaContext, sys::CUstream};
use entry::Entry;
use parking_lot::Mutex;
use table::{Held, Table};

use crate::base::{
    error::{Error, Result},
    lock::Lock,
    os::{
        children::{self, Moment},
        fork::{PerProcess, Process},
    },
    stats::Stats,
    wait,
};
use crate::cuda::{
    driver::{
        self, RestoreContextOnDrop, STREAM_PER_THREAD, Scope, StreamRef, StreamState,
        graph::GraphInCapture,
    },
    flight::WorkResult,
};
use crate::heap::central::Wait;
use crate::pools::{
    device::DevicePool,
    host::{Lease, Pool},
};

/// A free looks at the retired blocks at most this often, since there can be thousands of them.
const RECLAIM_EVERY: Duration = Duration::from_millis(10);
/// How long Ctrl-C may go unanswered.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// A table of blocks that are out as bare addresses, and that work on any streams may use. A block
/// that is freed goes back to its pool once all the work that was noted for it has ended.
/// Until then it is *retired* if a graph that uses it lives, or a child that was forked while it was out.
///
/// This is what bindings for other languages are built on. Nothing here stops a caller from touching
/// a block in flight. Dropping the table leaks the blocks that are still in it.
///
/// ```no_run
/// # let their_stream = std::ptr::null_mut();
/// let blocks = pinpool::RawBlocks::global();
/// let pool = pinpool::Pool::new(&blocks.context(0)?)?;
/// let address = blocks.lease_on_host(&pool, 4096, None)?;
/// // Someone queues a copy from the block on a stream of their own, and then:
/// // SAFETY: the stream is of device 0, and that copy is the block's only use.
/// unsafe {
///     blocks.note_use(address + 100, 0, their_stream)?;
///     blocks.free(address)?;
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct RawBlocks {
    blocks: Lock<Table>,
    retired: Mutex<Retired>,
    has_retired: AtomicBool,
    contexts: Mutex<BTreeMap<usize, RestoreContextOnDrop<CudaContext>>>,
    process: Process,
}

#[derive(Default)]
struct Retired {
    entries: Vec<Entry>,
    reclaimed_at: Option<Instant>,
}

impl RawBlocks {
    /// An empty table. It makes no driver call.
    pub fn new() -> RawBlocks {
        RawBlocks {
            blocks: Lock::default(),
            retired: Mutex::default(),
            has_retired: AtomicBool::new(false),
            contexts: Mutex::default(),
            process: Process::current(),
        }
    }

    /// This process's own table. A forked child gets a new one, since it can use no table that it inherited.
    #[inline]
    pub fn global() -> &'static RawBlocks {
        static TABLE: PerProcess<RawBlocks> = PerProcess::new();
        TABLE.get()
    }

    /// The primary context of a device, which the CUDA runtime uses too. Unlike
    /// [`context`](crate::context), it leaves the thread's context alone, and is opened only once.
    pub fn context(&self, device: usize) -> Result<Arc<CudaContext>> {
        self.process.check()?;
        driver::check_process()?;
        if let Some(context) = self.contexts.lock().get(&device) {
            return Ok(Arc::clone(context));
        }
        let opened = RestoreContextOnDrop::from(driver::keeping_current(|| {
            crate::cuda::driver::context(device)
        })?);
        Ok(Arc::clone(self.contexts.lock().entry(device).or_insert(opened)))
    }

    /// Takes over a host lease, and returns its address.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an empty lease, which has no address of its own.
    #[inline(always)]
    pub fn insert(&self, lease: Lease<u8>) -> Result<usize> {
        self.add(lease.as_ptr().expose_provenance(), lease.len(), Held::Unused(lease))
    }

    /// Leases host memory, and returns its address. Retired blocks are [reclaimed](Self::reclaim) before
    /// the pool grows or refuses. With a `timeout`, it waits as [`Pool::lease_timeout`] does.
    pub fn lease_on_host(
        &self,
        pool: &Pool,
        bytes: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        if self.has_retired.load(Relaxed) {
            if let Some(lease) = pool.lease_if_ready(bytes) {
                return self.insert(lease?);
            }
            self.reclaim();
        }
        self.insert(pool.lease_within(bytes, timeout.map_or(Wait::ForCopies, Wait::Within))?)
    }

    /// As [`lease_on_host`](Self::lease_on_host), for a caller that must answer signals. While it waits, it
    /// calls `check` every 50 ms. With no `timeout`, it waits only while freed blocks are in flight.
    ///
    /// # Errors
    ///
    /// Also [`Error::Work`], with the first error that `check` gives.
    pub fn lease_interruptibly(
        &self,
        pool: &Pool,
        bytes: usize,
        timeout: Option<Duration>,
        mut check: impl FnMut() -> WorkResult,
    ) -> Result<usize> {
        match self.lease_on_host(pool, bytes, Some(Duration::ZERO)) {
            Err(Error::Timeout { .. }) if timeout != Some(Duration::ZERO) => {}
            leased => return leased,
        }
        let started = Instant::now();
        let pause = || {
            let is_in_flight = |stats: Stats| stats.in_flight > stats.written_off;
            let left = match timeout {
                Some(timeout) => timeout.saturating_sub(started.elapsed()),
                None if is_in_flight(pool.stats()) => CHECK_EVERY,
                None => Duration::ZERO,
            };
            if left.is_zero() {
                return ControlFlow::Break(Ok(()));
            }
            thread::park_timeout(left.min(CHECK_EVERY));
            self.reclaim();
            check().map_or_else(|cause| ControlFlow::Break(Err(cause)), ControlFlow::Continue)
        };
        match (wait::block_on(pool.lease_async(bytes), &wait::unparker(), pause), timeout) {
            (Ok(lease), _) => self.insert(lease?),
            (Err(Err(cause)), _) => Err(Error::Work { cause }),
            (Err(Ok(())), Some(timeout)) => Err(pool.time_out(bytes, timeout)),
            (Err(Ok(())), None) => self.lease_on_host(pool, bytes, None),
        }
    }

    /// Leases device memory that work on `stream` may use from now on, and returns its address.
    /// Another stream must first wait for that one. With a `timeout`, it waits for other holders as
    /// [`DevicePool::lease_timeout`] does.
    ///
    /// # Safety
    ///
    /// `stream` is a stream of the pool's context, or a default stream, during this call.
    pub unsafe fn lease_on_device(
        &self,
        pool: &DevicePool,
        bytes: usize,
        stream: CUstream,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.reclaim_now_and_then();
        // SAFETY: the caller keeps the stream for this call, and nothing uses it afterwards.
        let stream = unsafe { StreamRef::bare(pool.context(), stream) };
        let (home, wait) = (
            StreamState::of(stream)?.refuse_capture()?,
            timeout.map_or(Wait::ForCopies, Wait::Within),
        );
        let mut lease = pool.lease_for(home, bytes, &pool.context().default_stream(), wait)?;
        lease.hold_back(stream)?;
        self.add(lease.address() as usize, bytes, Held::on_device(lease))
    }

    /// The addresses of the block that `address` lies in.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`] if there is none.
    pub fn find(&self, address: usize) -> Result<Range<usize>> {
        self.with_block(address, |range, _| Some(range))
    }

    /// Keeps the block that `address` lies in from being reused until all that is queued on `stream`
    /// now has ended. Call it after queuing the work. The stream may be destroyed at any time afterwards.
    ///
    /// # Errors
    ///
    /// - [`Error::UnknownPointer`], or any error for a wrong `device`. The block is as it was.
    /// - [`Error::Capturing`], since the work has not been queued. The block is not reused while that
    ///   graph lives.
    /// - After any other error, the block is never reused.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream, or a default stream, during this call.
    pub unsafe fn note_use(&self, address: usize, device: usize, stream: CUstream) -> Result<()> {
        let block = self.with_entry(address, |entry| entry.block.clone())?;
        // SAFETY: the caller keeps the stream for this call.
        let marked = unsafe { block.outlast(&self.context(device)?, stream) };
        match marked {
            // Another stream's capture forbids any use of the legacy stream for now.
            Err(Error::Capturing { .. }) if stream.addr() < STREAM_PER_THREAD => {
                self.with_entry(address, |entry| entry.defer(device, stream))?
            }
            // SAFETY: as above.
            Err(Error::Capturing { .. }) => unsafe { self.note_graph(address, device, stream)? },
            Ok(()) | Err(Error::WrongContext { .. } | Error::Invalid { .. }) => {}
            Err(_) => self.with_entry(address, |entry| entry.is_lost = true)?,
        }
        marked
    }

    /// As [`note_use`](Self::note_use), but the stream is marked only when the block is freed, so a block
    /// that is copied again and again costs no events. A capturing stream is no error.
    ///
    /// # Safety
    ///
    /// `stream` is a stream of the device's primary context, or a default stream. It is never destroyed
    /// while the block is out or retired.
    pub unsafe fn defer_use(&self, address: usize, device: usize, stream: CUstream) -> Result<()> {
        if stream.addr() == STREAM_PER_THREAD {
            // On the thread that frees the block, that handle could mean another stream.
            // SAFETY: the caller keeps the stream.
            return match unsafe { self.note_use(address, device, stream) } {
                Err(Error::Capturing { .. }) => Ok(()),
                noted => noted,
            };
        }
        self.with_entry(address, |entry| entry.defer(device, stream))?;
        if stream.addr() < STREAM_PER_THREAD {
            // The legacy stream cannot be captured.
            return Ok(());
        }
        // SAFETY: the caller keeps the stream.
        unsafe { self.note_graph(address, device, stream) }
    }

    /// Keeps a block for as long as the graph that `stream` is capturing, if there is one.
    ///
    /// # Safety
    ///
    /// `stream` is alive, and is not the legacy stream.
    unsafe fn note_graph(&self, address: usize, device: usize, stream: CUstream) -> Result<()> {
        let note = || {
            let is_default = stream.addr() == STREAM_PER_THREAD;
            let context = is_default.then(|| self.context(device)).transpose()?;
            let _scope = context.as_deref().map(Scope::enter).transpose()?;
            // SAFETY: the caller is queuing work on the stream, so nothing else ends its capture meanwhile.
            let Some(graph) = unsafe { GraphInCapture::of(stream.cast()) }? else { return Ok(()) };
            if self.with_entry(address, |entry| entry.last_capture != Some(graph.id))? {
                let alive = graph.watch(&Scope::relaxed(&*self.context(device)?)?)?;
                self.with_entry(address, |entry| entry.add_graph(graph.id, alive))?;
            }
            Ok(())
        };
        note().inspect_err(|_| _ = self.with_entry(address, |entry| entry.is_lost = true))
    }

    /// Gives back the block that starts at `address`. It does not wait, unless it is the last owner
    /// of its pool.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`] unless a block in this table starts there.
    ///
    /// # Safety
    ///
    /// The caller owns the block, and every use of it has ended or has been noted.
    pub unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the two contracts are the same.
        unsafe { self.free_counting(address) }.map(drop)
    }

    /// As [`free`](Self::free), and returns the block's length.
    ///
    /// # Safety
    ///
    /// As for `free`.
    pub unsafe fn free_counting(&self, address: usize) -> Result<usize> {
        self.process.check()?;
        let removed = self.blocks.lock().remove(address);
        let Some((len, leased_at, mut held)) = removed else {
            return Err(Error::UnknownPointer { address });
        };
        if let Some(entry) = leased_at.has_forked_since().then(|| held.entry()).flatten() {
            entry.add_children(leased_at);
        }
        self.reclaim_now_and_then();
        if let Held::Used(entry) = held {
            self.drop_or_retire([*entry]);
        }
        Ok(len)
    }

    /// Gives back the retired blocks that nothing can use any more. Leasing and freeing do this by
    /// themselves, so call it only before trimming a pool or reading its statistics.
    pub fn reclaim(&self) {
        if self.has_retired.load(Relaxed) && !self.process.forked() {
            children::forget_ended();
            let mut retired = self.retired.lock();
            let entries = mem::take(&mut retired.entries);
            retired.reclaimed_at = Some(Instant::now());
            self.has_retired.store(false, Relaxed);
            drop(retired);
            self.drop_or_retire(entries);
        }
    }

    #[inline]
    fn reclaim_now_and_then(&self) {
        let is_due = |last: Instant| last.elapsed() >= RECLAIM_EVERY;
        let reclaimed_at = || self.retired.lock().reclaimed_at;
        if self.has_retired.load(Relaxed)
            && !self.process.forked()
            && reclaimed_at().is_none_or(is_due)
        {
            self.reclaim();
        }
    }

    fn drop_or_retire(&self, entries: impl IntoIterator<Item = Entry>) {
        let still_used = |mut entry: Entry| {
            entry.mark_deferred(|device| self.context(device));
            entry.is_still_used().then_some(entry)
        };
        let mut kept = Vec::from_iter(entries.into_iter().filter_map(still_used));
        if !kept.is_empty() {
            self.retired.lock().entries.append(&mut kept);
            self.has_retired.store(true, Relaxed);
        }
    }

    #[inline(always)]
    fn add(&self, address: usize, len: usize, held: Held) -> Result<usize> {
        self.process.check()?;
        if len == 0 {
            return Err(Error::invalid("an empty block has no address; lease at least a byte"));
        }
        let now = Moment::now();
        self.blocks.lock().add(address, len, now, held);
        Ok(address)
    }

    fn with_entry<R>(&self, address: usize, visit: impl FnOnce(&mut Entry) -> R) -> Result<R> {
        self.with_block(address, |_, held| held.entry().map(visit))
    }

    fn with_block<R>(
        &self,
        address: usize,
        visit: impl FnOnce(Range<usize>, &mut Held) -> Option<R>,
    ) -> Result<R> {
        self.process.check()?;
        match self.blocks.lock().find(address).and_then(|(range, held)| visit(range, held)) {
            Some(result) => Ok(result),
            None => Err(Error::UnknownPointer { address }),
        }
    }
}

impl Default for RawBlocks {
    fn default() -> RawBlocks {
        RawBlocks::new()
    }
}

impl Drop for RawBlocks {
    fn drop(&mut self) {
        self.reclaim();
        self.retired.get_mut().entries.drain(..).for_each(mem::forget);
    }
}

impl fmt::Debug for RawBlocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawBlocks").finish_non_exhaustive()
    }
}
