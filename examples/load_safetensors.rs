//! Puts every tensor of a checkpoint on the GPU. The loading is in `common/checkpoint.rs`.

#[path = "common/checkpoint.rs"]
mod checkpoint;
#[path = "common/progress.rs"]
mod progress;

use std::{fs::File, path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use checkpoint::Checkpoint;
use clap::Parser;
use pinpool::{DevicePool, MIB, Pool, Source};

/// Puts every tensor of a safetensors file on the GPU, and checks the bytes.
#[derive(Parser)]
struct Options {
    /// Such as model.safetensors from huggingface.co/sentence-transformers/all-MiniLM-L6-v2
    file: PathBuf,
    /// Read with O_DIRECT, which suits a file that is not cached
    #[arg(long)]
    direct: bool,
}

fn main() -> Result<()> {
    let Options { file: path, direct } = Options::parse();
    let open = || {
        let file = if direct { pinpool::open_direct(&path) } else { File::open(&path) }?;
        anyhow::Ok((Checkpoint::read_header(&file)?, file))
    };
    let (checkpoint, file) = open().with_context(|| format!("cannot load {}", path.display()))?;
    let (data, infos) = (&checkpoint.map[checkpoint.start..], checkpoint.header.tensors());

    let context = pinpool::context(0)?;
    let pool = Pool::builder().limit(256 * MIB).source(Source::HugePages).build(&context)?;
    let (device, stream, started) =
        (DevicePool::new(&context)?, context.new_stream()?, Instant::now());
    let tensors = checkpoint.upload(
        &file,
        (&pool, &device),
        &stream,
        &progress::bar("loading", data.len()),
    )?;
    let seconds = started.elapsed().as_secs_f64();

    let (bar, mut back) = (progress::bar("checking", data.len()), Vec::new());
    for (name, info) in &infos {
        let range = info.data_offsets.0..info.data_offsets.1;
        // A program would `cast` this view to the tensor's type, and hand it to its kernels.
        let tensor = tensors.slice(range.clone())?;
        back.resize(tensor.len(), 0);
        pool.download_slice(&tensor, &mut back, &stream)?;
        ensure!(
            back == data[range],
            "the tensor {name:?} arrived with other bytes than the file has"
        );
        bar.inc(back.len() as u64);
    }
    drop(bar);
    let (count, gigabytes) = (infos.len(), data.len() as f64 / 1e9);
    println!("{count} tensors, {gigabytes:.3} GB, are on the GPU and match the file.");
    println!(
        "Loading took {seconds:.3} s with pinning and allocating: {:.1} GB/s.",
        gigabytes / seconds
    );
    Ok(())
}
