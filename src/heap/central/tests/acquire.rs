//! What a request does before it is refused, and what it is then told.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use super::*;

fn poll<T>(future: std::pin::Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn cause(result: Result<Block>) -> Shortage {
    let Err(Error::Exhausted { cause, .. }) = result else { panic!("{result:?}") };
    cause
}

#[test]
fn all_that_the_tier_holds_comes_back_before_a_refusal_or_a_trade() {
    let waits = [Duration::ZERO, Duration::MAX].map(Wait::Within);
    for wait in [Wait::Never, Wait::ForCopies].into_iter().chain(waits) {
        for chunks in [&[4, 4][..], &[2, 2, 4]] {
            let rig = Rig::new(8, chunks);
            let (block, _other) = (rig.take(4), rig.lock().take(class(4)));
            rig.ledger().hoarded.push(block);
            assert_eq!(rig.lease(4, wait).unwrap(), block, "{wait:?}");
        }
    }
}

#[test]
fn with_room_to_grow_the_tier_keeps_what_is_costly_to_take_back() {
    for wait in [Wait::ForCopies, Wait::Within(Duration::MAX)] {
        let rig = Rig::new(8, &[4]);
        let block = rig.take(4);
        rig.ledger().hoarded.push(block);
        assert_ne!(rig.lease(4, wait).unwrap(), block);
    }
}

#[test]
fn a_request_that_may_grow_waits_for_anothers_growth_and_no_other_does() {
    let rig = Rig::new(8, &[]);
    rig.lock().resizer = Some(thread::current().id());
    assert_eq!(cause(rig.lease(4, Wait::Never)), Shortage::NotReserved);
    thread::scope(|scope| {
        let (rig, before) = (&rig, rig.ledger().collections);
        let leases = [Wait::Within(Duration::ZERO), Wait::ForCopies]
            .map(|wait| scope.spawn(move || rig.lease(4, wait)));
        eventually(|| rig.ledger().collections > before + 20);
        rig.lock().resizer = None;
        leases.into_iter().for_each(|lease| _ = lease.join().unwrap().unwrap());
    });
    assert_eq!((rig.stats().waits, rig.stats().refusals), (0, 1));
}

#[test]
fn a_request_with_room_but_no_addresses_is_refused() {
    let rig = Rig::over(Layout::even(1 << 32, 4 * MIB, MIB), 4, None);
    let [first, ..] = [(); 2].map(|()| rig.lease(1, Wait::ForCopies).unwrap());
    rig.give(first);
    assert_eq!(rig.trim_to(0).unwrap(), MIB);
    assert_eq!(cause(rig.lease(3, Wait::ForCopies)), Shortage::Fragmented);
}

#[test]
fn a_refusal_names_its_cause_and_is_counted_once() {
    let rig = Rig::new(32, &[28]);
    let [front, _held] = [8, 4].map(|size| rig.take(size));
    rig.give(front);
    assert_eq!(cause(rig.lease(29, Wait::Never)), Shortage::Full);
    assert_eq!(cause(rig.lease(28, Wait::Never)), Shortage::Fragmented);
    let _rest = [16, 8].map(|size| rig.take(size));
    assert_eq!(cause(rig.lease(4, Wait::Never)), Shortage::NotReserved);

    // A waiter that has no place yet is not the cause.
    let mut waiter = pin!(rig.acquire_async(class(32), 32 * MIB));
    assert!(poll(waiter.as_mut()).is_pending());
    assert_eq!(cause(rig.lease(4, Wait::Never)), Shortage::NotReserved);

    rig.ledger().cap = Some(0);
    assert!(matches!(rig.lease(4, Wait::ForCopies), Err(Error::OutOfMemory { .. })));
    assert!(matches!(rig.lease(8, Wait::Within(Duration::ZERO)), Err(Error::Timeout { .. })));
    assert!(matches!(rig.class_for(1, 33 * MIB as u128), Err(Error::TooLarge { .. })));
    assert_eq!((rig.stats().waits, rig.stats().refusals), (1, 7));
}

#[test]
fn a_future_is_served_at_its_first_poll_by_a_copy_that_has_ended() {
    let rig = Rig::new(4, &[4]);
    let block = rig.fly(4);
    rig.stop_helper();
    rig.ledger().ended.push(block);
    assert!(matches!(poll(pin!(rig.acquire_async(class(4), 1))), Poll::Ready(Ok(b)) if b == block));
}

#[test]
fn waiting_for_growth_is_not_counted_as_a_wait() {
    let rig = Rig::new(8, &[]);
    rig.stop_helper();
    let _held = rig.lease(4, Wait::ForCopies).unwrap();
    for (size, waits) in [(3, 0), (4, 0), (5, 1)] {
        let mut future = pin!(rig.acquire_async(class(size), 1));
        assert!(poll(future.as_mut()).is_pending() && poll(future).is_pending());
        assert_eq!(rig.stats().waits, waits);
    }
    assert!(!rig.is_closed(), "a future that was dropped is still queued");
}

#[test]
fn a_request_that_only_dropped_copies_keep_from_a_block_is_told_so() {
    let rig = Rig::new(16, &[12]);
    let _blocks = (rig.take(6), rig.fly(4));
    let causes = [6, 7, 8].map(|size| cause(rig.lease(size, Wait::Never)));
    assert_eq!(causes, [Shortage::InFlight, Shortage::Full, Shortage::Full]);
}

#[test]
fn a_waiter_that_acts_for_itself_collects_before_it_grows_or_gives_up() {
    use super::super::acquire::{Situation, Step};
    let all = Situation {
        is_grower: true,
        awaits_resize: true,
        awaits_copies: true,
        tier_has_more: true,
    };
    let nothing = Situation::default();
    for (situation, step) in [
        (all, Step::Collect),
        (Situation { tier_has_more: false, ..all }, Step::Grow),
        (Situation { is_grower: false, ..all }, Step::AwaitResize),
        (Situation { awaits_copies: true, tier_has_more: true, ..nothing }, Step::AwaitCopies),
        (Situation { tier_has_more: true, ..nothing }, Step::Collect),
        (nothing, Step::GiveUp),
    ] {
        assert_eq!(situation.next_step(), step, "{situation:?}");
    }
}
