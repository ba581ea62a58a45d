//! All that is under the central lock, and the ways for a tier to change it.

use std::{
    thread::ThreadId,
    time::{Duration, Instant},
};

use super::{Tier, fairness::Fairness, helper, queue::Queue, switch::Caches};
use crate::base::stats::{ClassRow, ClassStats, Stats};
use crate::cuda::driver::Fault;
use crate::heap::carve::{Block, Class, Heap};

pub(crate) struct State<T: Tier> {
    pub(super) heap: Heap,
    pub(super) caches: Caches,
    pub(super) queue: Queue,
    pub(super) fairness: Fairness,
    pub(crate) tier: T::Locked,
    /// Bytes of blocks that come back by themselves when their copies end.
    pub(super) dropped: usize,
    /// Bytes of blocks and chunks that may never come back.
    pub(super) written_off: usize,
    /// The latest fault that caused a write-off.
    pub(super) lost_by: Option<Fault>,
    /// The thread that is growing or trimming. Only one does at a time, so the limit always holds.
    pub(super) resizer: Option<ThreadId>,
    pub(super) helper: helper::Status,
    pub(super) counters: Counters,
    pub(super) clock: Clock,
}

/// Figures that are only reported: nothing is decided by them. See [`Stats`].
#[derive(Default)]
pub(super) struct Counters {
    pub(super) peak_reserved: usize,
    pub(super) cache_misses: u64,
    pub(super) pin_calls: u64,
    pub(super) pin_time: Duration,
    pub(super) waits: u64,
    pub(super) refusals: u64,
}

/// The system's clock, unless a test has set the time.
#[derive(Default)]
pub(super) struct Clock(pub(super) Option<Instant>);

impl Clock {
    pub(super) fn now(&self) -> Instant {
        self.0.unwrap_or_else(Instant::now)
    }
}

impl<T: Tier> State<T> {
    pub(super) fn new(heap: Heap) -> State<T> {
        State {
            heap,
            caches: Caches::Enabled,
            queue: Queue::default(),
            fairness: Fairness::default(),
            tier: T::Locked::default(),
            dropped: 0,
            written_off: 0,
            lost_by: None,
            resizer: None,
            helper: helper::Status::NotStarted,
            counters: Counters::default(),
            clock: Clock::default(),
        }
    }

    /// Carves a block from free memory that no waiter has a claim to.
    #[inline(always)]
    pub(crate) fn take(&mut self, class: Class) -> Option<Block> {
        if self.are_caches_disabled() {
            return self.take_past_queue(class);
        }
        let block = self.heap.take(class)?;
        self.counters.cache_misses += 1;
        Some(block)
    }

    #[cold]
    fn take_past_queue(&mut self, class: Class) -> Option<Block> {
        let ticket = self.queue.next_ticket();
        self.carve_for(class, ticket, true, self.clock.now())
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, block: Block) {
        self.heap.give(block);
        self.stop_tracking(block);
    }

    /// See [`Heap::reach`].
    pub(crate) fn reach(&self, block: Block) -> Option<usize> {
        self.heap.reach(block)
    }

    /// As [`Heap::resize`], but a block does not grow into memory that is kept for a waiter.
    pub(crate) fn resize(&mut self, block: Block, class: Class) -> Option<Block> {
        let gained = block.range().end..block.addr + class.size();
        let closed = self.fairness.closed_to(self.queue.next_ticket());
        if !gained.is_empty() && closed.overlaps(&gained) {
            return None;
        }
        self.heap.resize(block, class)
    }

    /// Notes that a block will come back when its copy ends.
    #[inline]
    pub(crate) fn copy_dropped(&mut self, block: Block) {
        self.dropped += block.size();
        if self.fairness.is_tracking() {
            self.fairness.was_dropped(block);
        }
    }

    /// Frees the block of a dropped copy, or writes it off if the copy's end cannot be known.
    pub(crate) fn copy_ended(&mut self, block: Block, result: Result<(), Fault>) {
        self.dropped -= block.size();
        match result {
            Ok(()) => self.give(block),
            Err(fault) => self.write_off(block, Some(fault)),
        }
    }

    /// Gives up on a block. After a fault, every queued request fails with it.
    pub(crate) fn write_off(&mut self, block: Block, fault: Option<Fault>) {
        self.written_off += block.size();
        self.stop_tracking(block);
        if let Some(fault) = fault {
            self.lost_by = Some(fault);
            self.queue.fail_all(fault);
        }
    }

    /// Counts bytes that were written off as held again.
    pub(crate) fn undo_write_off(&mut self, bytes: usize) {
        self.written_off -= bytes;
    }

    #[inline(always)]
    fn stop_tracking(&mut self, block: Block) {
        if self.fairness.is_tracking() {
            self.fairness.came_back(block, self.clock.now());
        }
    }

    pub(crate) fn has_dropped_copies(&self) -> bool {
        self.dropped > 0
    }

    /// Bytes of the blocks that a lease, a copy's handle or a cache holds.
    pub(crate) fn held(&self) -> usize {
        self.heap.taken() - self.dropped - self.written_off
    }

    /// The statistics, given what the tier holds in caches and in copies not yet dropped.
    pub(crate) fn stats(&self, cached: usize, in_flight: usize) -> Stats {
        let (heap, counters) = (&self.heap, &self.counters);
        // The tier's figures were read a moment apart, so they are made to fit.
        let cached = cached.min(self.held());
        let in_flight = in_flight.min(self.held() - cached);
        Stats {
            limit: heap.limit(),
            reserved: heap.reserved(),
            peak_reserved: counters.peak_reserved,
            leased: self.held() - cached - in_flight,
            in_flight: in_flight + self.dropped + self.written_off,
            cached,
            free: heap.reserved() - heap.taken(),
            written_off: self.written_off,
            largest_free_run: heap.largest_free_run(),
            cache_misses: counters.cache_misses,
            pin_calls: counters.pin_calls,
            pin_time: counters.pin_time,
            waits: counters.waits,
            refusals: counters.refusals,
            ..Stats::default()
        }
    }

    /// The blocks of each class, given how many of them are cached.
    pub(crate) fn class_stats(&self, cached: impl Fn(Class) -> usize) -> ClassStats {
        let row = |(class, taken): (Class, usize)| {
            let cached = cached(class).min(taken);
            ClassRow { block_size: class.size(), in_use: taken - cached, cached }
        };
        ClassStats { classes: self.heap.census().into_iter().map(row).collect() }
    }

    /// Walks the heap, and adds these blocks from a walk of the tier's caches.
    #[cfg(feature = "__audit")]
    pub(crate) fn audit(&self, cached: impl Iterator<Item = Block>) -> crate::base::stats::Audit {
        let walk = self.heap.walk();
        crate::base::stats::Audit {
            reserved: walk.reserved,
            free: walk.free,
            largest_free_run: walk.largest_free_run,
            taken: walk.taken,
            cached: cached.map(Block::range).collect(),
            looks_at_waiters: self.queue.looks.get(),
        }
    }
}
