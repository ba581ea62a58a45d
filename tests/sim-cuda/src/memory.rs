//! Allocations of every kind. Device memory is ordinary memory that only queued work touches.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use memmap2::MmapMut;

use crate::{
    state::*,
    stream::{Handles, Op, wait_for_gpu},
};

const DIRT: u8 = 0xA5;
const GRANULE: usize = 2 << 20;
const ALREADY_REGISTERED: u32 = 712;
const NOT_REGISTERED: u32 = 713;
/// In a piece's set of those who have access, the devices have the lower bits.
const HOST_ACCESS: u8 = 1 << DEVICES;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Pinned,
    Registered {
        flags: u32,
    },
    Piece {
        access: u8,
    },
    Managed,
    /// Stream-ordered memory exists only once its stream has reached the allocation.
    Device {
        exists: bool,
        freed: bool,
    },
}

pub(crate) struct Allocation {
    pub(crate) range: Range<usize>,
    pub(crate) kind: Kind,
    pub(crate) device: usize,
    /// Tells it from a later allocation at the same address.
    pub(crate) serial: u64,
    _map: Option<MmapMut>,
}

#[derive(Default)]
pub(crate) struct Memory {
    allocations: BTreeMap<usize, Allocation>,
    serials: u64,
    reservations: BTreeMap<usize, MmapMut>,
    physical: Handles<usize>,
    pools: Handles<()>,
    /// Pinned bytes, then device bytes.
    pub(crate) bytes: [usize; 2],
    pub(crate) peak: [usize; 2],
    pub(crate) cap: [Option<usize>; 2],
    pub(crate) last_node: i32,
}

/// The start of `CUmemAllocationProp`, and of `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location_id: i32,
}

/// Writing to every byte of gigabytes would only slow the tests.
fn dirty(bytes: &mut [u8]) {
    bytes.chunks_mut(1 << 20).step_by(16).for_each(|part| part.fill(DIRT));
}

fn map(len: usize) -> Result<MmapMut> {
    let map = MmapMut::map_anon(len).map_err(|_| OUT_OF_MEMORY)?;
    #[cfg(target_os = "linux")]
    drop(map.advise(memmap2::Advice::HugePage));
    Ok(map)
}

#[cfg(not(windows))]
fn most_pinned() -> usize {
    16 << 30
}

/// The driver for Windows pins half of the machine's memory.
#[cfg(windows)]
fn most_pinned() -> usize {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let dwLength = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength, ..Default::default() };
    // SAFETY: `status` has its own length, and outlives the call.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPhys as usize / 2
}

impl Kind {
    fn side(self) -> usize {
        usize::from(matches!(self, Kind::Device { .. } | Kind::Managed))
    }
}

impl Memory {
    pub(crate) fn objects(&self) -> usize {
        self.allocations.len() + self.reservations.len() + self.physical.len() + self.pools.len()
    }

    pub(crate) fn has_any_of(&self, device: usize) -> bool {
        self.allocations.values().any(|allocation| allocation.device == device)
    }

    pub(crate) fn find(&self, addr: usize) -> Option<&Allocation> {
        self.overlapping(addr..addr + 1)
    }

    /// The last allocation that shares any byte with `range`.
    pub(crate) fn overlapping(&self, range: Range<usize>) -> Option<&Allocation> {
        let (_, last) = self.allocations.range(..range.end).next_back()?;
        (last.range.end > range.start).then_some(last)
    }

    fn check_cap(&self, side: usize, len: usize) -> Result {
        let cap =
            self.cap[side].unwrap_or_else(|| if side == 0 { most_pinned() } else { 16 << 30 });
        ensure(self.bytes[side].saturating_add(len) <= cap, OUT_OF_MEMORY)
    }

    fn add(
        &mut self,
        range: Range<usize>,
        kind: Kind,
        device: usize,
        map: Option<MmapMut>,
    ) -> usize {
        let (side, start) = (kind.side(), range.start);
        self.bytes[side] += range.len();
        self.peak[side] = self.peak[side].max(self.bytes[side]);
        self.serials += 1;
        self.allocations
            .insert(start, Allocation { range, kind, device, serial: self.serials, _map: map });
        start
    }

    fn allocate(&mut self, len: usize, kind: Kind, device: usize) -> Result<usize> {
        ensure(len > 0, INVALID_VALUE)?;
        self.check_cap(kind.side(), len)?;
        // The real driver packs small allocations, so they miss page boundaries.
        let skew = if len <= 1 << 20 { 512 } else { 0 };
        let mut map = map(len + skew)?;
        dirty(&mut map);
        let start = map.as_mut_ptr() as usize + skew;
        Ok(self.add(start..start + len, kind, device, Some(map)))
    }

    fn remove(&mut self, addr: usize, expected: impl Fn(Kind) -> bool) -> Result {
        ensure(self.allocations.get(&addr).is_some_and(|a| expected(a.kind)), INVALID_VALUE)?;
        let Allocation { range, kind, .. } = self.allocations.remove(&addr).unwrap();
        self.bytes[kind.side()] -= range.len();
        Ok(())
    }

    fn kind(&mut self, addr: usize) -> Result<&mut Kind> {
        self.allocations.get_mut(&addr).map(|allocation| &mut allocation.kind).ok_or(INVALID_VALUE)
    }
}

impl Sim {
    fn allocate(&mut self, out: Out<usize>, len: usize, kind: Kind) -> Result {
        let device = self.current()?;
        self.unsafe_for_capture()?;
        put(out, self.memory.allocate(len, kind, device)?)
    }

    fn allocate_in_order(&mut self, out: Out<usize>, len: usize, stream: usize) -> Result {
        let id = self.stream_for_work(stream)?;
        if len == 0 {
            return put(out, 0);
        }
        let kind = Kind::Device { exists: false, freed: false };
        let addr = self.memory.allocate(len, kind, self.streams.device(id))?;
        let appear = move |sim: &mut Sim| {
            if let Ok(Kind::Device { exists, .. }) = sim.memory.kind(addr) {
                *exists = true;
            }
        };
        self.streams.push(id, Op::Run(Arc::new(appear)));
        put(out, addr)
    }
}

/// Frees as the real driver does: after all work on the device.
fn free(mut sim: Locked, addr: usize, expected: impl Fn(Kind) -> bool) -> Result {
    let device = sim.current()?;
    sim.unsafe_for_capture()?;
    wait_for_gpu(sim, |sim| sim.streams.is_idle(device)).memory.remove(addr, expected)
}

export! {
    fn cuMemAllocHost_v2(sim, out: Out<usize>, len: usize) { sim.allocate(out, len, Kind::Pinned) }
    fn cuMemHostAlloc(sim, out: Out<usize>, len: usize, flags: u32) { sim.allocate(out, len, Kind::Pinned) }
    fn cuMemFreeHost(sim, addr: usize) { free(sim, addr, |kind| kind == Kind::Pinned) }
    fn cuMemAllocManaged(sim, out: Out<usize>, len: usize, flags: u32) { sim.allocate(out, len, Kind::Managed) }
    fn cuMemAlloc_v2(sim, out: Out<usize>, len: usize) {
        sim.allocate(out, len, Kind::Device { exists: true, freed: false })
    }
    fn cuMemFree_v2(sim, addr: usize) { free(sim, addr, |kind| kind.side() == 1) }

    fn cuMemHostRegister_v2(sim, addr: usize, len: usize, flags: u32) {
        let device = sim.current()?;
        sim.unsafe_for_capture()?;
        // Nothing here is I/O memory.
        ensure(len > 0 && flags & !0b1011 == 0, INVALID_VALUE)?;
        ensure(flags & 8 == 0 || sim.attribute(113) != 0, NOT_SUPPORTED)?;
        match sim.memory.overlapping(addr..addr + len).map(|other| other.kind) {
            Some(Kind::Registered { .. }) => Err(ALREADY_REGISTERED),
            Some(_) => Err(INVALID_VALUE),
            None => sim.memory.check_cap(0, len),
        }?;
        sim.memory.add(addr..addr + len, Kind::Registered { flags }, device, None);
        Ok(())
    }
    fn cuMemHostUnregister(sim, addr: usize) {
        // It does not wait for the device, which `cuda.h` does not promise.
        sim.current()?;
        sim.unsafe_for_capture()?;
        sim.memory.remove(addr, |kind| matches!(kind, Kind::Registered { .. })).map_err(|_| NOT_REGISTERED)
    }
    fn cuMemHostGetDevicePointer_v2(sim, out: Out<usize>, addr: usize, flags: u32) {
        sim.current()?;
        let found = sim.memory.find(addr).filter(|found| found.kind.side() == 0).ok_or(INVALID_VALUE)?;
        // For a mapped piece, the real driver succeeds and loses the offset.
        put(out, if matches!(found.kind, Kind::Piece { .. }) { found.range.start } else { addr })
    }
    fn cuPointerGetAttributes(sim, count: u32, names: *const u32, values: *const *mut u32, addr: usize) {
        let found = sim.memory.find(addr);
        for index in 0..count as usize {
            // SAFETY: the driver's contract is `count` names, and as many values of their types.
            unsafe {
                let value = *values.add(index);
                match *names.add(index) {
                    2 => *value = found.map_or(0, |found| 1 + found.kind.side() as u32),
                    3 => *value.cast() = found.map_or(0, |_| addr),
                    8 => *value = found.is_some_and(|found| found.kind == Kind::Managed).into(),
                    9 => *value.cast() = found.map_or(-2, |found| found.device as i32),
                    _ => return Err(INVALID_VALUE),
                }
            }
        }
        Ok(())
    }

    fn cuMemPoolCreate(sim, out: Out<usize>, properties: &Properties) {
        ensure(sim.attribute(115) != 0, NOT_SUPPORTED)?;
        ensure(properties.allocation_type == 1 && properties.location_type == 1, INVALID_VALUE)?;
        put(out, sim.memory.pools.insert(()))
    }
    fn cuMemPoolDestroy(sim, pool: usize) { sim.memory.pools.remove(pool) }
    fn cuMemPoolTrimTo(sim, pool: usize, keep: usize) { sim.memory.pools.get(pool).copied() }
    fn cuMemAllocAsync(sim, out: Out<usize>, len: usize, stream: usize) { sim.allocate_in_order(out, len, stream) }
    fn cuMemAllocFromPoolAsync(sim, out: Out<usize>, len: usize, pool: usize, stream: usize) {
        sim.memory.pools.get(pool)?;
        sim.allocate_in_order(out, len, stream)
    }
    fn cuMemFreeAsync(sim, addr: usize, stream: usize) {
        // cudarc frees without making its context current.
        let id = sim.stream(stream)?;
        match sim.memory.kind(addr) {
            Ok(Kind::Device { freed: freed @ false, .. }) => *freed = true,
            _ if addr == 0 => return Ok(()),
            _ => {
                sim.violation("memory was freed twice, or never allocated");
                return Err(INVALID_VALUE);
            }
        }
        sim.streams.push(id, Op::Run(Arc::new(move |sim| _ = sim.memory.remove(addr, |_| true))));
        Ok(())
    }

    fn cuMemGetAllocationGranularity(sim, out: Out<usize>, properties: &Properties, kind: u32) {
        put(out, GRANULE)
    }
    fn cuMemAddressReserve(sim, out: Out<usize>, len: usize, align: usize, hint: u64, flags: u64) {
        ensure(len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        let mut options = memmap2::MmapOptions::new();
        let mut map = options.len(len + GRANULE).no_reserve_swap().map_anon().map_err(|_| OUT_OF_MEMORY)?;
        let base = (map.as_mut_ptr() as usize).next_multiple_of(GRANULE);
        sim.memory.reservations.insert(base, map);
        put(out, base)
    }
    fn cuMemAddressFree(sim, base: usize, len: usize) {
        ensure(sim.memory.overlapping(base..base + len).is_none(), INVALID_VALUE)?;
        sim.memory.reservations.remove(&base).map(drop).ok_or(INVALID_VALUE)
    }
    fn cuMemCreate(sim, out: Out<usize>, len: usize, properties: &Properties, flags: u64) {
        sim.unsafe_for_capture()?;
        // The host has four NUMA nodes.
        let on_host = properties.location_type == 3 && (0..4).contains(&properties.location_id);
        ensure(on_host && len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        sim.memory.check_cap(0, len)?;
        sim.memory.last_node = properties.location_id;
        put(out, sim.memory.physical.insert(len))
    }
    fn cuMemRelease(sim, handle: usize) { sim.memory.physical.remove(handle).map(drop) }
    fn cuMemMap(sim, addr: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        let (device, memory) = (sim.current()?, &mut sim.memory);
        let unmapped = memory.overlapping(addr..addr + len).is_none();
        ensure(*memory.physical.get(handle)? == len && unmapped && addr.is_multiple_of(GRANULE), INVALID_VALUE)?;
        let (base, map) = memory.reservations.range_mut(..=addr).next_back().ok_or(INVALID_VALUE)?;
        ensure(addr + len <= base + map.len() - GRANULE, INVALID_VALUE)?;
        // SAFETY: the range lies in the reservation, and no one has it.
        dirty(unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, len) });
        memory.add(addr..addr + len, Kind::Piece { access: 0 }, device, None);
        Ok(())
    }
    fn cuMemSetAccess(sim, addr: usize, len: usize, descriptions: *const [i32; 3], count: usize) {
        let Kind::Piece { access } = sim.memory.kind(addr)? else { return Err(INVALID_VALUE) };
        // SAFETY: the driver's contract is that many descriptions.
        for &[kind, id, _] in unsafe { std::slice::from_raw_parts(descriptions, count) } {
            *access |= if kind == 1 { 1 << id } else { HOST_ACCESS };
        }
        Ok(())
    }
    fn cuMemUnmap(sim, addr: usize, len: usize) {
        ensure(sim.memory.find(addr).is_some_and(|piece| piece.range == (addr..addr + len)), INVALID_VALUE)?;
        sim.memory.remove(addr, |kind| matches!(kind, Kind::Piece { .. }))
    }
}
