//! Overlaps uploads, a kernel and downloads. The three stages are in `common/stages.rs`.

#[path = "common/kernel.rs"]
mod kernel;
#[path = "common/stages.rs"]
mod stages;

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use clap::Parser;
use pinpool::{InFlight, Lease, MIB};
use stages::{ADD, DEPTH, SCALE, Stages};

/// Sends batches through an upload, a kernel and a download, and checks the results on the CPU.
#[derive(Parser)]
struct Options {
    /// MiB in a batch
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=4096))]
    mib: u16,
    /// How many batches to send
    #[arg(long, default_value_t = 24)]
    batches: usize,
}

fn input(batch: usize, index: usize) -> f32 {
    ((batch * 7919 + index) % 1_000_003) as f32
}

fn check((batch, result): (usize, InFlight<Lease<f32>>)) -> Result<()> {
    // The inputs are small whole numbers, so this is exact, as the kernel's fused form is.
    let wrong = |&(index, &value): &(usize, &f32)| value != input(batch, index) * SCALE + ADD;
    let wrong = result.wait()?.iter().enumerate().find(wrong).map(|(index, _)| index);
    ensure!(wrong.is_none(), "batch {batch} is wrong at {wrong:?}");
    Ok(())
}

fn main() -> Result<()> {
    let Options { mib, batches } = Options::parse();
    let bytes = usize::from(mib) * MIB;
    let stages = Stages::new(&pinpool::context(0)?, bytes)?;
    let allocations = || stages.pool.stats().pin_calls + stages.device.stats().pin_calls;
    let (mut results, warm) = (VecDeque::new(), allocations());
    for batch in 0..batches {
        if results.len() == DEPTH {
            results.pop_front().map(check).transpose()?;
        }
        let mut values = stages.pool.lease::<f32>(bytes / 4)?;
        values.iter_mut().enumerate().for_each(|(index, value)| *value = input(batch, index));
        results.push_back((batch, stages.submit(values)?));
    }
    results.into_iter().try_for_each(check)?;
    println!(
        "{batches} batches of {mib} MiB are right, with {} allocations after the reserve",
        allocations() - warm
    );
    println!("\nhost\n{}\n\ndevice\n{}", stages.pool.stats(), stages.device.stats());
    Ok(())
}
