//! Downloading many device buffers into one lease.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr};

use crate::base::error::{Error, Result};
use crate::cuda::{
    Direction, Rows,
    flight::{self, InFlight},
};
use crate::pools::host::{Lease, Pool};

impl Pool {
    /// Starts filling one lease with `head`, and then with each buffer in turn.
    pub(crate) fn download_joined<D: DevicePtr<u8>>(
        &self,
        head: &[u8],
        buffers: &[&D],
        stream: &Arc<CudaStream>,
    ) -> Result<InFlight<Lease<u8>>> {
        let total = buffers.iter().fold(head.len(), |sum, buffer| sum.saturating_add(buffer.len()));
        let (mut lease, mut end) = (self.lease::<u8>(total)?, head.len());
        lease[..end].copy_from_slice(head);
        let flight = flight::launch(lease, stream, |launch| {
            buffers.iter().filter(|buffer| !buffer.is_empty()).try_for_each(|&buffer| {
                let (at, len) = (end, buffer.len());
                end = end.saturating_add(len);
                Error::check_len("lease", total, end)?;
                let rows = Rows::one(launch.extent().0 + at, launch.submission.read(buffer)?, len);
                // SAFETY: the rows end within the lease, and are the whole of a buffer that the
                // submission has taken.
                unsafe { launch.copy(Direction::Down, rows) }
            })
        });
        flight.map_err(Error::without_buffer)
    }
}
