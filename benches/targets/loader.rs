//! A cached file of records to the GPU: the example's loader, and a hand-written ring.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use anyhow::Result;
use pinpool::{
    DevicePool, GIB, KIB, Loader, MIB, Pool,
    cudarc::driver::{CudaSlice, CudaStream, PinnedHostSlice, sys::CUevent_flags},
};

use crate::{
    Gpu,
    records::Records,
    report::{Per, SAMPLES, race, row},
};

const RECORD: usize = 147 * KIB;
const BATCH: usize = 256;

/// A worker of the hand-written loader: a stream, and a ring of two pinned buffers. Each has an
/// event, which cudarc records after a copy and waits for before it lends the bytes again.
struct Ring {
    stream: Arc<CudaStream>,
    buffers: [PinnedHostSlice<u8>; 2],
    slice: CudaSlice<u8>,
}

fn by_hand(rings: &mut [Ring], records: &Records, order: &[usize]) -> Result<()> {
    let taken = AtomicUsize::new(0);
    let next = || order.chunks(BATCH).nth(taken.fetch_add(1, Relaxed));
    let work = |Ring { stream, buffers, slice }: &mut Ring| {
        for (turn, indices) in std::iter::from_fn(next).enumerate() {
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

/// The share of the time between the first step's start and the last one's end that no step runs.
/// A step reads its batch and then writes 8 GiB, which takes four times as long as the batch's copy.
fn idle_share(
    loader: Loader,
    device: &DevicePool,
    stream: &Arc<CudaStream>,
    waits: bool,
) -> Result<f64> {
    let (mut state, mut steps) = (device.lease::<u8>(8 * GIB, stream)?, Vec::new());
    let now = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
    for batch in loader {
        let (batch, start) = (batch?, now()?);
        state.copy_from(&batch.device("records")?, stream)?;
        state.fill_bytes(0, stream)?;
        steps.push((start, now()?));
        if waits {
            stream.synchronize()?;
        }
    }
    let busy = steps.iter().map(|(start, end)| start.elapsed_ms(end)).sum::<Result<f32, _>>()?;
    Ok(100.0 * f64::from(1.0 - busy / steps[0].0.elapsed_ms(&steps[steps.len() - 1].1)?))
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let (file, workers) =
        (tempfile::NamedTempFile::new()?, thread::available_parallelism()?.get().min(16));
    Records::write_sample(file.as_file(), (4 * GIB / RECORD).next_multiple_of(BATCH), RECORD)?;
    let records = Arc::new(Records::open(file.path())?);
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
    // Two batches a worker are pinned beforehand, as for the ring.
    let memory = 2 * workers * (BATCH * RECORD).next_multiple_of(2 * MIB);
    let pool = Pool::builder().limit(memory).reserve(memory).build(gpu)?;
    let (device, compute) =
        (DevicePool::builder().reserve(2 * memory).build(gpu)?, gpu.new_stream()?);
    let builder = pool.loader().device(&device, &gpu.new_stream()?).workers(workers);
    let (mut input, order) = (device.lease::<u8>(BATCH * RECORD, &compute)?, records.shuffled(1));
    let mut in_order = || {
        for batch in records.epoch(&builder, 1, BATCH)? {
            input.copy_from(&batch?.device("records")?, &compute)?;
        }
        Ok(compute.synchronize()?)
    };
    race(
        "loader",
        Per::Bytes(records.count * RECORD),
        &mut [
            ("by_hand", &mut || by_hand(&mut rings, &records, &order)),
            ("pinpool", &mut in_order),
        ],
    )?;
    for (name, waits) in [("runs_ahead", false), ("waits_each_step", true)] {
        let sample = |_| idle_share(records.epoch(&builder, 1, BATCH)?, &device, &compute, waits);
        row(
            &format!("loader/gpu_idle/{name}"),
            "%",
            (0..SAMPLES).map(sample).collect::<Result<Vec<_>>>()?,
        );
    }
    Ok(())
}
