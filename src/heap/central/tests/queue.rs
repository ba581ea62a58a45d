//! What one pass over the queue decides.

use Verdict::*;
use WaitsFor::*;

use super::*;

#[derive(Debug, PartialEq)]
enum Verdict {
    Served,
    Failed,
    /// The pool is to grow for it, within its room or by a trade.
    Growing,
    Trading,
    /// It needs blocks to come back.
    Blocked,
    Aside,
}

/// Serves the queue, and takes these requests out of it.
fn verdicts<const N: usize>(rig: &Rig, tickets: [u64; N]) -> [Verdict; N] {
    let mut state = rig.lock();
    state.serve();
    let queue = &mut state.queue;
    tickets.map(|ticket| {
        let grower = queue.grower.filter(|&grower| grower == ticket);
        let blocked = queue.remove(ticket).is_some_and(|waiter| waiter.was_blocked);
        match (queue.outcomes.remove(&ticket), grower, blocked) {
            (Some(Ok(_)), ..) => Served,
            (Some(Err(_)), ..) => Failed,
            (None, Some(_), false) => Growing,
            (None, Some(_), true) => Trading,
            (None, None, true) => Blocked,
            (None, None, false) => Aside,
        }
    })
}

/// The verdict on a lone request, for each kind of wait in turn.
fn by_wait(rig: &Rig, size: usize) -> [Verdict; 4] {
    [Nothing, Growth, Copies, Holders].map(|waits_for| {
        let [verdict] = verdicts(rig, [rig.push(size, waits_for)]);
        verdict
    })
}

#[test]
fn each_kind_of_wait_goes_one_step_further() {
    let rig = Rig::new(8, &[4]);
    assert_eq!(by_wait(&rig, 1), [Served, Served, Served, Served]);
    assert_eq!(rig.stats().cache_misses, 4);
    assert_eq!(by_wait(&rig, 4), [Aside, Growing, Growing, Growing]);
    assert_eq!(by_wait(&rig, 5), [Aside, Aside, Aside, Blocked]);
    let rig = Rig::new(8, &[8]);
    rig.fly(8);
    assert_eq!(by_wait(&rig, 8), [Aside, Aside, Blocked, Blocked]);
}

#[test]
fn one_request_grows_at_a_time_and_those_that_fit_keep_nothing_back_meanwhile() {
    let rig = Rig::new(8, &[4]);
    rig.take(4);
    let tickets = [4, 4, 5].map(|size| rig.push(size, Holders));
    assert_eq!(verdicts(&rig, tickets), [Growing, Aside, Blocked]);
    rig.lock().resizer = Some(thread::current().id());
    assert_eq!(by_wait(&rig, 4), [Aside, Aside, Aside, Aside]);
}

#[test]
fn a_trade_comes_after_any_copy_whose_chunk_would_do() {
    let rig = Rig::new(8, &[2, 2, 4]);
    let block = rig.take(4);
    assert_eq!(by_wait(&rig, 4), [Aside, Trading, Trading, Trading]);
    rig.lock().copy_dropped(block);
    assert_eq!(by_wait(&rig, 4), [Aside, Trading, Blocked, Blocked]);
    let rig = Rig::new(8, &[2, 2, 3]);
    rig.fly(3);
    assert_eq!(by_wait(&rig, 4), [Aside, Trading, Trading, Trading]);
}

#[test]
fn a_request_waits_for_copies_only_if_they_and_the_spare_bytes_are_enough() {
    let rig = Rig::new(20, &[13]);
    let _blocks = (rig.take(8), rig.fly(3));
    for (size, failed, helps) in
        [(12, false, true), (13, false, false), (5, true, true), (6, true, false)]
    {
        let ticket = rig.push(size, Holders);
        if failed {
            rig.fail(ticket);
        }
        assert_eq!(rig.lock().copies_may_help(ticket), helps, "{size}");
        assert_eq!(verdicts(&rig, [ticket]), [if helps || !failed { Blocked } else { Aside }]);
    }
}

#[test]
fn after_a_fault_a_request_that_nothing_can_serve_fails() {
    let rig = Rig::new(8, &[8]);
    let [held, lost] = [2, 2].map(|size| rig.take(size));
    let ticket = rig.push(8, Holders);
    rig.lock().write_off(lost, Some(FAULT));
    let tickets = [ticket, rig.push(7, Holders), rig.push(6, Holders)];
    assert_eq!(verdicts(&rig, tickets), [Failed, Failed, Blocked]);
    rig.give(held);
    assert_eq!(by_wait(&rig, 6), [Aside, Failed, Failed, Failed]);
}

#[test]
fn every_waiter_that_fits_is_served_oldest_first() {
    let rig = Rig::new(32, &[32]);
    rig.take(20);
    let tickets = [24, 4, 3, 4, 3, 1].map(|size| rig.push(size, Holders));
    assert_eq!(verdicts(&rig, tickets), [Blocked, Served, Served, Served, Blocked, Served]);
}

#[test]
fn a_pass_looks_at_one_sleeper_of_each_class() {
    let rig = Rig::new(8, &[8]);
    rig.take(8);
    let tickets: Vec<_> = (0..1000).map(|index| rig.push(1 + index % 2, Holders)).collect();
    let front = || rig.lock().queue.front().map(|(ticket, _)| ticket).collect::<Vec<_>>();
    assert_eq!(front(), tickets[..2]);
    [0, 2, 3].into_iter().for_each(|index| drop(rig.lock().queue.remove(tickets[index])));
    assert_eq!(front(), [tickets[1], tickets[4]]);
}

#[test]
fn the_pool_is_short_unless_growing_will_serve_the_whole_queue() {
    let rig = Rig::new(8, &[4]);
    let is_short = |requests: &[(usize, WaitsFor)], failed: bool| {
        let tickets: Vec<_> = requests.iter().map(|&(size, how)| rig.push(size, how)).collect();
        tickets.iter().filter(|_| failed).for_each(|&ticket| rig.fail(ticket));
        let mut state = rig.lock();
        let short = state.is_short();
        tickets.into_iter().for_each(|ticket| drop(state.queue.remove(ticket)));
        short
    };
    assert!(
        !is_short(&[], false)
            && !is_short(&[(4, Growth)], false)
            && !is_short(&[(1, Growth)], false)
    );
    assert!(is_short(&[(5, Growth)], false) && is_short(&[(1, Nothing)], false));
    assert!(is_short(&[(1, Growth)], true) && is_short(&[(1, Growth); 2], false));
}
