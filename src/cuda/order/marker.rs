//! The mark that follows a copy in its stream, and the pool of events for such marks.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use crossbeam::utils::CachePadded;
use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::{Reads, Submission};
use crate::base::sync::acquire_if;
use crate::cuda::driver::{Event, Fault, RestoreContextOnDrop, StreamId};

/// Ticks once after each record call.
static CLOCK: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));

/// Where a mark stands in its stream.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) stream: StreamId,
    /// The clock before and after the record call.
    pub(super) began: u64,
    pub(super) ended: u64,
}

impl Position {
    /// Whether this mark is certain to be reached before `later`. Marks that two threads recorded
    /// at the same time have no known order.
    pub(crate) fn precedes(self, later: Position) -> bool {
        self.stream.is(later.stream) && self.ended < later.began
    }
}

pub(crate) struct Marker {
    pub(crate) event: Arc<Event>,
    pub(crate) position: Position,
    /// Dropping a context's last stream would turn cudarc's own tracking off under the copy.
    /// A stream that is not cudarc's has nothing to keep.
    _stream: Option<RestoreContextOnDrop<CudaStream>>,
    _reads: Reads,
}

impl Marker {
    #[inline]
    pub(crate) fn record(event: Arc<Event>, work: &Submission<'_>) -> Result<Marker, Fault> {
        let began = CLOCK.load(SeqCst);
        event.get().record(work.stream, &work.scope)?;
        let position = Position { stream: work.id, began, ended: CLOCK.fetch_add(1, SeqCst) };
        let _stream = work.stream.object.map(RestoreContextOnDrop::new);
        Ok(Marker { _reads: work.list_reads(&event), event, position, _stream })
    }

    /// The same mark, for another of the buffers that one piece of work uses.
    pub(crate) fn share(&self) -> Marker {
        Marker {
            event: Arc::clone(&self.event),
            position: self.position,
            _stream: self._stream.as_deref().map(RestoreContextOnDrop::new),
            _reads: Reads::default(),
        }
    }

    pub(crate) fn into_event(self) -> Arc<Event> {
        self.event
    }
}

/// Events whose marks have been reached, of any context.
#[derive(Default)]
pub(crate) struct Events(Mutex<Vec<Arc<Event>>>);

impl Events {
    #[inline]
    pub(crate) fn take(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>, Fault> {
        let mut unused = self.0.lock();
        match unused.iter().rposition(|event| event.get().context.cu_ctx() == context.cu_ctx()) {
            Some(index) => Ok(unused.swap_remove(index)),
            None => {
                drop(unused);
                Event::new(context).map(Arc::new)
            }
        }
    }

    /// An event that others still hold is left to them, since recording it again would move their mark.
    pub(crate) fn give(&self, events: impl IntoIterator<Item = Arc<Event>>) {
        let is_unshared = |event: &Arc<Event>| acquire_if(Arc::strong_count(event) == 1);
        self.0.lock().extend(events.into_iter().filter(is_unshared));
    }

    pub(crate) fn clear(&self) {
        let unused = std::mem::take(&mut *self.0.lock());
        drop(unused);
    }
}
