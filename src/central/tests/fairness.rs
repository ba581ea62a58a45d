//! Who may pass the head, on a clock that the test moves.

use super::{super::fairness::Fairness, *};

const HEAD: u64 = 5;

/// A head of 64 MiB.
struct Line {
    fairness: Fairness,
    now: Instant,
}

impl Line {
    fn new() -> Line {
        let mut line = Line { fairness: Fairness::default(), now: Instant::now() };
        line.largest_to_pass(0, 0);
        line
    }

    /// Serves the queue `after` some milliseconds, with `spare` not taken.
    fn largest_to_pass(&mut self, after: u64, spare: usize) -> usize {
        self.now += Duration::from_millis(after);
        self.fairness.protect(HEAD, 64 * MIB, spare * MIB, self.now);
        (1..=ANY).take_while(|size| self.fairness.lets_pass(size * MIB)).count()
    }

    fn pass(&mut self, size: usize) -> Block {
        self.fairness.passed(block(size));
        block(size)
    }

    fn an_older_block_comes_back(&mut self) {
        self.fairness.came_back(block(100));
    }
}

const ANY: usize = 99;
const SMALL: usize = 8;

fn block(size: usize) -> Block {
    Block { addr: size << 32, id: 0, class: class(size) }
}

#[test]
fn only_later_requests_are_behind_the_head_and_only_while_it_is_blocked() {
    let Line { mut fairness, now } = Line::new();
    assert_eq!([4, 5, 6].map(|ticket| fairness.is_behind(ticket)), [false, false, true]);
    fairness.protect(7, MIB, 0, now);
    assert!(!fairness.is_behind(6) && !fairness.lets_pass(MIB));
    fairness.clear();
    assert!(!fairness.is_behind(8) && fairness.lets_pass(MIB));
}

#[test]
fn nothing_passes_once_only_what_has_passed_is_in_the_way() {
    let mut line = Line::new();
    let [two, three, five] = [2, 3, 5].map(|size| line.pass(size));
    line.fairness.came_back(five);
    assert_eq!(line.largest_to_pass(0, 59), SMALL, "no older block has come back");
    for (spare, largest) in [(58, SMALL), (59, 0)] {
        line.an_older_block_comes_back();
        assert_eq!(line.largest_to_pass(0, spare), largest);
    }
    for (block, largest) in [(two, 0), (three, SMALL)] {
        line.fairness.came_back(block);
        assert_eq!(line.largest_to_pass(0, 61), largest);
    }
}

#[test]
fn anything_passes_while_no_older_block_has_come_back_for_a_stall() {
    let mut line = Line::new();
    let passed = line.pass(1);
    for _ in 0..3 {
        assert_eq!(line.largest_to_pass(99, 0), SMALL);
        line.fairness.came_back(passed);
        line.pass(1);
        assert_eq!([1, 1000].map(|after| line.largest_to_pass(after, 0)), [ANY; 2]);
        line.an_older_block_comes_back();
        assert_eq!(line.largest_to_pass(0, 0), SMALL);
    }
}

#[test]
fn each_drain_that_stalls_doubles_the_next_wait() {
    let mut line = Line::new();
    for stall in [100, 200, 400] {
        let [first, slow] = [1, 2].map(|size| line.pass(size));
        line.an_older_block_comes_back();
        assert_eq!(line.largest_to_pass(0, 61), 0);
        line.fairness.came_back(first);
        assert_eq!([stall, stall - 1, 1].map(|after| line.largest_to_pass(after, 62)), [0, 0, ANY]);
        // From here on, it is one of the older blocks.
        line.fairness.came_back(slow);
        assert_eq!(line.largest_to_pass(0, 60), SMALL);
    }
}

#[test]
fn copies_that_passed_are_futile_for_the_head_unless_they_are_draining() {
    let mut line = Line::new();
    let [two, three, five, _] = [2, 3, 5, 7].map(|size| line.pass(size));
    [two, three, block(100)].into_iter().for_each(|block| line.fairness.was_dropped(block));
    assert_eq!([HEAD, HEAD + 1].map(|ticket| line.fairness.futile_for(ticket)), [5 * MIB, 0]);
    [two, five].into_iter().for_each(|block| line.fairness.came_back(block));
    assert_eq!(line.fairness.futile_for(HEAD), 3 * MIB);
    line.an_older_block_comes_back();
    assert_eq!(line.fairness.futile_for(HEAD), 0);
    assert_eq!((line.largest_to_pass(0, 60), line.fairness.futile_for(HEAD)), (0, 0));
}
