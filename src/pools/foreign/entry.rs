//! One block that is held by address, and all that may still use it once it has been freed.

use std::{
    mem, ptr,
    sync::{Arc, Weak},
};

use cudarc::driver::{CudaContext, DeviceSlice, sys::CUstream};

use crate::base::{
    error::{Error, Result},
    os::children::Moment,
    sync::acquire_if,
};
use crate::cuda::{driver::StreamRef, order::Submission, same_context};
use crate::pools::{device::DeviceLease, host::SharedLease};

/// Shared, so that no driver call is made under the table's lock.
#[derive(Clone)]
pub(super) enum Block {
    Host(SharedLease<u8>),
    Device(Arc<DeviceLease<u8>>),
}

impl Block {
    /// Keeps the block from being reused until all that is queued on `stream` has ended.
    ///
    /// # Safety
    ///
    /// `stream` is alive during this call.
    pub(super) unsafe fn outlast(
        &self,
        context: &Arc<CudaContext>,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: the caller keeps the stream. If it is another context's, the driver refuses the event.
        let stream = unsafe { StreamRef::bare(context, stream) };
        let work = Submission::open(stream)?;
        let marked = match self {
            Block::Host(lease) => lease.outlast(&work),
            Block::Device(lease) => {
                same_context(lease.stream().context(), stream)?;
                lease.fence_after(stream).map(|fence| lease.follow(Ok(fence))).map_err(Error::from)
            }
        };
        marked.map_err(|error| match stream.is_of_another_context() {
            true => Error::invalid(format!("the stream is not of device {}", context.ordinal())),
            false => error,
        })
    }
}

pub(super) struct Entry {
    len: usize,
    pub(super) block: Block,
    /// The device and handle of each stream that has yet to be marked.
    deferred: Vec<(usize, usize)>,
    /// The graphs and forked children that may use the block. Each is gone when its reference is dead.
    users: Vec<Weak<()>>,
    /// The capture that was last added to `users`.
    pub(super) last_capture: Option<u64>,
    /// Whether a use could not be marked, so that the block may never be reused.
    pub(super) is_lost: bool,
}

impl Entry {
    pub(super) fn new(len: usize, block: Block) -> Box<Entry> {
        let (deferred, users) = (Vec::new(), Vec::new());
        Box::new(Entry { len, block, deferred, users, last_capture: None, is_lost: false })
    }

    /// The stream must stay alive for as long as this entry.
    pub(super) fn defer(&mut self, device: usize, stream: CUstream) {
        let stream = (device, stream.expose_provenance());
        if !self.deferred.contains(&stream) {
            self.deferred.push(stream);
        }
    }

    pub(super) fn add_graph(&mut self, capture: u64, alive: Weak<()>) {
        self.users.retain(is_alive);
        self.users.push(alive);
        self.last_capture = Some(capture);
    }

    /// Adds the children that were forked while the block was out, if they share its memory.
    pub(super) fn add_children(&mut self, leased_at: Moment) {
        if matches!(&self.block, Block::Host(lease) if lease.is_shared_with_children()) {
            self.users.extend(leased_at.children_since());
        }
    }

    /// Marks the deferred streams, except those that are capturing now, which are left for later.
    pub(super) fn mark_deferred(&mut self, context: impl Fn(usize) -> Result<Arc<CudaContext>>) {
        self.deferred.retain(|&(device, stream)| {
            let stream = ptr::with_exposed_provenance_mut(stream);
            // SAFETY: whoever deferred the stream has promised that it stays alive.
            let mark = |context| unsafe { self.block.outlast(&context, stream) };
            match context(device).and_then(mark) {
                Err(Error::Capturing { .. }) => return true,
                marked => self.is_lost |= marked.is_err(),
            }
            false
        });
    }

    pub(super) fn is_still_used(&self) -> bool {
        !self.deferred.is_empty() || self.users.iter().any(is_alive)
    }
}

fn is_alive(user: &Weak<()>) -> bool {
    !acquire_if(user.strong_count() == 0)
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.is_lost {
            tracing::error!(bytes = self.len, "a block with a use of no known end leaks");
            mem::forget(self.block.clone());
        }
    }
}
