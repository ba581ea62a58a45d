//! The kernels that it knows, each written again in Rust. It never reads their PTX.

use std::{
    ffi::{CStr, c_char},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    ptr,
    sync::Arc,
};

use crate::{
    codec::{self, Entry},
    state::*,
    stream::{Op, wait_for_gpu},
};

const NOT_FOUND: u32 = 500;
/// A kernel's handle is its index here, plus this. Modules and libraries all have this handle.
const FIRST: usize = 0x5CA1E;
const KERNELS: [&CStr; 6] =
    [c"scale_add", c"copy_ranges", c"decode", c"mirror", c"pack", c"unpack"];

fn find(out: Out<usize>, name: *const c_char) -> Result {
    // SAFETY: the driver's contract is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    put(out, FIRST + KERNELS.iter().position(|&known| known == name).ok_or(NOT_FOUND)?)
}

/// Where a kernel runs, and its arguments.
struct Launch {
    stream: u64,
    device: usize,
    blocks: usize,
    threads: usize,
    arguments: *const *const u8,
}

impl Launch {
    fn argument<T>(&self, index: usize) -> T {
        // SAFETY: the driver's contract is a pointer to each of the kernel's parameters.
        unsafe { self.arguments.add(index).read().cast::<T>().read() }
    }

    /// Queues a kernel whose addresses come from memory, and so are checked only as it runs.
    fn run(&self, sim: &mut Sim, kernel: impl Fn(&Access<'_>) -> Result + Send + Sync + 'static) {
        let device = self.device;
        let run = move |sim: &mut Sim| {
            if kernel(&Access { sim, device }).is_err() {
                sim.violation("a kernel used memory that it may not");
            }
        };
        sim.streams.push(self.stream, Op::Run(Arc::new(run)));
    }
}

/// The memory that a running kernel can reach.
struct Access<'a> {
    sim: &'a Sim,
    device: usize,
}

impl Access<'_> {
    fn slice<T>(&self, addr: usize, len: usize, writes: bool) -> Result<*mut [T]> {
        ensure(addr.is_multiple_of(align_of::<T>()), INVALID_VALUE)?;
        self.sim.touch_on_device(addr, len * size_of::<T>(), self.device, writes)?;
        Ok(ptr::slice_from_raw_parts_mut(addr as *mut T, len))
    }

    fn read<T: Copy>(&self, addr: usize, len: usize) -> Result<Vec<T>> {
        // SAFETY: the range is aligned, and in a live allocation.
        self.slice(addr, len, false).map(|slice| unsafe { (*slice).to_vec() })
    }

    fn update<T>(&self, addr: usize, len: usize, change: impl FnOnce(&mut [T])) -> Result {
        // SAFETY: the range is aligned, and in a live allocation that only queued work touches.
        self.slice(addr, len, true).map(|slice| change(unsafe { &mut *slice }))
    }
}

fn scale_add(sim: &mut Sim, launch: Launch) -> Result {
    let (from, to): (usize, usize) = (launch.argument(0), launch.argument(1));
    let len = (launch.argument::<u32>(2) as usize).min(launch.blocks * launch.threads);
    let (scale, add): (f32, f32) = (launch.argument(3), launch.argument(4));
    let read = sim.touch_on_device(from, 4 * len, launch.device, false)?;
    let written = sim.touch_on_device(to, 4 * len, launch.device, true)?;
    sim.queue(launch.stream, [read, written].concat(), move || {
        for index in 0..len {
            // SAFETY: both ranges are live allocations.
            unsafe {
                *(to as *mut f32).add(index) =
                    (*(from as *const f32).add(index)).mul_add(scale, add)
            };
        }
    });
    Ok(())
}

/// The moves are made last first, since a GPU makes them in no particular order.
fn copy_ranges(sim: &mut Sim, launch: Launch) -> Result {
    let (table, count): (usize, u32) = (launch.argument(0), launch.argument(1));
    launch.run(sim, move |memory| {
        let moves = memory.read::<[usize; 4]>(table, count as usize)?;
        moves.into_iter().rev().try_for_each(|[to, from, bytes, _]| {
            let source = memory.read::<u8>(from, bytes)?;
            memory.update(to, bytes, |to| to.copy_from_slice(&source))
        })
    });
    Ok(())
}

fn decode(sim: &mut Sim, launch: Launch) -> Result {
    let (layer, page_len): (usize, usize) =
        (launch.argument(0), launch.argument::<u32>(1) as usize);
    let (step, digest, pages): (usize, usize, _) =
        (launch.argument(2), launch.argument(3), launch.blocks);
    launch.run(sim, move |memory| {
        let (step, mut sum) = (memory.read::<u32>(step, 1 + pages)?, 0_u32);
        for &page in &step[1..] {
            memory.update(
                layer + 4 * page_len * page as usize,
                page_len,
                |values: &mut [u32]| {
                    for value in values {
                        *value = value.wrapping_mul(3).wrapping_add(step[0]);
                        sum = sum.wrapping_add(*value);
                    }
                },
            )?;
        }
        memory.update(digest, 1, |digest: &mut [u32]| digest[0] = digest[0].wrapping_add(sum))
    });
    Ok(())
}

fn mirror(sim: &mut Sim, launch: Launch) -> Result {
    const TILE: usize = 64 << 10;
    let [copy, original, digests, bytes] =
        [0, 1, 2, 3].map(|index| launch.argument::<usize>(index));
    let tiles = launch.blocks;
    launch.run(sim, move |memory| {
        (0..tiles).try_for_each(|tile| {
            let (start, kept) = (tile * TILE, digests + 8 * tile);
            let words = memory.read::<u128>(copy + start, TILE.min(bytes - start) / 16)?;
            let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(&words);
            match original {
                0 => memory.update(kept, 1, |kept| kept[0] = digest),
                _ if memory.read::<u64>(kept, 1)? == [digest] => Ok(()),
                _ => memory.update(original + start, words.len(), |to| to.copy_from_slice(&words)),
            }
        })
    });
    Ok(())
}

fn pack(sim: &mut Sim, launch: Launch) -> Result {
    let ([from, out, table], tiles) =
        ([0, 1, 2].map(|index| launch.argument::<usize>(index)), launch.blocks);
    launch.run(sim, move |memory| {
        let plain = memory.read::<u8>(from, tiles * codec::TILE)?;
        let plain = plain.chunks(codec::TILE);
        if table == 0 {
            let lens = Vec::from_iter(plain.map(|tile| codec::measure(tile) as u32));
            return memory.update(out, tiles, |out| out.copy_from_slice(&lens));
        }
        let table = memory.read::<Entry>(table, tiles + 1)?;
        plain.zip(table.array_windows()).try_for_each(|(tile, [[start, _], [end, _]])| {
            let (at, len) = (out + (start - table[0][0]) as usize, (end - start) as usize);
            memory.update(at, len, |packed| codec::encode(tile, packed))
        })
    });
    Ok(())
}

/// It uses up the table, as the real one does.
fn unpack(sim: &mut Sim, launch: Launch) -> Result {
    let ([room, at], tiles) = ([0, 1].map(|index| launch.argument::<usize>(index)), launch.blocks);
    launch.run(sim, move |memory| {
        let table = memory.read::<Entry>(at, tiles + 1)?;
        ensure(table[tiles][1] == 0, INVALID_VALUE)?;
        memory.update(at, tiles + 1, |table: &mut [Entry]| table[tiles][1] = 1 << 32)?;
        memory.update(room, tiles * codec::TILE, |room| codec::decode_in_place(&table, room))
    });
    Ok(())
}

export! {
    fn cuModuleLoadData(sim, out: Out<usize>, image: usize) { put(out, FIRST) }
    fn cuModuleUnload(sim, module: usize) { Ok(()) }
    fn cuModuleGetFunction(sim, out: Out<usize>, module: usize, name: *const c_char) { find(out, name) }
    fn cuLibraryLoadData(
        sim, out: Out<usize>, code: usize, jit_options: usize, jit_values: usize, jit_count: u32,
        options: usize, values: usize, count: u32
    ) { put(out, FIRST) }
    fn cuLibraryGetKernel(sim, out: Out<usize>, library: usize, name: *const c_char) { find(out, name) }
    fn cuKernelGetFunction(sim, out: Out<usize>, kernel: usize) {
        let device = sim.current()?;
        sim.unsafe_for_capture()?;
        // As the real driver does, it waits for the whole device when it first loads the kernel.
        if !std::mem::replace(&mut sim.has_kernel[device], true) {
            drop(wait_for_gpu(sim, |sim| sim.streams.is_idle(device)));
        }
        put(out, kernel)
    }
    fn cuLaunchKernel(
        sim, function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared: u32, stream: usize, arguments: *const *const u8, extra: usize
    ) {
        let stream = sim.stream_for_work(stream)?;
        let (blocks, threads) = (grid_x as usize, block_x as usize);
        let launch = Launch { stream, device: sim.streams.device(stream), blocks, threads, arguments };
        let kernels = [scale_add, copy_ranges, decode, mirror, pack, unpack];
        kernels.get(function.wrapping_sub(FIRST)).ok_or(INVALID_HANDLE)?(&mut sim, launch)
    }
}
