//! The work that is queued on each page, and what new work must wait for.

#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::cuda::{
    self, Event, Fault, StreamId,
    order::{Access, Events, Marker, Pending, Position, Submission},
};

/// An event that follows some work on pages. Clones share it, and the last gives it back for reuse.
#[derive(Clone)]
pub(super) struct PageFence(Arc<Recorded>);

struct Recorded {
    /// `None` only while this drops.
    event: Option<Arc<Event>>,
    position: Position,
    events: Arc<Events>,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if cuda::check_process().is_ok() {
            self.events.give(self.event.take());
        }
    }
}

impl PageFence {
    pub(super) fn of(marker: &Marker, events: &Arc<Events>) -> PageFence {
        let (event, events) = (Some(Arc::clone(&marker.event)), Arc::clone(events));
        PageFence(Arc::new(Recorded { event, position: marker.position, events }))
    }

    /// A fence after all that is queued on the submission's stream.
    pub(super) fn record(work: &Submission<'_>, events: &Arc<Events>) -> Result<PageFence, Fault> {
        Ok(PageFence::of(&Marker::record(events.take(work.stream.context())?, work)?, events))
    }

    pub(super) fn event(&self) -> &Arc<Event> {
        self.0.event.as_ref().expect("present until dropped")
    }

    fn is(&self, other: &PageFence) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn is_reached_by(&self, other: &PageFence) -> bool {
        self.is(other) || self.0.position.precedes(other.0.position)
    }
}

/// The work that may still be using one page.
#[derive(Default)]
pub(super) struct PageUses {
    fences: Pending<PageFence>,
    /// Uses whose end is not marked yet. On a page that no guard borrows, it never will be.
    pub(super) unrecorded: u32,
    /// Whether one of those may write.
    pub(super) has_unrecorded_write: bool,
}

impl PageUses {
    /// Notes a use whose end is not marked yet.
    pub(super) fn begin(&mut self, access: Access) {
        self.unrecorded += 1;
        self.has_unrecorded_write |= access == Access::Write;
    }

    /// Fails if a new use conflicts with one that has no fence. The borrow of the page rules out a
    /// live guard, so that use will never have one.
    pub(super) fn check(&self, page: u32, access: Access) -> Result<()> {
        if self.has_unrecorded_write || (access == Access::Write && self.unrecorded > 0) {
            return Err(Error::invalid(format!(
                "a guard of page {page} was forgotten or could not record its use, so nothing can \
                 follow that use; drop the page"
            )));
        }
        Ok(())
    }

    /// Adds a use, and forgets those that it stands for: earlier ones on its own stream.
    pub(super) fn add(&mut self, access: Access, fence: &PageFence) {
        self.fences.add(access, fence.clone(), |old| old.is_reached_by(fence));
        if self.fences.is_crowded() {
            self.fences.prune(|old| old.event().get().confirm_done());
        }
    }

    /// Replaces all uses with one that has waited for them.
    pub(super) fn replace(&mut self, fence: &PageFence) {
        self.fences.clear();
        self.fences.of_mut(Access::Write).push(fence.clone());
    }

    /// Forgets the use that this event follows, which has ended.
    pub(super) fn forget(&mut self, event: &Arc<Event>) {
        self.fences.extract(|fence| Arc::ptr_eq(fence.event(), event));
    }
}

/// The fences that one piece of work must wait for: the latest of each other stream.
pub(super) struct Waits<'a> {
    stream: Option<StreamId>,
    /// The end of a restore, for work that waits for its layers one at a time instead.
    pub(super) except: Option<&'a PageFence>,
    fences: Vec<PageFence>,
}

impl Waits<'_> {
    /// For work on `stream`, or for the host if that is `None`.
    pub(super) fn new(stream: Option<StreamId>) -> Self {
        Waits { stream, except: None, fences: Vec::new() }
    }

    pub(super) fn add(&mut self, uses: &PageUses, access: Access) {
        for new in uses.fences.conflicts(access) {
            let is_needless = self.stream.is_some_and(|stream| stream.is(new.0.position.stream))
                || self.except.is_some_and(|except| except.is(new))
                || self.fences.iter().any(|known| new.is_reached_by(known));
            if !is_needless {
                self.fences.retain(|known| !known.is_reached_by(new));
                self.fences.push(new.clone());
            }
        }
    }

    pub(super) fn hold_back(&self, work: &Submission<'_>) -> Result<(), Fault> {
        self.fences
            .iter()
            .try_for_each(|fence| fence.event().get().hold_back(work.stream, &work.scope))
    }

    pub(super) fn block(&self) -> Result<(), Fault> {
        self.fences.iter().try_for_each(|fence| fence.event().get().wait())
    }
}
