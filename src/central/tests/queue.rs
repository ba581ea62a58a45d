//! What one pass over the queue decides.

use Patience::*;
use Verdict::*;

use super::*;

#[derive(Debug, PartialEq)]
enum Verdict {
    Served,
    Failed,
    /// The pool is to grow for it, within its room or by a trade.
    Growing,
    Trading,
    /// Freed memory is kept for it.
    Head,
    Aside,
}

/// Serves the queue, and takes these requests out of it.
fn verdicts<const N: usize>(rig: &Rig, tickets: [u64; N]) -> [Verdict; N] {
    let mut state = rig.lock();
    state.serve();
    let queue = &mut state.queue;
    tickets.map(|ticket| {
        let head = queue.fairness.is_behind(ticket + 1) && !queue.fairness.is_behind(ticket);
        queue.remove(ticket);
        match (queue.outcomes.remove(&ticket), queue.grower.take_if(|t| *t == ticket), head) {
            (Some(Ok(_)), ..) => Served,
            (Some(Err(_)), ..) => Failed,
            (None, Some(_), false) => Growing,
            (None, Some(_), true) => Trading,
            (None, None, true) => Head,
            (None, None, false) => Aside,
        }
    })
}

/// The verdict on a lone request, for each patience in turn.
fn by_patience(rig: &Rig, size: usize) -> [Verdict; 4] {
    [Reclaims, Grows, WaitsForCopies, WaitsForHolders].map(|patience| {
        let [verdict] = verdicts(rig, [rig.push(size, patience)]);
        verdict
    })
}

#[test]
fn each_patience_goes_one_step_further() {
    let rig = Rig::new(8, &[4]);
    assert_eq!(by_patience(&rig, 1), [Served, Served, Served, Served]);
    assert_eq!(rig.stats().cache_misses, 4);
    assert_eq!(by_patience(&rig, 4), [Aside, Growing, Growing, Growing]);
    assert_eq!(by_patience(&rig, 5), [Aside, Aside, Aside, Head]);
    let rig = Rig::new(8, &[8]);
    rig.fly(8);
    assert_eq!(by_patience(&rig, 8), [Aside, Aside, Head, Head]);
}

#[test]
fn one_request_grows_at_a_time_and_those_that_fit_keep_nothing_back_meanwhile() {
    let rig = Rig::new(8, &[4]);
    rig.take(4);
    let tickets = [4, 4, 5].map(|size| rig.push(size, WaitsForHolders));
    assert_eq!(verdicts(&rig, tickets), [Growing, Aside, Head]);
    rig.lock().resizing = true;
    assert_eq!(by_patience(&rig, 4), [Aside, Aside, Aside, Aside]);
}

#[test]
fn a_trade_comes_after_any_copy_whose_chunk_would_do() {
    let rig = Rig::new(8, &[2, 2, 4]);
    let block = rig.take(4);
    assert_eq!(by_patience(&rig, 4), [Aside, Trading, Trading, Trading]);
    rig.lock().expect_back(block);
    assert_eq!(by_patience(&rig, 4), [Aside, Trading, Head, Head]);
    let rig = Rig::new(8, &[2, 2, 3]);
    rig.fly(3);
    assert_eq!(by_patience(&rig, 4), [Aside, Trading, Trading, Trading]);
}

#[test]
fn a_request_waits_for_copies_only_if_they_and_the_spare_bytes_are_enough() {
    let rig = Rig::new(20, &[13]);
    let _blocks = (rig.take(8), rig.fly(3));
    for (size, failed, helps) in
        [(12, false, true), (13, false, false), (5, true, true), (6, true, false)]
    {
        let ticket = rig.push(size, WaitsForHolders);
        if failed {
            rig.fail(ticket);
        }
        assert_eq!(rig.lock().copies_may_help(ticket), helps, "{size}");
        assert_eq!(verdicts(&rig, [ticket]), [if helps || !failed { Head } else { Aside }]);
    }
}

#[test]
fn after_a_fault_a_request_that_nothing_can_serve_fails() {
    let rig = Rig::new(8, &[8]);
    let [held, lost] = [2, 2].map(|size| rig.take(size));
    let ticket = rig.push(8, WaitsForHolders);
    rig.lock().write_off(lost, Some(FAULT));
    let tickets = [ticket, rig.push(7, WaitsForHolders), rig.push(6, WaitsForHolders)];
    assert_eq!(verdicts(&rig, tickets), [Failed, Failed, Head]);
    rig.give(held);
    assert_eq!(by_patience(&rig, 6), [Aside, Failed, Failed, Failed]);
}

#[test]
fn only_small_requests_pass_the_oldest_that_is_blocked() {
    let rig = Rig::new(32, &[32]);
    let held = rig.take(20);
    let tickets = [24, 4, 3, 3, 3, 3, 3].map(|size| rig.push(size, WaitsForHolders));
    assert_eq!(rig.lock().take(class(1)), None);
    assert_eq!(verdicts(&rig, tickets), [Head, Aside, Served, Served, Served, Served, Aside]);
    // The blocks that passed were remembered, and are all that is in the way now.
    let mut state = rig.lock();
    state.give(held);
    state.queue.fairness.protect(tickets[0], 24 * MIB, 20 * MIB, Instant::now());
    assert!(!state.queue.fairness.lets_pass(MIB));
}

#[test]
fn the_pool_is_short_unless_growing_will_serve_the_whole_queue() {
    let rig = Rig::new(8, &[4]);
    let is_short = |requests: &[(usize, Patience)], failed: bool| {
        let tickets: Vec<_> = requests.iter().map(|&(size, how)| rig.push(size, how)).collect();
        tickets.iter().filter(|_| failed).for_each(|&ticket| rig.fail(ticket));
        let mut state = rig.lock();
        let short = state.is_short();
        tickets.into_iter().for_each(|ticket| drop(state.queue.remove(ticket)));
        short
    };
    assert!(
        !is_short(&[], false) && !is_short(&[(4, Grows)], false) && !is_short(&[(1, Grows)], false)
    );
    assert!(is_short(&[(5, Grows)], false) && is_short(&[(1, Reclaims)], false));
    assert!(is_short(&[(1, Grows)], true) && is_short(&[(1, Grows); 2], false));
}
