//! A decode loop that replays a graph, while sequences are evicted to the host and restored.
//!
//! The cache has room for three sequences: one that decodes, one on its way in, and one on its way out.

use std::{collections::VecDeque, sync::Arc};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use pinpool::{
    Capture, DevicePool, Graph, HostKey, Lease, Page, PagedCache, Pool,
    cudarc::{
        driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg},
        nvrtc::Ptx,
    },
};
use tokio::task::JoinHandle;

const LAYERS: usize = 16;
/// Elements of one page in one layer, which make 8 KiB.
const PAGE_LEN: usize = 2048;
const PAGES_PER_SEQUENCE: usize = 8;
const STEPS_PER_TURN: usize = 4;

/// Decodes many sequences in a KV cache that holds only three, and checks every byte on the CPU.
#[derive(Parser)]
struct Options {
    /// How many sequences take turns
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(3..=1024))]
    sequences: u16,
    /// How many turns there are in all
    #[arg(long, default_value_t = 40)]
    turns: usize,
}

/// A sequence's cache on the host, and what the CPU says that it should hold.
struct Sequence {
    lease: Lease<u32>,
    expected: Vec<u32>,
}

/// The graph of one decode step. Its input is a token and a block table, and its output a digest.
fn capture_step(
    (pool, device): (&Pool, &DevicePool),
    cache: &PagedCache<u32>,
    kernel: &CudaFunction,
    stream: &Arc<CudaStream>,
) -> Result<(Graph, HostKey<u32>, HostKey<u32>)> {
    let mut capture = Capture::begin(stream)?;
    let input = capture.host(pool.lease(1 + PAGES_PER_SEQUENCE)?)?;
    let output = capture.host(pool.lease(1)?)?;
    let step = capture.lease(device, 1 + PAGES_PER_SEQUENCE)?;
    let digest = capture.lease(device, 1)?;
    capture.upload(input, step)?;
    capture.fill_bytes(digest, 0)?;
    let grid_dim = (PAGES_PER_SEQUENCE as u32, 1, 1);
    let config = LaunchConfig { grid_dim, block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    for layer in capture.layers(cache)? {
        let (step, digest) = (capture.view(step)?, capture.view(digest)?);
        let mut launch = stream.launch_builder(kernel);
        launch.arg(&layer).arg(&(PAGE_LEN as u32)).arg(&step).arg(&digest);
        // SAFETY: these are the kernel's parameters. It touches only the pages in its block table,
        // and each launch of the graph names those.
        unsafe { launch.launch(config) }?;
    }
    capture.download(digest, output)?;
    Ok((capture.finish()?, input, output))
}

/// What the kernel does, on the CPU.
fn decode(values: &mut [u32], token: u32) -> u32 {
    values.iter_mut().fold(0, |digest, value| {
        *value = value.wrapping_mul(3).wrapping_add(token);
        value.wrapping_add(digest)
    })
}

async fn restore(
    cache: PagedCache<u32>,
    sequence: Sequence,
    stream: Arc<CudaStream>,
) -> Result<(Vec<Page<u32>>, Sequence)> {
    let pages = cache.take_pages(PAGES_PER_SEQUENCE).context("the cache is full")?;
    let (pages, mut leases) =
        cache.restore(pages, vec![sequence.lease], &stream)?.await?.into_parts();
    Ok((pages, Sequence { lease: leases.remove(0), ..sequence }))
}

/// The pages are free again when this ends.
async fn evict(
    cache: PagedCache<u32>,
    pages: Vec<Page<u32>>,
    sequence: Sequence,
    stream: Arc<CudaStream>,
) -> Result<Sequence> {
    let (_, mut leases) = cache.offload(pages, vec![sequence.lease], &stream)?.await?.into_parts();
    ensure!(*leases[0] == *sequence.expected, "an evicted sequence has wrong bytes");
    Ok(Sequence { lease: leases.remove(0), ..sequence })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { sequences, turns } = Options::parse();
    let ctx = pinpool::context(0).context("this example needs an NVIDIA GPU and its driver")?;
    let (pool, device) = (Pool::new(&ctx)?, DevicePool::new(&ctx)?);
    let (compute, up, down) = (ctx.new_stream()?, ctx.new_stream()?, ctx.new_stream()?);
    let module = ctx.load_module(Ptx::from_src(include_str!("common/decode.ptx")))?;
    let kernel = module.load_function("decode")?;

    let layers = (0..LAYERS).map(|_| device.lease(3 * PAGES_PER_SEQUENCE * PAGE_LEN, &compute));
    let cache = PagedCache::new(layers.collect::<Result<_, _>>()?, PAGE_LEN, &compute)?;
    let (mut graph, input, output) = capture_step((&pool, &device), &cache, &kernel, &compute)?;

    let mut waiting = VecDeque::new();
    for _ in 0..sequences {
        let len = PAGES_PER_SEQUENCE * cache.host_len();
        let expected = Vec::from_iter((0..len).map(|_| fastrand::u32(..)));
        waiting.push_back(Sequence { lease: pool.lease_from_slice(&expected)?, expected });
    }
    let start_restore = |sequence: Option<Sequence>| {
        let sequence = sequence.expect("at most two of three or more sequences are elsewhere");
        tokio::spawn(restore(cache.clone(), sequence, up.clone()))
    };
    let (mut arriving, mut leaving, mut token) =
        (start_restore(waiting.pop_front()), None::<JoinHandle<_>>, 1);
    for _ in 0..turns {
        let (mut pages, mut sequence) = arriving.await??;
        arriving = start_restore(waiting.pop_front());
        for _ in 0..STEPS_PER_TURN {
            let guard = cache.write_on(&mut pages, &compute)?;
            let step = graph.host_mut(input)?;
            step[0] = token;
            step[1..].copy_from_slice(guard.indices());
            graph = graph.launch(&compute, [guard])?.await?;
            token = decode(&mut sequence.expected, token);
            ensure!(graph.host(output)? == [token], "a step gave the wrong digest");
        }
        if let Some(earlier) = leaving.take() {
            waiting.push_back(earlier.await??);
        }
        leaving = Some(tokio::spawn(evict(cache.clone(), pages, sequence, down.clone())));
    }
    arriving.await??;
    if let Some(last) = leaving {
        last.await??;
    }
    println!("{} steps and {turns} evictions are right in every byte", turns * STEPS_PER_TURN);
    Ok(())
}
