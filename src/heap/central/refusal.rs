//! The errors of a request that gets no block, with their causes and figures.

use std::time::Duration;

use super::{
    Central, State, Tier,
    queue::{Waiter, WaitsFor},
};
use crate::base::error::{Error, Result, Returned, Shortage};
use crate::heap::carve::Class;

impl<T: Tier> Central<T> {
    /// The class for `padded` bytes, if the limit can ever hold them.
    #[inline]
    pub(crate) fn class_for(&self, requested: u128, padded: u128) -> Result<Class> {
        let bytes = usize::try_from(padded).ok().filter(|&bytes| bytes <= self.limit);
        match bytes.and_then(Class::of) {
            Some(class) => Ok(class.at_most(self.limit)),
            None => Err(self.too_large(requested)),
        }
    }

    #[cold]
    fn too_large(&self, requested: u128) -> Error {
        self.lock().counters.refusals += 1;
        Error::TooLarge {
            pool: self.tier.kind(),
            requested,
            limit: self.limit,
            buffer: Returned::NONE,
        }
    }

    pub(crate) fn time_out(
        &self,
        state: &mut State<T>,
        requested: usize,
        timeout: Duration,
    ) -> Error {
        state.counters.refusals += 1;
        Error::Timeout {
            pool: self.tier.kind(),
            requested,
            timeout,
            limit: self.limit,
            in_use: state.heap.taken(),
            in_flight: self.in_flight(state),
            buffer: Returned::NONE,
        }
    }

    /// Takes a waiter that has nothing left to wait for out of the queue.
    pub(super) fn refuse(&self, state: &mut State<T>, ticket: u64, requested: usize) -> Error {
        let mut waiter = state.queue.remove(ticket).expect("queued, with no outcome");
        if waiter.failure.is_none() && waiter.waits_for == WaitsFor::Growth {
            return self.time_out(state, requested, Duration::ZERO);
        }
        state.counters.refusals += 1;
        waiter.failure.take().unwrap_or_else(|| Error::Exhausted {
            pool: self.tier.kind(),
            requested,
            cause: state.shortage(&waiter),
            limit: self.limit,
            reserved: state.heap.reserved(),
            in_flight: self.in_flight(state),
            free: state.heap.reserved() - state.heap.taken(),
            largest_free_run: state.heap.largest_free_run(),
            buffer: Returned::NONE,
        })
    }

    fn in_flight(&self, state: &State<T>) -> usize {
        state.stats(0, self.tier.held_in_flight(&state.tier)).in_flight
    }
}

impl<T: Tier> State<T> {
    fn shortage(&self, waiter: &Waiter) -> Shortage {
        let (heap, size) = (&self.heap, waiter.class.size());
        let never_waits = waiter.waits_for == WaitsFor::Nothing;
        if waiter.is_held_up {
            Shortage::KeptForWaiter
        } else if never_waits
            && self.dropped > 0
            && heap.reserved() - heap.taken() + self.dropped >= size
        {
            Shortage::InFlight
        } else if heap.available() < size {
            Shortage::Full
        } else if never_waits && waiter.class.span() <= heap.room() {
            Shortage::NotReserved
        } else {
            Shortage::Fragmented
        }
    }
}
