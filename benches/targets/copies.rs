//! Copies through the pool, beside the driver's own.

use std::hint::black_box;

use anyhow::Result;
use pinpool::{
    DevicePool, KIB, MIB, Packer, Pool,
    cudarc::driver::{CudaStream, DevicePtr, result},
};

use crate::{
    Gpu,
    report::{Per, race},
};

pub fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// A bare driver call. Its callers keep both buffers, untouched, until the stream is idle.
pub fn raw_upload(device: u64, host: &[u8], stream: &CudaStream) -> Result<()> {
    // SAFETY: as above, and the device buffer is long enough.
    Ok(unsafe { result::memcpy_htod_async(device, host, stream.cu_stream()) }?)
}

/// As [`raw_upload`].
pub fn raw_download(host: &mut [u8], device: u64, stream: &CudaStream) -> Result<()> {
    // SAFETY: as for `raw_upload`.
    Ok(unsafe { result::memcpy_dtoh_async(host, device, stream.cu_stream()) }?)
}

/// Whatever `copy` returns is dropped at once.
fn back_to_back<R>(
    count: usize,
    stream: &CudaStream,
    mut copy: impl FnMut(usize) -> Result<R>,
) -> Result<()> {
    (0..count).try_for_each(|index| copy(index).map(drop))?;
    Ok(stream.synchronize()?)
}

pub fn pinned(gpu: &Gpu) -> Result<()> {
    const LARGE: usize = 16 * MIB;
    let (pool, stream) =
        (Pool::builder().limit(256 * MIB).reserve(256 * MIB).build(gpu)?, gpu.new_stream()?);
    let (mut fixed, mut slice) =
        (pool.lease_from_slice(&random(LARGE))?, stream.alloc_zeros::<u8>(LARGE)?);
    let address = slice.device_ptr(&stream).0;
    let mut raw = || back_to_back(100, &stream, |_| raw_upload(address, &fixed, &stream));
    let mut pooled = || {
        back_to_back(100, &stream, |_| Ok(pool.lease::<u8>(LARGE)?.upload(&mut slice, &stream)?))
    };
    race(
        "upload/16MiB",
        Per::Bytes(100 * LARGE),
        &mut [("raw", &mut raw), ("pinpool", &mut pooled)],
    )?;
    let mut raw = || back_to_back(100, &stream, |_| raw_download(&mut fixed, address, &stream));
    let mut pooled = || back_to_back(100, &stream, |_| Ok(pool.download(&slice, &stream)?));
    // As many buffers as the pool goes through. Unlike one, they do not fit the processor's cache.
    let mut ring = Pool::new(gpu)?.lease::<u8>(15 * LARGE)?;
    let mut raw_ring = || {
        back_to_back(100, &stream, |i| {
            raw_download(&mut ring[i % 15 * LARGE..][..LARGE], address, &stream)
        })
    };
    race(
        "download/16MiB",
        Per::Bytes(100 * LARGE),
        &mut [("raw", &mut raw), ("raw_ring", &mut raw_ring), ("pinpool", &mut pooled)],
    )?;

    const CALLS: usize = 20_000;
    let (pool, event) = (Pool::new(gpu)?, gpu.new_event(None)?);
    let mut leased = DevicePool::new(gpu)?.lease::<u8>(4 * KIB, &stream)?;
    // With no events, as in a program that has tracking off or only the default stream.
    // SAFETY: this slice is used on one stream only.
    let mut untracked = unsafe {
        gpu.disable_event_tracking();
        let slice = stream.alloc_zeros::<u8>(4 * KIB);
        gpu.enable_event_tracking();
        slice?
    };
    let (small, lease) = (&fixed[..4 * KIB], || pool.lease::<u8>(4 * KIB));
    let mut tracked = stream.alloc_zeros::<u8>(4 * KIB)?;
    let raw_with_event = |_| {
        raw_upload(address, small, &stream)?;
        // SAFETY: both handles are alive.
        Ok(unsafe { result::event::record(event.cu_event(), stream.cu_stream()) }?)
    };
    race(
        "upload/4KiB",
        Per::Calls(CALLS),
        &mut [
            ("raw", &mut || back_to_back(CALLS, &stream, |_| raw_upload(address, small, &stream))),
            ("raw_with_event", &mut || back_to_back(CALLS, &stream, raw_with_event)),
            ("cudarc_tracked", &mut || {
                back_to_back(CALLS, &stream, |_| Ok(stream.memcpy_htod(small, &mut slice)?))
            }),
            ("pinpool", &mut || {
                back_to_back(CALLS, &stream, |_| Ok(lease()?.upload(&mut untracked, &stream)?))
            }),
            ("pinpool_tracked", &mut || {
                back_to_back(CALLS, &stream, |_| Ok(lease()?.upload(&mut tracked, &stream)?))
            }),
            ("pinpool_device_lease", &mut || {
                back_to_back(CALLS, &stream, |_| Ok(lease()?.upload(&mut leased, &stream)?))
            }),
        ],
    )
}

pub fn packed(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (Pool::builder().limit(256 * MIB).build(gpu)?, gpu.new_stream()?);
    let (slice, data) = (stream.alloc_zeros::<u8>(4 * MIB)?, random(4 * MIB));
    let address = slice.device_ptr(&stream).0;
    const BATCHES: usize = 20;
    let (device, slices) = (DevicePool::new(gpu)?, data[..1000 * 4 * KIB].chunks(4 * KIB));
    let pinned = pool.lease_from_slice(&data[..1000 * 4 * KIB])?;
    let one_by_one = || {
        back_to_back(1000, &stream, |i| {
            raw_upload(address + (i * 4 * KIB) as u64, &pinned[i * 4 * KIB..][..4 * KIB], &stream)
        })
    };
    let copied = || {
        let mut packer = Packer::new();
        black_box(slices.clone().map(|slice| packer.push(slice)).collect::<Vec<_>>());
        back_to_back(1, &stream, |_| Ok(device.upload(packer.pack(&pool)?, &stream)?))
    };
    // Whoever makes the data writes it here instead of elsewhere, so only finding each part counts.
    let in_place = || {
        let mut packer = Packer::new();
        let parts: Vec<_> = (0..1000).map(|_| packer.reserve::<u8>(4 * KIB)).collect();
        let mut batch = packer.pack(&pool)?;
        parts
            .into_iter()
            .try_for_each(|part| batch.part_mut(part).map(|part| _ = black_box(part)))?;
        drop(device.upload(batch, &stream)?);
        anyhow::Ok(stream.synchronize()?)
    };
    race(
        "packed/1000x4KiB",
        Per::Calls(BATCHES),
        &mut [
            ("one_by_one", &mut || (0..BATCHES).try_for_each(|_| one_by_one())),
            ("copied", &mut || (0..BATCHES).try_for_each(|_| copied())),
            ("in_place", &mut || (0..BATCHES).try_for_each(|_| in_place())),
        ],
    )
}
