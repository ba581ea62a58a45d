//! A stand-in for `libcuda.so`, so that real cudarc calls run on a machine without a GPU.
//!
//! It is stricter than the real driver. Work runs late, and newer streams run first. Fresh memory
//! is dirty. Handles are reused at once. Work that touches freed memory is reported, on standard
//! error and to [`sim_control`](control::sim_control), which can also count, fail or block any
//! call. It has two devices, and knows the pool's kernels and those of the examples.
//!
//! Any program can use it: put it on `LD_LIBRARY_PATH` under the name `libcuda.so`, or on Windows
//! on `PATH` as `nvcuda.dll`. There it pins only half of the machine's memory, as the real one does.
//! `SIM_CUDA_INIT=34` or `100` makes it act as the toolkit's stub, or as a driver with no device.

#![allow(non_snake_case)]

/// Exports driver calls. Each body gets the locked state, and returns `Result<(), u32>`.
macro_rules! export {
    ($(fn $name:ident($sim:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_mut, unused_variables, clippy::too_many_arguments)]
        unsafe extern "system" fn $name($($argument: $type),*) -> u32 {
            let call = |mut $sim: crate::state::Locked| -> crate::state::Result { $body };
            crate::control::enter(stringify!($name)).and_then(call).err().unwrap_or(0)
        }
    )*};
}

#[allow(dead_code, reason = "only the host makes tables")]
#[path = "../../../src/base/codec.rs"]
mod codec;
mod context;
mod control;
mod kernels;
mod memory;
mod state;
mod stream;
mod work;
