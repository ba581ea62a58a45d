//! The paged cache: its copies, its order by page, and its refusals.

use pinpool::cudarc::driver::result;

use crate::support::*;

const LAYERS: usize = 4;
const PAGES: usize = 8;
/// Bytes of one page in one layer, and in a lease.
const PAGE: usize = 4 * KIB;
const WHOLE: usize = LAYERS * PAGE;

fn cache_on(stream: &Arc<CudaStream>) -> PagedCache<u8> {
    PagedCache::new((0..LAYERS).map(|_| zeros(stream, PAGES * PAGE)).collect(), PAGE, stream)
        .unwrap()
}

/// A pool, a cache, and two streams. The driver has loaded its own kernels, which waits for the GPU.
fn rig() -> (Pool, PagedCache<u8>, Arc<CudaStream>, Arc<CudaStream>) {
    let (pool, stream) = setup(4 * MIB);
    let (cache, other) = (cache_on(&stream), another(&stream));
    fill(&cache.write_on(&mut cache.take_pages(PAGES).unwrap(), &stream).unwrap(), 0, 0, &stream);
    stream.synchronize().unwrap();
    (pool, cache, stream, other)
}

/// Sets one layer of the guard's pages, as a kernel would.
fn fill(guard: &PageGuard<'_>, layer: usize, byte: u8, stream: &CudaStream) {
    for &page in guard.indices() {
        let address = guard.layer(layer).unwrap() + u64::from(page) * PAGE as u64;
        // SAFETY: the range is one of the guard's pages, and the stream is the guard's.
        unsafe { result::memset_d8_async(address, byte, PAGE, stream.cu_stream()) }.unwrap();
    }
}

fn offload(
    pool: &Pool,
    cache: &PagedCache<u8>,
    pages: Vec<Page<u8>>,
    stream: &Arc<CudaStream>,
) -> InFlight<Transfer<u8>> {
    let lease = filled(pool, 0xEE, pages.len() * WHOLE);
    cache.offload(pages, vec![lease], stream).unwrap()
}

fn bytes(copy: InFlight<Transfer<u8>>) -> Vec<u8> {
    copy.wait().unwrap().into_parts().1.iter().flat_map(|lease| lease.to_vec()).collect()
}

tests!(
    #[needs(Driver)]
    fn pages_of_any_size_go_to_their_place_in_each_layer_and_come_back() {
        let (pool, stream) = setup(64 * MIB);
        let engine_only = Pool::builder().copy_kernel(false).build(stream.context()).unwrap();
        let managed =
            Pool::builder().limit(4 * MIB).source(Source::Managed).build(stream.context()).unwrap();
        let device = device_pool(stream.context(), GIB);
        for (page_len, second_pool) in [
            (1, &pool),
            (333, &pool),
            (2048, &pool),
            (MIB / 2, &pool),
            (2048, &engine_only),
            (2048, &managed),
        ] {
            let layers = (0..3).map(|_| device.lease_zeroed::<u16>(9 * page_len, &stream).unwrap());
            let cache = PagedCache::new(layers.collect(), page_len, &stream).unwrap();
            let (mut pages, each) = (cache.take_pages(9).unwrap(), cache.host_len());
            fastrand::Rng::with_seed(1).shuffle(&mut pages);
            pages.truncate(5);
            let data: Vec<u16> = (0..5 * each).map(|at| (at % 65_521) as u16).collect();
            let (front, back) = data.split_at(2 * each);
            let leases = vec![
                pool.lease_from_slice(front).unwrap(),
                second_pool.lease_from_slice(back).unwrap(),
            ];
            let (pages, _) =
                cache.restore(pages, leases, &stream).unwrap().wait().unwrap().into_parts();

            let (guard, mut part) =
                (cache.read_on(&pages, &stream).unwrap(), vec![0_u16; page_len]);
            let address =
                guard.layer(2).unwrap() + (2 * page_len) as u64 * u64::from(pages[3].index());
            // SAFETY: the range is one of the guard's pages, and the copy ends before `part` is read.
            unsafe { result::memcpy_dtoh_async(&mut part, address, stream.cu_stream()) }.unwrap();
            stream.synchronize().unwrap();
            assert!(part == data[3 * each + 2 * page_len..4 * each]);
            drop(guard);

            let leases = (0..5).map(|_| second_pool.lease_zeroed(each).unwrap()).collect();
            let (_, leases) =
                block_on(cache.offload(pages, leases, &stream).unwrap()).unwrap().into_parts();
            assert!(leases.iter().flatten().eq(&data));
            assert_eq!(cache.free_pages(), 9);
        }
    }

    #[needs(StandIn)]
    fn many_pages_of_many_layers_take_few_driver_calls() {
        let (pool, stream) = setup(16 * MIB);
        let cache =
            PagedCache::new((0..64).map(|_| zeros(&stream, 32 * PAGE)).collect(), PAGE, &stream)
                .unwrap();
        let (other, mut pages) = (another(&stream), cache.take_pages(32).unwrap());
        let mut leases: Vec<_> = (0..32).map(|_| filled(&pool, 1, cache.host_len())).collect();
        for round in 0..40 {
            pages.iter_mut().for_each(|page| drop(cache.write_on([page], &other).unwrap()));
            drop(cache.read_on(&pages, &other).unwrap());
            let before = sim("calls *");
            let copy = cache.offload(pages, leases, &stream).unwrap();
            let calls = sim("calls *") - before;
            assert!(round == 0 || calls < 30, "{calls} calls");
            (pages, leases) = copy.wait().unwrap().into_parts();
        }
    }

    #[needs(Driver)]
    fn work_on_other_pages_runs_on_while_an_offload_is_held_shut() {
        let (pool, cache, copy, compute) = rig();
        let (leaving, mut staying) = (cache.take_pages(4).unwrap(), cache.take_pages(4).unwrap());
        let gate = Gate::shut(&copy);
        let held = offload(&pool, &cache, leaving, &copy);
        (0..LAYERS).for_each(|layer| {
            fill(&cache.write_on(&mut staying, &compute).unwrap(), layer, 5, &compute)
        });
        assert_all(&bytes(offload(&pool, &cache, staying, &compute)), 5);
        assert_all(&gate.holds_back(|| bytes(held)), 0);
    }

    #[needs(Driver)]
    fn a_pages_next_owner_follows_a_dropped_restore() {
        let (pool, cache, copy, compute) = rig();
        let gate = Gate::shut(&copy);
        cache
            .restore(cache.take_pages(PAGES).unwrap(), vec![filled(&pool, 3, PAGES * WHOLE)], &copy)
            .unwrap();
        assert_eq!(pool.stats().in_flight, PAGES * WHOLE);
        let next = offload(&pool, &cache, cache.take_pages(PAGES).unwrap(), &compute);
        assert_all(&gate.holds_back(|| bytes(next)), 3);
    }

    #[needs(Driver)]
    fn readers_of_a_page_overlap_and_a_writer_follows_them_all() {
        let (_pool, cache, first, second) = rig();
        let (mut pages, gate) = (cache.take_pages(2).unwrap(), Gate::shut(&first));
        for stream in [&first, &second] {
            drop(cache.read_on(&pages, stream).unwrap());
        }
        second.synchronize().unwrap();
        drop(cache.write_on(&mut pages[1..], &second).unwrap());
        gate.holds_back(|| second.synchronize().unwrap());
    }

    #[needs(Driver)]
    fn a_restore_by_layer_holds_a_kernel_back_only_when_it_asks_for_a_layer() {
        let (pool, cache, copy, compute) = rig();
        let (lease, gate) = (filled(&pool, 1, PAGES * WHOLE), Gate::shut(&copy));
        let mut restore =
            cache.restore_by_layer(cache.take_pages(PAGES).unwrap(), vec![lease], &copy).unwrap();
        let guard = restore.write_on(&compute).unwrap();
        compute.synchronize().unwrap();
        fill(&guard, 1, 2, &compute);
        drop(guard);
        gate.holds_back(|| compute.synchronize().unwrap());
        let (pages, _) = restore.wait().unwrap().into_parts();
        let page = [1, 2, 1, 1].map(|byte| [byte; PAGE]).concat();
        assert!(bytes(offload(&pool, &cache, pages, &copy)) == page.repeat(PAGES));
    }

    #[needs(StandIn)]
    fn a_kernel_uses_layer_0_while_layer_1_is_still_held() {
        let (pool, cache, copy, compute) = rig();
        let (pages, lease) = (cache.take_pages(1).unwrap(), filled(&pool, 1, WHOLE));
        // The restore is stopped at layer 0's event and then at layer 1's copy, to shut its stream there.
        let copies = sim("calls cuMemcpyHtoDAsync_v2");
        sim("block cuEventRecord");
        let (mut restore, gate) = thread::scope(|scope| {
            let restore = scope.spawn(|| cache.restore_by_layer(pages, vec![lease], &copy));
            eventually("layer 0 is queued", || sim("blocked") == 1);
            sim("block cuMemcpyHtoDAsync_v2");
            eventually("layer 1 is next", || sim("calls cuMemcpyHtoDAsync_v2") == copies + 2);
            let gate = Gate::shut(&copy);
            sim("heal");
            (restore.join().unwrap().unwrap(), gate)
        });
        let guard = restore.write_on(&compute).unwrap();
        fill(&guard, 0, 2, &compute);
        compute.synchronize().unwrap();
        fill(&guard, 1, 3, &compute);
        drop(guard);
        gate.holds_back(|| compute.synchronize().unwrap());
        let (pages, _) = restore.wait().unwrap().into_parts();
        let page = [2, 3, 1, 1].map(|byte| [byte; PAGE]).concat();
        assert!(bytes(offload(&pool, &cache, pages, &copy)) == page);
    }

    #[needs(Driver)]
    fn enough_pages_for_two_launches_keep_their_order_across_leases() {
        let (pool, stream) = setup(MIB);
        let layers = (0..40).map(|_| zeros(&stream, 33 * 16)).collect();
        let cache = PagedCache::new(layers, 16, &stream).unwrap();
        let data = random(1, 33 * cache.host_len());
        let leases =
            data.chunks(4 * cache.host_len()).map(|part| pool.lease_from_slice(part).unwrap());
        let restore = cache.restore(cache.take_pages(33).unwrap(), leases.collect(), &stream);
        let pages = restore.unwrap().wait().unwrap().into_parts().0;
        let one_by_one = pages.into_iter().flat_map(|page| {
            bytes(cache.offload(vec![page], vec![filled(&pool, 0, 640)], &stream).unwrap())
        });
        assert!(one_by_one.eq(data));
    }

    #[needs(Driver)]
    fn the_layers_are_not_freed_under_a_dropped_copy_and_the_drop_does_not_wait() {
        let (pool, stream) = setup(MIB);
        let (device, copy) = (device_pool(stream.context(), PAGES * PAGE), another(&stream));
        let layer = device.lease_zeroed::<u8>(PAGES * PAGE, &stream).unwrap();
        let cache = PagedCache::new(vec![layer], PAGE, &stream).unwrap();
        let gate = Gate::shut(&copy);
        cache
            .restore(cache.take_pages(PAGES).unwrap(), vec![filled(&pool, 9, PAGES * PAGE)], &copy)
            .unwrap();
        drop(cache);
        let heir = another(&stream);
        let next = device.lease_zeroed::<u8>(PAGES * PAGE, &heir).unwrap();
        assert_all(&gate.holds_back(|| next.to_vec(&heir).unwrap()), 0);
    }

    #[needs(Driver)]
    fn a_parked_error_or_a_capture_at_the_last_drop_leaks_nothing() {
        let (pool, stream) = setup(MIB);
        let (device, context) = (device_pool(stream.context(), MIB), stream.context());
        let used_cache = || {
            let layer = device.lease::<u8>(PAGE, &stream).unwrap();
            let cache = PagedCache::new(vec![layer], PAGE, &stream).unwrap();
            cache
                .restore(cache.take_pages(1).unwrap(), vec![filled(&pool, 1, PAGE)], &stream)
                .unwrap();
            cache
        };
        let (cache, parked) =
            (used_cache(), Err(cudarc::driver::DriverError(sys::CUresult::CUDA_ERROR_UNKNOWN)));
        context.record_err(parked);
        drop(cache);
        assert_eq!((context.check_err(), device.stats().leased), (parked, 0));
        let cache = used_cache();
        begin_capture(&stream);
        drop(cache);
        end_capture(&stream);
        assert_eq!((device.stats().leased, device.stats().written_off), (0, 0));
    }

    #[needs(Driver)]
    fn memory_that_the_caller_keeps_is_handed_back_on_the_caches_stream() {
        let (pool, stream) = setup(MIB);
        let (slice, copy) = (zeros(&stream, PAGE), another(&stream));
        let addresses = [slice.device_ptr(&stream).0];
        // SAFETY: the slice outlives the cache's work, and is read only on its stream afterwards.
        let cache =
            unsafe { PagedCache::<u8>::from_raw_parts(&addresses, PAGE, PAGE, &stream) }.unwrap();
        let gate = Gate::shut(&copy);
        cache.restore(cache.take_pages(1).unwrap(), vec![filled(&pool, 4, PAGE)], &copy).unwrap();
        drop(cache);
        assert_all(&gate.holds_back(|| read(&stream, &slice)), 4);
    }

    #[needs(Driver)]
    fn a_refused_transfer_queues_nothing_and_gives_everything_back() {
        let (pool, cache, stream, _) = rig();
        let foreign = cache_on(&stream);
        let refuse = |own, others, lens: &[usize], words: &[&str]| {
            for call in [PagedCache::offload, PagedCache::restore, PagedCache::restore_by_layer] {
                let mut pages = cache.take_pages(own).unwrap();
                pages.extend(foreign.take_pages(others).unwrap());
                let leases = lens.iter().map(|&len| filled(&pool, 7, len)).collect();
                let mut error = call(&cache, pages, leases, &stream).unwrap_err();
                assert_says(&error, words);
                let (pages, leases) = error.take_buffer::<Transfer<u8>>().unwrap().into_parts();
                assert!(
                    pages.len() == own + others
                        && leases.iter().map(|lease| lease.len()).eq(lens.iter().copied())
                );
                leases.iter().for_each(|lease| assert_all(lease, 7));
            }
        };
        refuse(2, 1, &[3 * WHOLE], &["position 2", "another cache"]);
        refuse(2, 0, &[WHOLE, WHOLE - 1], &["lease 1", "16383", "16384"]);
        refuse(1, 0, &[0, WHOLE], &["lease 0"]);
        refuse(2, 0, &[WHOLE], &["room for 1", "2 were named"]);
        refuse(1, 0, &[2 * WHOLE], &["room for 2", "1 were named"]);
        begin_capture(&stream);
        refuse(1, 0, &[WHOLE], &["capturing"]);
        refused!(cache.read_on([], &stream), Error::Capturing { .. });
        end_capture(&stream);
        refused!(cache.read_on(&foreign.take_pages(1).unwrap(), &stream), Error::Invalid { .. });
        refused!(cache.read_on([], &stream).unwrap().layer(LAYERS), Error::Invalid { .. });
        assert!(cache.take_pages(PAGES + 1).is_none());
        assert_all(&bytes(offload(&pool, &cache, cache.take_pages(PAGES).unwrap(), &stream)), 0);
        assert_eq!(bytes(cache.offload(vec![], vec![], &stream).unwrap()).len(), 0);
    }

    #[needs(Driver)]
    fn layers_that_are_not_whole_pages_are_refused_and_given_back() {
        let stream = context().new_stream().unwrap();
        for (lens, page_len) in [(&[][..], 4), (&[8, 12], 4), (&[10], 4), (&[8], 0), (&[2], 4)] {
            let layers = lens.iter().map(|&len| zeros(&stream, len)).collect();
            let mut error =
                refused!(PagedCache::new(layers, page_len, &stream), Error::Invalid { .. });
            assert_eq!(error.take_buffer::<Vec<CudaSlice<u8>>>().unwrap().len(), lens.len());
        }
    }

    #[needs(Driver)]
    fn a_forgotten_guard_only_leaks() {
        allow_leaks();
        let (pool, cache, stream, _) = rig();
        let mut pages = cache.take_pages(1).unwrap();
        std::mem::forget(cache.read_on(&pages, &stream).unwrap());
        drop(cache.read_on(&pages, &stream).unwrap());
        refused!(cache.write_on(&mut pages, &stream), Error::Invalid { .. });
        let mut written = cache.take_pages(1).unwrap();
        std::mem::forget(cache.write_on(&mut written, &stream).unwrap());
        refused!(cache.read_on(&written, &stream), Error::Invalid { .. });
        drop(written);
        assert_says(
            &cache.offload(pages, vec![filled(&pool, 0, WHOLE)], &stream).unwrap_err(),
            &["forgotten"],
        );
        assert_eq!(cache.free_pages(), PAGES - 2);
    }

    #[needs(StandIn)]
    fn a_stream_of_another_device_is_refused() {
        let (pool, cache, ..) = rig();
        let (far, pages) =
            (pinpool::context(1).unwrap().new_stream().unwrap(), cache.take_pages(1).unwrap());
        refused!(cache.read_on(&pages, &far), Error::WrongContext { .. });
        refused!(
            cache.offload(pages, vec![filled(&pool, 0, WHOLE)], &far),
            Error::WrongContext { .. }
        );
    }

    #[needs(StandIn)]
    fn a_transfer_with_no_known_end_loses_its_pages_and_leases() {
        allow_leaks();
        let (pool, cache, stream, _) = rig();
        let (pages, lease) = (cache.take_pages(1).unwrap(), filled(&pool, 0, WHOLE));
        sim("fail cuEventRecord 700 0 1");
        refused!(cache.offload(pages, vec![lease], &stream), Error::Lost { .. });
        assert_eq!((cache.free_pages(), pool.stats().written_off), (PAGES - 1, WHOLE));
    }
);
