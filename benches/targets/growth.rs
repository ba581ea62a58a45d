//! What pinning costs the thread that asks, and every other.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use pinpool::{
    GIB, MIB, Pool, Source,
    cudarc::driver::{LaunchConfig, PushKernelArg, result},
};

use crate::{Gpu, kernel, report::row};

/// Three, since each takes seconds.
const SAMPLES: usize = 3;

fn ms(started: Instant) -> f64 {
    started.elapsed().as_secs_f64() * 1e3
}

/// The longest that another thread's kernel launch takes during `work`, in milliseconds.
fn longest_launch(gpu: &Gpu, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (kernel, stream, working) =
        (kernel::scale_add(gpu)?, gpu.new_stream()?, AtomicBool::new(true));
    let launch = || {
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&0_u64).arg(&0_u64).arg(&0_u32).arg(&0_f32).arg(&0_f32);
        let started = Instant::now();
        // SAFETY: with a length of zero the kernel touches no memory.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.map(|_| ms(started))
    };
    let (started, start) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let launcher = scope.spawn(|| {
            started.send(launch())?;
            let mut longest = 0_f64;
            while working.load(Relaxed) {
                longest = longest.max(launch()?);
                thread::sleep(Duration::from_micros(20));
            }
            Ok(longest)
        });
        let result = start.recv().map_err(Into::into).and_then(|_| work());
        working.store(false, Relaxed);
        result.and(launcher.join().unwrap())
    })
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let raw = |_| {
        let started = Instant::now();
        // SAFETY: the memory is freed unused.
        unsafe {
            let (host, took) = (result::malloc_host(4 * GIB, 0)?, ms(started));
            result::free_host(host).map(|()| took)
        }
    };
    gpu.bind_to_thread()?;
    row("reserve/4GiB/cuMemAllocHost", "ms", (0..SAMPLES).map(raw).collect::<Result<Vec<_>, _>>()?);
    let huge = |_| {
        let started = Instant::now();
        Pool::builder()
            .reserve(4 * GIB)
            .source(Source::HugePages)
            .build(gpu)
            .map(|_pool| ms(started))
    };
    row("reserve/4GiB/HugePages", "ms", (0..SAMPLES).map(huge).collect::<Result<Vec<_>, _>>()?);

    for source in [Source::Expandable, Source::Shared] {
        let grow = |_| {
            let (pool, started) = (Pool::builder().source(source).build(gpu)?, Instant::now());
            pool.lease::<u8>(2 * GIB).map(|_lease| ms(started))
        };
        row(
            &format!("grow/2GiB/{source:?}"),
            "ms",
            (0..SAMPLES).map(grow).collect::<Result<Vec<_>, _>>()?,
        );
    }

    for source in [Source::AllocHost, Source::HugePages, Source::Expandable] {
        let (pool, mut growing, mut trimming) =
            (Pool::builder().source(source).build(gpu)?, Vec::new(), Vec::new());
        for _ in 0..SAMPLES {
            let grow = || {
                Ok((0..16)
                    .map(|_| pool.lease::<u8>(64 * MIB))
                    .collect::<Result<Vec<_>, _>>()
                    .map(drop)?)
            };
            growing.push(longest_launch(gpu, grow)?);
            trimming.push(longest_launch(gpu, || Ok(pool.trim().map(drop)?))?);
        }
        row(&format!("stall/grow/{source:?}"), "ms", growing);
        row(&format!("stall/trim/{source:?}"), "ms", trimming);
    }
    Ok(())
}
