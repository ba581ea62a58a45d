//! Which work each use of a device block waits for. These always run on the stand-in driver.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};

use super::{
    chunks::FreeFences,
    uses::{Retired, Uses},
};
use crate::cuda::{
    driver::{Event, Scope, StreamId, StreamState, memory},
    order::{
        Access::{self, Read, Write},
        FEW, Fence, Guards, Recorder,
    },
};

/// Streams that run nothing until the test lets them, so that every wait shows.
struct Rig {
    recorder: Arc<Recorder>,
    streams: Vec<Arc<CudaStream>>,
    /// A pinned flag for each stream, which it waits for.
    flags: usize,
}

impl Rig {
    fn new(streams: usize) -> Rig {
        // The flags are never freed, so their context must last.
        static CONTEXT: OnceLock<Arc<CudaContext>> = OnceLock::new();
        CONTEXT.get_or_init(|| crate::cuda::driver::context(0).unwrap());
        let context = crate::cuda::driver::context(0).unwrap();
        // SAFETY: there are no slices. With tracking on, a new stream would wait for other tests.
        unsafe { context.disable_event_tracking() };
        let flags = memory::alloc_host(&context, 4 * streams).unwrap();
        let shut = |index| {
            let (stream, flag) = (context.new_stream().unwrap(), flags + 4 * index);
            // SAFETY: the flag is in pinned memory that is never freed.
            unsafe {
                (flag as *mut u32).write(0);
                sys::cuStreamWaitValue32_v2(stream.cu_stream(), flag as u64, 1, 0)
                    .result()
                    .unwrap();
            }
            stream
        };
        let streams = (0..streams).map(shut).collect();
        Rig { recorder: Recorder::new(&context).unwrap(), streams, flags }
    }

    fn id(&self, stream: usize) -> StreamId {
        StreamState::of(&self.streams[stream]).unwrap().id().unwrap()
    }

    /// Queues a use, as a kernel's argument does.
    fn queue(&self, uses: &mut Uses, stream: usize, access: Access) {
        let stream = &self.streams[stream];
        let fence = uses.begin(&self.recorder, stream, access).unwrap().unwrap();
        fence.event().record(stream, &Scope::enter(stream.context()).unwrap()).unwrap();
    }

    fn uses(&self, program: &[(usize, Access)]) -> Uses {
        let mut uses = Uses::default();
        program.iter().for_each(|&(stream, access)| self.queue(&mut uses, stream, access));
        uses
    }

    /// Whether a stream's fence would be kept if the last stream wrote now.
    fn survives_a_write(&self, uses: &Uses, stream: usize) -> bool {
        let fence = uses.current.fences().find(|fence| fence.stream == self.id(stream)).unwrap();
        !uses.current.replaceable(self.id(self.streams.len() - 1)).contains(&Arc::as_ptr(fence))
    }

    fn fence(&self, stream: usize) -> Arc<Fence> {
        self.recorder.mark(&self.streams[stream]).unwrap().unwrap()
    }

    fn open(&self, stream: usize) {
        let flag = (self.flags + 4 * stream) as *mut u32;
        // SAFETY: the flag is in pinned memory that is never freed, and is only used atomically.
        unsafe { std::sync::atomic::AtomicU32::from_ptr(flag) }
            .store(1, std::sync::atomic::Ordering::SeqCst);
    }

    /// Opens all streams but `shut`, and says which of them can then reach their end.
    fn finishing_without(&self, shut: usize) -> Vec<usize> {
        let (context, all) = (&self.recorder.context, 0..self.streams.len());
        all.clone().filter(|&stream| stream != shut).for_each(|stream| self.open(stream));
        let ends = Vec::from_iter(all.clone().map(|stream| self.fence(stream)));
        // The stand-in gives every stream a turn in each round, and these take a round each.
        let (clock, tick) = (context.new_stream().unwrap(), Event::new(context).unwrap());
        for _ in 0..=self.streams.len() {
            tick.get().record(&clock, &Scope::enter(context).unwrap()).unwrap();
            tick.get().synchronize().unwrap();
        }
        all.filter(|&stream| ends[stream].is_done()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        (0..self.streams.len()).for_each(|stream| self.open(stream));
    }
}

#[test]
fn only_two_reads_may_overlap() {
    for (first, second) in [(Read, Read), (Read, Write), (Write, Read), (Write, Write)] {
        let rig = Rig::new(2);
        rig.uses(&[(0, first), (1, second)]);
        assert_eq!(rig.finishing_without(0) == [1], first == Read && second == Read);
    }
}

#[test]
fn a_write_follows_every_reader_however_many_there_are() {
    for (readers, shut) in [(2, 0), (2, 1), (3 * FEW, 0), (3 * FEW, 3 * FEW - 1)] {
        let rig = Rig::new(readers + 2);
        let mut uses = rig.uses(&Vec::from_iter((0..readers).map(|stream| (stream, Read))));
        rig.queue(&mut uses, readers, Write);
        assert_eq!(uses.fences().count(), if readers > FEW { 1 } else { readers + 1 });
        rig.queue(&mut uses, readers + 1, Read);
        assert!(rig.finishing_without(shut).into_iter().eq((0..readers).filter(|&s| s != shut)));
    }
}

#[test]
fn ended_reads_are_forgotten_but_not_while_a_guard_or_an_argument_has_them() {
    let rig = Rig::new(10 * FEW);
    let mut uses = rig.uses(&[(0, Read)]);
    uses.current.add_guard(Read, rig.id(0));
    let argument = uses.begin(&rig.recorder, &rig.streams[1], Read).unwrap().cloned();
    let read_on = |uses: &mut Uses, streams: std::ops::Range<usize>| {
        for stream in streams {
            rig.open(stream);
            rig.queue(uses, stream, Read);
            rig.streams[stream].synchronize().unwrap();
            assert!(uses.fences().count() <= FEW + 1);
        }
        [0, 1, 2].map(|stream| uses.fences().any(|fence| fence.stream == rig.id(stream)))
    };
    assert_eq!(read_on(&mut uses, 0..5 * FEW), [true, true, false]);
    drop(argument);
    uses.current.unshare();
    assert_eq!(read_on(&mut uses, 5 * FEW..10 * FEW), [false; 3]);
}

#[test]
fn every_use_follows_the_blocks_earlier_owners() {
    for access in [Read, Write] {
        let rig = Rig::new(4);
        let mut uses = Uses::after(vec![rig.fence(0)]);
        rig.queue(&mut uses, 1, access);
        rig.queue(&mut uses, 2, Read);
        uses.end(&rig.recorder, &rig.streams[1], rig.id(1));
        assert!(uses.fences().all(|fence| fence.stream != rig.id(0)), "newer fences stand for it");
        assert_eq!(rig.finishing_without(0), [3]);
    }
}

#[test]
fn an_unused_lease_passes_on_what_it_inherited() {
    let rig = Rig::new(3);
    let mut uses = Uses::after(vec![rig.fence(0)]);
    uses.end(&rig.recorder, &rig.streams[1], rig.id(1));
    rig.queue(&mut uses, 1, Read);
    assert_eq!(rig.finishing_without(0), [2]);
}

#[test]
fn the_next_lease_waits_even_for_reads_on_other_streams() {
    let rig = Rig::new(3);
    let mut uses = rig.uses(&[(1, Read)]);
    assert!(!uses.was_used_off(rig.id(1)) && uses.is_ready_for(rig.id(1)));
    rig.queue(&mut uses, 0, Read);
    assert!(uses.was_used_off(rig.id(1)) && !uses.is_ready_for(rig.id(1)));
    uses.inherit_other_streams(rig.id(1));
    rig.queue(&mut uses, 1, Read);
    assert_eq!(rig.finishing_without(0), [2]);
    rig.open(0);
    rig.streams[1].synchronize().unwrap();
    assert!(uses.is_ready_for(rig.id(1)) && !uses.was_used_off(rig.id(1)));
    assert_eq!(uses.fences().count(), 1, "its own stream's fence is kept for reuse");
}

#[test]
fn a_lease_that_gave_out_a_guard_is_followed_to_the_end_of_its_own_stream() {
    for (guarded, finishing) in [(true, &[][..]), (false, &[1])] {
        let (rig, mut uses) = (Rig::new(2), Uses::default());
        if guarded {
            uses.expect_guard(&rig.recorder);
        }
        uses.end(&rig.recorder, &rig.streams[0], rig.id(0));
        rig.queue(&mut uses, 0, Read);
        assert_eq!(uses.fences().count(), 1, "its own stream needs no extra event");
        rig.queue(&mut uses, 1, Read);
        assert_eq!(rig.finishing_without(0), finishing);
    }
}

#[test]
fn a_guards_fence_is_kept_until_its_stream_is_known_to_be_gone() {
    let (rig, mut uses) = (Rig::new(1), Uses::default());
    let context = &rig.recorder.context;
    let mut guard_on = |stream: &CudaStream| {
        let id = uses.begin(&rig.recorder, stream, Read).unwrap().unwrap().stream;
        uses.current.add_guard(Read, id);
        uses.fences().count()
    };
    // Other tests may take a freed handle first, so only most of these reuse one.
    let most = (0..100 * FEW).map(|_| guard_on(&context.new_stream().unwrap())).max().unwrap();
    assert!((FEW + 1..25 * FEW).contains(&most), "{most}");
    let lasting = Vec::from_iter((0..50 * FEW).map(|_| context.new_stream().unwrap()));
    assert!(lasting.iter().map(|stream| guard_on(stream)).last() >= Some(lasting.len()));
}

#[test]
fn many_inherited_fences_are_pruned_of_ended_ones_only() {
    let rig = Rig::new(2 * FEW + 2);
    let mut uses = Uses::after((0..2 * FEW).map(|stream| rig.fence(stream)).collect());
    for stream in 1..2 * FEW {
        rig.open(stream);
        rig.streams[stream].synchronize().unwrap();
    }
    rig.queue(&mut uses, 2 * FEW, Read);
    assert_eq!(uses.fences().count(), 2);
    assert!(!rig.finishing_without(0).contains(&(2 * FEW)));
}

#[test]
fn following_a_stream_replaces_only_that_streams_fence() {
    let rig = Rig::new(2);
    let mut uses = Uses::after(vec![rig.fence(0), rig.fence(1)]);
    uses.follow(&rig.recorder, &rig.streams[1]);
    assert!(uses.fences().map(|fence| fence.stream).eq([rig.id(0), rig.id(1)]));
}

#[test]
fn a_guard_that_could_not_record_retires_the_block() {
    let (rig, mut uses) = (Rig::new(1), Uses::default());
    uses.expect_guard(&rig.recorder);
    rig.queue(&mut uses, 0, Read);
    let failure = DriverError(sys::CUresult::CUDA_ERROR_UNKNOWN);
    rig.fence(0).cudarc_event().context().record_err::<()>(Err(failure));
    assert!(uses.begin(&rig.recorder, &rig.streams[0], Read).is_err());
}

#[test]
fn a_guard_from_before_an_exclusive_borrow_no_longer_keeps_its_fence() {
    let keeps_fence = |borrowed_between| {
        let (rig, mut uses) = (Rig::new(FEW + 2), Uses::default());
        rig.queue(&mut uses, 0, Read);
        uses.current.add_guard(Read, rig.id(0));
        if borrowed_between {
            uses.current.unshare();
        }
        // The pool's own calls say when their guard is gone, which cudarc's do not.
        Guards::of_latest(uses.current.add_guard(Read, rig.id(0)).cudarc_event()).unwrap().remove();
        (1..=FEW).for_each(|stream| rig.queue(&mut uses, stream, Read));
        rig.survives_a_write(&uses, 0)
    };
    assert_eq!([false, true].map(keeps_fence), [true, false]);
}

#[test]
fn a_guard_keeps_its_fence_only_if_it_came_after_the_last_exclusive_borrow() {
    let keeps_fence = |guard_is_later: bool| {
        let rig = Rig::new(FEW + 2);
        let mut uses = rig.uses(&Vec::from_iter((0..=FEW).map(|stream| (stream, Read))));
        uses.current.unshare();
        uses.current.add_guard(Read, rig.id(0));
        if !guard_is_later {
            uses.current.unshare();
        }
        rig.survives_a_write(&uses, 0)
    };
    assert_eq!([true, false].map(keeps_fence), [true, false]);
}

#[test]
fn only_a_write_takes_the_place_of_inherited_fences_while_the_lease_lasts() {
    let rig = Rig::new(2);
    let mut uses = Uses::after(vec![rig.fence(0)]);
    let inherits = [Read, Read, Write].map(|access| {
        rig.queue(&mut uses, 1, access);
        uses.fences().any(|fence| fence.stream == rig.id(0))
    });
    assert_eq!(inherits, [true, true, false]);
}

#[test]
fn a_lease_of_the_per_thread_stream_is_followed_as_it_ends() {
    let (rig, mut uses) = (Rig::new(1), Uses::default());
    let home = rig.recorder.context.per_thread_stream();
    let id = StreamState::of(&home).unwrap().id().unwrap();
    uses.expect_guard(&rig.recorder);
    uses.end(&rig.recorder, &home, id);
    assert!(uses.fences().map(|fence| fence.stream).eq([id]));
}

#[test]
fn a_forgotten_kernel_argument_retires_the_block() {
    let (rig, mut uses) = (Rig::new(1), Uses::default());
    uses.end(&rig.recorder, &rig.streams[0], rig.id(0));
    assert!(uses.retired.is_none());
    uses.open = 1;
    uses.end(&rig.recorder, &rig.streams[0], rig.id(0));
    assert!(matches!(uses.retired, Some(Retired::Lost(None))));
}

#[test]
fn fences_of_free_memory_follow_its_bytes_through_splits_and_merges() {
    let (rig, free) = (Rig::new(2), FreeFences::default());
    free.insert(100..200, vec![rig.fence(0)]);
    free.insert(200..300, vec![rig.fence(1)]);
    let take = |range| {
        let fences = free.remove(range);
        [0, 1].map(|stream| fences.iter().filter(|fence| fence.stream == rig.id(stream)).count())
    };
    let ranges = [0..100, 300..400, 140..160, 140..160, 250..251, 0..260, 0..400, 0..400];
    let expected = [[0, 0], [0, 0], [1, 0], [0, 0], [0, 1], [1, 1], [0, 1], [0, 0]];
    assert_eq!(ranges.map(take), expected);
}
