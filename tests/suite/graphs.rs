//! Graphs that own their memory: replays, order, and captures that fail.

use crate::support::*;

const LEN: usize = 256;

/// A graph that copies its input through device memory to its output.
struct Echo {
    graph: Graph,
    input: HostKey<u8>,
    scratch: DeviceKey<u8>,
    output: HostKey<u8>,
}

/// A host pool, a device pool with room for one scratch buffer, and a stream.
fn rig() -> (Pool, DevicePool, Arc<CudaStream>) {
    let (pool, stream) = setup(MIB);
    (pool, device_pool(stream.context(), 4 * KIB), stream)
}

fn echo(pool: &Pool, device: &DevicePool, stream: &Arc<CudaStream>) -> Echo {
    let mut capture = Capture::begin(stream).unwrap();
    let [input, output] = [1, 0].map(|byte| capture.host(filled(pool, byte, 4 * KIB)).unwrap());
    let scratch = capture.lease(device, 4 * KIB).unwrap();
    capture.upload(input, scratch).unwrap();
    capture.download(scratch, output).unwrap();
    Echo { graph: capture.finish().unwrap(), input, scratch, output }
}

#[track_caller]
fn assert_all_is_back(pool: &Pool, device: &DevicePool, stream: &Arc<CudaStream>) {
    for stats in [pool.stats(), device.stats()] {
        assert_eq!((stats.leased, stats.in_flight), (0, 0));
    }
    assert_all(
        &device.upload(filled(pool, 6, 4 * KIB), stream).unwrap().to_vec(stream).unwrap(),
        6,
    );
}

tests!(
    #[needs(Driver)]
    fn a_graph_replays_every_kind_of_recorded_work_with_new_inputs() {
        for context in [context(), untracked_context()] {
            let (pool, device) = (Pool::new(&context).unwrap(), device_pool(&context, GIB));
            let kernel = kernel::scale_add(&context).unwrap();
            for stream in [context.new_stream().unwrap(), context.per_thread_stream()] {
                let bias = device.lease_from_slice(&[0.5_f32; 2], &stream).unwrap();
                let mut capture = Capture::begin(&stream).unwrap();
                let [input, output] =
                    [(); 2].map(|()| capture.host(pool.lease::<f32>(LEN).unwrap()).unwrap());
                let [from, to] = [(); 2].map(|()| capture.lease::<f32>(&device, LEN).unwrap());
                let bias = capture.device(bias).unwrap();
                capture.upload(input, from).unwrap();
                let views = [from, to].map(|key| capture.view(key).unwrap());
                let (len, mut launch) = (LEN as u32, stream.launch_builder(&kernel));
                launch.arg(&views[0]).arg(&views[1]).arg(&len).arg(&2_f32).arg(&1_f32);
                // SAFETY: these are the kernel's parameters, and both buffers have `LEN` floats.
                unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }.unwrap();
                capture.fill_bytes(to.slice(..1).unwrap(), 0).unwrap();
                capture.copy(bias, to.slice(1..).unwrap()).unwrap();
                stream.memset_zeros(&mut capture.view(to.slice(3..4).unwrap()).unwrap()).unwrap();
                capture.download(to, output).unwrap();
                let mut graph = capture.finish().unwrap();
                for (step, on) in
                    [&stream, &another(&stream), &context.default_stream()].into_iter().enumerate()
                {
                    graph.host_mut(input).unwrap().fill(step as f32);
                    graph = block_on(graph.launch(on, []).unwrap()).unwrap();
                    let expected =
                        [&[0.0, 0.5, 0.5, 0.0][..], &[2.0 * step as f32 + 1.0; LEN - 4]].concat();
                    assert_eq!(graph.host(output).unwrap(), expected);
                }
                drop(graph);
                assert_all_is_back(&pool, &device, &stream);
            }
        }
    }

    #[needs(Driver)]
    fn a_launch_follows_outside_uses_and_other_streams_can_follow_it() {
        let (pool, device, stream) = rig();
        let Echo { graph, input, scratch, .. } = echo(&pool, &device, &stream);
        let mut graph = graph.launch(&stream, []).unwrap().wait().unwrap();
        let (reader, follower) = (another(&stream), another(&stream));
        let gate = Gate::shut(&reader);
        let earlier = pool.download(&graph.device(scratch).unwrap(), &reader).unwrap();
        graph.host_mut(input).unwrap().fill(2);
        let run = graph.launch(&stream, []).unwrap();
        run.make_wait(&follower).unwrap();
        assert_eq!(pool.stats().in_flight, 12 * KIB);
        gate.holds_back(|| follower.synchronize().unwrap());
        assert_all(&earlier.wait().unwrap(), 1);
        let mut graph = run.wait().unwrap();
        assert_all(&graph.device_mut(scratch).unwrap().to_vec(&reader).unwrap(), 2);
    }

    /// A real driver may wait for a gate while it makes a graph.
    #[needs(StandIn)]
    fn the_first_launch_follows_the_scratch_memorys_earlier_owner() {
        let (pool, device, stream) = rig();
        let other = another(&stream);
        let earlier = device.upload(filled(&pool, 9, 4 * KIB), &other).unwrap();
        let gate = Gate::shut(&other);
        let copy = pool.download(&earlier, &other).unwrap();
        drop(earlier);
        let Echo { graph, output, .. } = echo(&pool, &device, &stream);
        let run = graph.launch(&stream, []).unwrap();
        assert_all(gate.holds_back(|| run.wait().unwrap()).host(output).unwrap(), 1);
        assert_all(&copy.wait().unwrap(), 9);
    }

    #[needs(Driver)]
    fn a_dropped_launch_keeps_its_memory_until_it_has_run() {
        let (pool, device, stream) = rig();
        let (Echo { graph, .. }, heir) = (echo(&pool, &device, &stream), another(&stream));
        let gate = Gate::shut(&stream);
        drop(graph.launch(&stream, []).unwrap());
        assert_eq!(pool.stats().in_flight, 8 * KIB);
        let next = device.upload(filled(&pool, 2, 4 * KIB), &heir).unwrap();
        assert_all(&gate.holds_back(|| next.to_vec(&heir).unwrap()), 2);
        drop(next);
        assert_all_is_back(&pool, &device, &stream);
    }

    #[needs(Driver)]
    fn an_abandoned_or_ruined_capture_leaks_nothing_and_leaves_the_stream_usable() {
        let (pool, device, stream) = rig();
        for (ruined, finished) in [(false, false), (true, false), (true, true)] {
            let mut capture = Capture::begin(&stream).unwrap();
            let input = capture.host(filled(&pool, 1, LEN)).unwrap();
            let scratch = capture.lease(&device, LEN).unwrap();
            capture.upload(input, scratch).unwrap();
            assert!(!ruined || stream.synchronize().is_err());
            match finished {
                true => drop(refused!(capture.finish(), Error::Driver { .. })),
                false => drop(capture),
            }
            assert_all_is_back(&pool, &device, &stream);
        }
    }

    #[needs(Driver)]
    fn a_refused_call_leaves_the_capture_intact() {
        let (pool, device, stream) = rig();
        let other = echo(&pool, &device_pool(stream.context(), MIB), &stream);
        refused!(Capture::begin(&stream.context().default_stream()), Error::Unsupported { .. });
        let mut capture = Capture::begin(&stream).unwrap();
        let (long, scratch) = (
            capture.host(filled(&pool, 1, LEN + 1)).unwrap(),
            capture.lease(&device, LEN).unwrap(),
        );
        refused!(Capture::begin(&stream), Error::Capturing { .. });
        refused!(device.lease::<u8>(1, &stream), Error::Capturing { .. });
        refused!(capture.lease::<u8>(&device, MIB), Error::TooLarge { .. });
        refused!(capture.upload(long, scratch), Error::TooShort { .. });
        refused!(capture.download(scratch, long), Error::TooShort { .. });
        refused!(capture.upload(other.input, scratch), Error::Invalid { .. });
        refused!(capture.fill_bytes(other.scratch, 0), Error::Invalid { .. });
        refused!(
            capture.copy(scratch.slice(..9).unwrap(), scratch.slice(8..).unwrap()),
            Error::Invalid { .. }
        );
        refused!(scratch.slice(..=LEN), Error::Invalid { .. });
        let mut error =
            refused!(capture.host(filled(&unpinned(MIB), 1, 1)), Error::Unsupported { .. });
        assert!(error.take_buffer::<Lease<u8>>().is_some());
        let mut error = refused!(other.graph.launch(&stream, []), Error::Capturing { .. });
        capture.fill_bytes(scratch, 3).unwrap();
        capture.download(scratch, long.slice(1..).unwrap()).unwrap();

        let graph = capture.finish().unwrap().launch(&stream, []).unwrap().wait().unwrap();
        assert_eq!(graph.host(long).unwrap(), [&[1][..], &[3; LEN]].concat());
        refused!(graph.host(other.output), Error::Invalid { .. });
        let graph =
            error.take_buffer::<Graph>().unwrap().launch(&stream, []).unwrap().wait().unwrap();
        assert_all(graph.host(other.output).unwrap(), 1);
    }

    #[needs(Gpu)]
    fn work_on_a_forked_stream_is_part_of_the_graph() {
        let (pool, device, stream) = rig();
        let (side, mut capture) = (another(&stream), Capture::begin(&stream).unwrap());
        let output = capture.host(filled(&pool, 1, LEN)).unwrap();
        let scratch = capture.lease(&device, LEN).unwrap();
        capture.upload(output, scratch).unwrap();
        side.join(&stream).unwrap();
        side.memset_zeros(&mut capture.view(scratch).unwrap()).unwrap();
        stream.join(&side).unwrap();
        capture.download(scratch, output).unwrap();
        let graph = capture.finish().unwrap().launch(&stream, []).unwrap().wait().unwrap();
        assert_all(graph.host(output).unwrap(), 0);
        drop(graph);
        assert_all_is_back(&pool, &device, &stream);
    }

    #[needs(Driver)]
    fn a_capture_that_other_code_ends_only_leaks() {
        allow_leaks();
        let (pool, device, stream) = rig();
        let mut capture = Capture::begin(&stream).unwrap();
        let scratch = capture.lease::<u8>(&device, 4 * KIB).unwrap();
        capture.fill_bytes(scratch, 1).unwrap();
        let foreign = end_capture(&stream);
        begin_capture(&stream);
        assert_says(&capture.fill_bytes(scratch, 2).unwrap_err(), &["other code"]);
        refused!(capture.finish(), Error::Invalid { .. });
        end_capture(&stream);
        foreign.launch().unwrap();
        assert_eq!((pool.stats().leased, device.stats().leased), (0, 4 * KIB));
    }

    #[needs(Driver)]
    fn a_launch_waits_only_for_the_pages_that_it_names() {
        let (pool, device, stream) = rig();
        let (copy, cache) =
            (another(&stream), PagedCache::new(vec![zeros(&stream, 2)], 1, &stream).unwrap());
        let (Echo { graph, .. }, mut other) =
            (echo(&pool, &device, &stream), cache.take_pages(1).unwrap());
        let mut error = refused!(
            graph.launch(&stream, [cache.read_on(&other, &copy).unwrap()]),
            Error::Invalid { .. }
        );
        copy.synchronize().unwrap();
        let (graph, gate) = (error.take_buffer::<Graph>().unwrap(), Gate::shut(&copy));
        let (pages, leases) = (cache.take_pages(1).unwrap(), vec![filled(&pool, 1, 1)]);
        let mut restore = cache.restore_by_layer(pages, leases, &copy).unwrap();
        let run = graph.launch(&stream, [cache.write_on(&mut other, &stream).unwrap()]).unwrap();
        let run =
            run.wait().unwrap().launch(&stream, [restore.write_on(&stream).unwrap()]).unwrap();
        gate.holds_back(|| run.wait().unwrap());
    }

    #[needs(StandIn)]
    fn a_launch_with_no_known_end_writes_off_all_its_memory() {
        allow_leaks();
        let (pool, device, stream) = rig();
        let run = echo(&pool, &device, &stream).graph.launch(&stream, []).unwrap();
        sim("fail cuEventQuery 700 0 1");
        refused!(run.wait(), Error::Lost { .. });
        assert_eq!([pool.stats().written_off, device.stats().written_off], [8 * KIB, 4 * KIB]);
    }
);
