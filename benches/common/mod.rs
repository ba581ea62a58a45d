//! What both benchmarks share.

use std::{
    sync::{Arc, Barrier},
    thread,
    time::{Duration, Instant},
};

use pinpool::{Builder, Pool, cudarc::driver::CudaContext};

/// The GPU, if there is a real one. No figure may come from the stand-in.
pub fn gpu() -> Option<Arc<CudaContext>> {
    pinpool::context(0).ok().filter(|context| context.name().is_ok_and(|name| name != "sim-cuda"))
}

/// A pinned pool where there is a GPU. The ways of a lease are the same in either kind.
pub fn pool(builder: Builder) -> Pool {
    match gpu() {
        Some(context) => builder.build(&context),
        None => builder.build_unpinned(),
    }
    .expect("the pool is built")
}

/// The time that the slowest of `threads` takes for `count` calls, after one to warm up.
pub fn on_threads<F: FnMut()>(threads: usize, count: u64, make: impl Fn() -> F + Sync) -> Duration {
    let start = Barrier::new(threads);
    let time = || {
        let mut call = make();
        call();
        start.wait();
        let started = Instant::now();
        (0..count).for_each(|_| call());
        started.elapsed()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(time)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}
