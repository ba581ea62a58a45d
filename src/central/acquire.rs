//! A request's own side of the queue: joining it, waiting in each of the ways, and leaving.

use std::{
    future,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use super::{
    Central, State, Tier,
    queue::{Failure, Patience},
};
use crate::{
    Error, Result, Shortage,
    carve::{Block, Class},
    error::Returned,
    os::backoff::Backoff,
    sync::{self, Condvar, Mutex},
};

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

/// A place in the queue. Dropping it gives up the place, and any block that was granted to it.
struct Ticket<'a, T: Tier> {
    central: &'a Central<T>,
    id: u64,
    class: Class,
    requested: usize,
    counted: bool,
    ended: bool,
}

impl<T: Tier> Central<T> {
    /// Gets a block when no cache and no free run had one.
    #[cold]
    pub(crate) fn acquire(&self, class: Class, requested: usize, wait: Wait) -> Result<Block> {
        let patience = match wait {
            Wait::Never => Patience::Reclaims,
            Wait::Within(Duration::ZERO) => Patience::Grows,
            Wait::ForCopies => Patience::WaitsForCopies,
            Wait::Within(_) => Patience::WaitsForHolders,
        };
        let started = Instant::now();
        let mut ticket = self.join(class, requested, patience);
        match wait {
            Wait::Within(timeout) if !timeout.is_zero() => ticket.sleep(started, timeout),
            _ => ticket.drive(patience),
        }
    }

    /// As [`Self::acquire`], waiting for as long as the future is kept.
    pub(crate) async fn acquire_async(&self, class: Class, requested: usize) -> Result<Block> {
        let mut ticket = self.join(class, requested, Patience::WaitsForHolders);
        future::poll_fn(|context| ticket.poll(context)).await
    }

    fn join(&self, class: Class, requested: usize, patience: Patience) -> Ticket<'_, T> {
        let mut state = self.lock();
        self.close_gate(&mut state);
        let id = state.queue.push(class, patience);
        self.settle(state);
        if patience == Patience::WaitsForHolders {
            self.gather();
        }
        Ticket { central: self, id, class, requested, counted: false, ended: false }
    }

    /// Has the tier return what it can, and says whether it was told to hold nothing back.
    pub(super) fn gather(&self) -> bool {
        let short = self.lock().is_short();
        T::collect(self, short);
        short
    }
}

impl<T: Tier> Ticket<'_, T> {
    /// Collects and grows on this thread, until there is a block or nothing left to wait for.
    fn drive(&mut self, patience: Patience) -> Result<Block> {
        let (central, backoff) = (self.central, Backoff::new());
        // Whether the tier has given all that it has, since the queue last changed under us.
        let mut thorough = false;
        loop {
            let mut state = central.lock();
            state.serve();
            if let Some(outcome) = self.outcome(&mut state) {
                central.settle(state);
                return Ok(outcome?);
            }
            if state.queue.grower == Some(self.id) {
                let gathered = thorough || !state.is_short();
                thorough = false;
                if gathered {
                    central.grow(state);
                    continue;
                }
                central.settle(state);
            } else if patience > Patience::Reclaims && state.is_changing() {
                central.settle(state);
                backoff.pause();
            } else if state.copies_may_help(self.id) {
                self.count_wait(&mut state);
                central.settle(state);
                backoff.pause();
            } else if thorough || !state.is_short() {
                let error = self.refusal(&mut state, patience);
                central.settle(state);
                return Err(error);
            } else {
                central.settle(state);
            }
            thorough = central.gather();
        }
    }

    fn sleep(&mut self, started: Instant, timeout: Duration) -> Result<Block> {
        let signal = Arc::new(Signal { woken: Mutex::new(false), condvar: Condvar::new() });
        let waker = Waker::from(Arc::clone(&signal));
        let deadline = started.checked_add(timeout);
        loop {
            if let Poll::Ready(outcome) = self.poll(&mut Context::from_waker(&waker)) {
                return outcome;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Err(self.timed_out(&mut self.central.lock(), timeout));
            }
            let mut woken = signal.woken.lock();
            if !*woken {
                woken = sync::wait(&signal.condvar, woken, left);
            }
            *woken = false;
        }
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
        if self.class.span() > state.room() {
            self.count_wait(&mut state);
        }
        let request = state.queue.requests.get_mut(&self.id).expect("queued, with no outcome");
        std::mem::swap(&mut request.waker, &mut waker);
        drop(state);
        Poll::Pending
    }

    fn outcome(&mut self, state: &mut State<T>) -> Option<Result<Block, Failure>> {
        let outcome = state.queue.outcomes.remove(&self.id)?;
        state.stats.refusals += u64::from(outcome.is_err());
        self.ended = true;
        Some(outcome)
    }

    fn count_wait(&mut self, state: &mut State<T>) {
        state.stats.waits += u64::from(!std::mem::replace(&mut self.counted, true));
    }

    fn timed_out(&self, state: &mut State<T>, timeout: Duration) -> Error {
        state.stats.refusals += 1;
        let (requested, limit, in_use) = (self.requested, state.stats.limit, state.heap.taken());
        Error::Timeout { requested, timeout, limit, in_use }
    }

    fn refusal(&mut self, state: &mut State<T>, patience: Patience) -> Error {
        self.ended = true;
        if let Some(failure) = state.queue.remove(self.id).and_then(|request| request.failure) {
            state.stats.refusals += 1;
            return failure;
        }
        if patience == Patience::Grows {
            return self.timed_out(state, Duration::ZERO);
        }
        state.stats.refusals += 1;
        let fairness = &state.queue.fairness;
        let cause = if state.spare() < self.class.size() {
            Shortage::Full
        } else if fairness.is_behind(self.id) && !fairness.lets_pass(self.class.size()) {
            Shortage::KeptForWaiter
        } else if patience == Patience::Reclaims && self.class.span() <= state.room() {
            Shortage::NotReserved
        } else {
            Shortage::Fragmented
        };
        let crate::Stats { limit, reserved, free, largest_free_run, .. } = state.stats(0, 0);
        let (requested, buffer) = (self.requested, Returned::NONE);
        Error::Exhausted { requested, cause, limit, reserved, free, largest_free_run, buffer }
    }
}

impl<T: Tier> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        if self.ended || self.central.process.forked() {
            return;
        }
        let mut state = self.central.lock();
        let request = state.queue.remove(self.id);
        if let Some(Ok(block)) = state.queue.outcomes.remove(&self.id) {
            state.give(block);
        }
        self.central.settle(state);
        drop(request);
    }
}

struct Signal {
    woken: Mutex<bool>,
    condvar: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.condvar.notify_one();
    }
}
