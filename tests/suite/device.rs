//! The device pool: its limit, its leases as buffers, and the way out to a `CudaSlice`.

use pinpool::cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};

use crate::support::*;

fn setup_device(limit: usize) -> (DevicePool, Arc<CudaStream>) {
    let context = context();
    (device_pool(&context, limit), context.new_stream().unwrap())
}

/// The default pool's release threshold, and the most it has held since this was last called.
fn default_pool(context: &CudaContext) -> [u64; 2] {
    use sys::CUmemPool_attribute::*;
    let (mut pool, mut values) = (std::ptr::null_mut(), [0_u64; 2]);
    // SAFETY: both attributes are 64-bit integers, and every argument outlives its call.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result().unwrap();
        for (name, value) in [CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_USED_MEM_HIGH]
            .into_iter()
            .zip(&mut values)
        {
            sys::cuMemPoolGetAttribute(pool, name, (&raw mut *value).cast()).result().unwrap();
        }
        sys::cuMemPoolSetAttribute(
            pool,
            CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            (&raw mut *Box::new(0_u64)).cast(),
        )
        .result()
        .unwrap();
    }
    values
}

tests!(
    #[needs(Driver)]
    fn leases_are_filled_copied_viewed_and_read_back() {
        let (device, stream) = setup_device(MIB);
        device.lease::<u16>(6, &stream).unwrap().fill_bytes(0xEE, &stream).unwrap();
        let mut lease = device.lease_zeroed::<u16>(6, &stream).unwrap();
        let source = device.lease_from_slice(&[1_u16, 2, 3], &stream).unwrap();
        let (mut front, mut back) = lease.slice_mut(1..).unwrap().split_at(2).unwrap();
        front.fill_bytes(1, &stream).unwrap();
        back.copy_from(&source.slice(1..).unwrap(), &stream).unwrap();
        refused!(front.copy_from(&source, &stream), Error::TooShort { .. });
        assert_eq!(lease.to_vec(&stream).unwrap(), [0, 257, 257, 2, 3, 0]);
        assert_eq!(read(&stream, &lease.slice(3..5).unwrap().cast::<u8>().unwrap()), [2, 0, 3, 0]);
        stream.memcpy_htod(&[8_u16], &mut lease).unwrap();
        assert_eq!(read(&stream, &lease.slice(..2).unwrap()), [8, 257]);
        refused!(lease.slice(..7), Error::Invalid { .. });
        refused!(lease.slice(1..3).unwrap().cast::<u32>(), Error::Invalid { .. });
        refused!(lease.slice(..3).unwrap().cast::<u32>(), Error::Invalid { .. });
        assert_eq!((device.stats().leased, device.stats().rounding), (512, 512 - 18));
    }

    #[needs(Driver)]
    fn empty_leases_take_no_memory() {
        let (device, stream) = setup_device(MIB);
        assert_eq!(
            device.lease_zeroed::<f32>(0, &stream).unwrap().to_vec(&stream).unwrap().len(),
            0
        );
        assert!(device.upload(unpinned(MIB).lease::<u8>(0).unwrap(), &stream).unwrap().is_empty());
        let calls = || {
            on_stand_in().then(|| sim("calls cuMemsetD8Async") + sim("calls cuMemcpyDtoDAsync_v2"))
        };
        let (before, [mut to, from]) =
            (calls(), [(); 2].map(|()| device.lease::<u8>(0, &stream).unwrap()));
        to.fill_bytes(1, &stream).and_then(|()| to.copy_from(&from, &stream)).unwrap();
        assert_eq!(calls(), before, "the driver was given a null address");
        assert_eq!(block_on(device.lease_async::<()>(4, &stream)).unwrap().len(), 4);
        assert_eq!(device.stats().reserved, 0);
    }

    #[needs(Gpu)]
    fn cublas_takes_leases_from_other_streams() {
        let context = untracked_context();
        let (device, stream) = (device_pool(&context, 8 * MIB), context.new_stream().unwrap());
        let (pool, compute) =
            (Pool::builder().limit(2 * MIB).build(&context).unwrap(), another(&stream));
        let blas = CudaBlas::new(Arc::clone(&compute)).unwrap();
        let config = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m: 2,
            n: 2,
            k: 2,
            alpha: 1.0_f32,
            lda: 2,
            ldb: 2,
            beta: 0.0,
            ldc: 2,
        };
        let mut product = device.lease::<f32>(4, &stream).unwrap();
        let warm = device.lease_zeroed::<f32>(4, &stream).unwrap();
        // SAFETY: all three are 2 x 2. The first product loads the kernel, which waits for the GPU.
        unsafe { blas.gemm(config, &warm, &warm, &mut product) }.unwrap();
        let host = pool.lease_from_slice(&[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
        let gate = Gate::shut(&stream);
        let matrix = device.upload(host, &stream).unwrap();
        // SAFETY: as above.
        unsafe { blas.gemm(config, &matrix, &matrix.slice(..).unwrap(), &mut product) }.unwrap();
        let result = pool.download(&product, &another(&stream)).unwrap();
        assert_eq!(*gate.holds_back(|| result.wait().unwrap()), [7.0, 10.0, 15.0, 22.0]);
    }

    #[needs(StandIn)]
    fn a_block_is_reused_on_its_stream_with_only_one_query() {
        let (device, stream) = setup_device(64 * MIB);
        let gate = Gate::shut(&stream);
        let mut lease = device.lease::<u8>(MIB, &stream).unwrap();
        stream.memset_zeros(&mut lease).unwrap();
        let (identity, calls) = (format!("{lease:?}"), sim("calls *"));
        drop(lease);
        assert_eq!(sim("calls *"), calls);
        assert_eq!(format!("{:?}", device.lease::<u8>(MIB, &stream).unwrap()), identity);
        // Whether the stream is capturing.
        assert_eq!((sim("calls *"), device.stats().cache_hits), (calls + 1, 1));
        gate.open();
    }

    #[needs(Driver)]
    fn a_hundred_streams_keep_their_own_blocks_though_the_first_lease_was_small() {
        let (device, first) = setup_device(GIB);
        let _small = device.lease::<u8>(4 * KIB, &first).unwrap();
        let streams = Vec::from_iter((0..100).map(|_| another(&first)));
        let misses_after_a_round = || {
            streams.iter().for_each(|stream| drop(device.lease::<u8>(64 * KIB, stream).unwrap()));
            device.stats().cache_misses
        };
        assert_eq!(misses_after_a_round(), misses_after_a_round());
    }

    #[needs(Driver)]
    fn memory_stays_in_the_pool_across_syncs_and_the_default_pool_is_untouched() {
        let real = |context: &CudaContext| (!on_stand_in()).then(|| default_pool(context));
        let context = context();
        context.synchronize().unwrap();
        let before = [real(&context), real(&context)][1];
        let (device, stream) = (device_pool(&context, GIB), context.new_stream().unwrap());
        for _ in 0..1000 {
            drop(device.lease::<u8>(64 * MIB, &stream).unwrap());
            stream.synchronize().unwrap();
        }
        assert_eq!((device.stats().pin_calls, device.stats().reserved), (1, 64 * MIB));
        // The stand-in has no default pool to change, so there it is enough that none is used.
        assert!(real(&context) == before && (!on_stand_in() || sim("calls cuMemAllocAsync") == 0));
    }

    #[needs(Driver)]
    fn at_the_limit_the_caller_gets_numbers_and_leases_stay_valid() {
        let (device, stream) = setup_device(8 * MIB);
        refused!(
            device.try_lease::<u8>(1, &stream),
            Error::Exhausted { cause: Shortage::NotReserved, .. }
        );
        let mut all = device.lease::<u8>(8 * MIB, &stream).unwrap();
        all.fill_bytes(3, &stream).unwrap();
        refused!(device.lease::<u64>(usize::MAX, &stream), Error::TooLarge { .. });
        refused!(
            device.lease_timeout::<u8>(1, &stream, Duration::from_millis(10)),
            Error::Timeout { .. }
        );
        let mut error = refused!(
            device.upload(filled(&unpinned(MIB), 5, 9), &stream),
            Error::Exhausted { requested: 9, .. }
        );
        assert_eq!(*error.take_buffer::<Lease<u8>>().unwrap(), [5; 9]);
        assert_all(&all.to_vec(&stream).unwrap(), 3);

        let other = another(&stream);
        let mut waiter = Box::pin(device.lease_async::<u8>(MIB, &other));
        assert!(poll_once(&mut waiter).is_pending());
        drop(all);
        drop(block_on(waiter).unwrap());
        assert_eq!(
            device
                .class_stats()
                .classes
                .iter()
                .map(|row| (row.block_size, row.in_use, row.cached))
                .collect::<Vec<_>>(),
            [(MIB, 0, 1)]
        );
        assert_matches_walk(&device);
        assert_eq!(device.try_lease::<u8>(8 * MIB, &stream).unwrap().len(), 8 * MIB);
    }

    #[needs(Driver)]
    fn trim_gives_memory_back_to_the_device() {
        let context = context();
        let free = || {
            if on_stand_in() { 16 * GIB - sim("device") } else { context.mem_get_info().unwrap().0 }
        };
        let device = DevicePool::builder().reserve(256 * MIB).build(&context).unwrap();
        drop(device.try_lease::<u8>(256 * MIB, &context.default_stream()).unwrap());
        let before = free();
        assert_eq!((device.trim().unwrap(), device.stats().reserved), (256 * MIB, 0));
        assert!(free() >= before + 256 * MIB);
    }

    #[needs(Driver)]
    fn more_than_the_device_has_is_an_error_with_numbers() {
        let (device, stream) = setup_device(1 << 42);
        let held = device.lease_from_slice(&[1_u8, 2], &stream).unwrap();
        drop(device.lease::<u8>(64 * MIB, &stream).unwrap());
        let error = refused!(device.lease::<u8>(1 << 40, &stream), Error::OutOfMemory { .. });
        assert_says(&error, &["device memory", "1099511627776"]);
        assert_eq!(
            (held.to_vec(&stream).unwrap(), device.stats().reserved),
            (vec![1, 2], 32 * MIB)
        );
    }

    #[needs(StandIn)]
    fn out_of_device_memory_the_pool_gives_up_its_free_chunks_first() {
        let (device, stream) = setup_device(GIB);
        sim(&format!("cap device {}", 100 * MIB));
        drop(device.lease_zeroed::<u8>(60 * MIB, &stream).unwrap());
        assert_eq!(device.lease::<u8>(90 * MIB, &stream).unwrap().len(), 90 * MIB);
    }

    #[needs(StandIn)]
    fn a_device_without_memory_pools_says_so_and_the_host_pool_works() {
        sim("attribute 115 0");
        let (pool, stream) = setup(MIB);
        assert_says(
            &refused!(DevicePool::new(stream.context()), Error::Unsupported { .. }),
            &["memory pools"],
        );
        let slice =
            filled(&pool, 4, 100).upload_to_slice(&stream).unwrap().into_slice(&stream).unwrap();
        assert_all(&read(&stream, &slice), 4);
    }

    #[needs(Driver)]
    fn a_raw_address_finds_its_lease_and_its_work_is_followed() {
        let (device, stream) = setup_device(MIB);
        let other = another(&stream);
        let mut error =
            refused!(device.lease::<u8>(0, &stream).unwrap().into_raw(), Error::Invalid { .. });
        assert!(error.take_buffer::<DeviceLease<u8>>().is_some());
        let address = device.lease::<u32>(2, &stream).unwrap().into_raw().unwrap();
        let gate = Gate::shut(&stream);
        // SAFETY: the address is out, and used only on its own stream; the others are refused.
        let lease = unsafe {
            sys::cuMemsetD8Async(address, 7, 8, stream.cu_stream()).result().unwrap();
            refused!(DeviceLease::<u8>::from_raw(0), Error::UnknownPointer { .. });
            refused!(DeviceLease::<u8>::from_raw(address + 4), Error::UnknownPointer { .. });
            let lease = DeviceLease::<u8>::from_raw(address).unwrap();
            refused!(DeviceLease::<u8>::from_raw(address), Error::UnknownPointer { .. });
            lease
        };
        assert_eq!(gate.holds_back(|| lease.to_vec(&other).unwrap()), [7; 8]);
    }

    #[needs(Driver)]
    fn a_slice_handed_to_another_threads_stream_waits_for_the_copy() {
        for context in [context(), untracked_context()] {
            let pool = Pool::builder().limit(2 * MIB).reserve(MIB).build(&context).unwrap();
            for producer in [context.per_thread_stream(), context.new_stream().unwrap()] {
                let gate = Gate::shut(&producer);
                let pending = filled(&pool, 8, MIB).upload_to_slice(&producer).unwrap();
                let bytes = gate.holds_back(|| {
                    let consumer = context.per_thread_stream();
                    let slice = pending.into_slice(&consumer).unwrap();
                    assert_eq!(*slice.stream(), consumer);
                    read(&consumer, &slice)
                });
                assert_all(&bytes, 8);
                assert_eq!(pool.stats().free, pool.stats().reserved);
            }
        }
    }

    #[needs(Driver)]
    fn either_side_of_a_hand_over_may_drop_first() {
        let (pool, stream) = setup(2 * MIB);
        let own = stream.context().per_thread_stream();
        let gate = Gate::shut(&own);
        let unclaimed = filled(&pool, 1, MIB).upload_to_slice(&own).unwrap();
        thread::spawn(|| drop(unclaimed)).join().unwrap();
        gate.open();
        let pending = filled(&pool, 2, MIB).upload_to_slice(&stream).unwrap();
        drop((pool, stream));
        assert_all(&read(&own, &pending.into_slice(&own).unwrap()), 2);
        own.context().check_err().unwrap();
    }
);
