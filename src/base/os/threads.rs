//! Sharing out work between the calling thread and the crew.

use std::ops::Range;

use super::{cores::Cores, crew::with_crew};
use crate::base::sizes::MIB;

pub(crate) fn cores() -> usize {
    Cores::of_this_thread().count
}

/// Calls `work` on parts of `range`, on up to eight threads. More gain nothing on page faults.
pub(crate) fn in_parallel(range: Range<usize>, work: impl Fn(Range<usize>) + Sync) {
    /// A whole number of huge pages, and enough work to be worth waking a thread.
    const PART: usize = 4 * MIB;
    let parts = range.clone().step_by(PART).map(|start| start..range.end.min(start + PART));
    share_out(parts, (range.len() / PART).min(8), work);
}

/// Calls `work` on each of `parts`, on this thread and others, `threads` in all at most. The others
/// start on the first parts while this thread is still making the later ones.
/// If `work` panics on any of them, this call panics with the same payload.
pub(crate) fn share_out<P: Send>(
    parts: impl Iterator<Item = P>,
    threads: usize,
    work: impl Fn(P) + Sync,
) {
    if threads < 2 {
        return parts.for_each(work);
    }
    let run = |part: &mut Option<P>| part.take().map(&work);
    with_crew(threads - 1, run, |jobs| {
        parts.for_each(|part| jobs.give(Some(part)));
        jobs.finish();
    });
}
