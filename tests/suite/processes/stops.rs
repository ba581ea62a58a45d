//! Producers whose consumer is stopped, or slow.

use std::{
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
};

use pinpool::ipc::{Consumer, Producer};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::worker::*;
use crate::support::*;

const LIMIT: usize = 2 * MIB;
const BRIEF: Duration = Duration::from_millis(100);

/// A consumer in another process, which is killed when this drops.
struct Remote(Child, BufReader<ChildStdout>);

impl Remote {
    fn start() -> (Remote, Producer) {
        let mut command = harness::this_program();
        command.envs([("SUITE_CHILD", "child_reporting_its_leases"), ("SUITE_DRIVER", "none")]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut remote = Remote(child, output);
        let producer = attach(&remote.line()).unwrap();
        (remote, producer)
    }

    fn line(&mut self) -> String {
        (&mut self.1).lines().next().unwrap().unwrap()
    }

    fn stop(&self) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    }

    fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }

    /// Waits until it has carved at least this many blocks, and has this many bytes leased.
    fn settles_at(&mut self, blocks: u64, leased: usize) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{blocks} {leased}").unwrap();
        assert_eq!(self.line(), "settled");
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

tests!(
    /// It scrubs, which turns the caches off, so that every lease counts as a miss.
    #[needs(Child)]
    fn child_reporting_its_leases() {
        let builder = Pool::builder().limit(LIMIT).reserve(LIMIT).scrub(true);
        let consumer = Consumer::unpinned(builder).unwrap();
        println!("{}", consumer.address());
        for line in io::stdin().lines().map(Result::unwrap) {
            let (blocks, leased) = line.split_once(' ').unwrap();
            eventually(&line, || {
                let stats = consumer.pool().stats();
                stats.cache_misses >= blocks.parse().unwrap()
                    && stats.leased == leased.parse::<usize>().unwrap()
            });
            println!("settled");
        }
    }

    #[needs(Ipc)]
    fn a_lease_times_out_while_the_consumer_is_stopped_and_its_late_block_goes_back() {
        for timeout in [BRIEF, Duration::ZERO] {
            let (mut remote, mut producer) = Remote::start();
            remote.stop();
            for _ in 0..3 {
                let error = refused!(
                    producer.lease_timeout::<u8>(MIB, timeout),
                    Error::Timeout { requested: MIB, limit: LIMIT, .. }
                );
                assert_says(&error, &[&format!("{timeout:?}")]);
            }
            remote.resume();
            // The producer is idle meanwhile.
            remote.settles_at(1, 0);
            refused!(producer.lease::<u8>(LIMIT + 1), Error::TooLarge { .. });
            let _all = producer.lease::<u8>(LIMIT).unwrap();
            remote.settles_at(2, LIMIT);
        }
    }

    #[needs(Ipc)]
    fn a_request_that_was_given_up_takes_no_earlier_block_with_it() {
        let (mut remote, mut producer) = Remote::start();
        let _half = producer.lease::<u8>(MIB).unwrap();
        remote.stop();
        refused!(producer.lease_timeout::<u8>(LIMIT, BRIEF), Error::Timeout { .. });
        remote.resume();
        let _quarter = producer.lease::<u8>(MIB / 2).unwrap();
        remote.settles_at(2, MIB + MIB / 2);
    }

    /// Each round fills the socket a little more, so one round's request is the last that fits.
    #[needs(Ipc)]
    fn a_full_socket_neither_holds_up_a_timeout_nor_leaks_a_block() {
        use rustix::net::*;
        let ((mut remote, mut producer), mut carved) = (Remote::start(), 0);
        let flags = SocketFlags::NONBLOCK;
        let (probe, _unread) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
        let fit = (0..).take_while(|_| send(&probe, &[0; 40], SendFlags::empty()).is_ok()).count();
        for releases in [fit - 2, fit - 1, fit] {
            let blocks = Vec::from_iter((0..releases).map(|_| producer.lease::<u8>(1).unwrap()));
            remote.stop();
            drop(blocks);
            refused!(producer.lease_timeout::<u8>(MIB, BRIEF), Error::Timeout { .. });
            remote.resume();
            carved += releases as u64 + u64::from(releases < fit);
            remote.settles_at(carved, 0);
        }
    }

    /// The pin takes longer than any lateness that another timeout would allow.
    #[needs(StandIn)]
    fn a_zero_timeout_waits_for_a_slow_pin_and_another_does_not() {
        let consumer = Consumer::new(Pool::builder().limit(LIMIT), &context()).unwrap();
        let [mut patient, mut timed] = [(); 2].map(|()| attach(consumer.address()).unwrap());
        sim("block cuMemHostRegister_v2");
        thread::scope(|scope| {
            let asking = scope.spawn(|| patient.lease_timeout::<u8>(MIB, Duration::ZERO));
            eventually("the consumer is in the driver", || sim("blocked") == 1);
            refused!(timed.lease_timeout::<u8>(MIB, 10 * BRIEF), Error::Timeout { .. });
            sim("heal");
            assert_eq!(asking.join().unwrap().unwrap().len(), MIB);
        });
    }
);
