//! When a place is kept for a waiter, and for how long, on a clock that the test moves.

use super::{super::helper::Task, *};

/// A pool of 8 MiB, and the ticket of a waiter for all of it whom only a passing block keeps out.
fn with_a_waiter() -> (Rig, u64, Block) {
    let rig = Rig::new(8, &[8]).simulated();
    let older = rig.take(1);
    let (ticket, passed) = (rig.queue(class(8)), pass(&rig, 1).unwrap());
    rig.give(older);
    (rig, ticket, passed)
}

fn pass(rig: &Rig, size: usize) -> Option<Block> {
    rig.lock().take(class(size))
}

fn advance(rig: &Rig, milliseconds: u64) {
    let later = rig.now() + Duration::from_millis(milliseconds);
    rig.lock().clock.0 = Some(later);
}

/// Queues a request, and gives the milliseconds for which a place holds it up, and its block.
fn held_up(rig: &Rig) -> (u64, Block) {
    let ticket = rig.queue(class(1));
    let task = rig.lock().helper_task();
    let Some(Task::ServeAt(time)) = task else { return (0, rig.granted(ticket).unwrap()) };
    let wait = (time - rig.now()).as_millis() as u64;
    advance(rig, wait - 1);
    assert_eq!(rig.granted(ticket), None);
    advance(rig, 1);
    (wait, rig.granted(ticket).unwrap())
}

/// Leases the next block, and then drops the last.
fn replace(rig: &Rig, block: &mut Block) -> u64 {
    let (wait, next) = held_up(rig);
    rig.give(mem::replace(block, next));
    wait
}

#[test]
fn nothing_is_kept_until_only_blocks_that_passed_are_in_the_way() {
    let rig = Rig::new(8, &[8]).simulated();
    let older = rig.take(1);
    let ticket = rig.queue(class(8));
    let passed = [1, 5].map(|size| pass(&rig, size).unwrap());
    rig.give(older);
    assert_eq!(pass(&rig, 1), None);
    assert!(matches!(
        rig.lease(1, Wait::Never),
        Err(Error::Exhausted { cause: Shortage::KeptForWaiter, .. })
    ));
    passed.into_iter().for_each(|block| rig.give(block));
    assert!(rig.granted(ticket).is_some());
}

#[test]
fn a_holder_that_is_queued_waits_a_moment_and_then_runs_freely_for_longer() {
    let (rig, _, mut block) = with_a_waiter();
    for _ in 0..5 {
        assert_eq!(replace(&rig, &mut block), 10);
        for _ in 0..40 {
            assert_eq!(replace(&rig, &mut block), 0);
            advance(&rig, 1);
        }
    }
}

#[test]
fn the_time_to_drain_grows_to_twice_the_longest_hold() {
    let (rig, _, mut block) = with_a_waiter();
    let mut waits = Vec::new();
    while waits.len() < 5 {
        advance(&rig, 500);
        waits.extend(Some(replace(&rig, &mut block)).filter(|&wait| wait > 0));
    }
    assert_eq!(waits, [10, 80, 640, 1000, 1000]);
}

#[test]
fn a_waiter_that_leaves_frees_its_place_and_the_next_gets_none_at_once() {
    let (rig, ticket, mut block) = with_a_waiter();
    let later = rig.queue(class(1));
    advance(&rig, 5);
    drop(rig.lock().queue.remove(ticket));
    rig.give(rig.granted(later).unwrap());
    rig.queue(class(8));
    for (after, wait) in [(0, 0), (19, 0), (1, 38)] {
        advance(&rig, after);
        assert_eq!(replace(&rig, &mut block), wait);
    }
}

#[test]
fn a_waiter_that_cannot_be_served_does_not_keep_the_next_from_a_place() {
    let rig = Rig::new(9, &[9]).simulated();
    let [_lasting, older] = [1, 1].map(|size| rig.take(size));
    let [_, ticket] = [9, 8].map(|size| rig.queue(class(size)));
    let passed = pass(&rig, 1).unwrap();
    rig.give(older);
    assert_eq!(pass(&rig, 1), None);
    rig.give(passed);
    assert!(rig.granted(ticket).is_some());
}

#[test]
fn a_large_heap_is_searched_less_often() {
    let rig = Rig::new(9999, &[9999]).simulated();
    let older: Vec<_> = (0..2032).map(|_| rig.take(1)).collect();
    rig.queue(class(9998));
    pass(&rig, 2).unwrap();
    older.into_iter().for_each(|block| rig.give(block));
    assert!(pass(&rig, 1).is_some());
    advance(&rig, 1);
    assert_eq!(pass(&rig, 1), None);
}

#[test]
fn copies_that_passed_are_waited_for_only_if_they_can_make_a_place() {
    for (size, helps) in [(4, true), (5, false)] {
        let rig = Rig::new(8, &[8]).simulated();
        let [front, _lasting, back] = [3, 1, 4].map(|size| rig.take(size));
        let ticket = rig.push(size, WaitsFor::Copies);
        [front, back].into_iter().for_each(|block| rig.give(block));
        for size in [3, 4] {
            let mut state = rig.lock();
            let (later, now) = (state.queue.next_ticket(), state.clock.now());
            let block = state.carve_for(class(size), later, true, now).unwrap();
            state.copy_dropped(block);
        }
        assert_eq!(rig.lock().copies_may_help(ticket), helps);
    }
}
