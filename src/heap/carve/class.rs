//! Size classes: sixteen to each doubling, in steps of at least 64 bytes and at most 2 MiB.

use std::num::NonZeroU64;

use super::PAGE;

const MIN_SHIFT: u32 = 6;
const MAX_SHIFT: u32 = 21;
const INDEX_BITS: u32 = 24;

/// A block size. Classes are numbered from 0 in order of size.
///
/// Rounding to a class never lowers the largest power of two that divides a size, and a block is
/// aligned to that power, up to a page. All alignment promises follow from these two facts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class(
    /// The low `INDEX_BITS` hold the class's index, and the bits above hold its size in units of 64
    /// bytes. Computing one from the other would slow every warm lease, and two separate fields
    /// would make blocks slower to move.
    NonZeroU64,
);

impl Class {
    /// The class of 64 bytes.
    pub(crate) const LEAST: Class = Class(NonZeroU64::new(1 << INDEX_BITS).unwrap());
    /// The largest size that has a class, 16 TiB.
    pub(crate) const MAX_BYTES: usize = 1 << 44;
    /// How many classes may need a slab. Those from 64 KiB up are whole pages, so they never do.
    pub(super) const SLABBED: usize = 112;

    /// The smallest class that holds `bytes`. Zero and sizes past [`Self::MAX_BYTES`] have none.
    #[inline]
    pub(crate) fn of(bytes: usize) -> Option<Class> {
        let last = bytes.wrapping_sub(1);
        if last >= Self::MAX_BYTES {
            return None;
        }
        let shift = ((last | 1024).ilog2() - 4).min(MAX_SHIFT);
        let steps = last >> shift;
        Class::pack((steps + 1) << shift, 16 * (shift - MIN_SHIFT) as usize + steps)
    }

    /// The largest class that `bytes` can hold.
    pub(crate) fn within(bytes: usize) -> Option<Class> {
        let above = Class::of(bytes.min(Self::MAX_BYTES - 1) + 1)?;
        above.index().checked_sub(1).map(Class::from_index)
    }

    #[inline]
    pub(crate) fn from_index(index: usize) -> Class {
        let doublings = (index as u32 / 16).clamp(1, MAX_SHIFT - MIN_SHIFT + 1) - 1;
        let size = (index - 16 * doublings as usize + 1) << (doublings + MIN_SHIFT);
        Class::pack(size, index).expect("no class has a size of zero")
    }

    /// The class cut down to `limit`, a whole number of pages, so that one block can have all of it.
    #[inline]
    pub(crate) fn at_most(self, limit: usize) -> Class {
        Class::pack(self.size().min(limit), self.index()).expect("no limit is zero")
    }

    #[inline]
    fn pack(size: usize, index: usize) -> Option<Class> {
        NonZeroU64::new((size as u64) << (INDEX_BITS - MIN_SHIFT) | index as u64).map(Class)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.get() as usize & ((1 << INDEX_BITS) - 1)
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        ((self.0.get() >> INDEX_BITS) as usize) << MIN_SHIFT
    }

    /// The shortest run that can serve this class.
    pub(crate) fn span(self) -> usize {
        self.size().next_multiple_of(PAGE)
    }

    /// Whether its blocks are runs, rather than slots of a slab.
    #[inline]
    pub(super) fn is_run(self) -> bool {
        self.size().is_multiple_of(PAGE)
    }

    /// The fewest blocks that fill whole pages exactly, at most 64.
    #[inline]
    pub(crate) fn slots(self) -> usize {
        PAGE >> self.size().trailing_zeros().min(PAGE.ilog2())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::sizes::{GIB, KIB, MIB};

    #[test]
    fn every_boundary_rounds_as_promised() {
        let mut previous = 0;
        for index in 0..Class::of(8 * GIB).unwrap().index() {
            let class = Class::from_index(index);
            let (least, size) = (previous + 1, class.size());
            assert_eq!((Class::of(least), Class::of(size)), (Some(class), Some(class)));
            assert_eq!(Class::within(size), Some(class));
            assert_eq!(Class::within(size - 1).map_or(0, Class::size), previous);
            assert!(size - least < 2 * MIB);
            assert!(least <= KIB || size - least <= least / 16, "{least} became {size}");
            assert_eq!(size % if size >= 4 * KIB { 256 } else { 64 }, 0);
            assert!(previous / PAGE == size / PAGE || size % PAGE == 0);
            assert_eq!(class.slots() * size % PAGE, 0);
            assert!(class.slots() == 1 || (index < Class::SLABBED && class.slots() <= 64));
            assert_eq!(
                (class.slots() == 1, class.is_run()),
                (size == class.span(), size == class.span())
            );
            previous = size;
        }
    }

    #[test]
    fn zero_and_absurd_sizes_have_no_class() {
        assert_eq!([Class::of(0), Class::of(1)], [None, Some(Class::LEAST)]);
        assert_eq!(Class::of(Class::MAX_BYTES + 1), None);
        assert_eq!(Class::of(Class::MAX_BYTES).map(Class::size), Some(Class::MAX_BYTES));
    }
}
