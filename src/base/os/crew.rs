//! The process's one set of worker threads, which run jobs that borrow from their callers.
//!
//! Threads start as they are needed, and sleep when there is nothing to do. A free one goes to the
//! caller that has the fewest, so a long copy does not keep a short one waiting. A caller can also run
//! its own jobs, so it never depends on a thread being free, or on one starting at all.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crossbeam::queue::SegQueue;

use super::{backoff::Backoff, cores::Cores, fork::PerProcess};
use crate::base::lock::Lock;

/// Each reads the page cache at 2 to 3 GB/s, so it takes this many to near a PCIe 5 link.
pub(crate) const MOST_THREADS: usize = 15;
/// How long a thread with no job looks for one before it sleeps. Waking it would take a third of that.
const AWAKE: Duration = Duration::from_micros(150);
/// The same while some call is under way. Its caller would otherwise spend its time on waking threads,
/// which costs a long download a quarter of its rate.
const AWAKE_IN_CALL: Duration = Duration::from_micros(1200);

static CREW: PerProcess<Crew> = PerProcess::new();

#[derive(Default)]
struct Crew {
    state: Lock<State>,
    /// Copies of [`State::startable`] and of the number of calls, which idle threads watch without the lock.
    startable: AtomicUsize,
    calls: AtomicUsize,
}

#[derive(Default)]
struct State {
    calls: slab::Slab<Call>,
    threads: usize,
    /// How many of them are awake, or waking, with no job.
    looking: usize,
    asleep: Vec<Thread>,
    /// How many of the sleepers are to be woken by threads that are waking now.
    to_wake: usize,
}

struct Call {
    /// Runs one of the caller's jobs. It is not really `'static`; see [`with_crew`].
    run_one: &'static (dyn Fn() + Sync),
    cores: Cores,
    /// The jobs that nobody has started, and those that threads of the crew are running.
    waiting: usize,
    running: usize,
    most: usize,
}

impl Call {
    fn startable(&self) -> usize {
        self.waiting.min(self.most - self.running)
    }
}

impl State {
    fn startable(&self) -> usize {
        self.calls.iter().map(|(_, call)| call.startable()).sum()
    }
}

impl Crew {
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.startable.store(state.startable(), Relaxed);
        self.calls.store(state.calls.len(), Relaxed);
        result
    }

    /// Notes a new job of a call, and finds a thread for it if none is looking.
    fn offer(&'static self, key: usize) {
        let (sleeper, needs_new) = self.change(|state| {
            state.calls[key].waiting += 1;
            let is_needed = state.startable() > state.looking + state.to_wake;
            let sleeper = state.asleep.pop_if(|_| is_needed);
            let needs_new = is_needed && sleeper.is_none() && state.threads < state.calls[key].most;
            state.threads += usize::from(needs_new);
            state.looking += usize::from(needs_new || sleeper.is_some());
            (sleeper, needs_new)
        });
        sleeper.inspect(|sleeper| sleeper.unpark());
        if needs_new
            && thread::Builder::new().name("pinpool-worker".into()).spawn(|| self.work()).is_err()
        {
            self.change(|state| {
                (state.threads, state.looking) = (state.threads - 1, state.looking - 1)
            });
        }
    }

    /// Wakes two of the sleepers that are wanted, and they do the same. A wake takes its caller tens of
    /// microseconds in a virtual machine, so one thread would take as long over all as a short copy does.
    fn pass_on_wake(&self) {
        for _ in 0..2 {
            let mut state = self.state.lock();
            state.to_wake = state.to_wake.min(state.asleep.len());
            let is_wanted = state.to_wake > 0;
            let Some(sleeper) = state.asleep.pop_if(|_| is_wanted) else { return };
            (state.to_wake, state.looking) = (state.to_wake - 1, state.looking + 1);
            drop(state);
            sleeper.unpark();
        }
    }

    fn work(&self) {
        let (mut my_cores, mut ended, mut idle_since) = (None, None, Instant::now());
        loop {
            let next = self.change(|state| {
                if let Some(key) = ended.take() {
                    let call: &mut Call = &mut state.calls[key];
                    call.running -= 1;
                    state.looking += 1;
                }
                let open = state.calls.iter_mut().filter(|(_, call)| call.startable() > 0);
                let (key, call) = open.min_by_key(|(_, call)| call.running)?;
                (call.waiting, call.running) = (call.waiting - 1, call.running + 1);
                state.looking -= 1;
                Some((key, call.run_one, call.cores))
            });
            match next {
                Some((key, run_one, cores)) => {
                    if my_cores.replace(cores) != Some(cores) {
                        cores.keep_this_thread_to();
                    }
                    run_one();
                    (ended, idle_since) = (Some(key), Instant::now());
                }
                None => self.await_job(&mut idle_since),
            }
        }
    }

    fn await_job(&self, idle_since: &mut Instant) {
        let patience = || if self.calls.load(Relaxed) > 0 { AWAKE_IN_CALL } else { AWAKE };
        while idle_since.elapsed() < patience() {
            thread::yield_now();
            if self.startable.load(Relaxed) > 0 && !self.state.is_locked() {
                return;
            }
        }
        let (me, mut state) = (thread::current(), self.state.lock());
        if state.startable() == 0 {
            state.looking -= 1;
            state.asleep.push(me.clone());
        }
        while state.asleep.iter().any(|thread| thread.id() == me.id()) {
            drop(state);
            thread::park();
            state = self.state.lock();
        }
        drop(state);
        self.pass_on_wake();
        *idle_since = Instant::now();
    }
}

/// One caller's jobs. They start in the order given.
pub(crate) struct Jobs<'a, Job, Output> {
    crew: &'static Crew,
    key: usize,
    run_one: &'a (dyn Fn() + Sync),
    waiting: &'a SegQueue<Job>,
    ended: &'a SegQueue<(Job, thread::Result<Output>)>,
    outstanding: usize,
}

/// Calls `body` with a list of jobs, which up to `helpers` threads `run` at once, on the cores that
/// this thread may use. Jobs that are left at the end are dropped on this thread.
pub(crate) fn with_crew<Job: Send, Output: Send, R>(
    helpers: usize,
    run: impl Fn(&mut Job) -> Output + Sync,
    body: impl FnOnce(&mut Jobs<'_, Job, Output>) -> R,
) -> R {
    let (waiting, ended) = (SegQueue::new(), SegQueue::new());
    let run_one: &(dyn Fn() + Sync) = &|| {
        let mut job = waiting.pop().expect("a job is queued before it is counted");
        // The panic goes on in the caller, so nobody carries on with what the job left half done.
        let result = panic::catch_unwind(AssertUnwindSafe(|| run(&mut job)));
        ended.push((job, result));
    };
    // SAFETY: only the lifetime changes. A thread of the crew uses the reference only while it is
    // counted as running, and the drop of `Jobs`, which `body` cannot move or forget, waits for that.
    let lasting =
        unsafe { mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(run_one) };
    let (crew, cores) = (CREW.get(), Cores::of_this_thread());
    let most = helpers.min(MOST_THREADS).min(cores.count - 1);
    let call = Call { run_one: lasting, cores, waiting: 0, running: 0, most };
    let key = crew.change(|state| {
        state.to_wake = state.to_wake.max(most.saturating_sub(state.looking));
        state.calls.insert(call)
    });
    crew.pass_on_wake();
    body(&mut Jobs { crew, key, run_one, waiting: &waiting, ended: &ended, outstanding: 0 })
}

impl<Job, Output> Jobs<'_, Job, Output> {
    pub(crate) fn give(&mut self, job: Job) {
        self.waiting.push(job);
        self.outstanding += 1;
        self.crew.offer(self.key);
    }

    /// Whether every job has been taken back.
    pub(crate) fn is_empty(&self) -> bool {
        self.outstanding == 0
    }

    /// A job that has ended, and its output. If that job panicked, so does this call.
    pub(crate) fn take_ended(&mut self) -> Option<(Job, Output)> {
        let (job, result) = self.ended.pop()?;
        self.outstanding -= 1;
        Some((job, result.unwrap_or_else(|panic| panic::resume_unwind(panic))))
    }

    /// Runs a waiting job on this thread, unless `enough` others are at work. Returns whether it did.
    pub(crate) fn help(&self, enough: usize) -> bool {
        let takes = !self.waiting.is_empty()
            && self.crew.change(|state| {
                let call = &mut state.calls[self.key];
                let takes = call.waiting > 0 && call.running < enough;
                call.waiting -= usize::from(takes);
                takes
            });
        takes.then(self.run_one).is_some()
    }

    /// Helps until every job has ended.
    pub(crate) fn finish(&mut self) {
        while self.help(usize::MAX) {}
        let backoff = Backoff::new();
        while !self.is_empty() {
            if self.take_ended().is_none() {
                backoff.pause_for_result();
            }
        }
    }
}

impl<Job, Output> Drop for Jobs<'_, Job, Output> {
    fn drop(&mut self) {
        let leave = |state: &mut State| {
            state.calls[self.key].waiting = 0;
            (state.calls[self.key].running == 0).then(|| state.calls.remove(self.key)).is_some()
        };
        let backoff = Backoff::new();
        while !self.crew.change(leave) {
            backoff.pause();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    fn sum(helpers: usize, run: fn(&mut usize) -> usize) -> usize {
        with_crew(helpers, run, |jobs| {
            (0..10).for_each(|job| jobs.give(job));
            let mut sum = 0;
            while !jobs.is_empty() {
                jobs.help(1);
                sum += jobs.take_ended().map_or(0, |(_, output)| output);
            }
            sum
        })
    }

    #[test]
    fn every_output_or_a_panic_reaches_the_caller_and_the_crew_goes_on() {
        for helpers in [0, 1, 4, 4] {
            assert_eq!(sum(helpers, |job| *job), 45);
            let run = |job: &mut usize| {
                if *job == 7 { panic::resume_unwind(Box::new(*job)) } else { *job }
            };
            let panic = panic::catch_unwind(|| sum(helpers, run)).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&7_usize));
        }
    }

    #[test]
    fn a_caller_that_leaves_early_waits_for_the_jobs_that_have_started() {
        let (started, ended) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let run = |(): &mut ()| {
            started.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(5));
            ended.fetch_add(1, Relaxed);
        };
        with_crew(4, run, |jobs| {
            (0..1000).for_each(|_| jobs.give(()));
            jobs.help(usize::MAX);
        });
        assert_eq!(started.load(Relaxed), ended.load(Relaxed));
        assert!(ended.load(Relaxed) < 1000);
    }

    #[test]
    #[cfg(all(target_os = "linux", not(miri)))]
    fn jobs_run_only_on_the_cores_that_their_caller_has_now() {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
        let (all, mut some) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        assert_eq!(sum(4, |job| *job), 45);
        for core in (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).take(3) {
            some.set(core);
            sched_setaffinity(None, &some).unwrap();
            let check = |(): &mut ()| {
                thread::sleep(Duration::from_millis(1));
                assert_eq!(sched_getaffinity(None).unwrap(), some);
            };
            with_crew(4, check, |jobs| {
                (0..20).for_each(|_| jobs.give(()));
                jobs.finish();
            });
        }
    }

    #[test]
    fn jobs_that_block_every_thread_hold_up_no_other_caller() {
        let (blocked, unblock) = (Barrier::new(2), parking_lot::RwLock::new(()));
        let (closed, (tell, told)) = (unblock.write(), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(|| {
                let run = |(): &mut ()| drop((tell.send(()), unblock.read()));
                with_crew(MOST_THREADS, run, |jobs| {
                    (0..=MOST_THREADS).for_each(|_| jobs.give(()));
                    blocked.wait();
                    jobs.finish();
                });
            });
            blocked.wait();
            told.recv().unwrap();
            assert_eq!(sum(4, |job| *job), 45);
            drop(closed);
        });
    }
}
