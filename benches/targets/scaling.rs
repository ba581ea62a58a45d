//! Whether cost stays flat as the work grows tenfold.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    hint::black_box,
    sync::{Barrier, Mutex},
    thread,
};

use anyhow::Result;
use pinpool::{DevicePool, KIB, MIB, Pool};

use crate::{
    Gpu, common,
    report::{Per, ns_each, race, row, sample},
};

thread_local!(static HEAP_BYTES: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        // SAFETY: the layout is not empty, as `GlobalAlloc` requires of its callers.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: `alloc` above had `System` allocate this pointer, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

/// What `work` leaves on the heap of this thread.
fn heap_bytes(work: impl FnOnce()) -> f64 {
    let before = HEAP_BYTES.get();
    work();
    (HEAP_BYTES.get() - before) as f64
}

/// Sizes of up to 8 KiB are leased until `count` are live, and then all are dropped.
fn live_leases(count: usize) -> Result<()> {
    let memory = count * 5 * KIB;
    let pool = Pool::builder().limit(8 << 30).reserve(memory).build_unpinned()?;
    let mut rng = fastrand::Rng::with_seed(1);
    let (sizes, mut live): (Vec<_>, _) =
        ((0..count).map(|_| rng.usize(1..=8 * KIB)).collect(), Vec::with_capacity(count));
    let fill = |live: &mut Vec<_>| {
        live.extend(sizes.iter().map(|&bytes| pool.lease::<u8>(bytes).unwrap()))
    };
    row(
        &format!("scaling/leases/{count}/bookkeeping"),
        "B",
        [heap_bytes(|| fill(&mut live)) / count as f64],
    );
    sample(&format!("scaling/leases/{count}"), "ns", || {
        ns_each(count, || {
            live.clear();
            fill(&mut live);
        })
    });
    Ok(())
}

/// Every thread has a cache. They take turns, so that the cores are not what is measured, at
/// leasing three sizes that the cache keeps and two that it cannot.
fn many_threads(count: usize) -> Result<()> {
    const ROUNDS: usize = 2000;
    let pool = Pool::builder().limit(4 << 30).reserve(4 << 30).build_unpinned()?;
    let (all_here, results) = (Barrier::new(count), Mutex::new(Vec::new()));
    let round = || {
        for bytes in [4 * KIB, 40 * MIB, 50 * MIB, 64 * KIB] {
            black_box(&pool.lease::<u8>(bytes).unwrap());
        }
        black_box(&pool.lease::<u8>(KIB).unwrap());
    };
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                let bytes = heap_bytes(|| drop(pool.lease::<u8>(KIB)));
                all_here.wait();
                let mut results = results.lock().unwrap();
                results.push((ns_each(5 * ROUNDS, || (0..ROUNDS).for_each(|_| round())), bytes));
                drop(results);
                all_here.wait();
            });
        }
    });
    let (times, bytes): (Vec<_>, Vec<_>) = results.into_inner()?.into_iter().unzip();
    row(&format!("scaling/threads/{count}"), "ns", times);
    row(
        &format!("scaling/threads/{count}/bookkeeping"),
        "B",
        [bytes.iter().sum::<f64>() / count as f64],
    );
    Ok(())
}

/// The streams take turns at a device lease, and at a small upload.
fn many_streams(gpu: &Gpu, count: usize) -> Result<()> {
    const CALLS: usize = 20_000;
    let (pool, device) = (common::pool(Pool::builder()), DevicePool::new(gpu)?);
    let streams = (0..count).map(|_| gpu.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let mut targets =
        streams.iter().map(|s| device.lease::<u8>(4 * KIB, s)).collect::<Result<Vec<_>, _>>()?;
    let mut lease = || {
        Ok((0..CALLS)
            .try_for_each(|call| device.lease::<u8>(64 * KIB, &streams[call % count]).map(drop))?)
    };
    let mut result = Ok(());
    let bytes = heap_bytes(|| result = lease());
    row(
        &format!("scaling/streams/{count}/bookkeeping"),
        "B",
        [result.map(|()| bytes)? / count as f64],
    );
    let mut upload = || {
        for index in (0..count).cycle().take(CALLS) {
            pool.lease::<u8>(4 * KIB)?.upload(&mut targets[index], &streams[index])?;
        }
        Ok(gpu.synchronize()?)
    };
    race(
        &format!("scaling/streams/{count}"),
        Per::Calls(CALLS),
        &mut [("device_lease", &mut lease), ("upload", &mut upload)],
    )
}

pub fn run(gpu: Option<&Gpu>) -> Result<()> {
    [100_000, 1_000_000].into_iter().try_for_each(live_leases)?;
    [100, 1000].into_iter().try_for_each(many_threads)?;
    let Some(gpu) = gpu else {
        println!("# scaling/streams skipped: it needs a GPU");
        return Ok(());
    };
    [10, 100].into_iter().try_for_each(|count| many_streams(gpu, count))
}
