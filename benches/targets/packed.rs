//! Packing weights, and uploading them beside a plain copy.

use anyhow::Result;
use pinpool::{GIB, MIB, Pool};

use crate::{
    Gpu,
    report::{Per, race, row},
};

pub fn run(gpu: &Gpu) -> Result<()> {
    const BYTES: usize = 256 * MIB;
    const TURNS: usize = 6;
    let (pool, streams) =
        (Pool::builder().limit(GIB).build(gpu)?, [gpu.new_stream()?, gpu.new_stream()?]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut bell = || (0..12).map(|_| random.f32() - 0.5).sum::<f32>() * 0.02;
    let bfloat16 = Vec::from_iter((0..MIB).map(|_| (bell().to_bits() >> 16) as u16));
    let plain = pool.lease_from_slice(&bfloat16.repeat(BYTES / 2 / MIB))?.into_shared();
    let alloc = |turn: usize| streams[turn].alloc_zeros::<u16>(BYTES / 2);
    let (mut one, mut other, mut both) = (alloc(0)?, alloc(0)?, [alloc(0)?, alloc(1)?]);
    plain.clone().upload(&mut one, &streams[0])?;

    let packed = pool.pack(&one, &streams[0])?;
    row("packed/size", "of plain", [packed.bytes() as f64 / BYTES as f64]);
    let mut pack = || Ok(pool.pack(&one, &streams[0]).map(drop)?);
    race("packed", Per::Bytes(BYTES), &mut [("packing", &mut pack)])?;

    let wait = || Ok(streams.iter().try_for_each(|stream| stream.synchronize())?);
    let mut unpacked = || {
        (0..TURNS).try_for_each(|_| plain.clone().upload(&mut one, &streams[0]).map(drop))?;
        wait()
    };
    let mut on_one = || {
        (0..TURNS).try_for_each(|_| packed.clone().upload(&mut other, &streams[0]).map(drop))?;
        wait()
    };
    let mut on_two = || {
        let mut upload =
            |turn: usize| packed.clone().upload(&mut both[turn % 2], &streams[turn % 2]);
        (0..TURNS).try_for_each(|turn| upload(turn).map(drop))?;
        wait()
    };
    race(
        "packed/upload",
        Per::Bytes(TURNS * BYTES),
        &mut [("plain", &mut unpacked), ("one stream", &mut on_one), ("two streams", &mut on_two)],
    )
}
