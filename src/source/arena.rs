//! Chunks of one sparse file in memory, which other processes map too.

use std::{collections::BTreeMap, fs::File, io, ops::Range, sync::Arc};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::{Chunks, mapped::Pinner, node_for};
use crate::{
    Error, Result,
    carve::Layout,
    driver,
    os::memory::{self, Mapping},
};

/// The file is this many times as long as the limit, so that there is a gap for a new chunk wherever
/// the others lie. Gaps take no memory.
const ADDRESSES_PER_BYTE: usize = 4;
/// Chunks start on huge pages, and so never share a page of any size.
const ALIGNMENT: usize = memory::HUGE_PAGE;

pub(crate) struct Arena {
    pub(crate) file: Arc<File>,
    mapping: Mapping,
    len: usize,
    /// `None` if the memory is not pinned.
    pinner: Option<Pinner>,
    /// The start and end of each chunk, as offsets in the file.
    chunks: Mutex<BTreeMap<usize, usize>>,
}

impl Arena {
    pub(crate) fn new(
        limit: usize,
        context: Option<&Arc<CudaContext>>,
        node: Option<u32>,
    ) -> Result<Arena> {
        context.map_or(Ok(()), |_| driver::check_process())?;
        let len = (limit.min(memory::usable()?).next_multiple_of(ALIGNMENT) + 8 * ALIGNMENT)
            * ADDRESSES_PER_BYTE;
        let failed = |cause| Error::Connection { action: "make the shared memory", cause };
        let file = memory::memory_file(len).map_err(failed)?;
        // SAFETY: the file goes only to producers, whose contract is to write nothing but their own blocks.
        let mapping = unsafe { Mapping::of(&file) }.map_err(failed)?;
        let pinner =
            context.map(|context| Pinner::of_shared_memory(context, node_for(context, node)));
        Ok(Arena { file: Arc::new(file), mapping, len, pinner, chunks: Mutex::default() })
    }

    /// The address of the file's first byte.
    pub(crate) fn base(&self) -> usize {
        self.mapping.addr
    }

    /// Gives a chunk's memory back to the system, in every process that maps it.
    fn empty(&self, offset: usize, len: usize) -> io::Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&*self.file, hole, offset as u64, len.next_multiple_of(ALIGNMENT) as u64)?;
        self.chunks.lock().remove(&offset);
        Ok(())
    }
}

impl Chunks for Arena {
    /// Shared memory is slow to fill, and the first batch of a loader waits for the first chunk.
    fn layout(&self, limit: usize) -> Layout {
        Layout::chunks(limit, ALIGNMENT)
    }

    fn acquire(&self, _: Option<usize>, len: usize) -> Result<usize> {
        let (mut chunks, mut offset) = (self.chunks.lock(), 0);
        for (&start, end) in chunks.iter() {
            if start - offset >= len {
                break;
            }
            offset = end.next_multiple_of(ALIGNMENT);
        }
        if self.len - offset < len {
            return Err(Error::out_of_memory("placing shared memory", len, "no gap is that long"));
        }
        chunks.insert(offset, offset + len);
        drop(chunks);
        let addr = self.base() + offset;
        // SAFETY: a gap is zeroed and in no one's use, and a source with a pinned chunk is never dropped.
        let pinned =
            self.pinner.as_ref().map_or(Ok(()), |pinner| unsafe { pinner.pin(addr..addr + len) });
        pinned.map(|()| addr).inspect_err(|_| _ = self.empty(offset, len))
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        if let Some(pinner) = &self.pinner {
            // SAFETY: `acquire` pinned the chunk, and no copy uses it.
            unsafe { pinner.unpin(chunk.start)? };
        }
        self.empty(chunk.start - self.base(), chunk.len())
            .map_err(|cause| Error::Connection { action: "give back shared memory", cause })
    }
}
