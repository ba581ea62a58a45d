//! Which batches the consumer still wants, and handing them to the workers.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crossbeam::channel::{self, Receiver, Sender};

/// A batch that a worker may begin.
#[derive(Clone, Copy)]
pub(super) struct Job {
    /// How many batches were begun before it.
    pub(super) position: usize,
    /// The number that it is filled for.
    pub(super) index: usize,
}

/// The workers' side.
#[derive(Clone)]
pub(super) struct Jobs {
    pub(super) queue: Receiver<Job>,
    /// The consumer wants no batch before this position. It needs no ordering, since a worker that reads
    /// an old value only fills a batch in vain.
    first_wanted: Arc<AtomicUsize>,
}

impl Jobs {
    pub(super) fn is_wanted(&self, job: Job) -> bool {
        job.position >= self.first_wanted.load(Relaxed)
    }
}

/// The consumer's side.
pub(super) struct Schedule {
    not_begun: Range<usize>,
    next_position: usize,
    /// The positions of the batches that are begun, and neither taken nor skipped.
    wanted: BTreeSet<usize>,
    /// It is dropped once the last job is sent, so that the workers end while the last copies run.
    sender: Option<Sender<Job>>,
    pub(super) jobs: Jobs,
}

impl Schedule {
    pub(super) fn new(count: usize) -> Schedule {
        let (sender, queue) = channel::unbounded();
        Schedule {
            not_begun: 0..count,
            next_position: 0,
            wanted: BTreeSet::new(),
            sender: Some(sender),
            jobs: Jobs { queue, first_wanted: Arc::default() },
        }
    }

    /// How many batches the consumer has still to take.
    pub(super) fn len(&self) -> usize {
        self.wanted.len() + self.not_begun.len()
    }

    pub(super) fn begin(&mut self, batches: usize) {
        if let Some(sender) = &self.sender {
            for index in self.not_begun.by_ref().take(batches) {
                _ = sender.send(Job { position: self.next_position, index });
                self.wanted.insert(self.next_position);
                self.next_position += 1;
            }
        }
        self.sender.take_if(|_| self.not_begun.is_empty());
    }

    /// Gives up the batches with the lowest numbers. It takes no lock, so a forked child may call it.
    pub(super) fn skip(&mut self, batches: usize) {
        let begun = batches.min(self.wanted.len());
        if let Some(last) = (0..begun).filter_map(|_| self.wanted.pop_first()).max() {
            self.jobs.first_wanted.store(last + 1, Relaxed);
        }
        self.not_begun.start += (batches - begun).min(self.not_begun.len());
    }

    /// Notes that a batch has arrived, begins another in its place, and says whether it was wanted. A
    /// skipped batch keeps its place until then, so the depth bounds those too.
    pub(super) fn arrive(&mut self, position: usize) -> bool {
        self.begin(1);
        self.wanted.remove(&position)
    }

    /// Takes back the jobs that no worker has, and lets the workers end.
    pub(super) fn stop(&mut self) {
        self.sender = None;
        self.jobs.queue.try_iter().for_each(drop);
    }
}
