//! Queuing work on device buffers that cudarc, or anyone else, owns.
//!
//! A `CudaSlice` is freed on its own stream, called its *owner* here. It may have one event for
//! reads and one for writes. cudarc waits for those only while the owner's context object is
//! tracking, and records them only while the working stream's is, which may be another object. So
//! the pool records them itself, and keeps these rules:
//!
//! - The owner waits for every read. The read event is then recorded on the owner, so that it
//!   stands for all readers so far, and no other reader's stream is held back.
//! - The owner waits for a write too, unless tracking is certain to outlast that write.
//! - Without tracking, the work first waits for the owner, which has waited for all other work.
//! - A write also waits for the pool's reads that cudarc may have hidden: see [`readers`].

use std::{mem, ops::Range, ptr, sync::Arc};

use cudarc::driver::{
    CudaContext, CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop,
    sys::CUresult,
};

use super::{Guards, Reads, guards, readers};
use crate::base::error::{Error, Result};
use crate::cuda::driver::{
    self, Event, EventRef, Fault, Scope, StreamId, StreamRef, StreamState,
    copy::{self, Direction, Rows},
    stream,
};

/// A stream that is open for work, and the device buffers that the work uses.
///
/// When it closes, each buffer has its use recorded, and none can be freed under the work.
pub(crate) struct Submission<'a> {
    pub(crate) stream: StreamRef<'a>,
    pub(crate) id: StreamId,
    /// The first is kept apart, so that an ordinary copy allocates nothing.
    ending: Option<Ending<'a>>,
    more_endings: Vec<Ending<'a>>,
    /// The other streams that must wait for this work.
    owners: Vec<Arc<CudaStream>>,
    /// The addresses of the tracked slices that the work reads.
    reads: Vec<Range<u64>>,
    pub(crate) scope: Scope<'a>,
}

/// What is left to do for one buffer, once the work is queued.
enum Ending<'a> {
    /// Record a slice's write event.
    Write(&'a CudaEvent),
    /// Record a slice's read event on its owner, which is `None` if that is the work's stream.
    Read(&'a CudaEvent, Option<Arc<CudaStream>>),
    /// Record a device lease's fence.
    Fence(&'a CudaEvent, Option<Guards>),
    /// Drop a guard that has no event.
    Guard(SyncOnDrop<'a>),
}

/// What is known of a buffer before it is borrowed for its address.
struct Target {
    /// Its own stream, if that is not the work's.
    owner: Option<Arc<CudaStream>>,
    /// The owner's context object, only ever compared.
    object: *const CudaContext,
    /// Whether that object is tracking.
    tracking: bool,
    bytes: u64,
    writes: bool,
}

impl<'a> Submission<'a> {
    /// Refuses a forked child and a capturing stream.
    #[inline]
    pub(crate) fn open(stream: impl Into<StreamRef<'a>>) -> Result<Submission<'a>> {
        let stream = stream.into();
        let id = StreamState::of(stream)?.refuse_capture()?;
        let scope = Scope::enter(stream.context())?;
        Ok(Submission {
            stream,
            id,
            ending: None,
            more_endings: Vec::new(),
            owners: Vec::new(),
            reads: Vec::new(),
            scope,
        })
    }

    /// The address of a buffer that the work will read.
    #[inline]
    pub(crate) fn read<T>(&mut self, buffer: &'a (impl DevicePtr<T> + ?Sized)) -> Result<u64> {
        let (target, stream) =
            (self.describe(buffer.stream(), buffer.num_bytes(), false)?, self.object()?);
        self.adopt(guards::for_the_pool(|| buffer.device_ptr(stream)), target)
    }

    /// The address of a buffer that the work will write.
    #[inline]
    pub(crate) fn write<T>(
        &mut self,
        buffer: &'a mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<u64> {
        let (target, stream) =
            (self.describe(buffer.stream(), buffer.num_bytes(), true)?, self.object()?);
        self.adopt(guards::for_the_pool(move || buffer.device_ptr_mut(stream)), target)
    }

    /// Has the driver copy to or from any host memory by itself, and waits for that.
    ///
    /// # Safety
    ///
    /// The host rows are valid, and borrowed for this direction. The device rows lie in a buffer that
    /// this has taken for it.
    pub(crate) unsafe fn copy_and_wait(&self, direction: Direction, rows: Rows) -> Result<()> {
        // SAFETY: the caller keeps both sides until this returns, by when the copy has ended.
        unsafe { copy::transfer(direction, rows, self.stream, &self.scope)? };
        Ok(stream::synchronize(self.stream)?)
    }

    /// cudarc's traits give a buffer's address only for one of its own stream objects.
    #[inline]
    fn object(&self) -> Result<&'a CudaStream> {
        let object = self.stream.object.map(|object| &**object);
        object.ok_or_else(|| Error::invalid("a bare stream takes no buffers; use `borrow_stream`"))
    }

    /// Whether the work reads a slice whose later writes need [`Self::list_reads`].
    #[inline]
    pub(crate) fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    /// Makes the pool's later writes to the slices that were read wait for `event`, which follows
    /// the work. A call that blocks until its work has ended needs none of this.
    #[inline]
    pub(crate) fn list_reads(&self, event: &Arc<Event>) -> Reads {
        if self.has_reads() { Reads::list(&self.reads, event) } else { Reads::default() }
    }

    #[inline]
    fn describe(&self, owner: &Arc<CudaStream>, bytes: usize, writes: bool) -> Result<Target> {
        driver::same_context(owner.context(), self.stream)?;
        Ok(Target {
            owner: (owner.cu_stream() != self.stream.cu_stream()).then(|| Arc::clone(owner)),
            object: Arc::as_ptr(owner.context()),
            tracking: owner.context().is_managing_stream_synchronization(),
            bytes: bytes as u64,
            writes,
        })
    }

    #[inline]
    fn adopt(
        &mut self,
        (address, mut guard): (u64, SyncOnDrop<'a>),
        target: Target,
    ) -> Result<u64> {
        // From here on the guard records nothing. After an error that is as it should be: a record
        // would replace the mark of the earlier work with one that does not follow it.
        let event = match &mut guard {
            SyncOnDrop::Record(record) => record.take().map(|(event, _)| event),
            SyncOnDrop::Sync(_) => None,
        };
        // An error that any thread parked makes cudarc skip the waits for earlier work.
        if let Err(error) = self.stream.context().check_err() {
            mem::forget(guard);
            return Err(error.into());
        }
        let ending = match event {
            // A slice's events are of its own context object, and a device lease's never are. A
            // lease orders its uses by itself.
            Some(event) if !ptr::eq(Arc::as_ptr(event.context()), target.object) => {
                Some(Ending::Fence(event, Guards::of_latest(event)))
            }
            Some(event) => self.order_by_events(event, address..address + target.bytes, target)?,
            None => {
                target.owner.map_or(Ok(()), |owner| self.order_with(&owner, true, true))?;
                Some(Ending::Guard(guard))
            }
        };
        if let Some(earlier) = ending.and_then(|ending| self.ending.replace(ending)) {
            self.more_endings.push(earlier);
        }
        Ok(address)
    }

    /// Supplies the order that cudarc leaves out for a slice that has events.
    #[inline]
    fn order_by_events(
        &mut self,
        event: &'a CudaEvent,
        range: Range<u64>,
        Target { owner, object, tracking, writes, .. }: Target,
    ) -> Result<Option<Ending<'a>>> {
        let ours = self.stream.context();
        let we_track = ours.is_managing_stream_synchronization();
        match &owner {
            Some(owner) => {
                // An object stops tracking when its last created stream drops. The slice keeps
                // its owner alive, and the copy its own stream.
                let lasting = !stream::is_default(owner)
                    || (!stream::is_default(self.stream) && ptr::eq(Arc::as_ptr(ours), object));
                self.order_with(owner, !(tracking && we_track), !(tracking && lasting && writes))?;
            }
            // Nothing would wait for the event.
            None if !tracking && !we_track => return Ok(None),
            None => {}
        }
        if !writes {
            self.reads.extend(tracking.then_some(range));
            return Ok(Some(Ending::Read(event, owner)));
        }
        // The owner has waited for every read already, unless it was another thread's.
        if tracking && (owner.is_some() || stream::is_per_thread(self.stream)) {
            readers::before_write(range, |read| read.get().hold_back(self.stream, &self.scope))?;
        }
        Ok(Some(Ending::Write(event)))
    }

    /// Makes the work wait for a buffer's own stream, or that stream for the work, or both.
    fn order_with(&mut self, owner: &Arc<CudaStream>, before: bool, after: bool) -> Result<()> {
        if before || after {
            StreamState::of(owner)?.refuse_capture()?;
        }
        if before {
            self.join(owner.into(), self.stream)?;
        }
        if after && !self.owners.contains(owner) {
            self.owners.push(Arc::clone(owner));
        }
        Ok(())
    }

    /// Makes `later` wait for all that is queued on `earlier`.
    fn join(&self, earlier: StreamRef<'_>, later: StreamRef<'_>) -> Result<(), Fault> {
        let event = Event::new(self.stream.context())?;
        event.get().record(earlier, &self.scope)?;
        event.get().hold_back(later, &self.scope)
    }

    #[inline]
    fn end(&self, ending: Ending<'_>) {
        match ending {
            Ending::Write(event) => {
                self.or_wait(EventRef::from(event).record(self.stream, &self.scope));
            }
            Ending::Read(event, owner) => {
                let (event, owner) =
                    (EventRef::from(event), owner.as_ref().map_or(self.stream, Into::into));
                // The last reader may be one of cudarc's, which the owner has not waited for.
                if event.hold_back(owner, &self.scope).is_err() {
                    _ = event.wait();
                }
                self.or_wait(event.record(owner, &self.scope));
            }
            Ending::Fence(event, guards) => {
                if EventRef::from(event).record(self.stream, &self.scope).is_err() {
                    // The device pool looks for errors there, and writes the block off.
                    event
                        .context()
                        .record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
                }
                guards.into_iter().for_each(Guards::remove);
            }
            Ending::Guard(guard) => drop(guard),
        }
    }

    /// If some order could not be queued, waits for the work to end, after which it needs none.
    #[inline]
    fn or_wait(&self, ordered: Result<(), Fault>) {
        if let Err(fault) = ordered {
            tracing::warn!(%fault, "cannot order a device buffer's later uses; waiting instead");
            _ = stream::synchronize(self.stream);
        }
    }
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        // The owners go first, since read events are recorded on them.
        for owner in &self.owners {
            self.or_wait(self.join(self.stream, owner.into()));
        }
        if let Some(ending) = self.ending.take() {
            self.end(ending);
            mem::take(&mut self.more_endings).into_iter().for_each(|ending| self.end(ending));
        }
    }
}
