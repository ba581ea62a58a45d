//! Bytes of unknown length: `shrink_to_fit` and the writer.

use std::io::{ErrorKind, Write};

use crate::support::*;

fn image(pool: &Pool, seed: u64, len: usize) -> Lease<u8> {
    let mut lease = pool.lease::<u8>(16 * MIB).unwrap();
    lease[..len].copy_from_slice(&random(seed, len));
    lease.truncate(len);
    lease.shrink_to_fit();
    lease
}

fn write_in_steps(pool: &Pool, data: &[u8], step: usize) -> Lease<u8> {
    let mut writer = pool.writer();
    data.chunks(step).for_each(|part| writer.write_all(part).unwrap());
    writer.into_lease()
}

tests!(
    #[needs(Nothing)]
    fn small_images_leased_at_a_large_bound_do_not_fill_the_pool() {
        for (len, count) in [(100_000, 400), (3 * MIB, 15)] {
            for pool in [unpinned(64 * MIB), reserved(64 * MIB)] {
                let images = Vec::from_iter((0..count).map(|seed| image(&pool, seed, len)));
                assert!(images.iter().zip(0..).all(|(image, seed)| **image == *random(seed, len)));
                assert_eq!(
                    assert_matches_walk(&pool).leased,
                    count as usize * len.next_multiple_of(4 * KIB)
                );
            }
        }
    }

    #[needs(Nothing)]
    fn a_shrunk_lease_stays_in_place_where_its_tail_joins_a_free_run() {
        let pool = reserved(64 * MIB);
        let (first, second) = (image(&pool, 1, MIB), image(&pool, 2, MIB));
        assert_eq!(first.as_ptr_range().end, second.as_ptr());
    }

    #[needs(Nothing)]
    fn shrinking_and_writing_keep_bytes_and_books_right_under_every_hygiene() {
        #[derive(Clone, Copy)]
        #[repr(C, align(8192))]
        struct Aligned([u8; 8192]);
        // SAFETY: it is only bytes.
        unsafe impl bytemuck::Zeroable for Aligned {}
        // SAFETY: as above, with no padding.
        unsafe impl Pod for Aligned {}

        for seed in search_seeds(30) {
            let builder = Pool::builder().limit(16 * MIB).reserve(seed as usize % 2 * 16 * MIB);
            let pool = builder.check(seed % 3 == 1).scrub(seed % 3 == 2).build_unpinned().unwrap();
            let (mut rng, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
            for step in 0..40 {
                let longest = 1 << rng.u32(..19);
                let data = random(step, rng.usize(..=longest));
                let mut lease = match rng.u8(..3) {
                    0 => write_in_steps(&pool, &data, rng.usize(1..30_000).max(data.len() / 100)),
                    kind => {
                        let bound = data.len() + rng.usize(..=4 * longest);
                        let mut lease = match kind {
                            1 => pool.lease::<u8>(bound).unwrap(),
                            _ => {
                                pool.lease::<Aligned>(bound.div_ceil(8192)).unwrap().cast().unwrap()
                            }
                        };
                        assert!(
                            seed % 3 != 2 || lease.iter().all(|&byte| byte == 0),
                            "seed {seed}"
                        );
                        lease.fill(0xAA);
                        lease[..data.len()].copy_from_slice(&data);
                        lease
                    }
                };
                lease.truncate(data.len());
                lease.shrink_to_fit();
                held.push((lease, data));
                if held.len() > 6 {
                    let (lease, data) = held.swap_remove(rng.usize(..6));
                    assert!(*lease == *data, "seed {seed}");
                }
                let (stats, live) =
                    (assert_matches_walk(&pool), held.iter().map(|(_, data)| data.len()));
                assert!(stats.leased <= live.map(|len| 2 * len + 12 * KIB).sum(), "seed {seed}");
            }
            drop(held);
            assert_eq!((pool.stats().leased, pool.stats().rounding), (0, 0), "seed {seed}");
            assert_eq!(pool.lease::<u8>(16 * MIB).unwrap().len(), 16 * MIB);
        }
    }

    #[needs(Nothing)]
    fn a_tail_serves_a_waiter_even_in_a_full_pool_and_an_empty_lease_keeps_nothing() {
        let pool = reserved(4 * MIB);
        let mut all = filled(&pool, 5, 4 * MIB);
        let mut waiter = Box::pin(pool.lease_async::<u8>(3 * MIB));
        assert!(poll_once(&mut waiter).is_pending());
        all.truncate(1000);
        all.shrink_to_fit();
        drop(block_on(waiter).unwrap());
        assert_eq!(pool.stats().leased, 4 * KIB);
        assert_all(&all, 5);
        all.truncate(0);
        all.shrink_to_fit();
        assert_eq!(pool.stats().leased, 0);
    }

    #[needs(Driver)]
    fn a_stream_of_33_mib_fits_a_pool_of_64_again_and_again() {
        let (data, context) = (random(1, 33 * MIB), context());
        let stream = context.new_stream().unwrap();
        for (source, step) in [
            (Source::AllocHost, 8 * KIB),
            (Source::AllocHost, 31 * MIB),
            (Source::HugePages, 1_000_003),
            (Source::Expandable, 64 * KIB),
        ] {
            let pool = Pool::builder().limit(64 * MIB).source(source).build(&context).unwrap();
            drop(write_in_steps(&pool, &data, step));
            let lease = write_in_steps(&pool, &data, step);
            assert_eq!(pool.stats().leased, 34 * MIB);
            let mut slice = stream.alloc_zeros(data.len()).unwrap();
            lease.upload(&mut slice, &stream).unwrap();
            assert!(read(&stream, &slice) == data);
        }
    }

    #[needs(Nothing)]
    fn a_stream_reaches_two_thirds_of_any_limit_and_all_of_a_reserved_one() {
        for limit in [100 * KIB, MIB, 3 * MIB, 10 * MIB, 25 * MIB] {
            let data = random(2, limit);
            assert!(
                *write_in_steps(&reserved(limit), &data[..limit * 15 / 16], 1000)
                    == data[..limit * 15 / 16]
            );
            assert!(
                *write_in_steps(&unpinned(limit), &data[..limit * 5 / 8], 1000)
                    == data[..limit * 5 / 8]
            );
        }
    }

    #[needs(Nothing)]
    fn at_the_limit_a_write_fails_with_the_pools_error_and_keeps_what_was_written() {
        let (pool, data) = (reserved(4 * MIB), random(3, 2 * MIB));
        assert!(pool.writer().into_lease().is_empty() && pool.stats().cache_misses == 0);
        let (other, mut writer) = (filled(&pool, 0, MIB), pool.writer());
        writer.write_all(&data).unwrap();
        let error = writer.write_all(&data).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(matches!(error.downcast(), Ok(Error::Exhausted { .. })));
        let error = writer.write_all(&[0; 3 * MIB]).unwrap_err();
        assert!(matches!(error.downcast(), Ok(Error::TooLarge { .. })));
        writer.write_all(b"end").unwrap();
        drop((other, pool));
        assert!(*writer.into_lease() == *[&data[..], b"end"].concat());
    }
);
