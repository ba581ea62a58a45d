//! The shapes of copies, and the ones that are refused.

use crate::support::*;

fn counting(pool: &Pool, len: u32) -> Lease<u32> {
    pool.lease_from_slice(&(0..len).collect::<Vec<_>>()).unwrap()
}

/// The stand-in's second device, or else a second context on the one GPU.
fn second_context() -> Arc<CudaContext> {
    if on_stand_in() {
        return pinpool::context(1).unwrap();
    }
    // SAFETY: this is the function's signature, and cudarc takes over the new context. It is
    // looked up here because cudarc's bindings have it only for some versions.
    unsafe {
        type Create = unsafe extern "system" fn(*mut sys::CUcontext, u32, i32) -> u32;
        let (create, mut context) =
            (sys::culib().get::<Create>("cuCtxCreate_v2").unwrap(), std::ptr::null_mut());
        assert_eq!(create(&mut context, 0, 0), 0);
        CudaContext::from_raw_context(0, 0, context).unwrap()
    }
}

tests!(
    #[needs(Driver)]
    fn a_copy_is_done_only_when_its_stream_has_run_it() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, 2000);
        let gate = Gate::shut(&stream);
        let copy = filled(&pool, 7, 1000).upload(&mut slice, &stream).unwrap();
        assert!(!copy.is_done().unwrap());
        assert_eq!((pool.stats().in_flight, pool.stats().leased), (1024, 0));
        assert_eq!(format!("{copy:?}"), "InFlight { len: 1000, .. }");
        let lease = gate.holds_back(|| copy.wait().unwrap());
        assert_eq!((pool.stats().in_flight, pool.stats().leased, lease.len()), (0, 1024, 1000));
        assert_eq!(read(&stream, &slice), [[7; 1000], [0; 1000]].concat());
    }

    #[needs(Driver)]
    fn another_stream_can_be_made_to_wait() {
        let (pool, stream) = setup(MIB);
        let (mut slice, follower) = (zeros(&stream, 100), another(&stream));
        let gate = Gate::shut(&stream);
        filled(&pool, 7, 100).upload(&mut slice, &stream).unwrap().make_wait(&follower).unwrap();
        gate.holds_back(|| follower.synchronize().unwrap());
    }

    #[needs(StandIn)]
    fn events_are_pooled_and_end_with_the_pool() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, 100);
        let (created, objects) = (sim("calls cuEventCreate"), sim("objects"));
        for _ in 0..20 {
            filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap().wait().unwrap();
            drop(filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap());
            eventually("it is collected", || pool.stats().in_flight == 0);
        }
        assert_eq!(sim("calls cuEventCreate"), created + 1);
        drop(pool);
        assert_eq!(sim("objects"), objects - 1, "the chunk or the event is left");
    }

    #[needs(Driver)]
    fn dropped_copies_are_collected_long_before_the_pool_runs_out() {
        let (pool, stream) = setup(64 * MIB);
        let mut slice = zeros(&stream, MIB);
        for len in [4 * KIB, MIB] {
            let mut addresses = std::collections::BTreeSet::new();
            for _ in 0..600 {
                let lease = pool.lease::<u8>(len).unwrap();
                addresses.insert(lease.as_ptr());
                drop(lease.upload(&mut slice, &stream).unwrap());
                stream.synchronize().unwrap();
            }
            assert!(addresses.len() * len <= 4 * MIB, "{} blocks of {len}", addresses.len());
        }
    }

    #[needs(Driver)]
    fn empty_leases_copy_nothing() {
        let (pool, stream) = setup(MIB);
        let mut slice = stream.null::<u8>().unwrap();
        assert!(
            pool.lease::<u8>(0)
                .unwrap()
                .upload(&mut slice, &stream)
                .unwrap()
                .wait()
                .unwrap()
                .is_empty()
        );
        drop(pool.download(&slice, &stream).unwrap());
        let nothing = |loan: Loan<u8>| {
            if (loan.device, loan.len) == (0, 0) { Ok(()) } else { Err("it is not empty".into()) }
        };
        // SAFETY: the work queues nothing.
        unsafe { pool.lease::<u8>(0).unwrap().lend(&stream, nothing) }.unwrap();
        assert_eq!(pool.stats().free, MIB);
    }

    #[needs(Driver)]
    fn a_short_device_buffer_is_refused_and_the_lease_comes_back() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, 99);
        let mut error = refused!(
            filled(&pool, 7, 100).upload(&mut slice, &stream),
            Error::TooShort { len: 99, needed: 100, .. }
        );
        assert_says(&error, &["device buffer", "99", "100"]);
        assert!(error.take_buffer::<Lease<u16>>().is_none());
        let lease: Lease<u8> = error.take_buffer().unwrap();
        assert_all(&lease, 7);
        drop(refused!(lease.download(&slice, &stream), Error::TooShort { .. }));
        assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
    }

    #[needs(Driver)]
    fn a_buffer_of_another_context_is_refused() {
        let (pool, stream) = setup(MIB);
        let other = second_context();
        let (foreign, mut slice) = (other.new_stream().unwrap(), zeros(&stream, 100));
        let mut error = refused!(
            filled(&pool, 7, 100).upload(&mut slice, &foreign),
            Error::WrongContext { memory_device: 0, .. }
        );
        refused!(
            device_pool(stream.context(), MIB).lease::<u8>(1, &foreign),
            Error::WrongContext { .. }
        );

        // The host pool itself feeds any context.
        let mut theirs = zeros(&foreign, 100);
        drop(error.take_buffer::<Lease<u8>>().unwrap().upload(&mut theirs, &foreign).unwrap());
        assert_all(&read(&foreign, &theirs), 7);
    }

    #[needs(Driver)]
    fn a_capturing_stream_is_refused_and_its_capture_survives() {
        let stream = untracked_context().new_stream().unwrap();
        let (pool, other) =
            (Pool::builder().limit(2 * MIB).build(stream.context()).unwrap(), another(&stream));
        let mut slice = on_device(&stream, &[1_u8; 100]);
        let earlier = pool.download(&slice, &stream).unwrap();
        begin_capture(&stream);
        stream.memset_zeros(&mut slice).unwrap();
        let mut error =
            refused!(filled(&pool, 7, 100).upload(&mut slice, &stream), Error::Capturing { .. });
        refused!(
            error.take_buffer::<Lease<u8>>().unwrap().upload(&mut slice, &other),
            Error::Capturing { .. }
        );
        refused!(pool.download(&slice, &stream), Error::Capturing { .. });
        refused!(earlier.make_wait(&stream), Error::Capturing { .. });
        assert_all(&earlier.wait().unwrap(), 1);
        end_capture(&stream).launch().unwrap();
        assert_all(&read(&stream, &slice), 0);
    }

    #[needs(Driver)]
    fn a_parked_error_refuses_the_copy_rather_than_skip_its_waits() {
        let (pool, stream) = setup(MIB);
        let (mut slice, other) = (zeros(&stream, 100), another(&stream));
        stream.context().record_err(sys::CUresult::CUDA_ERROR_INVALID_VALUE.result());
        let mut error = refused!(
            filled(&pool, 7, 100).upload(&mut slice, &other),
            Error::Driver { code: 1, .. }
        );
        assert_all(&read(&stream, &slice), 0);
        drop(error.take_buffer::<Lease<u8>>().unwrap().upload(&mut slice, &other).unwrap());
        assert_all(&read(&stream, &slice), 7);
    }

    #[needs(Driver)]
    fn a_range_is_copied_and_checked() {
        let (pool, stream) = setup(MIB);
        let mut slice = on_device(&stream, &[9_u32; 4]);
        let lease =
            counting(&pool, 10).upload_range(5..=7, &mut slice, &stream).unwrap().wait().unwrap();
        let lease = lease.download_range(..4, &slice, &stream).unwrap().wait().unwrap();
        assert_eq!(*lease, [5, 6, 7, 9, 4, 5, 6, 7, 8, 9]);
        assert_says(
            &refused!(lease.upload_range(8..11, &mut slice, &stream), Error::Invalid { .. }),
            &["8..11", "10"],
        );
        refused!(
            counting(&pool, 10).upload_range(..=usize::MAX, &mut slice, &stream),
            Error::Invalid { .. }
        );
        let backwards = (std::ops::Bound::Excluded(3), std::ops::Bound::Excluded(3));
        refused!(
            counting(&pool, 10).upload_range(backwards, &mut slice, &stream),
            Error::Invalid { .. }
        );
    }

    #[needs(Driver)]
    fn many_ranges_cross_in_one_flight() {
        let stream = untracked_context().new_stream().unwrap();
        let pool = Pool::builder().limit(2 * MIB).build(stream.context()).unwrap();
        let mut layers: Vec<_> = (0..64).map(|_| on_device(&stream, &[0_u32; 12])).collect();
        let range = |layer: usize| CopyRange {
            host: 4 * layer..4 * layer + 4,
            buffer: 63 - layer,
            offset: 8,
        };
        let ranges: Vec<_> = (0..64).map(range).collect();
        let records = on_stand_in().then(|| sim("calls cuEventRecord"));
        drop(counting(&pool, 256).upload_ranges(&ranges, &mut layers, &stream).unwrap());
        // One event is the flight's, and the other frees the kernel's table.
        assert!(records.is_none_or(|before| sim("calls cuEventRecord") == before + 2));
        assert_eq!(read(&stream, &layers[62]), [0, 0, 0, 0, 0, 0, 0, 0, 4, 5, 6, 7]);
        let back = pool
            .lease_zeroed::<u32>(256)
            .unwrap()
            .download_ranges(&ranges, &layers, &stream)
            .unwrap();
        assert_eq!(*back.wait().unwrap(), *counting(&pool, 256));
    }

    #[needs(Driver)]
    fn one_bad_range_stops_them_all() {
        let (pool, stream) = setup(MIB);
        let mut slice = on_device(&stream, &[9_u32; 4]);
        let range = |host, buffer, offset| CopyRange { host, buffer, offset };
        for bad in
            [range(0..1, 1, 0), range(0..2, 0, 3), range(9..11, 0, 0), range(0..1, 0, usize::MAX)]
        {
            let copy =
                counting(&pool, 10).upload_ranges(&[range(0..4, 0, 0), bad], [&mut slice], &stream);
            let mut error = refused!(copy, Error::Invalid { .. } | Error::TooShort { .. });
            assert!(error.take_buffer::<Lease<u32>>().is_some());
        }
        assert_eq!(read(&stream, &slice), [9; 4]);
    }

    #[needs(Driver)]
    fn a_bad_range_is_named_with_its_buffer() {
        let (pool, stream) = setup(MIB);
        let mut slices = [8, 4].map(|len| on_device(&stream, &vec![0_u32; len]));
        let range = |host, buffer| CopyRange { host, buffer, offset: 1 };
        let ranges = [range(0..4, 0), range(0..3, 1), range(0..4, 1)];
        let up = counting(&pool, 10).upload_ranges(&ranges, &mut slices, &stream);
        for copy in [up, counting(&pool, 10).download_ranges(&ranges, &slices, &stream)] {
            let error = refused!(
                copy,
                Error::TooShort { range: Some(2), device_buffer: Some(1), len: 4, needed: 5, .. }
            );
            assert_says(&error, &["device buffer 1 has 4", "range 2 needs 5"]);
        }
        let copy = counting(&pool, 10).upload_ranges(
            &[range(0..1, 0), range(9..11, 0)],
            &mut slices,
            &stream,
        );
        assert_says(&refused!(copy, Error::Invalid { .. }), &["range 1", "host buffer", "9..11"]);
        refused!(
            counting(&pool, 10).upload(&mut slices[0], &stream),
            Error::TooShort { range: None, device_buffer: None, .. }
        );
    }

    #[needs(Driver)]
    fn a_pitched_copy_moves_only_its_rectangle() {
        let (pool, stream) = setup(MIB);
        let mut slice = on_device(&stream, &[99_u32; 9]);
        // The last row ends exactly at the end of both buffers.
        let tile = Pitched::new(2, 3).host(8, 5).device(1, 3);
        drop(counting(&pool, 20).upload_pitched(tile, &mut slice, &stream).unwrap());
        assert_eq!(read(&stream, &slice), [99, 8, 9, 99, 13, 14, 99, 18, 19]);
        let packed = pool.lease::<u32>(6).unwrap().download_pitched(
            Pitched::new(2, 3).device(1, 3),
            &slice,
            &stream,
        );
        assert_eq!(*packed.unwrap().wait().unwrap(), [8, 9, 13, 14, 18, 19]);

        let mut upload = |shape| counting(&pool, 20).upload_pitched(shape, &mut slice, &stream);
        refused!(upload(tile.host(9, 5)), Error::TooShort { side: "host buffer", needed: 21, .. });
        refused!(
            upload(tile.device(2, 3)),
            Error::TooShort { side: "device buffer", needed: 10, .. }
        );
        refused!(upload(tile.host(0, usize::MAX)), Error::TooShort { .. });
        refused!(upload(tile.device(0, 1)), Error::Invalid { .. });
        upload(Pitched::new(usize::MAX, 0)).unwrap();
        upload(Pitched::new(0, usize::MAX)).unwrap();
    }

    #[needs(Driver)]
    fn a_kernel_uses_a_lent_lease_in_place() {
        let (context, stream) = (context(), context().new_stream().unwrap());
        let kernel = kernel::scale_add(&context).unwrap();
        for source in [
            Source::AllocHost,
            Source::HugePages,
            Source::Shared,
            Source::Expandable,
            Source::Managed,
        ] {
            let pool = Pool::builder().limit(2 * MIB).source(source).build(&context).unwrap();
            let lease = pool.lease_from_slice(&[1.0_f32, 2.0, 3.0]).unwrap();
            let host = lease.as_ptr();
            let work = |loan: Loan<f32>| {
                assert_eq!(loan.host.cast_const(), host);
                double_plus_one(&kernel, &stream, loan.device, loan.device, loan.len);
                Ok(())
            };
            // SAFETY: the kernel is queued on this stream, and stays within the lease.
            let copy = unsafe { lease.lend(&stream, work) };
            assert_eq!(*copy.unwrap().wait().unwrap(), [3.0, 5.0, 7.0]);
        }
        // SAFETY: the work is never run.
        let result = unsafe { filled(&unpinned(MIB), 1, 1).lend(&stream, |_| unreachable!()) };
        refused!(result, Error::Unsupported { .. });
    }

    #[needs(Driver)]
    fn work_that_fails_or_panics_half_way_keeps_its_lease() {
        let (pool, stream) = setup(2 * MIB);
        let gate = Gate::shut(&stream);
        // SAFETY: the work queues nothing.
        let lend =
            |work: fn(Loan<u8>) -> WorkResult| unsafe { filled(&pool, 1, MIB).lend(&stream, work) };
        assert_says(&refused!(lend(|_| Err("no luck".into())), Error::Work { .. }), &["no luck"]);
        let quiet_panic = |_| std::panic::resume_unwind(Box::new(()));
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| lend(quiet_panic))).is_err()
        );
        assert_eq!(pool.stats().in_flight, 2 * MIB);
        gate.open();
        assert_eq!(pool.lease::<u8>(2 * MIB).unwrap().len(), 2 * MIB);
    }
);
