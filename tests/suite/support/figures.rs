//! Checking a pool's statistics against a walk of its runs, slabs and caches.

use std::{collections::BTreeMap, fmt::Debug, ops::Range};

use pinpool::{Audit, ClassStats, DevicePool, Pool, Stats};

/// What a pool says that it holds, and what a walk finds.
pub struct Figures {
    pub stats: Stats,
    pub classes: ClassStats,
    pub walk: Audit,
}

impl From<&Pool> for Figures {
    fn from(pool: &Pool) -> Figures {
        Figures::steady(|| pool.stats(), || (pool.class_stats(), pool.audit()))
    }
}

impl From<&DevicePool> for Figures {
    fn from(pool: &DevicePool) -> Figures {
        Figures::steady(|| pool.stats(), || (pool.class_stats(), pool.audit()))
    }
}

impl Figures {
    /// A dropped copy may end between two readings, so they are repeated until nothing has changed.
    fn steady(stats: impl Fn() -> Stats, rest: impl Fn() -> (ClassStats, Audit)) -> Figures {
        loop {
            let (before, (classes, walk)) = (stats(), rest());
            if stats() == before {
                return Figures { stats: before, classes, walk };
            }
        }
    }

    /// Names the first figure that the walk contradicts.
    pub fn check(&self) -> Result<(), String> {
        let Figures { stats, classes, walk } = self;
        let cached: usize = walk.cached.iter().map(Range::len).sum();
        let taken: usize = walk.taken.iter().map(|(size, count)| size * count).sum();
        same("reserved", stats.reserved, walk.reserved)?;
        same("free", stats.free, walk.free)?;
        same("cached", stats.cached, cached)?;
        same("leased + in_flight + cached", stats.leased + stats.in_flight + cached, taken)?;

        // Among very many runs of nearly one length, the figure may be 3% short.
        let (said, longest) = (stats.largest_free_run, walk.largest_free_run);
        same("largest_free_run", said, said.clamp(longest - longest / 32, longest))?;
        if !(walk.reserved..=stats.limit).contains(&stats.peak_reserved) {
            return Err("peak_reserved is not between reserved and the limit".into());
        }

        let cached = count_by_size(&walk.cached);
        let found = walk
            .taken
            .iter()
            .map(|(size, &taken)| (*size, taken, cached.get(size).copied().unwrap_or(0)));
        let said =
            classes.classes.iter().map(|row| (row.block_size, row.in_use + row.cached, row.cached));
        same("class_stats (size, taken, cached)", Vec::from_iter(said), found.collect())?;
        disjoint(&walk.cached)
    }
}

/// Checks the statistics of a pool that no other thread is using, and returns them.
#[track_caller]
pub fn assert_matches_walk(pool: impl Into<Figures>) -> Stats {
    let figures = pool.into();
    if let Err(problem) = figures.check() {
        panic!("{problem}\n{}", figures.stats);
    }
    figures.stats
}

pub fn same<T: PartialEq + Debug>(what: &str, said: T, found: T) -> Result<(), String> {
    if said == found { Ok(()) } else { Err(format!("{what} is {said:?}, but should be {found:?}")) }
}

pub fn count_by_size(blocks: &[Range<usize>]) -> BTreeMap<usize, usize> {
    let mut counts = BTreeMap::new();
    blocks.iter().for_each(|block| *counts.entry(block.len()).or_default() += 1);
    counts
}

pub fn disjoint(blocks: &[Range<usize>]) -> Result<(), String> {
    let mut blocks = blocks.to_vec();
    blocks.sort_by_key(|block| block.start);
    let overlap = blocks.windows(2).find(|pair| pair[0].end > pair[1].start);
    overlap.map_or(Ok(()), |pair| Err(format!("two blocks overlap: {pair:x?}")))
}
