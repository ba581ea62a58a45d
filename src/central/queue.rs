//! The requests that no free run could serve, and the order in which they are served.

use std::{collections::BTreeMap, task::Waker, time::Instant};

use super::{State, Tier, fairness::Fairness};
use crate::{
    Error, Result,
    carve::{Block, Class},
    driver::Fault,
};

/// How far a request will go. Each does all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Patience {
    Reclaims,
    Grows,
    WaitsForCopies,
    /// Its caller sleeps, and the helper thread acts for it.
    WaitsForHolders,
}

pub(super) struct Request {
    pub(super) class: Class,
    pub(super) patience: Patience,
    pub(super) waker: Option<Waker>,
    /// Why growing for it failed. It then waits only for dropped copies.
    pub(super) failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) requests: BTreeMap<u64, Request>,
    pub(super) outcomes: BTreeMap<u64, Result<Block, Failure>>,
    tickets: u64,
    /// No queued request is smaller than this.
    smallest: usize,
    /// How many queued requests wait for holders, and how many have a `failure`.
    pub(super) sleepers: usize,
    pub(super) failures: usize,
    /// The request that the pool should grow for next.
    pub(super) grower: Option<u64>,
    pub(super) fairness: Fairness,
    woken: Vec<Waker>,
}

/// An error, or what makes one: naming a fault is a driver call, and so not for under the lock.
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
        self.requests.is_empty()
    }

    pub(super) fn push(&mut self, class: Class, patience: Patience) -> u64 {
        self.smallest =
            if self.is_empty() { class.size() } else { self.smallest.min(class.size()) };
        self.sleepers += usize::from(patience == Patience::WaitsForHolders);
        self.tickets += 1;
        self.requests.insert(self.tickets, Request { class, patience, waker: None, failure: None });
        self.tickets
    }

    pub(super) fn remove(&mut self, ticket: u64) -> Option<Request> {
        let request = self.requests.remove(&ticket)?;
        self.sleepers -= usize::from(request.patience == Patience::WaitsForHolders);
        self.failures -= usize::from(request.failure.is_some());
        Some(request)
    }

    pub(super) fn note_failure(&mut self, ticket: u64, error: Error) {
        if let Some(request) = self.requests.get_mut(&ticket) {
            self.failures += usize::from(request.failure.replace(error).is_none());
        }
    }

    /// Ends a request with the outcome that `decide` makes of its failure, if it has one.
    pub(super) fn finish(
        &mut self,
        ticket: u64,
        decide: impl FnOnce(Option<Error>) -> Result<Block, Failure>,
    ) {
        if let Some(request) = self.remove(ticket) {
            self.outcomes.insert(ticket, decide(request.failure));
            self.woken.extend(request.waker);
        }
    }

    pub(super) fn fail_all(&mut self, fault: Fault) {
        while let Some(&ticket) = self.requests.keys().next() {
            self.finish(ticket, |_| Err(Failure::Lost(fault)));
        }
    }

    pub(super) fn take_woken(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.woken)
    }
}

/// What a pass over the queue found for one request.
enum Turn {
    Done(Result<Block, Failure>),
    /// It needs no freed memory kept for it.
    Aside,
    Blocked,
}

impl<T: Tier> State<T> {
    /// Serves what can be served, oldest first, and picks the request to grow for.
    pub(super) fn serve(&mut self) {
        self.queue.grower = None;
        let (mut blocked, mut next) = (false, 0);
        while let Some((&ticket, request)) = self.queue.requests.range(next..).next() {
            next = ticket + 1;
            let size = request.class.size();
            if blocked && !self.queue.fairness.lets_pass(size) {
                if self.queue.fairness.lets_pass(self.queue.smallest) { continue } else { break }
            }
            match self.turn(ticket) {
                Turn::Done(outcome) => {
                    if let (true, Ok(block)) = (blocked, &outcome) {
                        self.queue.fairness.passed(*block);
                    }
                    self.queue.finish(ticket, |_| outcome);
                }
                Turn::Blocked if !blocked => {
                    blocked = true;
                    self.queue.fairness.protect(ticket, size, self.spare(), Instant::now());
                }
                Turn::Blocked | Turn::Aside => {}
            }
        }
        if !blocked {
            self.queue.fairness.clear();
        }
    }

    fn turn(&mut self, ticket: u64) -> Turn {
        let Request { class, patience, ref failure, .. } = self.queue.requests[&ticket];
        let may_grow = patience >= Patience::Grows && failure.is_none();
        if let Some(block) = self.heap.take(class) {
            self.stats.cache_misses += 1;
            return Turn::Done(Ok(block));
        }
        let copies_may_help = self.copies_may_help(ticket);
        if may_grow && self.is_changing() {
            if class.span() <= self.room() {
                return Turn::Aside;
            }
        } else if may_grow {
            match self.heap.plan(class, self.stats.limit) {
                Some(plan) if plan.traded.is_empty() => {
                    self.queue.grower = Some(ticket);
                    return Turn::Aside;
                }
                // Trading is the last resort: it waits for all work on the GPU.
                Some(_) if copies_may_help && self.heap.has_chunk_for(class) => {}
                Some(_) => {
                    self.queue.grower = Some(ticket);
                    return Turn::Blocked;
                }
                None => {
                    let lost = self.stats.written_off;
                    let hopeless =
                        self.heap.taken() == lost || class.size() > self.stats.limit - lost;
                    if let (true, Some(fault)) = (hopeless, self.lost_by) {
                        return Turn::Done(Err(Failure::Lost(fault)));
                    }
                }
            }
        }
        match copies_may_help || (may_grow && patience == Patience::WaitsForHolders) {
            true => Turn::Blocked,
            false => Turn::Aside,
        }
    }

    /// Whether this queued request should wait for the dropped copies to end.
    pub(super) fn copies_may_help(&self, ticket: u64) -> bool {
        let request = &self.queue.requests[&ticket];
        let unreachable = if request.failure.is_some() { self.room() } else { 0 };
        request.patience >= Patience::WaitsForCopies
            && self.dropped > self.queue.fairness.futile_for(ticket)
            && self.spare() - unreachable + self.dropped >= request.class.size()
    }

    /// Whether a resize is under way or due.
    pub(super) fn is_changing(&self) -> bool {
        self.resizing || self.queue.grower.is_some()
    }

    /// Whether growing cannot be counted on for the queue: it has more than one request, or one
    /// that does not fit under the limit, or the source has failed.
    pub(super) fn is_short(&self) -> bool {
        let Some(first) = self.queue.requests.values().next() else { return false };
        let grows = first.patience >= Patience::Grows && first.failure.is_none();
        self.queue.requests.len() > 1 || !grows || first.class.span() > self.room()
    }

    /// Bytes of the limit that are not reserved.
    pub(crate) fn room(&self) -> usize {
        self.stats.limit - self.heap.reserved()
    }

    /// Bytes of the limit that are not taken.
    pub(super) fn spare(&self) -> usize {
        self.stats.limit - self.heap.taken()
    }
}
