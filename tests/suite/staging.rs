//! Staged copies, files and packed batches.

use std::{
    fs::File,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::support::*;

/// The shortest copy of ordinary memory that goes through leases.
const STAGED: usize = 2 * MIB;

fn round_trip(pool: &Pool, stream: &Arc<CudaStream>, len: usize) {
    let (data, mut slice, mut back) =
        (random(len as u64, len), zeros(stream, len + 1), vec![0; len]);
    pool.upload_slice(&data, &mut slice, stream).unwrap();
    assert!(read(stream, &slice) == [&data[..], &[0]].concat(), "{len} up");
    pool.download_slice(&slice, &mut back, stream).unwrap();
    assert!(back == data, "{len} down");
}

type Open = fn(&std::path::Path) -> std::io::Result<File>;

fn ranges_arrive_whole((pool, stream): &(Pool, Arc<CudaStream>), open: Open) {
    let data = random(3, 9 * MIB + 123);
    let (file, end) = (open(file_of(&data).path()).unwrap(), data.len());
    for range in [
        0..end,
        1..end - 1,
        4095..4097,
        4096..8192,
        7..2 * MIB,
        7..2 * MIB + 1,
        5..5,
        end - 1..end,
        end..end,
        256 * KIB - 1..3 * MIB + 1,
    ] {
        let mut slice = zeros(stream, range.len() + 1);
        pool.upload_file(&file, range.start as u64..range.end as u64, &mut slice, stream).unwrap();
        assert!(read(stream, &slice) == [&data[range.clone()], &[0]].concat(), "{range:?}");
    }
}

tests!(
    #[needs(Driver)]
    fn any_size_passes_through_any_pool() {
        for limit in [4 * KIB, MIB, 64 * MIB] {
            let (pool, stream) = setup(limit);
            [0, 1, STAGED - 1, STAGED, STAGED + 7]
                .into_iter()
                .for_each(|len| round_trip(&pool, &stream, len));
            assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
            assert!(pool.stats().cache_misses > 0, "nothing was staged");
        }
        let (pool, stream) = setup(4 * MIB);
        round_trip(&pool, &stream.context().per_thread_stream(), 20 * MIB);
        for len in [100, STAGED] {
            refused!(
                pool.upload_slice(&vec![0; len], &mut zeros(&stream, len - 1), &stream),
                Error::TooShort { .. }
            );
            refused!(
                pool.download_slice(&zeros(&stream, len - 1), &mut vec![0; len], &stream),
                Error::TooShort { .. }
            );
        }
    }

    #[needs(Driver)]
    fn small_copies_take_the_direct_route_and_end_before_they_return() {
        let (pool, stream) = setup(MIB);
        let (pinned, mut slice) = (filled(&setup(MIB).0, 1, 1000), zeros(&stream, 1000));
        Gate::shut(&stream).holds_back(|| pool.upload_slice(&pinned, &mut slice, &stream).unwrap());
        assert_eq!(pool.stats().cache_misses, 0);
    }

    #[needs(Driver)]
    fn a_copy_gets_through_a_pool_that_others_are_using_or_hold_whole() {
        let ((pool, stream), stop) = (setup(2 * MIB), AtomicBool::new(false));
        on_threads(4, |index| {
            if index == 0 {
                let _stop = StopOnDrop(&stop);
                return round_trip(&pool, &stream, STAGED);
            }
            while !stop.load(SeqCst) {
                let _lease = pool.lease_timeout::<u8>(MIB, FOREVER).unwrap();
                thread::sleep(Duration::from_micros(100));
            }
        });
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let _all = pool.lease::<u8>(2 * MIB).unwrap();
        assert_says(&logs(|| round_trip(&pool, &stream, 16 * MIB)), &["WARN", "ordinary memory"]);
    }

    #[needs(Driver)]
    fn another_stream_sees_no_stale_bytes_after_a_pageable_upload() {
        let context = untracked_context();
        let pool = Pool::builder().limit(16 * MIB).build(&context).unwrap();
        let (producer, consumer) = (context.default_stream(), context.new_stream().unwrap());
        let mut slice = zeros(&producer, STAGED);
        for byte in 0..200 {
            let len = if byte % 2 == 0 { STAGED } else { 60 * KIB };
            pool.upload_slice(&vec![byte; len], &mut slice, &producer).unwrap();
            assert_all(&read(&consumer, &slice.slice(len - KIB..len)), byte);
        }
    }

    #[needs(Driver)]
    fn any_range_of_a_file_arrives() {
        ranges_arrive_whole(&setup(4 * MIB), |path| File::open(path));
    }

    #[needs(Driver)]
    fn any_range_of_a_file_arrives_with_direct_reads() {
        ranges_arrive_whole(&setup(4 * MIB), |path| open_direct(path));
    }

    #[needs(Driver)]
    fn no_staged_copy_waits_at_a_full_pool() {
        for with_a_waiter in [false, true] {
            let full = setup(4 * MIB);
            let (pool, stream) = &full;
            let _all = pool.lease::<u8>(4 * MIB).unwrap();
            let mut waiter = Box::pin(pool.lease_async::<u8>(MIB));
            assert!(!with_a_waiter || poll_once(&mut waiter).is_pending());
            let waits = pool.stats().waits;
            let logged = logs(|| {
                ranges_arrive_whole(&full, |path| File::open(path));
                ranges_arrive_whole(&full, |path| open_direct(path));
                round_trip(pool, stream, 4 * KIB);
            });
            assert!(!logged.contains("WARN"), "{logged}");
            round_trip(pool, stream, STAGED);
            assert_eq!(pool.stats().waits, waits);
        }
    }

    #[needs(Driver)]
    fn a_small_file_needs_only_a_small_lease() {
        let ((pool, stream), data) = (setup(4 * MIB), random(6, 4 * KIB));
        let _most: Vec<_> = (1..1024).map(|_| pool.lease::<u8>(4 * KIB).unwrap()).collect();
        let mut slice = zeros(&stream, 4 * KIB);
        pool.upload_file(file_of(&data).as_file(), 0..4096, &mut slice, &stream).unwrap();
        assert_eq!((read(&stream, &slice), pool.stats().refusals), (data, 0));
    }

    #[needs(Driver)]
    fn a_short_or_unreadable_file_names_the_offset_and_loses_nothing() {
        let ((pool, stream), file) = (setup(4 * MIB), file_of(&random(4, 6 * MIB)));
        let mut slice = zeros(&stream, 8 * MIB);
        let mut upload = |file: &File, range| pool.upload_file(file, range, &mut slice, &stream);
        let error =
            refused!(upload(file.as_file(), 10..7 << 20), Error::File { offset: 0x60_0000, .. });
        assert_says(&error, &["6291456", "7340032"]);
        let write_only = File::options().write(true).open(file.path()).unwrap();
        refused!(upload(&write_only, 8192..9000), Error::File { offset: 8192, .. });
        refused!(upload(&write_only, 0..6 << 20), Error::File { .. });
        refused!(upload(file.as_file(), 0..9 << 20), Error::TooShort { .. });
        refused!(
            upload(file.as_file(), std::ops::Range { start: 5, end: 4 }),
            Error::Invalid { .. }
        );
        refused!(
            pool.upload_file(file.as_file(), 0..6, &mut on_device(&stream, &[0_u32; 2]), &stream),
            Error::Invalid { .. }
        );
        assert_eq!(pool.lease::<u8>(4 * MIB).unwrap().len(), 4 * MIB);
    }

    #[needs(Driver)]
    fn a_file_that_shrinks_half_way_leaves_no_copy_running_into_freed_memory() {
        let context = untracked_context();
        let pool = Pool::builder().limit(2 * MIB).reserve(2 * MIB).build(&context).unwrap();
        let (owner, stream, file) = (
            context.new_stream().unwrap(),
            context.new_stream().unwrap(),
            file_of(&random(5, 8 * MIB)),
        );
        let (mut slice, gate) = (zeros(&owner, 8 * MIB), Gate::shut(&stream));
        thread::scope(|scope| {
            let upload =
                scope.spawn(|| pool.upload_file(file.as_file(), 0..8 << 20, &mut slice, &stream));
            eventually("the first pieces are queued", || pool.stats().in_flight > 0);
            file.as_file().set_len(4 << 20).unwrap();
            gate.open();
            assert_says(
                &refused!(upload.join().unwrap(), Error::File { offset: 0x40_0000.., .. }),
                &["ends there"],
            );
        });
        drop(slice);
        assert_eq!(pool.lease::<u8>(2 * MIB).unwrap().len(), 2 * MIB);
    }

    #[needs(Nothing)]
    fn many_slices_are_packed_each_in_its_place() {
        let (slices, mut packer): (Vec<_>, _) =
            ((0..999).map(|n| random(n, n as usize * 9)).collect(), Packer::new());
        let parts: Vec<_> = slices
            .iter()
            .map(|slice| (packer.reserve::<u8>(slice.len() % 3), packer.push(slice)).1)
            .collect();
        let batch = packer.pack(&unpinned(8 * MIB)).unwrap();
        assert!(
            parts.into_iter().zip(&slices).all(|(part, slice)| batch.part(part).unwrap() == slice)
        );
        assert!(Packer::new().pack(&unpinned(MIB)).unwrap().is_empty());
    }

    #[needs(Driver)]
    fn packing_and_uploading_can_wait_for_other_holders() {
        let (pool, stream) = setup(MIB);
        let (device, mut packer) = (device_pool(stream.context(), MIB), Packer::new());
        let (labels, brief) = (packer.push(&[7_i64, -8]), Duration::from_millis(1));
        let held = (filled(&pool, 0, MIB), device.lease::<u8>(MIB, &stream).unwrap());
        refused!(packer.pack_timeout(&pool, brief), Error::Timeout { .. });
        let mut packing = Box::pin(packer.pack_async(&pool));
        assert!(poll_once(&mut packing).is_pending());
        drop(held.0);

        let mut error = refused!(
            device.upload_timeout(block_on(packing).unwrap(), &stream, brief),
            Error::Timeout { pool: PoolKind::Device(0), .. }
        );
        let mut uploading =
            Box::pin(device.upload_async::<u8>(error.take_buffer().unwrap(), &stream));
        assert!(poll_once(&mut uploading).is_pending());
        drop(held.1);
        let timed =
            device.upload_timeout(packer.pack_timeout(&pool, FOREVER).unwrap(), &stream, FOREVER);
        for batch in [block_on(uploading), timed] {
            assert_eq!(read(&stream, &batch.unwrap().part(labels).unwrap()), [7, -8]);
        }
    }

    #[needs(Driver)]
    fn a_packed_batch_crosses_in_one_copy_and_comes_out_typed() {
        let (pool, stream) = setup(MIB);
        let mut packer = Packer::new();
        let (flags, none) = (packer.push(&[1_u8, 0, 1]), packer.push::<u16>(&[]));
        let (images, labels) = (packer.reserve::<f32>(100), packer.push(&[7_i64, -8]));
        let mut batch = packer.pack(&pool).unwrap();
        batch.part_mut(images).unwrap().fill(0.5);
        assert_eq!(batch.part(labels).unwrap(), [7, -8]);

        let mut batch = device_pool(stream.context(), MIB).upload(batch, &stream).unwrap();
        assert!(!on_stand_in() || sim("calls cuMemcpyHtoDAsync_v2") == 1);
        batch.part_mut(flags).unwrap().slice_mut(2..).unwrap().fill_bytes(9, &stream).unwrap();
        assert_eq!(read(&stream, &batch.part(flags).unwrap()), [1, 0, 9]);
        assert_eq!(read(&stream, &batch.part(images).unwrap()), [0.5; 100]);
        assert_eq!(read(&stream, &batch.part(labels).unwrap()), [7, -8]);
        assert!(batch.part(none).unwrap().is_empty());
        assert_eq!(batch.part(labels).unwrap().device_ptr(&stream).0 % 256, 0);

        refused!(filled(&pool, 0, 10).part(labels), Error::Invalid { .. });
        packer.reserve::<u64>(usize::MAX);
        packer.push(&[1_u8]);
        refused!(packer.pack(&pool), Error::TooLarge { .. });
    }
);
