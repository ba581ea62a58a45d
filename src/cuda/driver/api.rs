//! Loading the driver, and the table of its functions.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    sync::OnceLock,
};

use libloading::Library;

use super::sys::*;
use crate::base::{
    error::{Error, Result},
    os::fork::Process,
};

/// In the order that cudarc tries them, so that both find the same library.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvcuda.dll"]
} else if cfg!(target_os = "macos") {
    &["libcuda.dylib"]
} else {
    &["libcuda.so", "libcuda.so.1"]
};

#[cfg(all(test, any(target_os = "linux", windows)))]
#[path = "../../../tests/sim-cuda/path.rs"]
mod stand_in;

struct Driver {
    library: Library,
    table: Table,
    process: Process,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Fails in a forked child of a process that had loaded the driver.
#[inline]
pub(crate) fn check_process() -> Result<()> {
    DRIVER.get().map_or(Ok(()), |driver| driver.process.check())
}

/// Loads the driver, and checks that it has these symbols.
pub(super) fn require(symbols: &[&str]) -> Result<()> {
    let driver = load().map_err(|reason| Error::NoDriver { reason })?;
    // SAFETY: the symbol is only looked up, never used.
    let missing = |&&name: &&&str| unsafe { driver.library.get::<*const c_void>(name).is_err() };
    match symbols.iter().find(missing) {
        Some(name) => Err(Error::NoDriver { reason: format!("{} has no {name}", NAMES[0]) }),
        None => Ok(()),
    }
}

#[cold]
fn load() -> Result<&'static Driver, String> {
    if let Some(driver) = DRIVER.get() {
        return Ok(driver);
    }
    // Unit tests use the stand-in, even where there is a GPU. Once loaded, it has the driver's name.
    #[cfg(all(test, any(target_os = "linux", windows)))]
    // SAFETY: the stand-in has no initialisers.
    let _stand_in = unsafe { Library::new(stand_in::path()) };
    // SAFETY: loading NVIDIA's library runs only its own initialisers, as it does for cudarc.
    let open = |name: &&str| unsafe { Library::new(*name).ok() };
    let library = (NAMES.iter().find_map(already_loaded).or_else(|| NAMES.iter().find_map(open)))
        .ok_or_else(|| format!("cannot load {}", NAMES.join(" or ")))?;
    let table = Table::new(&library);
    Ok(DRIVER.get_or_init(|| Driver { library, table, process: Process::current() }))
}

/// A program linked against the driver must use that copy, even if a stub is first on the path.
#[cfg(unix)]
fn already_loaded(name: &&str) -> Option<Library> {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: with `RTLD_NOLOAD`, nothing is loaded and no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some(*name), flags).ok().map(Library::from) }
}

#[cfg(not(unix))]
fn already_loaded(_: &&str) -> Option<Library> {
    None
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Table {
            $($name: Option<unsafe extern "system" fn($($type),*) -> u32>,)*
        }

        impl Table {
            fn new(library: &Library) -> Table {
                // SAFETY: each signature is the symbol's in `cuda.h`, and the library is never
                // unloaded once the table is in use.
                unsafe { Table { $($name: library.get(stringify!($name)).ok().map(|f| *f),)* } }
            }
        }

        $(
            /// # Safety
            ///
            /// As `cuda.h` says for this function.
            #[inline]
            pub(super) unsafe fn $name($($argument: $type),*) -> Result<(), Fault> {
                let driver = DRIVER.get().or_else(|| load().ok());
                let code = match driver.and_then(|driver| driver.table.$name) {
                    // SAFETY: the pointer has this signature, and its library stays loaded. The
                    // arguments meet `cuda.h`'s rules, which is this function's own contract.
                    Some(function) => unsafe { function($($argument),*) },
                    None => Fault::MISSING,
                };
                if code == SUCCESS { Ok(()) } else { Err(Fault { call: stringify!($name), code }) }
            }
        )*
    };
}

functions! {
    cuInit(flags: c_uint);
    cuGetErrorName(code: u32, name: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);

    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamGetId(stream: Handle, id: *mut u64);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);

    cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
    cuStreamGetCaptureInfo(stream: Handle, status: *mut c_uint, id: *mut u64);
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: *mut c_uint, id: *mut u64, graph: *mut Handle,
        nodes: *mut *const Handle, count: *mut usize
    );
    cuUserObjectCreate(
        object: *mut Handle, pointer: *const (), destroy: unsafe extern "system" fn(*const ()),
        references: c_uint, flags: c_uint
    );
    cuUserObjectRelease(object: Handle, references: c_uint);
    cuGraphRetainUserObject(graph: Handle, object: Handle, references: c_uint, flags: c_uint);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphExecDestroy(executable: Handle);

    cuLibraryLoadData(
        library: *mut Handle, code: *const c_void,
        jit_options: *mut c_void, jit_values: *mut c_void, jit_count: c_uint,
        options: *mut c_void, values: *mut c_void, count: c_uint
    );
    cuLibraryGetKernel(kernel: *mut Handle, library: Handle, name: *const c_char);
    cuKernelGetFunction(function: *mut Handle, kernel: Handle);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);

    cuMemAllocHost_v2(host: *mut usize, bytes: usize);
    cuMemFreeHost(host: usize);
    cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint);
    cuMemFree_v2(address: u64);
    cuMemHostRegister_v2(host: usize, bytes: usize, flags: c_uint);
    cuMemHostUnregister(host: usize);
    cuMemHostGetDevicePointer_v2(address: *mut u64, host: usize, flags: c_uint);
    cuPointerGetAttributes(count: c_uint, names: *mut c_uint, values: *mut Handle, address: u64);

    cuMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties);
    cuMemPoolDestroy(pool: Handle);
    cuMemPoolTrimTo(pool: Handle, keep: usize);
    cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle, stream: Handle);
    cuMemFreeAsync(address: u64, stream: Handle);

    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const AllocationProperties, kind: c_uint);
    cuMemAddressReserve(address: *mut u64, bytes: usize, align: usize, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, bytes: usize);
    cuMemCreate(handle: *mut u64, bytes: usize, properties: *const AllocationProperties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemMap(address: u64, bytes: usize, offset: usize, handle: u64, flags: u64);
    cuMemUnmap(address: u64, bytes: usize);
    cuMemSetAccess(address: u64, bytes: usize, access: *const Access, count: usize);

    cuMemcpyHtoDAsync_v2(device: u64, host: usize, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(host: usize, device: u64, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemcpy2DAsync_v2(copy: *const Memcpy2D, stream: Handle);
    cuMemsetD8Async(device: u64, byte: u8, bytes: usize, stream: Handle);
    cuMemPrefetchAsync(address: u64, bytes: usize, device: c_int, stream: Handle);
}
