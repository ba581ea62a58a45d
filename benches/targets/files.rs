//! Cached files to the GPU: the two examples' own code, and a hand-written loader.

use std::{fs::File, path::Path, thread};

use anyhow::Result;
use indicatif::ProgressBar;
use pinpool::{
    DevicePool, GIB, KIB, MIB, Pool,
    cudarc::driver::{CudaSlice, CudaStream, PinnedHostSlice},
};
use safetensors::{Dtype, tensor::TensorView};

use crate::{
    Gpu,
    checkpoint::Checkpoint,
    loader::{Loader, batches},
    records::Records,
    report::{Per, race, row},
};

const RECORD: usize = 147 * KIB;
const BATCH: usize = 256;

/// A worker of the hand-written loader: a stream, and a ring of two pinned buffers. Each has an
/// event, which cudarc records after a copy and waits for before it lends the bytes again.
struct Ring {
    stream: std::sync::Arc<CudaStream>,
    buffers: [PinnedHostSlice<u8>; 2],
    slice: CudaSlice<u8>,
}

fn by_hand(rings: &mut [Ring], records: &Records, order: &[usize]) -> Result<()> {
    let next = batches(order, BATCH);
    let work = |Ring { stream, buffers, slice }: &mut Ring| {
        for (turn, indices) in std::iter::from_fn(&next).enumerate() {
            records.read(indices, buffers[turn % 2].as_mut_slice()?)?;
            stream.memcpy_htod(&buffers[turn % 2], slice)?;
        }
        anyhow::Ok(stream.synchronize()?)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = rings.iter_mut().map(|ring| scope.spawn(|| work(ring))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

pub fn loader(gpu: &Gpu) -> Result<()> {
    let (file, workers) =
        (tempfile::NamedTempFile::new()?, thread::available_parallelism()?.get().min(16));
    Records::write_sample(file.as_file(), (4 * GIB / RECORD).next_multiple_of(BATCH), RECORD)?;
    let records = Records::open(file.path())?;
    let ring = |_| {
        // SAFETY: every batch is whole, so each byte is written before it is copied.
        let (stream, pin) =
            (gpu.new_stream()?, || unsafe { gpu.alloc_pinned_with_flags(BATCH * RECORD, 0) });
        anyhow::Ok(Ring {
            buffers: [pin()?, pin()?],
            slice: stream.alloc_zeros(BATCH * RECORD)?,
            stream,
        })
    };
    let mut rings = (0..workers).map(ring).collect::<Result<Vec<_>>>()?;
    let (mut loader, order, bar) = (
        Loader::new(&records, BATCH, workers, Some(gpu))?,
        records.shuffled(1),
        ProgressBar::hidden(),
    );
    loader.epoch(&order, true, &bar)?;
    let warm = loader.pool.stats().pin_calls;
    race(
        "loader",
        Per::Bytes(records.count * RECORD),
        &mut [
            ("by_hand", &mut || by_hand(&mut rings, &records, &order)),
            ("pinpool", &mut || loader.epoch(&order, false, &bar)),
        ],
    )?;
    row("loader/pin_calls", "calls", [(loader.pool.stats().pin_calls - warm) as f64]);
    Ok(())
}

pub fn checkpoint(gpu: &Gpu, path: Option<&Path>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let sample = folder.path().join("sample.safetensors");
    if path.is_none() {
        let mut bytes = vec![0; 32 * MIB];
        fastrand::fill(&mut bytes);
        let tensor = TensorView::new(Dtype::U8, vec![bytes.len()], &bytes)?;
        safetensors::serialize_to_file(
            (0..64).map(|index| (format!("w{index}"), &tensor)),
            None,
            &sample,
        )?;
    }
    let path = path.unwrap_or(&sample);
    let (pool, device, stream) =
        (Pool::builder().limit(256 * MIB).build(gpu)?, DevicePool::new(gpu)?, gpu.new_stream()?);
    let mut load = || {
        let file = File::open(path)?;
        Checkpoint::read_header(&file)?
            .upload(&file, (&pool, &device), &stream, &ProgressBar::hidden())
            .map(drop)
    };
    race("checkpoint", Per::Bytes(path.metadata()?.len() as usize), &mut [("pinpool", &mut load)])
}
