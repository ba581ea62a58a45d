//! When the helper thread runs, and what it does.

use WaitsFor::*;

use super::{super::helper::Task, *};

#[test]
fn the_helper_has_a_task_only_if_no_drop_would_do() {
    let rig = Rig::new(8, &[4]);
    let (held, task) = (rig.take(4), || {
        let mut state = rig.lock();
        state.serve();
        state.helper_task()
    });
    let leave = |ticket| drop(rig.lock().queue.remove(ticket));

    let awake = rig.push(4, Growth);
    assert_eq!(task(), None);
    let sleeper = rig.push(8, Holders);
    assert_eq!(task(), None, "the other grows by itself");
    leave(awake);
    assert_eq!(task(), None);
    rig.fail(sleeper);
    assert_eq!(task(), Some(Task::Act));
    leave(sleeper);

    let sleeper = rig.push(8, Holders);
    assert_eq!(task(), None);
    rig.lock().copy_dropped(held);
    assert_eq!(task(), Some(Task::PollCopies));
    leave(sleeper);
    assert_eq!(task(), None);
    rig.push(4, Holders);
    assert_eq!(task(), Some(Task::Act));
}

#[test]
fn a_failure_is_delivered_to_a_sleeper_that_no_copy_can_serve() {
    let rig = Rig::new(64, &[4]);
    rig.fly(4);
    let failed = [(8, Holders), (4, Holders), (8, Copies)];
    let failed = failed.map(|(size, waits_for)| rig.push(size, waits_for));
    failed.into_iter().for_each(|ticket| rig.fail(ticket));
    rig.push(66, Holders);
    let mut state = rig.lock();
    state.deliver_failures();
    assert!(state.queue.outcomes.keys().eq(&failed[..1]));
}

#[test]
fn the_helper_grows_for_a_sleeper_or_tells_it_why_not() {
    let (rig, wait) = (Rig::new(64, &[]), Wait::Within(Duration::MAX));
    rig.ledger().cap = Some(12);
    rig.lease(8, wait).unwrap();
    assert!(
        matches!(rig.lease(8, wait), Err(Error::OutOfMemory { reserved, .. }) if reserved == 8 * MIB)
    );
    assert_eq!((rig.stats().waits, rig.stats().refusals), (0, 1));
}

#[test]
fn a_stuck_copy_is_polled_ever_more_rarely_until_it_ends() {
    let rig = Rig::new(4, &[4]);
    let (block, started) = (rig.fly(4), Instant::now());
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| rig.lease(4, Wait::Within(Duration::MAX)));
        eventually(|| rig.ledger().collections > 220);
        rig.ledger().ended.push(block);
        assert_eq!(sleeper.join().unwrap().unwrap(), block);
    });
    // The pace reaches its slowest, a poll in two milliseconds, within about a hundred.
    assert!(started.elapsed() > Duration::from_millis(150));
}

#[test]
fn only_a_chunk_that_was_not_used_since_the_last_tick_is_idle() {
    let rig = Rig::new(99, &[1, 2, 3, 4, 10]);
    let tick = || {
        rig.release_idle();
        mem::take(&mut rig.ledger().released)
    };
    rig.ledger().busy.push(2);
    assert_eq!(tick(), [0; 0]);
    [10, 4].into_iter().for_each(|size| rig.give(rig.take(size)));
    assert_eq!(tick(), [3, 1]);
    let cached = rig.take(10);
    rig.ledger().cached.push(cached);
    assert_eq!([tick(), tick()], [[4], [10]]);
}

#[test]
fn idle_memory_goes_at_a_tick_and_not_when_the_helper_wakes_for_a_sleeper() {
    for (idle, released) in [(Duration::from_millis(1), 2), (Duration::from_secs(3600), 0)] {
        let rig = Rig::over(Layout::stepped(MIB), 64, Some(idle));
        rig.start(2 * MIB).unwrap();
        for _ in 0..3 {
            rig.lease(8, Wait::Within(Duration::MAX)).unwrap();
        }
        eventually(|| rig.ledger().released.iter().sum::<usize>() >= released);
        rig.stop_helper();
        assert_eq!(rig.ledger().released.iter().sum::<usize>(), released);
    }
}
