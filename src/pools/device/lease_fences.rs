//! The fences of one lease's own uses: one for each stream and kind of access.
//!
//! A lease may be used on any number of streams, so fences that are no longer needed must go. One
//! can go once its work has ended and it is *closed*: no guard or kernel argument will record it.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, sync::Arc};

use crate::cuda::{
    driver::{Fault, StreamId, StreamRef, stream},
    order::{Access, FEW, Fence, Guards, Pending},
};

struct Use {
    fence: Arc<Fence>,
    /// The handle of a created stream, and the clock when it was first seen with this id.
    handle: Option<(usize, u64)>,
    /// cudarc's guards that borrow the fence, and the clock when the latest was made.
    guards: Guards,
    guarded_at: u64,
}

#[derive(Default)]
pub(super) struct LeaseFences {
    /// Sorted by stream.
    uses: Pending<Use>,
    /// Ticks for each new fence and guard.
    clock: u64,
    /// The clock when the lease was last borrowed exclusively. No guard from before is alive.
    unshared_at: u64,
}

impl LeaseFences {
    /// Notes that no guard is alive.
    #[inline]
    pub(super) fn unshare(&mut self) {
        self.unshared_at = self.clock;
    }

    #[inline]
    pub(super) fn fences(&self) -> impl Iterator<Item = &Arc<Fence>> {
        self.uses.iter().map(|each| &each.fence)
    }

    /// The fences that a new use must follow. That includes the fence that it will record again,
    /// since on a driver without stream ids that one may have been another stream's.
    pub(super) fn conflicts(
        &self,
        access: Access,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = &Arc<Fence>> {
        let again =
            stream.filter(|_| access == Access::Read).and_then(|id| self.find(access, id).ok());
        let again = again.map(|at| &self.uses.of(access)[at]);
        self.uses.conflicts(access).chain(again).map(|each| &each.fence)
    }

    /// The fence for this kind of use, which `make` supplies if there is none.
    pub(super) fn fence(
        &mut self,
        access: Access,
        (stream, id): (StreamRef<'_>, StreamId),
        make: impl FnOnce() -> Result<Arc<Fence>, Fault>,
    ) -> Result<&Arc<Fence>, Fault> {
        let found = self.find(access, id);
        if let Err(at) = found {
            self.clock += 1;
            let handle =
                (!stream::is_default(stream)).then(|| (stream.cu_stream().addr(), self.clock));
            let (fence, guards) = (make()?, Guards::default());
            self.uses.of_mut(access).insert(at, Use { fence, handle, guards, guarded_at: 0 });
        }
        let (Ok(at) | Err(at)) = found;
        Ok(&self.uses.of(access)[at].fence)
    }

    /// Keeps a fence for as long as a guard that is about to borrow it may be alive.
    pub(super) fn add_guard(&mut self, access: Access, stream: StreamId) -> &Fence {
        let at = self.find(access, stream).expect("the use has begun");
        let lent = &mut self.uses.of_mut(access)[at];
        if lent.guarded_at <= self.unshared_at {
            lent.guards.clear();
        }
        self.clock += 1;
        lent.guarded_at = self.clock;
        lent.guards.add(lent.fence.cudarc_event());
        &lent.fence
    }

    /// Forgets closed fences whose work has ended, if many have piled up.
    pub(super) fn prune(&mut self) {
        if self.uses.is_crowded() {
            let mut closed = self.closed().into_iter();
            self.uses.prune(|each| closed.next() == Some(true) && each.fence.is_done());
        }
    }

    /// The closed fences, if there are many, for a write on `stream` that is about to follow them. They
    /// are known by their addresses, in order.
    pub(super) fn replaceable(&self, stream: StreamId) -> Vec<*const Fence> {
        if self.uses.len() <= FEW {
            return Vec::new();
        }
        let own =
            self.find(Access::Write, stream).map(|at| self.uses.of(Access::Write)[at].address());
        let closed = self.uses.iter().zip(self.closed()).filter(|(_, closed)| *closed);
        let mut fences = Vec::from_iter(
            closed.map(|(each, _)| each.address()).filter(|&fence| Ok(fence) != own),
        );
        fences.sort_unstable();
        fences
    }

    /// Forgets what [`Self::replaceable`] gave, now that the write's fence follows it.
    pub(super) fn forget(&mut self, fences: &[*const Fence]) {
        self.uses.extract(|each| fences.binary_search(&each.address()).is_ok());
    }

    /// Takes out the fences that `leaves` picks. The lease has ended, so all are closed.
    pub(super) fn extract(
        &mut self,
        mut leaves: impl FnMut(&Arc<Fence>) -> bool,
    ) -> impl Iterator<Item = Arc<Fence>> {
        self.uses.extract(|each| leaves(&each.fence)).into_iter().map(|each| each.fence)
    }

    fn find(&self, access: Access, stream: StreamId) -> Result<usize, usize> {
        self.uses.of(access).binary_search_by_key(&stream, |each| each.fence.stream)
    }

    /// Says of each fence whether it is closed.
    ///
    /// A guard that cudarc dropped is still counted. But it borrowed its stream, so it is gone if
    /// that stream is, which is certain once the driver has given the handle to another stream.
    fn closed(&self) -> Vec<bool> {
        let mut holders = BTreeMap::new();
        for each in self.uses.iter() {
            if let Some((handle, since)) = each.handle {
                let holder = holders.entry(handle).or_insert((since, each.fence.stream));
                *holder = (*holder).max((since, each.fence.stream));
            }
        }
        let is_closed = |each: &Use| {
            let destroyed = each.handle.is_some_and(|(h, _)| holders[&h].1 != each.fence.stream);
            let guarded = each.guarded_at > self.unshared_at && each.guards.any() && !destroyed;
            // A kernel argument has a reference of its own. It takes the lease's lock between recording
            // and dropping that, so the count needs no ordering.
            !guarded && Arc::strong_count(&each.fence) == 1
        };
        self.uses.iter().map(is_closed).collect()
    }
}

impl Use {
    fn address(&self) -> *const Fence {
        Arc::as_ptr(&self.fence)
    }
}
