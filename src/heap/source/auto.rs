//! One range that grows, with a chunk of shared memory for each very large request.
//!
//! The range holds little more than is live, since its free runs merge. Shared memory pins five times
//! as fast, which is what a very large request would notice.

use std::{ops::Range, sync::Arc};

use cudarc::driver::CudaContext;

use super::{Chunks, allocated::Allocated, expandable::Expandable, mapped::Mapped};
use crate::base::{error::Result, sizes::MIB};
use crate::cuda::driver;
use crate::heap::carve::{Layout, Pieces};

/// Mapping this much as pieces would take 0.1 s longer than a chunk does.
const CHUNKS_FROM: usize = 512 * MIB;
/// Under a smaller limit there is little to save.
const LEAST_LIMIT: usize = 64 * MIB;
/// The oldest driver on which a forked child, `O_DIRECT` and the runtime's pointer queries are known to
/// take mapped pieces as they take other pinned memory.
const LEAST_DRIVER: i32 = 13_000;

struct Auto {
    range: Expandable,
    chunks: Mapped,
}

pub(super) fn open(
    context: &Arc<CudaContext>,
    limit: usize,
    node: Option<u32>,
) -> Result<Box<dyn Chunks>> {
    if !cfg!(target_os = "linux") {
        return Ok(Box::new(Allocated::pinned(context)));
    }
    let chunks = Mapped::shared(context, node)?;
    // Each GPU must be given access to pieces, and another library's copy to a second would not ask.
    let is_safe = matches!(driver::device_count(), Ok(1))
        && driver::version().is_ok_and(|it| it >= LEAST_DRIVER);
    // A power of two allows the longest pieces. Chunks use what pieces cannot of the real limit.
    let range = (is_safe && limit >= LEAST_LIMIT).then(|| {
        Expandable::new(context, limit.next_power_of_two(), node)
            .inspect_err(|error| tracing::info!(%error, "using shared memory alone"))
    });
    Ok(match range {
        Some(Ok(range)) => Box::new(Auto { range, chunks }),
        _ => Box::new(chunks),
    })
}

impl Chunks for Auto {
    fn layout(&self, _: usize) -> Layout {
        Layout::Pieces(Pieces { chunks_from: Some(CHUNKS_FROM), ..self.range.pieces })
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        self.chunks.acquire(len)
    }

    fn map(&self, pieces: &[Range<usize>], mapped: &mut usize) -> Result<()> {
        self.range.map(pieces, mapped)
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let Pieces { base, len, .. } = self.range.pieces;
        let is_piece = (base..base + len).contains(&chunk.start);
        let source: &dyn Chunks = if is_piece { &self.range } else { &self.chunks };
        // SAFETY: the chunk came from that source, and the caller answers for the rest.
        unsafe { source.release(chunk) }
    }
}
