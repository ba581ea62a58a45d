//! The pool's one helper thread. It watches copies and grows for timed and async requests, and
//! releases idle memory. It starts when first needed, and ends with the pool.

use std::{
    io,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    Central, State, Tier,
    queue::{Failure, Patience},
};
use crate::{Error, os::backoff::Backoff, sync};

/// A quarter of the shortest stall that lets requests pass a blocked one.
const STALL_CHECK: Duration = Duration::from_millis(25);

#[derive(Debug, PartialEq)]
pub(super) enum Errand {
    /// Grow for it, or tell it that growing failed.
    Act,
    PollCopies,
    WatchForStall,
}

pub(super) enum Status {
    NotStarted,
    Running(JoinHandle<()>),
    Stopped,
    /// A task that the helper woke dropped the pool on the helper's own thread.
    MustTearDown,
}

impl<T: Tier> State<T> {
    fn sleeping_grower(&self) -> bool {
        let grower = self.queue.grower.and_then(|ticket| self.queue.requests.get(&ticket));
        grower.is_some_and(|request| request.patience == Patience::WaitsForHolders)
    }

    /// What a sleeping request needs done that no drop will do.
    pub(super) fn errand(&self) -> Option<Errand> {
        if self.queue.sleepers == 0 {
            None
        } else if self.sleeping_grower() {
            Some(Errand::Act)
        } else if self.dropped > 0 {
            Some(Errand::PollCopies)
        } else if self.queue.failures > 0 {
            Some(Errand::Act)
        } else {
            (self.queue.requests.len() > 1).then_some(Errand::WatchForStall)
        }
    }

    /// Ends the sleeping requests that the source failed and that no copy can serve.
    pub(super) fn deliver_failures(&mut self) {
        let failed = self.queue.requests.iter().filter(|&(&ticket, request)| {
            request.patience == Patience::WaitsForHolders
                && request.failure.is_some()
                && !self.copies_may_help(ticket)
        });
        for ticket in failed.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.queue.finish(ticket, |error| Err(Failure::Error(error.expect("filtered above"))));
        }
    }
}

impl<T: Tier> Central<T> {
    pub(super) fn call_helper(&self, state: &mut State<T>) {
        if state.errand().is_none() {
            return;
        }
        self.changed.notify_all();
        if let Err(cause) = self.start_helper(state) {
            let sleepers = state.queue.requests.iter();
            let sleepers = sleepers.filter(|(_, r)| r.patience == Patience::WaitsForHolders);
            for ticket in sleepers.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
                let cause = cause.kind().into();
                state.queue.finish(ticket, |_| Err(Failure::Error(Error::Thread { cause })));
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
        let mut state = self.lock();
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
            let until_tick = tick.map(|tick| tick.saturating_duration_since(Instant::now()));
            let until_errand = state.errand().map(|errand| match errand {
                Errand::Act => Duration::ZERO,
                Errand::PollCopies => backoff.interval(),
                Errand::WatchForStall => STALL_CHECK,
            });
            if let Status::Running(_) = state.helper {
                state = sync::wait(
                    &self.changed,
                    state,
                    until_tick.into_iter().chain(until_errand).min(),
                );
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

    fn act_for_sleepers(&self) {
        self.gather();
        let mut state = self.lock();
        state.serve();
        state.deliver_failures();
        state.serve();
        if state.sleeping_grower() { self.grow(state) } else { self.settle(state) }
    }

    /// Gives back free chunks, as far as the pool held more than it used since the last tick.
    pub(super) fn release_idle(&self) {
        let used = self.lock().heap.reset_peak_taken();
        let released = self.shrink(false, |free, mut reserved| {
            free.retain(|chunk| {
                let idle = reserved - chunk.len() >= used;
                reserved -= if idle { chunk.len() } else { 0 };
                idle
            });
            std::mem::take(free)
        });
        // The caches are empty now, so whatever they served counts again only if it is used again.
        self.lock().heap.reset_peak_taken();
        if let Err(error) = released {
            tracing::warn!(%error, "could not release idle memory");
        }
    }
}
