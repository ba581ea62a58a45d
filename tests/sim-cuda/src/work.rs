//! Copies and fills.

use std::{ptr, sync::Arc};

use crate::{
    memory::Kind,
    state::*,
    stream::{Op, synchronize},
};

/// The allocations that work will touch: an address in each, and its serial.
type Touched = Vec<(usize, u64)>;

/// One side of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Copy {
    from: Side,
    to: Side,
    width: usize,
    rows: usize,
}

const HOST: u32 = 1;
const DEVICE: u32 = 2;

impl Side {
    fn at(memory_type: u32, addr: usize, pitch: usize) -> Side {
        Side { x: 0, y: 0, memory_type, host: addr, device: addr, array: 0, pitch }
    }

    fn row(self, row: usize) -> usize {
        let start = if self.memory_type == HOST { self.host } else { self.device };
        start + (self.y + row) * self.pitch + self.x
    }
}

impl Sim {
    /// Checks a range that `device` will touch. It is empty for pageable memory.
    fn touch(&self, addr: usize, len: usize, device: usize, writes: bool) -> Result<Touched> {
        let (mut touched, end) = (Vec::new(), addr + len);
        let mut next = addr;
        while next < end && self.memory.overlapping(addr..end).is_some() {
            let found = self.memory.find(next).ok_or(INVALID_VALUE)?;
            let allowed = match found.kind {
                Kind::Piece { access } => access & 1 << device != 0,
                Kind::Registered { flags } if writes && flags & 8 != 0 => false,
                // Only mapped pieces may be spanned.
                _ => touched.is_empty() && end <= found.range.end,
            };
            ensure(allowed, INVALID_VALUE)?;
            touched.push((next, found.serial));
            next = found.range.end;
        }
        Ok(touched)
    }

    pub(crate) fn touch_on_device(
        &self,
        addr: usize,
        len: usize,
        device: usize,
        writes: bool,
    ) -> Result<Touched> {
        let touched = self.touch(addr, len, device, writes)?;
        ensure(len == 0 || !touched.is_empty(), INVALID_VALUE).map(|()| touched)
    }

    /// Queues `work`, which runs only if all that it touches exists by then and still.
    pub(crate) fn queue(
        &mut self,
        id: u64,
        touched: Touched,
        work: impl Fn() + Send + Sync + 'static,
    ) {
        let run = move |sim: &mut Sim| {
            let exists = |&(addr, serial): &(usize, u64)| {
                let found = sim.memory.find(addr).filter(|found| found.serial == serial);
                found.is_some_and(|found| !matches!(found.kind, Kind::Device { exists: false, .. }))
            };
            match touched.iter().all(exists) {
                true => work(),
                false => sim.violation("work ran on memory that was freed, or not allocated yet"),
            }
        };
        self.streams.push(id, Op::Run(Arc::new(run)));
    }
}

fn copy(mut sim: Locked, stream: usize, copy: Copy) -> Result {
    let (Copy { from, to, width, rows }, id) = (copy, sim.stream_for_work(stream)?);
    ensure(from.pitch >= width && to.pitch >= width, INVALID_VALUE)?;
    if width == 0 || rows == 0 {
        return Ok(());
    }
    let extent = |side: Side| side.row(rows - 1) + width - side.row(0);
    let touch = |side: Side, writes| match side.memory_type {
        // Named as host memory, managed memory is copied as if it were pageable.
        HOST if sim.memory.find(side.row(0)).is_some_and(|found| found.kind == Kind::Managed) => {
            Ok(Vec::new())
        }
        HOST => sim.touch(side.row(0), extent(side), sim.streams.device(id), writes),
        _ => sim.touch_on_device(side.row(0), extent(side), sim.streams.device(id), writes),
    };
    let (read, written) = (touch(from, false)?, touch(to, true)?);
    // The driver stages a pageable source at once, and waits for a pageable destination.
    // SAFETY: the caller of a copy promises that its source is readable.
    let staged = read.is_empty().then(|| unsafe {
        std::slice::from_raw_parts(from.row(0) as *const u8, extent(from)).to_vec()
    });
    let blocks = written.is_empty();
    sim.queue(id, [read, written].concat(), move || {
        let from = staged
            .as_ref()
            .map_or(from, |bytes| Side::at(HOST, bytes.as_ptr() as usize, from.pitch));
        for row in 0..rows {
            // SAFETY: each side is a live allocation, the staged bytes, or a blocked caller's.
            unsafe { ptr::copy(from.row(row) as *const u8, to.row(row) as *mut u8, width) };
        }
    });
    if blocks { synchronize(sim, id) } else { Ok(()) }
}

fn row(from: (u32, usize), to: (u32, usize), width: usize) -> Copy {
    Copy { from: Side::at(from.0, from.1, width), to: Side::at(to.0, to.1, width), width, rows: 1 }
}

export! {
    fn cuMemcpyHtoDAsync_v2(sim, to: usize, from: usize, len: usize, stream: usize) {
        copy(sim, stream, row((HOST, from), (DEVICE, to), len))
    }
    fn cuMemcpyDtoHAsync_v2(sim, to: usize, from: usize, len: usize, stream: usize) {
        copy(sim, stream, row((DEVICE, from), (HOST, to), len))
    }
    fn cuMemcpyDtoDAsync_v2(sim, to: usize, from: usize, len: usize, stream: usize) {
        copy(sim, stream, row((DEVICE, from), (DEVICE, to), len))
    }
    fn cuMemcpy2DAsync_v2(sim, description: &Copy, stream: usize) { copy(sim, stream, *description) }
    fn cuMemsetD8Async(sim, to: usize, byte: u8, len: usize, stream: usize) {
        let id = sim.stream_for_work(stream)?;
        let touched = sim.touch_on_device(to, len, sim.streams.device(id), true)?;
        if len > 0 {
            // SAFETY: the range is a live allocation.
            sim.queue(id, touched, move || unsafe { ptr::write_bytes(to as *mut u8, byte, len) });
        }
        Ok(())
    }
    fn cuMemPrefetchAsync(sim, addr: usize, len: usize, device: i32, stream: usize) {
        let id = sim.stream_for_work(stream)?;
        ensure(sim.memory.find(addr).is_some_and(|found| found.kind == Kind::Managed), INVALID_VALUE)?;
        let touched = sim.touch(addr, len, sim.streams.device(id), false)?;
        sim.queue(id, touched, || ());
        Ok(())
    }
}
