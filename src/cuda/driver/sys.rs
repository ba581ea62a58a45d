//! The driver's types and constants, as `cuda.h` has them. It imports nothing of this crate's.

use std::ffi::c_void;

/// A context, stream, event or memory pool.
pub(super) type Handle = *mut c_void;

/// A failed driver call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) call: &'static str,
    pub(crate) code: u32,
}

impl Fault {
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(super) const STUB_LIBRARY: u32 = 34;
    pub(super) const NO_DEVICE: u32 = 100;
    /// What pinning gives where the system caps locked memory.
    pub(crate) const OPERATING_SYSTEM: u32 = 304;
    pub(super) const NOT_READY: u32 = 600;
    pub(crate) const ALREADY_REGISTERED: u32 = 712;
    pub(crate) const NOT_PERMITTED: u32 = 800;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
    pub(super) const CAPTURE_IMPLICIT: u32 = 906;
    /// Not one of the driver's codes: it has no such function.
    pub(super) const MISSING: u32 = u32::MAX;
    /// Not one of the driver's codes: this is a forked child, so the call was not made.
    pub(super) const FORKED: u32 = u32::MAX - 1;
}

pub(super) const SUCCESS: u32 = 0;

/// The handle of the per-thread default stream. Those of the legacy stream are lower.
pub(crate) const STREAM_PER_THREAD: usize = 2;
pub(super) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const CAPTURE_STATUS_NONE: u32 = 0;
pub(super) const CAPTURE_STATUS_ACTIVE: u32 = 1;
pub(super) const CAPTURE_STATUS_INVALIDATED: u32 = 2;
pub(super) const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
pub(super) const CAPTURE_MODE_RELAXED: u32 = 2;
pub(super) const EVENT_DISABLE_TIMING: u32 = 2;
pub(super) const EVENT_WAIT_DEFAULT: u32 = 0;

pub(super) const DEVICE_CPU: i32 = -1;
pub(super) const MEM_ATTACH_GLOBAL: u32 = 1;

pub(super) const MEMORY_TYPE_HOST: u32 = 1;
pub(super) const MEMORY_TYPE_DEVICE: u32 = 2;
pub(super) const MEMORY_TYPE_UNIFIED: u32 = 4;

pub(super) const POINTER_MEMORY_TYPE: u32 = 2;
pub(super) const POINTER_DEVICE_POINTER: u32 = 3;
pub(super) const POINTER_IS_MANAGED: u32 = 8;
pub(super) const POINTER_DEVICE_ORDINAL: u32 = 9;

pub(super) const GRANULARITY_MINIMUM: u32 = 0;
pub(super) const ACCESS_READ_WRITE: u32 = 3;
const ALLOCATION_TYPE_PINNED: u32 = 1;
const HANDLE_TYPE_NONE: u32 = 0;
const LOCATION_DEVICE: u32 = 1;
const LOCATION_HOST_NUMA: u32 = 3;

/// `CUDA_MEMCPY2D`, whose source and destination have the same fields.
#[repr(C)]
pub(super) struct Memcpy2D {
    pub(super) from: Side,
    pub(super) to: Side,
    pub(super) width: usize,
    pub(super) rows: usize,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

impl Side {
    pub(super) fn new(memory_type: u32, address: u64, pitch: usize) -> Side {
        // The driver reads the address from one of two fields, depending on the type.
        Side { memory_type, host: address as usize, device: address, pitch, ..Side::default() }
    }
}

/// `CUmemLocation`
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    pub(crate) fn device(device: i32) -> Location {
        Location { kind: LOCATION_DEVICE, id: device }
    }

    pub(crate) fn host(numa_node: u32) -> Location {
        Location { kind: LOCATION_HOST_NUMA, id: numa_node as i32 }
    }
}

/// The two structs that describe new memory differ only in their tail, where zero is the default.
#[repr(C)]
pub(super) struct Properties<const TAIL: usize> {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    security: usize,
    tail: [u8; TAIL],
}

/// `CUmemAllocationProp`
pub(super) type AllocationProperties = Properties<8>;
/// `CUmemPoolProps`
pub(super) type PoolProperties = Properties<64>;

impl<const TAIL: usize> Properties<TAIL> {
    pub(super) fn pinned(location: Location) -> Self {
        let (allocation_type, handle_types) = (ALLOCATION_TYPE_PINNED, HANDLE_TYPE_NONE);
        Properties { allocation_type, handle_types, location, security: 0, tail: [0; TAIL] }
    }
}

/// `CUmemAccessDesc`
#[repr(C)]
pub(super) struct Access {
    pub(super) location: Location,
    pub(super) flags: u32,
}

#[cfg(test)]
mod tests;
