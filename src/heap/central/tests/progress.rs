//! Random workloads on a simulated clock: a waiter that can be served is, in a bounded time, and
//! one that cannot be served does not stop the others.
//!
//! `SEARCH_SEED` is the first seed, and `SEARCH_ROUNDS` the number of workloads on each layout.

use fastrand::Rng;

use super::{super::helper::Task, *};
use crate::base::sizes::KIB;

const LIMIT: usize = 64;
/// The bounds are in units of the longest hold, plus the shortest time that a place gets to drain.
const SLACK: Duration = Duration::from_millis(10);
/// For a waiter that can be served: this many units for each size that is waiting.
const SERVED_WITHIN: u32 = 10;
/// For a small request, when there is free memory for it.
const HELD_UP_AT_MOST: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Reserved,
    HalfReserved,
    Grown,
    Pieces,
}

/// Leases a block, holds it, and drops it, again and again.
struct Worker {
    largest: usize,
    /// Whether it leases its next block before it drops its last.
    overlaps: bool,
    /// The share of the longest hold that it takes each time, or else a random share.
    share: Option<f64>,
    held: Option<Block>,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    HoldUntil(Instant),
    Queued { ticket: u64, since: Instant },
}

struct World {
    rig: Rig,
    rng: Rng,
    longest_hold: Duration,
    workers: Vec<Worker>,
    lasting: Vec<Block>,
    /// How long the workers were queued: at most, and in all.
    longest_wait: Duration,
    total_wait: Duration,
}

impl World {
    fn new(kind: Kind, overlapping: bool, mut rng: Rng) -> World {
        let layout = match kind {
            Kind::Pieces => Layout::even(1 << 32, 2 * LIMIT * MIB, 2 * MIB),
            _ => Layout::stepped(8 * MIB),
        };
        let rig = Rig::over(layout, LIMIT, None).simulated();
        let reserve = match kind {
            Kind::Reserved => LIMIT,
            Kind::HalfReserved => LIMIT / 2,
            _ => 0,
        };
        rig.start(reserve * MIB).unwrap();
        let worker = |_| Worker {
            largest: KIB << rng.u32(..10),
            overlaps: overlapping && rng.bool(),
            share: rng.bool().then(|| [1.0, 0.2 + 0.8 * rng.f64()][rng.usize(..2)]),
            held: None,
            step: Step::HoldUntil(rig.now()),
        };
        let mut workers: Vec<_> = (0..8).map(worker).collect();
        workers.truncate(rng.usize(1..=8));
        let longest_hold = Duration::from_micros(1000 << rng.u32(..12));
        let (longest_wait, total_wait) = Default::default();
        World { rig, rng, longest_hold, workers, lasting: Vec::new(), longest_wait, total_wait }
    }

    fn unit(&self) -> Duration {
        self.longest_hold + SLACK
    }

    /// Asks as a timed lease does, and plays the helper thread.
    fn request(&self, bytes: usize) -> Result<Block, u64> {
        let class = Class::of(bytes).unwrap();
        let block = self.rig.lock().take(class);
        let ticket = match block {
            Some(block) => return Ok(block),
            None => self.rig.queue(class),
        };
        self.help();
        self.rig.granted(ticket).ok_or(ticket)
    }

    fn help(&self) {
        while self.rig.lock().helper_task() == Some(Task::Act) {
            self.rig.act_for_sleepers();
        }
    }

    fn start_holding(&mut self, index: usize, block: Block) {
        let worker = &mut self.workers[index];
        worker.held.replace(block).into_iter().for_each(|last| self.rig.give(last));
        let share = worker.share.unwrap_or_else(|| 0.01 + 0.99 * self.rng.f64());
        worker.step = Step::HoldUntil(self.rig.now() + self.longest_hold.mul_f64(share));
    }

    /// Does all that is due now.
    fn act(&mut self) {
        let now = self.rig.now();
        for index in (0..self.workers.len()).cycle().take(2 * self.workers.len()) {
            self.help();
            let worker = &mut self.workers[index];
            match worker.step {
                Step::HoldUntil(time) if time <= now => {
                    worker
                        .held
                        .take_if(|_| !worker.overlaps)
                        .into_iter()
                        .for_each(|b| self.rig.give(b));
                    let bytes = self.rng.usize(1..=worker.largest);
                    match self.request(bytes) {
                        Ok(block) => self.start_holding(index, block),
                        Err(ticket) => {
                            self.workers[index].step = Step::Queued { ticket, since: now }
                        }
                    }
                }
                Step::HoldUntil(_) => {}
                Step::Queued { ticket, since } => {
                    self.longest_wait = self.longest_wait.max(now - since);
                    if let Some(block) = self.rig.granted(ticket) {
                        self.total_wait += now - since;
                        self.start_holding(index, block);
                    }
                }
            }
        }
        self.help();
    }

    /// Runs until `done`, or for `time`, and says which it was.
    fn run(&mut self, time: Duration, mut done: impl FnMut(&Rig) -> bool) -> bool {
        let end = self.rig.now() + time;
        loop {
            self.act();
            if done(&self.rig) {
                return true;
            }
            if self.rig.now() == end {
                return false;
            }
            let holds = self.workers.iter().filter_map(|worker| match worker.step {
                Step::HoldUntil(time) => Some(time),
                Step::Queued { .. } => None,
            });
            let mut state = self.rig.lock();
            state.clock.0 = holds.chain(state.fairness.deadline()).chain([end]).min();
        }
    }

    /// Runs for a while, and leaves a few leases for good among the workers'.
    fn warm_up(&mut self) {
        for _ in 0..self.rng.usize(1..=4) {
            let time = self.longest_hold.mul_f64(2.0 * self.rng.f64());
            self.run(time, |_| false);
            let sizes = [self.rng.usize(MIB..12 * MIB), self.rng.usize(1..MIB)];
            let [spacer, lasting] = sizes.map(|bytes| self.request(bytes).unwrap());
            if self.rng.bool() {
                self.lasting.push(lasting)
            } else {
                self.rig.give(lasting)
            }
            self.rig.give(spacer);
        }
    }

    /// The most MiB that could be leased if only the lasting leases were out, in one window of the
    /// memory that the pool has, and by any means.
    fn largest_possible(&self, kind: Kind) -> (usize, usize) {
        // A slot keeps its whole slab, which lies within this distance of it.
        let lasting = self.lasting.iter().map(|block| {
            let reach = (block.class.slots() - 1) * block.size();
            block.addr - reach..block.range().end + reach
        });
        let lasting: Vec<_> = lasting.collect();
        let clear = |range: Range<usize>| {
            lasting.iter().all(|l| l.end <= range.start || range.end <= l.start)
        };
        let longest_gap = |range: &Range<usize>| {
            let starts = lasting.iter().map(|l| l.end).filter(|end| range.contains(end));
            let gaps = starts.chain([range.start]).map(|start| {
                let ends = lasting.iter().filter(|l| l.end > start).map(|l| l.start.max(start));
                ends.chain([range.end]).min().unwrap() - start
            });
            gaps.max().unwrap()
        };
        let chunks = self.rig.ledger().chunks.clone();
        let stuck: usize = chunks.iter().filter(|&c| !clear(c.clone())).map(Range::len).sum();
        let (window, traded) = (chunks.iter().map(longest_gap).max().unwrap(), LIMIT * MIB - stuck);
        let by_any_means = match kind {
            Kind::Pieces => traded.min(longest_gap(&(1 << 32..(1 << 32) + 2 * LIMIT * MIB))),
            _ => traded.max(window),
        };
        (window / MIB, by_any_means / MIB)
    }
}

/// The largest class of at most `size` MiB.
fn class_within(size: usize) -> Class {
    class(if size > 32 { size / 2 * 2 } else { size })
}

fn search(check: fn(Kind, Rng)) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = setting("SEARCH_SEED", 1);
    for seed in first..first + setting("SEARCH_ROUNDS", 60) {
        for kind in [Kind::Reserved, Kind::HalfReserved, Kind::Grown, Kind::Pieces] {
            let run = std::panic::catch_unwind(|| check(kind, Rng::with_seed(seed)));
            assert!(run.is_ok(), "it failed on {kind:?} with SEARCH_SEED={seed}");
        }
    }
}

#[test]
fn a_waiter_that_can_be_served_is_served_within_the_bound() {
    search(|kind, mut rng| {
        // A worker that needs a block before it drops one must have somewhere to go.
        let overlapping = kind == Kind::Reserved && rng.bool();
        let mut world = World::new(kind, overlapping, rng.fork());
        world.warm_up();
        let (window, by_any_means) = world.largest_possible(kind);
        let most = if overlapping { window.saturating_sub(12).max(1) } else { by_any_means };
        let behind_another = !world.lasting.is_empty() && rng.bool();
        if behind_another {
            world.rig.queue(class(LIMIT));
        }
        let size = if rng.bool() { most } else { rng.usize(most.div_ceil(2)..=most) };
        let ticket = world.rig.queue(class_within(size));
        let bound = world.unit() * SERVED_WITHIN * (1 + u32::from(behind_another));
        let served = world.run(bound, |rig| rig.granted(ticket).is_some());
        assert!(served, "{size} MiB waited for more than {bound:?}");
    });
}

#[test]
fn a_waiter_that_cannot_be_served_does_not_stop_the_others() {
    search(|kind, rng| {
        let mut world = World::new(kind, true, rng);
        world.warm_up();
        world.workers[0].overlaps = true;
        let ticket = world.rig.queue(class(LIMIT));
        let time = 50 * world.unit();
        assert!(!world.run(time, |rig| rig.granted(ticket).is_some()));
        let share = world.total_wait.div_duration_f64(time) / world.workers.len() as f64;
        assert!(world.longest_wait <= world.unit() * HELD_UP_AT_MOST, "{:?}", world.longest_wait);
        assert!(share <= if world.lasting.is_empty() { 0.25 } else { 0.0 }, "{share}");
    });
}
