//! One pass over the queue: who is served, who waits, and for whom the pool grows.

use std::time::Instant;

use super::{
    State, Tier,
    queue::{Failure, Patience, Request},
};
use crate::carve::Block;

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
