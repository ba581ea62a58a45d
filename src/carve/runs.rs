//! Runs that split and merge in constant time, found by segregated fit.

use std::{collections::BTreeMap, iter, ops::Range};

use slab::Slab;

use super::{NONE, PAGE};

/// 32 bins to a doubling. Twice as fine as the classes, so the first bin that fits is close to
/// the best fit, and any run in a class's own bin fits it, up to 128 MiB.
const BIN_BITS: u32 = 5;
const WORDS: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Free,
    Taken,
    /// Addresses with no memory behind them, in a source that maps pieces into one range.
    Hole,
}

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) addr: usize,
    pub(super) len: usize,
    pub(super) state: State,
    /// The neighbours in memory.
    before: u32,
    after: u32,
    /// The neighbours in this run's bin, while it is free.
    prev: u32,
    next: u32,
}

impl Run {
    pub(super) fn range(&self) -> Range<usize> {
        self.addr..self.addr + self.len
    }
}

pub(super) struct Runs {
    runs: Slab<Run>,
    bins: Box<[u32; WORDS * 64]>,
    /// One bit for each bin that has a run, and one for each word of those that is not zero.
    occupied: [u64; WORDS],
    summary: u32,
    holes: BTreeMap<usize, u32>,
}

#[inline]
fn bin_of(len: usize) -> usize {
    let pages = len / PAGE;
    let shift = (pages | 1 << BIN_BITS).ilog2() - BIN_BITS;
    ((shift as usize) << BIN_BITS) + (pages >> shift)
}

impl Runs {
    pub(super) fn new() -> Runs {
        Runs {
            runs: Slab::new(),
            bins: Box::new([NONE; WORDS * 64]),
            occupied: [0; WORDS],
            summary: 0,
            holes: BTreeMap::new(),
        }
    }

    /// Adds a range that has no neighbours.
    pub(super) fn insert(&mut self, addr: usize, len: usize, state: State) {
        let run = Run { addr, len, state, before: NONE, after: NONE, prev: NONE, next: NONE };
        let id = self.runs.insert(run) as u32;
        self.list(id);
    }

    /// Forgets a taken run that has no neighbours.
    pub(super) fn remove(&mut self, id: u32) {
        let run = self.runs.remove(id as usize);
        debug_assert_eq!((run.before, run.after, run.state), (NONE, NONE, State::Taken));
    }

    /// Takes `len` bytes from the front of the free run that fits best.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Option<(u32, usize)> {
        let bin = bin_of(len);
        let own = self.bin(bin).find(|&id| self.get(id).len >= len);
        let id = own.or_else(|| Some(self.bins[self.occupied_from(bin + 1)?]))?;
        self.unbin(id);
        let addr = self.get(id).addr;
        if let Some(rest) = self.split(id, addr + len) {
            self.bin_in(rest);
        }
        self.run(id).state = State::Taken;
        Some((id, addr))
    }

    /// Takes exactly `range` out of the free run or hole that contains it.
    pub(super) fn take_range(&mut self, mut id: u32, range: Range<usize>) -> u32 {
        self.unlist(id);
        if range.start > self.get(id).addr {
            let head = id;
            id = self.split(head, range.start).expect("the range starts inside the run");
            self.list(head);
        }
        if let Some(rest) = self.split(id, range.end) {
            self.list(rest);
        }
        self.run(id).state = State::Taken;
        id
    }

    /// Turns a taken run into a free run or a hole, merged with neighbours of that kind.
    #[inline]
    pub(super) fn give(&mut self, mut id: u32, state: State) {
        let Run { before, after, .. } = *self.get(id);
        debug_assert_eq!(self.get(id).state, State::Taken);
        if after != NONE && self.get(after).state == state {
            self.unlist(after);
            self.absorb(id, after);
        }
        if before != NONE && self.get(before).state == state {
            self.unlist(before);
            self.absorb(before, id);
            id = before;
        }
        self.run(id).state = state;
        self.list(id);
    }

    #[inline]
    pub(super) fn get(&self, id: u32) -> &Run {
        &self.runs[id as usize]
    }

    pub(super) fn before(&self, id: u32) -> Option<u32> {
        linked(self.get(id).before)
    }

    /// This run and all that follow it in memory.
    pub(super) fn onwards(&self, id: u32) -> impl Iterator<Item = &Run> {
        iter::successors(Some(id), |&id| linked(self.get(id).after)).map(|id| self.get(id))
    }

    pub(super) fn holes(&self) -> impl Iterator<Item = u32> {
        self.holes.values().copied()
    }

    pub(super) fn hole_at(&self, addr: usize) -> Option<u32> {
        self.holes.range(..=addr).next_back().map(|(_, &id)| id)
    }

    /// Every free run of `len` bytes or more, and perhaps a few just below.
    pub(super) fn free_from(&self, len: usize) -> impl Iterator<Item = u32> {
        iter::successors(self.occupied_from(bin_of(len)), |bin| self.occupied_from(bin + 1))
            .flat_map(|bin| self.bin(bin))
    }

    pub(super) fn largest_free(&self) -> usize {
        let Some(word) = self.summary.checked_ilog2() else { return 0 };
        let bin = word * 64 + self.occupied[word as usize].ilog2();
        self.bin(bin as usize).map(|id| self.get(id).len).max().unwrap_or(0)
    }

    #[inline]
    fn run(&mut self, id: u32) -> &mut Run {
        &mut self.runs[id as usize]
    }

    #[inline]
    fn bin(&self, bin: usize) -> impl Iterator<Item = u32> {
        iter::successors(linked(self.bins[bin]), |&id| linked(self.get(id).next))
    }

    #[inline]
    fn occupied_from(&self, bin: usize) -> Option<usize> {
        let (mut word, mut bits) = (bin / 64, self.occupied[bin / 64] & (!0 << (bin % 64)));
        if bits == 0 {
            word = (self.summary & (!1 << word)).trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// Ends an unlisted run at `at`, and returns the rest, if any, also unlisted.
    #[inline]
    fn split(&mut self, id: u32, at: usize) -> Option<u32> {
        let run = *self.get(id);
        let len = run.addr + run.len - at;
        if len == 0 {
            return None;
        }
        let rest = self.runs.insert(Run { addr: at, len, before: id, ..run }) as u32;
        if run.after != NONE {
            self.run(run.after).before = rest;
        }
        let run = self.run(id);
        (run.len, run.after) = (run.len - len, rest);
        Some(rest)
    }

    #[inline]
    fn absorb(&mut self, id: u32, following: u32) {
        let gone = self.runs.remove(following as usize);
        let run = self.run(id);
        (run.len, run.after) = (run.len + gone.len, gone.after);
        if gone.after != NONE {
            self.run(gone.after).before = id;
        }
    }

    #[inline]
    fn list(&mut self, id: u32) {
        match self.get(id).state {
            State::Hole => drop(self.holes.insert(self.get(id).addr, id)),
            _ => self.bin_in(id),
        }
    }

    #[inline]
    fn unlist(&mut self, id: u32) {
        match self.get(id).state {
            State::Hole => drop(self.holes.remove(&self.runs[id as usize].addr)),
            _ => self.unbin(id),
        }
    }

    #[inline]
    fn bin_in(&mut self, id: u32) {
        let bin = bin_of(self.get(id).len);
        let next = std::mem::replace(&mut self.bins[bin], id);
        let run = self.run(id);
        (run.prev, run.next) = (NONE, next);
        if next != NONE {
            self.run(next).prev = id;
        }
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline]
    fn unbin(&mut self, id: u32) {
        let Run { len, prev, next, .. } = *self.get(id);
        if next != NONE {
            self.run(next).prev = prev;
        }
        if prev != NONE {
            self.run(prev).next = next;
            return;
        }
        let bin = bin_of(len);
        self.bins[bin] = next;
        self.occupied[bin / 64] &= !(u64::from(next == NONE) << (bin % 64));
        self.summary &= !(u32::from(self.occupied[bin / 64] == 0) << (bin / 64));
    }
}

#[inline]
fn linked(id: u32) -> Option<u32> {
    (id != NONE).then_some(id)
}
