//! Copies of many scattered ranges, beside one plain copy and beside a copy each.

use anyhow::Result;
use pinpool::{
    CopyRange, KIB, Lease, MIB, Pool,
    cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result},
};

use crate::{
    Gpu,
    report::{Per, race},
};

const SPACE: usize = 512 * MIB;

/// Bare driver calls, and a wait for them. Each pair is an offset in `host` and a device address.
pub fn raw_copies(
    up: bool,
    host: &mut [u8],
    pairs: impl Iterator<Item = (usize, u64)>,
    len: usize,
    stream: &CudaStream,
) -> Result<()> {
    for (at, device) in pairs {
        let (host, stream) = (&mut host[at..][..len], stream.cu_stream());
        // SAFETY: the callers' device ranges are long enough, and both sides outlive the wait below.
        unsafe {
            match up {
                true => result::memcpy_htod_async(device, host, stream),
                false => result::memcpy_dtoh_async(host, device, stream),
            }
        }?;
    }
    Ok(stream.synchronize()?)
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (Pool::new(gpu)?, gpu.new_stream()?);
    let (mut slice, mut rng): (CudaSlice<u8>, _) =
        (stream.alloc_zeros(SPACE)?, fastrand::Rng::with_seed(1));
    let (address, mut lease) = (slice.device_ptr(&stream).0, Some(pool.lease_zeroed(SPACE)?));
    let [mut plain, mut each]: [Lease<u8>; 2] =
        [pool.lease_zeroed(SPACE)?, pool.lease_zeroed(SPACE)?];
    let sizes = [64, 1001, 4 * KIB, 9 * KIB, 32 * KIB, 256 * KIB, 512 * KIB, MIB, 4 * MIB];
    let shapes = sizes.into_iter().flat_map(|len| [1, 4, 8, 64, 2048].map(|count| (len, count)));
    for (len, count) in shapes.chain([(2 * KIB, 4800)]) {
        let count = count.min(SPACE / len);
        let mut pages = rng.choose_multiple(0..(SPACE / len).min(1 << 16), count);
        let range = |(at, page): (usize, usize)| CopyRange {
            host: at * len..(at + 1) * len,
            buffer: 0,
            offset: page * len,
        };
        rng.shuffle(&mut pages);
        let ranges = Vec::from_iter(pages.into_iter().enumerate().map(range));
        for (way, up) in [("up", true), ("down", false)] {
            let pairs =
                ranges.iter().map(|range| (range.host.start, address + range.offset as u64));
            let mut one =
                || raw_copies(up, &mut plain, [(0, address)].into_iter(), count * len, &stream);
            let mut each = || raw_copies(up, &mut each, pairs.clone(), len, &stream);
            let mut pooled = || {
                let host = lease.take().expect("the last copy gave it back");
                let copy = match up {
                    true => host.upload_ranges(&ranges, [&mut slice], &stream),
                    false => host.download_ranges(&ranges, [&slice], &stream),
                }?;
                stream.synchronize()?;
                lease = Some(copy.wait()?);
                Ok(())
            };
            let name = format!("ranges/{way}/{len}x{count}");
            race(
                &name,
                Per::Calls(1),
                &mut [("plain", &mut one), ("each", &mut each), ("pinpool", &mut pooled)],
            )?;
        }
    }
    Ok(())
}
