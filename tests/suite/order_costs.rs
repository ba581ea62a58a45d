//! Keeping order costs no more as streams come and go. These tests count, and time nothing.

use crate::support::*;

const STREAMS: usize = 3000;

/// A device pool, and a lease that is ready for any stream.
fn rig() -> (Arc<CudaStream>, DevicePool, DeviceLease<u8>) {
    let home = context().new_stream().unwrap();
    let device = device_pool(home.context(), 64 * MIB);
    let lease = device.lease_zeroed(256, &home).unwrap();
    home.synchronize().unwrap();
    (home, device, lease)
}

/// Runs `work` on many new streams, and checks that few driver objects are left behind.
#[track_caller]
fn assert_leaves_little(home: &Arc<CudaStream>, mut work: impl FnMut(&Arc<CudaStream>)) {
    let before = sim("objects");
    for _ in 0..STREAMS / 10 {
        (0..10).for_each(|_| work(&another(home)));
        home.context().synchronize().unwrap();
    }
    let left = sim("objects").saturating_sub(before);
    assert!(left < STREAMS / 5, "{left} objects are left");
}

/// Runs `work` on many new streams that all wait for one gate, and checks that it asks the driver
/// about only a few events each time.
#[track_caller]
fn assert_few_calls_while_shut(home: &Arc<CudaStream>, mut work: impl FnMut(&Arc<CudaStream>)) {
    let (count, gate) = (STREAMS / 5, Gate::shut(home));
    let calls = || sim("calls cuStreamWaitEvent") + sim("calls cuEventQuery");
    let before = calls();
    (0..count).for_each(|_| work(&home.fork().unwrap()));
    let each = (calls() - before) / count;
    gate.open();
    assert!(each < 16, "{each} calls for each stream");
}

tests!(
    #[needs(StandIn)]
    fn a_shared_lease_forgets_the_streams_that_have_read_it() {
        let (home, _device, lease) = rig();
        assert_leaves_little(&home, |stream| drop(lease.read_on(stream).unwrap()));
        assert_leaves_little(&home, |stream| drop(lease.device_ptr(stream)));
    }

    /// These streams all exist at once, so no handle is reused.
    #[needs(StandIn)]
    fn a_shared_lease_forgets_its_downloads_on_streams_that_still_exist() {
        let (home, _device, lease) = rig();
        let streams: Vec<_> = (0..500).map(|_| another(&home)).collect();
        let before = sim("objects");
        streams.iter().for_each(|stream| assert_all(&lease.to_vec(stream).unwrap(), 0));
        assert!(sim("objects") < before + 20);
    }

    #[needs(StandIn)]
    fn uses_on_many_shut_streams_each_cost_the_same() {
        let (home, device, mut lease) = rig();
        assert_few_calls_while_shut(&home, |stream| drop(lease.read_on(stream).unwrap()));
        assert_few_calls_while_shut(&home, |stream| drop(lease.device_ptr(stream)));
        assert_few_calls_while_shut(&home, |stream| lease.fill_bytes(1, stream).unwrap());
        assert_few_calls_while_shut(&home, |stream| {
            drop(device.lease_zeroed::<u8>(256, stream).unwrap())
        });
    }

    #[needs(StandIn)]
    fn a_stream_for_each_request_leaves_few_blocks_cached() {
        let (home, device, _live) = rig();
        assert_leaves_little(&home, |stream| drop(device.lease_zeroed::<u8>(256, stream).unwrap()));
        assert!(device.stats().cached < 256 * STREAMS / 5, "{}", device.stats());
    }

    #[needs(Driver)]
    fn a_thousand_lasting_streams_keep_their_caches() {
        let (home, device, _live) = rig();
        let streams: Vec<_> = (0..1000).map(|_| another(&home)).collect();
        for _ in 0..2 {
            streams.iter().for_each(|stream| drop(device.lease::<u8>(256, stream).unwrap()));
        }
        assert_eq!(device.stats().cache_hits, 1000);
    }

    /// The guard's event has not been recorded, and so reads as complete.
    #[needs(Driver)]
    fn a_guard_is_not_forgotten_while_other_readers_come_and_go() {
        let (home, _device, mut lease) = rig();
        let gated = another(&home);
        for by_cudarc in [true, false] {
            let guards = (
                by_cudarc.then(|| lease.device_ptr(&gated)),
                (!by_cudarc).then(|| lease.read_on(&gated).unwrap()),
            );
            (0..100).for_each(|_| drop(lease.to_vec(&another(&home)).unwrap()));
            let gate = Gate::shut(&gated);
            drop(guards);
            lease.fill_bytes(1, &home).unwrap();
            gate.holds_back(|| home.synchronize().unwrap());
        }
    }
);
