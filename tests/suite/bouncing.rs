//! Pages and ranges that go through a buffer on the device, and caches of several planes.

use crate::support::*;

const BUFFER: usize = 32 * MIB;
const PAGE: usize = 16 * KIB;

/// Every other `len` bytes of the device, from `count` ranges that lie together on the host.
fn strided(count: usize, len: usize) -> Vec<CopyRange> {
    let range =
        |at| CopyRange { host: 3 + at * len..3 + (at + 1) * len, buffer: 0, offset: 2 * at * len };
    (0..count).map(range).collect()
}

fn round_trip(pool: &Pool, stream: &Arc<CudaStream>, count: usize, len: usize) {
    let (data, ranges) = (random(len as u64, 3 + count * len), strided(count, len));
    let (lease, mut slice) =
        (pool.lease_from_slice(&data).unwrap(), zeros(stream, 2 * count * len));
    let mut lease = lease.upload_ranges(&ranges, [&mut slice], stream).unwrap().wait().unwrap();
    let gap = vec![0; len];
    let expected = Vec::from_iter(data[3..].chunks(len).flat_map(|range| [range, &gap])).concat();
    assert!(read(stream, &slice) == expected, "{count} of {len} up");
    lease[3..].fill(0);
    let lease = lease.download_ranges(&ranges, [&slice], stream).unwrap().wait().unwrap();
    assert!(*lease == *data, "{count} of {len} down");
}

tests!(
    #[needs(Driver)]
    fn ranges_of_more_than_a_bufferful_arrive_and_the_buffer_is_reported_until_trimmed() {
        let (pool, stream) = setup(64 * MIB);
        round_trip(&pool, &stream, 100, 1000);
        assert_eq!(pool.stats().bounce_buffers, 0);
        for (count, len) in [(4800, 2 * KIB), (700, 50_001), (13, 100 * KIB + 4)] {
            round_trip(&pool, &stream, count, len);
            assert_eq!(pool.stats().bounce_buffers, BUFFER);
        }
        pool.trim().unwrap();
        assert_eq!(pool.stats().bounce_buffers, 0);
    }

    #[needs(Driver)]
    fn a_stuck_stream_keeps_its_buffer_and_holds_up_no_other() {
        let (pool, stream) = setup(64 * MIB);
        round_trip(&pool, &stream, 128, PAGE);
        let streams = [(); 3].map(|()| another(&stream));
        let mut slices = streams.each_ref().map(|stream| zeros(stream, 256 * PAGE));
        let leases = [1, 2, 3].map(|byte| filled(&pool, byte, 3 + 128 * PAGE));
        let mut free = zeros(&stream, 256 * PAGE);
        let (other, ranges) = (filled(&pool, 9, 3 + 128 * PAGE), strided(128, PAGE));
        let gates = streams.each_ref().map(Gate::shut);
        for ((lease, slice), stream) in leases.into_iter().zip(&mut slices).zip(&streams) {
            drop(lease.upload_ranges(&ranges, [slice], stream).unwrap());
        }
        other.upload_ranges(&ranges, [&mut free], &stream).unwrap().wait().unwrap();
        assert_eq!(pool.stats().bounce_buffers, 2 * BUFFER);
        gates.into_iter().for_each(Gate::open);
        for (byte, slice) in [1, 2, 3, 9].into_iter().zip(slices.iter().chain([&free])) {
            assert!(read(slice.stream(), slice) == [[byte; PAGE], [0; PAGE]].concat().repeat(128));
        }
    }

    #[needs(StandIn)]
    fn no_copy_fails_for_want_of_a_buffer_or_of_its_kernel() {
        for failure in ["cuMemAllocFromPoolAsync 2", "cuMemPoolCreate 801", "cuLaunchKernel 801"] {
            let (pool, stream) = setup(16 * MIB);
            sim(&format!("fail {failure} 0 99"));
            round_trip(&pool, &stream, 128, PAGE);
            sim("heal");
        }
    }

    #[needs(Driver)]
    fn leases_of_neighbouring_chunks_and_in_any_order_each_get_their_page() {
        for source in [Source::AllocHost, Source::HugePages, Source::Expandable] {
            let (context, stream) = (context(), context().new_stream().unwrap());
            let pool = Pool::builder().limit(16 * MIB).source(source).build(&context).unwrap();
            let layers = (0..32).map(|_| zeros(&stream, 24 * PAGE)).collect();
            let cache = PagedCache::new(layers, PAGE, &stream).unwrap();
            let mut leases = Vec::from_iter(
                (0..24).map(|seed| pool.lease_from_slice(&random(seed, 32 * PAGE)).unwrap()),
            );
            fastrand::Rng::with_seed(1).shuffle(&mut leases);
            let mut expected = Vec::from_iter(leases.iter().map(|lease| lease.to_vec()));
            let restore = cache.restore(cache.take_pages(24).unwrap(), leases, &stream);
            let (mut pages, leases) = restore.unwrap().wait().unwrap().into_parts();
            pages.reverse();
            expected.reverse();
            let (_, leases) =
                cache.offload(pages, leases, &stream).unwrap().wait().unwrap().into_parts();
            assert!(leases.iter().map(|lease| &**lease).eq(&expected), "{source:?}");
            assert_eq!(pool.stats().bounce_buffers, BUFFER);
        }
    }

    #[needs(Driver)]
    fn planes_and_layers_of_other_lengths_each_give_their_part_of_a_page() {
        const PAGES: usize = 40;
        let (pool, stream) = setup(16 * MIB);
        for (data, scales) in [(5, 1), (32 * KIB, 132)] {
            let shapes = [(data, 2), (scales, 1), (data / 2, 3)];
            let contents = shapes.map(|(len, planes)| random(len as u64, planes * PAGES * len));
            let buffers = contents
                .iter()
                .zip(shapes)
                .map(|(bytes, (_, planes))| (on_device(&stream, bytes), planes));
            let cache = PagedCache::from_planes(buffers.collect(), PAGES, &stream).unwrap();
            assert_eq!(
                (cache.layer_count(), cache.host_len()),
                (6, 2 * data + scales + data / 2 * 3)
            );
            let mut pages = cache.take_pages(PAGES).unwrap();
            fastrand::Rng::with_seed(1).shuffle(&mut pages);
            let parts_of = |page: &Page<u8>| {
                let index = page.index() as usize;
                let planes = contents.iter().zip(shapes).flat_map(|(bytes, (len, _))| {
                    bytes.chunks(PAGES * len).map(move |plane| &plane[index * len..][..len])
                });
                Vec::from_iter(planes).concat()
            };
            let expected = Vec::from_iter(pages.iter().map(parts_of)).concat();
            let lease = filled(&pool, 0, expected.len());
            let (mut pages, mut leases) =
                cache.offload(pages, vec![lease], &stream).unwrap().wait().unwrap().into_parts();
            assert!(*leases[0] == *expected);
            for restore in [PagedCache::restore, PagedCache::restore_by_layer] {
                pages.rotate_left(1);
                (pages, leases) =
                    restore(&cache, pages, leases, &stream).unwrap().wait().unwrap().into_parts();
                leases[0].fill(0);
                (pages, leases) =
                    cache.offload(pages, leases, &stream).unwrap().wait().unwrap().into_parts();
                assert!(*leases[0] == *expected);
            }
        }
    }

    #[needs(Driver)]
    fn buffers_that_do_not_divide_into_their_planes_are_given_back() {
        let stream = context().new_stream().unwrap();
        for (len, planes, pages) in [
            (100, 3, 10),
            (100, 0, 10),
            (100, 1, 0),
            (0, 1, 1),
            (100, usize::MAX, 2),
            (100, 1, usize::MAX),
        ] {
            let buffers = vec![(zeros(&stream, len), planes)];
            let mut error =
                refused!(PagedCache::from_planes(buffers, pages, &stream), Error::Invalid { .. });
            assert_says(&error, &[&format!("{pages} pages")]);
            assert_eq!(error.take_buffer::<Vec<(CudaSlice<u8>, usize)>>().unwrap()[0].0.len(), len);
        }
        refused!(
            PagedCache::from_planes(Vec::<(CudaSlice<u8>, _)>::new(), 1, &stream),
            Error::Invalid { .. }
        );
    }
);
