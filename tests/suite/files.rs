//! Many ranges of files to the device, and the device to files.

use std::{fs, fs::File};

use crate::support::*;

tests!(
    #[needs(Driver)]
    fn random_ranges_of_several_files_arrive_through_any_pool() {
        let contents = [random(1, 3 * MIB + 5), random(2, 70 * KIB)];
        let named = contents.each_ref().map(|bytes| file_of(bytes));
        for seed in search_seeds(24) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (pool, stream) = setup([4 * KIB, 64 * KIB, 16 * MIB][seed as usize % 3]);
            let _full = (seed % 8 == 7).then(|| pool.lease::<u8>(pool.stats().limit).unwrap());
            let files = named.each_ref().map(|file| {
                if seed % 2 == 0 { File::open(file) } else { open_direct(file) }.unwrap()
            });
            let (longest, mut end) = (rng.choice([10, 5000, 200 * KIB]).unwrap(), 0);
            let ranges = Vec::from_iter((0..rng.usize(..100)).map(|_| {
                let file = usize::from(rng.u8(..8) == 0);
                let len = contents[file].len();
                let start = if rng.bool() { end } else { rng.usize(..len) }.min(len);
                end = len.min(start + rng.usize(..longest));
                (file, start..end)
            }));
            let mut slices =
                Vec::from_iter(ranges.iter().map(|(_, bytes)| zeros(&stream, bytes.len() + 1)));
            let all = ranges.iter().zip(&mut slices);
            let all = all.map(|((file, bytes), slice)| {
                (&files[*file], bytes.start as u64..bytes.end as u64, slice)
            });
            pool.upload_files(all, &stream).unwrap();
            for ((file, bytes), slice) in ranges.into_iter().zip(&slices) {
                assert!(
                    read(&stream, slice) == [&contents[file][bytes], &[0]].concat(),
                    "seed {seed}"
                );
            }
        }
    }

    #[needs(StandIn)]
    fn many_small_ranges_cross_together_with_no_wait_between() {
        let ((pool, stream), file) = (setup(16 * MIB), file_of(&random(3, 48 * KIB)));
        let (mut slices, syncs) = (
            Vec::from_iter((0..48).map(|_| zeros(&stream, KIB))),
            sim("calls cuStreamSynchronize"),
        );
        let ranges = slices
            .iter_mut()
            .zip(0..)
            .map(|(slice, at)| (file.as_file(), at * 1024..(at + 1) * 1024, slice));
        pool.upload_files(ranges, &stream).unwrap();
        assert_eq!((sim("calls cuStreamSynchronize"), sim("calls cuLaunchKernel")), (syncs, 1));
    }

    #[needs(Driver)]
    fn a_bad_range_is_named_before_anything_is_written() {
        let ((pool, stream), file) = (setup(MIB), file_of(&[7; 100]));
        let (mut first, mut second) =
            (on_device(&stream, &[0_u16; 8]), on_device(&stream, &[0_u16; 8]));
        let mut upload = |bytes| {
            let ranges =
                [(file.as_file(), 0..16, &mut first), (file.as_file(), bytes, &mut second)];
            pool.upload_files(ranges, &stream)
        };
        refused!(upload(0..18), Error::TooShort { range: Some(1), .. });
        assert_says(&refused!(upload(0..3), Error::Invalid { .. }), &["range 1"]);
        refused!(upload(u64::MAX - 2..u64::MAX), Error::Invalid { .. });
        refused!(upload(96..102), Error::File { offset: 100, .. });
        assert_eq!(read(&stream, &first), [0; 8]);
    }

    #[needs(Driver)]
    fn any_length_is_written_at_any_offset_and_nothing_else_changes() {
        let cases =
            [(0, 0), (0, 1), (4095, 2), (4096, 4096), (1, 8191), (9000, 5 * MIB + 3), (30_000, 10)];
        for (limit, is_direct) in [(4 * KIB, true), (16 * MIB, true), (16 * MIB, false)] {
            let (pool, stream) = setup(limit);
            for (offset, len) in cases {
                let (named, data, mut expected) =
                    (file_of(&[]), random(len as u64, len), random(4, 20_000));
                let file =
                    if is_direct { create_direct(&named) } else { File::create(&named) }.unwrap();
                fs::write(&named, &expected).unwrap();
                pool.download_file(&on_device(&stream, &data), &file, offset as u64, &stream)
                    .unwrap();
                expected.resize(expected.len().max(offset + len), 0);
                expected[offset..][..len].copy_from_slice(&data);
                assert!(fs::read(&named).unwrap() == expected, "{len} bytes at {offset}");
                #[cfg(target_os = "linux")]
                {
                    // SAFETY: the descriptor is open.
                    let flags = unsafe {
                        libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), libc::F_GETFL)
                    };
                    assert_eq!(flags & libc::O_DIRECT != 0, is_direct);
                }
            }
            let (_all, file) = (pool.lease::<u8>(limit).unwrap(), file_of(&[]));
            pool.download_file(&on_device(&stream, &[7_u32; 9]), file.as_file(), 0, &stream)
                .unwrap();
            assert_eq!(fs::read(&file).unwrap(), [7, 0, 0, 0].repeat(9));
        }
    }

    #[needs(Driver)]
    fn a_download_to_a_file_follows_earlier_work_on_other_streams() {
        let ((pool, stream), file) = (setup(MIB), file_of(&[]));
        let (other, device) = (another(&stream), device_pool(stream.context(), MIB));
        let mut lease = device.lease_zeroed::<u8>(1000, &other).unwrap();
        other.synchronize().unwrap();
        let gate = Gate::shut(&other);
        lease.fill_bytes(3, &other).unwrap();
        gate.holds_back(|| pool.download_file(&lease, file.as_file(), 0, &stream).unwrap());
        assert_eq!(fs::read(&file).unwrap(), [3; 1000]);
    }

    #[needs(Driver)]
    fn a_file_that_cannot_take_the_bytes_is_an_error_with_its_offset() {
        let ((pool, stream), file) = (setup(4 * MIB), file_of(b"old"));
        let slice = zeros(&stream, 3 * MIB);
        let download = |file: std::io::Result<File>, offset| {
            pool.download_file(&slice, &file.unwrap(), offset, &stream)
        };
        let error = refused!(download(File::open(&file), 5), Error::File { offset: 5, .. });
        assert_says(&error, &["cannot write"]);
        assert_says(
            &download(File::options().append(true).open(&file), 0).unwrap_err(),
            &["append"],
        );
        refused!(
            download(File::options().write(true).open(&file), u64::MAX - 5),
            Error::Invalid { .. }
        );
        assert_eq!(fs::read(&file).unwrap(), b"old");
        assert_eq!(pool.lease::<u8>(4 * MIB).unwrap().len(), 4 * MIB);
    }

    #[needs(Driver)]
    fn copies_leave_a_files_position_where_it_was() {
        use std::io::{Seek, SeekFrom};
        let ((pool, stream), data) = (setup(4 * MIB), random(6, 9 * MIB));
        let (mut file, mut slice) = (file_of(&data), zeros(&stream, data.len()));
        file.seek(SeekFrom::Start(5)).unwrap();
        pool.upload_file(file.as_file(), 0..data.len() as u64, &mut slice, &stream).unwrap();
        assert_eq!(file.stream_position().unwrap(), 5);
        pool.download_file(&slice, file.as_file(), 1, &stream).unwrap();
        assert_eq!(file.stream_position().unwrap(), 5);
        assert!(fs::read(&file).unwrap()[1..] == data);
    }

    #[needs(Driver, FileLimits)]
    fn a_full_disk_is_an_error_with_its_offset() {
        quiet_child("with_a_full_disk", &[]);
    }

    /// A limit on the size of files stands in for a full disk. It holds for the whole process.
    #[needs(Child)]
    fn with_a_full_disk() {
        const ROOM: u64 = 5 * MIB as u64 + 4096;
        let ((pool, stream), file) = (setup(16 * MIB), file_of(b"old"));
        let (data, folder) = (random(5, 8 * MIB), tempfile::tempdir().unwrap());
        let tensor = checkpoint::Tensor {
            dtype: checkpoint::Dtype::U8,
            shape: vec![data.len()],
            data: on_device(&stream, &data),
        };
        #[cfg(unix)]
        // SAFETY: both calls only change settings of this process.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: ROOM, rlim_max: ROOM });
        }
        for is_direct in [false, true] {
            let open = if is_direct { create_direct(&file) } else { File::create(&file) };
            refused!(
                pool.download_file(&tensor.data, &open.unwrap(), 1, &stream),
                Error::File { offset: ROOM, .. }
            );
            assert!(fs::read(&file).unwrap()[1..] == data[..ROOM as usize - 1]);
        }

        let path = folder.path().join("model.safetensors");
        fs::write(&path, "the older file").unwrap();
        let error = refused!(
            checkpoint::save(&path, [("w", &tensor)], None, &pool, &stream),
            Error::File { offset: ROOM, .. }
        );
        assert_says(&error, &["model.safetensors"]);
        assert_eq!(fs::read(&path).unwrap(), b"the older file");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

        // A write that fails adds nothing, though some of its bytes had reached the file.
        let mut new = checkpoint::Replacement::new(&path).unwrap();
        new.write(b"first, ").unwrap();
        refused!(new.write(&data), Error::File { .. });
        refused!(new.download(&[&tensor.data], &pool, &stream), Error::File { .. });
        new.write(b"last").and_then(|()| new.commit()).unwrap();
        assert!(fs::read(&path).unwrap() == b"first, last");
    }
);
