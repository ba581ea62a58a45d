//! Finding the writes to a device's copy of pinned bytes, and making them to the original too.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Event, Scope, code::Code};
use crate::base::{error::Result, sizes::KIB};

const THREADS: u32 = 256;

/// A copy on a GPU of some pinned bytes, which any kernel may write. Neither call makes the host wait, and
/// if nothing has been written then nothing crosses the link. It is for the Python package.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Mirror {
    /// Where kernels see the pinned bytes. Both this and `copy` are aligned to 16.
    pub original: u64,
    pub copy: u64,
    /// A multiple of 16, and not zero.
    pub bytes: usize,
    /// Eight bytes on the GPU for each tile.
    pub digests: u64,
}

impl Mirror {
    /// How many bytes share a digest, and so are written back together.
    pub const TILE: usize = 64 * KIB;

    /// Holds back later work on `then` until all that is queued on `first` has ended.
    pub fn order(first: &Arc<CudaStream>, then: &Arc<CudaStream>) -> Result<()> {
        let (event, scope) = (Event::new(first.context())?, Scope::enter(first.context())?);
        event.get().record(first, &scope)?;
        Ok(event.get().hold_back(then, &scope)?)
    }

    /// Notes what the copy holds at this point of the stream.
    ///
    /// # Safety
    ///
    /// The fields are as they say, and their memory stays until the stream has done this. `original` is
    /// not used, and may be anything.
    pub unsafe fn remember(self, stream: &Arc<CudaStream>) -> Result<()> {
        // SAFETY: as for this call. With no original, the kernel writes only the digests.
        unsafe { Mirror { original: 0, ..self }.write_back(stream) }
    }

    /// Copies to the original each tile whose digest has changed since [`remember`](Self::remember).
    ///
    /// # Safety
    ///
    /// As for `remember`, and that holds for `original` too.
    pub unsafe fn write_back(self, stream: &Arc<CudaStream>) -> Result<()> {
        static CODE: Code = Code::new(concat!(include_str!("mirror.ptx"), "\0"), c"mirror");
        let (function, _scope) = (CODE.load(stream.context())?, Scope::enter(stream.context())?);
        let mut values = [self.copy, self.original, self.digests, self.bytes as u64];
        let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let tiles = self.bytes.div_ceil(Self::TILE) as u32;
        // SAFETY: these are the kernel's four parameters, and the caller keeps their memory.
        Ok(unsafe { function.launch(tiles, THREADS, &mut arguments, stream.into()) }?)
    }
}
