//! The record of the queued work that may still be using one piece of memory.

#![forbid(unsafe_code)]

/// This many marks are kept without asking whether their work has ended. A pipeline has fewer, and
/// so never asks.
pub(crate) const FEW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A mark, such as an event, for each use. Reads and writes are kept apart, each in its owner's order.
pub(crate) struct Pending<M> {
    reads: Vec<M>,
    writes: Vec<M>,
    /// How many marks the last pruning left. The next waits for twice as many, so that each use pays
    /// for a constant share of it.
    after_pruning: usize,
}

impl<M> Default for Pending<M> {
    fn default() -> Self {
        Pending { reads: Vec::new(), writes: Vec::new(), after_pruning: 0 }
    }
}

impl<M> Pending<M> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.reads.len() + self.writes.len()
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &M> {
        self.conflicts(Access::Write)
    }

    /// The uses that a new one must follow: every write, and for a write every read too.
    #[inline]
    pub(crate) fn conflicts(&self, access: Access) -> impl Iterator<Item = &M> {
        let reads = if access == Access::Write { &self.reads[..] } else { &[] };
        self.writes.iter().chain(reads)
    }

    #[inline]
    pub(crate) fn of(&self, access: Access) -> &[M] {
        if access == Access::Write { &self.writes } else { &self.reads }
    }

    #[inline]
    pub(crate) fn of_mut(&mut self, access: Access) -> &mut Vec<M> {
        if access == Access::Write { &mut self.writes } else { &mut self.reads }
    }

    /// Adds a use, and takes out the earlier ones that it `follows` and can stand for. A read cannot
    /// stand for a write, since later reads would not wait for it.
    pub(crate) fn add(&mut self, access: Access, mark: M, follows: impl Fn(&M) -> bool) -> Vec<M> {
        let mut replaced = Vec::from_iter(self.reads.extract_if(.., |old| follows(old)));
        if access == Access::Write {
            replaced.extend(self.writes.extract_if(.., |old| follows(old)));
        }
        self.of_mut(access).push(mark);
        replaced
    }

    /// Whether enough marks have piled up to be worth [pruning](Self::prune).
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.len() > FEW.max(2 * self.after_pruning)
    }

    /// Takes out the marks that `leaves` picks. It sees them in the order of [`Self::iter`].
    pub(crate) fn extract(&mut self, mut leaves: impl FnMut(&M) -> bool) -> Vec<M> {
        let mut left = Vec::from_iter(self.writes.extract_if(.., |mark| leaves(mark)));
        left.extend(self.reads.extract_if(.., |mark| leaves(mark)));
        self.after_pruning = self.after_pruning.min(self.len());
        left
    }

    /// As [`Self::extract`], for a caller that has asked about every mark.
    pub(crate) fn prune(&mut self, has_ended: impl FnMut(&M) -> bool) -> Vec<M> {
        let ended = self.extract(has_ended);
        self.after_pruning = self.len();
        for marks in [&mut self.reads, &mut self.writes] {
            marks.shrink_to(2 * marks.len() + FEW);
        }
        ended
    }

    /// Puts back a record that was taken away to be pruned.
    pub(crate) fn merge(&mut self, mut other: Pending<M>) {
        self.reads.append(&mut other.reads);
        self.writes.append(&mut other.writes);
        self.after_pruning = other.after_pruning;
    }

    pub(crate) fn clear(&mut self) {
        self.reads.clear();
        self.writes.clear();
        self.after_pruning = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::{Access::*, *};

    fn listed<'a>(marks: impl Iterator<Item = &'a char>) -> String {
        marks.collect()
    }

    #[test]
    fn a_read_follows_only_writes_and_never_stands_for_one() {
        let mut pending = Pending::default();
        pending.add(Write, 'W', |_| false);
        assert_eq!(pending.add(Read, 'r', |_| true), []);
        assert_eq!(pending.add(Read, 's', |_| true), ['r']);
        assert_eq!(listed(pending.conflicts(Read)), "W");
        assert_eq!(listed(pending.conflicts(Write)), "Ws");
        assert_eq!(pending.add(Write, 'X', |_| true), ['s', 'W']);
        assert_eq!(listed(pending.iter()), "X");
    }

    #[test]
    fn marks_that_never_end_are_asked_about_twice_each_at_most() {
        let (mut pending, mut questions) = (Pending::default(), 0);
        for mark in 0..10_000 {
            pending.of_mut(Read).push(mark);
            if pending.is_crowded() {
                pending.prune(|_| {
                    questions += 1;
                    false
                });
            }
        }
        assert!((5_000..=20_000).contains(&questions), "{questions}");
    }
}
