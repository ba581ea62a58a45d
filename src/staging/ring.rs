//! Moving any amount of data through a few leases, on several threads, while the link is busy.
//!
//! Workers do the CPU's half of each piece. The calling thread queues every copy, since a
//! per-thread stream is another stream on a worker.

use std::{ops::Range, sync::Arc, thread, time::Duration};

use crossbeam::channel;
use cudarc::driver::CudaStream;

use crate::{
    Error, InFlight, KIB, Lease, MIB, Pool, Result,
    carve::PAGE,
    driver::copy::{Direction, Rows},
    flight, os,
};

/// Large enough that queuing a copy is cheap beside it, and small enough to fill the ring soon.
const MAX_PIECE: usize = 2 * MIB;
const MIN_PIECE: usize = 256 * KIB;
/// Twelve cores copy about as fast as a PCIe 5 link.
const MAX_WORKERS: usize = 12;
/// One with each worker, one on the link, and one to hide the hand-overs between them.
const LEASES_PER_WORKER: usize = 3;
/// How long to queue at a full pool. The caller may be the one who holds all of it.
const PATIENCE: Duration = Duration::from_secs(1);

/// Where one piece lies in its lease, and in the device range.
pub(super) struct Place {
    pub(super) host: Range<usize>,
    pub(super) device: usize,
}

enum Slot {
    Ready(Lease<u8>),
    Flying(InFlight<Lease<u8>>),
}

impl Slot {
    fn wait(self) -> Result<Lease<u8>> {
        match self {
            Slot::Ready(lease) => Ok(lease),
            Slot::Flying(copy) => copy.wait(),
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
    /// Leases for moving `total` bytes: as many as help, up to half of the pool.
    pub(super) fn new(pool: &Pool, total: usize) -> Result<Ring> {
        let workers = os::threads::cores().min(MAX_WORKERS).min(total / MIB);
        let wanted = (workers * LEASES_PER_WORKER).max(2);
        let piece = (total / wanted).clamp(MIN_PIECE, MAX_PIECE).min(pool.limit() / 8).max(PAGE);
        let (first, pool) = first_lease(pool, 1 << piece.ilog2())?;
        let piece = first.len();
        let more =
            wanted.min(total.div_ceil(piece)).min(pool.limit() / 2 / piece).saturating_sub(1);
        let more = (0..more).map_while(|_| pool.lease_timeout(piece, Duration::ZERO).ok());
        let leases: Vec<_> = more.chain([first]).collect();
        Ok(Ring { workers: workers.min(leases.len() - 1), leases, piece })
    }

    /// Moves every piece, and returns when all have arrived. `work` fills a lease before it goes
    /// up, or empties it after it has come down.
    ///
    /// # Safety
    ///
    /// Each piece's place lies within a lease, and within a device buffer at `device` that an open
    /// submission on `stream` has taken for this direction.
    pub(super) unsafe fn run<P: Send>(
        self,
        direction: Direction,
        device: u64,
        stream: &Arc<CudaStream>,
        mut pieces: impl Iterator<Item = (Place, P)>,
        work: impl Fn(P, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        // Queues the copy if this is its turn: before the work for `Down`, and after it for `Up`.
        let copy = |turn, slot: Slot, place: &Place| match turn == direction {
            false => Ok(slot),
            true => flight::launch(slot.wait()?, stream, |launch| {
                let (host, device) =
                    (launch.extent.0 + place.host.start, device + place.device as u64);
                // SAFETY: the caller's promise, and a lease is writable.
                unsafe { launch.copy(direction, Rows::one(host, device, place.host.len())) }
            })
            .map(Slot::Flying)
            .map_err(Error::without_buffer),
        };
        let job = |(slot, place, piece): (Slot, Place, P)| {
            let mut lease = slot.wait()?;
            work(piece, &mut lease).map(|()| (lease, place))
        };
        thread::scope(|scope| {
            let ((to_do, jobs), (finished, results)) = (channel::unbounded(), channel::unbounded());
            let spawn = || {
                let (jobs, finished, job) = (jobs.clone(), finished.clone(), &job);
                let worker = move || jobs.iter().all(|next| finished.send(job(next)).is_ok());
                thread::Builder::new().spawn_scoped(scope, worker).is_ok()
            };
            let mut slots: Vec<_> = self.leases.into_iter().map(Slot::Ready).collect();
            let (mut outstanding, mut workers) = (0, 0);
            loop {
                while !slots.is_empty()
                    && let Some((place, piece)) = pieces.next()
                {
                    let slot = copy(Direction::Down, slots.swap_remove(0), &place)?;
                    _ = to_do.send((slot, place, piece));
                    outstanding += 1;
                    // Each starts with a job waiting, so that it works while the next is started.
                    workers += usize::from(workers < self.workers && spawn());
                }
                if outstanding == 0 {
                    return slots.into_iter().try_for_each(|slot| slot.wait().map(drop));
                }
                let result = if workers == 0 { jobs.recv().map(job) } else { results.recv() };
                let (lease, place) = result.expect("this thread holds both ends")?;
                slots.push(copy(Direction::Up, Slot::Ready(lease), &place)?);
                outstanding -= 1;
            }
        })
    }
}

/// The one lease that a job cannot do without, and the pool to ask for more.
fn first_lease(pool: &Pool, piece: usize) -> Result<(Lease<u8>, Pool)> {
    let small = piece.min(MIN_PIECE);
    let lease =
        pool.lease_timeout(piece, Duration::ZERO).or_else(|_| pool.lease_timeout(small, PATIENCE));
    match lease {
        Ok(lease) => Ok((lease, pool.clone())),
        Err(error @ (Error::Timeout { .. } | Error::OutOfMemory { .. })) => {
            tracing::warn!(%error, "staging through ordinary memory, at the driver's own speed");
            let pool = Pool::builder().limit(4 * MAX_PIECE).build_unpinned()?;
            Ok((pool.lease(MAX_PIECE)?, pool))
        }
        Err(error) => Err(error),
    }
}
