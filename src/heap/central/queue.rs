//! The requests that no free run could serve, and their outcomes.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    task::Waker,
    time::Instant,
};

use crate::base::error::{Error, Result};
use crate::cuda::driver::Fault;
use crate::heap::carve::{Block, Class};

/// What a request waits for. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WaitsFor {
    /// It only takes back cached blocks and ended copies.
    Nothing,
    Growth,
    Copies,
    /// Such a request is a *sleeper*: its caller sleeps, and the helper thread acts for it.
    Holders,
}

/// A request in the queue.
pub(super) struct Waiter {
    pub(super) class: Class,
    pub(super) waits_for: WaitsFor,
    pub(super) waker: Option<Waker>,
    /// Why growing for it failed. It then waits only for dropped copies.
    pub(super) failure: Option<Error>,
    /// Whether it has ever needed other blocks to come back. It may then have a place kept for it,
    /// even while the pool grows for it, since later requests could undo what came back.
    pub(super) was_blocked: bool,
    /// Whether it has been refused free memory that is kept for an earlier waiter.
    pub(super) is_held_up: bool,
    /// When a place that was kept for it was last given up.
    pub(super) place_lost_at: Option<Instant>,
    /// Set once a search has shown that the blocks due to come back would make room for this waiter
    /// with no growth. That search looks at every run, so it is not repeated.
    pub(super) has_place: Cell<bool>,
}

impl Waiter {
    pub(super) fn may_grow(&self) -> bool {
        self.waits_for >= WaitsFor::Growth && self.failure.is_none()
    }

    pub(super) fn is_sleeper(&self) -> bool {
        self.waits_for == WaitsFor::Holders
    }
}

/// Waiters are known by their *ticket*, a number that counts up.
#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<u64, Waiter>,
    sleepers: BTreeSet<(Class, u64)>,
    /// The waiters that could be served next. Of the sleepers in one size class, only the oldest is
    /// here. So however many futures queue, this has at most one entry for each class and each
    /// thread.
    front: BTreeSet<u64>,
    pub(super) outcomes: BTreeMap<u64, Result<Block, Failure>>,
    last_ticket: u64,
    /// The waiter that the pool should grow for next.
    pub(super) grower: Option<u64>,
    /// The wakers of waiters that have an outcome, to be called once the lock is released.
    pub(super) to_wake: Vec<Waker>,
    /// How often a waiter has been looked at, which is how tests measure the queue's cost.
    #[cfg(feature = "__audit")]
    pub(super) looks: Cell<u64>,
}

/// Why a waiter got no block. A fault becomes an [`Error`] only outside the lock, because looking
/// up its name is a driver call.
pub(super) enum Failure {
    Error(Error),
    Lost(Fault),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        match failure {
            Failure::Error(error) => error,
            Failure::Lost(fault) => fault.lost(),
        }
    }
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn contains(&self, ticket: u64) -> bool {
        self.waiters.contains_key(&ticket)
    }

    /// The waiter with this ticket, which is still queued.
    pub(super) fn waiter(&self, ticket: u64) -> &Waiter {
        #[cfg(feature = "__audit")]
        self.looks.set(self.looks.get() + 1);
        &self.waiters[&ticket]
    }

    pub(super) fn get_mut(&mut self, ticket: u64) -> Option<&mut Waiter> {
        self.waiters.get_mut(&ticket)
    }

    /// The waiters that could be served next, oldest first.
    pub(super) fn front(&self) -> impl Iterator<Item = (u64, &Waiter)> {
        self.front.iter().map(|&ticket| (ticket, self.waiter(ticket)))
    }

    /// The oldest of [`Self::front`] that came after `ticket`. No waiter has ticket 0.
    pub(super) fn front_after(&self, ticket: u64) -> Option<u64> {
        self.front.range(ticket + 1..).next().copied()
    }

    pub(super) fn any_sleeper(&self) -> Option<u64> {
        self.sleepers.first().map(|&(_, ticket)| ticket)
    }

    pub(super) fn next_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub(super) fn push(&mut self, class: Class, waits_for: WaitsFor) -> u64 {
        let ticket = self.next_ticket();
        let waiter = Waiter {
            class,
            waits_for,
            waker: None,
            failure: None,
            was_blocked: false,
            is_held_up: false,
            place_lost_at: None,
            has_place: Cell::new(false),
        };
        if waiter.is_sleeper() {
            self.sleepers.insert((class, ticket));
            self.advance(class);
        } else {
            self.front.insert(ticket);
        }
        self.waiters.insert(ticket, waiter);
        ticket
    }

    pub(super) fn remove(&mut self, ticket: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.front.remove(&ticket);
        self.grower.take_if(|grower| *grower == ticket);
        if self.sleepers.remove(&(waiter.class, ticket)) {
            self.advance(waiter.class);
        }
        Some(waiter)
    }

    /// Ends a waiter's wait.
    pub(super) fn finish(&mut self, ticket: u64, outcome: Result<Block, Failure>) {
        if let Some(waiter) = self.remove(ticket) {
            self.outcomes.insert(ticket, outcome);
            self.to_wake.extend(waiter.waker);
        }
    }

    pub(super) fn fail_all(&mut self, fault: Fault) {
        while let Some(ticket) = self.front_after(0) {
            self.finish(ticket, Err(Failure::Lost(fault)));
        }
    }

    /// Brings the oldest sleeper of the class to the front.
    fn advance(&mut self, class: Class) {
        let oldest = self.sleepers.range((class, 0)..=(class, u64::MAX)).next();
        self.front.extend(oldest.map(|&(_, ticket)| ticket));
    }
}
