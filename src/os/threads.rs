//! Sharing out work among a few short-lived threads.

use std::{num::NonZero, ops::Range, sync::LazyLock, thread};

use crate::MIB;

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
pub(crate) fn share_out<P>(
    parts: impl Iterator<Item = P> + Send,
    threads: usize,
    work: impl Fn(P) + Sync,
) {
    let parts = parking_lot::Mutex::new(parts);
    let drain = || std::iter::from_fn(|| parts.lock().next()).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads.min(cores()) {
            // A thread that cannot start leaves its share to the others.
            _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
}
