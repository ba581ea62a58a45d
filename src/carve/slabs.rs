//! Slabs: runs cut into equal slots, for the classes that are not whole pages.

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

    /// Takes a slot, and returns its slab's id and its address.
    pub(super) fn take(&mut self, runs: &mut Runs, class: Class) -> Option<(u32, usize)> {
        let size = class.size();
        if self.open[class.index()] == NONE {
            // A short slab wastes its tail, but a tight pool is not refused for want of a full one.
            let (run, addr) =
                runs.take(class.slots() * size).or_else(|| runs.take(class.span()))?;
            let all = u64::MAX >> (64 - runs.get(run).len / size);
            let id = self.slabs.insert(Slab {
                class,
                run,
                addr,
                all,
                free: all,
                prev: NONE,
                next: NONE,
            });
            self.link(id as u32, class);
        }
        let id = self.open[class.index()];
        let slab = &mut self.slabs[id as usize];
        let addr = slab.addr + slab.free.trailing_zeros() as usize * size;
        slab.free &= slab.free - 1;
        if slab.free == 0 {
            self.unlink(id, class);
        }
        Some((id, addr))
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

    /// Each slab's run, its class, and how many of its slots are taken.
    pub(super) fn census(&self) -> impl Iterator<Item = (u32, Class, usize)> {
        self.slabs
            .iter()
            .map(|(_, slab)| (slab.run, slab.class, (slab.all & !slab.free).count_ones() as usize))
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
