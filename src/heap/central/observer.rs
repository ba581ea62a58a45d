//! Telling the caller's code about chunks as they come and go.

use std::{
    fmt,
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use crate::base::os::wake::contain;

/// A change to a pool's chunks, for [`Builder::on_chunk`](crate::Builder::on_chunk). Each has the
/// chunk's addresses.
///
/// ```
/// use pinpool::{ChunkEvent, Pool};
///
/// let builder = Pool::builder().on_chunk(|event| match event {
///     ChunkEvent::Added(chunk) => println!("register {chunk:#x?} with the network card"),
///     ChunkEvent::Removing(chunk) => println!("deregister {chunk:#x?}"),
/// });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChunkEvent {
    /// The pool has this chunk, and has not yet leased any of it.
    Added(Range<usize>),
    /// No lease holds any of this chunk, and the pool is about to give it back.
    Removing(Range<usize>),
}

#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<dyn Fn(ChunkEvent) + Send + Sync>>);

impl Observer {
    pub(crate) fn new(callback: impl Fn(ChunkEvent) + Send + Sync + 'static) -> Observer {
        Observer(Some(Arc::new(callback)))
    }

    /// A panic must not escape, or the pool would stay in the middle of its resize for good.
    pub(super) fn report(&self, event: ChunkEvent) {
        if let Some(callback) = &self.0 {
            contain(|| callback(event));
        }
    }
}

// Nothing but the callback itself sees its state.
impl UnwindSafe for Observer {}
impl RefUnwindSafe for Observer {}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}
