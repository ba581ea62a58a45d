//! No block, on either side, is reused or freed under a copy.

use crate::support::*;

fn overwriting_spares_a_dropped_upload(stream: &Arc<CudaStream>) {
    let pool = Pool::builder().limit(16 * MIB).reserve(16 * MIB).build(stream.context()).unwrap();
    let mut slice = zeros(stream, MIB);
    let gate = Gate::shut(stream);
    drop(filled(&pool, 1, MIB).upload(&mut slice, stream).unwrap());
    on_threads(8, |_| (0..1000).for_each(|_| drop(filled(&pool, 2, MIB))));
    gate.open();
    assert_all(&read(stream, &slice), 1);
}

/// Uploads into a slice of another stream, drops both, and has that stream reuse the memory.
fn slice_outlasts_the_upload(context: &Arc<CudaContext>, gated: Arc<CudaStream>) {
    let (pool, owner) =
        (Pool::builder().limit(4 * MIB).build(context).unwrap(), context.new_stream().unwrap());
    let (mut slice, lease) = (zeros(&owner, MIB), filled(&pool, 1, MIB));
    let gate = Gate::shut(&gated);
    let copy = lease.upload(&mut slice, &gated).unwrap();
    drop((gated, slice));
    let successor = owner.alloc_zeros::<u8>(MIB).unwrap();
    gate.holds_back(|| owner.synchronize().unwrap());
    copy.wait().unwrap();
    assert_all(&read(&owner, &successor), 0);
}

tests!(
    #[needs(Driver)]
    fn a_dropped_upload_is_not_overwritten() {
        overwriting_spares_a_dropped_upload(&context().new_stream().unwrap());
    }

    #[needs(Driver)]
    fn a_dropped_upload_is_not_overwritten_on_the_default_stream() {
        overwriting_spares_a_dropped_upload(&context().default_stream());
    }

    #[needs(Driver)]
    fn a_dropped_upload_is_not_overwritten_on_the_per_thread_stream() {
        overwriting_spares_a_dropped_upload(&context().per_thread_stream());
    }

    #[needs(Driver)]
    fn a_dropped_upload_is_not_overwritten_with_tracking_off() {
        overwriting_spares_a_dropped_upload(&untracked_context().new_stream().unwrap());
    }

    /// Both threads' streams have one handle. The later copy's end must not vouch for the earlier.
    #[needs(Driver)]
    fn per_thread_streams_are_not_mistaken_for_each_other() {
        let pool = Pool::builder().limit(2 * MIB).reserve(2 * MIB).build(&context()).unwrap();
        let stream = context().per_thread_stream();
        let (mut slice, mut other) = (zeros(&stream, MIB), zeros(&stream, MIB));
        let gate = Gate::shut(&stream);
        drop(filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..50)
                    .for_each(|_| drop(filled(&pool, 2, MIB).upload(&mut other, &stream).unwrap()));
                gate.open();
                stream.context().synchronize().unwrap();
            });
        });
        assert_all(&read(&stream, &slice), 1);
    }

    #[needs(Driver)]
    fn copies_dropped_out_of_order_come_back_as_each_ends() {
        let (pool, stream) = setup(4 * MIB);
        let mut slice = zeros(&stream, MIB);
        let early = filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap();
        stream.synchronize().unwrap();
        let gate = Gate::shut(&stream);
        drop(filled(&pool, 2, 64 * KIB).upload(&mut slice, &stream).unwrap());
        drop(early);
        assert_eq!(pool.stats().in_flight, 64 * KIB);
        gate.open();
    }

    /// The pool asks about a few of a stream's copies, and infers the rest.
    #[needs(Driver)]
    fn exactly_the_copies_before_a_gate_come_back() {
        for (before, after) in [(0, 9), (1, 1), (1, 300), (150, 150), (300, 1), (300, 0)] {
            let (pool, stream) = setup(4 * MIB);
            let mut slice = zeros(&stream, 4 * KIB);
            let mut upload = |_| filled(&pool, 1, 4 * KIB).upload(&mut slice, &stream).unwrap();
            let ended: Vec<_> = (0..before).map(&mut upload).collect();
            stream.synchronize().unwrap();
            let gate = Gate::shut(&stream);
            drop((ended, (0..after).map(&mut upload).collect::<Vec<_>>()));
            // A miss collects loosely, and the statistics exactly.
            drop(pool.lease::<u8>(100).unwrap());
            assert_eq!(pool.stats().in_flight, after * 4 * KIB);
            gate.open();
        }
    }

    #[needs(Driver)]
    fn a_forgotten_copy_only_leaks() {
        allow_leaks();
        let (pool, stream) = setup(2 * MIB);
        let mut slice = zeros(&stream, MIB);
        let gate = Gate::shut(&stream);
        std::mem::forget(filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap());
        drop(pool);
        gate.open();
        assert_all(&read(&stream, &slice), 1);
    }

    #[needs(Driver)]
    fn a_slice_of_another_stream_is_not_freed_under_an_upload() {
        let context = context();
        slice_outlasts_the_upload(&context, context.new_stream().unwrap());
    }

    #[needs(Driver)]
    fn a_slice_of_another_stream_is_not_freed_under_an_upload_with_tracking_off() {
        let context = untracked_context();
        slice_outlasts_the_upload(&context, context.new_stream().unwrap());
    }

    #[needs(Driver)]
    fn an_upload_follows_earlier_work_on_an_untracked_slice() {
        let context = untracked_context();
        let (pool, owner) = (
            Pool::builder().limit(MIB * 2).build(&context).unwrap(),
            context.new_stream().unwrap(),
        );
        let (mut slice, lease, stream) =
            (zeros(&owner, MIB), filled(&pool, 1, MIB), another(&owner));
        let gate = Gate::shut(&owner);
        owner.memset_zeros(&mut slice).unwrap();
        let copy = lease.upload(&mut slice, &stream).unwrap();
        gate.holds_back(|| copy.wait().unwrap());
        assert_all(&read(&owner, &slice), 1);
    }

    /// cudarc keeps one event for all of a slice's readers, so the second hides the first.
    #[needs(Driver)]
    fn a_slice_is_not_freed_under_a_download_that_a_later_read_hides() {
        let (pool, owner) = setup(4 * MIB);
        let (slice, gated, second) =
            (on_device(&owner, &vec![5_u8; MIB]), another(&owner), another(&owner));
        let gate = Gate::shut(&gated);
        let copy = pool.download(&slice, &gated).unwrap();
        drop(slice.device_ptr(&second));
        drop(slice);
        let _successor = owner.alloc_zeros::<u8>(MIB).unwrap();
        gate.holds_back(|| owner.synchronize().unwrap());
        assert_all(&copy.wait().unwrap(), 5);
    }

    #[needs(Driver)]
    fn an_upload_follows_a_download_that_a_later_read_hides() {
        let (pool, owner) = setup(4 * MIB);
        let (other, second) = (another(&owner), another(&owner));
        for (gated, by_cudarc) in [(&other, false), (&other, true), (&owner, true)] {
            let mut slice = on_device(&owner, &vec![1_u8; MIB]);
            let gate = Gate::shut(gated);
            let first = pool.download(&slice, gated).unwrap();
            match by_cudarc {
                true => drop(slice.device_ptr(&second)),
                // The stuck reader does not hold this one back.
                false => assert_all(&pool.download(&slice, &second).unwrap().wait().unwrap(), 1),
            }
            let upload =
                filled(&pool, 2, 100).upload(&mut slice.slice_mut(100..), &second).unwrap();
            gate.holds_back(|| upload.wait().unwrap());
            assert_all(&first.wait().unwrap(), 1);
        }
    }

    #[needs(Driver)]
    fn an_upload_through_another_context_object_is_waited_for() {
        let (pool, owner) = setup(4 * MIB);
        let (mut slice, gated) = (zeros(&owner, MIB), context().default_stream());
        let gate = Gate::shut(&gated);
        drop(filled(&pool, 2, MIB).upload(&mut slice, &gated).unwrap());
        let copy = pool.download(&slice, &another(&owner)).unwrap();
        assert_all(&gate.holds_back(|| copy.wait().unwrap()), 2);
    }

    #[needs(Driver)]
    fn a_slice_is_not_freed_under_an_upload_when_its_context_object_stops_tracking() {
        let (pool, gated) = setup(4 * MIB);
        let last = context().new_stream().unwrap();
        let owner = last.context().default_stream();
        let mut slice = zeros(&owner, MIB);
        let gate = Gate::shut(&gated);
        let copy = filled(&pool, 2, MIB).upload(&mut slice, &gated).unwrap();
        drop((last, slice));
        let successor = owner.alloc_zeros::<u8>(MIB).unwrap();
        gate.holds_back(|| owner.synchronize().unwrap());
        copy.wait().unwrap();
        assert_all(&read(&owner, &successor), 0);
    }

    #[needs(Driver)]
    fn a_tracked_upload_does_not_hold_back_the_slices_own_stream() {
        let (pool, owner) = setup(2 * MIB);
        let mut slice = zeros(&owner, MIB);
        for (byte, gated) in [(1, another(&owner)), (2, owner.context().default_stream())] {
            let gate = Gate::shut(&gated);
            drop(filled(&pool, byte, MIB).upload(&mut slice, &gated).unwrap());
            owner.synchronize().unwrap();
            gate.open();
            assert_all(&read(&owner, &slice), byte);
        }
    }

    #[needs(Driver)]
    fn a_slice_among_many_is_not_freed_under_their_copy() {
        let (pool, gated) = setup(MIB);
        let (context, owners) = (gated.context(), [another(&gated), another(&gated)]);
        // SAFETY: the pool orders the only use of the slices that cudarc does not track.
        unsafe { context.disable_event_tracking() };
        let [first, last] = owners.each_ref().map(|owner| zeros(owner, 1));
        // SAFETY: as above.
        unsafe { context.enable_event_tracking() };
        let mut slices = [first, zeros(&owners[0], 1), last];
        let ranges = [0, 1, 2].map(|buffer| CopyRange { host: 0..1, buffer, offset: 0 });
        for owner in &owners {
            let gate = Gate::shut(&gated);
            drop(filled(&pool, 1, 1).upload_ranges(&ranges, &mut slices, &gated).unwrap());
            gate.holds_back(|| owner.synchronize().unwrap());
        }
    }

    #[needs(Driver)]
    fn cudarcs_own_copies_of_a_lease_end_before_they_return() {
        let (pool, stream) = setup(4 * MIB);
        let (mut slice, mut lease) = (zeros(&stream, 1000), filled(&pool, 1, 1000));
        Gate::shut(&stream).holds_back(|| stream.memcpy_htod(&lease, &mut slice).unwrap());
        lease.fill(2);
        Gate::shut(&stream).holds_back(|| stream.memcpy_dtoh(&slice, &mut lease).unwrap());
        assert_eq!(*lease, [1; 1000]);
    }

    #[needs(Driver)]
    fn a_stuck_stream_holds_back_no_other() {
        let (pool, stuck) = setup(64 * MIB);
        let flowing = another(&stuck);
        let (mut first, mut second) = (zeros(&stuck, MIB), zeros(&flowing, MIB));
        let gate = Gate::shut(&stuck);
        drop(filled(&pool, 1, MIB).upload(&mut first, &stuck).unwrap());
        for _ in 0..10_000 {
            drop(pool.lease::<u8>(MIB).unwrap().upload(&mut second, &flowing).unwrap());
        }
        flowing.synchronize().unwrap();
        gate.open();
        assert_all(&read(&stuck, &first), 1);
    }

    #[needs(Driver)]
    fn no_drop_waits_for_a_gated_stream_or_unpins() {
        let context = context();
        let (pool, stream) =
            (Pool::builder().limit(GIB).build(&context).unwrap(), context.new_stream().unwrap());
        let mut slice = zeros(&stream, 300 * MIB);
        let lease = |len| pool.lease::<u8>(len).unwrap();
        let (plain, flown) = ([1, 300 * MIB].map(lease), [1, 300 * MIB].map(lease));
        let reserved = pool.stats().reserved;
        let gate = Gate::shut(&stream);
        drop((plain, flown.map(|lease| lease.upload(&mut slice, &stream).unwrap())));
        assert_eq!(pool.stats().reserved, reserved);
        gate.open();
    }
);
