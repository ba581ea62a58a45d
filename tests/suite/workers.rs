//! The threads that staged copies share.

use std::{collections::BTreeSet, fs};

use pinpool::assume_cores;

use crate::{environment::in_fork, support::*};

const LEN: usize = 24 * MIB;

/// The folder in `/proc` of each worker.
fn workers() -> BTreeSet<std::path::PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    tasks
        .filter(|task| {
            fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "pinpool-worker\n")
        })
        .collect()
}

fn status(task: &std::path::Path, field: &str) -> String {
    let status = fs::read_to_string(task.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
}

fn upload(pool: &Pool, stream: &Arc<CudaStream>, seed: u64) {
    let (data, mut slice) = (random(seed, LEN), zeros(stream, LEN));
    pool.upload_slice(&data, &mut slice, stream).unwrap();
    assert!(read(stream, &slice) == data);
}

fn download(pool: &Pool, stream: &Arc<CudaStream>, data: &[u8]) {
    let mut back = vec![0; data.len()];
    pool.download_slice(&on_device(stream, data), &mut back, stream).unwrap();
    assert!(back == data, "{} bytes", data.len());
}

tests!(
    #[needs(Driver)]
    fn downloads_are_staged_from_four_cores_on_and_arrive_whole() {
        let cores = [1, 3, 4, 16];
        on_threads(cores.len(), |index| {
            assume_cores(cores[index]);
            let (pool, stream) = setup(64 * MIB);
            for len in [2 * MIB, 2 * MIB + 7, 5 * MIB - 1, LEN + 4097] {
                let leases = |stats: Stats| stats.cache_hits + stats.cache_misses;
                let before = leases(pool.stats());
                download(&pool, &stream, &random(len as u64, len));
                assert_eq!(leases(pool.stats()) > before, cores[index] >= 4, "{len} bytes");
            }
            assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
        });
    }

    /// The attribute 88 alone is set on any recent Linux, where the GPU takes a fault for each page.
    #[needs(StandIn)]
    fn nothing_is_staged_for_a_gpu_that_reads_ordinary_memory_at_full_speed() {
        assume_cores(4);
        for (attribute, is_staged) in [(18, false), (100, false), (88, true)] {
            sim("reset");
            sim(&format!("attribute {attribute} 1"));
            let (pool, stream) = setup(64 * MIB);
            upload(&pool, &stream, 1);
            download(&pool, &stream, &random(2, LEN));
            assert_eq!(pool.stats().cache_misses > 0, is_staged, "{attribute}");
        }
    }

    #[needs(Driver, Proc)]
    fn kept_downloads_into_another_librarys_memory_add_few_mappings() {
        assume_cores(4);
        let ((pool, stream), data) = (setup(64 * MIB), random(1, 4 * MIB));
        let slice = on_device(&stream, &data);
        let on_device = cudarc::driver::DevicePtr::device_ptr(&slice, &stream).0;
        let download = || {
            let mut back = vec![0_u8; data.len()];
            let (host, bytes) = (back.as_mut_ptr().cast(), back.len());
            let copy = pinpool::RawCopy {
                host,
                on_device,
                bytes,
                stream: stream.cu_stream(),
                is_upload: false,
            };
            // SAFETY: both sides are that long, and only this stream has used them.
            unsafe { copy.run(&pool, stream.context()) }.unwrap();
            back
        };
        let mappings = || fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let (_first, before) = (download(), mappings());
        let kept = [(); 60].map(|()| download());
        assert!(mappings() < before + 50 && kept.iter().all(|back| *back == data));
    }

    #[needs(Driver)]
    fn many_workers_serve_several_streams_both_ways_at_once() {
        let (pool, stream) = setup(128 * MIB);
        on_threads(3, |index| {
            assume_cores(16);
            let (stream, seed) = (another(&stream), index as u64);
            upload(&pool, &stream, seed);
            download(&pool, &stream, &random(seed + 3, LEN));
        });
        assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
    }

    #[needs(StandIn)]
    fn a_download_that_fails_halfway_is_an_error_and_gives_its_leases_back() {
        assume_cores(4);
        let ((pool, stream), data) = (setup(64 * MIB), random(1, LEN));
        let source = on_device(&stream, &data);
        for copies_that_work in [0, 3, 12, 23] {
            sim(&format!("fail cuMemcpyDtoHAsync_v2 1 {copies_that_work} 1"));
            refused!(
                pool.download_slice(&source, &mut vec![0; LEN], &stream),
                Error::Driver { .. }
            );
            stream.synchronize().unwrap();
            pool.trim().unwrap();
            assert_eq!(pool.stats().reserved, 0);
        }
        download(&pool, &stream, &data);
    }

    #[needs(StandIn, Proc)]
    fn workers_start_once_and_then_sleep_with_no_lease() {
        assert_eq!(workers().len(), 0);
        let (pool, stream) = setup(64 * MIB);
        upload(&pool, &stream, 0);
        let first = workers();
        (1..4).for_each(|seed| upload(&pool, &stream, seed));
        let cores = thread::available_parallelism().unwrap().get();
        assert!(
            workers().is_superset(&first) && (cores.min(2) - 1..cores).contains(&workers().len())
        );
        let switches = || {
            Vec::from_iter(workers().iter().map(|task| {
                ["State:", "voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"]
                    .map(|field| status(task, field))
            }))
        };
        eventually("the workers sleep", || {
            let before = switches();
            thread::sleep(Duration::from_millis(100));
            before == switches() && before.iter().all(|[state, ..]| state.starts_with('S'))
        });
        assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved, 0);
    }

    #[needs(Driver)]
    fn copies_behind_a_stuck_stream_hold_up_no_others() {
        let (pool, stream) = setup(512 * MIB);
        upload(&pool, &stream, 0);
        let (stuck, data) = (another(&stream), random(1, LEN));
        let (mut slice, source) = (zeros(&stuck, LEN), on_device(&stuck, &data));
        let others = [(); 3]
            .map(|()| another(&stream))
            .map(|stream| std::sync::Mutex::new((zeros(&stream, LEN), stream)));
        let (file, gate) = (file_of(&data), Gate::shut(&stuck));
        thread::scope(|scope| {
            let up = scope.spawn(|| pool.upload_slice(&data, &mut slice, &stuck).unwrap());
            let down =
                scope.spawn(|| pool.download_file(&source, file.as_file(), 0, &stuck).unwrap());
            eventually("a stuck copy has used its leases", || pool.stats().in_flight > 0);
            on_threads(3, |index| {
                let (slice, stream) = &mut *others[index].lock().unwrap();
                pool.upload_slice(&data, slice, stream).unwrap();
            });
            assert!(!down.is_finished() && !up.is_finished());
            gate.open();
        });
        assert!(read(&stuck, &slice) == data);
        for (slice, stream) in others.map(|other| other.into_inner().unwrap()) {
            assert!(read(&stream, &slice) == data);
        }
    }

    #[needs(StandIn, Fork, ThreadsAfterFork, Proc)]
    fn a_forked_child_gets_workers_of_its_own() {
        let (data, cores) = (random(1, LEN), thread::available_parallelism().unwrap().get());
        let packs = || {
            let mut packer = Packer::new();
            data.chunks(MIB).for_each(|part| _ = packer.push(part));
            *packer.pack(&unpinned(64 * MIB)).unwrap() == *data
        };
        assert!(packs());
        assert!(in_fork(|| {
            let is_right = packs();
            eventually("a worker has its name", || workers().is_empty() == (cores == 1));
            is_right
        }));
    }
);
