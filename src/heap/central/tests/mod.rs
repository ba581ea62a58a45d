//! The central pool over a made-up source and tier, where any state can be set up at will.
//! Sizes are in MiB.

mod acquire;
mod fairness;
mod helper;
mod progress;
mod queue;
mod resize;

use std::{
    mem,
    ops::{Deref, Range},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{CACHES_DISABLED, Central, Limits, Tier, Wait, queue::WaitsFor};
use crate::base::{
    error::{Error, PoolKind, Result, Shortage},
    sizes::MIB,
    stats::Stats,
};
use crate::cuda::driver::Fault;
use crate::heap::{
    carve::{Block, Class, Layout, Place},
    source::Chunks,
};

const FAULT: Fault = Fault { call: "cuEventQuery", code: 700 };

/// What the source and the tier hold, and what they have been asked.
#[derive(Default)]
struct Ledger {
    /// The source refuses to hold more than this.
    cap: Option<usize>,
    /// And to grant more than this in one call.
    most_at_once: Option<usize>,
    held: usize,
    chunks: Vec<Range<usize>>,
    asked: Vec<usize>,
    released: Vec<usize>,
    /// Chunks of these sizes have work queued, or cannot be released.
    busy: Vec<usize>,
    stuck: Vec<usize>,
    /// Blocks that come back when caches are disabled, at any collection, and only at a short one.
    cached: Vec<Block>,
    ended: Vec<Block>,
    hoarded: Vec<Block>,
    collections: usize,
}

struct Fake(Arc<Mutex<Ledger>>, Layout);

impl Fake {
    fn take(&self, at: Option<usize>, len: usize) -> Result<usize> {
        let mut ledger = self.0.lock();
        ledger.asked.push(len / MIB);
        if ledger.cap.is_some_and(|cap| ledger.held + len / MIB > cap)
            || ledger.most_at_once.is_some_and(|most| len / MIB > most)
        {
            return Err(Error::out_of_memory("pretending", len, "the cap"));
        }
        ledger.held += len / MIB;
        let addr = at.unwrap_or((100 + ledger.asked.len()) << 32);
        ledger.chunks.push(addr..addr + len);
        Ok(addr)
    }
}

impl Chunks for Fake {
    fn layout(&self, _: usize) -> Layout {
        self.1
    }

    fn capacity(&self) -> usize {
        1000 * MIB
    }

    fn acquire(&self, len: usize) -> Result<usize> {
        self.take(None, len)
    }

    fn map(&self, pieces: &[Range<usize>], mapped: &mut usize) -> Result<()> {
        pieces
            .iter()
            .try_for_each(|piece| self.take(Some(piece.start), piece.len()).map(|_| *mapped += 1))
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        let (mut ledger, len) = (self.0.lock(), chunk.len() / MIB);
        if ledger.stuck.contains(&len) {
            return Err(FAULT.into());
        }
        ledger.held -= len;
        ledger.chunks.retain(|other| *other != chunk);
        ledger.released.push(len);
        Ok(())
    }

    fn is_drained(&self, chunk: Range<usize>, _: bool) -> bool {
        !self.0.lock().busy.contains(&(chunk.len() / MIB))
    }
}

impl Tier for Arc<Mutex<Ledger>> {
    type Locked = ();

    fn kind(&self) -> PoolKind {
        PoolKind::Host
    }

    fn reclaim(&self, (): &(), give: impl FnMut(Block)) {
        self.lock().cached.drain(..).for_each(give);
    }

    fn collect(central: &Central<Self>, short: bool) {
        let (mut state, mut ledger) = (central.lock(), central.tier.lock());
        ledger.collections += 1;
        ledger.ended.drain(..).for_each(|block| state.copy_ended(block, Ok(())));
        if short {
            ledger.hoarded.drain(..).for_each(|block| state.give(block));
        }
        drop((ledger, state));
    }
}

struct Rig(Arc<Central<Arc<Mutex<Ledger>>>>);

impl Rig {
    fn over(layout: Layout, limit: usize, idle: Option<Duration>) -> Rig {
        let (ledger, limits) = (Arc::default(), Limits { limit: limit * MIB, reserve: 0, idle });
        Rig(Central::new(Box::new(Fake(Arc::clone(&ledger), layout)), limits, ledger))
    }

    /// A pool that has these chunks, all free.
    fn new(limit: usize, chunks: &[usize]) -> Rig {
        let rig = Rig::over(Layout::stepped(MIB), limit, None);
        (1..).zip(chunks).for_each(|(at, len)| rig.lock().heap.add_chunk(at << 32, len * MIB));
        rig.ledger().held = chunks.iter().sum();
        rig
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.tier.lock()
    }

    fn take(&self, size: usize) -> Block {
        self.lock().heap.take_outside(class(size), Place::NONE, false).unwrap()
    }

    fn give(&self, block: Block) {
        self.lock().give(block);
    }

    /// Takes a block, as the block of a dropped copy that has not ended.
    fn fly(&self, size: usize) -> Block {
        let block = self.take(size);
        self.lock().copy_dropped(block);
        block
    }

    /// Queues a request that no thread acts for.
    fn push(&self, size: usize, waits_for: WaitsFor) -> u64 {
        self.lock().queue.push(class(size), waits_for)
    }

    fn fail(&self, ticket: u64) {
        let error = Error::out_of_memory("pretending", 0, "a test");
        self.lock().queue.get_mut(ticket).unwrap().failure = Some(error);
    }

    fn lease(&self, size: usize, wait: Wait) -> Result<Block> {
        self.acquire(class(size), size * MIB, wait)
    }

    /// Stops the clock and the helper, so that the test alone moves the one and plays the other.
    fn simulated(self) -> Rig {
        self.stop_helper();
        self.lock().clock.0 = Some(Instant::now());
        self
    }

    fn now(&self) -> Instant {
        self.lock().clock.now()
    }

    /// Queues a sleeper as a lease does, so that every later change serves the queue.
    fn queue(&self, class: Class) -> u64 {
        let mut state = self.lock();
        self.disable_caches(&mut state);
        state.enqueue(class, WaitsFor::Holders)
    }

    fn granted(&self, ticket: u64) -> Option<Block> {
        let granted = self.lock().queue.outcomes.contains_key(&ticket);
        granted.then(|| self.lock().queue.outcomes.remove(&ticket)?.ok())?
    }

    fn stats(&self) -> Stats {
        self.lock().stats(0, 0)
    }

    fn is_closed(&self) -> bool {
        self.cache_flags.load(Relaxed) & CACHES_DISABLED != 0
    }
}

impl Deref for Rig {
    type Target = Central<Arc<Mutex<Ledger>>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop_helper();
    }
}

fn class(size: usize) -> Class {
    Class::of(size * MIB).unwrap()
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(20));
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_limit_past_every_class_is_lowered_to_the_largest() {
    let limits = Limits { limit: usize::MAX, reserve: 0, idle: None }.check().unwrap();
    assert_eq!(limits.limit, Class::MAX_BYTES);
}

#[test]
fn the_gate_is_closed_during_a_pause_and_while_anything_is_queued() {
    let rig = Rig::new(4, &[4]);
    let _held = rig.take(4);
    assert!(rig.pause_caches(&rig.lock(), || rig.is_closed()) && !rig.is_closed());
    let (ticket, mut state) = (rig.push(4, WaitsFor::Nothing), rig.lock());
    assert!(!state.are_caches_disabled());
    rig.disable_caches(&mut state);
    rig.pause_caches(&state, || ());
    drop(state);
    assert!(rig.is_closed() && rig.lock().are_caches_disabled());
    rig.lock().queue.remove(ticket);
    assert!(!rig.is_closed() && !rig.lock().are_caches_disabled());
    rig.disable_caches_for_good(&mut rig.lock());
    assert!(rig.is_closed());
}

#[test]
fn the_figures_add_up_even_if_the_tiers_own_are_stale() {
    let rig = Rig::new(64, &[40, 20]);
    let ([lost, _], _) = ([3, 30].map(|size| rig.take(size)), rig.fly(5));
    rig.lock().write_off(lost, None);
    let figures = |cached, flying| {
        let s = rig.lock().stats(cached * MIB, flying * MIB);
        [s.reserved, s.leased, s.in_flight, s.cached, s.free, s.largest_free_run].map(|b| b / MIB)
    };
    assert_eq!(figures(7, 2), [60, 21, 10, 7, 22, 17]);
    assert_eq!(figures(7, 99), [60, 0, 31, 7, 22, 17]);
    assert_eq!(figures(99, 2), [60, 0, 8, 30, 22, 17]);
}
