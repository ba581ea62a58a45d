//! Feeds shuffled batches from a `.npy` file to a consumer on the GPU, in order.

#[path = "common/progress.rs"]
mod progress;
#[path = "common/records.rs"]
mod records;

use std::{num::NonZero, path::PathBuf, sync::Arc, time::Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use pinpool::{DevicePool, Error, KIB, MIB, Pool};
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
    let records = Arc::new(match &options.file {
        Some(path) => Records::open(path)?,
        None => {
            let sample = tempfile::NamedTempFile::new()?;
            Records::write_sample(sample.as_file(), 8192, 12 * KIB)?;
            Records::open(sample.path())?
        }
    });
    let Records { count, size, .. } = *records;
    let batch = options.batch.map_or((64 * MIB / size).clamp(1, 256), NonZero::get).min(count);
    println!("{count} records of {size} bytes, in batches of {batch}");
    if records.is_swapped() {
        println!("The file is big-endian, so its numbers are turned to the GPU's byte order.");
    }

    // On a GPU, the consumer has a stream of its own, and a buffer that stands for its model's input.
    let (pool, mut builder, mut model) = match pinpool::context(0) {
        Ok(context) => {
            let (pool, device) = (Pool::new(&context)?, DevicePool::new(&context)?);
            let (copy, compute) = (context.new_stream()?, context.new_stream()?);
            let (builder, input) =
                (pool.loader().device(&device, &copy), device.lease::<u8>(batch * size, &compute)?);
            (pool, builder, Some((input, compute)))
        }
        Err(error @ (Error::NoDriver { .. } | Error::NoDevice { .. })) => {
            println!("No GPU ({error}).\nRunning on the unpinned pool, with nothing uploaded.");
            let pool = Pool::builder().build_unpinned()?;
            (pool.clone(), pool.loader(), None)
        }
        Err(error) => return Err(error.into()),
    };
    if let Some(workers) = options.workers {
        builder = builder.workers(workers.get());
    }

    let (bytes, order, mut expected) = (count * size, records.shuffled(0), Vec::new());
    let bar = progress::bar("checking", bytes);
    for (loaded, indices) in records.epoch(&builder, 0, batch)?.zip(order.chunks(batch)) {
        expected.resize(indices.len() * size, 0);
        records.read(indices, &mut expected)?;
        let loaded = loaded?;
        ensure!(
            loaded.to_vec::<u8>("records")? == expected,
            "batch {} differs from the file",
            loaded.index()
        );
        bar.inc(expected.len() as u64);
    }
    drop(bar);
    let place = if model.is_some() { "that reached the GPU" } else { "in the leases" };
    println!("All {bytes} bytes {place} match the file.");

    let (epochs, pinned) = (options.epochs.get(), pool.stats().pin_calls);
    let (bar, started) = (progress::bar("loading", bytes * usize::from(epochs)), Instant::now());
    for epoch in 1..=epochs {
        for loaded in records.epoch(&builder, epoch.into(), batch)? {
            let loaded = loaded?;
            if let Some((input, compute)) = &mut model {
                // A training step would launch its kernels here.
                input.copy_from(&loaded.device::<u8>("records")?, compute)?;
            }
            bar.inc((batch.min(count - loaded.index() * batch) * size) as u64);
        }
    }
    model.iter().try_for_each(|(_, compute)| compute.synchronize())?;
    let rate = bar.position() as f64 / 1e9 / started.elapsed().as_secs_f64();
    drop(bar);
    let stats = pool.stats();
    println!(
        "{rate:.1} GB/s, with {} pin calls after the warm-up\n\n{stats}",
        stats.pin_calls - pinned
    );
    Ok(())
}
