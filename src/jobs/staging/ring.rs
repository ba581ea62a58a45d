//! Moving any amount of data through a few leases, on several threads, while the link is busy.
//!
//! Workers do the CPU's half of each piece. The calling thread queues every copy, since a
//! per-thread stream is another stream on a worker.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, sync::Arc, thread, time::Duration};

use cudarc::driver::CudaStream;

use super::workers::Workers;
use crate::base::{
    error::{Error, Result},
    os,
    sizes::{KIB, MIB},
};
use crate::cuda::{
    Direction,
    flight::{self, InFlight, Launch},
};
use crate::heap::carve::PAGE;
use crate::pools::host::{Lease, Pool};

/// Large enough that queuing a copy is cheap beside it, and small enough that the ring stays in the
/// processor's caches. Twice this loads 8% faster on some machines, and a third slower on others.
pub(super) const MAX_PIECE: usize = MIB;
const MIN_PIECE: usize = 256 * KIB;
/// Each worker reads the page cache at 2 to 3 GB/s, so it takes this many to near a PCIe 5 link.
const MAX_WORKERS: usize = 15;
/// One with each worker, and one on its way over the link. A third can slow a load down.
const LEASES_PER_WORKER: usize = 2;
/// One thread is far slower than the link, so two leases of this many bytes in all keep it supplied.
const WITHOUT_WORKERS: usize = 2 * MAX_PIECE;
/// From this size, going through ordinary memory costs milliseconds, which is worth a warning.
const WORTH_A_WARNING: usize = 16 * MIB;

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

fn ordinary_pool(total: usize) -> Result<Pool> {
    if total >= WORTH_A_WARNING {
        tracing::warn!(total, "the pool is full, so a copy goes through ordinary memory");
    }
    Pool::builder().limit(16 * MAX_PIECE).build_unpinned()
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
        Ring::unless_full(Ring::lease(pool, total, MAX_WORKERS))
    }

    /// Leases of unpinned memory, which the driver copies at its own speed.
    pub(super) fn ordinary(total: usize) -> Result<Ring> {
        Ring::lease(&ordinary_pool(total)?, total, MAX_WORKERS)
    }

    fn unless_full(ring: Result<Ring>) -> Result<Option<Ring>> {
        match ring {
            Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) => Ok(None),
            ring => ring.map(Some),
        }
    }

    fn lease(pool: &Pool, total: usize, most_workers: usize) -> Result<Ring> {
        let workers = os::threads::cores().min(most_workers).min(total / MIB);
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

    /// As [`Self::new`], where the calling thread does the CPU's half of every piece, in order.
    pub(super) fn without_workers(pool: &Pool, total: usize) -> Result<Ring> {
        let lease = |pool: &Pool| Ring::lease(pool, total.min(WITHOUT_WORKERS), 0);
        Ring::unless_full(lease(pool))?.map_or_else(|| lease(&ordinary_pool(total)?), Ok)
    }

    /// Moves every piece, and returns when all have arrived. `work` fills a lease before it goes
    /// up, or empties it after it has come down. If it panics, so does this call. `queue` runs on
    /// the calling thread, and queues the piece's copies.
    pub(super) fn run<P: Send>(
        self,
        direction: Direction,
        stream: &Arc<CudaStream>,
        mut pieces: impl Iterator<Item = Result<P>>,
        work: impl Fn(&mut P, &mut [u8]) -> Result<()> + Sync,
        mut queue: impl FnMut(&P, &mut Launch<'_, Lease<u8>>) -> Result<()>,
    ) -> Result<()> {
        // Queues the copy if this is its turn: before the work for `Down`, and after it for `Up`.
        let mut copy = |turn, entry: RingLease, piece: &P| match turn == direction {
            false => Ok(entry),
            true => flight::launch(entry.wait()?, stream, |launch| queue(piece, launch))
                .map(RingLease::InFlight)
                .map_err(Error::without_buffer),
        };
        let job = |(entry, mut piece): (RingLease, P)| {
            let mut lease = entry.wait()?;
            work(&mut piece, &mut lease).map(|()| (lease, piece))
        };
        thread::scope(|scope| {
            let mut workers = Workers::new(scope, self.workers, &job);
            let mut leases: VecDeque<_> = self.leases.into_iter().map(RingLease::Ready).collect();
            loop {
                while !leases.is_empty()
                    && let Some(piece) = pieces.next().transpose()?
                    && let Some(lease) = leases.pop_front()
                {
                    workers.give((copy(Direction::Down, lease, &piece)?, piece));
                }
                let Some(result) = workers.next_result() else {
                    return leases.into_iter().try_for_each(|entry| entry.wait().map(drop));
                };
                let (lease, piece) = result?;
                leases.push_back(copy(Direction::Up, RingLease::Ready(lease), &piece)?);
            }
        })
    }
}
