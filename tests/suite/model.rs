//! Random programs against a simple model: a list of what is held, and what it should contain.

use std::ops::Range;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::*;

const LIMIT: usize = 16 * MIB;

#[derive(Clone, Debug)]
enum Step {
    Lease {
        len: usize,
        grow: bool,
    },
    Drop {
        which: usize,
        elsewhere: bool,
    },
    /// Copies a held lease to the device from some point on, and waits or not.
    Copy {
        which: usize,
        split: usize,
        stream: usize,
        wait: bool,
    },
    Trim {
        target: usize,
    },
}

fn programs() -> impl Strategy<Value = Vec<Step>> {
    let len =
        (0..23_u32).prop_flat_map(|bits| prop_oneof![1_usize << bits..2 << bits, Just(1 << bits)]);
    let step = prop_oneof![
        8 => (len, prop::bool::weighted(0.9)).prop_map(|(len, grow)| Step::Lease { len, grow }),
        4 => (0..99_usize, prop::bool::weighted(0.2)).prop_map(|(which, elsewhere)| Step::Drop { which, elsewhere }),
        3 => (0..99_usize, 0..LIMIT, 0..3_usize, any::<bool>())
            .prop_map(|(which, split, stream, wait)| Step::Copy { which, split, stream, wait }),
        1 => (0..LIMIT).prop_map(|target| Step::Trim { target }),
    ];
    prop::collection::vec(step, 1..120)
}

fn check(run: impl Fn(&[Step])) {
    let config = Config {
        cases: 48,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_time: 20_000,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&programs(), |program| {
        run(&program);
        Ok(())
    });
    result.unwrap();
}

fn assert_disjoint(ranges: impl Iterator<Item = Range<usize>>) {
    figures::disjoint(&Vec::from_iter(ranges)).unwrap();
}

fn pick<T>(held: &mut Vec<T>, which: usize) -> Option<T> {
    (!held.is_empty()).then(|| held.swap_remove(which % held.len()))
}

fn drop_on(value: impl Send, another_thread: bool) {
    if another_thread {
        thread::scope(|scope| scope.spawn(|| drop(value)).join().unwrap());
    }
}

fn run_on_host(source: Source, program: &[Step]) {
    let context = context();
    let pool = Pool::builder().limit(LIMIT).source(source).build(&context).unwrap();
    let streams =
        [context.new_stream().unwrap(), context.new_stream().unwrap(), context.default_stream()];
    let (mut held, mut copied) = (Vec::<(Lease<u8>, u8)>::new(), Vec::new());
    for (step, byte) in program.iter().zip(1..) {
        match *step {
            Step::Lease { len, grow } => {
                match if grow { pool.lease(len) } else { pool.try_lease(len) } {
                    Ok(mut lease) => {
                        lease.fill(byte);
                        held.push((lease, byte));
                    }
                    Err(error) => assert!(
                        matches!(error, Error::Exhausted { .. }) && !(grow && held.is_empty()),
                        "{error}"
                    ),
                }
            }
            Step::Drop { which, elsewhere } => drop_on(
                pick(&mut held, which).inspect(|(lease, byte)| assert_all(lease, *byte)),
                elsewhere,
            ),
            Step::Copy { which, split, stream, wait } => {
                let Some((lease, byte)) = pick(&mut held, which) else { continue };
                let (split, stream) = (split % lease.len(), &streams[stream]);
                let mut slice = stream.alloc_zeros::<u8>(lease.len() - split).unwrap();
                let copy = lease.upload_range(split.., &mut slice, stream).unwrap();
                held.extend(wait.then(|| (copy.wait().unwrap(), byte)));
                copied.push((slice, byte));
            }
            Step::Trim { target } => {
                let before = pool.stats().reserved;
                assert_eq!(pool.trim_to(target).unwrap(), before - pool.stats().reserved);
            }
        }
        assert_disjoint(
            held.iter()
                .map(|(lease, _)| lease.as_ptr().addr()..lease.as_ptr().addr() + lease.len()),
        );
        let stats = assert_matches_walk(&pool);
        assert_eq!(
            stats.leased - stats.rounding,
            held.iter().map(|(lease, _)| lease.len()).sum::<usize>()
        );
    }
    copied.iter().for_each(|(slice, byte)| assert_all(&read(slice.stream(), slice), *byte));
    held.drain(..).for_each(|(lease, byte)| assert_all(&lease, byte));
    drop(pool.lease::<u8>(LIMIT).unwrap());
    assert_eq!((pool.trim().unwrap(), pool.stats().reserved), (LIMIT, 0));
}

fn run_on_device(program: &[Step]) {
    let context = untracked_context();
    let (device, pool) = (
        device_pool(&context, LIMIT),
        Pool::builder().source(Source::Expandable).build(&context).unwrap(),
    );
    let streams =
        [context.new_stream().unwrap(), context.new_stream().unwrap(), context.default_stream()];
    let (mut held, mut copies) = (Vec::<(DeviceLease<u8>, u8, Range<usize>)>::new(), Vec::new());
    for (step, byte) in program.iter().zip(1..) {
        let home = &streams[usize::from(byte) % 3];
        match *step {
            Step::Lease { len, grow } => {
                match if grow { device.lease(len, home) } else { device.try_lease(len, home) } {
                    Ok(mut lease) => {
                        let address = lease.write_on(home).unwrap().address() as usize;
                        lease.fill_bytes(byte, &streams[len % 3]).unwrap();
                        held.push((lease, byte, address..address + len));
                    }
                    Err(error) => assert!(
                        matches!(error, Error::Exhausted { .. }) && !(grow && held.is_empty()),
                        "{error}"
                    ),
                }
            }
            Step::Drop { which, elsewhere } => drop_on(pick(&mut held, which), elsewhere),
            Step::Copy { which, split, stream, wait: keep } => {
                let Some(entry) = pick(&mut held, which) else { continue };
                let tail = entry.0.slice(split % entry.0.len()..).unwrap();
                copies.push((pool.download(&tail, &streams[stream]).unwrap(), entry.1));
                held.extend(keep.then_some(entry));
            }
            Step::Trim { target } => drop(device.trim_to(target).unwrap()),
        }
        assert_disjoint(held.iter().map(|(_, _, range)| range.clone()));
        let stats = assert_matches_walk(&device);
        assert_eq!(
            stats.leased - stats.rounding,
            held.iter().map(|(lease, ..)| lease.len()).sum::<usize>()
        );
    }
    drop(held);
    drop(device.lease_zeroed::<u8>(LIMIT, &streams[0]).unwrap());
    copies.into_iter().for_each(|(copy, byte)| assert_all(&copy.wait().unwrap(), byte));
}

tests!(
    #[needs(Driver)]
    fn random_programs_hold_on_separate_chunks() {
        check(|program| run_on_host(Source::AllocHost, program));
    }

    #[needs(Driver)]
    fn random_programs_hold_on_mapped_pieces() {
        check(|program| run_on_host(Source::Expandable, program));
    }

    #[needs(Driver)]
    fn random_programs_hold_on_the_device() {
        check(run_on_device);
    }
);
