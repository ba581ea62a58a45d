//! Host leases with default settings, under the workloads that the peers are measured on.

use std::{
    hint::{black_box, spin_loop},
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crossbeam::queue::ArrayQueue;
use pinpool::{KIB, Lease, MIB, Pool};

use crate::{
    common,
    report::{ns_each, row, sample},
};

/// Which of 64 live leases to replace, and with what size: log-uniform from 1 KiB to 4 MiB.
fn mixed_steps() -> Vec<(usize, usize)> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..200_000).map(|_| (rng.usize(..64), (1024.0 * 4096_f64.powf(rng.f64())) as usize)).collect()
}

fn warm(pool: &Pool, bytes: usize, threads: usize) -> f64 {
    const CALLS: u64 = 2_000_000;
    let call = || _ = black_box(&pool.lease::<u8>(black_box(bytes)).unwrap());
    common::on_threads(threads, CALLS, || call).as_secs_f64() * 1e9 / CALLS as f64
}

/// Warm leases of 64 KiB from this many pools in turn.
fn warm_in_turn(pools: usize) {
    const CALLS: usize = 2_000_000;
    let pools = Vec::from_iter((0..pools).map(|_| common::pool(Pool::builder())));
    sample(&format!("warm/64KiB/pools/{}", pools.len()), "ns", || {
        ns_each(CALLS, || {
            for pool in pools.iter().cycle().take(CALLS) {
                black_box(&pool.lease::<u8>(black_box(64 * KIB)).unwrap());
            }
        })
    });
}

/// Eight threads each make items and put them in a queue of 256, and this one drops them all.
fn hand_over<T: Send>(make: impl Fn() -> T + Sync) -> f64 {
    const EACH: usize = 50_000;
    let (queues, start) = ([(); 8].map(|()| ArrayQueue::new(256)), Barrier::new(9));
    thread::scope(|scope| {
        for queue in &queues {
            scope.spawn(|| {
                start.wait();
                for _ in 0..EACH {
                    let mut item = make();
                    while let Err(refused) = queue.push(item) {
                        item = refused;
                        thread::yield_now();
                    }
                }
            });
        }
        start.wait();
        ns_each(8 * EACH, || {
            let mut left = 8 * EACH;
            while left > 0 {
                left -= queues
                    .iter()
                    .map(|queue| std::iter::from_fn(|| queue.pop()).take(256).count())
                    .sum::<usize>();
                spin_loop();
            }
        })
    })
}

pub fn run() {
    let pool = common::pool(Pool::builder());
    for (size, bytes) in [("64KiB", 64 * KIB), ("16MiB", 16 * MIB)] {
        for threads in [1, 8, 16] {
            // Pinned beforehand, so that no sample pays for growth.
            drop((0..threads).map(|_| pool.lease::<u8>(bytes)).collect::<Vec<_>>());
            sample(&format!("warm/{size}/{threads}"), "ns", || warm(&pool, bytes, threads));
        }
    }

    [1, 2, 8].into_iter().for_each(warm_in_turn);

    let watching = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            while watching.load(Relaxed) {
                black_box(pool.stats());
                thread::sleep(Duration::from_micros(100));
            }
        });
        sample("warm/64KiB/1/watched", "ns", || warm(&pool, 64 * KIB, 1));
        watching.store(false, Relaxed);
    });

    let (pool, steps) = (common::pool(Pool::builder()), mixed_steps());
    let mut live: Vec<_> = (0..64).map(|_| pool.lease::<u8>(KIB).ok()).collect();
    sample("mixed", "ns", || {
        ns_each(steps.len(), || {
            for &(index, bytes) in &steps {
                live[index] = None;
                live[index] = Some(pool.lease(bytes).unwrap());
            }
        })
    });

    let pool = common::pool(Pool::builder());
    let channel = sample("handover/channel", "ns", || {
        hand_over(|| black_box([0_u8; size_of::<Lease<u8>>()]))
    });
    let gross =
        sample("handover/gross", "ns", || hand_over(|| pool.lease::<u8>(64 * KIB).unwrap()));
    row("handover/net", "ns", [gross - channel]);
}
