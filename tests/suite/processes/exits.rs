//! Producers whose process exits without dropping them.

use std::io::{self, Write};

use pinpool::ipc::{Consumer, Token};

use super::{next_token, token_of, worker::*};
use crate::support::*;

/// Makes a token for half of the pool, sends it, and leaves with its producer and another block alive.
fn send_and_leave(address: &str, mut pipe: impl Write, leave: fn() -> !) -> ! {
    let mut producer = attach(address).unwrap();
    let _filling = producer.lease::<u8>(MIB).unwrap();
    pipe.write_all(&token_of(&mut producer, &vec![7; MIB]).to_bytes()).unwrap();
    pipe.flush().unwrap();
    leave()
}

fn exit_at_once() -> ! {
    // SAFETY: it only ends this process.
    unsafe { libc::_exit(0) }
}

/// Has another producer wait for the token's block, for longer than a killed producer's token would last.
#[track_caller]
fn assert_stays_valid(consumer: &Consumer, token: Token) {
    eventually("the block that it was filling is free", || consumer.pool().stats().leased == MIB);
    let waited = attach(consumer.address())
        .unwrap()
        .lease_timeout::<u8>(2 * MIB, Duration::from_millis(1500));
    refused!(waited, Error::Timeout { .. });
    assert_all(&consumer.redeem(token).unwrap(), 7);
}

tests!(
    /// With no pidfd, the consumer cannot ask the kernel how it ended.
    #[needs(Child)]
    fn child_exiting_with_no_pidfd() {
        forbid(libc::SYS_pidfd_open);
        send_and_leave(&std::env::var("ADDRESS").unwrap(), io::stdout(), || std::process::exit(0))
    }

    #[needs(Ipc, Seccomp)]
    fn tokens_stay_valid_after_exit() {
        let consumer = consumer(2 * MIB);
        let variables = [("ADDRESS", consumer.address()), ("SUITE_DRIVER", "none")];
        let output = child("child_exiting_with_no_pidfd", &variables);
        assert_stays_valid(&consumer, Token::from_bytes(&output.stdout).unwrap());
    }

    #[needs(ExitStatus)]
    fn tokens_stay_valid_after_an_exit_that_runs_no_handler() {
        let (consumer, (tokens, sender)) = (consumer(2 * MIB), io::pipe().unwrap());
        let start = || Worker::fork(|| send_and_leave(consumer.address(), &sender, exit_at_once));
        let unreaped = start();
        unreaped.wait_for_end();
        assert_stays_valid(&consumer, next_token(&tokens));
        assert_eq!(unreaped.wait(), 0);

        let parent_of_another = Worker::fork(|| assert_eq!(start().wait(), 0));
        assert_eq!(parent_of_another.wait(), 0);
        assert_stays_valid(&consumer, next_token(&tokens));
    }

    /// The child's exit handler must not speak for its parent, which would then never count as killed.
    #[needs(Child)]
    fn child_killed_after_its_own_child_exits() {
        send_and_leave(&std::env::var("ADDRESS").unwrap(), io::stdout(), || {
            assert_eq!(Worker::fork(|| std::process::exit(0)).wait(), 0);
            // SAFETY: it only ends this process.
            unsafe { libc::raise(libc::SIGKILL) };
            sleep_until_killed()
        })
    }

    #[needs(Ipc)]
    fn a_killed_producers_blocks_come_back_though_a_child_of_it_exited() {
        let consumer = consumer(2 * MIB);
        let variables = [("ADDRESS", consumer.address()), ("SUITE_DRIVER", "none")];
        let output = child("child_killed_after_its_own_child_exits", &variables);
        let mut survivor = attach(consumer.address()).unwrap();
        survivor.lease_timeout::<u8>(2 * MIB, Duration::from_secs(20)).unwrap();
        let token = Token::from_bytes(&output.stdout).unwrap();
        assert_says(&refused!(consumer.redeem::<u8>(token), Error::Invalid { .. }), &["stale"]);
    }
);
