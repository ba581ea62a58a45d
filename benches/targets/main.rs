//! Every speed and memory target, each beside its baseline. See `docs/benchmarks.md`.
//!
//! It prints one row for each figure: its name, median, least, most and unit, separated by tabs.

#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/common/kernel.rs"]
mod kernel;
#[path = "../../examples/common/records.rs"]
mod records;
#[path = "../../examples/common/stages.rs"]
mod stages;

mod awaiting;
mod checkpoint;
mod copies;
mod device;
mod growth;
mod leases;
mod loader;
mod packed;
mod paging;
mod ranges;
mod report;
mod scaling;
mod staging;
mod traces;
mod waiting;

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use pinpool::cudarc::driver::CudaContext;

type Gpu = Arc<CudaContext>;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    Leases,
    Traces,
    Variants,
    Scaling,
    Copies,
    Staging,
    Crowding,
    Ranges,
    Paging,
    Packed,
    Device,
    Growth,
    Awaiting,
    Waiting,
    Creep,
    Loader,
    Checkpoint,
}

#[derive(Parser)]
struct Options {
    /// The groups to run [default: all]
    groups: Vec<Group>,
    /// A CSV to replay, with the columns action (lease or release), id and bytes
    #[arg(long = "trace")]
    traces: Vec<PathBuf>,
    /// A safetensors file to load [default: 2 GiB of random tensors]
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Be one of the processes that `crowding` starts.
    #[arg(long, hide = true)]
    rank: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let (options, gpu) = (Options::parse(), common::gpu());
    if let (true, Some(gpu)) = (options.rank, &gpu) {
        return staging::rank(gpu);
    }
    if !options.bench && options.groups.is_empty() {
        println!("skipped: run it with `cargo bench`, or name a group");
        return Ok(());
    }
    match &gpu {
        Some(gpu) => println!("# {}", gpu.name()?),
        None => println!("# no GPU: the pools are unpinned"),
    }
    for &group in Group::value_variants()
        .iter()
        .filter(|g| options.groups.is_empty() || options.groups.contains(g))
    {
        match (group, &gpu) {
            (Group::Leases, _) => leases::run(),
            (Group::Traces | Group::Variants, _) if options.traces.is_empty() => {
                println!("# {group:?} skipped: give --trace FILE")
            }
            (Group::Traces, _) => options.traces.iter().try_for_each(|path| traces::run(path))?,
            (Group::Variants, _) => {
                options.traces.iter().try_for_each(|path| traces::variants(path))?
            }
            (Group::Scaling, _) => scaling::run(gpu.as_ref())?,
            (Group::Waiting, _) => waiting::run(gpu.as_ref())?,
            (Group::Creep, _) => {
                waiting::million_free_runs()?;
                gpu.iter().try_for_each(device::many_streams)?
            }
            (_, None) => println!("# {group:?} skipped: it needs a GPU"),
            (Group::Copies, Some(gpu)) => copies::pinned(gpu)?,
            (Group::Staging, Some(gpu)) => {
                staging::sizes(gpu).and_then(|()| copies::packed(gpu))?
            }
            (Group::Crowding, Some(gpu)) => staging::crowded(gpu)?,
            (Group::Ranges, Some(gpu)) => ranges::run(gpu)?,
            (Group::Paging, Some(gpu)) => paging::run(gpu)?,
            (Group::Packed, Some(gpu)) => packed::run(gpu)?,
            (Group::Device, Some(gpu)) => device::run(gpu)?,
            (Group::Growth, Some(gpu)) => growth::run(gpu)?,
            (Group::Awaiting, Some(gpu)) => awaiting::run(gpu)?,
            (Group::Loader, Some(gpu)) => loader::run(gpu)?,
            (Group::Checkpoint, Some(gpu)) => checkpoint::run(gpu, options.checkpoint.as_deref())?,
        }
    }
    Ok(())
}
