//! The pool's one helper thread. It watches copies and grows for timed and async requests, and
//! releases idle memory. It starts when first needed, and ends with the pool.

use std::{
    io,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Central, State, Tier, queue::Failure};
use crate::base::{error::Error, os::backoff::Backoff};

/// Work that the helper must do for a sleeping waiter, because no lease's drop will do it.
#[derive(Debug, PartialEq)]
pub(super) enum Task {
    /// Grow for it, or tell it that growing failed.
    Act,
    PollCopies,
    /// Serve the queue at this time, when the place that holds it up is given up.
    ServeAt(Instant),
}

pub(super) enum Status {
    NotStarted,
    Running(JoinHandle<()>),
    Stopped,
    /// A task that the helper woke dropped the pool on the helper's own thread.
    MustTearDown,
}

impl<T: Tier> State<T> {
    fn has_sleeping_grower(&self) -> bool {
        self.queue.grower.is_some_and(|ticket| self.queue.waiter(ticket).is_sleeper())
    }

    /// The sleepers that the source has refused.
    fn failed_sleepers(&self) -> impl Iterator<Item = u64> {
        let failed = self.queue.front().filter(|(_, w)| w.is_sleeper() && w.failure.is_some());
        failed.map(|(ticket, _)| ticket)
    }

    pub(super) fn helper_task(&self) -> Option<Task> {
        self.queue.any_sleeper()?;
        if self.has_sleeping_grower() {
            Some(Task::Act)
        } else if self.dropped > 0 {
            Some(Task::PollCopies)
        } else if self.failed_sleepers().next().is_some() {
            Some(Task::Act)
        } else {
            self.fairness.deadline().map(Task::ServeAt)
        }
    }

    /// Ends the wait of the sleepers that the source has refused and that no copy can serve.
    pub(super) fn deliver_failures(&mut self) {
        let hopeless = self.failed_sleepers().filter(|&ticket| !self.copies_may_help(ticket));
        for ticket in hopeless.collect::<Vec<_>>() {
            let error = self.queue.get_mut(ticket).and_then(|waiter| waiter.failure.take());
            self.queue.finish(ticket, Err(Failure::Error(error.expect("it has failed"))));
        }
    }
}

impl<T: Tier> Central<T> {
    pub(super) fn call_helper(&self, state: &mut State<T>) {
        if state.helper_task().is_none() {
            return;
        }
        self.changed.notify_all();
        if let Err(cause) = self.start_helper(state) {
            while let Some(ticket) = state.queue.any_sleeper() {
                let error = Error::Thread { cause: cause.kind().into() };
                state.queue.finish(ticket, Err(Failure::Error(error)));
            }
        }
    }

    pub(super) fn start_helper(&self, state: &mut State<T>) -> io::Result<()> {
        if let Status::NotStarted = state.helper {
            let (central, builder) = (self.share(), thread::Builder::new().name("pinpool".into()));
            state.helper = Status::Running(builder.spawn(move || central.help())?);
        }
        Ok(())
    }

    /// Ends the helper. Returns false if this is the helper's own thread, perhaps in the middle of
    /// a resize; it then tears the pool down once that is over.
    pub(super) fn stop_helper(&self) -> bool {
        let mut state = self.state.lock();
        let Status::Running(helper) = std::mem::replace(&mut state.helper, Status::Stopped) else {
            return true;
        };
        if helper.thread().id() == thread::current().id() {
            state.helper = Status::MustTearDown;
            return false;
        }
        drop(state);
        self.changed.notify_all();
        _ = helper.join();
        true
    }

    fn help(&self) {
        let next_tick = || self.idle.and_then(|idle| Instant::now().checked_add(idle));
        let (mut tick, mut backoff, mut dropped) = (next_tick(), Backoff::new(), 0);
        loop {
            let mut state = self.lock();
            if std::mem::replace(&mut dropped, state.dropped) != state.dropped {
                backoff = Backoff::new();
            }
            let until = |time: Instant| time.saturating_duration_since(Instant::now());
            let until_task = state.helper_task().map(|task| match task {
                Task::Act => Duration::ZERO,
                Task::PollCopies => backoff.interval(),
                Task::ServeAt(time) => until(time),
            });
            if let Status::Running(_) = state.helper {
                state.wait(tick.map(until).into_iter().chain(until_task).min());
            }
            match state.helper {
                Status::Running(_) => drop(state),
                Status::MustTearDown => {
                    drop(state);
                    return self.tear_down();
                }
                _ => return,
            }
            self.act_for_sleepers();
            if tick.is_some_and(|tick| tick <= Instant::now()) {
                self.release_idle();
                tick = next_tick();
            }
        }
    }

    /// A waker that the helper calls may wait for a lease, behind sleepers that only the helper can
    /// serve. So a wait on that thread does its work meanwhile. Returns whether this is that thread.
    pub(super) fn act_if_helper(&self) -> bool {
        let is_this = |helper: &JoinHandle<()>| helper.thread().id() == thread::current().id();
        let is_helper = matches!(&self.lock().helper, Status::Running(helper) if is_this(helper));
        if is_helper {
            self.act_for_sleepers();
        }
        is_helper
    }

    pub(super) fn act_for_sleepers(&self) {
        self.collect_for_queue();
        let mut state = self.lock();
        state.serve();
        state.deliver_failures();
        state.serve();
        if state.has_sleeping_grower() {
            self.grow(state);
        }
    }

    /// Gives back the chunks that have been free since the last call.
    pub(super) fn release_idle(&self) {
        let released = self.shrink(false, |heap, mut free| {
            free.retain(|chunk| heap.is_idle(chunk));
            heap.watch_free_chunks();
            free
        });
        if let Err(error) = released {
            tracing::warn!(%error, "could not release idle memory");
        }
    }
}
