//! Letting cudarc's own copies take our host buffers.

/// Implements cudarc's `HostSlice` for a buffer of `T` that derefs to a slice. For one that is `read_only`,
/// give the compiler's message to a program that would write it.
macro_rules! host_slice {
    ($buffer:ty) => {
        host_slice!(
            /// The stream is synchronised when cudarc's copy returns, so the memory is safe to use at once.
            $buffer,
            |buffer, stream| (buffer, ::cudarc::driver::SyncOnDrop::sync_stream(stream))
        );
    };
    ($buffer:ty, read_only: $message:literal) => {
        host_slice!(
            /// For cudarc's copies to the device. The stream is synchronised when the copy returns.
            ///
            /// The trait also lets `memcpy_dtoh` write, which this type forbids. A program that tries,
            /// or that makes a `dyn HostSlice` of this, does not build. `cargo check` does not see that.
            $buffer,
            |_buffer, _stream| {
                // No type is that large. Naming `T` puts off the failure until a program uses this method.
                const { assert!(size_of::<T>() == usize::MAX, $message) };
                unreachable!("no program that calls this can be built")
            }
        );
    };
    ($(#[$doc:meta])+ $buffer:ty, |$this:ident, $stream:ident| $for_writing:expr) => {
        $(#[$doc])+
        impl<T: ::bytemuck::Pod> ::cudarc::driver::HostSlice<T> for $buffer {
            fn len(&self) -> usize {
                <[T]>::len(self)
            }

            unsafe fn stream_synced_slice<'a>(
                &'a self,
                stream: &'a ::cudarc::driver::CudaStream,
            ) -> (&'a [T], ::cudarc::driver::SyncOnDrop<'a>) {
                (self, ::cudarc::driver::SyncOnDrop::sync_stream(stream))
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                $stream: &'a ::cudarc::driver::CudaStream,
            ) -> (&'a mut [T], ::cudarc::driver::SyncOnDrop<'a>) {
                let $this = self;
                $for_writing
            }
        }
    };
}

pub(crate) use host_slice;
