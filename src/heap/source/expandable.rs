//! Pinned pieces mapped into one reserved range of addresses.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Chunks, PINNING, initialise};
use crate::base::{
    error::{Error, Result},
    sizes::MIB,
};
use crate::cuda::driver::{
    self, Attribute, Fault,
    vmm::{self, Location, Reservation},
};
use crate::heap::carve::Layout;

/// Larger pieces map no faster, and leave more unused at the end of the range.
const MAX_PIECE: usize = 16 * MIB;
/// Addresses for twice the limit, so that free pieces between leases can move to the end.
const ADDRESSES_PER_BYTE: usize = 2;

pub(super) struct Expandable {
    addresses: Reservation,
    piece: usize,
    node: AtomicU32,
    mapped: Mutex<Mapped>,
}

struct Mapped {
    pieces: BTreeSet<usize>,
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
        let mapped = Mapped { pieces: BTreeSet::new(), devices: vec![context.cu_device()] };
        Ok(Expandable { addresses, piece, node: node.unwrap_or(0).into(), mapped: mapped.into() })
    }

    fn map(&self, at: usize) -> Result<(), Fault> {
        let node = self.node.load(Relaxed);
        let fault = match self.addresses.map(at, self.piece, Location::host(node)) {
            Err(fault) if node != 0 => fault,
            result => return result,
        };
        tracing::info!(node, %fault, "cannot pin on the NUMA node; using node 0");
        if fault.code != Fault::OUT_OF_MEMORY {
            self.node.store(0, Relaxed);
        }
        self.addresses.map(at, self.piece, Location::host(0))
    }

    fn grant(&self, at: usize) -> Result<(), Fault> {
        self.addresses.grant(at, self.piece, Location::host(0))?;
        let mut mapped = self.mapped.lock();
        for &device in &mapped.devices {
            self.addresses.grant(at, self.piece, Location::device(device))?;
        }
        mapped.pieces.insert(at);
        Ok(())
    }
}

impl Chunks for Expandable {
    fn layout(&self, _: usize) -> Layout {
        Layout::Pieces { base: self.addresses.base, len: self.addresses.len, piece: self.piece }
    }

    fn acquire(&self, at: Option<usize>, len: usize) -> Result<usize> {
        let at = at.expect("pieces are planned with their addresses");
        self.map(at).map_err(|fault| fault.allocating(PINNING, len))?;
        if let Err(fault) = self.grant(at) {
            // SAFETY: the piece was mapped just above, and never used.
            _ = unsafe { self.addresses.unmap(at, len) };
            return Err(fault.allocating(PINNING, len));
        }
        // SAFETY: the piece is new, and the host has access.
        Ok(unsafe { initialise(at, len) })
    }

    unsafe fn release(&self, chunk: Range<usize>) -> Result<()> {
        self.mapped.lock().pieces.remove(&chunk.start);
        // SAFETY: the chunk is one piece from `acquire`, and no lease or copy holds any of it.
        Ok(unsafe { self.addresses.unmap(chunk.start, chunk.len()) }?)
    }

    fn admit(&self, context: &CudaContext) -> Result<()> {
        let (mut mapped, device) = (self.mapped.lock(), context.cu_device());
        if !mapped.devices.contains(&device) {
            for &at in &mapped.pieces {
                self.addresses.grant(at, self.piece, Location::device(device))?;
            }
            mapped.devices.push(device);
        }
        Ok(())
    }
}
