//! Feeds shuffled batches from a `.npy` file to the GPU. The loop itself is in `common/loader.rs`.

#[path = "common/loader.rs"]
mod loader;
#[path = "common/progress.rs"]
mod progress;
#[path = "common/records.rs"]
mod records;

use std::{num::NonZero, path::PathBuf, thread, time::Instant};

use anyhow::Result;
use clap::Parser;
use loader::Loader;
use pinpool::{Error, KIB, MIB};
use records::Records;

/// Feeds shuffled batches from a .npy file to the GPU, checks them, and prints the speed.
#[derive(Parser)]
struct Options {
    /// A C-ordered array whose first axis counts the records [default: a small random one]
    file: Option<PathBuf>,
    /// Records in a batch [default: 256, or as many as make 64 MiB]
    #[arg(long)]
    batch: Option<NonZero<usize>>,
    /// Reading threads [default: one for each core, up to 16]
    #[arg(long)]
    workers: Option<NonZero<usize>>,
    /// Timed passes over the file, after the one that checks it
    #[arg(long, default_value = "3")]
    epochs: NonZero<u16>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let records = match &options.file {
        Some(path) => Records::open(path)?,
        None => {
            let sample = tempfile::NamedTempFile::new()?;
            Records::write_sample(sample.as_file(), 8192, 12 * KIB)?;
            Records::open(sample.path())?
        }
    };
    let gpu = match pinpool::context(0) {
        Ok(context) => Some(context),
        Err(error @ (Error::NoDriver { .. } | Error::NoDevice { .. })) => {
            println!("No GPU ({error}).\nRunning on the unpinned pool, with nothing uploaded.");
            None
        }
        Err(error) => return Err(error.into()),
    };

    let batch = options.batch.map_or((64 * MIB / records.size).clamp(1, 256), NonZero::get);
    let workers =
        options.workers.map_or(thread::available_parallelism()?.get().min(16), NonZero::get);
    let (mut loader, bytes) =
        (Loader::new(&records, batch, workers, gpu.as_ref())?, records.count * records.size);
    println!(
        "{} records of {} bytes, in batches of {}",
        records.count,
        records.size,
        batch.min(records.count)
    );

    loader.epoch(&records.shuffled(0), true, &progress::bar("checking", bytes))?;
    let place = if gpu.is_some() { "that reached the GPU" } else { "in the leases" };
    println!("All {bytes} bytes {place} match the file.");

    let (epochs, pinned) = (options.epochs.get(), loader.pool.stats().pin_calls);
    let (bar, started) = (progress::bar("loading", bytes * usize::from(epochs)), Instant::now());
    for epoch in 1..=epochs {
        loader.epoch(&records.shuffled(epoch.into()), false, &bar)?;
    }
    let rate = bar.position() as f64 / 1e9 / started.elapsed().as_secs_f64();
    drop(bar);
    let stats = loader.pool.stats();
    println!(
        "{rate:.1} GB/s, with {} pin calls after the warm-up\n\n{stats}",
        stats.pin_calls - pinned
    );
    Ok(())
}
