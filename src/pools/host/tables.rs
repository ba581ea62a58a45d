//! The copy kernel's tables, which come from a small pool of their own, and its buffers on the device.
//!
//! Tables cannot come from the pool of the buffer that is copied, since a KV cache keeps that one full.

use std::{sync::Arc, time::Duration};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::{Lease, Pool};
use crate::base::{
    error::Result,
    sizes::{KIB, MIB},
};
use crate::cuda::{
    driver::{
        Event,
        kernel::{CopyKernel, Move, Reach},
    },
    flight::{Bounces, HostBuffer, Owned, TableInUse, Tables},
    order::{Marker, Submission},
};
use crate::heap::source::Source;

/// Room for half a million ranges in flight, pinned 2 MiB at a time. Any more go by the copy
/// engine.
const LIMIT: usize = 16 * MIB;
/// A longer table is cut into several, each with a launch of its own.
const LONGEST_TABLE: usize = 512 * KIB / size_of::<Move>();

pub(crate) struct TablePool {
    source: Source,
    /// The kernel in the context that this was made for, which its owner keeps alive.
    kernel: CopyKernel,
    /// Built for the first copy that needs it.
    pool: Mutex<Option<Pool>>,
    bounces: Bounces,
}

impl TablePool {
    /// Also loads the kernel, so that no copy has to wait for that. It gives `None` if that fails.
    pub(crate) fn new(context: &CudaContext, source: Source) -> Option<TablePool> {
        let loaded = CopyKernel::load(context)
            .inspect_err(|fault| tracing::info!(%fault, "there is no copy kernel"));
        loaded.ok().map(|kernel| TablePool {
            source,
            kernel,
            pool: Mutex::default(),
            bounces: Bounces::default(),
        })
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.bounces.trim();
        let pool = self.pool.lock().clone();
        pool.map_or(Ok(()), |pool| pool.trim().map(drop))
    }

    /// Unpins the tables, once the copies that use them have ended.
    pub(super) fn close(&self) {
        self.bounces.trim();
        let pool = self.pool.lock().take();
        drop(pool);
    }

    fn pool(&self, context: &Arc<CudaContext>) -> Option<Pool> {
        let mut pool = self.pool.lock();
        if pool.is_none() {
            let builder = Pool::builder().limit(LIMIT).source(self.source).copy_kernel(false);
            *pool = builder.build(context).ok();
        }
        pool.clone()
    }
}

impl Tables for TablePool {
    unsafe fn launch<'s>(
        &self,
        reach: Reach,
        len: usize,
        fill: &mut dyn FnMut(&mut [Move]) -> usize,
        submission: &'s Submission<'_>,
    ) -> Option<Box<dyn TableInUse + 's>> {
        let (stream, context) = (submission.stream, submission.stream.context());
        let (kernel, pool) = (self.kernel.in_context(context).ok()?, self.pool(context)?);
        let mut table = pool.lease_timeout(len.min(LONGEST_TABLE), Duration::ZERO).ok()?;
        let count = fill(&mut table) as u32;
        let (address, event) = (table.device_address(context)?, table.prepare(context).ok()?);
        // SAFETY: the table has that many moves, and is kept below until the kernel has run. The
        // caller keeps what they name.
        unsafe { kernel.launch(reach, address, count, stream, &submission.scope) }.ok()?;
        table.work_queued();
        Some(Box::new(Launched { table: Some((table, event)), submission }))
    }

    fn bounces(&self) -> &Bounces {
        &self.bounces
    }
}

struct Launched<'s, 'a> {
    /// `None` only while this drops.
    table: Option<(Lease<Move>, Arc<Event>)>,
    submission: &'s Submission<'a>,
}

impl TableInUse for Launched<'_, '_> {}

impl Drop for Launched<'_, '_> {
    fn drop(&mut self) {
        let Some((table, event)) = self.table.take() else { return };
        match Marker::record(event, self.submission) {
            Ok(marker) => table.abandon(marker),
            Err(fault) => table.lose(fault),
        }
    }
}
