//! Device leases and the three-stream pipeline, beside the driver's pool and a hand-written one.

use std::{collections::VecDeque, hint::black_box, ptr, sync::Arc, time::Instant};

use anyhow::Result;
use pinpool::{
    DevicePool, KIB, MIB,
    cudarc::driver::{
        CudaEvent, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result, sys,
    },
};

use crate::{
    Gpu, common,
    report::{Per, ns_each, race, row, sample},
    stages::{ADD, DEPTH, SCALE, Stages},
};

const BATCH: usize = 64 * MIB;
const BATCHES: usize = 60;

fn leases(gpu: &Gpu) -> Result<()> {
    let (mut default, mut threshold) = (ptr::null_mut(), u64::MAX);
    // SAFETY: the threshold is a 64-bit integer, and every argument outlives its call.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut default, gpu.cu_device()).result()?;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(default, attribute, (&raw mut threshold).cast()).result()?;
    }
    let device = &DevicePool::new(gpu)?;
    for (size, bytes) in [("64KiB", 64 * KIB), ("16MiB", 16 * MIB)] {
        for threads in [1, 8] {
            let driver = || {
                let stream = gpu.new_stream().unwrap();
                // SAFETY: the memory is freed unused, on its own stream.
                move || unsafe {
                    let address = result::malloc_async(stream.cu_stream(), bytes).unwrap();
                    result::free_async(address, stream.cu_stream()).unwrap();
                }
            };
            let pooled = || {
                let stream = gpu.new_stream().unwrap();
                move || _ = black_box(&device.lease::<u8>(bytes, &stream).unwrap())
            };
            let (name, calls) = (format!("device/{size}/{threads}"), 20_000 / threads as u64);
            let ns =
                |time: std::time::Duration, calls: u64| time.as_secs_f64() * 1e9 / calls as f64;
            sample(&format!("{name}/driver"), "ns", || {
                ns(common::on_threads(threads, calls, driver), calls)
            });
            sample(&format!("{name}/pinpool"), "ns", || {
                ns(common::on_threads(threads, 200_000, pooled), 200_000)
            });
        }
    }
    Ok(())
}

/// The bytes in use on the C heap, which holds the driver's objects as well as Rust's.
fn heap() -> f64 {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: it only reads the allocator's counters.
        let counts = unsafe { libc::mallinfo2() };
        (counts.uordblks + counts.hblkhd) as f64
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    f64::NAN
}

/// Each use is on a new stream, whose making and dropping are in the figures.
fn short_lived_streams(gpu: &Gpu) -> Result<()> {
    const STREAMS: usize = 10_000;
    let (device, home) = (DevicePool::new(gpu)?, gpu.new_stream()?);
    let shared = device.lease_zeroed::<u8>(256, &home)?;
    let measure = |name: &str, work: &dyn Fn(&Arc<CudaStream>)| {
        let batch =
            || ns_each(STREAMS, || (0..STREAMS).for_each(|_| work(&gpu.new_stream().unwrap())));
        let (first, before) = (batch(), heap());
        let [_, last] = [batch(), batch()];
        row(&format!("streams/{name}/first"), "ns", [first]);
        row(&format!("streams/{name}/last"), "ns", [last]);
        row(&format!("streams/{name}/last_over_first"), "x", [last / first]);
        row(
            &format!("streams/{name}/heap"),
            "B/stream",
            [(heap() - before) / (2 * STREAMS) as f64],
        );
    };
    measure("unused", &|_| ());
    measure("read_on", &|stream| drop(shared.read_on(stream).unwrap()));
    measure("device_ptr", &|stream| drop(shared.device_ptr(stream)));
    measure("lease", &|stream| {
        drop(device.lease::<u8>(256, stream).unwrap().write_on(stream).unwrap())
    });
    Ok(())
}

/// A server that makes a stream for each request, while one small lease keeps the pool in use.
fn stream_for_each_request(gpu: &Gpu) -> Result<()> {
    const REQUESTS: usize = 140_000;
    let (device, home) = (DevicePool::new(gpu)?, gpu.new_stream()?);
    let _live = device.lease_zeroed::<u8>(256, &home)?;
    let (mut times, before) = (Vec::with_capacity(REQUESTS), heap());
    for _ in 0..REQUESTS {
        let (stream, started) = (gpu.new_stream()?, Instant::now());
        let mut lease = device.lease::<u8>(256, &stream)?;
        times.push(started.elapsed().as_secs_f64() * 1e6);
        lease.fill_bytes(0, &stream)?;
    }
    row("requests/heap", "MB", [(heap() - before) / 1e6]);
    row("requests/slowest_lease", "us", times.iter().copied().reduce(f64::max));
    row("requests/lease", "us", times);
    Ok(())
}

/// The costs that could grow with the number of streams that a program has ever made.
pub fn many_streams(gpu: &Gpu) -> Result<()> {
    short_lived_streams(gpu)?;
    stream_for_each_request(gpu)
}

/// One of the hand-written pipeline's fixed sets of buffers and events.
struct Slot {
    host: [pinpool::Lease<f32>; 2],
    _device: [CudaSlice<f32>; 2],
    addresses: [u64; 2],
    events: [CudaEvent; 3],
}

fn by_hand(stages: &Stages, slots: &mut [Slot]) -> Result<()> {
    let (Stages { kernel, copy, compute, back, .. }, len) = (stages, BATCH as u32 / 4);
    for batch in 0..BATCHES {
        let Slot {
            host: [input, output],
            addresses: [from, to],
            events: [uploaded, computed, done],
            ..
        } = &mut slots[batch % DEPTH];
        done.synchronize()?;
        // SAFETY: the slot's last batch has ended, and the events order its three stages.
        unsafe {
            result::memcpy_htod_async(*from, input, copy.cu_stream())?;
            uploaded.record(copy)?;
            compute.wait(uploaded)?;
            let mut launch = compute.launch_builder(kernel);
            launch
                .arg(&*from)
                .arg(&*to)
                .arg(&len)
                .arg(&SCALE)
                .arg(&ADD)
                .launch(LaunchConfig::for_num_elems(len))?;
            computed.record(compute)?;
            back.wait(computed)?;
            result::memcpy_dtoh_async(output, *to, back.cu_stream())?;
            done.record(back)?;
        }
    }
    Ok(back.synchronize()?)
}

fn pooled(stages: &Stages) -> Result<()> {
    let mut results = VecDeque::new();
    for _ in 0..BATCHES {
        if results.len() == DEPTH {
            results.pop_front().map(pinpool::InFlight::wait).transpose()?;
        }
        results.push_back(stages.submit(stages.pool.lease(BATCH / 4)?)?);
    }
    Ok(results.into_iter().try_for_each(|result| result.wait().map(drop))?)
}

/// Neither side fills or checks its batches, which would hide the difference behind one core.
fn pipeline(gpu: &Gpu) -> Result<()> {
    let (stages, fixed) = (Stages::new(gpu, BATCH)?, pinpool::Pool::new(gpu)?);
    let slot = |_| {
        let device = [stages.copy.alloc_zeros(BATCH / 4)?, stages.copy.alloc_zeros(BATCH / 4)?];
        let addresses = device.each_ref().map(|slice| slice.device_ptr(&stages.copy).0);
        let events = [gpu.new_event(None)?, gpu.new_event(None)?, gpu.new_event(None)?];
        anyhow::Ok(Slot {
            host: [fixed.lease(BATCH / 4)?, fixed.lease(BATCH / 4)?],
            _device: device,
            addresses,
            events,
        })
    };
    let mut slots = (0..DEPTH).map(slot).collect::<Result<Vec<_>>>()?;
    gpu.synchronize()?;
    pooled(&stages)?;
    let allocations = || stages.pool.stats().pin_calls + stages.device.stats().pin_calls;
    let warm = allocations();
    race(
        "pipeline",
        Per::Bytes(BATCHES * BATCH),
        &mut [
            ("by_hand", &mut || by_hand(&stages, &mut slots)),
            ("pinpool", &mut || pooled(&stages)),
        ],
    )?;
    row("pipeline/allocations", "calls", [(allocations() - warm) as f64]);
    Ok(())
}

pub fn run(gpu: &Gpu) -> Result<()> {
    leases(gpu)?;
    pipeline(gpu)
}
