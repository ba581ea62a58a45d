//! Puts every tensor of a checkpoint on the GPU, and can save them again.

#[path = "common/progress.rs"]
mod progress;

use std::{fs::File, path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use memmap2::Mmap;
use pinpool::{
    DevicePool, MIB, Pool, Source,
    checkpoint::{self, Checkpoint},
};
use safetensors::SafeTensors;

/// Puts every tensor of a safetensors checkpoint on the GPU, and checks the bytes.
#[derive(Parser)]
struct Options {
    /// A file, a folder, or the index.json of some shards. Try model.safetensors from
    /// huggingface.co/sentence-transformers/all-MiniLM-L6-v2
    file: PathBuf,
    /// Read with O_DIRECT, which suits a file that is not cached
    #[arg(long)]
    direct: bool,
    /// Save the tensors from the GPU to this file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Options { file: path, direct, save } = Options::parse();
    let model = if direct { Checkpoint::open_direct(path) } else { Checkpoint::open(path) }?;
    let context = pinpool::context(0)?;

    let (bar, started) = (progress::bar("loading", model.bytes()), Instant::now());
    // The copy kernel helps only with thousands of tiny tensors, and a new machine must compile it.
    let pool = Pool::builder()
        .limit(256 * MIB)
        .source(Source::HugePages)
        .copy_kernel(false)
        .build(&context)?;
    let (device, stream) = (DevicePool::new(&context)?, context.new_stream()?);
    let tensors = model.load(&pool, &device, &stream, |bytes| bar.set_position(bytes as u64))?;
    let seconds = started.elapsed().as_secs_f64();
    drop(bar);

    // The reference library reads the files again. An index may pass over a shard's stale tensor.
    let (bar, mut back) = (progress::bar("checking", model.bytes()), Vec::new());
    // SAFETY: as for any reader that maps a checkpoint, nothing may change the files meanwhile.
    let maps = model.files().map(|path| unsafe { Mmap::map(&File::open(path)?) });
    let maps = maps.collect::<Result<Vec<_>, _>>()?;
    let files =
        maps.iter().map(|map| SafeTensors::deserialize(map)).collect::<Result<Vec<_>, _>>()?;
    for (name, tensor) in &tensors {
        back.resize(tensor.data.len(), 0);
        pool.download_slice(&tensor.data, &mut back, &stream)?;
        let mut stored = files.iter().filter_map(|file| file.tensor(name).ok());
        ensure!(
            stored.any(|stored| stored.data() == back),
            "the tensor {name:?} arrived with other bytes than the file has"
        );
        bar.inc(back.len() as u64);
    }
    drop(bar);
    let (count, gigabytes) = (tensors.len(), model.bytes() as f64 / 1e9);
    println!("{count} tensors, {gigabytes:.3} GB, are on the GPU and match the file.");
    println!(
        "Loading took {seconds:.3} s with pinning and allocating: {:.1} GB/s.",
        gigabytes / seconds
    );

    if let Some(path) = save {
        let started = Instant::now();
        checkpoint::save(&path, &tensors, model.metadata(), &pool, &stream)?;
        println!(
            "Saved to {} at {:.1} GB/s.",
            path.display(),
            gigabytes / started.elapsed().as_secs_f64()
        );
    }
    Ok(())
}
