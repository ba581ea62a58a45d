//! Many ranges in one direction, and the choice of their route.
//!
//! - The copy engine takes no multiprocessor, but each range costs it a driver call of about 2.5 us.
//! - Ranges that lie together on the host cross the link as one copy, to or from a [`Bounces`] buffer,
//!   and the copy kernel scatters or gathers them on the device.
//! - The kernel can also reach over the link, for any ranges, but that slows other kernels down.
//!
//! The sizes below are where the routes met on an H100.
//!
//! [`Bounces`]: super::Bounces

use super::{TableInUse, Tables, bounce::BUFFER, moves::Moves, span::Span};
use crate::base::{
    error::Result,
    sizes::{KIB, MIB},
};
use crate::cuda::{
    driver::{
        copy::{self, Direction, Rows},
        kernel::Reach,
    },
    order::Submission,
};

/// The kernel takes as long to start as four to eight copies do, so it needs this many to be sure to win.
const FEWEST_FOR_KERNEL: usize = 12;
/// Fewer ranges than this are prepared in less time than a launch takes.
const FEWEST_FOR_HEAD_START: usize = 1024;
/// Up to this many bytes, a second step on the device costs more than the kernel takes over the link.
const MOST_OVER_LINK: usize = MIB;
/// The engine falls well behind the kernel on copies that are shorter than this, on average.
const SHORTEST_RUN: usize = 512 * KIB;
/// A run keeps its address in a buffer, modulo this, so that ranges move in words as wide as before.
const ALIGN: usize = 256;

/// Divides `items`, each of which makes `ranges_each` ranges, into those to queue first and the rest.
///
/// Checking ranges and making their table can take half as long as moving them. So where that
/// is worth a second launch, the link starts on the first third while the rest are prepared.
pub(crate) fn head_start<T>(items: &[T], ranges_each: usize) -> impl Iterator<Item = &[T]> {
    let is_worth_it = items.len().saturating_mul(ranges_each) >= FEWEST_FOR_HEAD_START;
    let (head, rest) = items.split_at(if is_worth_it { items.len() / 3 } else { 0 });
    [head, rest].into_iter().filter(|part| !part.is_empty())
}

pub(crate) struct Scatter {
    direction: Direction,
    spans: Vec<Span>,
    /// The length of all the ranges together.
    bytes: usize,
    runs: usize,
    /// Where on the host a range would go on from the last one.
    run_end: Option<usize>,
}

impl Scatter {
    pub(crate) fn new(direction: Direction, capacity: usize) -> Scatter {
        Scatter { direction, spans: Vec::with_capacity(capacity), bytes: 0, runs: 0, run_end: None }
    }

    /// Notes that the next range may be in another allocation of the host's.
    pub(crate) fn end_run(&mut self) {
        self.run_end = None;
    }

    /// Adds a range. If it is in the `same_buffers` as the one before, and continues it on both
    /// sides, the two become one. The engine cannot cross from one allocation into the next.
    #[inline]
    pub(crate) fn push(&mut self, host: usize, device: u64, bytes: usize, same_buffers: bool) {
        self.bytes = self.bytes.saturating_add(bytes);
        let starts_run = self.run_end.replace(host + bytes) != Some(host);
        self.runs += usize::from(starts_run);
        match self.spans.last_mut() {
            Some(last)
                if same_buffers && !starts_run && last.device + last.bytes as u64 == device =>
            {
                last.bytes += bytes;
            }
            _ => self.spans.push(Span { host, device, bytes, starts_run }),
        }
    }

    /// Whether two ranges write the same byte. Only the engine then lets the later one win.
    pub(crate) fn overlaps(&self) -> bool {
        let written = self.spans.iter().filter(|span| span.bytes > 0).map(|span| {
            let start =
                if self.direction == Direction::Up { span.device } else { span.host as u64 };
            (start, start + span.bytes as u64)
        });
        let sorted = |mut addresses: Vec<u64>| {
            addresses.sort_unstable();
            addresses
        };
        let starts = sorted(written.clone().map(|(start, _)| start).collect());
        let longest = self.spans.iter().map(|span| span.bytes as u64).max().unwrap_or(0);
        // Ranges of one length, as pages are, need no second sort.
        if starts.array_windows().all(|[first, second]| second - first >= longest) {
            return false;
        }
        let ends = sorted(written.map(|(_, end)| end).collect());
        ends.iter().zip(&starts[1..]).any(|(end, next_start)| end > next_start)
    }

    /// Queues every range, and sets `queued` once any is. `kernel` is asked only if the kernel would
    /// help. It gives the tables, and what to add to a host address for the device to use it.
    ///
    /// # Safety
    ///
    /// Both sides of every range stay valid, and free of conflicting use, until the stream has run
    /// them. If `kernel` gives tables, the ranges do not overlap, and kernels can address them.
    pub(crate) unsafe fn queue<'t, 's>(
        &self,
        kernel: impl FnOnce() -> Option<(&'t dyn Tables, u64)>,
        is_managed: impl Fn(usize) -> bool,
        submission: &'s Submission<'_>,
        queued: &mut bool,
    ) -> Result<Vec<Box<dyn TableInUse + 's>>> {
        let (direction, mut in_use) = (self.direction, Vec::new());
        let suited =
            self.spans.iter().filter(|span| span.bytes > 0 && span.suits_kernel(direction));
        let suits_link = suited.take(FEWEST_FOR_KERNEL).count() == FEWEST_FOR_KERNEL;
        let (suits_buffer, mut by_kernel) = (self.suits_buffer(), false);
        // Where a route fails half way, the engine moves some bytes a second time, which does no harm.
        if let Some((tables, host_to_device)) = (suits_link || suits_buffer).then(kernel).flatten()
        {
            if let Some(buffer) = suits_buffer.then(|| tables.bounces().take(submission)).flatten()
            {
                *queued = true;
                // SAFETY: the caller answers for the ranges, and the buffer is this stream's to use.
                if unsafe { self.queue_through(buffer.address(), tables, submission, &mut in_use)? }
                {
                    return Ok(in_use);
                }
            } else if suits_link {
                let moves = Moves::new(
                    direction,
                    Reach::Link(direction),
                    &self.spans,
                    self.bytes,
                    host_to_device,
                );
                // SAFETY: the caller answers for the ranges.
                by_kernel = unsafe { moves.launch(tables, submission, &mut in_use) };
                *queued |= !in_use.is_empty();
            }
        }
        for span in self.spans.iter().filter(|span| !(by_kernel && span.suits_kernel(direction))) {
            let managed = is_managed(span.host);
            let rows = Rows { managed, ..Rows::one(span.host, span.device, span.bytes) };
            // SAFETY: the caller keeps both sides until the stream has run the copy.
            unsafe { copy::transfer(direction, rows, submission.stream, &submission.scope)? };
            *queued = true;
        }
        Ok(in_use)
    }

    /// Whether the ranges make long runs on the host, and are too short to be copies of their own.
    fn suits_buffer(&self) -> bool {
        self.spans.len() >= FEWEST_FOR_KERNEL
            && self.bytes > MOST_OVER_LINK
            && (self.bytes / self.spans.len()..self.bytes / self.runs + 1).contains(&SHORTEST_RUN)
            && self.spans.len() > self.runs
    }

    /// Queues every range by way of a buffer on the device, and says whether it could.
    ///
    /// # Safety
    ///
    /// As for [`Self::queue`], with tables. The stream may use [`BUFFER`] bytes at `buffer`.
    unsafe fn queue_through<'s>(
        &self,
        buffer: u64,
        tables: &dyn Tables,
        submission: &'s Submission<'_>,
        in_use: &mut Vec<Box<dyn TableInUse + 's>>,
    ) -> Result<bool> {
        let (direction, mut left) = (self.direction, (&self.spans[..], 0));
        while !left.0.is_empty() {
            let Turn { runs, spans, bytes } = Turn::take(&mut left, BUFFER);
            let cross_link = || {
                runs.iter().try_for_each(|run| {
                    let rows = Rows::one(run.host, buffer + run.device, run.bytes);
                    // SAFETY: a run is made of whole ranges in one allocation, and fits the buffer.
                    unsafe { copy::transfer(direction, rows, submission.stream, &submission.scope) }
                })
            };
            if direction == Direction::Up {
                cross_link()?;
            }
            let moves = Moves::new(direction, Reach::Device, &spans, bytes, buffer);
            // SAFETY: each range has bytes of the buffer to itself, and the caller answers for the rest.
            if !unsafe { moves.launch(tables, submission, in_use) } {
                return Ok(false);
            }
            if direction == Direction::Down {
                cross_link()?;
            }
        }
        Ok(true)
    }
}

/// One bufferful of ranges.
struct Turn {
    /// The copies over the link, whose `device` is an offset in the buffer.
    runs: Vec<Span>,
    /// The ranges, whose `host` is an offset in the buffer.
    spans: Vec<Span>,
    bytes: usize,
}

impl Turn {
    /// Takes all that fits `room` from the ranges that are `left`, of whose first some bytes may be done.
    fn take(left: &mut (&[Span], usize), room: usize) -> Turn {
        let (mut runs, mut spans, mut at) =
            (Vec::<Span>::new(), Vec::with_capacity(left.0.len().min(room / KIB)), 0);
        while let &mut ([span, rest @ ..], done) = left {
            let host = span.host + done;
            if span.starts_run || runs.is_empty() {
                at += host.wrapping_sub(at) % ALIGN;
                if at >= room {
                    break;
                }
                runs.push(Span { host, device: at as u64, bytes: 0, starts_run: true });
            }
            let bytes = (span.bytes - done).min(room - at);
            runs.last_mut().expect("there is one now").bytes += bytes;
            spans.push(Span { host: at, device: span.device + done as u64, bytes, ..*span });
            at += bytes;
            if done + bytes < span.bytes {
                left.1 += bytes;
                break;
            }
            *left = (rest, 0);
        }
        runs.retain(|run| run.bytes > 0);
        Turn { runs, spans, bytes: at.min(room) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_found_exactly_and_only_on_the_side_that_is_written() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let ranges =
                Vec::from_iter((0..rng.usize(..6)).map(|_| (rng.usize(..40), rng.usize(..8))));
            let mut writes = [0; 48];
            ranges.iter().flat_map(|&(at, len)| at..at + len).for_each(|byte| writes[byte] += 1);
            let (mut up, mut down) =
                (Scatter::new(Direction::Up, 0), Scatter::new(Direction::Down, 0));
            for &(at, len) in &ranges {
                up.push(0, at as u64, len, false);
                down.push(at, 0, len, false);
            }
            let expected = writes.iter().any(|&count| count > 1);
            assert_eq!([up.overlaps(), down.overlaps()], [expected; 2], "{ranges:?}");
        }
    }

    #[test]
    fn turns_carry_every_byte_once_and_no_copy_crosses_the_end_of_a_run() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..if cfg!(miri) { 3 } else { 300 } {
            let (mut scatter, mut host, mut expected, mut ends) =
                (Scatter::new(Direction::Up, 0), 0, vec![], vec![]);
            for range in 0..rng.u64(1..20) {
                match rng.u8(..6) {
                    0 => host += rng.usize(1..300),
                    1 => (scatter.end_run(), ends.push(host)).0,
                    _ => {}
                }
                let bytes = rng.usize(..700);
                scatter.push(host, range << 20, bytes, false);
                expected.extend((host..host + bytes).zip(range << 20..));
                host += bytes;
            }
            let (mut left, mut moved) = ((&scatter.spans[..], 0), vec![]);
            while !left.0.is_empty() {
                let (turn, mut buffer) = (Turn::take(&mut left, 512), [usize::MAX; 512]);
                for Span { host, device, bytes, .. } in turn.runs {
                    assert!(!ends.iter().any(|end| (host + 1..host + bytes).contains(end)));
                    assert_eq!(host % ALIGN, device as usize % ALIGN);
                    (0..bytes).for_each(|byte| buffer[device as usize + byte] = host + byte);
                }
                for span in turn.spans {
                    moved.extend(
                        buffer[span.host..][..span.bytes].iter().copied().zip(span.device..),
                    );
                }
            }
            assert_eq!(moved, expected);
        }
    }

    #[test]
    fn ranges_merge_only_if_they_continue_on_both_sides_of_the_same_buffers() {
        let mut scatter = Scatter::new(Direction::Up, 0);
        let ranges =
            [(0, 100, true), (4, 104, true), (8, 108, false), (12, 200, true), (20, 204, true)];
        ranges.into_iter().for_each(|(host, device, same)| scatter.push(host, device, 4, same));
        assert!(scatter.spans.iter().map(|span| span.bytes).eq([8, 4, 4, 4]));
    }
}
