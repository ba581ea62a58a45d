//! The queued work that uses one block, and the order that new work must keep with it.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;

use super::lease_fences::LeaseFences;
use crate::cuda::{
    driver::{Fault, Scope, StreamId, StreamRef, StreamState, stream},
    order::{Access, FEW, Fence, Recorder},
};

/// Why a block cannot be leased again.
#[derive(Clone, Copy)]
pub(super) enum Retired {
    /// A graph has its address.
    Captured,
    /// Some use was not recorded.
    Lost(Option<Fault>),
}

/// The lease's own stream. Callers may keep using the address there after cudarc's guard drops, so
/// an event is recorded on it before another stream gets the block.
enum LeaseStream {
    Legacy,
    Created(Weak<CudaStream>),
}

#[derive(Default)]
pub(super) struct Uses {
    /// The work of earlier owners of these bytes. Every use waits for it.
    inherited: Vec<Arc<Fence>>,
    /// The work of this lease, and of earlier ones on the same stream.
    pub(super) current: LeaseFences,
    /// Whether some fence in `current` follows all of `inherited`.
    covered: bool,
    /// The recorder's count of failures when cudarc was first given a guard.
    guarded_since: Option<u32>,
    /// Kernel arguments that have not recorded their use yet.
    pub(super) open: u32,
    pub(super) retired: Option<Retired>,
    unrecorded: Option<(StreamId, LeaseStream)>,
}

impl Uses {
    pub(super) fn after(inherited: Vec<Arc<Fence>>) -> Uses {
        Uses { inherited, ..Uses::default() }
    }

    /// Orders `stream` after the conflicting work, and returns the fence to record after the new
    /// work. A capturing stream, or one of another context, can have no fence.
    pub(super) fn begin<'s>(
        &mut self,
        recorder: &Arc<Recorder>,
        stream: impl Into<StreamRef<'s>>,
        access: Access,
    ) -> Result<Option<&Arc<Fence>>, Fault> {
        let stream = stream.into();
        let id = StreamState::of(stream)?.id();
        if self.unrecorded.as_ref().is_some_and(|(home, _)| !id.is_some_and(|id| id.is(*home))) {
            self.record_lease_stream(recorder);
        }
        self.check_guards(recorder);
        if let Some(Retired::Lost(Some(fault))) = self.retired {
            return Err(fault);
        }
        self.current.prune();
        if self.inherited.len() > FEW {
            self.inherited.retain(|fence| !fence.is_done());
        }
        // The fences to replace are chosen before waiting, since another view's guard may still record one.
        let replaced = match (access, id) {
            (Access::Write, Some(id)) => self.current.replaceable(id),
            _ => Vec::new(),
        };
        let mut conflicts = self.inherited.iter().chain(self.current.conflicts(access, id));
        let Some(id) = id else {
            self.retired.get_or_insert(Retired::Captured);
            // A graph cannot wait for an event from outside it.
            return conflicts.try_for_each(|fence| fence.event().wait()).map(|()| None);
        };
        let scope = Scope::enter(stream.context())?;
        for fence in conflicts.filter(|fence| !fence.stream.is(id)) {
            fence.event().hold_back(stream, &scope)?;
        }
        if stream.context().cu_ctx() != recorder.context.cu_ctx() {
            return Ok(None);
        }

        let make = || recorder.fence(stream, id);
        let inherits = !self.inherited.is_empty() && (access == Access::Write || !self.covered);
        if inherits || !replaced.is_empty() {
            // Recorded now as well, so that it covers them even if the caller gives up.
            self.current.fence(access, (stream, id), make)?.event().record(stream, &scope)?;
            self.covered = true;
            if access == Access::Write {
                self.inherited.clear();
                self.current.forget(&replaced);
            }
        }
        self.current.fence(access, (stream, id), make).map(Some)
    }

    /// Notes that one of cudarc's guards will record a use. If that fails, only the recorder sees it.
    pub(super) fn expect_guard(&mut self, recorder: &Recorder) {
        self.guarded_since.get_or_insert_with(|| recorder.failures().0);
    }

    fn check_guards(&mut self, recorder: &Recorder) {
        if let Some(since) = self.guarded_since
            && let (now, fault) = recorder.failures()
            && now != since
        {
            self.retired = Some(Retired::Lost(fault));
        }
    }

    /// Ends the lease, which was taken on `home`.
    #[inline]
    pub(super) fn end(&mut self, recorder: &Arc<Recorder>, home: &Arc<CudaStream>, id: StreamId) {
        self.current.unshare();
        if std::mem::take(&mut self.covered) {
            self.inherited.clear();
        }
        if self.open > 0 {
            self.retired = Some(Retired::Lost(None));
        }
        if self.guarded_since.is_some() {
            self.check_guards(recorder);
            self.guarded_since = None;
            // Code written for `CudaSlice` may drop the guard first and go on using the address on
            // the buffer's own stream. That needs a fence only if the block leaves the stream.
            // But no other thread can reach a per-thread stream, so there it is recorded now.
            if !stream::is_per_thread(home) {
                let created = || LeaseStream::Created(Arc::downgrade(home));
                self.unrecorded = Some((
                    id,
                    if stream::is_default(home) { LeaseStream::Legacy } else { created() },
                ));
            } else if StreamState::of(home).is_ok_and(|now| now == StreamState::Running(id)) {
                self.follow(recorder, home);
            }
        }
    }

    /// Makes every later use wait for all that is queued on `stream` now.
    pub(super) fn follow(&mut self, recorder: &Arc<Recorder>, stream: &CudaStream) {
        recorder.mark(stream).transpose().into_iter().for_each(|work| self.follow_fence(work));
    }

    /// Makes every later use wait for a fence, or retires the block if that could not be recorded.
    pub(super) fn follow_fence(&mut self, work: Result<Arc<Fence>, Fault>) {
        match work {
            Ok(fence) => {
                self.inherited.retain(|earlier| !earlier.stream.is(fence.stream));
                self.inherited.push(fence);
                self.covered = false;
            }
            Err(fault) => self.retired = Some(Retired::Lost(Some(fault))),
        }
    }

    /// Records the event that [`LeaseStream`] puts off, before another stream gets the block.
    pub(super) fn record_lease_stream(&mut self, recorder: &Arc<Recorder>) {
        let stream = self.unrecorded.take().and_then(|(_, unrecorded)| match unrecorded {
            LeaseStream::Legacy => Some(recorder.context.default_stream()),
            LeaseStream::Created(stream) => stream.upgrade(),
        });
        if let Some(stream) = stream {
            self.follow(recorder, &crate::cuda::driver::RestoreContextOnDrop::from(stream));
        }
    }

    /// Whether the ended lease was used on any stream but `home`.
    #[inline]
    pub(super) fn was_used_off(&self, home: StreamId) -> bool {
        self.current.fences().any(|fence| fence.stream != home)
    }

    /// Forgets ended work of other streams, and says whether a use on `stream` would wait for none.
    pub(super) fn is_ready_for(&mut self, stream: StreamId) -> bool {
        let pending = |fence: &Arc<Fence>| fence.stream == stream || !fence.is_done();
        self.inherited.retain(pending);
        self.current.extract(|fence| !pending(fence)).for_each(drop);
        self.fences().all(|fence| fence.stream == stream)
    }

    /// Makes the block's next lease, on `home`, wait for the ended lease's work on other streams.
    pub(super) fn inherit_other_streams(&mut self, home: StreamId) {
        self.inherited.extend(self.current.extract(|fence| fence.stream != home));
    }

    pub(super) fn fences(&self) -> impl Iterator<Item = &Arc<Fence>> {
        self.inherited.iter().chain(self.current.fences())
    }
}
