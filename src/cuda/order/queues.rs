//! Marks that have not been reached yet, in one queue for each stream.
//!
//! Asking about an event costs up to 1.6 us, more than half a small copy. A stream runs in order,
//! so one mark that was reached answers for all before it, and one that was not for all after it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use super::marker::Position;
use crate::cuda::driver::StreamId;

/// How often every mark is asked about, in case its place in the queue misleads: two threads
/// raced to record, or a driver without stream ids has reused a handle.
const AUDIT: Duration = Duration::from_millis(500);

pub(crate) trait Probe {
    /// Why there may be no answer. It takes the mark out of its queue, and says nothing of others.
    type Unknown;

    fn position(&self) -> Position;

    /// Whether the mark was reached.
    fn probe(&self) -> Result<bool, Self::Unknown>;
}

pub(crate) struct Queues<T> {
    by_stream: BTreeMap<StreamId, VecDeque<T>>,
    audited: Instant,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Queues { by_stream: BTreeMap::new(), audited: Instant::now() }
    }
}

impl<T: Probe> Queues<T> {
    /// How many streams have a mark queued.
    pub(crate) fn streams(&self) -> usize {
        self.by_stream.len()
    }

    pub(crate) fn push(&mut self, item: T) {
        let Position { stream, ended, .. } = item.position();
        let queue = self.by_stream.entry(stream).or_default();
        let (Ok(at) | Err(at)) = queue.binary_search_by_key(&ended, |other| other.position().ended);
        queue.insert(at, item);
    }

    /// Takes out the marks that were reached or that failed. Unless `exact`, it may leave the
    /// newest few for later.
    pub(crate) fn take_ended(
        &mut self,
        exact: bool,
        mut ended: impl FnMut(T, Result<(), T::Unknown>),
    ) {
        let audit = exact && self.audited.elapsed() >= AUDIT;
        self.by_stream.retain(|_, queue| {
            let (count, last_reached) =
                if audit { (queue.len(), None) } else { reached(queue, exact) };
            let mut unfinished = Vec::new();
            for item in queue.drain(..count) {
                let position = item.position();
                let known =
                    last_reached.is_some_and(|w| w.ended == position.ended || position.precedes(w));
                match if known { Ok(true) } else { item.probe() } {
                    Ok(false) => unfinished.push(item),
                    result => ended(item, result.map(drop)),
                }
            }
            unfinished.into_iter().rev().for_each(|item| queue.push_front(item));
            !queue.is_empty()
        });
        if audit {
            self.audited = Instant::now();
        }
    }
}

/// How many marks at the front seem to be over, and the latest one seen to be reached.
fn reached<T: Probe>(queue: &VecDeque<T>, exact: bool) -> (usize, Option<Position>) {
    let (mut over, mut pending, mut last_reached) = (0, queue.len(), None);
    // A stream usually keeps up, and if not it is usually stuck; only then is it bisected.
    let mut guesses = [pending - 1 - if exact { 0 } else { pending / 8 }, 0].into_iter();
    while over < pending {
        let guess = guesses.next().filter(|&guess| guess >= over);
        let at = guess.unwrap_or((over + pending) / 2);
        match queue[at].probe() {
            Ok(false) => pending = at,
            Err(_) => over = at + 1,
            Ok(true) if !exact && at > 0 => return (at + 1, Some(queue[at].position())),
            Ok(true) => (over, last_reached) = (at + 1, Some(queue[at].position())),
        }
    }
    (over, last_reached)
}

#[cfg(test)]
mod tests;
