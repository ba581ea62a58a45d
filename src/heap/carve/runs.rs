//! Runs that split and merge in constant time, found by segregated fit.

use std::{collections::BTreeMap, iter, mem, ops::Range};

use super::PAGE;

/// 32 bins to a doubling. Twice as fine as the classes, so the first bin that fits is close to
/// the best fit, and any run in a class's own bin fits it, up to 128 MiB.
const BIN_BITS: u32 = 5;
const WORDS: usize = 16;
/// The id that ends every list. It names a dummy record, so code can write to a neighbour without
/// first checking that there is one. That check would be an unpredictable branch.
const NONE: u32 = 0;
/// The id of the first run to be inserted. A run keeps its id for as long as it keeps its address.
pub(super) const FIRST: u32 = 1;
/// How many runs are compared to find the largest. Those in one list differ by 3% at most.
const COMPARED: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    Free,
    /// A block or a slab.
    Taken,
    /// Addresses with no memory behind them, in a source that maps pieces into one range.
    Hole,
    /// A chunk that is on its way in or out, or a record that is not in use.
    #[default]
    Aside,
}

/// One end of a run.
#[derive(Clone, Copy)]
pub(super) enum End {
    Bottom,
    Top,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub(super) addr: usize,
    pub(super) len: usize,
    /// The neighbours in memory.
    before: u32,
    after: u32,
    /// The neighbours in its bin, and that bin, while it is free.
    prev: u32,
    next: u32,
    bin: u32,
    pub(super) state: State,
}

impl Run {
    pub(super) fn range(&self) -> Range<usize> {
        self.addr..self.addr + self.len
    }

    /// Whether it has no neighbours, and so is a whole chunk.
    pub(super) fn is_alone(&self) -> bool {
        self.before == NONE && self.after == NONE
    }
}

pub(super) struct Runs {
    runs: Vec<Run>,
    /// The records that are not in use, linked by `next`.
    unused: u32,
    /// A bitmap in two levels. The lower has a bit for each bin that has a run, and `summary` has a
    /// bit for each word of the lower that is not zero.
    summary: u32,
    occupied: [u64; WORDS],
    bins: [u32; WORDS * 64],
    holes: BTreeMap<usize, u32>,
}

/// The bin for runs of `len` bytes, and whether all of them are at least that long.
#[inline(always)]
fn bin_of(len: usize) -> (usize, bool) {
    let pages = len / PAGE;
    let shift = (pages | 1 << BIN_BITS).ilog2() - BIN_BITS;
    (((shift as usize) << BIN_BITS) + (pages >> shift), pages.trailing_zeros() >= shift)
}

impl Runs {
    pub(super) fn new() -> Runs {
        let (runs, holes) = (vec![Run::default()], BTreeMap::new());
        Runs {
            runs,
            unused: NONE,
            summary: 0,
            occupied: [0; WORDS],
            bins: [NONE; WORDS * 64],
            holes,
        }
    }

    /// Adds a free run or a hole that has no neighbours.
    pub(super) fn insert(&mut self, addr: usize, len: usize, state: State) -> u32 {
        let id = self.record();
        *self.run(id) = Run { addr, len, state, ..Run::default() };
        self.list(id);
        id
    }

    /// Forgets a run that is in no list.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: u32) {
        let next = mem::replace(&mut self.unused, id);
        let run = self.run(id);
        (run.next, run.state) = (next, State::Aside);
    }

    /// The shortest free run of `len` bytes or more, or one that is nearly as short.
    #[inline(always)]
    pub(super) fn best_fit(&self, len: usize) -> Option<u32> {
        match bin_of(len) {
            (bin, true) => Some(self.bins[self.occupied_from(bin)?]),
            (bin, false) => self.search(bin, len),
        }
    }

    /// Takes `len` bytes from one end of a free run, and returns their id and address.
    #[inline(always)]
    pub(super) fn cut(&mut self, id: u32, len: usize, end: End) -> (u32, usize) {
        self.unbin(id);
        let Run { addr, len: whole, .. } = *self.get(id);
        let rest = whole - len;
        if let (1.., End::Top) = (rest, end) {
            let top = self.split(id, rest, State::Taken);
            self.bin_in(id, rest);
            return (top, addr + rest);
        }
        self.run(id).state = State::Taken;
        if rest > 0 {
            let top = self.split(id, len, State::Free);
            self.bin_in(top, rest);
        }
        (id, addr)
    }

    /// Frees a run, merged with its free neighbours.
    #[inline]
    pub(super) fn give(&mut self, mut id: u32) {
        let Run { before, after, .. } = *self.get(id);
        debug_assert!(matches!(self.get(id).state, State::Taken | State::Aside));
        if self.get(after).state == State::Free {
            self.unbin(after);
            self.absorb(id, after);
        }
        if self.get(before).state == State::Free {
            self.unbin(before);
            self.absorb(before, id);
            id = before;
        }
        let run = self.run(id);
        run.state = State::Free;
        let len = run.len;
        self.bin_in(id, len);
    }

    /// The length of the free run that follows this one, or zero.
    pub(super) fn free_after(&self, id: u32) -> usize {
        let after = self.get(self.get(id).after);
        if after.state == State::Free { after.len } else { 0 }
    }

    /// Moves the end of a taken run, by at most [`Self::free_after`] if it grows.
    pub(super) fn resize(&mut self, id: u32, len: usize) {
        let Run { len: old, after, .. } = *self.get(id);
        if len < old {
            let tail = self.split(id, len, State::Aside);
            self.give(tail);
        } else if len > old {
            self.cut(after, len - old, End::Bottom);
            self.absorb(id, after);
        }
    }

    /// Takes exactly `range` out of the free run or hole that contains it, and gives it a new state.
    pub(super) fn take_range(&mut self, mut id: u32, range: Range<usize>, new: State) -> u32 {
        let Run { addr, len, state, .. } = *self.get(id);
        self.unlist(id);
        if range.start > addr {
            let rest = self.split(id, range.start - addr, state);
            self.list(mem::replace(&mut id, rest));
        }
        if range.end < addr + len {
            let rest = self.split(id, range.len(), state);
            self.list(rest);
        }
        self.run(id).state = new;
        id
    }

    /// Turns a range that was set aside into a hole, merged with the holes beside it.
    pub(super) fn unmap(&mut self, id: u32) {
        self.run(id).state = State::Hole;
        self.list(id);
        for first in [id, self.get(id).before] {
            let second = self.get(first).after;
            if [first, second].map(|id| self.get(id).state) == [State::Hole; 2] {
                self.unlist(second);
                self.absorb(first, second);
            }
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, id: u32) -> &Run {
        &self.runs[id as usize]
    }

    pub(super) fn before(&self, id: u32) -> Option<u32> {
        linked(self.get(id).before)
    }

    /// This run and all that follow it in memory.
    pub(super) fn onwards(&self, id: u32) -> impl Iterator<Item = u32> {
        iter::successors(Some(id), |&id| linked(self.get(id).after))
    }

    #[inline(always)]
    pub(super) fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    pub(super) fn is_before_hole(&self, id: u32) -> bool {
        self.get(self.get(id).after).state == State::Hole
    }

    pub(super) fn holes(&self) -> impl Iterator<Item = u32> {
        self.holes.values().copied()
    }

    pub(super) fn hole_at(&self, addr: usize) -> Option<u32> {
        self.holes.range(..=addr).next_back().map(|(_, &id)| id)
    }

    /// Every free run of `len` bytes or more, and perhaps a few just below.
    pub(super) fn free_from(&self, len: usize) -> impl Iterator<Item = u32> {
        iter::successors(self.occupied_from(bin_of(len).0), |bin| self.occupied_from(bin + 1))
            .flat_map(|bin| self.bin(bin))
    }

    pub(super) fn largest_free(&self) -> usize {
        let Some(word) = self.summary.checked_ilog2() else { return 0 };
        let bin = word * 64 + self.occupied[word as usize].ilog2();
        self.bin(bin as usize).take(COMPARED).map(|id| self.get(id).len).max().unwrap_or(0)
    }

    #[inline(always)]
    fn run(&mut self, id: u32) -> &mut Run {
        &mut self.runs[id as usize]
    }

    #[inline(always)]
    fn record(&mut self) -> u32 {
        if self.unused == NONE {
            self.unused = u32::try_from(self.runs.len()).expect("16 TiB has fewer pages");
            self.runs.push(Run::default());
        }
        let next = self.get(self.unused).next;
        mem::replace(&mut self.unused, next)
    }

    fn bin(&self, bin: usize) -> impl Iterator<Item = u32> {
        iter::successors(linked(self.bins[bin]), |&id| linked(self.get(id).next))
    }

    /// Searches one bin for a run of at least `len` bytes. That is needed only where some of the
    /// bin's runs may be too short: for a slab, or for a block over 128 MiB.
    #[cold]
    fn search(&self, bin: usize, len: usize) -> Option<u32> {
        // A slab can make do with less, so it need not search a long list to its end.
        let most = if len > 128 * crate::base::sizes::MIB { usize::MAX } else { COMPARED };
        let own = self.bin(bin).take(most).find(|&id| self.get(id).len >= len);
        own.or_else(|| Some(self.bins[self.occupied_from(bin + 1)?]))
    }

    #[inline(always)]
    fn occupied_from(&self, bin: usize) -> Option<usize> {
        let (mut word, mut bits) = (bin / 64, self.occupied[bin / 64] & (!0 << (bin % 64)));
        if bits == 0 {
            word = (self.summary & (!1 << word)).trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// Shortens a run to `len`, and returns the rest. Neither is in a list.
    #[inline(always)]
    fn split(&mut self, id: u32, len: usize, state: State) -> u32 {
        let rest = self.record();
        let run = self.run(id);
        let (addr, after) = (run.addr + len, mem::replace(&mut run.after, rest));
        let len = mem::replace(&mut run.len, len) - len;
        let run = self.run(rest);
        (run.addr, run.len, run.before, run.after, run.state) = (addr, len, id, after, state);
        self.run(after).before = rest;
        rest
    }

    #[inline(always)]
    fn absorb(&mut self, id: u32, following: u32) {
        let Run { len, after, .. } = *self.get(following);
        self.remove(following);
        let run = self.run(id);
        (run.len, run.after) = (run.len + len, after);
        self.run(after).before = id;
    }

    fn list(&mut self, id: u32) {
        match *self.get(id) {
            Run { state: State::Hole, addr, .. } => _ = self.holes.insert(addr, id),
            Run { len, .. } => self.bin_in(id, len),
        }
    }

    fn unlist(&mut self, id: u32) {
        match *self.get(id) {
            Run { state: State::Hole, addr, .. } => _ = self.holes.remove(&addr),
            _ => self.unbin(id),
        }
    }

    #[inline(always)]
    fn bin_in(&mut self, id: u32, len: usize) {
        let (bin, _) = bin_of(len);
        let next = mem::replace(&mut self.bins[bin], id);
        let run = self.run(id);
        (run.prev, run.next, run.bin) = (NONE, next, bin as u32);
        self.run(next).prev = id;
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline(always)]
    fn unbin(&mut self, id: u32) {
        let Run { prev, next, bin, .. } = *self.get(id);
        self.run(next).prev = prev;
        self.run(prev).next = next;
        let (bin, alone) = (bin as usize, prev | next == NONE);
        self.bins[bin] = std::hint::select_unpredictable(prev == NONE, next, self.bins[bin]);
        self.occupied[bin / 64] ^= u64::from(alone) << (bin % 64);
        self.summary ^= u32::from(self.occupied[bin / 64] == 0) << (bin / 64);
    }
}

fn linked(id: u32) -> Option<u32> {
    (id != NONE).then_some(id)
}
