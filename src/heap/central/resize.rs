//! Going to the source: growing, trading, trimming and tearing down. One thread does so at a
//! time, and holds no lock meanwhile.

use std::{ops::Range, thread, time::Instant};

use super::{Central, ChunkEvent, Guard, Tier};
use crate::base::{
    error::{Error, Result},
    sizes::MIB,
};
use crate::heap::carve::{Addition, Heap, Leaving, PAGE};

/// The driver pins no less than this, so a reserve is not split any further.
const SMALLEST_PART: usize = 2 * MIB;

impl<T: Tier> Central<T> {
    /// Takes the reserve, and starts the clock for idle memory.
    pub(crate) fn start(&self, reserve: usize) -> Result<()> {
        let addition = self.lock().heap.plan_reserve(reserve);
        match addition {
            Some(Addition::Chunk { wanted, .. }) => self.reserve_in_parts(wanted)?,
            Some(pieces) => self.add(&pieces, |addr, len| self.lock().add_chunk(addr, len))?,
            None => {}
        }
        let mut state = self.lock();
        state.heap.mark_reserve();
        state.heap.watch_free_chunks();
        match self.idle {
            Some(_) => self.start_helper(&mut state).map_err(|cause| Error::Thread { cause }),
            None => Ok(()),
        }
    }

    /// Takes `bytes` as one chunk, or else in parts of the largest power of two that is granted.
    fn reserve_in_parts(&self, bytes: usize) -> Result<()> {
        let add = |len| self.pin(len).map(|addr| self.lock().add_chunk(addr, len));
        let Err(refusal) = add(bytes) else { return Ok(()) };
        // Where there is not that much memory, parts would only fill it up before they failed.
        if !refusal.may_be_for_size() || bytes > self.with_source(|source| source.capacity()) {
            return Err(refusal);
        }
        let halves =
            std::iter::successors(Some(bytes.next_power_of_two() / 2), |len| Some(len / 2));
        let granted = halves.take_while(|&len| len >= SMALLEST_PART).find(|&len| add(len).is_ok());
        let Some(part) = granted else { return Err(refusal) };
        (part..bytes)
            .step_by(part)
            .try_for_each(|done| add(part.min(bytes - done)))
            .or(Err(refusal))
    }

    /// Grows for the waiter that the queue has just picked, unless there are wakers to call first.
    pub(super) fn grow(&self, mut state: Guard<'_, T>) {
        let ticket = state.queue.grower.expect("the caller has checked");
        let class = state.queue.waiter(ticket).class;
        // A later request may have been served from a chunk that this one meant to trade.
        let plan = state.heap.plan(class, state.fairness.closed_to(ticket));
        let Some(plan) = plan.filter(|_| state.queue.to_wake.is_empty()) else { return };
        let traded = state.heap.withdraw(&plan.traded);
        state.resizer = Some(thread::current().id());
        drop(state);

        // New memory enters the heap in one step with serving the queue, so that the waiter it
        // was meant for gets it.
        let mut added = Vec::new();
        let mut add = |addition: &Addition| self.add(addition, |addr, len| added.push((addr, len)));
        let mut result = self.release(traded).and_then(|_| add(&plan.addition));
        if let (Err(Error::OutOfMemory { .. }), Addition::Chunk { .. }) = (&result, &plan.addition)
        {
            // The system ran out below the pool's limit, so trade free chunks as if at that limit.
            T::collect(self, true);
            let mut state = self.lock();
            let needed = state.queue.contains(ticket) && !state.heap.fits(class);
            let free = if needed { state.heap.free_chunks() } else { Vec::new() };
            let traded = state.heap.withdraw(&free);
            drop(state);
            if !traded.is_empty() {
                result =
                    (self.release(traded).and_then(|_| self.with_source(|s| s.finish_releases())))
                        .and_then(|()| add(&plan.addition));
            }
        }

        let mut state = self.lock();
        added.into_iter().for_each(|(addr, len)| state.add_chunk(addr, len));
        if let Err(Error::OutOfMemory { reserved, .. }) = &mut result {
            *reserved = state.heap.reserved();
        }
        if let Some(waiter) = state.queue.get_mut(ticket) {
            waiter.failure = result.err();
        }
        self.end_resize(state);
        self.collect_for_queue();
    }

    fn add(&self, addition: &Addition, mut added: impl FnMut(usize, usize)) -> Result<()> {
        match *addition {
            Addition::Pieces(ref pieces) => {
                let (started, mut count) = (Instant::now(), 0);
                let result = self.with_source(|source| source.map(pieces, &mut count));
                self.took_from_source(&pieces[..count], result.as_ref().err(), started);
                pieces[..count].iter().for_each(|piece| added(piece.start, piece.len()));
                result
            }
            Addition::Chunk { mut wanted, least } => loop {
                match self.pin(wanted) {
                    Err(Error::OutOfMemory { .. }) if wanted > least => {
                        wanted = (wanted / 2 / least * least).max(least);
                        debug_assert!(wanted.is_multiple_of(PAGE));
                    }
                    result => return result.map(|addr| added(addr, wanted)),
                }
            },
        }
    }

    fn pin(&self, bytes: usize) -> Result<usize> {
        let started = Instant::now();
        let result = self.with_source(|source| source.acquire(bytes));
        let chunk = result.as_ref().ok().map(|&addr| addr..addr + bytes);
        self.took_from_source(chunk.as_slice(), result.as_ref().err(), started);
        result
    }

    /// Readies and reports the chunks that the source has just given, and its failure to give more.
    fn took_from_source(&self, chunks: &[Range<usize>], failure: Option<&Error>, started: Instant) {
        if let Some(hygiene) = self.tier.hygiene() {
            // SAFETY: a tier with hygiene has host memory, and these chunks are not in the heap yet.
            chunks.iter().for_each(|chunk| unsafe { hygiene.chunk_added(chunk.clone()) });
        }
        let (took, bytes) = (started.elapsed(), chunks.iter().map(Range::len).sum::<usize>());
        match failure {
            None => tracing::debug!(bytes, ?took, "grew the pool"),
            Some(error) => tracing::debug!(%error, "could not grow the pool"),
        }
        chunks
            .iter()
            .for_each(|chunk| self.observer.read().report(ChunkEvent::Added(chunk.clone())));
        let counters = &mut self.lock().counters;
        counters.pin_calls += chunks.len() as u64 + u64::from(failure.is_some());
        counters.pin_time += took;
    }

    /// Gives chunks back, all that can be. Returns their bytes, or the first failure.
    fn release(&self, chunks: Vec<Leaving>) -> Result<usize> {
        let mut released = Ok(0);
        for chunk in chunks {
            let bytes = chunk.range.len();
            self.observer.read().report(ChunkEvent::Removing(chunk.range.clone()));
            if let Some(hygiene) = self.tier.hygiene() {
                // SAFETY: a tier with hygiene has host memory, and the heap has withdrawn the chunk.
                unsafe { hygiene.chunk_leaving(chunk.range.clone()) };
            }
            // SAFETY: the heap withdraws only chunks with no block taken, and carves them no more.
            match self.with_source(|source| unsafe { source.release(chunk.range.clone()) }) {
                Ok(()) => {
                    tracing::debug!(bytes, "gave back a chunk");
                    self.lock().heap.remove_chunk(chunk);
                    released = released.map(|total| total + bytes);
                }
                Err(error) => {
                    tracing::warn!(bytes, %error, "could not give back a chunk; it is written off");
                    let mut state = self.lock();
                    state.heap.write_off(chunk);
                    state.written_off += bytes;
                    released = released.and(Err(error));
                }
            }
        }
        released
    }

    /// Gives back free chunks, largest first, until at most `target` bytes are reserved.
    pub(crate) fn trim_to(&self, target: usize) -> Result<usize> {
        self.process.check()?;
        if self.with_source(|source| source.is_fixed()) { Ok(0) } else { self.release_to(target) }
    }

    /// Gives back every free chunk that is no part of the reserve.
    pub(crate) fn trim_to_reserve(&self) -> Result<usize> {
        self.process.check()?;
        self.shrink(true, |heap, mut free| {
            free.retain(|chunk| !heap.is_reserve(chunk));
            free
        })
    }

    fn release_to(&self, target: usize) -> Result<usize> {
        self.shrink(true, |heap, mut free| {
            let (mut chosen, mut reserved) = (Vec::new(), heap.reserved());
            while reserved > target && !free.is_empty() {
                // The smallest chunk that is enough, or else the largest.
                let enough = free.iter().position(|chunk| chunk.len() >= reserved - target);
                let chunk = free.remove(enough.unwrap_or(free.len() - 1));
                reserved -= chunk.len();
                chosen.push(chunk);
            }
            chosen
        })
    }

    /// Takes all that the tier holds, and gives back the free chunks that `choose` picks. It is
    /// shown the heap and those chunks, shortest first. Unless it may `wait`, chunks that the
    /// GPU is still using are left out.
    pub(super) fn shrink(
        &self,
        wait: bool,
        choose: impl FnOnce(&mut Heap, Vec<Range<usize>>) -> Vec<Range<usize>>,
    ) -> Result<usize> {
        T::collect(self, true);
        // This wait comes before the resize begins, so that a stuck stream holds up no one's
        // growth.
        let mut busy = self.lock().heap.free_chunks();
        busy.retain(|chunk| !self.with_source(|source| source.is_drained(chunk.clone(), wait)));
        let mut state = self.lock();
        while state.resizer.is_some() {
            state.wait(None);
        }
        self.disable_caches(&mut state);
        state.serve();
        let mut free = state.heap.free_chunks();
        free.retain(|chunk| wait || !busy.contains(chunk));
        let chosen = choose(&mut state.heap, free);
        let leaving = state.heap.withdraw(&chosen);
        if leaving.is_empty() {
            return Ok(0);
        }
        state.resizer = Some(thread::current().id());
        drop(state);
        let released = self.release(leaving);
        self.end_resize(self.lock());
        self.with_source(|source| source.finish_releases()).and(released)
    }

    fn end_resize(&self, mut state: Guard<'_, T>) {
        state.resizer = None;
        self.changed.notify_all();
    }

    /// Gives back all that can be. The last owner calls this, once no block can still come back.
    pub(crate) fn tear_down(&self) {
        if !self.stop_helper() {
            return;
        }
        if let Err(error) = self.process.check().and_then(|()| self.release_to(0)) {
            tracing::warn!(%error, "could not give back all memory when the pool was dropped");
        }
        let observer = std::mem::take(&mut *self.observer.write());
        drop(observer);
        let source = self.source.write().take();
        let leaked = self.lock().heap.reserved();
        if leaked > 0 {
            tracing::warn!(leaked, "the GPU may still use some of the pool's memory, so it leaks");
            // Dropping the source could destroy its context, which would free memory that is still
            // in use.
            std::mem::forget(source);
        }
    }
}

impl<T: Tier> super::State<T> {
    fn add_chunk(&mut self, addr: usize, len: usize) {
        self.heap.add_chunk(addr, len);
        self.counters.peak_reserved = self.counters.peak_reserved.max(self.heap.reserved());
        debug_assert!(self.heap.reserved() <= self.heap.limit());
    }
}
