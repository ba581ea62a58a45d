//! Blocks that cross processes.

pub mod exits;
pub mod kills;
pub mod stops;
pub mod system;
mod worker;

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
};

use pinpool::ipc::{Consumer, Producer, Token};
use worker::*;

use crate::support::*;

fn token_of(producer: &mut Producer, bytes: &[u8]) -> Token {
    let mut block = producer.lease(bytes.len()).unwrap();
    block.copy_from_slice(bytes);
    block.into_token().unwrap()
}

fn next_token(mut pipe: impl Read) -> Token {
    let mut bytes = [0; Token::LEN];
    pipe.read_exact(&mut bytes).unwrap();
    Token::from_bytes(&bytes).unwrap()
}

/// The file of the only consumer that there is.
fn memory_file() -> File {
    let [path] = descriptors(&["/memfd:pinpool"]).try_into().unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

tests!(
    #[needs(Driver, Ipc)]
    fn a_forked_producers_blocks_reach_the_gpu_under_one_limit() {
        const SIZES: [usize; 8] = [1, 0, 4097, 3 * MIB, 100, 8 * MIB, 70_000, 5 * MIB + 1];
        let (context, (tokens, mut sender)) = (context(), io::pipe().unwrap());
        let consumer = Consumer::new(Pool::builder().limit(8 * MIB), &context).unwrap();
        let stream = context.new_stream().unwrap();
        let worker = Worker::fork(|| {
            let mut producer = attach(consumer.address()).unwrap();
            for len in SIZES {
                sender
                    .write_all(&token_of(&mut producer, &random(len as u64, len)).to_bytes())
                    .unwrap();
            }
        });
        for len in SIZES {
            let (lease, mut on_gpu) =
                (consumer.redeem::<u8>(next_token(&tokens)).unwrap(), zeros(&stream, len.max(1)));
            assert!(
                len == 0
                    || pointer_info(&context, lease.as_ptr()).unwrap().kind == MemoryKind::Pinned
            );
            drop(lease.upload(&mut on_gpu, &stream).unwrap());
            assert!(read(&stream, &on_gpu)[..len] == random(len as u64, len));
        }
        assert_eq!(worker.wait(), 0);
        assert_eq!(consumer.pool().stats().peak_reserved, 8 * MIB);
    }

    #[needs(Child)]
    fn child_producing() {
        let mut producer = attach(&std::env::var("ADDRESS").unwrap()).unwrap();
        let mut block = producer.lease::<u32>(1000).unwrap();
        block[..3].copy_from_slice(&[1, 2, 3]);
        block.truncate(3);
        io::stdout().write_all(&block.into_token().unwrap().to_bytes()).unwrap();
    }

    #[needs(Ipc)]
    fn a_token_outlives_a_spawned_producer_that_has_no_driver() {
        let consumer = consumer(MIB);
        let output =
            child("child_producing", &[("ADDRESS", consumer.address()), ("SUITE_DRIVER", "none")]);
        assert_eq!(
            *consumer.redeem::<u32>(Token::from_bytes(&output.stdout).unwrap()).unwrap(),
            [1, 2, 3]
        );
    }

    #[needs(Driver, Ipc)]
    fn a_producer_at_the_limit_waits_until_the_consumers_copy_has_ended() {
        let context = context();
        let (consumer, stream) = (
            Consumer::new(Pool::builder().limit(MIB), &context).unwrap(),
            context.new_stream().unwrap(),
        );
        let (mut producer, mut on_gpu) = (attach(consumer.address()).unwrap(), zeros(&stream, MIB));
        let lease = consumer.redeem::<u8>(token_of(&mut producer, &vec![7; MIB])).unwrap();
        let gate = Gate::shut(&stream);
        drop(lease.upload(&mut on_gpu, &stream).unwrap());
        for timeout in [Duration::ZERO, Duration::from_millis(20)] {
            let waited = producer.lease_timeout::<u8>(1, timeout);
            refused!(waited, Error::Timeout { requested: 1, limit: MIB, in_flight: MIB, .. });
        }
        thread::scope(|scope| {
            scope.spawn(|| producer.lease::<u8>(MIB).unwrap().fill(0));
            eventually("it waits", || consumer.pool().stats().waits >= 2);
            gate.open();
        });
        assert_all(&read(&stream, &on_gpu), 7);
    }

    #[needs(Driver, Ipc)]
    fn the_pool_grows_for_a_producer_only_if_the_copies_in_flight_do_not_end_soon() {
        let context = context();
        let stream = context.new_stream().unwrap();
        let mut on_gpu = zeros(&stream, 32 * MIB);
        let mut grows = |copy_ends: bool| {
            let builder = Pool::builder().limit(64 * MIB).reserve(32 * MIB);
            let consumer = Consumer::new(builder, &context).unwrap();
            let mut producer = attach(consumer.address()).unwrap();
            let (lease, gate) =
                (consumer.pool().lease::<u8>(32 * MIB).unwrap(), Gate::shut(&stream));
            drop(lease.upload(&mut on_gpu, &stream).unwrap());
            thread::scope(|scope| {
                let asking =
                    scope.spawn(|| producer.lease_timeout::<u8>(MIB, Duration::ZERO).unwrap());
                thread::sleep(Duration::from_millis(5));
                if !copy_ends {
                    eventually("the pool grows", || consumer.pool().stats().reserved > 32 * MIB);
                }
                gate.open();
                asking.join().unwrap();
            });
            assert_eq!(consumer.pool().stats().refusals, 0);
            consumer.pool().stats().reserved > 32 * MIB
        };
        assert!(grows(false));
        // A busy machine may open the gate too late.
        assert!((0..20).any(|_| !grows(true)));
    }

    #[needs(Ipc)]
    fn a_waiting_producer_gets_what_its_other_thread_gives_back() {
        let consumer = consumer(MIB);
        let mut producer = attach(consumer.address()).unwrap();
        let all = producer.lease::<u8>(MIB).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| producer.lease::<u8>(MIB).unwrap());
            eventually("it waits", || consumer.pool().stats().waits == 1);
            drop(all);
        });
        refused!(producer.lease::<u8>(MIB + 1), Error::TooLarge { limit: MIB, .. });
        let error = refused!(producer.lease::<u64>(usize::MAX), Error::TooLarge { .. });
        assert_says(&error, &[&(usize::MAX as u128 * 8).to_string()]);
    }

    #[needs(StandIn)]
    fn a_producer_hears_why_the_pool_could_not_grow() {
        let consumer = Consumer::new(Pool::builder().limit(MIB), &context()).unwrap();
        let mut producer = attach(consumer.address()).unwrap();
        sim("fail cuMemHostRegister_v2 2 0 99");
        assert_says(
            &refused!(producer.lease::<u8>(MIB), Error::OutOfMemory { .. }),
            &["OUT_OF_MEMORY"],
        );
        assert_eq!(memory_file().metadata().unwrap().blocks(), 0);
        sim("heal");
        assert_eq!(*consumer.redeem::<u8>(token_of(&mut producer, &[5])).unwrap(), [5]);
    }

    #[needs(Ipc)]
    fn a_stale_repeated_or_damaged_token_is_an_error_and_harms_no_block() {
        let (other, consumer) = (consumer(MIB), consumer(MIB));
        let mut producer = attach(consumer.address()).unwrap();
        let old = token_of(&mut producer, &vec![1; MIB]);
        let first = consumer.redeem::<u8>(old).unwrap();
        assert_says(&refused!(consumer.redeem::<u8>(old), Error::Invalid { .. }), &["stale"]);
        drop(first);

        // The same bytes again, under a new generation.
        let new = token_of(&mut producer, &vec![2; MIB - 1]);
        refused!(consumer.redeem::<u8>(old), Error::Invalid { .. });
        let _theirs = token_of(&mut attach(other.address()).unwrap(), &[3]);
        refused!(other.redeem::<u8>(old), Error::Invalid { .. });
        for (first, second) in (0..8 * Token::LEN).flat_map(|bit| (0..=bit).map(move |b| (bit, b)))
        {
            let mut bytes = new.to_bytes();
            for bit in BTreeSet::from([first, second]) {
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
            let damaged = consumer.redeem::<u8>(Token::from_bytes(&bytes).unwrap());
            assert_says(&refused!(damaged, Error::Invalid { .. }), &["damaged"]);
        }
        for len in [0, Token::LEN - 1, Token::LEN + 1] {
            refused!(Token::from_bytes(&vec![0; len]), Error::Invalid { .. });
        }
        let bytes: Lease<u8> =
            refused!(consumer.redeem::<u16>(new), Error::Invalid { .. }).take_buffer().unwrap();
        assert!(*bytes == vec![2; MIB - 1]);
    }

    #[needs(Ipc)]
    fn a_killed_producer_loses_only_its_own_blocks_and_hangs_no_one() {
        let (consumer, (tokens, mut sender)) = (consumer(4 * MIB), io::pipe().unwrap());
        let mut victim = || {
            let worker = Worker::fork(|| {
                let mut producer = attach(consumer.address()).unwrap();
                let _filling = producer.lease::<u8>(MIB).unwrap();
                let [_unsent, sent] = [1, 2].map(|byte| token_of(&mut producer, &vec![byte; MIB]));
                sender.write_all(&sent.to_bytes()).unwrap();
                sleep_until_killed()
            });
            let (sent, pid) = (next_token(&tokens), worker.pid());
            worker.kill();
            assert_all(&consumer.redeem(sent).unwrap(), 2);
            pid
        };
        // This one leaves by choice, so its token is good for as long as it takes.
        let kept = token_of(&mut attach(consumer.address()).unwrap(), &vec![9; MIB]);
        assert_eq!(consumer.revoke(victim()).unwrap(), 1);
        assert_eq!(consumer.pool().stats().leased, MIB);

        // With no one to revoke it, a lost block goes to a producer that waits.
        victim();
        let mut survivor = attach(consumer.address()).unwrap();
        let _rest = [(); 3].map(|()| survivor.lease::<u8>(MIB).unwrap());
        refused!(
            survivor.lease_timeout::<u8>(MIB, Duration::from_millis(300)),
            Error::Timeout { .. }
        );
        assert_all(&consumer.redeem(kept).unwrap(), 9);
    }

    #[needs(Ipc)]
    fn a_killed_producer_is_noticed_while_a_forked_child_of_it_lives() {
        let (consumer, (tokens, mut sender)) = (consumer(2 * MIB), io::pipe().unwrap());
        let (mut release, mut releaser) = io::pipe().unwrap();
        let worker = Worker::fork(|| {
            let mut producer = attach(consumer.address()).unwrap();
            let _filling = producer.lease::<u8>(MIB).unwrap();
            let _helper = Worker::fork(|| release.read_exact(&mut [0]).unwrap());
            sender.write_all(&token_of(&mut producer, &vec![1; MIB]).to_bytes()).unwrap();
            sleep_until_killed()
        });
        let sent = next_token(&tokens);
        worker.kill();
        eventually("its block is free", || consumer.pool().stats().leased == MIB);

        // Once the token has had its second, even a short wait gets that block too.
        thread::sleep(Duration::from_millis(1100));
        let mut survivor = attach(consumer.address()).unwrap();
        survivor.lease_timeout::<u8>(2 * MIB, Duration::from_millis(200)).unwrap();
        assert_says(&refused!(consumer.redeem::<u8>(sent), Error::Invalid { .. }), &["stale"]);
        releaser.write_all(&[0]).unwrap();
    }

    #[needs(Child)]
    fn child_consuming_until_killed() {
        let (consumer, (mut ready, mut sender)) = (consumer(MIB), io::pipe().unwrap());
        let _all = consumer.pool().lease::<u8>(MIB).unwrap();
        let _workers = [(); 3].map(|()| {
            let worker = Worker::fork(|| {
                let mut producer = attach(consumer.address()).unwrap();
                sender.write_all(&[0]).unwrap();
                let error = refused!(producer.lease::<u8>(1), Error::Connection { .. });
                io::stdout().write_all(format!("{error}\n").as_bytes()).unwrap();
            });
            ready.read_exact(&mut [0]).unwrap();
            worker
        });
        eventually("all wait", || consumer.pool().stats().waits == 3);
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }

    #[needs(Ipc)]
    fn a_killed_consumer_fails_every_waiting_producer() {
        let output = child("child_consuming_until_killed", &[("SUITE_DRIVER", "none")]);
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).matches("its process has ended").count(),
            3
        );
    }

    #[needs(Ipc)]
    fn a_block_that_is_being_filled_outlasts_a_dropped_consumer_and_nothing_else_does() {
        let (before, consumer) = (open_descriptors(), consumer(2 * MIB));
        let (address, pool, file) =
            (consumer.address().to_owned(), consumer.pool().clone(), memory_file());
        let [mut filler, mut waiter] = [(); 2].map(|()| attach(&address).unwrap());
        let (mut block, _unredeemed) =
            (filler.lease::<u8>(MIB).unwrap(), token_of(&mut filler, &vec![1; MIB]));
        thread::scope(|scope| {
            scope.spawn(|| refused!(waiter.lease::<u8>(2 * MIB), Error::Connection { .. }));
            eventually("it waits", || pool.stats().waits == 1);
            drop(consumer);
        });
        refused!(filler.lease::<u8>(1), Error::Connection { .. });
        assert_says(&refused!(attach(&address), Error::Connection { .. }), &[&address]);
        eventually("only that block is out", || pool.stats().leased == MIB);
        block.fill(2);
        drop((filled(&pool, 3, MIB), pool));
        assert_all(&block, 2);
        drop((block, filler, waiter));
        eventually("the memory is freed", || file.metadata().unwrap().blocks() == 0);
        drop(file);
        eventually("the descriptors are closed", || open_descriptors() == before);
    }

    #[needs(Ipc)]
    fn a_forked_child_leaves_alone_what_it_inherited() {
        let consumer = consumer(MIB);
        let mut producer = attach(consumer.address()).unwrap();
        let (token, block) = (token_of(&mut producer, &[1]), producer.lease::<u8>(1).unwrap());
        let mut all = Some((consumer, producer, block));
        let worker = Worker::fork(|| {
            let (consumer, mut producer, block) = all.take().unwrap();
            refused!(consumer.redeem::<u8>(token), Error::Forked { .. });
            refused!(consumer.revoke(1), Error::Forked { .. });
            refused!(producer.lease::<u8>(1), Error::Forked { .. });
            refused!(block.into_token(), Error::Forked { .. });
        });
        assert_eq!(worker.wait(), 0);
        let (consumer, mut producer, block) = all.unwrap();
        for token in [token, block.into_token().unwrap(), token_of(&mut producer, &[2])] {
            consumer.redeem::<u8>(token).unwrap();
        }
    }

    #[needs(Ipc)]
    fn the_memory_is_sealed_and_follows_the_pool_as_it_grows_and_trims() {
        let (consumer, mut rng) = (consumer(16 * MIB), fastrand::Rng::with_seed(0));
        let (mut producer, file) = (attach(consumer.address()).unwrap(), memory_file());
        assert_eq!(file.metadata().unwrap().mode() & 0o077, 0);
        assert_eq!(file.set_len(0).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        let (mut held, mut starts) = (Vec::new(), BTreeSet::new());
        for round in 0..200_u8 {
            let len = rng.usize(1..6 * MIB);
            if let Ok(mut block) = producer.lease_timeout::<u8>(len, Duration::ZERO) {
                block.fill(round);
                held.push((round, consumer.redeem::<u8>(block.into_token().unwrap()).unwrap()));
            }
            assert!(
                file.metadata().unwrap().blocks() as usize * 512
                    <= consumer.pool().stats().reserved + 16 * MIB / 4
            );
            held.extract_if(.., |_| rng.bool()).for_each(|(byte, lease)| assert_all(&lease, byte));
            starts.extend(consumer.pool().chunks().iter().map(|chunk| chunk.start));
            consumer.pool().trim().unwrap();
        }
        drop(held);
        consumer.pool().trim().unwrap();
        assert!(starts.len() > 3);
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }

    #[needs(Root)]
    fn another_user_cannot_attach() {
        let consumer = consumer(MIB);
        // A producer checks the user too, so this greets the consumer without one.
        let is_welcome = || {
            use rustix::net::*;
            let socket = socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
            connect(
                &socket,
                &SocketAddrUnix::new_abstract_name(consumer.address().as_bytes()).unwrap(),
            )
            .unwrap();
            _ = send(&socket, bytemuck::bytes_of(&[1_u64; 5]), SendFlags::NOSIGNAL);
            recv(&socket, &mut [0; 64], RecvFlags::empty()).is_ok_and(|(len, _)| len > 0)
        };
        assert!(is_welcome());
        let worker = Worker::fork(|| {
            // SAFETY: it changes only this child's user.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            assert!(!is_welcome());
            assert_says(
                &refused!(attach(consumer.address()), Error::Connection { .. }),
                &["another user"],
            );
        });
        assert_eq!(worker.wait(), 0);
    }
);
