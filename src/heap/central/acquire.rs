//! A request's own side of the queue: joining it, waiting in each of the ways, and leaving.

use std::{
    future,
    ops::ControlFlow,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use super::{
    Central, State, Tier,
    queue::{Failure, WaitsFor},
};
use crate::base::{
    error::Result,
    os::backoff::Backoff,
    sync::{self, Condvar, Mutex},
    wait::block_on,
};
use crate::heap::carve::{Block, Class};

/// What a blocking call waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    /// Nothing, not even growth.
    Never,
    /// Growth and dropped copies.
    ForCopies,
    /// Growth, dropped copies and other holders.
    Within(Duration),
}

/// A position in the queue. Dropping it gives that up, and any block that was granted to it.
struct Ticket<'a, T: Tier> {
    central: &'a Central<T>,
    id: u64,
    class: Class,
    requested: usize,
    /// Whether the statistics have counted its wait.
    counted: bool,
    /// Whether it has left the queue, and taken its outcome.
    ended: bool,
}

/// What a waiter sees while it has no outcome yet, from which it chooses its next [`Step`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Situation {
    pub(super) is_grower: bool,
    /// Whether another thread is growing or trimming, and this waiter may wait for that.
    pub(super) awaits_resize: bool,
    pub(super) awaits_copies: bool,
    /// Whether growing cannot serve the queue, and the tier may still have blocks to give back.
    pub(super) tier_has_more: bool,
}

/// What a waiter does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Grow,
    Collect,
    AwaitResize,
    AwaitCopies,
    GiveUp,
}

impl Situation {
    pub(super) fn next_step(self) -> Step {
        match self {
            Situation { is_grower: true, tier_has_more: false, .. } => Step::Grow,
            Situation { is_grower: true, .. } => Step::Collect,
            Situation { awaits_resize: true, .. } => Step::AwaitResize,
            Situation { awaits_copies: true, .. } => Step::AwaitCopies,
            Situation { tier_has_more: true, .. } => Step::Collect,
            _ => Step::GiveUp,
        }
    }
}

impl<T: Tier> Central<T> {
    /// Gets a block when no cache and no free run had one.
    #[cold]
    pub(crate) fn acquire(&self, class: Class, requested: usize, wait: Wait) -> Result<Block> {
        let act = |waits_for| self.join(class, requested, waits_for).act(waits_for);
        match wait {
            Wait::Never => act(WaitsFor::Nothing),
            Wait::Within(Duration::ZERO) => act(WaitsFor::Growth),
            Wait::ForCopies => act(WaitsFor::Copies),
            Wait::Within(timeout) => {
                let started = Instant::now();
                self.join(class, requested, WaitsFor::Holders).sleep(started, timeout)
            }
        }
    }

    /// As [`Self::acquire`], waiting for as long as the future is kept.
    pub(crate) async fn acquire_async(&self, class: Class, requested: usize) -> Result<Block> {
        let mut ticket = self.join(class, requested, WaitsFor::Holders);
        future::poll_fn(|context| ticket.poll(context)).await
    }

    fn join(&self, class: Class, requested: usize, waits_for: WaitsFor) -> Ticket<'_, T> {
        let mut state = self.lock();
        self.disable_caches(&mut state);
        let id = state.enqueue(class, waits_for);
        drop(state);
        if waits_for == WaitsFor::Holders {
            self.collect_for_queue();
        }
        Ticket { central: self, id, class, requested, counted: false, ended: false }
    }

    /// Collects blocks from the tier. Returns whether the pool was short, in which case the tier
    /// was asked for all that it has.
    pub(super) fn collect_for_queue(&self) -> bool {
        let short = self.lock().is_short();
        T::collect(self, short);
        short
    }
}

impl<T: Tier> State<T> {
    pub(super) fn enqueue(&mut self, class: Class, waits_for: WaitsFor) -> u64 {
        if self.queue.is_empty() {
            self.fairness.delay_search(&self.heap, self.clock.now());
        }
        self.queue.push(class, waits_for)
    }
}

impl<T: Tier> Ticket<'_, T> {
    /// Collects and grows on this thread, until there is a block or nothing left to wait for.
    fn act(&mut self, waits_for: WaitsFor) -> Result<Block> {
        let (central, backoff, mut collected_all) = (self.central, Backoff::new(), false);
        loop {
            let mut state = central.lock();
            state.serve();
            if let Some(outcome) = self.outcome(&mut state) {
                drop(state);
                return Ok(outcome?);
            }
            let situation = Situation {
                is_grower: state.queue.grower == Some(self.id),
                awaits_resize: waits_for >= WaitsFor::Growth && state.is_resize_pending(),
                awaits_copies: state.copies_may_help(self.id),
                tier_has_more: !collected_all && state.is_short(),
            };
            let step = situation.next_step();
            match step {
                Step::GiveUp => {
                    self.ended = true;
                    return Err(central.refuse(&mut state, self.id, self.requested));
                }
                Step::Grow => central.grow(state),
                Step::Collect => drop(state),
                Step::AwaitResize | Step::AwaitCopies => {
                    if step == Step::AwaitCopies {
                        self.count_wait(&mut state);
                    }
                    drop(state);
                    central.act_if_helper();
                    backoff.pause();
                }
            }
            collected_all = central.collect_for_queue();
        }
    }

    fn sleep(&mut self, started: Instant, timeout: Duration) -> Result<Block> {
        let signal = Arc::new(Signal { woken: Mutex::new(false), condvar: Condvar::default() });
        let waker = Waker::from(Arc::clone(&signal));
        let deadline = started.checked_add(timeout);
        let (central, requested, backoff) = (self.central, self.requested, Backoff::new());
        let pause = || {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return ControlFlow::Break(central.time_out(
                    &mut central.lock(),
                    requested,
                    timeout,
                ));
            }
            let left = if central.act_if_helper() { Some(backoff.interval()) } else { left };
            let mut woken = signal.woken.lock();
            if !*woken {
                woken = sync::wait(&signal.condvar, woken, left);
            }
            *woken = false;
            ControlFlow::Continue(())
        };
        block_on(future::poll_fn(|context| self.poll(context)), &waker, pause)?
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Block>> {
        self.central.process.check()?;
        // Cloned and dropped outside the lock, since either can run an executor's code.
        let mut waker = Some(context.waker().clone());
        let mut state = self.central.lock();
        if let Some(outcome) = self.outcome(&mut state) {
            drop(state);
            return Poll::Ready(Ok(outcome?));
        }
        if self.class.span() > state.heap.room() {
            self.count_wait(&mut state);
        }
        let waiter = state.queue.get_mut(self.id).expect("queued, with no outcome");
        std::mem::swap(&mut waiter.waker, &mut waker);
        drop(state);
        Poll::Pending
    }

    fn outcome(&mut self, state: &mut State<T>) -> Option<Result<Block, Failure>> {
        let outcome = state.queue.outcomes.remove(&self.id)?;
        state.counters.refusals += u64::from(outcome.is_err());
        self.ended = true;
        Some(outcome)
    }

    fn count_wait(&mut self, state: &mut State<T>) {
        state.counters.waits += u64::from(!std::mem::replace(&mut self.counted, true));
    }
}

impl<T: Tier> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        if self.ended || self.central.process.forked() {
            return;
        }
        let mut state = self.central.lock();
        let waiter = state.queue.remove(self.id);
        if let Some(Ok(block)) = state.queue.outcomes.remove(&self.id) {
            state.give(block);
        }
        // Its waker is dropped outside the lock.
        drop((state, waiter));
    }
}

struct Signal {
    woken: Mutex<bool>,
    condvar: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.condvar.notify_all();
    }
}
