//! Workers that read batches straight into leases, while their earlier batches upload.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use pinpool::{
    KIB, Pool,
    cudarc::driver::{CudaContext, CudaSlice, CudaStream},
};

use super::records::Records;

pub struct Loader<'a> {
    records: &'a Records,
    batch: usize,
    pub pool: Pool,
    /// Where each worker's batches go. With no GPU they go nowhere.
    workers: Vec<Option<Target>>,
}

struct Target {
    stream: Arc<CudaStream>,
    slice: CudaSlice<u8>,
}

/// Hands out the batches of an epoch to any number of threads.
pub fn batches<'a>(order: &'a [usize], batch: usize) -> impl Fn() -> Option<&'a [usize]> + Sync {
    let next = AtomicUsize::new(0);
    move || order.chunks(batch).nth(next.fetch_add(1, Relaxed))
}

impl<'a> Loader<'a> {
    pub fn new(
        records: &'a Records,
        batch: usize,
        workers: usize,
        gpu: Option<&Arc<CudaContext>>,
    ) -> Result<Self> {
        let (batch, workers) =
            (batch.min(records.count), workers.min(records.count.div_ceil(batch)));
        let bytes = batch * records.size;
        // Two batches a worker, one being read and one on its way, with room for rounding. All of
        // it is pinned now, so that nothing stalls later.
        let memory = 2 * workers * (bytes + bytes / 16 + 4 * KIB);
        let builder = Pool::builder().limit(memory).reserve(memory);
        let target = |context: &Arc<CudaContext>| {
            let stream = context.new_stream()?;
            anyhow::Ok(Target { slice: stream.alloc_zeros(bytes)?, stream })
        };
        let workers = (0..workers).map(|_| gpu.map(target).transpose()).collect::<Result<_>>()?;
        let pool = match gpu {
            Some(context) => builder.build(context)?,
            None => builder.build_unpinned()?,
        };
        Ok(Loader { records, batch, pool, workers })
    }

    /// Loads the records in this order. With `check`, every batch is also read back and compared
    /// with the file.
    pub fn epoch(&mut self, order: &[usize], check: bool, progress: &ProgressBar) -> Result<()> {
        let (records, pool, next) = (self.records, &self.pool, batches(order, self.batch));
        let full = self.batch * records.size;
        let work = |target: &mut Option<Target>| {
            while let Some(indices) = next() {
                let mut buffer = pool.lease::<u8>(full)?;
                buffer.truncate(indices.len() * records.size);
                records.read(indices, &mut buffer)?;
                let len = buffer.len();
                match target {
                    Some(Target { stream, slice }) => {
                        // Dropping the copy does not wait. The lease goes back when it ends.
                        drop(buffer.upload(slice, stream)?);
                        if check {
                            let back =
                                pool.lease::<u8>(full)?.download_range(..len, slice, stream)?;
                            compare(records, indices, &back.wait()?)?;
                        }
                    }
                    None if check => compare(records, indices, &buffer)?,
                    None => {}
                }
                progress.inc(len as u64);
            }
            Ok(target.as_ref().map_or(Ok(()), |target| target.stream.synchronize())?)
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                self.workers.iter_mut().map(|target| scope.spawn(|| work(target))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked"))
        })
    }
}

fn compare(records: &Records, indices: &[usize], batch: &[u8]) -> Result<()> {
    let mut expected = vec![0; records.size];
    for (&index, record) in indices.iter().zip(batch.chunks(records.size)) {
        records.read(&[index], &mut expected)?;
        ensure!(record == expected, "record {index} arrived with other bytes than the file has");
    }
    Ok(())
}
