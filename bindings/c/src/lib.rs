//! pinpool for C and C++. The comments on what is exported become those of the header.

#![allow(
    clippy::missing_safety_doc,
    reason = "C has no `unsafe`, so each comment is the whole contract"
)]

mod settings;
mod status;

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr,
    time::Duration,
};

use pinpool::{DevicePool, Pool, RawBlocks, RawCopy};
use settings::{PinpoolSettings, PinpoolStats};
use status::{Failure, PinpoolStatus, invalid, report};

/// As a `device`: ordinary memory, with no CUDA at all.
pub const PINPOOL_UNPINNED: c_int = -1;
/// As a `timeout_ms`: wait for freed blocks whose work is ending, but never for another holder.
pub const PINPOOL_NO_WAIT: i64 = -1;

/// A pool of host memory or of device memory. Any thread may use it.
pub struct PinpoolPool(Kind);

enum Kind {
    Host(Pool),
    Device(DevicePool),
}

fn given<T>(pointer: Option<T>, name: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| invalid(format!("`{name}` is null")))
}

fn ordinal(device: c_int) -> Result<usize, Failure> {
    device.try_into().map_err(|_| invalid(format!("{device} is no device's number")))
}

/// Writes the result of `make` to `out`, or null if that fails.
unsafe fn output<T>(
    out: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<*mut T, Failure>,
) -> PinpoolStatus {
    report(|| {
        // SAFETY: the caller gives null or room for a pointer, which need not be set yet.
        let out = given(unsafe { out.cast::<MaybeUninit<*mut T>>().as_mut() }, name)?
            .write(ptr::null_mut());
        *out = make()?;
        Ok(())
    })
}

fn timeout(milliseconds: i64) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// Makes a pool of pinned host memory, which any device can use. It opens the primary context of
/// `device`, which may be `PINPOOL_UNPINNED`. `settings` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_create_host(
    device: c_int,
    settings: Option<&PinpoolSettings>,
    pool: *mut *mut PinpoolPool,
) -> PinpoolStatus {
    let make = || {
        let builder = settings.copied().unwrap_or_default().host()?;
        let built = match device {
            PINPOOL_UNPINNED => builder.build_unpinned()?,
            _ => builder.build(&RawBlocks::global().context(ordinal(device)?)?)?,
        };
        Ok(Box::into_raw(Box::new(PinpoolPool(Kind::Host(built)))))
    };
    // SAFETY: `pool` is null, or room for a pointer.
    unsafe { output(pool, "pool", make) }
}

/// Makes a pool of stream-ordered memory in the primary context of `device`. `settings` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_create_device(
    device: c_int,
    settings: Option<&PinpoolSettings>,
    pool: *mut *mut PinpoolPool,
) -> PinpoolStatus {
    let make = || {
        let built = settings
            .copied()
            .unwrap_or_default()
            .device()
            .build(&RawBlocks::global().context(ordinal(device)?)?)?;
        Ok(Box::into_raw(Box::new(PinpoolPool(Kind::Device(built)))))
    };
    // SAFETY: `pool` is null, or room for a pointer.
    unsafe { output(pool, "pool", make) }
}

/// Gives up a pool, which no thread may use afterwards. Blocks that are still out stay valid. The
/// memory goes back with the last of them, and whichever call does that waits for their work.
#[unsafe(no_mangle)]
pub extern "C" fn pinpool_destroy(pool: Option<Box<PinpoolPool>>) -> PinpoolStatus {
    report(|| given(pool, "pool").map(drop))
}

/// Takes a block from a host pool. It is not cleared, and is aligned to 64 bytes at least. At the
/// limit, it waits up to `timeout_ms` for other threads to free blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_alloc_host(
    pool: Option<&PinpoolPool>,
    bytes: usize,
    timeout_ms: i64,
    block: *mut *mut c_void,
) -> PinpoolStatus {
    let make = || {
        let Kind::Host(pool) = &given(pool, "pool")?.0 else {
            return Err(invalid("this is a device pool; call pinpool_alloc_device"));
        };
        let address = RawBlocks::global().lease_on_host(pool, bytes.max(1), timeout(timeout_ms))?;
        Ok(ptr::with_exposed_provenance_mut(address))
    };
    // SAFETY: `block` is null, or room for a pointer.
    unsafe { output(block, "block", make) }
}

/// Takes a block from a device pool, for work that is queued on `stream` from now on. That is a
/// `cudaStream_t` or `CUstream` of the pool's device, and any other stream must first wait for it.
/// The block is not cleared, and is aligned to 256 bytes. `timeout_ms` is as for a host block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_alloc_device(
    pool: Option<&PinpoolPool>,
    bytes: usize,
    stream: *mut c_void,
    timeout_ms: i64,
    block: *mut *mut c_void,
) -> PinpoolStatus {
    let make = || {
        let Kind::Device(pool) = &given(pool, "pool")?.0 else {
            return Err(invalid("this is a host pool; call pinpool_alloc_host"));
        };
        // SAFETY: the caller gives a stream of the pool's device.
        let address = unsafe {
            RawBlocks::global().lease_on_device(
                pool,
                bytes.max(1),
                stream.cast(),
                timeout(timeout_ms),
            )
        }?;
        Ok(ptr::with_exposed_provenance_mut(address))
    };
    // SAFETY: `block` is null, or room for a pointer.
    unsafe { output(block, "block", make) }
}

/// Keeps a block from being reused until all that is now queued on `stream`, of `device`, has ended.
/// Call it after queuing the block's last use on each stream. `pointer` may lie anywhere in the block,
/// and the stream may be destroyed at any time afterwards.
///
/// A capturing stream is refused, and the block is then not reused while that graph lives. A wrong
/// pointer or device changes nothing. After a failure of the driver, the block is never reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_note_use(
    pointer: *const c_void,
    device: c_int,
    stream: *mut c_void,
) -> PinpoolStatus {
    report(|| {
        let (blocks, device) = (RawBlocks::global(), ordinal(device)?);
        // SAFETY: the caller gives a stream of that device.
        Ok(unsafe { blocks.note_use(pointer.addr(), device, stream.cast()) }?)
    })
}

/// Gives a block back, without waiting for its work. Every use of it must have ended or been noted.
/// Freeing it again is an error, until another allocation has been given that address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_free(block: *mut c_void) -> PinpoolStatus {
    // SAFETY: the caller owns the block, and has noted its uses.
    report(|| Ok(unsafe { RawBlocks::global().free(block.addr()) }?))
}

/// # Safety
///
/// As for [`RawCopy::run`], with a stream of `device`.
unsafe fn stage(pool: Option<&PinpoolPool>, copy: RawCopy, device: c_int) -> PinpoolStatus {
    report(|| {
        let context = RawBlocks::global().context(ordinal(device)?)?;
        let Kind::Host(pool) = &given(pool, "pool")?.0 else {
            return Err(invalid("this is a device pool; a copy goes through a host pool"));
        };
        // SAFETY: the caller answers for both sides and the stream.
        Ok(unsafe { copy.run(pool, &context) }?)
    })
}

/// Copies ordinary memory to memory of `device`, several times faster than `cudaMemcpy` does. The copy
/// follows all that is queued on `stream`, and has ended when this returns. Threads pass the bytes
/// through a few blocks of a host pool, so any size fits. It never waits for room: a short copy, or one
/// that finds the pool full, goes straight to the driver. A capturing stream is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_upload(
    pool: Option<&PinpoolPool>,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> PinpoolStatus {
    let (host, on_device, stream) = (from.cast_mut(), to.addr() as u64, stream.cast());
    // SAFETY: the caller gives both sides, and a stream of that device.
    unsafe { stage(pool, RawCopy { host, on_device, bytes, stream, is_upload: true }, device) }
}

/// Copies memory of `device` to ordinary memory, as `pinpool_upload` does the other way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_download(
    pool: Option<&PinpoolPool>,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> PinpoolStatus {
    let (host, on_device, stream) = (to, from.addr() as u64, stream.cast());
    // SAFETY: the caller gives both sides, and a stream of that device.
    unsafe { stage(pool, RawCopy { host, on_device, bytes, stream, is_upload: false }, device) }
}

/// Gives wholly free chunks back to the driver, until at most `keep` bytes are reserved. That can
/// wait for all work on the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pinpool_trim(pool: Option<&PinpoolPool>, keep: usize) -> PinpoolStatus {
    report(|| {
        RawBlocks::global().reclaim();
        match &given(pool, "pool")?.0 {
            Kind::Host(pool) => pool.trim_to(keep)?,
            Kind::Device(pool) => pool.trim_to(keep)?,
        };
        Ok(())
    })
}

/// Fills in `stats`.
#[unsafe(no_mangle)]
pub extern "C" fn pinpool_stats(
    pool: Option<&PinpoolPool>,
    stats: Option<&mut MaybeUninit<PinpoolStats>>,
) -> PinpoolStatus {
    report(|| {
        RawBlocks::global().reclaim();
        given(stats, "stats")?.write(match &given(pool, "pool")?.0 {
            Kind::Host(pool) => pool.stats().into(),
            Kind::Device(pool) => pool.stats().into(),
        });
        Ok(())
    })
}
