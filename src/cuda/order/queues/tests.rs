//! Made-up marks, which count the questions about them.

use std::cell::Cell;

use super::*;
use crate::cuda::driver::Fault;

const FAULT: Fault = Fault { call: "cuEventQuery", code: 700 };

struct Mark<'a> {
    position: Position,
    answer: Result<bool, Fault>,
    asked: &'a Cell<usize>,
}

impl Probe for Mark<'_> {
    type Unknown = Fault;

    fn position(&self) -> Position {
        self.position
    }

    fn probe(&self) -> Result<bool, Fault> {
        self.asked.set(self.asked.get() + 1);
        self.answer
    }
}

fn position(key: u64, began: u64, ended: u64) -> Position {
    Position { stream: StreamId { key, exact: true }, began, ended }
}

/// One stream's marks, pushed last first: `+` is reached, `-` is not, and `!` fails. `?` is not
/// reached either, and was recorded at the same time as the next.
fn queued<'a>(marks: &str, asked: &'a Cell<usize>) -> Queues<Mark<'a>> {
    let mut queues = Queues { audited: Instant::now() + 1000 * AUDIT, ..Queues::default() };
    for (index, mark) in marks.char_indices().rev() {
        let (ended, raced) = (index as u64, marks[..index].ends_with('?'));
        let answer = if mark == '!' { Err(FAULT) } else { Ok(mark == '+') };
        queues.push(Mark { position: position(1, ended - u64::from(raced), ended), answer, asked });
    }
    queues
}

/// What was taken out, in order and in the same signs.
fn take_ended(queues: &mut Queues<Mark<'_>>, exact: bool) -> String {
    let mut ended = String::new();
    queues.take_ended(exact, |_, result| ended.push(if result.is_ok() { '+' } else { '!' }));
    ended
}

/// How many marks a sweep takes out, and how many questions it asks.
fn cost(reached: usize, pending: usize, exact: bool) -> (usize, usize) {
    let asked = Cell::new(0);
    let mut queues = queued(&("+".repeat(reached) + &"-".repeat(pending)), &asked);
    (take_ended(&mut queues, exact).len(), asked.get())
}

#[test]
fn a_mark_precedes_only_those_recorded_after_it_on_the_same_stream() {
    let mark = position(1, 4, 5);
    let others = [position(1, 6, 9), position(1, 5, 9), position(1, 0, 1), position(2, 6, 9)];
    assert_eq!(others.map(|other| mark.precedes(other)), [true, false, false, false]);
}

#[test]
fn an_exact_sweep_finds_every_mark_that_was_reached_in_a_few_questions() {
    for reached in 0..=64 {
        let (found, asked) = cost(reached, 64 - reached, true);
        assert!(found == reached && asked <= 2 + 6, "{reached}: {found} in {asked}");
    }
    assert_eq!([cost(64, 0, true), cost(0, 64, true), cost(0, 1, true)], [(64, 1), (0, 2), (0, 1)]);
}

#[test]
fn a_loose_sweep_settles_for_the_first_answer_that_frees_more_than_one() {
    assert_eq!([cost(64, 0, false), cost(60, 4, false)], [(56, 1); 2]);
    assert_eq!(cost(40, 24, false), (29, 3));
}

#[test]
fn a_mark_that_fails_vouches_for_no_other() {
    let asked = Cell::new(0);
    let mut queues = queued("+--!", &asked);
    assert_eq!(take_ended(&mut queues, true), "+!");
    let left = queues.by_stream.values().flatten().map(|mark| mark.position.ended);
    assert!(left.eq([1, 2]));
    assert_eq!(take_ended(&mut queued("!!!--", &asked), true), "!!!");
}

#[test]
fn a_mark_recorded_at_the_same_time_as_a_reached_one_is_asked_about_by_itself() {
    let asked = Cell::new(0);
    let mut queues = queued("+?+", &asked);
    assert_eq!(
        (take_ended(&mut queues, true).as_str(), asked.get(), queues.streams()),
        ("++", 2, 1)
    );
}

#[test]
fn an_audit_finds_a_mark_that_its_place_in_the_queue_hides() {
    let asked = Cell::new(0);
    let mut queues = queued("-+-", &asked);
    assert_eq!(take_ended(&mut queues, true), "");
    let long_ago = Instant::now() - AUDIT;
    queues.audited = long_ago;
    assert_eq!([false, true].map(|exact| take_ended(&mut queues, exact)), ["", "+"]);
    assert!(queues.audited > long_ago);
}

#[test]
fn a_stream_is_forgotten_with_its_last_mark() {
    let asked = Cell::new(0);
    let mut queues = queued("++", &asked);
    queues.push(Mark { position: position(2, 7, 7), answer: Ok(false), asked: &asked });
    assert_eq!(
        (queues.streams(), take_ended(&mut queues, true).len(), queues.streams()),
        (2, 2, 1)
    );
}
