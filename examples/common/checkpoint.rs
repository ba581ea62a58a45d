//! A safetensors file on the GPU: one device lease, with a view for each tensor.

use std::{fs::File, sync::Arc};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use memmap2::Mmap;
use pinpool::{DeviceLease, DevicePool, MIB, Pool, cudarc::driver::CudaStream};
use safetensors::{SafeTensors, tensor::Metadata};

/// The progress bar moves this often. Each step drains the link, so they are few.
const STEP: usize = 1024 * MIB;

pub struct Checkpoint {
    #[allow(dead_code, reason = "the benchmark shares this file, and names no tensor")]
    pub header: Metadata,
    /// The whole file, of which only the header has been touched.
    pub map: Mmap,
    /// Where the tensors start. Their offsets in the header count from here.
    pub start: usize,
}

impl Checkpoint {
    pub fn read_header(file: &File) -> Result<Checkpoint> {
        // SAFETY: as for any reader of checkpoints, nothing may change the file meanwhile.
        let map = unsafe { Mmap::map(file)? };
        let (len, header) = SafeTensors::read_metadata(&map)
            .context("it is truncated, or not a safetensors file")?;
        Ok(Checkpoint { header, map, start: 8 + len })
    }

    /// Tensors lie back to back, so they cross as one range, however many and small they are.
    pub fn upload(
        &self,
        file: &File,
        (pool, device): (&Pool, &DevicePool),
        stream: &Arc<CudaStream>,
        progress: &ProgressBar,
    ) -> Result<DeviceLease<u8>> {
        let len = self.map.len() - self.start;
        let mut tensors = device.lease::<u8>(len, stream)?;
        for from in (0..len).step_by(STEP) {
            let to = len.min(from + STEP);
            let bytes = (self.start + from) as u64..(self.start + to) as u64;
            pool.upload_file(file, bytes, &mut tensors.slice_mut(from..to)?, stream)?;
            progress.set_position(to as u64);
        }
        Ok(tensors)
    }
}
