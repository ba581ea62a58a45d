//! Sharing out work among a few short-lived threads.

use std::{num::NonZero, ops::Range, panic, sync::LazyLock, thread};

use crate::base::sizes::MIB;

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

/// Calls `work` on parts of `range`, on up to eight threads. More gain nothing on page faults.
pub(crate) fn in_parallel(range: Range<usize>, work: impl Fn(Range<usize>) + Sync) {
    /// A whole number of huge pages, and enough work to be worth starting a thread.
    const PART: usize = 4 * MIB;
    let parts = range.clone().step_by(PART).map(|start| start..range.end.min(start + PART));
    share_out(parts, (range.len() / PART).min(8), work);
}

/// Calls `work` on each of `parts`, on this thread and others, `threads` in all at most.
/// If `work` panics on any of them, this call panics with the same payload.
pub(crate) fn share_out<P>(
    parts: impl Iterator<Item = P> + Send,
    threads: usize,
    work: impl Fn(P) + Sync,
) {
    let parts = parking_lot::Mutex::new(parts);
    let drain = || std::iter::from_fn(|| parts.lock().next()).for_each(&work);
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let others: Vec<_> = (1..threads.min(cores())).filter_map(spawn).collect();
        drain();
        for other in others {
            other.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_panic_on_another_thread_reaches_the_caller() {
        let (threads, caller) = (cores().min(2), thread::current().id());
        // The barrier gives each thread one part. With one core, there is only the caller.
        let all_busy = Barrier::new(threads);
        let work = |_| {
            all_busy.wait();
            if threads == 1 || thread::current().id() != caller {
                panic::resume_unwind(Box::new("no luck"));
            }
        };
        let panic = panic::catch_unwind(|| share_out(0..threads, threads, work)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"no luck"));
    }
}
