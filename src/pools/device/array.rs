//! Device leases from `ndarray` arrays.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::CudaStream;
use ndarray::{ArrayView, AsArray, Dimension};

use super::{DeviceLease, DevicePool};
use crate::base::error::Result;

impl DevicePool {
    /// As [`lease_from_slice`](Self::lease_from_slice), for an array of any layout, in row-major
    /// order. To avoid blocking, [`upload`](Self::upload) a
    /// [`Pool::lease_from_array`](crate::Pool::lease_from_array).
    pub fn lease_from_array<'a, T: Pod, D: Dimension>(
        &self,
        array: impl AsArray<'a, T, D>,
        stream: &Arc<CudaStream>,
    ) -> Result<DeviceLease<T>> {
        let array: ArrayView<'a, T, D> = array.into();
        let mut lease = self.lease(array.len(), stream)?;
        let ordered = array.as_standard_layout();
        let values = ordered.as_slice().expect("the standard layout is contiguous");
        crate::cuda::flight::direct::upload(values, &mut lease, stream)?;
        Ok(lease)
    }
}
