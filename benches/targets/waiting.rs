//! What a pool at its limit does to those who wait and to those who do not, and what a long queue
//! or a shattered heap costs.

use std::{
    hint::black_box,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Waker},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use pinpool::{DevicePool, GIB, KIB, Lease, MIB, Pool, Source};

use crate::{
    Gpu, common,
    report::{ns_each, row, sample},
};

/// How long a rate is measured for.
const SPAN: Duration = Duration::from_millis(200);
/// A waiter that is not served gives up after this long, which is then its figure.
const GIVE_UP_AFTER: Duration = Duration::from_millis(500);

type LeaseFuture<'a> = Pin<Box<dyn Future<Output = pinpool::Result<Lease<u8>>> + 'a>>;

fn reserved(limit: usize) -> Pool {
    common::pool(Pool::builder().limit(limit).reserve(limit))
}

/// Runs `measure` while each of `threads` repeats `work`, which has had 20 ms to get going.
fn beside<R>(threads: usize, work: impl Fn() + Sync, measure: impl FnOnce() -> R) -> R {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    work();
                }
            });
        }
        thread::sleep(Duration::from_millis(20));
        let result = measure();
        stop.store(true, Relaxed);
        result
    })
}

/// Repeats `attempt` for [`SPAN`], and returns how many failed and succeeded in a second.
fn rates(mut attempt: impl FnMut() -> bool) -> [f64; 2] {
    let (started, mut counts) = (Instant::now(), [0_u32; 2]);
    while started.elapsed() < SPAN {
        counts[usize::from(attempt())] += 1;
    }
    counts.map(|count| f64::from(count) / started.elapsed().as_secs_f64())
}

/// Milliseconds until 33 MiB are leased, while four threads each hold 64 KiB for 2 ms at a time.
fn served_under_churn<L>(lease: impl Fn(usize) -> pinpool::Result<L> + Sync) -> f64 {
    let churn = || {
        let _held = lease(64 * KIB);
        thread::sleep(Duration::from_millis(2));
    };
    beside(4, churn, || {
        let started = Instant::now();
        let _large = lease(33 * MIB);
        started.elapsed().as_secs_f64() * 1e3
    })
}

/// Each pool has a limit of 64 MiB. The figures include pinning the waiter's memory.
fn churn(gpu: Option<&Gpu>) {
    let builder = || Pool::builder().limit(64 * MIB);
    let mut builders = vec![("reserve", builder().reserve(32 * MIB)), ("grown", builder())];
    builders.extend(
        gpu.map(|_| ("expandable", builder().reserve(32 * MIB).source(Source::Expandable))),
    );
    for (name, builder) in builders {
        sample(&format!("waiting/churn/{name}"), "ms", || {
            let pool = common::pool(builder.clone());
            drop(pool.lease::<u8>(32 * MIB).unwrap());
            served_under_churn(|len| pool.lease_timeout::<u8>(len, GIVE_UP_AFTER))
        });
    }
    if let Some(gpu) = gpu {
        sample("waiting/churn/device", "ms", || {
            let pool = DevicePool::builder().limit(64 * MIB).reserve(32 * MIB).build(gpu).unwrap();
            let stream = gpu.new_stream().unwrap();
            served_under_churn(|len| pool.lease_timeout::<u8>(len, &stream, GIVE_UP_AFTER))
        });
    }
}

/// A lasting lease splits 64 MiB, so 40 MiB can never be served. A worker leases its next 4 KiB
/// and then drops its last.
fn hopeless_waiter() -> Result<()> {
    let pool = reserved(64 * MIB);
    let mut all = (0..64 * MIB / (4 * KIB))
        .map(|_| pool.lease::<u8>(4 * KIB))
        .collect::<Result<Vec<_>, _>>()?;
    all.sort_by_key(|lease| lease.as_ptr());
    let _lasting = all.swap_remove(all.len() / 2);
    drop(all);
    let mut last = None;
    let mut work = || {
        rates(|| {
            last = pool.lease_timeout::<u8>(4 * KIB, GIVE_UP_AFTER).ok();
            last.is_some()
        })[1]
    };
    sample("waiting/hopeless/no_waiter", "leases/s", &mut work);
    let mut waiter = Box::pin(pool.lease_async::<u8>(40 * MIB));
    let mut waits = || waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending();
    ensure!(waits(), "40 MiB were served beside the lasting lease");
    sample("waiting/hopeless/waiter", "leases/s", &mut work);
    Ok(())
}

/// Four workers in 11 MiB each take 4 MiB and then an output, and hold both for a millisecond.
fn two_leases_a_job() {
    for output in [512, 576] {
        let pool = reserved(11 * MIB);
        let job = || {
            let lease = |len| pool.lease_timeout::<u8>(len, GIVE_UP_AFTER);
            let both = lease(4 * MIB).and_then(|input| Ok((input, lease(output * KIB)?)));
            both.map(|_held| thread::sleep(Duration::from_millis(1))).is_ok()
        };
        sample(&format!("waiting/jobs/{output}KiB"), "jobs/s", || {
            thread::scope(|scope| {
                let workers = [(); 4].map(|()| scope.spawn(|| rates(job)[1]));
                workers.into_iter().map(|worker| worker.join().unwrap()).sum()
            })
        });
    }
}

/// 40 of 64 MiB are held, and one thread keeps asking for 32 MiB. Another leases 5 MiB.
fn retrying_waiter() -> Result<()> {
    let pool = reserved(64 * MIB);
    let _held = pool.lease::<u8>(40 * MIB)?;
    let retry = || drop(pool.lease_timeout::<u8>(32 * MIB, Duration::from_millis(20)));
    sample("waiting/retrying/refused", "%", || {
        let [refused, served] = beside(1, retry, || rates(|| pool.lease::<u8>(5 * MIB).is_ok()));
        100.0 * refused / (refused + served)
    });
    Ok(())
}

/// Futures join the queue of a pool that has kept a waiter for 100 ms, and are then served in turn.
fn long_queue() -> Result<()> {
    let (pool, mut context) = (reserved(MIB), Context::from_waker(Waker::noop()));
    for count in [300, 3_000, 100_000] {
        let (mut joining, mut serving) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let all = pool.lease::<u8>(MIB)?;
            let ask = |_| -> LeaseFuture<'_> { Box::pin(pool.lease_async(64 * KIB)) };
            let mut futures = Vec::from_iter((0..=count).map(ask));
            let mut join = |futures: &mut [LeaseFuture<'_>]| {
                for future in futures {
                    assert!(future.as_mut().poll(&mut context).is_pending());
                }
            };
            join(&mut futures[..1]);
            thread::sleep(Duration::from_millis(100));
            joining.push(ns_each(count, || join(&mut futures[1..])));
            serving.push(ns_each(count, || {
                drop(all);
                for mut future in futures {
                    assert!(future.as_mut().poll(&mut context).is_ready());
                }
            }));
        }
        row(&format!("waiting/queue/{count}/join"), "ns", joining);
        row(&format!("waiting/queue/{count}/serve"), "ns", serving);
    }
    Ok(())
}

/// Every other page of 8 GiB is free. The pool is unpinned and never touched, so it takes little
/// real memory.
pub fn million_free_runs() -> Result<()> {
    let pool = Pool::builder().limit(8 * GIB).reserve(8 * GIB).build_unpinned()?;
    let mut pages: Vec<Lease<u8>> = std::iter::from_fn(|| pool.try_lease(4 * KIB).ok()).collect();
    pages.retain(|page| (page.as_ptr().addr() / (4 * KIB)).is_multiple_of(2));
    ensure!(pool.stats().largest_free_run == 4 * KIB, "the free pages are not all apart");
    let time = |call: &dyn Fn()| ns_each(20, || (0..20).for_each(|_| call()));
    sample("free_runs/stats", "ns", || time(&|| _ = black_box(pool.stats())));
    sample("free_runs/refusal", "ns", || time(&|| assert!(pool.lease::<u8>(8 * KIB).is_err())));
    Ok(())
}

pub fn run(gpu: Option<&Gpu>) -> Result<()> {
    churn(gpu);
    hopeless_waiter()?;
    two_leases_a_job();
    retrying_waiter()?;
    long_queue()
}
