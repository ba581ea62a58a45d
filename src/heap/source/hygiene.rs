//! What happens to the bytes of a block while the pool has it: nothing, unless asked.

use std::{ops::Range, ptr, slice};

use crate::base::{
    error::{Error, Result},
    os::memory,
};

/// As a float it is a huge negative number, and as an address it is never valid.
const POISON: u8 = 0xDB;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hygiene {
    /// Poison free memory, and check it before it is leased again.
    pub(crate) check: bool,
    /// Zero a block when it comes back.
    pub(crate) scrub: bool,
}

impl Hygiene {
    pub(crate) fn is_on(self) -> bool {
        self.check || self.scrub
    }

    /// Readies a chunk that is about to enter the pool.
    ///
    /// # Safety
    ///
    /// The chunk is new host memory, and no block has been carved from it.
    pub(crate) unsafe fn chunk_added(self, chunk: Range<usize>) {
        // SAFETY: nothing else knows of the chunk yet. It is zero already, so it needs no scrub.
        unsafe { Hygiene { scrub: false, ..self }.returned(chunk) };
    }

    /// Checks a chunk that is about to go back to its source.
    ///
    /// # Safety
    ///
    /// The chunk is host memory that has left the pool, and no lease or copy holds any of it.
    pub(crate) unsafe fn chunk_leaving(self, chunk: Range<usize>) {
        // SAFETY: the caller has the whole chunk to itself, as it would have one block.
        if let Err(error) = unsafe { self.verify(chunk.clone()) } {
            tracing::error!(%error, "found while giving back a chunk");
        }
        Hygiene::allow(chunk);
    }

    /// # Safety
    ///
    /// The caller owns the block, and nothing uses it any more.
    pub(crate) unsafe fn returned(self, block: Range<usize>) {
        if self.is_on() {
            Hygiene::allow(block.clone());
            // SAFETY: the caller owns the block, so nothing else reads or writes these bytes.
            unsafe { memory::fill(block.clone(), if self.check { POISON } else { 0 }) };
        }
        Hygiene::forbid(block);
    }

    /// # Safety
    ///
    /// The caller has just taken the block from the pool.
    pub(crate) unsafe fn verify(self, block: Range<usize>) -> Result<()> {
        if !self.check {
            return Ok(());
        }
        Hygiene::allow(block.clone());
        // SAFETY: the caller owns the block, and chunks are initialised.
        let bytes = unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(block.start), block.len())
        };
        // With no early exit, the common case runs at the speed of memory.
        let clean = bytes.iter().fold(0, |differs, byte| differs | (byte ^ POISON)) == 0;
        let changed = if clean { None } else { bytes.iter().position(|&byte| byte != POISON) };
        Hygiene::forbid(block.clone());
        changed.map_or(Ok(()), |at| Err(Error::WriteAfterReturn { address: block.start + at }))
    }

    /// Under AddressSanitizer, makes any access to the range a report.
    #[inline(always)]
    pub(crate) fn forbid(_range: Range<usize>) {
        #[cfg(asan)]
        __asan_poison_memory_region(_range.start, _range.len());
    }

    /// Undoes [`Self::forbid`].
    #[inline(always)]
    pub(crate) fn allow(_range: Range<usize>) {
        #[cfg(asan)]
        __asan_unpoison_memory_region(_range.start, _range.len());
    }
}

#[cfg(asan)]
// SAFETY: these are the sanitizer's signatures, and they write only to its shadow memory.
unsafe extern "C" {
    safe fn __asan_poison_memory_region(addr: usize, len: usize);
    safe fn __asan_unpoison_memory_region(addr: usize, len: usize);
}
