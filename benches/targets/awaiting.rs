//! What awaiting copies costs an executor with one thread.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use pinpool::{KIB, Pool, cudarc::driver::sys};

use crate::{Gpu, report::row};

/// The processor time of all this process's threads, in seconds.
#[cfg(unix)]
fn processor_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[cfg(not(unix))]
fn processor_time() -> f64 {
    f64::NAN
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (Pool::new(gpu)?, gpu.new_stream()?);
    let mut slice = stream.alloc_zeros::<u8>(1024 * KIB)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;

    drop(pool.lease::<u8>(1024 * KIB)?);
    let (gaps, started) = (Cell::new(Vec::new()), Instant::now());
    let timer = async {
        loop {
            let started = Instant::now();
            tokio::time::sleep(Duration::from_millis(1)).await;
            let mut all = gaps.take();
            all.push(started.elapsed().as_secs_f64() * 1e3);
            gaps.set(all);
        }
    };
    let copies = async {
        for _ in 0..10_000 {
            pool.lease_async::<u8>(1024 * KIB).await?.upload(&mut slice, &stream)?.await?;
        }
        anyhow::Ok(())
    };
    runtime.block_on(async {
        tokio::select!(() = timer => unreachable!(), result = copies => result)
    })?;
    row("awaiting/1MiB_copy", "us", [started.elapsed().as_secs_f64() * 1e6 / 1e4]);
    row("awaiting/timer_gap", "ms", gaps.take());

    let flag = pool.lease_box(0_u32)?.into_raw();
    // SAFETY: the flag is pinned, is used only as this atomic, and is never given back.
    let open = unsafe {
        sys::cuStreamWaitValue32_v2(stream.cu_stream(), flag as u64, 1, 0).result()?;
        AtomicU32::from_ptr(flag)
    };
    thread::spawn(|| {
        thread::sleep(Duration::from_secs(1));
        open.store(1, SeqCst);
    });
    let (started, used) = (Instant::now(), processor_time());
    runtime.block_on(pool.lease::<u8>(KIB)?.upload(&mut slice, &stream)?)?;
    row(
        "awaiting/gated_core",
        "%",
        [100.0 * (processor_time() - used) / started.elapsed().as_secs_f64()],
    );
    Ok(())
}
