//! A paged cache and a graph, as an inference engine uses them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use anyhow::Result;
use half::f16;
use pinpool::{
    Capture, DevicePool, KIB, Lease, Page, PagedCache, Pool,
    cudarc::{
        cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t},
        driver::{CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result, sys},
    },
};

use crate::{
    Gpu, kernel,
    ranges::raw_copies,
    report::{Per, SAMPLES, ns_each, race, row},
};

const LAYERS: usize = 64;
const PAGES: usize = 32;

/// 32 pages from all over a cache of 256, with a lease for each.
struct Paged {
    cache: PagedCache<u8>,
    parts: (Vec<Page<u8>>, Vec<Lease<u8>>),
    stream: Arc<CudaStream>,
    /// Microseconds in each call that queued a copy.
    costs: Vec<f64>,
}

impl Paged {
    fn new(gpu: &Gpu, pool: &Pool, page: usize) -> Result<Paged> {
        let stream = gpu.new_stream()?;
        let layers =
            (0..LAYERS).map(|_| stream.alloc_zeros(256 * page)).collect::<Result<_, _>>()?;
        let cache = PagedCache::new(layers, page, &stream)?;
        let mut pages = cache.take_pages(256).expect("all are free");
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        pages.truncate(PAGES);
        let leases =
            (0..PAGES).map(|_| pool.lease_zeroed(cache.host_len())).collect::<Result<_, _>>()?;
        Ok(Paged { cache, parts: (pages, leases), stream, costs: Vec::new() })
    }

    fn copy(&mut self, way: &str) -> Result<()> {
        let call = match way {
            "down" => PagedCache::offload,
            "up" => PagedCache::restore,
            _ => PagedCache::restore_by_layer,
        };
        let ((pages, leases), started) = (std::mem::take(&mut self.parts), Instant::now());
        let copy = call(&self.cache, pages, leases, &self.stream)?;
        self.costs.push(started.elapsed().as_secs_f64() * 1e6);
        self.parts = copy.wait()?.into_parts();
        Ok(())
    }
}

fn pages(gpu: &Gpu, pool: &Pool) -> Result<()> {
    for page in [4 * KIB, 16 * KIB, 32 * KIB] {
        let (mut paged, bytes) = (Paged::new(gpu, pool, page)?, PAGES * LAYERS * page);
        let (stream, mut host) = (paged.stream.clone(), pool.lease_zeroed(bytes)?);
        let slice = stream.alloc_zeros::<u8>(bytes)?;
        let pair = (0, slice.device_ptr(&stream).0);
        for way in ["up", "down", "up_by_layer"] {
            let mut plain =
                || raw_copies(way != "down", &mut host, [pair].into_iter(), bytes, &stream);
            let name = format!("pages/{way}/{}KiB", page / KIB);
            race(
                &name,
                Per::Bytes(bytes),
                &mut [("plain", &mut plain), ("pinpool", &mut || paged.copy(way))],
            )?;
            row(&format!("{name}/call"), "us", paged.costs.drain(..).skip(1));
        }
    }
    Ok(())
}

/// Products of 16 tokens with weights of these shapes in turn, alone and while another thread
/// copies pages. There are too many weights for the GPU's cache.
fn beside_decode(
    gpu: &Gpu,
    pool: &Pool,
    way: &str,
    name: &str,
    shapes: &[(i32, i32)],
) -> Result<()> {
    const PRODUCTS: usize = 800;
    const TOKENS: i32 = 16;
    let (stream, mut paged) = (gpu.new_stream()?, Paged::new(gpu, pool, 16 * KIB)?);
    let matrix = |rows: i32, columns: i32| stream.alloc_zeros::<f16>((rows * columns) as usize);
    let product = |&(m, k)| {
        let (transa, transb) = (cublasOperation_t::CUBLAS_OP_T, cublasOperation_t::CUBLAS_OP_N);
        let (alpha, beta) = (f16::ONE, f16::ZERO);
        let config =
            GemmConfig { transa, transb, m, n: TOKENS, k, alpha, lda: k, ldb: k, beta, ldc: m };
        anyhow::Ok((config, matrix(m, k)?, matrix(k, TOKENS)?, matrix(m, TOKENS)?))
    };
    let mut products = shapes.iter().cycle().take(8).map(product).collect::<Result<Vec<_>>>()?;
    let blas = CudaBlas::new(stream.clone())?;
    let mut decode = || {
        ns_each(PRODUCTS, || {
            for index in 0..PRODUCTS {
                let (config, weights, input, output) = &mut products[index % 8];
                // SAFETY: the three matrices have the sizes that `config` gives.
                unsafe { blas.gemm(*config, &*weights, &*input, output) }.unwrap();
            }
            stream.synchronize().unwrap();
        })
    };
    decode();
    let bytes = PAGES * paged.cache.host_len();
    let (side, mut host) = (gpu.new_stream()?, pool.lease_zeroed(bytes)?);
    let slice = side.alloc_zeros::<u8>(bytes)?;
    let pair = (0, slice.device_ptr(&side).0);
    let mut plain = || raw_copies(way == "up", &mut host, [pair].into_iter(), bytes, &side);
    let mut pooled = || paged.copy(way);
    let mut rivals: [(_, &mut (dyn FnMut() -> Result<()> + Send), _, _); 2] = [
        ("plain", &mut plain, Vec::new(), Vec::new()),
        ("pinpool", &mut pooled, Vec::new(), Vec::new()),
    ];
    for turn in 0..2 * SAMPLES {
        let (_, copy, slowdowns, rates) = &mut rivals[turn % 2];
        let (alone, stop) = (decode(), AtomicBool::new(false));
        let mut copy_pages = || {
            gpu.bind_to_thread().unwrap();
            let (started, mut moved) = (Instant::now(), 0);
            while !stop.load(Relaxed) {
                copy().unwrap();
                moved += bytes;
            }
            rates.push(moved as f64 / 1e9 / started.elapsed().as_secs_f64());
        };
        thread::scope(|scope| {
            scope.spawn(&mut copy_pages);
            slowdowns.push(100.0 * (decode() / alone - 1.0));
            stop.store(true, Relaxed);
        });
    }
    for (rival, _, slowdowns, rates) in rivals {
        row(&format!("beside_decode/{way}/{name}/{rival}/slowdown"), "%", slowdowns);
        row(&format!("beside_decode/{way}/{name}/{rival}/rate"), "GB/s", rates);
    }
    Ok(())
}

/// A graph that uploads 4 KiB, runs some small kernels, and downloads 4 KiB. The pool's launch
/// also names 32 pages, which the hand-written one does not order at all.
fn graph_step(gpu: &Gpu, pool: &Pool, kernels: usize) -> Result<()> {
    const LEN: usize = 1024;
    const STEPS: usize = 300;
    let (device, stream, kernel) =
        (DevicePool::new(gpu)?, gpu.new_stream()?, kernel::scale_add(gpu)?);
    let launch_kernels = |address: u64| {
        (0..kernels).try_for_each(|_| {
            let mut launch = stream.launch_builder(&kernel);
            launch.arg(&address).arg(&address).arg(&(LEN as u32)).arg(&1_f32).arg(&1_f32);
            // SAFETY: these are the kernel's parameters, and the buffer has `LEN` floats.
            unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.map(drop)
        })
    };

    let (mut from, mut to, slice) =
        (pool.lease::<f32>(LEN)?, pool.lease::<f32>(LEN)?, stream.alloc_zeros::<f32>(LEN)?);
    let address = slice.device_ptr(&stream).0;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: all three buffers outlive the graph's launches, and are touched only between them.
    unsafe {
        result::memcpy_htod_async(address, &from, stream.cu_stream())?;
        launch_kernels(address)?;
        result::memcpy_dtoh_async(&mut to, address, stream.cu_stream())?;
    }
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let raw = stream.end_capture(flags)?.expect("it recorded work");
    let mut by_hand = || {
        (0..STEPS).try_for_each(|step| {
            from.fill(step as f32);
            // SAFETY: both handles are alive.
            unsafe {
                result::graph::launch(raw.cu_graph_exec(), stream.cu_stream())?;
                result::stream::synchronize(stream.cu_stream())?;
            }
            anyhow::ensure!(to[0] == (step + kernels) as f32, "the hand-written step is wrong");
            Ok(())
        })
    };

    let Paged { cache, parts: (mut pages, _), .. } = Paged::new(gpu, pool, 4 * KIB)?;
    let mut capture = Capture::begin(&stream)?;
    let (input, output) = (capture.host(pool.lease::<f32>(LEN)?)?, capture.host(pool.lease(LEN)?)?);
    let scratch = capture.lease(&device, LEN)?;
    capture.upload(input, scratch)?;
    launch_kernels(capture.view(scratch)?.address())?;
    capture.download(scratch, output)?;
    let mut kept = Some(capture.finish()?);
    let mut pooled = || {
        let mut graph = kept.take().expect("the last sample gave it back");
        for step in 0..STEPS {
            graph.host_mut(input)?.fill(step as f32);
            graph = graph.launch(&stream, [cache.write_on(&mut pages, &stream)?])?.wait()?;
            anyhow::ensure!(graph.host(output)?[0] == (step + kernels) as f32, "the step is wrong");
        }
        kept = Some(graph);
        Ok(())
    };
    let name = format!("graph/{kernels}_kernels");
    race(&name, Per::Calls(STEPS), &mut [("by_hand", &mut by_hand), ("pinpool", &mut pooled)])
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let pool = Pool::new(gpu)?;
    pages(gpu, &pool)?;
    [1, 16, 256].into_iter().try_for_each(|kernels| graph_step(gpu, &pool, kernels))?;
    // The four products in a layer of Llama 3 8B.
    let layer = [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)];
    for way in ["down", "up"] {
        beside_decode(gpu, &pool, way, "one_product", &[(14_336, 4096)])?;
        beside_decode(gpu, &pool, way, "whole_layer", &layer)?;
    }
    Ok(())
}
