//! Counting the heap's bytes the slow way, from its runs and slabs, to check its running totals.

use std::collections::BTreeMap;

use super::{Class, Heap, runs::State};

#[derive(Default)]
pub(crate) struct Walk {
    pub(crate) reserved: usize,
    /// Bytes of free runs, free slots and the tails of slabs.
    pub(crate) free: usize,
    pub(crate) largest_free_run: usize,
    /// How many blocks of each size are taken.
    pub(crate) taken: BTreeMap<usize, usize>,
}

impl Heap {
    /// # Panics
    ///
    /// If runs overlap or leave a gap, or if free runs have not merged or cannot be found.
    pub(crate) fn walk(&self) -> Walk {
        let slabs: BTreeMap<u32, (Class, usize)> = self.slabs.by_run().collect();
        let (mut walk, mut free_runs) = (Walk::default(), 0);
        for first in self.first_runs() {
            let (mut end, mut state) = (self.runs.get(first).addr, State::Aside);
            for (id, run) in self.runs.onwards(first).map(|id| (id, self.runs.get(id))) {
                assert_eq!(run.addr, end, "runs overlap or leave a gap");
                assert!([state, run.state] != [State::Free; 2], "free runs have not merged");
                (end, state) = (run.range().end, run.state);
                walk.reserved += if state == State::Hole { 0 } else { run.len };
                match (state, slabs.get(&id)) {
                    (State::Free, _) => {
                        free_runs += 1;
                        walk.free += run.len;
                        walk.largest_free_run = walk.largest_free_run.max(run.len);
                    }
                    (State::Taken, Some(&(class, slots))) => {
                        *walk.taken.entry(class.size()).or_default() += slots;
                        walk.free += run.len - slots * class.size();
                    }
                    (State::Taken, None) => *walk.taken.entry(run.len).or_default() += 1,
                    (State::Hole | State::Aside, _) => {}
                }
            }
        }
        assert_eq!(self.runs.free_from(0).count(), free_runs, "a free run is in no list");
        walk
    }
}
