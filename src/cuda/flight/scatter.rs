//! Many ranges in one direction, and the choice between the copy engine and the copy kernel.
//!
//! The engine takes no multiprocessor, but each range costs it a driver call of about 2.5 us. The
//! kernel moves any number for one call. The sizes below are where the two met on an H100.

use crate::base::{error::Result, sizes::KIB};
use crate::cuda::{
    driver::{
        copy::{self, Direction, Rows},
        kernel::{Move, WARPS, WORDS_AT_ONCE},
    },
    order::Submission,
};

/// The kernel takes as long to start as four to eight copies do, so it needs this many to be sure to win.
const FEWEST_FOR_KERNEL: usize = 12;
/// Fewer ranges than this are prepared in less time than a launch takes.
const FEWEST_FOR_HEAD_START: usize = 1024;
/// The most that one warp moves before it takes the next entry of the table.
const LONGEST_MOVE: usize = 32 * KIB;

/// Divides `items`, each of which makes `ranges_each` ranges, into those to queue first and the rest.
///
/// Making a table takes about a fifth as long as moving its ranges, if they are 4 KiB. So where that
/// is worth a second launch, the link starts on the first fifth while the rest are prepared.
pub(crate) fn head_start<T>(items: &[T], ranges_each: usize) -> impl Iterator<Item = &[T]> {
    let is_worth_it = items.len().saturating_mul(ranges_each) >= FEWEST_FOR_HEAD_START;
    let (head, rest) = items.split_at(if is_worth_it { items.len() / 5 } else { 0 });
    [head, rest].into_iter().filter(|part| !part.is_empty())
}

/// A supplier of pinned tables for the copy kernel.
pub(crate) trait Tables {
    /// Has `fill` write a table of at most `len` moves and say how many it wrote, and queues the
    /// kernel on those. It returns `None` if nothing was queued.
    ///
    /// # Safety
    ///
    /// No two moves write the same byte. All that they name stays valid, and free of conflicting
    /// use, until the submission's stream has run them.
    unsafe fn launch<'s>(
        &self,
        direction: Direction,
        len: usize,
        fill: &mut dyn FnMut(&mut [Move]) -> usize,
        submission: &'s Submission<'_>,
    ) -> Option<Box<dyn TableInUse + 's>>;
}

/// A table that a queued kernel reads. Dropping it gives it back once that kernel has run. Keep it
/// until the call's other tables are leased, or each of those leases polls its event needlessly.
pub(crate) trait TableInUse {}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Span {
    host: usize,
    device: u64,
    bytes: usize,
}

impl Span {
    /// The widest word that the kernel can move it in.
    #[inline]
    fn word(self) -> usize {
        match (self.host | self.device as usize | self.bytes).trailing_zeros() {
            4.. => 16,
            2.. => 4,
            _ => 1,
        }
    }

    /// Whether the kernel moves it faster than a copy of its own would.
    #[inline]
    fn suits_kernel(self, direction: Direction) -> bool {
        let longest = match self.word() {
            16 if direction == Direction::Up => 512 * KIB,
            16 => 256 * KIB,
            4 => 64 * KIB,
            _ => 8 * KIB,
        };
        self.bytes <= longest
    }
}

pub(crate) struct Scatter {
    direction: Direction,
    spans: Vec<Span>,
    /// The length of all the ranges together.
    bytes: usize,
}

impl Scatter {
    pub(crate) fn new(direction: Direction, capacity: usize) -> Scatter {
        Scatter { direction, spans: Vec::with_capacity(capacity), bytes: 0 }
    }

    /// Adds a range. If it is in the `same_buffers` as the one before, and continues it on both
    /// sides, the two become one. The engine cannot cross from one allocation into the next.
    #[inline]
    pub(crate) fn push(&mut self, host: usize, device: u64, bytes: usize, same_buffers: bool) {
        self.bytes = self.bytes.saturating_add(bytes);
        match self.spans.last_mut() {
            Some(last)
                if same_buffers
                    && (last.host + last.bytes, last.device + last.bytes as u64)
                        == (host, device) =>
            {
                last.bytes += bytes;
            }
            _ => self.spans.push(Span { host, device, bytes }),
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
        let mut in_use = Vec::new();
        let suited =
            self.spans.iter().filter(|span| span.bytes > 0 && span.suits_kernel(self.direction));
        let is_worth_it = suited.take(FEWEST_FOR_KERNEL).count() == FEWEST_FOR_KERNEL;
        let by_kernel =
            is_worth_it.then(kernel).flatten().is_some_and(|(tables, host_to_device)| {
                let mut moves = Moves::new(self, host_to_device);
                while let len @ 1.. = moves.likely_len() {
                    let mut fill = |table: &mut [Move]| moves.fill(table);
                    // SAFETY: the moves are parts of ranges that do not overlap, and that the caller keeps.
                    let table =
                        unsafe { tables.launch(self.direction, len, &mut fill, submission) };
                    // The engine then moves some bytes a second time, which does no harm.
                    let Some(table) = table else { return false };
                    in_use.push(table);
                    *queued = true;
                }
                true
            });
        for span in
            self.spans.iter().filter(|span| !(by_kernel && span.suits_kernel(self.direction)))
        {
            let managed = is_managed(span.host);
            let rows = Rows { managed, ..Rows::one(span.host, span.device, span.bytes) };
            // SAFETY: the caller keeps both sides until the stream has run the copy.
            unsafe { copy::transfer(self.direction, rows, submission.stream, &submission.scope)? };
            *queued = true;
        }
        Ok(in_use)
    }
}

/// The ranges that suit the kernel, cut short enough to give each warp two or more.
struct Moves<'a> {
    direction: Direction,
    host_to_device: u64,
    /// The bytes of one move, unless a warp can load more at once.
    share: usize,
    /// How many more moves than ranges there are likely to be.
    cuts: usize,
    /// The ranges that are left, and how many bytes of the first are in a table already.
    spans: &'a [Span],
    done: usize,
}

impl Moves<'_> {
    fn new(scatter: &Scatter, host_to_device: u64) -> Moves<'_> {
        let Scatter { direction, ref spans, bytes } = *scatter;
        let share = (bytes / (2 * WARPS)).next_power_of_two().min(LONGEST_MOVE);
        Moves { direction, host_to_device, share, cuts: bytes / share, spans, done: 0 }
    }

    fn likely_len(&self) -> usize {
        if self.spans.is_empty() { 0 } else { self.spans.len().saturating_add(self.cuts) }
    }

    /// Writes the next moves, and returns their number.
    fn fill(&mut self, table: &mut [Move]) -> usize {
        let (mut written, mut spans, mut done) = (0, self.spans, self.done);
        while let [span, rest @ ..] = spans
            && let Some(entry) = table.get_mut(written)
        {
            let suits = span.suits_kernel(self.direction);
            let bytes = self.share.max(WORDS_AT_ONCE * span.word()).min(span.bytes - done);
            let host = ((span.host + done) as u64).wrapping_add(self.host_to_device);
            let device = span.device + done as u64;
            *entry = match self.direction {
                Direction::Up => Move::new(device, host, bytes as u32),
                Direction::Down => Move::new(host, device, bytes as u32),
            };
            written += usize::from(suits && bytes > 0);
            done += bytes;
            if done == span.bytes || !suits {
                (spans, done) = (rest, 0);
            }
        }
        (self.spans, self.done) = (spans, done);
        written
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
    fn ranges_merge_only_if_they_continue_on_both_sides_of_the_same_buffers() {
        let mut scatter = Scatter::new(Direction::Up, 0);
        let ranges =
            [(0, 100, true), (4, 104, true), (8, 108, false), (12, 200, true), (20, 204, true)];
        ranges.into_iter().for_each(|(host, device, same)| scatter.push(host, device, 4, same));
        assert!(scatter.spans.iter().map(|span| span.bytes).eq([8, 4, 4, 4]));
    }
}
