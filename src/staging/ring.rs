//! Moving any amount of data through a few leases, on several threads, while the link is busy.
//!
//! Workers do the CPU's half of each piece. The calling thread queues every copy, since a
//! per-thread stream is another stream on a worker.

use std::{ops::Range, sync::Arc, thread, time::Duration};

use cudarc::driver::CudaStream;

use super::workers::Workers;
use crate::{
    Error, InFlight, KIB, Lease, MIB, Pool, Result,
    carve::PAGE,
    driver::copy::{Direction, Rows},
    flight, os,
};

/// Large enough that queuing a copy is cheap beside it, and small enough to fill the ring soon.
pub(super) const MAX_PIECE: usize = 2 * MIB;
const MIN_PIECE: usize = 256 * KIB;
/// Twelve cores copy about as fast as a PCIe 5 link.
const MAX_WORKERS: usize = 12;
/// One with each worker, one on the link, and one to hide the hand-overs between them.
const LEASES_PER_WORKER: usize = 3;
/// From this size, going through ordinary memory costs milliseconds, which is worth a warning.
const WORTH_A_WARNING: usize = 16 * MIB;

/// Where one piece lies in its lease, and in the device range.
pub(super) struct Offsets {
    pub(super) host: Range<usize>,
    pub(super) device: usize,
}

enum RingLease {
    Ready(Lease<u8>),
    InFlight(InFlight<Lease<u8>>),
}

impl RingLease {
    fn wait(self) -> Result<Lease<u8>> {
        match self {
            RingLease::Ready(lease) => Ok(lease),
            RingLease::InFlight(copy) => copy.wait(),
        }
    }
}

pub(super) struct Ring {
    leases: Vec<Lease<u8>>,
    /// The length of each lease: a whole number of pages.
    pub(super) piece: usize,
    workers: usize,
}

impl Ring {
    /// Leases for moving `total` bytes: the pool's if it has any to spare, or else ordinary memory.
    pub(super) fn new(pool: &Pool, total: usize) -> Result<Ring> {
        Ring::from_pool(pool, total)?.map_or_else(|| Ring::ordinary(total), Ok)
    }

    /// As many leases as help, up to half of the pool, or `None` if the pool is full.
    ///
    /// It never queues. A cache keeps its pool full for good, and the caller may even be the one
    /// who holds all of it.
    pub(super) fn from_pool(pool: &Pool, total: usize) -> Result<Option<Ring>> {
        match Ring::lease(pool, total) {
            Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) => Ok(None),
            ring => ring.map(Some),
        }
    }

    /// Leases of unpinned memory, which the driver copies at its own speed.
    pub(super) fn ordinary(total: usize) -> Result<Ring> {
        if total >= WORTH_A_WARNING {
            tracing::warn!(total, "the pool is full, so a copy goes through ordinary memory");
        }
        Ring::lease(&Pool::builder().limit(8 * MAX_PIECE).build_unpinned()?, total)
    }

    fn lease(pool: &Pool, total: usize) -> Result<Ring> {
        let workers = os::threads::cores().min(MAX_WORKERS).min(total / MIB);
        let wanted = (workers * LEASES_PER_WORKER).max(2);
        let smallest = total.min(MIN_PIECE).next_power_of_two();
        let piece = (total / wanted).clamp(smallest, MAX_PIECE).min(pool.limit() / 8).max(PAGE);
        let piece = 1 << piece.ilog2();
        let at_once = |len| pool.lease_timeout::<u8>(len, Duration::ZERO);
        let first = match at_once(piece) {
            Err(_) if piece > MIN_PIECE => at_once(MIN_PIECE),
            first => first,
        }?;
        let piece = first.len();
        let more =
            wanted.min(total.div_ceil(piece)).min(pool.limit() / 2 / piece).saturating_sub(1);
        let more = (0..more).map_while(|_| at_once(piece).ok());
        let leases: Vec<_> = more.chain([first]).collect();
        Ok(Ring { workers: workers.min(leases.len() - 1), leases, piece })
    }

    /// Moves every piece, and returns when all have arrived. `work` fills a lease before it goes
    /// up, or empties it after it has come down. If it panics, so does this call.
    ///
    /// # Safety
    ///
    /// Each piece's offsets lie within a lease, and within a device buffer at `device` that an open
    /// submission on `stream` has taken for this direction.
    pub(super) unsafe fn run<P: Send>(
        self,
        direction: Direction,
        device: u64,
        stream: &Arc<CudaStream>,
        mut pieces: impl Iterator<Item = (Offsets, P)>,
        work: impl Fn(P, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        // Queues the copy if this is its turn: before the work for `Down`, and after it for `Up`.
        let copy = |turn, entry: RingLease, offsets: &Offsets| match turn == direction {
            false => Ok(entry),
            true => flight::launch(entry.wait()?, stream, |launch| {
                let (host, device) =
                    (launch.extent().0 + offsets.host.start, device + offsets.device as u64);
                // SAFETY: `run` is given only offsets that lie within both a lease and the device
                // buffer, which a submission keeps in order. A lease is writable.
                unsafe { launch.copy(direction, Rows::one(host, device, offsets.host.len())) }
            })
            .map(RingLease::InFlight)
            .map_err(Error::without_buffer),
        };
        let job = |(entry, offsets, piece): (RingLease, Offsets, P)| {
            let mut lease = entry.wait()?;
            work(piece, &mut lease).map(|()| (lease, offsets))
        };
        thread::scope(|scope| {
            let mut workers = Workers::new(scope, self.workers, &job);
            let mut leases: Vec<_> = self.leases.into_iter().map(RingLease::Ready).collect();
            loop {
                while !leases.is_empty()
                    && let Some((offsets, piece)) = pieces.next()
                {
                    let entry = copy(Direction::Down, leases.swap_remove(0), &offsets)?;
                    workers.give((entry, offsets, piece));
                }
                let Some(result) = workers.next_result() else {
                    return leases.into_iter().try_for_each(|entry| entry.wait().map(drop));
                };
                let (lease, offsets) = result?;
                leases.push(copy(Direction::Up, RingLease::Ready(lease), &offsets)?);
            }
        })
    }
}
