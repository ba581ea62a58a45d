//! These definitions against cudarc's, which are generated from `cuda.h`.

use std::mem::offset_of;

use cudarc::driver::sys::*;

use super::*;

macro_rules! assert_same_layout {
    ($ours:ty, $theirs:ty, { $($($our:ident).+: $their:ident),* }) => {
        assert_eq!(std::alloc::Layout::new::<$ours>(), std::alloc::Layout::new::<$theirs>());
        $(assert_eq!(offset_of!($ours, $($our).+), offset_of!($theirs, $their), stringify!($their));)*
    };
}

#[test]
fn structs_are_laid_out_as_the_drivers_are() {
    assert_same_layout!(Memcpy2D, CUDA_MEMCPY2D, {
        from.x: srcXInBytes, from.y: srcY, from.memory_type: srcMemoryType, from.host: srcHost,
        from.device: srcDevice, from.array: srcArray, from.pitch: srcPitch,
        to.x: dstXInBytes, to.y: dstY, to.memory_type: dstMemoryType, to.host: dstHost,
        to.device: dstDevice, to.array: dstArray, to.pitch: dstPitch,
        width: WidthInBytes, rows: Height
    });
    assert_same_layout!(Location, CUmemLocation, { kind: type_ });
    assert_same_layout!(Access, CUmemAccessDesc, { location: location, flags: flags });
    assert_same_layout!(AllocationProperties, CUmemAllocationProp, {
        allocation_type: type_, handle_types: requestedHandleTypes, location: location,
        security: win32HandleMetaData, tail: allocFlags
    });
    assert_same_layout!(PoolProperties, CUmemPoolProps, {
        allocation_type: allocType, handle_types: handleTypes, location: location,
        security: win32SecurityAttributes
    });
}

macro_rules! assert_same_values {
    ($($ours:expr => $theirs:expr,)*) => {
        $(assert_eq!($ours, $theirs as u32, stringify!($theirs));)*
    };
}

#[test]
fn constants_have_the_drivers_values() {
    assert_same_values! {
        SUCCESS => CUresult::CUDA_SUCCESS,
        Fault::INVALID_VALUE => CUresult::CUDA_ERROR_INVALID_VALUE,
        Fault::OUT_OF_MEMORY => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Fault::STUB_LIBRARY => CUresult::CUDA_ERROR_STUB_LIBRARY,
        Fault::NO_DEVICE => CUresult::CUDA_ERROR_NO_DEVICE,
        Fault::OPERATING_SYSTEM => CUresult::CUDA_ERROR_OPERATING_SYSTEM,
        Fault::NOT_READY => CUresult::CUDA_ERROR_NOT_READY,
        Fault::ALREADY_REGISTERED => CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
        Fault::NOT_PERMITTED => CUresult::CUDA_ERROR_NOT_PERMITTED,
        Fault::NOT_SUPPORTED => CUresult::CUDA_ERROR_NOT_SUPPORTED,
        Fault::CAPTURE_IMPLICIT => CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
        STREAM_NON_BLOCKING => CUstream_flags::CU_STREAM_NON_BLOCKING,
        CAPTURE_STATUS_NONE => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        CAPTURE_STATUS_ACTIVE => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
        CAPTURE_STATUS_INVALIDATED => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        CAPTURE_MODE_THREAD_LOCAL => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CAPTURE_MODE_RELAXED => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        EVENT_DISABLE_TIMING => CUevent_flags::CU_EVENT_DISABLE_TIMING,
        EVENT_WAIT_DEFAULT => CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
        MEM_ATTACH_GLOBAL => CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL,
        MEMORY_TYPE_HOST => CUmemorytype::CU_MEMORYTYPE_HOST,
        MEMORY_TYPE_DEVICE => CUmemorytype::CU_MEMORYTYPE_DEVICE,
        MEMORY_TYPE_UNIFIED => CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        POINTER_MEMORY_TYPE => CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        POINTER_DEVICE_POINTER => CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        POINTER_IS_MANAGED => CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        POINTER_DEVICE_ORDINAL => CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        GRANULARITY_MINIMUM => CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        ACCESS_READ_WRITE => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        ALLOCATION_TYPE_PINNED => CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        LOCATION_DEVICE => CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
    }
}
