//! A warm lease and its drop, beside the floors and beside raw allocation.
//!
//! With `WITHOUT_MEMBARRIER` set, it measures the pool as on a system that lacks that call.

mod common;
#[path = "../tests/suite/support/seccomp.rs"]
mod seccomp;

use std::{
    cell::Cell,
    hint::black_box,
    ptr,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use criterion::{
    BenchmarkGroup, BenchmarkId, Criterion, SamplingMode, criterion_group, criterion_main,
    measurement::WallTime,
};
use pinpool::{
    KIB, MIB, Pool,
    cudarc::driver::{CudaContext, sys},
};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

const SIZES: [(&str, usize); 4] =
    [("4KiB", 4 * KIB), ("64KiB", 64 * KIB), ("16MiB", 16 * MIB), ("128MiB", 128 * MIB)];

thread_local! {
    static SHARED_SLOT: AtomicUsize = const { AtomicUsize::new(1) };
    static PLAIN_SLOT: Cell<usize> = const { Cell::new(1) };
}

/// The least that a cache which others can take from costs without an asymmetric fence.
fn swap_and_store() {
    let block = black_box(SHARED_SLOT.with(|slot| slot.swap(0, Ordering::Acquire)));
    SHARED_SLOT.with(|slot| slot.store(block, Ordering::Release));
}

fn no_atomics() {
    PLAIN_SLOT.set(black_box(PLAIN_SLOT.replace(0)));
}

fn bench(group: &mut Group<'_>, name: &str, size: &str, threads: usize, call: impl Fn() + Sync) {
    group.bench_function(BenchmarkId::new(name, size), |bencher| {
        bencher.iter_custom(|count| common::on_threads(threads, count, || &call));
    });
}

fn warm(criterion: &mut Criterion) {
    if std::env::var_os("WITHOUT_MEMBARRIER").is_some() {
        seccomp::forbid_membarrier();
    }
    let pool = common::pool(Pool::builder());
    for threads in [1, 8, 16] {
        let group = &mut criterion.benchmark_group(format!("threads_{threads}"));
        group.sampling_mode(SamplingMode::Flat);
        bench(group, "floor", "swap_and_store", threads, swap_and_store);
        bench(group, "floor", "no_atomics", threads, no_atomics);
        for (size, bytes) in SIZES {
            // Pinned beforehand, or the warm-up would take the growth for the cost of a lease.
            drop((0..threads).map(|_| pool.lease::<u8>(bytes)).collect::<Vec<_>>());
            bench(group, "pinpool", size, threads, || {
                _ = black_box(&pool.lease::<u8>(black_box(bytes)).unwrap())
            });
        }
    }
}

/// A memory pool of the driver's on the host, which keeps what is freed.
fn host_memory_pool(context: &CudaContext) -> Option<usize> {
    // `CUmemPoolProps` differs between cudarc's versions: pinned memory, on the host's node 0.
    let mut properties = [0_u64; 11];
    (properties[0], properties[1]) = (1, 3);
    let (mut pool, mut threshold) = (ptr::null_mut(), u64::MAX);
    context.bind_to_thread().ok()?;
    // SAFETY: the array has the struct's size and alignment, and every argument outlives its call.
    unsafe {
        sys::cuMemPoolCreate(&mut pool, properties.as_ptr().cast()).result().ok()?;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result().ok()?;
    }
    Some(pool.expose_provenance())
}

fn raw(criterion: &mut Criterion) {
    let (group, gpu) = (&mut criterion.benchmark_group("raw"), common::gpu());
    group.sampling_mode(SamplingMode::Flat);
    for (size, bytes) in SIZES {
        bench(group, "Vec", size, 1, || _ = black_box(&Vec::<u8>::with_capacity(black_box(bytes))));
    }
    let Some(context) = gpu else {
        return println!(
            "skipped, for want of a GPU: cuMemAllocHost, alloc_pinned and the driver's host pool"
        );
    };
    for (size, bytes) in SIZES {
        bench(group, "cuMemAllocHost", size, 1, || {
            let mut host = ptr::null_mut();
            context.bind_to_thread().unwrap();
            // SAFETY: the memory is freed unused.
            unsafe {
                sys::cuMemAllocHost_v2(&mut host, bytes)
                    .result()
                    .and_then(|()| sys::cuMemFreeHost(host).result())
            }
            .unwrap();
        });
        bench(group, "alloc_pinned", size, 1, || {
            // SAFETY: the memory is freed unread.
            drop(unsafe { context.alloc_pinned_with_flags::<u8>(bytes, 0) }.unwrap())
        });
    }
    let (Some(pool), stream) = (host_memory_pool(&context), context.new_stream().unwrap()) else {
        return println!("skipped, for want of driver support: the driver's host pool");
    };
    for (size, bytes) in SIZES {
        bench(group, "driver_host_pool", size, 1, || {
            let (pool, mut address) = (ptr::with_exposed_provenance_mut(pool), 0);
            context.bind_to_thread().unwrap();
            // SAFETY: the pool is never destroyed, and the memory is freed unused, on its stream.
            unsafe {
                sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream.cu_stream())
                    .result()
                    .unwrap();
                sys::cuMemFreeAsync(address, stream.cu_stream()).result().unwrap();
            }
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(150))
        .measurement_time(Duration::from_millis(400));
    targets = raw, warm
}
criterion_main!(benches);
