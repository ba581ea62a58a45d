//! A few scoped threads that run jobs and send back each result, or each panic.

#![forbid(unsafe_code)]

use std::{
    panic::{self, AssertUnwindSafe},
    thread::{self, Scope},
};

use crossbeam::channel::{self, Receiver, Sender};

/// Threads that turn each `Job` into an `Output`. They end when this drops.
pub(super) struct Workers<'scope, 'env, Job, Output> {
    scope: &'scope Scope<'scope, 'env>,
    run: &'scope (dyn Fn(Job) -> Output + Sync),
    jobs: (Sender<Job>, Receiver<Job>),
    results: (Sender<thread::Result<Output>>, Receiver<thread::Result<Output>>),
    most: usize,
    started: usize,
    outstanding: usize,
}

impl<'scope, 'env, Job: Send + 'scope, Output: Send + 'scope> Workers<'scope, 'env, Job, Output> {
    /// Up to `most` threads, started as jobs arrive. With none, the caller runs the jobs itself.
    pub(super) fn new(
        scope: &'scope Scope<'scope, 'env>,
        most: usize,
        run: &'scope (dyn Fn(Job) -> Output + Sync),
    ) -> Self {
        let (jobs, results) = (channel::unbounded(), channel::unbounded());
        Workers { scope, run, jobs, results, most, started: 0, outstanding: 0 }
    }

    pub(super) fn give(&mut self, job: Job) {
        _ = self.jobs.0.send(job);
        self.outstanding += 1;
        // Each thread starts with a job waiting, so that it works while the next is started.
        if self.started < self.most {
            let (jobs, results, run) = (self.jobs.1.clone(), self.results.0.clone(), self.run);
            // Every job must send something back, or `next_result` would wait for ever. The panic
            // goes on in the caller, so nobody carries on with what the job left half done.
            let answer = move |job| panic::catch_unwind(AssertUnwindSafe(|| run(job)));
            let worker = move || jobs.iter().all(|job| results.send(answer(job)).is_ok());
            let thread = thread::Builder::new().spawn_scoped(self.scope, worker);
            self.started += usize::from(thread.is_ok());
        }
    }

    /// Waits for any job to end, unless none is left. If that job panicked, so does this call.
    pub(super) fn next_result(&mut self) -> Option<Output> {
        self.outstanding = self.outstanding.checked_sub(1)?;
        let result = match self.started {
            0 => self.jobs.1.recv().map(|job| Ok((self.run)(job))),
            _ => self.results.1.recv(),
        };
        let result = result.expect("this holds both ends of each channel");
        Some(result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(threads: usize, run: fn(usize) -> usize) -> usize {
        thread::scope(|scope| {
            let mut workers = Workers::new(scope, threads, &run);
            (0..10).for_each(|job| workers.give(job));
            std::iter::from_fn(|| workers.next_result()).sum()
        })
    }

    #[test]
    fn every_result_or_a_panic_reaches_the_caller() {
        for threads in [0, 1, 4] {
            assert_eq!(sum(threads, |job| job), 45);
            let run = |job| if job == 7 { panic::resume_unwind(Box::new(job)) } else { job };
            let panic = panic::catch_unwind(|| sum(threads, run)).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&7_usize));
        }
    }
}
