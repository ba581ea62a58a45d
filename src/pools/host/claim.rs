//! Ownership of one block, with no element type: what every kind of host lease is made of.

use std::{alloc::Layout, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

use cudarc::driver::CudaContext;

use super::{Core, TablePool, cache::bump, dropped::Dropped};
use crate::base::error::Result;
use crate::cuda::{
    driver::{Event, Fault},
    order::Marker,
};
use crate::heap::{
    carve::{Block, Class, PAGE},
    central::Wait,
    source::{Hygiene, Source},
};

/// Gives empty leases an address that no block and no other object has.
#[repr(align(4096))]
struct Nowhere(#[expect(dead_code)] u8);
static NOWHERE: Nowhere = Nowhere(0);

pub(super) fn empty_address(align: usize) -> usize {
    if align > PAGE { align } else { (&raw const NOWHERE).expose_provenance() }
}

pub(super) struct Claim {
    /// `None` for an empty lease. It is a raw pointer, because cloning one `Arc` for each lease
    /// would cost 700 ns on 16 threads. The pool instead keeps itself alive while any block is
    /// held.
    core: Option<NonNull<Core>>,
    block: Block,
    /// Where the elements start in the block. Only types aligned beyond a page need it.
    offset: u32,
    /// Bytes of the block beyond the request.
    rounding: u32,
}

// SAFETY: a claim is the one owner of its block, and the pool is `Sync`.
unsafe impl Send for Claim {}
// SAFETY: the pool is `Sync`, and only the claim's one owner can give up or resize its block.
unsafe impl Sync for Claim {}

/// A request that is not empty, and that the limit can hold.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) class: Class,
    pub(super) bytes: usize,
    align: usize,
}

impl Request {
    /// `Ok(None)` if the request needs no memory.
    #[inline]
    pub(super) fn new(core: &Core, element: Layout, len: usize) -> Result<Option<Request>> {
        core.process.check()?;
        let (bytes, align) = (element.size() as u128 * len as u128, element.align());
        if bytes == 0 {
            return Ok(None);
        }
        let class = core.class_for(bytes, bytes + align.saturating_sub(PAGE) as u128)?;
        Ok(Some(Request { class, bytes: bytes as usize, align }))
    }
}

impl Claim {
    pub(super) fn empty(align: usize) -> Claim {
        let block = Block { addr: empty_address(align), id: 0, class: Class::from_index(0) };
        Claim { core: None, block, offset: 0, rounding: 0 }
    }

    /// A claim that needs no driver call and no wait. From the thread's own cache, it touches
    /// nothing that another thread writes.
    #[inline(always)]
    pub(super) fn warm(core: &Core, element: Layout, len: usize) -> Option<Claim> {
        let bytes = element.size().checked_mul(len).filter(|_| element.align() <= PAGE)?;
        core.with_recent_cache(
            #[inline(always)]
            |cache| {
                let block = cache.take(Class::of(bytes)?)?;
                let rounding = block.size() - bytes;
                bump(&cache.counters().rounding, rounding);
                Hygiene::allow(block.addr..block.addr + bytes);
                Some(Claim { core: Some(core.into()), block, offset: 0, rounding: rounding as u32 })
            },
        )
    }

    #[inline(never)]
    pub(super) fn new(core: &Core, element: Layout, len: usize, wait: Wait) -> Result<Claim> {
        let Some(request) = Request::new(core, element, len)? else {
            return Ok(Claim::empty(element.align()));
        };
        let block = match core.take_ready(request.class) {
            Some(block) => block,
            None => core.acquire(request.class, request.bytes, wait)?,
        };
        Claim::of(core, block, request)
    }

    /// A claim on memory that the pool has free now, if there is any. A miss is not counted as a
    /// refusal.
    pub(super) fn ready(core: &Core, element: Layout, len: usize) -> Option<Result<Claim>> {
        let request = Request::new(core, element, len).ok()??;
        Some(Claim::of(core, core.take_ready(request.class)?, request))
    }

    /// Claims a block that was just taken for `request`.
    #[inline]
    pub(super) fn of(core: &Core, block: Block, request: Request) -> Result<Claim> {
        let offset = block.addr.wrapping_neg() & (request.align - 1);
        let rounding = block.size() - request.bytes;
        core.count(|counters| &counters.rounding, rounding);
        let claim = Claim {
            core: Some(core.into()),
            block,
            offset: offset as u32,
            rounding: rounding as u32,
        };
        // SAFETY: the claim owns the block. If this fails, its drop poisons the block afresh.
        unsafe { core.tier.hygiene.verify(block.range())? };
        Hygiene::allow(claim.addr()..claim.addr() + request.bytes);
        Ok(claim)
    }

    #[inline(always)]
    pub(super) fn addr(&self) -> usize {
        self.block.addr + self.offset as usize
    }

    pub(super) fn is_empty(&self) -> bool {
        self.core.is_none()
    }

    #[inline(always)]
    fn core(&self) -> Option<&Core> {
        // SAFETY: the pool keeps itself alive until every claim has given up its block.
        self.core.map(|core| unsafe { core.as_ref() })
    }

    pub(super) fn source(&self) -> Option<Source> {
        self.core()?.tier.origin.map(|(source, _)| source)
    }

    pub(super) fn is_shared_with_children(&self) -> bool {
        let is_shared = |core: &Core| core.with_source(|source| source.is_shared_with_children());
        !matches!(self.source(), Some(Source::HugePages | Source::Managed))
            && self.core().is_some_and(is_shared)
    }

    pub(super) fn tables(&self) -> Option<&TablePool> {
        self.core()?.tier.tables.as_ref()
    }

    pub(super) fn starts_chunk(&self) -> bool {
        self.live_core().is_none_or(|core| core.starts_chunk(self.addr()))
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.core().is_some_and(|core| core.tier.is_mapped)
    }

    /// Readies the memory for work in this context.
    #[inline]
    pub(super) fn admit(&self, context: &CudaContext) -> Result<()> {
        let Some(core) = self.core() else { return Ok(()) };
        core.process.check()?;
        if core.tier.origin.is_some_and(|(_, device)| device != context.cu_device()) {
            core.with_source(|source| source.admit(context))?;
        }
        Ok(())
    }

    /// See [`Owned::prepare`](crate::cuda::flight::Owned::prepare).
    #[inline]
    pub(super) fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        let Some(core) = self.core() else { return Ok(Arc::new(Event::new(context)?)) };
        self.admit(context)?;
        Ok(core.tier.events.take(context)?)
    }

    #[inline]
    pub(super) fn recycle(&self, event: Arc<Event>) {
        if let Some(core) = self.core() {
            core.tier.events.give([event]);
        }
    }

    /// The bytes from the first element to the end of the block.
    pub(super) fn capacity(&self) -> usize {
        if self.is_empty() { 0 } else { self.block.size() - self.offset as usize }
    }

    /// The most that the capacity could grow to without moving. A slot cannot grow, and has `None`.
    pub(super) fn reach(&self) -> Option<usize> {
        Some(self.live_core()?.lock().reach(self.block)? - self.offset as usize)
    }

    /// Another claim of the same pool, from the memory that the pool has free now.
    pub(super) fn sibling(&self, element: Layout, len: usize) -> Option<Claim> {
        let core = self.live_core()?;
        let request = Request::new(core, element, len).ok()??;
        let take = || core.with_cache(|cache| cache.take(request.class));
        let block = take().or_else(|| core.take_ready(request.class))?;
        let logged = |error: &crate::base::error::Error| tracing::error!(%error, "found while moving a lease");
        Claim::of(core, block, request).inspect_err(logged).ok()
    }

    /// Moves the end of the block so that it holds `bytes` in whole pages, and says whether it
    /// could. Only the first `bytes` may be used afterwards, and only growing can give an error.
    pub(super) fn resize(&mut self, bytes: usize) -> Result<bool> {
        let (Some(core), old) = (self.live_core(), self.block) else { return Ok(false) };
        let pages = (self.offset as usize).saturating_add(bytes).checked_next_multiple_of(PAGE);
        let class = pages.filter(|&pages| pages <= core.limit()).and_then(Class::of);
        let Some(class) = class.map(|class| class.at_most(core.limit())) else { return Ok(false) };
        let (old_end, end) = (old.range().end, old.addr + class.size());
        if end < old_end {
            // SAFETY: the claim owns the tail, and its holder uses no more than `bytes` from now on.
            unsafe { core.tier.hygiene.returned(end..old_end) };
        }
        let Some(block) = core.lock().resize(old, class) else { return Ok(false) };
        let rounding = block.size() - bytes;
        core.count(|counters| &counters.rounding, rounding.wrapping_sub(self.rounding as usize));
        // SAFETY: these bytes have just been taken from the pool.
        let verified = unsafe { core.tier.hygiene.verify(old_end.min(end)..end) };
        (self.block, self.rounding) = (block, rounding as u32);
        Hygiene::forbid(self.addr() + bytes..end);
        Hygiene::allow(self.addr()..self.addr() + bytes);
        verified.map(|()| true)
    }

    fn live_core(&self) -> Option<&Core> {
        self.core().filter(|core| !core.process.forked())
    }

    /// Counts the block as in flight, or no longer.
    #[inline]
    pub(super) fn count_in_flight(&self, in_flight: bool) {
        if let Some(core) = self.core() {
            let size = self.block.size();
            core.count(
                |counters| &counters.in_flight,
                if in_flight { size } else { size.wrapping_neg() },
            );
        }
    }

    /// Gives the block back once the markers have been reached.
    #[inline]
    pub(super) fn drop_after(self, marker: Marker, more: Vec<Marker>) {
        let Some((core, block)) = self.into_block() else { return };
        let mut state = core.lock();
        state.copy_dropped(block);
        state.tier.inbox.push(Dropped { block, marker, more });
        core.unlock_and_maybe_end(state);
    }

    /// Gives up on the block for good.
    #[cold]
    pub(super) fn write_off(self, fault: Fault) {
        let Some((core, block)) = self.into_block() else { return };
        tracing::error!(%fault, bytes = block.size(), "a copy's block is written off");
        let mut state = core.lock();
        state.write_off(block, Some(fault));
        core.unlock_and_maybe_end(state);
    }

    /// Ends the claim without giving the block back. In a forked child there is nothing to do.
    #[inline]
    fn into_block(self) -> Option<(Arc<Core>, Block)> {
        let claim = ManuallyDrop::new(self);
        let core = claim.live_core()?;
        core.count(|counters| &counters.rounding, (claim.rounding as usize).wrapping_neg());
        Some((core.share(), claim.block))
    }
}

impl Drop for Claim {
    #[inline(always)]
    fn drop(&mut self) {
        let (Some(core), block, rounding) = (self.core, self.block, self.rounding) else { return };
        let rounding = (rounding as usize).wrapping_neg();
        Hygiene::forbid(block.range());
        // SAFETY: the pool is alive while the block is held. Once the block is cached, another
        // thread may end the pool, but this thread's own reference keeps the struct.
        let cached = unsafe { core.as_ref() }.with_recent_cache(
            #[inline(always)]
            |cache| cache.put_last(block).then(|| bump(&cache.counters().rounding, rounding)),
        );
        if cached.is_none() {
            // SAFETY: this claim held the block, and is over.
            unsafe { give_back(core, block.addr, block.id, block.class, rounding) }
        }
    }
}

/// # Safety
///
/// The caller holds the block, of this pool, and nothing uses it any more.
#[inline(never)]
unsafe fn give_back(core: NonNull<Core>, addr: usize, id: usize, class: Class, rounding: usize) {
    // The block is passed as separate fields, so that they travel in registers.
    let block = Block { addr, id, class };
    // SAFETY: as in `Claim::drop`.
    let cached = unsafe { core.as_ref() }.with_recent_cache(
        #[inline(always)]
        |cache| cache.put(block).then(|| bump(&cache.counters().rounding, rounding)),
    );
    if cached.is_none() {
        // SAFETY: the caller holds the block, and no cache has taken it.
        unsafe { pass_on(core, addr, id, class, rounding) }
    }
}

/// The rest of [`give_back`], kept apart so that its common case needs no stack frame.
///
/// # Safety
///
/// As for [`give_back`].
#[inline(never)]
unsafe fn pass_on(core: NonNull<Core>, addr: usize, id: usize, class: Class, rounding: usize) {
    let block = Block { addr, id, class };
    // SAFETY: as in `Claim::drop`.
    let cached = unsafe { core.as_ref() }.with_cache(|cache| {
        cache.put_or_pass_on(block).then(|| bump(&cache.counters().rounding, rounding))
    });
    if cached.is_none() {
        // SAFETY: the caller holds the block, and no cache has taken it. A pool with hygiene has
        // no caches, so this always runs for one.
        unsafe { give_to_heap(core, block, rounding) };
    }
}

/// # Safety
///
/// As for [`give_back`].
#[cold]
unsafe fn give_to_heap(core: NonNull<Core>, block: Block, rounding: usize) {
    // SAFETY: the pool is alive while the block is held, and from then on by this count.
    let core = unsafe { core.as_ref() }.share();
    if core.process.forked() {
        return;
    }
    core.count(|counters| &counters.rounding, rounding);
    // SAFETY: the caller holds the block, and nothing reads or writes it any more.
    unsafe { core.tier.hygiene.returned(block.range()) };
    let mut state = core.lock();
    state.give(block);
    core.unlock_and_maybe_end(state);
}
