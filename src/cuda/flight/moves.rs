//! Turning ranges into the copy kernel's tables, and launching it on them.

use super::{Bounces, span::Span};
use crate::base::sizes::KIB;
use crate::cuda::{
    driver::{
        copy::Direction,
        kernel::{Move, Reach, WORDS_AT_ONCE},
    },
    order::Submission,
};

/// The most that one warp moves before it takes the next entry of the table.
const LONGEST_MOVE: usize = 32 * KIB;

/// A supplier of what the copy kernel needs: pinned tables, and buffers on the device.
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
        reach: Reach,
        len: usize,
        fill: &mut dyn FnMut(&mut [Move]) -> usize,
        submission: &'s Submission<'_>,
    ) -> Option<Box<dyn TableInUse + 's>>;

    fn bounces(&self) -> &Bounces;
}

/// A table that a queued kernel reads. Dropping it gives it back once that kernel has run. Keep it
/// until the call's other tables are leased, or each of those leases polls its event needlessly.
pub(crate) trait TableInUse {}

/// The ranges that are left to the kernel, cut short enough to give each warp its share.
pub(super) struct Moves<'a> {
    direction: Direction,
    reach: Reach,
    /// What to add to a range's `host` for the address at which the kernel finds that side.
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
    /// The moves of ranges of `bytes` in all. Over the link, those that do not suit the kernel are left out.
    pub(super) fn new(
        direction: Direction,
        reach: Reach,
        spans: &[Span],
        bytes: usize,
        host_to_device: u64,
    ) -> Moves<'_> {
        let share = (bytes / reach.shares()).next_power_of_two().min(LONGEST_MOVE);
        Moves { direction, reach, host_to_device, share, cuts: bytes / share, spans, done: 0 }
    }

    /// Queues the kernel as often as it takes, and says whether every move was queued.
    ///
    /// # Safety
    ///
    /// The ranges do not overlap where they are written, kernels can address both sides, and both
    /// stay valid and free of conflicting use until the stream has run them.
    pub(super) unsafe fn launch<'s>(
        mut self,
        tables: &dyn Tables,
        submission: &'s Submission<'_>,
        in_use: &mut Vec<Box<dyn TableInUse + 's>>,
    ) -> bool {
        while !self.spans.is_empty() {
            let (reach, len) = (self.reach, self.spans.len().saturating_add(self.cuts));
            // SAFETY: the moves are parts of the ranges, for which the caller answers.
            match unsafe { tables.launch(reach, len, &mut |table| self.fill(table), submission) } {
                Some(table) => in_use.push(table),
                None => return false,
            }
        }
        true
    }

    /// Writes the next moves, and returns their number.
    fn fill(&mut self, table: &mut [Move]) -> usize {
        let (mut written, mut spans, mut done) = (0, self.spans, self.done);
        while let [span, rest @ ..] = spans
            && let Some(entry) = table.get_mut(written)
        {
            let suits = self.reach == Reach::Device || span.suits_kernel(self.direction);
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
