//! Moving any amount of data through a few leases, on several threads, while the link is busy.
//!
//! The crew does the CPU's half of each piece. The calling thread queues every copy, since a
//! per-thread stream is another stream on a worker. It also does all the waiting for the GPU, so a
//! stream that is stuck keeps no worker from other callers.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, sync::Arc, time::Duration};

use cudarc::driver::CudaStream;

use crate::base::{
    error::{Error, Result},
    os::{self, backoff::Backoff, crew},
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
/// Even a short copy has this many, if it has pieces for them.
const FEWEST_WORKERS: usize = 3;
/// With this many workers busy, the caller does better to queue their copies promptly than to help.
const ENOUGH_WORKERS: usize = 4;
/// One thread is far slower than the link, so two leases of this many bytes in all keep it supplied.
const WITHOUT_WORKERS: usize = 2 * MAX_PIECE;
/// From this size, going through ordinary memory costs milliseconds, which is worth a warning.
const WORTH_A_WARNING: usize = 16 * MIB;

/// How a ring is sized for one kind of work.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The longest piece. A worker is woken for each this many bytes.
    share: usize,
    leases_per_worker: usize,
}

impl Shape {
    /// One lease is with each worker, and one on its way over the link. A third can slow a load down.
    pub(super) const FILE: Shape = Shape { share: MAX_PIECE, leases_per_worker: 2 };
    /// These pieces are written past the caches, so longer ones cost nothing, and save copies.
    pub(super) const SLICE_UP: Shape = Shape { share: 2 * MAX_PIECE, leases_per_worker: 2 };
    /// A third lease keeps the link busy while a worker is late, which gains 8%.
    pub(super) const SLICE_DOWN: Shape = Shape { share: MAX_PIECE, leases_per_worker: 3 };
}

pub(super) struct Ring {
    leases: Vec<Lease<u8>>,
    /// The length of each lease: a whole number of pages.
    pub(super) piece: usize,
    workers: usize,
}

pub(super) fn warn_of_full_pool(total: usize) {
    if total >= WORTH_A_WARNING {
        tracing::warn!(total, "the pool is full, so a copy goes through ordinary memory");
    }
}

fn ordinary_pool(total: usize) -> Result<Pool> {
    warn_of_full_pool(total);
    Pool::builder().limit(16 * MAX_PIECE).build_unpinned()
}

impl Ring {
    /// Leases for moving `total` bytes: the pool's if it has any to spare, or else ordinary memory.
    pub(super) fn new(pool: &Pool, total: usize) -> Result<Ring> {
        Ring::from_pool(pool, total, Shape::FILE)?.map_or_else(|| Ring::ordinary(total), Ok)
    }

    /// As many leases as help, up to half of the pool, or `None` if the pool is full.
    ///
    /// It never queues. A cache keeps its pool full for good, and the caller may even be the one
    /// who holds all of it.
    pub(super) fn from_pool(pool: &Pool, total: usize, shape: Shape) -> Result<Option<Ring>> {
        Ring::unless_full(Ring::lease(pool, total, shape, crew::MOST_THREADS))
    }

    /// Leases of unpinned memory, which the driver copies at its own speed.
    pub(super) fn ordinary(total: usize) -> Result<Ring> {
        Ring::lease(&ordinary_pool(total)?, total, Shape::FILE, crew::MOST_THREADS)
    }

    fn unless_full(ring: Result<Ring>) -> Result<Option<Ring>> {
        match ring {
            Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) => Ok(None),
            ring => ring.map(Some),
        }
    }

    fn lease(pool: &Pool, total: usize, shape: Shape, most_workers: usize) -> Result<Ring> {
        let Shape { share, leases_per_worker } = shape;
        let workers =
            (total / share).max(FEWEST_WORKERS).min(most_workers).min(os::threads::cores() - 1);
        // The caller is a worker too.
        let wanted = (workers + 1) * leases_per_worker;
        // Longer pieces make fewer copies, which counts most when processes take turns on one GPU.
        let piece =
            (total / wanted).next_power_of_two().max((share / 2).min(total / (workers + 1)));
        let smallest = total.min(MIN_PIECE).next_power_of_two();
        let piece = piece.clamp(smallest, share).min(pool.limit() / 8).max(PAGE);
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

    /// Whether it has work for this many threads, in pieces that are worth a copy each.
    pub(super) fn keeps_busy(&self, threads: usize) -> bool {
        self.workers + 1 >= threads && self.piece >= MIN_PIECE
    }

    /// As [`Self::new`], where the calling thread does the CPU's half of every piece, in order.
    pub(super) fn without_workers(pool: &Pool, total: usize) -> Result<Ring> {
        let lease = |pool: &Pool| Ring::lease(pool, total.min(WITHOUT_WORKERS), Shape::FILE, 0);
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
        let mut copy = |lease, piece: &P| {
            flight::launch(lease, stream, |launch| queue(piece, launch))
                .map_err(Error::without_buffer)
        };
        let run = |(lease, piece): &mut (Lease<u8>, P)| work(piece, lease);
        crew::with_crew(self.workers, run, |jobs| {
            // The copies in the stream's order, each with its piece if that is still to be worked on.
            let mut flights = VecDeque::<(InFlight<Lease<u8>>, Option<P>)>::new();
            let (mut free, mut has_more, mut idle) = (self.leases, true, Backoff::new());
            loop {
                // Asking costs a driver call, so an upload does so only when it has use for the lease.
                let has_landed = |(flight, piece): &(InFlight<_>, Option<P>)| {
                    let is_wanted = piece.is_some() || has_more && free.is_empty();
                    is_wanted && !matches!(flight.is_done(), Ok(false))
                };
                let only_copies_are_left = jobs.is_empty() && (!has_more || free.is_empty());
                if let Some(((lease, piece), result)) = jobs.take_ended() {
                    result?;
                    match direction {
                        Direction::Up => flights.push_back((copy(lease, &piece)?, None)),
                        Direction::Down => free.push(lease),
                    }
                } else if let Some((flight, piece)) =
                    flights.pop_front_if(|first| only_copies_are_left || has_landed(first))
                {
                    match (flight.wait()?, piece) {
                        (lease, Some(piece)) => jobs.give((lease, piece)),
                        (lease, None) => free.push(lease),
                    }
                } else if let Some(lease) = free.pop_if(|_| has_more) {
                    match (pieces.next().transpose()?, direction) {
                        (Some(piece), Direction::Up) => jobs.give((lease, piece)),
                        (Some(piece), Direction::Down) => {
                            flights.push_back((copy(lease, &piece)?, Some(piece)))
                        }
                        (None, _) => has_more = false,
                    }
                } else if only_copies_are_left {
                    return Ok(());
                } else if !jobs.help(ENOUGH_WORKERS) {
                    idle.pause_for_result();
                    continue;
                }
                idle = Backoff::new();
            }
        })
    }
}
