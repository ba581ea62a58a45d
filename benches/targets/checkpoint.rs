//! Cached checkpoints into owned tensors, and back to a file.

use std::{fs, io::Write, path::Path, time::Instant};

use anyhow::Result;
use pinpool::{
    DevicePool, KIB, MIB, Pool, Source,
    checkpoint::{self, Checkpoint},
};
use safetensors::{Dtype, tensor::TensorView};

use crate::{
    Gpu,
    report::{SAMPLES, row},
};

fn write_sample(path: &Path, tensors: usize, bytes: usize) -> Result<()> {
    let mut data = vec![0; bytes];
    fastrand::fill(&mut data);
    let tensor = TensorView::new(Dtype::BF16, vec![bytes / 256, 128], &data)?;
    let named = (0..tensors).map(|index| (format!("layers.{index}.weight"), &tensor));
    safetensors::serialize_to_file(named, None, path)?;
    // Otherwise the kernel writes it out during the loads.
    Ok(fs::File::open(path)?.sync_all()?)
}

/// The baseline of a save.
fn write_and_sync(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = fs::File::create_new(path)?;
    file.write_all(bytes)?;
    Ok(file.sync_all()?)
}

/// The first load counts making the pools, so it is of use only if this is the only group that runs.
pub fn run(gpu: &Gpu, path: Option<&Path>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [sample, saved] = ["sample", "saved"].map(|name| folder.path().join(name));
    if path.is_none() {
        write_sample(&sample, 64, 32 * MIB)?;
    }
    let path = path.unwrap_or(&sample);
    let (bytes, started) = (path.metadata()?.len() as usize, Instant::now());
    let builder = Pool::builder().limit(256 * MIB).source(Source::HugePages);
    let pool = builder.clone().copy_kernel(false).build(gpu)?;
    let (device, stream) = (DevicePool::new(gpu)?, gpu.new_stream()?);
    let load =
        |path: &Path, pool: &Pool| Checkpoint::open(path)?.load(pool, &device, &stream, |_| ());
    let tensors = load(path, &pool)?;
    row("checkpoint/first_load", "GB/s", [bytes as f64 / 1e9 / started.elapsed().as_secs_f64()]);
    drop(tensors);
    // As for the peers, dropping the tensors is not timed.
    let later_loads = |name: &str, path: &Path, pool: &Pool| {
        let gigabytes = path.metadata()?.len() as f64 / 1e9;
        let rate = |_| {
            let (started, _tensors) = (Instant::now(), load(path, pool)?);
            anyhow::Ok(gigabytes / started.elapsed().as_secs_f64())
        };
        anyhow::Ok(row(name, "GB/s", (0..SAMPLES).map(rate).collect::<Result<Vec<_>>>()?))
    };
    later_loads("checkpoint/later_loads", path, &pool)?;

    let with_kernel = builder.build(gpu)?;
    for each in [64 * KIB, 400 * KIB] {
        write_sample(&saved, 10_000, each)?;
        later_loads(&format!("checkpoint/10000x{}KiB", each / KIB), &saved, &with_kernel)?;
    }

    // Each save makes a new file. Removing the last one is not timed, and is synced so that the next
    // save does not pay for it.
    let (tensors, on_host, mut rates) = (load(path, &pool)?, fs::read(path)?, [vec![], vec![]]);
    for turn in 0..2 * SAMPLES {
        fs::remove_file(&saved)?;
        #[cfg(unix)]
        fs::File::open(&folder)?.sync_all()?;
        let started = Instant::now();
        match turn % 2 {
            0 => write_and_sync(&saved, &on_host)?,
            _ => checkpoint::save(&saved, &tensors, None, &pool, &stream)?,
        }
        rates[turn % 2].push(bytes as f64 / 1e9 / started.elapsed().as_secs_f64());
    }
    for (name, rates) in ["from_host", "pinpool"].into_iter().zip(rates) {
        row(&format!("checkpoint/save/{name}"), "GB/s", rates);
    }
    Ok(())
}
