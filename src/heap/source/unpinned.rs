//! Chunks of ordinary memory, with no CUDA at all.

use std::{collections::BTreeMap, ops::Range};

use parking_lot::Mutex;

use super::Chunks;
use crate::base::{
    error::{Error, Result},
    os::memory::Mapping,
};
use crate::heap::carve::PAGE;

#[derive(Default)]
pub(crate) struct Unpinned(Mutex<BTreeMap<usize, Mapping>>);

impl Chunks for Unpinned {
    fn is_shared_with_children(&self) -> bool {
        false
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        let mapping = Mapping::new(len, PAGE)
            .map_err(|error| Error::out_of_memory("mapping ordinary memory", len, error))?;
        let addr = mapping.addr;
        self.0.lock().insert(addr, mapping);
        Ok(addr)
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        self.0.lock().remove(&chunk.start);
        Ok(())
    }
}
