//! Chunks of one sparse file in memory, which other processes map too.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    ops::Range,
    sync::Arc,
};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, mapped::Pinner, node_for};
use crate::base::{
    error::{Error, Result},
    os::memory::{self, HUGE_PAGE, Mapping},
};
use crate::cuda::driver;
use crate::heap::carve::{Layout, PAGE};

/// The file is this many times as long as the limit, so that there is a gap for a new chunk wherever
/// the others lie. Gaps take no memory. [`Shape::for_limit`] says where it must be shorter.
const ADDRESSES_PER_BYTE: usize = 4;
/// What the error says when the limit has room for a chunk, but the file has no gap for it.
const PLACING: &str = "placing shared memory";

pub(crate) struct Arena {
    pub(crate) file: Arc<File>,
    mapping: Mapping,
    shape: Shape,
    node: Option<u32>,
    /// Held for the whole of each change to the chunks, so that none is missed when pinning begins.
    pinning: Mutex<Pinning>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Pinning {
    /// `None` while the memory is not pinned.
    pinner: Option<Pinner>,
    /// The address of each chunk that is pinned.
    pinned: BTreeSet<usize>,
}

impl Pinning {
    /// # Safety
    ///
    /// As for [`Pinner::pin`].
    unsafe fn pin(&mut self, chunk: Range<usize>, is_new: bool) -> Result<()> {
        if let Some(pinner) = &self.pinner
            && !self.pinned.contains(&chunk.start)
        {
            // SAFETY: the caller keeps the chunk mapped and writable until it is unpinned, and a
            // new one is zeroed and unused.
            unsafe { pinner.pin(chunk.clone(), is_new)? };
            self.pinned.insert(chunk.start);
        }
        Ok(())
    }
}

/// How long the file is, and where chunks may start.
struct Shape {
    len: usize,
    /// A huge page, so that chunks never share a page of any size, unless the file has no room to spare.
    alignment: usize,
    /// Why a chunk may find no gap.
    shortage: &'static str,
}

/// All of this is in offsets in the file.
#[derive(Default)]
struct Contents {
    /// The start and end of each chunk.
    chunks: BTreeMap<usize, usize>,
    /// Gaps before this may hold an earlier chunk's bytes, because the system refused to take them back.
    dirty_until: usize,
}

impl Shape {
    fn for_limit(limit: usize) -> Shape {
        let roomy = (limit.next_multiple_of(HUGE_PAGE) + 8 * HUGE_PAGE) * ADDRESSES_PER_BYTE;
        let (longest, alignment) = (memory::longest_file(), memory::page_size());
        let refuses_holes =
            memory::memory_file(0).is_ok_and(|probe| memory::punch_hole(&probe, 0..PAGE).is_err());
        if refuses_holes {
            // Every page that was ever used stays, so only the file's length keeps them within the limit.
            let shortage = "leases lie in the way, and this system cannot punch holes in a memory \
                            file, so the file is no longer than the limit";
            Shape { len: limit, alignment, shortage }
        } else if longest < roomy {
            // If even the limit is too long, making the file fails and says why.
            let shortage = "leases lie in the way, and `ulimit -f` allows no longer memory file";
            Shape { len: (longest / alignment * alignment).max(limit), alignment, shortage }
        } else {
            Shape { len: roomy, alignment: HUGE_PAGE, shortage: "no gap is that long" }
        }
    }
}

impl Arena {
    pub(crate) fn new(
        limit: usize,
        context: Option<&Arc<CudaContext>>,
        node: Option<u32>,
    ) -> Result<Arena> {
        let shape = Shape::for_limit(limit.min(memory::usable()?) / PAGE * PAGE);
        let failed = |cause| Error::Connection { action: "make the shared memory", cause };
        let file = memory::memory_file(shape.len).map_err(failed)?;
        // SAFETY: the file goes only to producers, whose contract is to write nothing but their own blocks.
        let mapping = unsafe { Mapping::of(&file) }.map_err(failed)?;
        let (pinning, contents) = Default::default();
        let arena = Arena { file: Arc::new(file), mapping, shape, node, pinning, contents };
        context.map_or(Ok(()), |context| arena.pin_from_now_on(context)).map(|()| arena)
    }

    /// The address of the file's first byte.
    pub(crate) fn base(&self) -> usize {
        self.mapping.addr
    }

    /// Whether a request failed only because other chunks lay in its way, so that it can be served once
    /// their leases have ended.
    pub(crate) fn found_no_gap(error: &Error, file: &File) -> bool {
        matches!(error, Error::OutOfMemory { action: PLACING, requested, .. }
            if file.metadata().is_ok_and(|file| *requested as u64 <= file.len()))
    }

    /// Makes a chunk a gap again, and gives its memory back if the system takes it.
    fn empty(&self, offset: usize, len: usize) {
        let end = (offset + len).next_multiple_of(self.shape.alignment);
        let punched = memory::punch_hole(&self.file, offset..end).inspect_err(|error| {
            tracing::debug!(%error, len, "the system keeps shared memory, for the next chunk to use");
        });
        let mut contents = self.contents.lock();
        contents.chunks.remove(&offset);
        if punched.is_err() {
            contents.dirty_until = contents.dirty_until.max(end);
        }
    }
}

impl Chunks for Arena {
    /// Shared memory is slow to fill, and the first batch of a loader waits for the first chunk.
    fn layout(&self, limit: usize) -> Layout {
        Layout::chunks(limit, HUGE_PAGE)
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let mut pinning = self.pinning.lock();
        let (mut contents, mut offset) = (self.contents.lock(), 0);
        for (&start, end) in &contents.chunks {
            if start - offset >= len {
                break;
            }
            offset = end.next_multiple_of(self.shape.alignment);
        }
        if self.shape.len.saturating_sub(offset) < len {
            return Err(Error::out_of_memory(PLACING, len, self.shape.shortage));
        }
        contents.chunks.insert(offset, offset + len);
        let dirty = contents.dirty_until.saturating_sub(offset).min(len);
        drop(contents);
        let addr = self.base() + offset;
        // SAFETY: these bytes are in the mapping, and were a gap, which no one uses.
        unsafe { memory::fill(addr..addr + dirty, 0) };
        // SAFETY: the chunk is zeroed and in no one's use, and a source with a pinned chunk is never dropped.
        let pinned = unsafe { pinning.pin(addr..addr + len, true) };
        pinned.map(|()| addr).inspect_err(|_| self.empty(offset, len))
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let Pinning { pinner, pinned } = &mut *self.pinning.lock();
        if let Some(pinner) = pinner.as_ref().filter(|_| pinned.contains(&chunk.start)) {
            // SAFETY: the chunk was pinned, and no copy uses it.
            unsafe { pinner.unpin(chunk.start)? };
            pinned.remove(&chunk.start);
        }
        self.empty(chunk.start - self.base(), chunk.len());
        Ok(())
    }

    fn pin_from_now_on(&self, context: &Arc<CudaContext>) -> Result<()> {
        driver::check_process()?;
        let (mut pinning, node) = (self.pinning.lock(), node_for(context, self.node));
        pinning.pinner.get_or_insert_with(|| Pinner::of_shared_memory(context, node));
        let chunks = self.contents.lock().chunks.clone();
        chunks.into_iter().try_for_each(|(start, end)| {
            // SAFETY: the chunk is in the mapping, and a source with a pinned chunk is never dropped.
            unsafe { pinning.pin(self.base() + start..self.base() + end, false) }
        })
    }
}
