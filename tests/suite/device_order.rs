//! Order between streams. Tracking is off throughout, so every wait here is the pool's own.
//!
//! `.ci/gpu-bundle` also builds these with the waits taken out, to show that they then fail.

use crate::support::*;

struct Rig {
    pool: Pool,
    device: DevicePool,
    a: Arc<CudaStream>,
    b: Arc<CudaStream>,
}

/// With a device limit of one block, every lease gets the same bytes.
fn rig(blocks: usize) -> Rig {
    let context = untracked_context();
    let pool = Pool::builder().limit(8 * MIB).reserve(8 * MIB).build(&context).unwrap();
    let device =
        DevicePool::builder().limit(blocks * MIB).reserve(blocks * MIB).build(&context).unwrap();
    let rig =
        Rig { pool, device, a: context.new_stream().unwrap(), b: context.new_stream().unwrap() };
    // The driver loads its fill kernel at the first use, and waits for the whole GPU then.
    drop(rig.device.lease_zeroed::<u8>(blocks * MIB, &rig.a).unwrap());
    context.synchronize().unwrap();
    rig
}

impl Rig {
    fn filled(&self, byte: u8, len: usize, stream: &Arc<CudaStream>) -> DeviceLease<u8> {
        let mut lease = self.device.lease(len, stream).unwrap();
        lease.fill_bytes(byte, stream).unwrap();
        lease
    }

    /// Reads a lease on gated `reader`, drops it, and overwrites the same bytes on `writer`.
    fn reader_sees_the_old_bytes(
        &self,
        reader: &Arc<CudaStream>,
        writer: &Arc<CudaStream>,
        len: usize,
    ) {
        let lease = self.filled(1, MIB, &self.a);
        self.a.synchronize().unwrap();
        let gate = Gate::shut(reader);
        let copy = self.pool.download(&lease, reader).unwrap();
        drop(lease);
        let successor = self.filled(2, len, writer);
        gate.holds_back(|| writer.synchronize().unwrap());
        assert_all(&copy.wait().unwrap(), 1);
        assert_all(&successor.to_vec(writer).unwrap(), 2);
    }
}

tests!(
    #[needs(Driver)]
    fn ordered_reuse_waits_for_a_reader_on_another_stream() {
        let rig = rig(1);
        rig.reader_sees_the_old_bytes(&rig.b, &rig.a, MIB);
    }

    #[needs(Driver)]
    fn ordered_reuse_by_another_stream_waits_on_the_device_at_any_size() {
        let rig = rig(1);
        for len in [MIB, 1000] {
            rig.reader_sees_the_old_bytes(&rig.a, &rig.b, len);
        }
    }

    #[needs(Driver)]
    fn ordered_halves_of_a_split_block_both_wait() {
        let rig = rig(1);
        let (lease, c) = (rig.filled(1, MIB, &rig.a), another(&rig.a));
        let gate = Gate::shut(&rig.a);
        let copy = rig.pool.download(&lease, &rig.a).unwrap();
        drop(lease);
        let _halves = (rig.filled(2, MIB / 2, &rig.b), rig.filled(3, MIB / 2, &c));
        gate.holds_back(|| c.synchronize().unwrap());
        assert_all(&copy.wait().unwrap(), 1);
    }

    #[needs(Driver)]
    fn ordered_work_is_remembered_by_a_lease_that_is_never_used() {
        let rig = rig(1);
        let lease = rig.filled(1, MIB, &rig.a);
        let gate = Gate::shut(&rig.a);
        let copy = rig.pool.download(&lease, &rig.a).unwrap();
        drop(lease);
        drop(rig.device.lease::<u8>(MIB, &another(&rig.a)).unwrap());
        let _successor = rig.filled(2, MIB, &rig.b);
        gate.holds_back(|| rig.b.synchronize().unwrap());
        assert_all(&copy.wait().unwrap(), 1);
    }

    #[needs(Driver)]
    fn ordered_write_waits_for_every_reader_and_readers_not_for_each_other() {
        let rig = rig(1);
        let (mut lease, c) = (rig.filled(1, MIB, &rig.a), another(&rig.a));
        let gate = Gate::shut(&rig.b);
        let slow = rig.pool.download(&lease, &rig.b).unwrap();
        assert_all(&rig.pool.download(&lease, &c).unwrap().wait().unwrap(), 1);
        rig.a.memset_zeros(&mut lease.slice_mut(..).unwrap()).unwrap();
        gate.holds_back(|| rig.a.synchronize().unwrap());
        assert_all(&slow.wait().unwrap(), 1);
    }

    #[needs(Driver)]
    fn ordered_round_trip_over_three_streams_needs_no_sync() {
        let rig = rig(2);
        let (kernel, back) = (kernel::scale_add(rig.a.context()).unwrap(), another(&rig.a));
        let gate = Gate::shut(&rig.a);
        let input =
            rig.device.upload(rig.pool.lease_from_slice(&[1.0_f32, 2.0]).unwrap(), &rig.a).unwrap();
        let mut output = rig.device.lease::<f32>(2, &rig.b).unwrap();
        {
            let (from, to) = (input.read_on(&rig.b).unwrap(), output.write_on(&rig.b).unwrap());
            let mut launch = rig.b.launch_builder(&kernel);
            launch.arg(&from).arg(&to).arg(&2_u32).arg(&10_f32).arg(&0.5_f32);
            // SAFETY: these are the kernel's parameters.
            unsafe { launch.launch(LaunchConfig::for_num_elems(2)) }.unwrap();
        }
        let result = rig.pool.download(&output, &back).unwrap();
        drop((input, output));
        assert_eq!(*gate.holds_back(|| result.wait().unwrap()), [10.5, 20.5]);
    }

    #[needs(Driver)]
    fn ordered_per_thread_streams_are_told_apart() {
        let rig = rig(1);
        let own = rig.a.context().per_thread_stream();
        let lease = rig.filled(1, MIB, &own);
        let gate = Gate::shut(&own);
        let copy = rig.pool.download(&lease, &own).unwrap();
        drop(lease);
        gate.holds_back(|| {
            drop(rig.filled(2, MIB, &own));
            own.synchronize().unwrap();
        });
        assert_all(&copy.wait().unwrap(), 1);
    }

    #[needs(Driver)]
    fn ordered_stream_with_a_destroyed_ones_handle_still_waits() {
        let rig = rig(1);
        let doomed = another(&rig.a);
        let mut lease = rig.device.lease::<u8>(MIB, &doomed).unwrap();
        let gate = Gate::shut(&doomed);
        lease.fill_bytes(1, &doomed).unwrap();
        drop((lease, doomed));
        let heir = another(&rig.a);
        let lease = rig.filled(2, MIB, &heir);
        assert_all(&gate.holds_back(|| lease.to_vec(&heir).unwrap()), 2);
    }

    /// Code written for `CudaSlice` does this, and is right for a slice.
    #[needs(Driver)]
    fn ordered_use_after_its_guard_was_dropped_is_still_waited_for() {
        let rig = rig(1);
        let context = rig.a.context();
        for home in [another(&rig.a), context.default_stream(), context.per_thread_stream()] {
            let mut lease = rig.device.lease::<u8>(MIB, &home).unwrap();
            let address = lease.device_ptr_mut(&home).0;
            let gate = Gate::shut(&home);
            // SAFETY: the range is the lease's, and this is its own stream.
            unsafe { sys::cuMemsetD8Async(address, 1, MIB, home.cu_stream()) }.result().unwrap();
            drop(lease);
            let successor = rig.filled(2, MIB, &rig.b);
            assert_all(&gate.holds_back(|| successor.to_vec(&rig.b).unwrap()), 2);
        }
    }

    #[needs(Driver)]
    fn ordered_use_after_its_guard_was_dropped_is_waited_for_by_its_streams_next_lease() {
        let rig = rig(1);
        let mut lease = rig.device.lease::<u8>(MIB, &rig.a).unwrap();
        let address = lease.device_ptr_mut(&rig.a).0;
        let gate = Gate::shut(&rig.a);
        // SAFETY: the range is the lease's, and this is its own stream.
        unsafe { sys::cuMemsetD8Async(address, 1, MIB, rig.a.cu_stream()) }.result().unwrap();
        drop(lease);
        let mut successor = rig.device.lease::<u8>(MIB, &rig.a).unwrap();
        successor.fill_bytes(2, &rig.b).unwrap();
        assert_all(&gate.holds_back(|| successor.to_vec(&rig.b).unwrap()), 2);
    }

    #[needs(Driver)]
    fn giving_back_a_chunk_that_a_stuck_stream_uses_holds_up_no_growth() {
        let (rig, idle) = (rig(1), Duration::from_millis(5));
        let device = DevicePool::builder()
            .limit(64 * MIB)
            .release_idle_after(idle)
            .build(rig.a.context())
            .unwrap();
        let mut lease = device.lease::<u8>(8 * MIB, &rig.a).unwrap();
        let gate = Gate::shut(&rig.a);
        lease.fill_bytes(1, &rig.a).unwrap();
        drop(lease);
        thread::scope(|scope| {
            let trim = scope.spawn(|| device.trim());
            thread::sleep(20 * idle);
            let grown = device.lease_zeroed::<u8>(16 * MIB, &rig.b).unwrap();
            assert_all(&grown.slice(..100).unwrap().to_vec(&rig.b).unwrap(), 0);
            assert!(!trim.is_finished());
            gate.open();
        });
    }

    #[needs(Driver)]
    fn a_chunk_is_not_freed_under_its_work() {
        let context = untracked_context();
        let (device, pool) = (
            device_pool(&context, 8 * MIB),
            Pool::builder().reserve(4 * MIB).build(&context).unwrap(),
        );
        let (a, b) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let lease = device.lease_from_slice(&vec![1_u8; 4 * MIB], &a).unwrap();
        let gate = Gate::shut(&a);
        let copy = pool.download(&lease, &a).unwrap();
        drop(lease);
        // A trade, which the host does not wait for; then the last drop, which it does.
        let larger = device.lease_zeroed::<u8>(8 * MIB, &b).unwrap();
        drop(device);
        gate.holds_back(|| drop(larger));
        assert_all(&copy.wait().unwrap(), 1);
    }

    #[needs(Driver)]
    fn with_room_to_spare_a_stuck_stream_holds_back_no_other() {
        let rig = rig(8);
        let mut lease = rig.device.lease::<u8>(MIB, &rig.a).unwrap();
        let gate = Gate::shut(&rig.b);
        lease.fill_bytes(1, &rig.b).unwrap();
        drop(lease);
        for _ in 0..10 {
            assert_all(&rig.filled(2, MIB, &rig.a).to_vec(&rig.a).unwrap(), 2);
        }
        gate.open();
    }

    #[needs(Driver)]
    fn a_loop_that_runs_far_ahead_of_the_gpu_holds_a_few_blocks() {
        let rig = rig(64);
        let gate = Gate::shut(&rig.b);
        for _ in 0..50 {
            rig.device.lease::<u8>(MIB, &rig.a).unwrap().fill_bytes(1, &rig.b).unwrap();
        }
        assert_eq!(rig.device.stats().cached, 3 * MIB);
        gate.open();
    }

    #[needs(Driver)]
    fn a_captured_block_is_not_reused_until_it_is_released() {
        let rig = rig(2);
        let mut lease = rig.filled(1, MIB, &rig.b);
        lease.fill_bytes(1, &rig.a).unwrap();
        begin_capture(&rig.a);
        refused!(rig.device.lease::<u8>(1, &rig.a), Error::Capturing { .. });
        rig.a.memset_zeros(&mut lease).unwrap();
        drop(lease.read_on(&rig.a).unwrap());
        drop(lease);
        let graph = end_capture(&rig.a);
        let other = rig.filled(2, MIB, &rig.a);
        refused!(rig.device.lease::<u8>(MIB, &rig.a), Error::Exhausted { .. });
        graph.launch().unwrap();
        assert_all(&other.to_vec(&rig.a).unwrap(), 2);
        assert_eq!(rig.device.stats().written_off, MIB);
        drop(graph);
        // SAFETY: the graph has run, and is gone.
        assert_eq!(unsafe { rig.device.release_captured() }.unwrap(), MIB);
        assert_all(&rig.device.lease::<u8>(MIB, &rig.a).unwrap().to_vec(&rig.a).unwrap(), 0);
    }

    #[needs(Driver)]
    fn a_forgotten_kernel_argument_only_leaks() {
        allow_leaks();
        let rig = rig(1);
        let lease = rig.device.lease::<u8>(MIB, &rig.a).unwrap();
        std::mem::forget(lease.read_on(&rig.b).unwrap());
        drop(lease);
        refused!(rig.device.lease::<u8>(MIB, &rig.a), Error::Exhausted { .. });
    }

    #[needs(StandIn)]
    fn ordered_use_from_another_device_is_waited_for() {
        let rig = rig(1);
        let (peer, mut lease) = (
            pinpool::context(1).unwrap().new_stream().unwrap(),
            rig.device.lease::<u8>(MIB, &rig.a).unwrap(),
        );
        let gate = Gate::shut(&rig.a);
        lease.fill_bytes(1, &rig.a).unwrap();
        refused!(lease.read_on(&peer), Error::WrongContext { .. });
        gate.holds_back(|| drop(lease.device_ptr(&peer)));
    }
);
