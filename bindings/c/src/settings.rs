//! The structs that cross the boundary. Each has spare fields, so that it can grow without changing size.

use std::time::Duration;

use pinpool::{Builder, Config, DeviceBuilder, DevicePool, Pool, Source, Stats};

use crate::status::{Failure, invalid};

/// The kind of memory in a host pool. docs/tuning.md compares them.
#[repr(C)]
pub enum PinpoolSource {
    AllocHost = 0,
    HugePages = 1,
    Expandable = 2,
    Managed = 3,
    Shared = 4,
    Auto = 5,
}

/// A pool's settings. Zero is the default of each, so start from `{0}`. A device pool reads only the
/// first three.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PinpoolSettings {
    /// The most bytes that the pool may take. The default is a quarter of the host's memory, or all
    /// of the device's.
    pub limit: usize,
    /// Bytes to take at once, as one range.
    pub reserve: usize,
    /// Gives back free chunks that have not been needed for this long. The default is never.
    pub release_idle_after_ms: u64,
    /// A `PinpoolSource`.
    pub source: u32,
    /// The NUMA node, if `has_numa_node` is set. The default is the one nearest the GPU.
    pub numa_node: u32,
    pub has_numa_node: bool,
    /// Finds writes to a block after it was freed.
    pub check: bool,
    /// Zeroes each block when it comes back.
    pub scrub: bool,
    /// Leave these zero.
    pub spare: [u64; 8],
}

impl PinpoolSettings {
    fn idle(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.release_idle_after_ms)).filter(|idle| !idle.is_zero())
    }

    pub(crate) fn host(&self) -> Result<Builder, Failure> {
        let sources = [
            (PinpoolSource::AllocHost, Source::AllocHost),
            (PinpoolSource::HugePages, Source::HugePages),
            (PinpoolSource::Expandable, Source::Expandable),
            (PinpoolSource::Managed, Source::Managed),
            (PinpoolSource::Shared, Source::Shared),
            (PinpoolSource::Auto, Source::Auto),
        ];
        let source = sources
            .into_iter()
            .find_map(|(code, source)| (code as u32 == self.source).then_some(source));
        let source =
            source.ok_or_else(|| invalid(format!("{} is no PinpoolSource", self.source)))?;
        let mut config = Config::default();
        config.limit = Some(self.limit).filter(|&limit| limit > 0);
        config.numa_node = self.has_numa_node.then_some(self.numa_node);
        config.release_idle_after = self.idle();
        // Nothing here copies many ranges, and loading their kernel would wait for the GPU.
        let builder = Pool::builder().config(config).copy_kernel(false);
        Ok(builder.reserve(self.reserve).source(source).check(self.check).scrub(self.scrub))
    }

    pub(crate) fn device(&self) -> DeviceBuilder {
        let builder = DevicePool::builder().reserve(self.reserve);
        let builder = if self.limit > 0 { builder.limit(self.limit) } else { builder };
        self.idle().into_iter().fold(builder, DeviceBuilder::release_idle_after)
    }
}

/// What a pool holds and has done. Sizes are in bytes, and `reserved` is the sum of the four after
/// `peak_reserved`.
#[repr(C)]
pub struct PinpoolStats {
    pub limit: usize,
    pub reserved: usize,
    pub peak_reserved: usize,
    pub leased: usize,
    /// Freed host blocks whose work has not ended.
    pub in_flight: usize,
    pub cached: usize,
    pub free: usize,
    pub largest_free_run: usize,
    /// How often the pool has grown, waited, and refused.
    pub pin_calls: u64,
    pub waits: u64,
    pub refusals: u64,
    pub spare: [u64; 8],
}

impl From<Stats> for PinpoolStats {
    fn from(stats: Stats) -> PinpoolStats {
        PinpoolStats {
            limit: stats.limit,
            reserved: stats.reserved,
            peak_reserved: stats.peak_reserved,
            leased: stats.leased,
            in_flight: stats.in_flight,
            cached: stats.cached,
            free: stats.free,
            largest_free_run: stats.largest_free_run,
            pin_calls: stats.pin_calls,
            waits: stats.waits,
            refusals: stats.refusals,
            spare: [0; 8],
        }
    }
}
