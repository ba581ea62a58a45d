//! Everything at once, near the limit, with every byte checked.
//!
//! It runs for two seconds at a small scale. `SOAK_SECONDS=180` runs it at full scale.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use crate::support::*;

struct Soak {
    pool: Pool,
    device: DevicePool,
    streams: [Arc<CudaStream>; 4],
    largest: usize,
    bytes: AtomicUsize,
    trips: AtomicUsize,
}

/// The bytes of one round trip. No two trips, and no two places in one, have the same word.
fn words(seed: u64) -> impl Iterator<Item = [u8; 8]> {
    (0..).map(move |index: u64| (seed ^ index).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_be_bytes())
}

fn write(bytes: &mut [u8], seed: u64) {
    let (whole, rest) = bytes.as_chunks_mut::<8>();
    rest.fill(seed as u8);
    whole.iter_mut().zip(words(seed)).for_each(|(place, word)| *place = word);
}

fn holds(bytes: &[u8], seed: u64) -> bool {
    let (whole, rest) = bytes.as_chunks::<8>();
    rest.iter().all(|&byte| byte == seed as u8)
        && whole.iter().zip(words(seed)).all(|(a, b)| *a == b)
}

impl Soak {
    /// Takes the device's block before the host's and never the other way, so it cannot deadlock.
    fn round_trip(&self, rng: &mut fastrand::Rng) -> Result<()> {
        let (len, seed) = (
            (self.largest as f64).powf(rng.f64() * 1.01).min(self.largest as f64) as usize,
            rng.u64(..),
        );
        let [home, up, down] = [(); 3].map(|()| &self.streams[rng.usize(..4)]);
        let mut on_device = self.device.lease_timeout::<u8>(len, home, FOREVER)?;
        let mut lease = self.pool.lease::<u8>(len).or_else(|error| match error {
            Error::Exhausted { .. } => block_on(self.pool.lease_async(len)),
            error => Err(error),
        })?;
        write(&mut lease, seed);
        drop(lease.upload(&mut on_device, up)?);
        let copy = self.pool.lease_timeout::<u8>(len, FOREVER)?.download(&on_device, down)?;
        drop(on_device);
        let back = if rng.bool() { copy.wait() } else { block_on(copy) }?;
        assert!(holds(&back, seed), "a wrong byte among {len}");
        self.bytes.fetch_add(len, Relaxed);
        self.trips.fetch_add(1, Relaxed);
        Ok(())
    }

    fn one_threads_life(&self, seed: u64, end: Instant) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in (0..rng.usize(1..200)).take_while(|_| Instant::now() < end) {
            self.round_trip(&mut rng).unwrap();
            match rng.usize(..2000) {
                0 => drop(self.pool.trim().unwrap()),
                1 => drop(self.device.trim().unwrap()),
                // The figures move while others work, but no block may ever be cached twice.
                2..40 => figures::disjoint(&self.pool.audit().cached).unwrap(),
                _ => assert!(self.pool.stats().peak_reserved <= 3 * self.largest),
            }
        }
    }
}

fn soak(source: Source, time: Duration, largest: usize) {
    let context = untracked_context();
    let soak = Soak {
        pool: Pool::builder().limit(3 * largest).source(source).build(&context).unwrap(),
        device: device_pool(&context, 3 * largest),
        streams: [(); 4].map(|()| context.new_stream().unwrap()),
        largest,
        bytes: 0.into(),
        trips: 0.into(),
    };
    let (end, threads) = (Instant::now() + time, AtomicUsize::new(0));
    on_threads(16, |_| {
        while Instant::now() < end {
            on_threads(1, |_| soak.one_threads_life(threads.fetch_add(1, Relaxed) as u64, end));
        }
    });
    let (stats, trips) = (assert_matches_walk(&soak.pool), soak.trips.into_inner());
    assert_eq!(
        (stats.leased, stats.in_flight, assert_matches_walk(&soak.device).leased),
        (0, 0, 0)
    );
    assert!(trips > 0 && soak.pool.lease::<u8>(3 * largest).is_ok());
    if largest > 4 * MIB {
        let (gigabytes, threads) = (soak.bytes.into_inner() / 1_000_000_000, threads.into_inner());
        println!(
            "\n{source:?}: {trips} round trips, {gigabytes} GB checked, {threads} threads\n{stats}"
        );
    }
}

tests!(
    #[needs(Driver)]
    fn sixteen_threads_near_the_limit_move_no_wrong_byte() {
        let seconds = std::env::var("SOAK_SECONDS").map(|seconds| seconds.parse().unwrap());
        let (seconds, largest) = seconds.map_or((2, 4 * MIB), |seconds| (seconds, 256 * MIB));
        for source in [Source::AllocHost, Source::HugePages, Source::Expandable] {
            soak(source, Duration::from_secs(seconds) / 3, largest);
        }
    }
);
