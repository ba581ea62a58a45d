//! Pinned pieces mapped into one reserved range of addresses.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, PINNING};
use crate::base::{
    error::{Error, Result},
    os::{memory, threads},
    sizes::MIB,
};
use crate::cuda::driver::{
    self, Attribute, Fault,
    vmm::{self, Location, Reservation},
};
use crate::heap::carve::{Layout, Pieces};

/// Larger pieces map no faster, and leave more unused at the end of the range.
const MAX_PIECE: usize = 16 * MIB;
/// One thread zeroes new pieces about as fast as the driver makes them, and this many catch up at the end.
const THREADS: usize = 6;
/// Addresses for twice the limit, so that free pieces between leases can move to the end.
const ADDRESSES_PER_BYTE: usize = 2;

pub(super) struct Expandable {
    addresses: Reservation,
    pieces: Pieces,
    node: AtomicU32,
    mapped: Mutex<Mapped>,
}

struct Mapped {
    /// The length of each piece, by its address.
    pieces: BTreeMap<usize, usize>,
    /// The devices that have access to every piece.
    devices: Vec<i32>,
}

impl Expandable {
    pub(super) fn new(context: &Arc<CudaContext>, limit: usize, node: Option<u32>) -> Result<Self> {
        let unsupported = |why: &str| {
            Error::unsupported(format!("Source::Expandable: {why}; use HugePages or AllocHost"))
        };
        let has = |attribute| driver::attribute(context, attribute).map(|value| value != 0);
        if !has(Attribute::VirtualMemoryManagement)? {
            return Err(unsupported("the device has no virtual memory management"));
        }
        // Drivers 12.2 to 12.8 can map host memory but have no attribute to say so.
        if let Ok(false) = has(Attribute::HostNumaVirtualMemoryManagement) {
            return Err(unsupported("the device cannot map host memory"));
        }
        let granule = vmm::granularity(context, Location::host(0)).map_err(|fault| {
            unsupported(&format!("mapping host memory needs driver 12.2 or later ({fault})"))
        })?;
        if limit < granule {
            let problem = format!("{limit} bytes is less than one Expandable piece of {granule}");
            return Err(Error::config("limit", problem));
        }
        let limit = limit / granule * granule;
        let mut piece = granule;
        while piece < MAX_PIECE.min(limit / 32) && limit.is_multiple_of(2 * piece) {
            piece *= 2;
        }
        let len = ADDRESSES_PER_BYTE * limit;
        let addresses = Reservation::new(context, len)
            .map_err(|fault| fault.allocating("reserving addresses", len))?;
        let mapped = Mapped { pieces: BTreeMap::new(), devices: vec![context.cu_device()] };
        let pieces = Pieces { base: addresses.base, len, shortest: granule, longest: piece };
        Ok(Expandable { addresses, pieces, node: node.unwrap_or(0).into(), mapped: mapped.into() })
    }

    fn create(&self, at: usize, len: usize) -> Result<(), Fault> {
        let node = self.node.load(Relaxed);
        let fault = match self.addresses.map(at, len, Location::host(node)) {
            Err(fault) if node != 0 => fault,
            result => return result,
        };
        tracing::info!(node, %fault, "cannot pin on the NUMA node; using node 0");
        if fault.code != Fault::OUT_OF_MEMORY {
            self.node.store(0, Relaxed);
        }
        self.addresses.map(at, len, Location::host(0))
    }

    fn grant(&self, at: usize, len: usize) -> Result<(), Fault> {
        let mut mapped = self.mapped.lock();
        let devices = mapped.devices.iter().map(|&device| Location::device(device));
        self.addresses.grant(at, len, [Location::host(0)].into_iter().chain(devices))?;
        mapped.pieces.insert(at, len);
        Ok(())
    }

    fn map_one(&self, at: usize, len: usize) -> Result<(), Fault> {
        self.create(at, len)?;
        // SAFETY: the piece was mapped just above, and never used.
        self.grant(at, len).inspect_err(|_| _ = unsafe { self.addresses.unmap(at, len) })
    }
}

impl Chunks for Expandable {
    fn layout(&self, _: usize) -> Layout {
        Layout::Pieces(self.pieces)
    }

    fn acquire(&self, _: usize) -> Result<usize> {
        unreachable!("this source has only pieces")
    }

    /// The driver makes pieces at one rate on any number of threads. So this thread makes them, while
    /// others zero those that are made, which also takes their page faults.
    fn map(&self, pieces: &[Range<usize>], mapped: &mut usize) -> Result<()> {
        let (mut result, step) = (Ok(()), self.pieces.shortest);
        let made = pieces.iter().take_while(|piece| {
            result = self
                .map_one(piece.start, piece.len())
                .map_err(|fault| fault.allocating(PINNING, piece.len()));
            *mapped += usize::from(result.is_ok());
            result.is_ok()
        });
        let threads = THREADS.min(pieces.iter().map(Range::len).sum::<usize>() / step);
        let parts = made.flat_map(|piece| piece.clone().step_by(step));
        // SAFETY: each part is of a new piece to which the host has access, and is filled by one thread.
        threads::share_out(parts, threads, |at| unsafe { memory::fill(at..at + step, 0) });
        result
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        self.mapped.lock().pieces.remove(&chunk.start);
        // SAFETY: the chunk is one piece from `map`, and no lease or copy holds any of it.
        Ok(unsafe { self.addresses.unmap(chunk.start, chunk.len()) }?)
    }

    fn admit(&self, context: &CudaContext) -> Result<()> {
        let (mut mapped, device) = (self.mapped.lock(), context.cu_device());
        if !mapped.devices.contains(&device) {
            for (&at, &len) in &mapped.pieces {
                self.addresses.grant(at, len, [Location::device(device)])?;
            }
            mapped.devices.push(device);
        }
        Ok(())
    }
}
