//! Leases from and as `ndarray` arrays.

use bytemuck::Pod;
use ndarray::{ArrayView, ArrayViewMut, AsArray, Dimension, IntoDimension};

use super::{Lease, Pool};
use crate::base::error::{Error, Result};

impl Pool {
    /// As [`lease`](Self::lease), with a copy of an array of any layout, in row-major order.
    pub fn lease_from_array<'a, T: Pod, D: Dimension>(
        &self,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Lease<T>> {
        let array: ArrayView<'a, T, D> = array.into();
        let mut lease = self.lease(array.len())?;
        lease.as_array_mut(array.raw_dim())?.assign(&array);
        Ok(lease)
    }
}

impl<T: Pod> Lease<T> {
    /// Views the lease as a row-major array, whose shape must account for every element.
    pub fn as_array<S: IntoDimension>(&self, shape: S) -> Result<ArrayView<'_, T, S::Dim>> {
        let shape = fitting(shape, self.len())?;
        ArrayView::from_shape(shape, self).map_err(|error| Error::invalid(error.to_string()))
    }

    /// As [`as_array`](Self::as_array), for writing.
    pub fn as_array_mut<S: IntoDimension>(
        &mut self,
        shape: S,
    ) -> Result<ArrayViewMut<'_, T, S::Dim>> {
        let shape = fitting(shape, self.len())?;
        ArrayViewMut::from_shape(shape, self).map_err(|error| Error::invalid(error.to_string()))
    }
}

/// ndarray would accept a shape that leaves elements over.
fn fitting<S: IntoDimension>(shape: S, len: usize) -> Result<S::Dim> {
    let shape = shape.into_dimension();
    match shape.size_checked() == Some(len) {
        true => Ok(shape),
        false => Err(Error::invalid(format!(
            "the shape {shape:?} does not have the lease's {len} elements"
        ))),
    }
}
