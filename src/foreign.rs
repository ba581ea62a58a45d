//! Blocks for callers in other languages, who know them by address and streams by handle.

use std::{collections::BTreeMap, fmt, mem, ops::Range, sync::Arc, time::Duration};

use cudarc::driver::{CudaContext, DeviceSlice, sys::CUstream};
use parking_lot::Mutex;

use crate::{
    DeviceLease, DevicePool, Error, Lease, Result, SharedLease,
    central::Wait,
    driver::{self, RestoreContextOnDrop, StreamRef},
    error::Returned,
    os::fork::Process,
};

/// A table of blocks that are out as bare addresses, and that work on any streams may use. A block
/// that is freed goes back to its pool once all the work that was noted for it has ended.
///
/// This is what bindings for other languages are built on. Nothing here stops a caller from touching
/// a block in flight. Dropping the table leaks the blocks that are still in it.
///
/// ```no_run
/// # let their_stream = std::ptr::null_mut();
/// let blocks = pinpool::RawBlocks::new();
/// let pool = pinpool::Pool::new(&blocks.context(0)?)?;
/// let address = blocks.insert(pool.lease(4096)?)?;
/// // Someone queues a copy from the block on a stream of their own, and then:
/// // SAFETY: the stream is of device 0, and that copy is the block's only use.
/// unsafe {
///     blocks.note_use(address + 100, 0, their_stream)?;
///     blocks.free(address)?;
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct RawBlocks {
    blocks: Mutex<BTreeMap<usize, Entry>>,
    contexts: Mutex<BTreeMap<usize, RestoreContextOnDrop<CudaContext>>>,
    process: Process,
}

struct Entry {
    len: usize,
    block: Block,
    /// Whether a use could not be marked, so that the block may never be reused.
    is_lost: bool,
}

/// Shared, so that no driver call is made under the table's lock.
#[derive(Clone)]
enum Block {
    Host(SharedLease<u8>),
    Device(Arc<DeviceLease<u8>>),
}

impl RawBlocks {
    /// An empty table. It makes no driver call.
    pub fn new() -> RawBlocks {
        RawBlocks {
            blocks: Mutex::default(),
            contexts: Mutex::default(),
            process: Process::current(),
        }
    }

    /// The primary context of a device, which the CUDA runtime uses too. Unlike
    /// [`context`](crate::context), it leaves the thread's context alone, and is opened only once.
    pub fn context(&self, device: usize) -> Result<Arc<CudaContext>> {
        self.process.check()?;
        driver::check_process()?;
        if let Some(context) = self.contexts.lock().get(&device) {
            return Ok(Arc::clone(context));
        }
        let opened =
            RestoreContextOnDrop::from(driver::keeping_current(|| crate::context(device))?);
        Ok(Arc::clone(self.contexts.lock().entry(device).or_insert(opened)))
    }

    /// Takes over a host lease, and returns its address.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an empty lease, which has no address of its own.
    pub fn insert(&self, lease: Lease<u8>) -> Result<usize> {
        self.add(lease.as_ptr().expose_provenance(), lease.len(), Block::Host(lease.into_shared()))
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
        // SAFETY: the caller keeps the stream for this call, and nothing uses it afterwards.
        let stream = unsafe { StreamRef::foreign(pool.context(), stream.cast()) };
        let lease =
            pool.lease_for_foreign(bytes, stream, timeout.map_or(Wait::ForCopies, Wait::Within))?;
        self.add(lease.address() as usize, bytes, Block::Device(Arc::new(lease)))
    }

    /// The addresses of the block that `address` lies in.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`] if there is none.
    pub fn find(&self, address: usize) -> Result<Range<usize>> {
        self.with_entry(address, |start, entry| start..start + entry.len)
    }

    /// Keeps the block that `address` lies in from being reused until all that is queued on `stream`
    /// now has ended. Call it after queuing the work. The stream may be destroyed at any time afterwards.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`]. [`Error::Capturing`], since a graph's launches cannot be seen: keep
    /// the block for as long as the graph. After any other error the block is never reused.
    ///
    /// # Safety
    ///
    /// `stream` is a stream of the device's primary context, or a default stream, during this call.
    pub unsafe fn note_use(&self, address: usize, device: usize, stream: CUstream) -> Result<()> {
        let block = self.with_entry(address, |_, entry| entry.block.clone())?;
        let noted = self.context(device).and_then(|context| {
            // SAFETY: the caller keeps the stream for this call, and nothing uses it afterwards.
            let stream = unsafe { StreamRef::foreign(&context, stream.cast()) };
            let id = stream.state()?.refuse_capture()?;
            match &block {
                Block::Host(lease) => lease.outlast(stream, id),
                Block::Device(lease) if lease.stream().context().cu_ctx() == context.cu_ctx() => {
                    lease.outlast(stream, id)
                }
                Block::Device(lease) => {
                    let memory_device = lease.stream().context().ordinal();
                    Err(Error::WrongContext {
                        memory_device,
                        stream_device: device,
                        buffer: Returned::NONE,
                    })
                }
            }
        });
        if !matches!(noted, Ok(()) | Err(Error::Capturing { .. })) {
            _ = self.with_entry(address, |_, entry| entry.is_lost = true);
        }
        noted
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
        self.process.check()?;
        let entry = self.blocks.lock().remove(&address).ok_or(Error::UnknownPointer { address })?;
        if entry.is_lost {
            tracing::error!(bytes = entry.len, "a block with a use of no known end leaks");
            mem::forget(entry);
        }
        Ok(())
    }

    fn add(&self, address: usize, len: usize, block: Block) -> Result<usize> {
        self.process.check()?;
        if len == 0 {
            return Err(Error::invalid("an empty block has no address; lease at least a byte"));
        }
        self.blocks.lock().insert(address, Entry { len, block, is_lost: false });
        Ok(address)
    }

    fn with_entry<R>(
        &self,
        address: usize,
        visit: impl FnOnce(usize, &mut Entry) -> R,
    ) -> Result<R> {
        self.process.check()?;
        match self.blocks.lock().range_mut(..=address).next_back() {
            Some((&start, entry)) if address - start < entry.len => Ok(visit(start, entry)),
            _ => Err(Error::UnknownPointer { address }),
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
        mem::take(self.blocks.get_mut()).into_values().for_each(mem::forget);
    }
}

impl fmt::Debug for RawBlocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawBlocks").finish_non_exhaustive()
    }
}
