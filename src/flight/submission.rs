//! Queuing work on device buffers that cudarc, or anyone else, owns.

use std::{mem, ptr, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::{
    Result,
    driver::{self, Event, Fault, Scope, StreamId, copy::Direction, stream},
};

/// A stream that is open for work, and the device buffers that the work uses.
///
/// When it closes, each buffer has its use recorded, and none can be freed under the work.
pub(crate) struct Submission<'a> {
    pub(crate) stream: &'a Arc<CudaStream>,
    pub(super) id: StreamId,
    /// The first is kept apart, so that an ordinary copy allocates nothing.
    guard: Option<SyncOnDrop<'a>>,
    more_guards: Vec<SyncOnDrop<'a>>,
    /// The other streams that the buffers will be freed on, and whether cudarc would fail to make
    /// each wait for this work.
    owners: Vec<(Arc<CudaStream>, bool)>,
    pub(crate) scope: Scope<'a>,
}

impl<'a> Submission<'a> {
    /// Refuses a forked child and a capturing stream.
    #[inline]
    pub(crate) fn open(stream: &'a Arc<CudaStream>) -> Result<Submission<'a>> {
        let id = StreamId::of(stream)?;
        let scope = Scope::enter(stream.context())?;
        Ok(Submission {
            stream,
            id,
            guard: None,
            more_guards: Vec::new(),
            owners: Vec::new(),
            scope,
        })
    }

    /// The address of a buffer that the work will read.
    #[inline]
    pub(crate) fn read<T>(&mut self, buffer: &'a (impl DevicePtr<T> + ?Sized)) -> Result<u64> {
        let owner = self.vet(buffer.stream())?;
        self.adopt(buffer.device_ptr(self.stream), owner, Direction::Down)
    }

    /// The address of a buffer that the work will write.
    #[inline]
    pub(crate) fn write<T>(
        &mut self,
        buffer: &'a mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<u64> {
        let owner = self.vet(buffer.stream())?;
        self.adopt(buffer.device_ptr_mut(self.stream), owner, Direction::Up)
    }

    /// Returns the buffer's own stream, if that is not ours.
    #[inline]
    fn vet(&self, owner: &Arc<CudaStream>) -> Result<Option<Arc<CudaStream>>> {
        driver::same_context(owner.context(), self.stream)?;
        Ok((owner.cu_stream() != self.stream.cu_stream()).then(|| Arc::clone(owner)))
    }

    #[inline]
    fn adopt(
        &mut self,
        (address, guard): (u64, SyncOnDrop<'a>),
        owner: Option<Arc<CudaStream>>,
        direction: Direction,
    ) -> Result<u64> {
        // An error that any thread parked makes cudarc skip the waits for earlier work.
        let mut ready = self.stream.context().check_err().map_err(Into::into);
        if let (Ok(()), Some(owner)) = (&ready, owner) {
            ready = self.order_with(owner, &guard, direction);
        }
        if let Err(error) = ready {
            // Recording would replace the mark of the earlier work with one that does not follow it.
            mem::forget(guard);
            return Err(error);
        }
        self.more_guards.extend(self.guard.replace(guard));
        Ok(address)
    }

    /// Supplies the ordering with the buffer's own stream that its guard does not.
    fn order_with(
        &mut self,
        owner: Arc<CudaStream>,
        guard: &SyncOnDrop<'_>,
        direction: Direction,
    ) -> Result<()> {
        let tracked = match guard {
            // A device lease records through a stream object of its own, and needs no help.
            SyncOnDrop::Record(Some((_, on))) if !ptr::eq(*on, &**self.stream) => return Ok(()),
            SyncOnDrop::Record(Some(_)) => [self.stream, &owner]
                .iter()
                .all(|s| s.context().is_managing_stream_synchronization()),
            _ => false,
        };
        // Tracking ends with the context's last created stream, unless the copy or the buffer
        // holds one. And a slice has one event for all its readers, so a later one hides ours.
        let lasting = !(stream::is_default(self.stream) && stream::is_default(&owner));
        let exposed = !(tracked && lasting && direction == Direction::Up);
        if exposed {
            StreamId::of(&owner)?;
        }
        if !tracked {
            self.join(&owner, self.stream)?;
        }
        match self.owners.iter_mut().find(|(known, _)| *known == owner) {
            Some((_, known_exposed)) => *known_exposed |= exposed,
            None => self.owners.push((owner, exposed)),
        }
        Ok(())
    }

    /// Makes `later` wait for all that is queued on `earlier`.
    fn join(&self, earlier: &CudaStream, later: &CudaStream) -> Result<(), Fault> {
        let event = Event::new(self.stream.context())?;
        event.get().record(earlier, &self.scope)?;
        event.get().hold_back(later, &self.scope)
    }

    #[cold]
    fn protect_from_owners(&mut self) {
        // A parked error also makes cudarc skip the record. It stays parked for its owner.
        let parked = self.stream.context().check_err();
        self.stream.context().record_err(parked);
        for (owner, exposed) in mem::take(&mut self.owners) {
            if (exposed || parked.is_err())
                && let Err(fault) = self.join(self.stream, &owner)
            {
                tracing::warn!(%fault, "cannot order a device buffer's stream; waiting instead");
                _ = stream::synchronize(self.stream);
            }
        }
    }
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        self.guard = None;
        self.more_guards.clear();
        if !self.owners.is_empty() {
            self.protect_from_owners();
        }
    }
}
