//! How a waiter is protected from the later requests that pass it.
//!
//! Strict order deadlocks, since a worker that holds a batch may need one more lease before it lets
//! go. No order starves, since small leases can keep a long run from ever forming. So any request
//! may have any free memory, except that one *place* at a time is kept for one waiter:
//!
//! 1. A waiter gets a place once there is one where only leases that passed it are in its way.
//!    Until then, keeping anything would be no use, so a waiter that cannot be served stops no one.
//! 2. Later requests get nothing in that place, so it drains.
//! 3. A place that does not drain in time is given up. What is left in it may be a lasting lease,
//!    or one whose holder is queued. So the waiter's next place must do without all of today's
//!    leases, and those who were held up first get several times as long to run freely.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::queue::{Queue, Waiter};
use crate::heap::carve::{Block, Class, Heap, Place};

/// The least time that a place gets to drain: a few of a scheduler's time slices.
const SHORTEST_DRAIN: Duration = Duration::from_millis(10);
/// A place may take this many times as long as the last one did. So the time soon reaches that of
/// slow holders, but one lasting lease does not cost much.
const DRAIN_GROWTH: u32 = 8;
/// A place holds others up for at most this many times the longest hold that was seen lately. A
/// lease that is still out after that probably has a holder who is among them.
const HOLDS_TO_WAIT: u32 = 2;
/// After a place that held others up in vain, none is kept for this many times as long.
const PAUSE_AFTER_FAILURE: u32 = 4;
/// A search for a place looks at every block, so the next search is delayed by this much for each.
/// That keeps searching to about a tenth of the time. The first few blocks cost too little to
/// count.
const PAUSE_PER_BLOCK: Duration = Duration::from_nanos(500);
const BLOCKS_WITHOUT_PAUSE: usize = 32;

#[derive(Default)]
pub(super) struct Fairness {
    /// The blocks that are out and that passed some waiter, by address.
    passed: BTreeMap<usize, Passed>,
    /// The blocks in `passed` that dropped copies now hold, by ticket and address, and their total
    /// size.
    dropped: BTreeSet<(u64, usize)>,
    dropped_bytes: usize,
    draining: Option<Draining>,
    next_search: Option<Instant>,
    /// The class of the waiter that the last search was for. Classes take turns.
    last_searched: Option<Class>,
    last_drain: Duration,
    last_failure: Option<Instant>,
    /// The longest that a block in `passed` has been held since the last failure.
    longest_hold: Duration,
}

#[derive(Clone, Copy)]
struct Passed {
    block: Block,
    ticket: u64,
    at: Instant,
}

/// A place that is being kept for the waiter with this ticket.
struct Draining {
    ticket: u64,
    place: Place,
    started: Instant,
    deadline: Instant,
    /// When this place first made a request wait that would otherwise have been served.
    holding_up_since: Option<Instant>,
}

impl Passed {
    /// Whether the waiter may expect this block back soon.
    fn is_recent_for(&self, ticket: u64, waiter: &Waiter) -> bool {
        self.ticket > ticket && waiter.place_lost_at.is_none_or(|lost| self.at > lost)
    }
}

impl Fairness {
    /// The memory that the request with this ticket may not have.
    pub(super) fn closed_to(&self, ticket: u64) -> &Place {
        let draining = self.draining.as_ref().filter(|draining| draining.ticket < ticket);
        draining.map_or(Place::NONE, |draining| &draining.place)
    }

    /// When the place must be given up, if some request is waiting for that.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let draining = self.draining.as_ref()?;
        draining.holding_up_since.map(|_| draining.deadline)
    }

    /// Puts off the next search, by longer in a heap where it costs more.
    pub(super) fn delay_search(&mut self, heap: &Heap, now: Instant) {
        let blocks = heap.blocks().saturating_sub(BLOCKS_WITHOUT_PAUSE);
        let pause = PAUSE_PER_BLOCK.saturating_mul(blocks.try_into().unwrap_or(u32::MAX));
        self.next_search = self.next_search.max(Some(now + pause));
    }

    /// Looks for a place for one of the waiters that the request `passing` is about to pass.
    pub(super) fn search(&mut self, heap: &Heap, queue: &Queue, passing: u64, now: Instant) {
        if self.draining.is_some() || self.next_search.is_some_and(|next| now < next) {
            return;
        }
        let had_its_turn = |class| self.last_searched.is_some_and(|last| class >= last);
        let blocked = queue.front().take_while(|&(ticket, _)| ticket < passing);
        let next = (blocked.filter(|(_, waiter)| waiter.was_blocked))
            .min_by_key(|(_, waiter)| (had_its_turn(waiter.class), Reverse(waiter.class)));
        let Some((ticket, waiter)) = next else { return };
        self.last_searched = Some(waiter.class);
        self.delay_search(heap, now);

        let recent = || self.passed.values().filter(|passed| passed.is_recent_for(ticket, waiter));
        let returning = recent().map(|passed| passed.block);
        let Some(place) = heap.find_place(waiter.class, waiter.may_grow(), returning) else {
            return;
        };
        let in_place = recent().filter(|passed| place.overlaps(&passed.block.range()));
        if let Some(oldest) = in_place.map(|passed| passed.at).min() {
            self.note_hold(oldest, now);
        }
        let deadline = now + SHORTEST_DRAIN.max(DRAIN_GROWTH * self.last_drain);
        self.draining =
            Some(Draining { ticket, place, started: now, deadline, holding_up_since: None });
    }

    /// Notes that a request must wait only because the place is closed to it.
    pub(super) fn holds_up(&mut self, now: Instant) {
        if let Some(draining @ Draining { holding_up_since: None, .. }) = &mut self.draining {
            let most = SHORTEST_DRAIN.max(HOLDS_TO_WAIT * self.longest_hold);
            draining.deadline = draining.deadline.min(now + most);
            draining.holding_up_since = Some(now);
        }
    }

    pub(super) fn served(&mut self, ticket: u64, now: Instant) {
        if let Some(draining) = self.draining.take_if(|draining| draining.ticket == ticket) {
            self.last_drain = now - draining.started;
        }
    }

    /// Gives up a place whose time is over, or whose waiter has left without a block.
    pub(super) fn expire(&mut self, queue: &mut Queue, now: Instant) {
        let is_over = |d: &mut Draining| now >= d.deadline || !queue.contains(d.ticket);
        let Some(draining) = self.draining.take_if(is_over) else { return };
        if let Some(waiter) = queue.get_mut(draining.ticket) {
            waiter.place_lost_at = Some(now);
            waiter.has_place.set(false);
        }
        let ended = now.min(draining.deadline);
        let held_up = draining.holding_up_since.map_or(Duration::ZERO, |since| ended - since);
        self.next_search = self.next_search.max(Some(ended + PAUSE_AFTER_FAILURE * held_up));
        self.last_drain = ended - draining.started;
        (self.last_failure, self.longest_hold) = (Some(now), Duration::ZERO);
    }

    /// Forgets who passed whom, once nobody waits.
    pub(super) fn clear(&mut self) {
        self.passed.clear();
        self.dropped.clear();
        (self.dropped_bytes, self.longest_hold) = (0, Duration::ZERO);
    }

    /// Whether some of these `bytes` of dropped copies belong to requests that did not pass the
    /// waiter. Only those are sure to be worth waiting for, since later requests could drop copies
    /// for ever.
    pub(super) fn has_older_copy(&self, ticket: u64, bytes: usize) -> bool {
        bytes > self.dropped_bytes || self.dropped.first().is_some_and(|&(first, _)| first < ticket)
    }

    /// The blocks that passed the waiter, and that are dropped copies or will soon be back.
    pub(super) fn returning(&self, ticket: u64, waiter: &Waiter) -> impl Iterator<Item = Block> {
        let is_returning = move |passed: &&Passed| {
            passed.is_recent_for(ticket, waiter)
                || self.dropped.contains(&(passed.ticket, passed.block.addr))
        };
        self.passed.values().filter(is_returning).map(|passed| passed.block)
    }

    pub(super) fn passed(&mut self, block: Block, ticket: u64, now: Instant) {
        self.passed.insert(block.addr, Passed { block, ticket, at: now });
    }

    #[inline]
    pub(super) fn is_tracking(&self) -> bool {
        !self.passed.is_empty()
    }

    pub(super) fn was_dropped(&mut self, block: Block) {
        if let Some(passed) = self.passed.get(&block.addr) {
            self.dropped.insert((passed.ticket, block.addr));
            self.dropped_bytes += block.size();
        }
    }

    pub(super) fn came_back(&mut self, block: Block, now: Instant) {
        if let Some(passed) = self.passed.remove(&block.addr) {
            if self.dropped.remove(&(passed.ticket, block.addr)) {
                self.dropped_bytes -= block.size();
            }
            self.note_hold(passed.at, now);
        }
    }

    /// Time before the last failure does not count, since the holder may have been held up then.
    fn note_hold(&mut self, since: Instant, now: Instant) {
        let since = self.last_failure.map_or(since, |failure| failure.max(since));
        self.longest_hold = self.longest_hold.max(now - since);
    }
}
