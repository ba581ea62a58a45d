//! The fences of one lease's own uses: one for each stream and kind of access.
//!
//! A lease may be used on any number of streams, so fences that are no longer needed must go. One
//! can go once its work has ended and it is *closed*: no guard or kernel argument will record it.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, sync::Arc};

use cudarc::driver::CudaStream;

use super::{fence::Fence, uses::Access};
use crate::{
    driver::{Fault, StreamId, stream},
    flight::Guards,
};

/// This many fences are kept without question. A pipeline has fewer, and so makes no new ones.
pub(super) const FEW: usize = 8;

struct Use {
    access: Access,
    fence: Arc<Fence>,
    /// The handle of a created stream, and the clock when it was first seen with this id.
    handle: Option<(usize, u64)>,
    /// cudarc's guards that borrow the fence, and the clock when the latest was made.
    guards: Guards,
    guarded_at: u64,
}

#[derive(Default)]
pub(super) struct LeaseFences {
    /// Sorted by access and then by stream, so the writes come first.
    uses: Vec<Use>,
    /// Ticks for each new fence and guard.
    clock: u64,
    /// The clock when the lease was last borrowed exclusively. No guard from before is alive.
    unshared_at: u64,
    /// How many fences the last pruning left. The next waits for twice as many, so that each use
    /// pays for a constant share of it.
    after_pruning: usize,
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
        let (count, again) = match access {
            Access::Write => (self.uses.len(), None),
            Access::Read => (
                self.uses.partition_point(|each| each.access == Access::Write),
                stream.and_then(|stream| self.find(access, stream).ok()),
            ),
        };
        self.uses[..count].iter().chain(again.map(|at| &self.uses[at])).map(|each| &each.fence)
    }

    /// The fence for this kind of use, which `make` supplies if there is none.
    pub(super) fn fence(
        &mut self,
        access: Access,
        (stream, id): (&CudaStream, StreamId),
        make: impl FnOnce() -> Result<Arc<Fence>, Fault>,
    ) -> Result<&Arc<Fence>, Fault> {
        let found = self.find(access, id);
        if let Err(at) = found {
            self.clock += 1;
            let handle =
                (!stream::is_default(stream)).then(|| (stream.cu_stream().addr(), self.clock));
            let (fence, guards) = (make()?, Guards::default());
            self.uses.insert(at, Use { access, fence, handle, guards, guarded_at: 0 });
        }
        let (Ok(at) | Err(at)) = found;
        Ok(&self.uses[at].fence)
    }

    /// Keeps a fence for as long as a guard that is about to borrow it may be alive.
    pub(super) fn add_guard(&mut self, access: Access, stream: StreamId) -> &Fence {
        let at = self.find(access, stream).expect("the use has begun");
        let lent = &mut self.uses[at];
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
        if self.uses.len() > FEW.max(2 * self.after_pruning) {
            let mut closed = self.closed().into_iter();
            self.uses.retain(|each| !(closed.next() == Some(true) && each.fence.is_done()));
            self.after_pruning = self.uses.len();
            self.uses.shrink_to(2 * self.after_pruning + FEW);
        }
    }

    /// The closed fences, if there are many, for a write on `stream` that is about to follow them.
    pub(super) fn replaceable(&self, stream: StreamId) -> Vec<(Access, StreamId)> {
        if self.uses.len() <= FEW {
            return Vec::new();
        }
        let closed = self.uses.iter().zip(self.closed()).filter(|(_, closed)| *closed);
        closed.map(|(each, _)| each.key()).filter(|&key| key != (Access::Write, stream)).collect()
    }

    /// Forgets what [`Self::replaceable`] gave, now that the write's fence follows it.
    pub(super) fn forget(&mut self, keys: &[(Access, StreamId)]) {
        self.uses.retain(|each| keys.binary_search(&each.key()).is_err());
        self.after_pruning = self.after_pruning.min(self.uses.len());
    }

    /// Takes out the fences that `leaves` picks. The lease has ended, so all are closed.
    pub(super) fn extract(
        &mut self,
        mut leaves: impl FnMut(&Arc<Fence>) -> bool,
    ) -> impl Iterator<Item = Arc<Fence>> {
        self.after_pruning = 0;
        self.uses.extract_if(.., move |each| leaves(&each.fence)).map(|each| each.fence)
    }

    fn find(&self, access: Access, stream: StreamId) -> Result<usize, usize> {
        self.uses.binary_search_by_key(&(access, stream), Use::key)
    }

    /// Says of each fence whether it is closed.
    ///
    /// A guard that cudarc dropped is still counted. But it borrowed its stream, so it is gone if
    /// that stream is, which is certain once the driver has given the handle to another stream.
    fn closed(&self) -> Vec<bool> {
        let mut holders = BTreeMap::new();
        for each in &self.uses {
            if let Some((handle, since)) = each.handle {
                let holder = holders.entry(handle).or_insert((since, each.fence.stream));
                *holder = (*holder).max((since, each.fence.stream));
            }
        }
        let is_closed = |each: &Use| {
            let destroyed = each.handle.is_some_and(|(h, _)| holders[&h].1 != each.fence.stream);
            let guarded = each.guarded_at > self.unshared_at && each.guards.any() && !destroyed;
            // A kernel argument has a reference of its own.
            !guarded && Arc::strong_count(&each.fence) == 1
        };
        self.uses.iter().map(is_closed).collect()
    }
}

impl Use {
    fn key(&self) -> (Access, StreamId) {
        (self.access, self.fence.stream)
    }
}
