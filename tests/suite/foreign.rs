//! Blocks that other languages hold by address, on streams that cudarc does not know.

use pinpool::cudarc::driver::result;

use crate::support::*;

/// A stream that is only a handle to the code under test.
fn handle(stream: &CudaStream) -> sys::CUstream {
    stream.cu_stream()
}

fn note(blocks: &RawBlocks, address: usize, stream: &CudaStream) -> Result<()> {
    // SAFETY: the stream is alive, and of that device.
    unsafe { blocks.note_use(address, stream.context().ordinal(), handle(stream)) }
}

fn free(blocks: &RawBlocks, address: usize) -> Result<()> {
    // SAFETY: the tests note every use of their blocks.
    unsafe { blocks.free(address) }
}

fn upload(from: usize, len: usize, to: &CudaSlice<u8>, stream: &Arc<CudaStream>) {
    stream.context().bind_to_thread().unwrap();
    // SAFETY: both sides have `len` bytes, and the tests keep them until the copy has ended.
    unsafe { sys::cuMemcpyHtoDAsync_v2(to.device_ptr(stream).0, from as _, len, handle(stream)) }
        .result()
        .unwrap();
}

/// The driver says that a graph is gone some time after it is.
fn comes_back(blocks: &RawBlocks, pool: &Pool) {
    eventually("the block is back", || {
        blocks.reclaim();
        pool.stats().leased == 0
    });
}

tests!(
    #[needs(Driver)]
    fn a_freed_host_block_waits_for_every_noted_stream_even_one_that_is_gone() {
        let ((pool, first), blocks) = (setup(MIB), RawBlocks::new());
        let (second, slices) = (another(&first), [(); 2].map(|()| zeros(&first, KIB)));
        let address = blocks.insert(filled(&pool, 7, MIB)).unwrap();
        let gates = [&first, &second].map(Gate::shut);
        for (stream, slice) in [&first, &second].into_iter().zip(&slices) {
            upload(address + 5000, KIB, slice, stream);
            (0..50).for_each(|_| note(&blocks, address + 5000, stream).unwrap());
        }
        drop(second);
        free(&blocks, address).unwrap();
        let [early, late] = gates;
        early.open();
        first.synchronize().unwrap();
        assert_eq!(pool.stats().in_flight, MIB);
        late.holds_back(|| filled(&pool, 0, MIB));
        slices.iter().for_each(|slice| assert_all(&read(&first, slice), 7));
    }

    #[needs(Driver)]
    fn a_device_blocks_next_owner_follows_every_noted_stream() {
        let (context, blocks) = (context(), RawBlocks::new());
        let (device, [first, second, third]) =
            (device_pool(&context, MIB), [(); 3].map(|()| context.new_stream().unwrap()));
        // SAFETY: the stream is alive, and of the pool's context.
        let lease = |stream: &CudaStream| unsafe {
            blocks.lease_on_device(&device, MIB, handle(stream), None)
        };
        let fill = |address: usize, byte, stream: &CudaStream| {
            // SAFETY: the block is that long, and the use is noted.
            unsafe { result::memset_d8_async(address as u64, byte, MIB, handle(stream)) }.unwrap();
            note(&blocks, address, stream).unwrap();
        };
        for heir_is_foreign in [true, false] {
            let address = lease(&first).unwrap();
            refused!(lease(&first), Error::Exhausted { .. });
            fill(address, 1, &first);
            first.synchronize().unwrap();
            let gate = Gate::shut(&second);
            fill(address, 2, &second);
            free(&blocks, address).unwrap();
            if heir_is_foreign {
                // An owner in between, who notes nothing, loses no fence.
                free(&blocks, lease(&first).unwrap()).unwrap();
                free(&blocks, lease(&third).unwrap()).unwrap();
                gate.holds_back(|| third.synchronize().unwrap());
            } else {
                let heir = device.lease::<u8>(MIB, &third).unwrap();
                assert_all(&gate.holds_back(|| heir.to_vec(&third).unwrap()), 2);
            }
        }
    }

    #[needs(Nothing)]
    fn any_pointer_inside_a_block_finds_it_and_only_its_start_frees_it() {
        let (pool, blocks) = (unpinned(MIB), RawBlocks::new());
        let [first, second] = [100, 5000].map(|len| blocks.insert(filled(&pool, 0, len)).unwrap());
        assert_eq!(blocks.find(first + 99).unwrap(), first..first + 100);
        assert_eq!(blocks.find(second).unwrap(), second..second + 5000);
        for wrong in [0, first + 100, second + 5000, usize::MAX] {
            assert_eq!(blocks.find(wrong).unwrap_err().kind(), ErrorKind::UnknownPointer);
        }
        refused!(free(&blocks, first + 1), Error::UnknownPointer { .. });
        [first, second].into_iter().for_each(|address| free(&blocks, address).unwrap());
        refused!(free(&blocks, first), Error::UnknownPointer { .. });
        assert_eq!(blocks.insert(filled(&pool, 0, 0)).unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(pool.stats().leased, 0);
    }

    #[needs(Driver)]
    fn a_capturing_stream_is_refused_and_default_streams_work_on_a_thread_with_no_context() {
        let ((pool, stream), blocks) = (setup(MIB), RawBlocks::new());
        let address = blocks.insert(filled(&pool, 0, MIB)).unwrap();
        begin_capture(&stream);
        assert_eq!(note(&blocks, address, &stream).unwrap_err().kind(), ErrorKind::Capturing);
        let graph = end_capture(&stream);
        let (fresh, default) = (RawBlocks::new(), stream.context().default_stream());
        on_threads(1, |_| {
            fresh.context(0).unwrap();
            note(&blocks, address, &default).unwrap();
            assert_eq!(current_context(), 0);
        });
        free(&blocks, address).unwrap();
        refused!(blocks.lease_on_host(&pool, 1, None), Error::Exhausted { .. });
        drop(graph);
        comes_back(&blocks, &pool);
    }

    #[needs(Driver)]
    fn a_captured_block_is_kept_until_the_last_run_of_its_last_graph() {
        let ((pool, stream), blocks) = (setup(MIB), RawBlocks::new());
        let (slice, address) = (zeros(&stream, KIB), blocks.insert(filled(&pool, 7, MIB)).unwrap());
        let to = slice.device_ptr(&stream).0;
        let [first, second] = [(); 2].map(|()| {
            begin_capture(&stream);
            // SAFETY: both sides have that many bytes, and the stream outlives the table.
            unsafe {
                sys::cuMemcpyHtoDAsync_v2(to, address as _, KIB, handle(&stream)).result().unwrap();
                (0..3).for_each(|_| blocks.defer_use(address + 9, 0, handle(&stream)).unwrap());
            }
            end_capture(&stream)
        });
        free(&blocks, address).unwrap();
        drop(first);
        second.launch().unwrap();
        let gate = Gate::shut(&stream);
        second.launch().unwrap();
        refused!(blocks.lease_on_host(&pool, 1, None), Error::Exhausted { .. });
        gate.open();
        drop(second);
        comes_back(&blocks, &pool);
        assert_all(&read(&stream, &slice), 7);
    }

    #[needs(Driver)]
    fn a_deferred_use_outlasts_a_capture_that_is_under_way_at_the_free() {
        let ((pool, stream), blocks) = (setup(MIB), RawBlocks::new());
        let address = blocks.lease_on_host(&pool, MIB, None).unwrap();
        // SAFETY: the stream outlives the table.
        unsafe { blocks.defer_use(address, 0, handle(&stream)) }.unwrap();
        begin_capture(&stream);
        free(&blocks, address).unwrap();
        refused!(blocks.lease_on_host(&pool, 1, None), Error::Exhausted { .. });
        let _graph = end_capture(&stream);
        let gate = Gate::shut(&stream);
        let next = gate.holds_back(|| blocks.lease_on_host(&pool, MIB, None).unwrap());
        free(&blocks, next).unwrap();
    }

    #[needs(Ipc)]
    fn a_shared_block_is_kept_for_a_forked_child_and_a_private_one_is_not() {
        #[cfg(target_os = "linux")]
        {
            let (blocks, private) = (RawBlocks::global(), unpinned(MIB));
            let consumer = pinpool::ipc::Consumer::unpinned(Pool::builder().limit(MIB)).unwrap();
            let pools = [consumer.pool(), &private];
            let addresses = pools.map(|pool| blocks.lease_on_host(pool, MIB, None).unwrap());
            // SAFETY: the child only sleeps until it is killed.
            let child = unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::sleep(60);
                    libc::_exit(0);
                }
                child
            };
            addresses.into_iter().for_each(|address| free(blocks, address).unwrap());
            let while_it_lives = pools.map(|pool| pool.stats().leased);
            // SAFETY: the child is this test's own.
            unsafe {
                libc::kill(child, libc::SIGKILL);
                libc::waitpid(child, std::ptr::null_mut(), 0);
            }
            assert_eq!(while_it_lives, [MIB, 0]);
            free(blocks, blocks.lease_on_host(pools[0], MIB, None).unwrap()).unwrap();
        }
    }

    #[needs(StandIn)]
    fn a_use_noted_with_the_wrong_device_is_only_an_error() {
        let ((pool, stream), blocks) = (setup(MIB), RawBlocks::new());
        let device = device_pool(stream.context(), MIB);
        let far = pinpool::context(1).unwrap().new_stream().unwrap();
        for (ordinal, wrong) in [(99, &stream), (1, &stream), (0, &far)] {
            // SAFETY: the streams are alive, and the blocks are never used.
            unsafe {
                let on_host = blocks.lease_on_host(&pool, MIB, None).unwrap();
                let on_device =
                    blocks.lease_on_device(&device, MIB, handle(&stream), None).unwrap();
                for address in [on_host, on_device] {
                    blocks.note_use(address, ordinal, handle(wrong)).unwrap_err();
                    blocks.free(address).unwrap();
                }
            }
            assert_eq!((pool.stats().leased, device.stats().leased), (0, 0));
        }
    }

    #[needs(Driver)]
    fn trimming_to_the_reserve_keeps_that_chunk_whatever_the_others_are() {
        let pool = Pool::builder().reserve(64 * MIB).build(&context()).unwrap();
        let reserve = pool.chunks();
        drop([64, 40, 40, 90].map(|mib| pool.lease::<u8>(mib * MIB).unwrap()));
        assert!(pool.trim_to_reserve().unwrap() >= 170 * MIB);
        assert_eq!(pool.chunks(), reserve);
    }

    #[needs(StandIn)]
    fn a_host_block_serves_other_devices_and_one_whose_use_is_not_marked_is_never_reused() {
        allow_leaks();
        let ((pool, stream), blocks) = (setup(2 * MIB), RawBlocks::new());
        let [near, lost] = [(); 2].map(|()| blocks.insert(filled(&pool, 0, MIB)).unwrap());
        assert_eq!(sim("touched 1"), 0);
        let far = pinpool::context(1).unwrap().new_stream().unwrap();
        sim("fail cuEventRecord 1 0 1");
        assert_eq!(note(&blocks, lost, &stream).unwrap_err().kind(), ErrorKind::Driver);
        let gate = Gate::shut(&far);
        note(&blocks, near, &far).unwrap();
        [near, lost].into_iter().for_each(|address| free(&blocks, address).unwrap());
        let _next = gate.holds_back(|| filled(&pool, 0, MIB));
        refused!(pool.lease::<u8>(MIB), Error::Exhausted { .. });

        // SAFETY: the stream is alive, and of the pool's context.
        let on_device = unsafe {
            blocks.lease_on_device(&device_pool(stream.context(), MIB), 1, handle(&stream), None)
        };
        refused!(note(&blocks, on_device.unwrap(), &far), Error::WrongContext { .. });
    }

    #[needs(Driver)]
    fn a_wait_for_a_copy_can_time_out() {
        let (pool, stream) = setup(MIB);
        let (slice, gate) = (on_device(&stream, &[5_u8]), Gate::shut(&stream));
        let copy = pool.download(&slice, &stream).unwrap();
        assert!(
            !copy.wait_timeout(Duration::ZERO).unwrap()
                && !copy.wait_timeout(Duration::from_millis(5)).unwrap()
        );
        assert!(gate.holds_back(|| copy.wait_timeout(FOREVER).unwrap()));
        assert_eq!(*copy.wait().unwrap(), [5]);
    }

    #[needs(Driver, Ipc)]
    fn a_consumer_is_pinned_later_with_the_blocks_that_are_out() {
        #[cfg(target_os = "linux")]
        {
            let (context, data) = (context(), random(2, 3 * MIB));
            let consumer = pinpool::ipc::Consumer::unpinned(Pool::builder().limit(GIB)).unwrap();
            let kind = |lease: &Lease<u8>| pointer_info(&context, lease.as_ptr()).unwrap().kind;
            let early = consumer.pool().lease_from_slice(&data).unwrap();
            assert_ne!(kind(&early), MemoryKind::Pinned);
            (0..2).for_each(|_| consumer.pin(&context).unwrap());
            let late = filled(consumer.pool(), 1, 9 * MIB);
            assert_eq!([&early, &late].map(kind), [MemoryKind::Pinned; 2]);
            assert!(*early == *data);
        }
    }

    #[needs(Driver, Collapse)]
    fn shared_memory_lies_on_huge_pages() {
        let builder = Pool::builder().source(Source::Shared).reserve(32 * MIB);
        let assert_huge = |pool: &Pool| {
            let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            let start = format!("{:x}-", pool.chunks()[0].start);
            let mut lines = maps.lines().skip_while(|line| !line.starts_with(&start));
            let huge = lines.find_map(|line| line.strip_prefix("ShmemPmdMapped:")).unwrap();
            assert_ne!(huge.trim(), "0 kB");
        };
        assert_huge(&builder.clone().build(&context()).unwrap());
        #[cfg(target_os = "linux")]
        assert_huge(pinpool::ipc::Consumer::new(builder, &context()).unwrap().pool());
    }

    #[needs(Driver)]
    fn shared_memory_is_pinned_and_a_forked_child_can_read_it() {
        let (context, data) = (context(), random(1, 9 * MIB));
        let pool = Pool::builder().source("shared".parse().unwrap()).build(&context).unwrap();
        let (lease, stream) =
            (pool.lease_from_slice(&data).unwrap(), context.new_stream().unwrap());
        assert_eq!(pointer_info(&context, lease.as_ptr()).unwrap().kind, MemoryKind::Pinned);
        assert!(pool.chunks().iter().any(|chunk| chunk.contains(&lease.as_ptr().addr())));
        assert!(cfg!(windows) || crate::environment::in_fork(|| *lease == *data));
        let mut slice = zeros(&stream, data.len());
        lease.upload(&mut slice, &stream).unwrap().wait().unwrap();
        assert!(
            read(&stream, &slice) == data && pool.trim().unwrap() > 0 && pool.chunks().is_empty()
        );
    }
);
