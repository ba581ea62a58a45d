//! The copy methods, for the `impl` block of each buffer type. They are inherent methods so that
//! users need import no trait.

/// The methods of a buffer of `T` that the GPU may read.
macro_rules! upload_methods {
    () => {
        /// Queues a copy of the whole buffer to the start of `dst`.
        ///
        /// Later work on `stream` follows the copy, and `dst` cannot be freed under it.
        ///
        /// # Errors
        ///
        /// [`TooShort`](crate::Error::TooShort), [`WrongContext`](crate::Error::WrongContext) or
        /// [`Capturing`](crate::Error::Capturing), before anything is queued. The buffer is then
        /// [in the error](crate::Error::take_buffer).
        #[inline]
        pub fn upload<D: cudarc::driver::DevicePtrMut<T>>(
            self,
            dst: &mut D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            self.upload_range(.., dst, stream)
        }

        /// As [`upload`](Self::upload), for a range of this buffer's elements.
        #[inline]
        pub fn upload_range<D: cudarc::driver::DevicePtrMut<T>>(
            self,
            range: impl std::ops::RangeBounds<usize>,
            dst: &mut D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::range(self, range, dst, stream)
        }

        /// As [`upload`](Self::upload), for many ranges in any of the device buffers `dsts`, all
        /// in one flight. Every range is checked before the first is queued, and an error
        /// names the range at fault by its index.
        ///
        /// Neighbours are merged, and many short ranges move in one launch of a
        /// [kernel](crate::Builder::copy_kernel). That is fastest where their addresses and lengths
        /// are multiples of 16 bytes. If any two write the same element, all are copied one by one,
        /// so the later one wins.
        pub fn upload_ranges<'a, D: cudarc::driver::DevicePtrMut<T> + 'a>(
            self,
            ranges: &[$crate::cuda::flight::CopyRange],
            dsts: impl IntoIterator<Item = &'a mut D>,
            stream: &'a std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::ranges(self, ranges, dsts.into_iter().collect(), stream)
        }

        /// As [`upload`](Self::upload), for a rectangle.
        pub fn upload_pitched<D: cudarc::driver::DevicePtrMut<T>>(
            self,
            shape: $crate::cuda::flight::Pitched,
            dst: &mut D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::pitched(self, dst, stream, |_| Ok(shape))
        }

        /// Lends the buffer's address to work that `work` queues on `stream`: a kernel that uses
        /// it in place, or a call into NCCL or TensorRT.
        ///
        /// If `work` fails or panics, the buffer is still kept until the stream has passed
        /// whatever was queued.
        ///
        /// # Safety
        ///
        /// - Every use of the addresses has ended, or is ordered before the end of `stream`, by
        ///   the time `work` returns. No captured graph keeps them.
        /// - The work stays within the buffer, and does not write to a shared or read-only one.
        pub unsafe fn lend(
            self,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
            work: impl FnOnce($crate::cuda::flight::Loan<T>) -> $crate::cuda::flight::WorkResult,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::lend(self, stream, work)
        }
    };
}

/// The methods of a buffer of `T` that the GPU may write.
macro_rules! download_methods {
    () => {
        /// Queues a copy that fills the whole buffer from the start of `src`.
        ///
        /// If `src` is a `CudaSlice` of another stream, that stream is made to wait for the copy,
        /// since nothing else stops it from freeing the slice. A
        /// [`DeviceLease`](crate::DeviceLease) needs no such wait.
        ///
        /// # Errors
        ///
        /// As for [`upload`](Self::upload).
        #[inline]
        pub fn download<D: cudarc::driver::DevicePtr<T>>(
            self,
            src: &D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            self.download_range(.., src, stream)
        }

        /// As [`download`](Self::download), for a range of this buffer's elements.
        #[inline]
        pub fn download_range<D: cudarc::driver::DevicePtr<T>>(
            self,
            range: impl std::ops::RangeBounds<usize>,
            src: &D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::range(self, range, src, stream)
        }

        /// As [`download`](Self::download), for many ranges in any of the device buffers `srcs`,
        /// all in one flight. Every range is checked before the first is queued, and an error
        /// names the range at fault by its index. They move as in
        /// [`upload_ranges`](Self::upload_ranges).
        pub fn download_ranges<'a, D: cudarc::driver::DevicePtr<T> + 'a>(
            self,
            ranges: &[$crate::cuda::flight::CopyRange],
            srcs: impl IntoIterator<Item = &'a D>,
            stream: &'a std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::ranges(self, ranges, srcs.into_iter().collect(), stream)
        }

        /// As [`download`](Self::download), for a rectangle.
        pub fn download_pitched<D: cudarc::driver::DevicePtr<T>>(
            self,
            shape: $crate::cuda::flight::Pitched,
            src: &D,
            stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        ) -> $crate::base::error::Result<$crate::cuda::flight::InFlight<Self>> {
            $crate::cuda::flight::copies::pitched(self, src, stream, |_| Ok(shape))
        }
    };
}

pub(crate) use {download_methods, upload_methods};
