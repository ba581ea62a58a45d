//! Slabs: runs cut into equal slots, for the classes that are not whole pages.

use std::ops::Range;

use super::{Class, runs::Runs};

/// The end of a list of slabs.
const NONE: u32 = u32::MAX;

struct Slab {
    class: Class,
    run: u32,
    addr: usize,
    /// One bit for each slot, and one for each slot that is free.
    all: u64,
    free: u64,
    /// The neighbours among this class's slabs that have a free slot.
    prev: u32,
    next: u32,
}

pub(super) struct Slabs {
    slabs: slab::Slab<Slab>,
    open: [u32; Class::SLABBED],
}

impl Slabs {
    pub(super) fn new() -> Slabs {
        Slabs { slabs: slab::Slab::new(), open: [NONE; Class::SLABBED] }
    }

    /// Cuts a run that was just taken into free slots, and returns the new slab's id.
    pub(super) fn add(&mut self, class: Class, run: u32, range: Range<usize>) -> u32 {
        let (addr, all) = (range.start, u64::MAX >> (64 - range.len() / class.size()));
        let slab = Slab { class, run, addr, all, free: all, prev: NONE, next: NONE };
        let id = self.slabs.insert(slab) as u32;
        self.link(id, class);
        id
    }

    /// The slab of this class that last gained a free slot.
    #[inline]
    pub(super) fn first_open(&self, class: Class) -> Option<u32> {
        linked(self.open[class.index()])
    }

    /// Every slab of this class that has a free slot.
    pub(super) fn all_open(&self, class: Class) -> impl Iterator<Item = u32> {
        std::iter::successors(self.first_open(class), |&id| linked(self.slabs[id as usize].next))
    }

    /// Takes a slot of a slab that has one, and returns its address.
    #[inline]
    pub(super) fn take(&mut self, id: u32) -> usize {
        let slab = &mut self.slabs[id as usize];
        let class = slab.class;
        let addr = slab.addr + slab.free.trailing_zeros() as usize * class.size();
        slab.free &= slab.free - 1;
        if slab.free == 0 {
            self.unlink(id, class);
        }
        addr
    }

    /// Frees a slot. A slab with none taken becomes a free run at once.
    pub(super) fn give(&mut self, runs: &mut Runs, class: Class, id: u32, addr: usize) {
        if self.slabs[id as usize].free == 0 {
            self.link(id, class);
        }
        let slab = &mut self.slabs[id as usize];
        let slot = 1 << ((addr - slab.addr) as u32 / class.size() as u32);
        debug_assert_eq!(slab.free & slot, 0);
        slab.free |= slot;
        if slab.free == slab.all {
            self.unlink(id, class);
            runs.give(self.slabs.remove(id as usize).run);
        }
    }

    pub(super) fn run_of(&self, id: u32) -> u32 {
        self.slabs[id as usize].run
    }

    pub(super) fn taken_slots(&self, id: u32) -> usize {
        let slab = &self.slabs[id as usize];
        (slab.all - slab.free).count_ones() as usize
    }

    /// Each slab's run, with its class and how many of its slots are taken.
    #[cfg(any(test, feature = "__audit"))]
    pub(super) fn by_run(&self) -> impl Iterator<Item = (u32, (Class, usize))> {
        self.slabs.iter().map(|(id, slab)| (slab.run, (slab.class, self.taken_slots(id as u32))))
    }

    fn link(&mut self, id: u32, class: Class) {
        let next = std::mem::replace(&mut self.open[class.index()], id);
        let slab = &mut self.slabs[id as usize];
        (slab.prev, slab.next) = (NONE, next);
        if next != NONE {
            self.slabs[next as usize].prev = id;
        }
    }

    fn unlink(&mut self, id: u32, class: Class) {
        let Slab { prev, next, .. } = self.slabs[id as usize];
        match prev {
            NONE => self.open[class.index()] = next,
            _ => self.slabs[prev as usize].next = next,
        }
        if next != NONE {
            self.slabs[next as usize].prev = prev;
        }
    }
}

#[inline]
fn linked(id: u32) -> Option<u32> {
    (id != NONE).then_some(id)
}
