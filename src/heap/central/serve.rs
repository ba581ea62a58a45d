//! One pass over the queue: who is served, who waits, and for whom the pool grows.

use std::time::Instant;

use super::{
    State, Tier,
    queue::{Failure, WaitsFor},
};
use crate::cuda::driver::Fault;
use crate::heap::carve::{Block, Class, Place};

/// What growing the pool can do for a waiter that no free run serves.
#[derive(Clone, Copy, Debug)]
pub(super) enum Growth {
    /// The waiter may not grow the pool, or the source has refused it.
    Forbidden,
    /// It fits under the limit, once the resize that is under way has ended.
    AfterResize,
    WithinLimit,
    /// It needs free chunks to be traded, which waits for all work on the GPU.
    ByTrade,
    /// It needs blocks to come back first.
    NotYet,
    /// It needs blocks that this fault has written off.
    Never(Fault),
}

/// What a pass decides for such a waiter.
#[derive(Clone, Copy, Debug)]
pub(super) enum Verdict {
    Grow,
    /// As `Grow`, but later requests could still take the chunks that it needs.
    Trade,
    /// It waits for blocks to come back.
    Blocked,
    /// It needs nothing that others hold: it waits for a resize, or is about to be refused.
    Unblocked,
    Fail(Fault),
}

impl Verdict {
    pub(super) fn of(growth: Growth, waits_for: WaitsFor, copies_help: impl Fn() -> bool) -> Self {
        match growth {
            Growth::AfterResize => Verdict::Unblocked,
            Growth::WithinLimit => Verdict::Grow,
            Growth::Never(fault) => Verdict::Fail(fault),
            Growth::NotYet if waits_for == WaitsFor::Holders => Verdict::Blocked,
            _ if copies_help() => Verdict::Blocked,
            Growth::ByTrade => Verdict::Trade,
            Growth::NotYet | Growth::Forbidden => Verdict::Unblocked,
        }
    }
}

impl<T: Tier> State<T> {
    /// Serves what can be served, oldest first, and picks the waiter to grow for.
    pub(super) fn serve(&mut self) {
        let (now, mut last) = (self.clock.now(), 0);
        self.queue.grower = None;
        self.fairness.expire(&mut self.queue, now);
        while let Some(ticket) = self.queue.front_after(last) {
            let waiter = self.queue.waiter(ticket);
            match self.carve_for(waiter.class, ticket, waiter.may_grow(), now) {
                Some(block) => {
                    self.fairness.served(ticket, now);
                    self.queue.finish(ticket, Ok(block));
                }
                None => self.judge(ticket, now),
            }
            last = ticket;
        }
        if self.queue.is_empty() {
            self.fairness.clear();
        }
    }

    /// Carves a block for the request with this ticket, out of the memory that it may have.
    pub(super) fn carve_for(
        &mut self,
        class: Class,
        ticket: u64,
        may_grow: bool,
        now: Instant,
    ) -> Option<Block> {
        if class.size() > self.heap.available() {
            return None;
        }
        let passes = self.queue.front_after(0).is_some_and(|oldest| oldest < ticket);
        if passes {
            self.fairness.search(&self.heap, &self.queue, ticket, now);
        }
        let block = self.heap.take_outside(class, self.fairness.closed_to(ticket), may_grow)?;
        if passes {
            self.fairness.passed(block, ticket, now);
        }
        self.counters.cache_misses += 1;
        Some(block)
    }

    fn judge(&mut self, ticket: u64, now: Instant) {
        let (waiter, closed) = (self.queue.waiter(ticket), self.fairness.closed_to(ticket));
        let (class, growth) = (waiter.class, self.growth(ticket, closed));
        let verdict = Verdict::of(growth, waiter.waits_for, || match growth {
            // A copy is worth waiting for only if it would make the trade needless.
            Growth::ByTrade => self.heap.has_chunk_for(class) && self.copies_help(ticket, false),
            _ => self.copies_may_help(ticket),
        });
        let is_held_up = closed != Place::NONE
            && matches!(growth, Growth::NotYet | Growth::Forbidden)
            && (self.heap.fits(class)
                || waiter.may_grow() && self.heap.plan(class, Place::NONE).is_some());
        if is_held_up {
            self.fairness.holds_up(now);
        }
        let waiter = self.queue.get_mut(ticket).expect("it is at the front");
        waiter.is_held_up = is_held_up;
        waiter.was_blocked |= matches!(verdict, Verdict::Blocked | Verdict::Trade);
        match verdict {
            Verdict::Grow | Verdict::Trade => self.queue.grower = Some(ticket),
            Verdict::Fail(fault) => self.queue.finish(ticket, Err(Failure::Lost(fault))),
            Verdict::Blocked | Verdict::Unblocked => {}
        }
    }

    fn growth(&self, ticket: u64, closed: &Place) -> Growth {
        let (waiter, heap, lost) = (self.queue.waiter(ticket), &self.heap, self.written_off);
        if !waiter.may_grow() {
            return Growth::Forbidden;
        }
        if self.is_resize_pending() {
            let fits = waiter.class.span() <= heap.room();
            return if fits { Growth::AfterResize } else { Growth::NotYet };
        }
        let is_hopeless = heap.taken() == lost || waiter.class.size() > heap.limit() - lost;
        match (heap.plan(waiter.class, closed), self.lost_by) {
            (Some(plan), _) if plan.traded.is_empty() => Growth::WithinLimit,
            (Some(_), _) => Growth::ByTrade,
            (None, Some(fault)) if is_hopeless => Growth::Never(fault),
            (None, _) => Growth::NotYet,
        }
    }

    /// Whether this waiter should wait for the dropped copies to end.
    pub(super) fn copies_may_help(&self, ticket: u64) -> bool {
        self.copies_help(ticket, self.queue.waiter(ticket).may_grow())
    }

    /// As [`Self::copies_may_help`], given whether the pool may grow or trade once they have.
    fn copies_help(&self, ticket: u64, then_grow: bool) -> bool {
        let waiter = self.queue.waiter(ticket);
        let unreachable = if waiter.may_grow() { 0 } else { self.heap.room() };
        let bytes = self.heap.available() - unreachable + self.dropped;
        if waiter.waits_for < WaitsFor::Copies || self.dropped == 0 || bytes < waiter.class.size() {
            return false;
        }
        // Later requests may drop copies for ever, so theirs count only if they can make a place.
        let find_place = |may_grow| {
            let returning = self.fairness.returning(ticket, waiter);
            self.heap.find_place(waiter.class, may_grow, returning).is_some()
        };
        if self.fairness.has_older_copy(ticket, self.dropped) || waiter.has_place.get() {
            return true;
        }
        waiter.has_place.set(find_place(false));
        waiter.has_place.get() || then_grow && find_place(true)
    }

    /// Whether a resize is under way or due.
    pub(super) fn is_resize_pending(&self) -> bool {
        self.resizer.is_some() || self.queue.grower.is_some()
    }

    /// Whether growing cannot be counted on for the queue: it has more than one waiter, or one
    /// that does not fit under the limit, or the source has failed.
    pub(super) fn is_short(&self) -> bool {
        self.queue.front().next().is_some_and(|(_, first)| {
            self.queue.len() > 1 || !first.may_grow() || first.class.span() > self.heap.room()
        })
    }
}
