//! Sub-ranges of a device lease, and all that a lease and its views have in common.

use std::{marker::PhantomData, ops::RangeBounds};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop};

use super::claim::Claim;
use crate::base::error::{Error, Result};
use crate::cuda::{flight, order::Access};

/// Elements of a claim, of a type that the holder knows.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) claim: &'a Claim,
    pub(super) address: u64,
    pub(super) len: usize,
}

impl<'a> Span<'a> {
    pub(super) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Span<'a>> {
        let range = flight::resolve(range, self.len)?;
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Ok(Span { address, len: range.len(), ..self })
    }

    fn cast<T, U>(self) -> Result<Span<'a>> {
        let (bytes, size, align) = (self.len * size_of::<T>(), size_of::<U>(), align_of::<U>());
        if bytes.is_multiple_of(size) && self.address.is_multiple_of(align as u64) {
            return Ok(Span { len: bytes.checked_div(size).unwrap_or(0), ..self });
        }
        Err(Error::invalid(format!(
            "{bytes} bytes at {:#x} cannot be viewed as `{}`, whose size is {size} and alignment {align}",
            self.address,
            std::any::type_name::<U>(),
        )))
    }
}

/// A range of a [`DeviceLease`](crate::DeviceLease), for reading. Its uses are the lease's.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (device, stream) = (pinpool::DevicePool::new(&ctx)?, ctx.new_stream()?);
/// let lease = device.lease_from_slice(&[1_u32, 2, 3, 4], &stream)?;
/// assert_eq!(lease.slice(1..3)?.to_vec(&stream)?, [2, 3]);
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct DeviceView<'a, T: Pod>(pub(super) Span<'a>, pub(super) PhantomData<fn() -> T>);

/// A range of a [`DeviceLease`](crate::DeviceLease), for writing. Its uses are the lease's, so
/// writes to two ranges on two streams run one after the other.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (device, stream) = (pinpool::DevicePool::new(&ctx)?, ctx.new_stream()?);
/// let mut lease = device.lease_from_slice(&[1_u8; 4], &stream)?;
/// lease.slice_mut(2..)?.fill_bytes(0, &stream)?;
/// assert_eq!(lease.to_vec(&stream)?, [1, 1, 0, 0]);
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct DeviceViewMut<'a, T: Pod>(pub(super) Span<'a>, pub(super) PhantomData<fn() -> T>);

impl<'a, T: Pod> DeviceView<'a, T> {
    /// Views the same bytes as another type, if their length and alignment suit it.
    pub fn cast<U: Pod>(self) -> Result<DeviceView<'a, U>> {
        Ok(DeviceView(self.0.cast::<T, U>()?, PhantomData))
    }

    /// Begins a use that may write, for a caller that has the lease to itself.
    pub(crate) fn guard_as_writer(self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        self.0.claim.guard(stream, Access::Write)
    }

    fn span(&self) -> Span<'a> {
        self.0
    }
}

impl<'a, T: Pod> DeviceViewMut<'a, T> {
    /// Views the same bytes as another type, if their length and alignment suit it.
    pub fn cast<U: Pod>(self) -> Result<DeviceViewMut<'a, U>> {
        Ok(DeviceViewMut(self.0.cast::<T, U>()?, PhantomData))
    }

    /// Divides the view in two, before element `mid`.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self)> {
        let (front, back) = (self.0.slice::<T>(..mid)?, self.0.slice::<T>(mid..)?);
        Ok((DeviceViewMut(front, PhantomData), DeviceViewMut(back, PhantomData)))
    }

    fn span(&self) -> Span<'_> {
        self.0
    }

    fn span_mut(&mut self) -> Span<'_> {
        self.0
    }
}

/// The methods and traits of anything with `span`. `$view` is the lifetime of its sub-views.
macro_rules! readable {
    ($name:ident $(<$a:lifetime>)?, $view:lifetime) => {
        const _: () = {
            use std::{fmt, marker::PhantomData, ops::RangeBounds, sync::Arc};

            use cudarc::driver::{CudaStream, DevicePtr, DeviceSlice, SyncOnDrop};
            use $crate::pools::device::{KernelArg, view::DeviceView};
            use $crate::cuda::{order::Access, flight::direct};

            impl<$($a,)? T: Pod> $name<$($a,)? T> {
                /// The number of elements.
                pub fn len(&self) -> usize {
                    self.span().len
                }

                /// Whether there are no elements.
                pub fn is_empty(&self) -> bool {
                    self.len() == 0
                }

                /// Views a range of the elements, if it is within them.
                pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<$view, T>> {
                    Ok(DeviceView(self.span().slice::<T>(range)?, PhantomData))
                }

                /// An argument for kernels that only read, and are launched on `stream`.
                pub fn read_on<'s>(&'s self, stream: &'s CudaStream) -> Result<KernelArg<'s>> {
                    KernelArg::new(self.span(), stream, Access::Read)
                }

                /// Copies the elements to a `Vec`. It blocks until the copy has ended.
                pub fn to_vec(&self, stream: &Arc<CudaStream>) -> Result<Vec<T>> {
                    let mut values = Vec::new();
                    values.try_reserve_exact(self.len()).map_err(|error| {
                        Error::out_of_memory("allocating a Vec", self.num_bytes(), error)
                    })?;
                    values.resize(self.len(), T::zeroed());
                    direct::download(self, &mut values, stream)?;
                    Ok(values)
                }
            }

            impl<$($a,)? T: Pod> DeviceSlice<T> for $name<$($a,)? T> {
                fn len(&self) -> usize {
                    self.span().len
                }

                fn stream(&self) -> &Arc<CudaStream> {
                    &self.span().claim.stream
                }
            }

            impl<$($a,)? T: Pod> DevicePtr<T> for $name<$($a,)? T> {
                fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                    let span = self.span();
                    (span.address, span.claim.guard(stream, Access::Read))
                }
            }

            impl<$($a,)? T: Pod> fmt::Debug for $name<$($a,)? T> {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    let address = format_args!("{:#x}", self.span().address);
                    let mut f = f.debug_struct(stringify!($name));
                    f.field("address", &address).field("len", &self.len()).finish()
                }
            }
        };
    };
}

/// The methods and traits of anything with `span_mut`.
macro_rules! writable {
    ($name:ident $(<$a:lifetime>)?) => {
        const _: () = {
            use std::{marker::PhantomData, ops::RangeBounds, sync::Arc};

            use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
            use $crate::pools::device::{KernelArg, view::DeviceViewMut};
            use $crate::cuda::{order::Access, flight::direct};

            impl<$($a,)? T: Pod> $name<$($a,)? T> {
                /// Views a range of the elements for writing, if it is within them.
                pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
                    Ok(DeviceViewMut(self.span_mut().slice::<T>(range)?, PhantomData))
                }

                /// An argument for kernels that write, and are launched on `stream`.
                pub fn write_on<'s>(&'s mut self, stream: &'s CudaStream) -> Result<KernelArg<'s>> {
                    KernelArg::new(self.span_mut(), stream, Access::Write)
                }

                /// Queues setting every byte to `byte`.
                ///
                /// # Errors
                ///
                /// [`WrongContext`](crate::Error::WrongContext) or
                /// [`Capturing`](crate::Error::Capturing), before anything is queued. In a graph
                /// capture, use cudarc's `memset_zeros` or a kernel.
                pub fn fill_bytes(&mut self, byte: u8, stream: &Arc<CudaStream>) -> Result<()> {
                    direct::fill(self, byte, stream)
                }

                /// Queues a copy of all of `src`, on the same device, to the start of this.
                ///
                /// # Errors
                ///
                /// [`TooShort`](crate::Error::TooShort), [`WrongContext`](crate::Error::WrongContext)
                /// or [`Capturing`](crate::Error::Capturing), before anything is queued. In a graph
                /// capture, use cudarc's `memcpy_dtod`.
                pub fn copy_from<D: DevicePtr<T>>(&mut self, src: &D, stream: &Arc<CudaStream>) -> Result<()> {
                    if let Some(reading) = direct::on_device(src, self, stream)? {
                        self.span().claim.owner().keep(reading);
                    }
                    Ok(())
                }
            }

            impl<$($a,)? T: Pod> DevicePtrMut<T> for $name<$($a,)? T> {
                fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                    let span = self.span_mut();
                    (span.address, span.claim.guard(stream, Access::Write))
                }
            }
        };
    };
}

pub(super) use {readable, writable};

readable!(DeviceView<'a>, 'a);
readable!(DeviceViewMut<'a>, '_);
writable!(DeviceViewMut<'a>);
