//! Producers that are killed at random, under load.

use std::{
    io::{self, Read, Write},
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use pinpool::ipc::{Consumer, Token};

use super::worker::*;
use crate::support::*;

const LIMIT: usize = 2 * MIB;
/// A killed producer's tokens stay valid for this long. A consumer on a busy machine can be later.
const PROMISED: Duration = Duration::from_secs(1);

/// A pipe keeps writes of this size whole. With no seed, it says that the process has been killed.
#[derive(Clone, Copy)]
struct Letter {
    token: [u8; Token::LEN],
    seed: u64,
    pid: u64,
}

impl Letter {
    fn post(self, mut pipe: impl Write) {
        pipe.write_all(
            &[&self.token[..], &self.seed.to_ne_bytes(), &self.pid.to_ne_bytes()].concat(),
        )
        .unwrap();
    }

    fn fetch(mut pipe: impl Read) -> Option<Letter> {
        let mut words = [0_u64; 5];
        pipe.read_exact(bytemuck::cast_slice_mut(&mut words)).ok()?;
        let [token @ .., seed, pid] = words;
        Some(Letter { token: bytemuck::cast(token), seed, pid })
    }
}

fn contents(seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let bound = 1 << rng.usize(4..=20);
    random(seed, rng.usize(1..bound))
}

fn produce(address: &str, first_seed: u64, pipe: &io::PipeWriter) {
    let mut producer = attach(address).unwrap();
    for seed in first_seed.. {
        let bytes = contents(seed);
        let mut block = producer.lease(bytes.len()).unwrap();
        block.copy_from_slice(&bytes);
        if seed % 7 != 0 {
            Letter { token: block.into_token().unwrap().to_bytes(), seed, pid: 0 }.post(pipe);
        }
    }
}

tests!(
    #[needs(Driver, Ipc)]
    fn soak_of_a_thousand_kills_has_no_hang_wrong_byte_or_leak() {
        let (context, (letters, sender)) = (context(), io::pipe().unwrap());
        let consumer = Consumer::new(Pool::builder().limit(LIMIT), &context).unwrap();
        let stream = context.new_stream().unwrap();
        let (mut on_gpu, before) = (zeros(&stream, MIB), open_descriptors());
        let (checked, mut revoked, mut late) = (AtomicUsize::new(0), 0, 0);
        let kills = search_seeds(1000).count();
        // By the producer's number, which is the upper half of its seeds.
        let killed_at = vec![OnceLock::<Instant>::new(); kills + 1];
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(Letter { token, seed, pid }) = Letter::fetch(&letters) {
                    if seed == 0 {
                        revoked += consumer.revoke(pid as u32).unwrap();
                        continue;
                    }
                    let lease = consumer.redeem::<u8>(Token::from_bytes(&token).unwrap());
                    let since_kill = killed_at[(seed >> 32) as usize].get().map(Instant::elapsed);
                    if let (Err(error), true) = (&lease, since_kill >= Some(PROMISED)) {
                        assert_says(error, &["stale"]);
                        late += 1;
                        continue;
                    }
                    let (lease, expected) = (lease.unwrap(), contents(seed));
                    assert_eq!(lease.len(), expected.len());
                    drop(lease.upload(&mut on_gpu, &stream).unwrap());
                    assert!(
                        read(&stream, &on_gpu.slice(..expected.len())) == expected,
                        "block {seed} is wrong"
                    );
                    checked.fetch_add(1, Relaxed);
                }
            });
            let kill = |(number, worker): (usize, Worker)| {
                killed_at[number].set(Instant::now()).unwrap();
                let pid = worker.pid().into();
                assert_eq!(worker.kill(), libc::SIGKILL, "a producer ended by itself");
                Letter { token: [0; Token::LEN], seed: 0, pid }.post(&sender);
            };
            let (mut workers, mut rng) = (Vec::new(), fastrand::Rng::with_seed(0));
            for number in 1..=kills {
                let work = || produce(consumer.address(), (number as u64) << 32, &sender);
                workers.push((number, Worker::fork(work)));
                // On a busy machine, the kills would otherwise outrun the blocks that they are to disturb.
                eventually("a block is checked for each kill", || checked.load(Relaxed) > number);
                thread::sleep(Duration::from_micros(rng.u64(..3000)));
                if workers.len() > 4 {
                    kill(workers.swap_remove(rng.usize(..workers.len())));
                }
            }
            workers.into_iter().for_each(kill);
            drop(sender);
        });
        let checked = checked.into_inner();
        println!("{kills} kills, {checked} blocks checked, {revoked} revoked, {late} too late");
        assert!(checked > kills && consumer.pool().stats().waits > 0, "the load was too light");
        eventually("every block is back", || consumer.pool().stats().leased == 0);
        eventually("the descriptors are closed", || open_descriptors() == before);
        assert_eq!(attach(consumer.address()).unwrap().lease::<u8>(LIMIT).unwrap().len(), LIMIT);
    }
);
