//! What a pool holds, and what it has done.

use std::{fmt, time::Duration};

use crate::base::sizes::{GIB, KIB, MIB};

/// A snapshot of a pool. It prints as a table.
///
/// Whenever the pool is quiet, `reserved = leased + in_flight + cached + free`. While other
/// threads work, each figure is one that was true a moment ago.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let lease = pool.lease::<u8>(1000)?;
/// let stats = pool.stats();
/// assert_eq!((stats.leased, stats.rounding), (1024, 24));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The most bytes that the pool may take from its source.
    pub limit: usize,
    /// Bytes taken from the source.
    pub reserved: usize,
    /// The most that `reserved` has ever been.
    pub peak_reserved: usize,
    /// Bytes of the blocks that leases hold.
    pub leased: usize,
    /// Bytes of the blocks that queued work holds, dropped copies and `written_off` included.
    pub in_flight: usize,
    /// Bytes kept ready in caches. The pool takes them back before it grows or refuses.
    pub cached: usize,
    /// Bytes ready to be carved.
    pub free: usize,
    /// The part of `leased` and `in_flight` that only rounds requests up to their size class.
    pub rounding: usize,
    /// The part of `in_flight` whose work has no known end: a failed copy's, or a graph's.
    pub written_off: usize,
    /// The longest range of `free`. Among very many of nearly one length, it may be 3% short.
    pub largest_free_run: usize,
    /// Bytes of device memory through which a host pool copies pages and scattered ranges. They are no
    /// part of `reserved`; see [`Builder::copy_kernel`](crate::Builder::copy_kernel).
    pub bounce_buffers: usize,
    /// Leases served from a cache.
    pub cache_hits: u64,
    /// Leases that had to be carved.
    pub cache_misses: u64,
    /// Requests for memory made to the source, failed ones included.
    pub pin_calls: u64,
    /// The time that those requests took.
    pub pin_time: Duration,
    /// Leases that had to wait for a copy or for another holder.
    pub waits: u64,
    /// Leases that failed for want of memory or time.
    pub refusals: u64,
}

/// The blocks that are out of the central pool, by size class. It prints as a table.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let lease = pool.lease::<u8>(1000)?;
/// println!("{}", pool.class_stats());
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ClassStats {
    /// The classes that have any such block, smallest first.
    pub classes: Vec<ClassRow>,
}

/// One size class in [`ClassStats`].
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let leases = [pool.lease::<u8>(1000)?, pool.lease::<u8>(1020)?];
/// let row = &pool.class_stats().classes[0];
/// assert_eq!((row.block_size, row.in_use), (1024, 2));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ClassRow {
    /// Bytes in each block.
    pub block_size: usize,
    /// Blocks leased or in flight.
    pub in_use: usize,
    /// Blocks in caches.
    pub cached: usize,
}

struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit) {
            Some((unit, name)) => f.pad(&format!("{:.2} {name}", self.0 as f64 / unit as f64)),
            None => f.pad(&format!("{} B  ", self.0)),
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = [
            ("  leased", self.leased),
            ("+ in flight", self.in_flight),
            ("+ cached", self.cached),
            ("+ free", self.free),
            ("= reserved", self.reserved),
            ("  peak reserved", self.peak_reserved),
            ("  limit", self.limit),
            ("  rounding", self.rounding),
            ("  written off", self.written_off),
            ("  largest free run", self.largest_free_run),
            ("  bounce buffers", self.bounce_buffers),
        ];
        for (name, bytes) in sizes {
            writeln!(f, "{name:<18} {bytes:>14} {:>12}", Bytes(bytes))?;
        }
        let counts = [
            ("cache hits", self.cache_hits),
            ("cache misses", self.cache_misses),
            ("waits", self.waits),
            ("refusals", self.refusals),
        ];
        for (name, count) in counts {
            writeln!(f, "  {name:<16} {count:>14}")?;
        }
        write!(f, "  {:<16} {:>14} {:>11.1?}", "pin calls", self.pin_calls, self.pin_time)
    }
}

impl fmt::Display for ClassStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12} {:>9} {:>9} {:>12}", "block size", "in use", "cached", "total")?;
        for &ClassRow { block_size, in_use, cached } in &self.classes {
            let total = Bytes(block_size * (in_use + cached));
            write!(f, "\n{:>12} {in_use:>9} {cached:>9} {total:>12}", Bytes(block_size))?;
        }
        Ok(())
    }
}

/// What a walk of a quiet pool's runs, slabs and caches finds, for this crate's own tests to check
/// the statistics against. It is no part of the API.
#[cfg(feature = "__audit")]
#[doc(hidden)]
#[derive(Debug)]
pub struct Audit {
    pub reserved: usize,
    pub free: usize,
    pub largest_free_run: usize,
    /// How many blocks of each size are out of the heap.
    pub taken: std::collections::BTreeMap<usize, usize>,
    pub cached: Vec<std::ops::Range<usize>>,
    /// How often the pool has looked at a waiter in its queue.
    pub looks_at_waiters: u64,
}
