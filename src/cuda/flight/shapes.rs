//! Which elements a copy moves, and the checks that they exist.

use std::ops::{Bound, Range, RangeBounds};

use crate::base::error::{Error, Result};
use crate::cuda::driver::copy::Rows;

/// One of the ranges in a copy of many. All figures count elements.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// use pinpool::CopyRange;
///
/// // The first half of a lease goes to the keys, and the second half to the values.
/// let (mut keys, mut values) = (stream.alloc_zeros(1024)?, stream.alloc_zeros(1024)?);
/// let ranges = [
///     CopyRange { host: 0..64, buffer: 0, offset: 512 },
///     CopyRange { host: 64..128, buffer: 1, offset: 512 },
/// ];
/// pool.lease_zeroed::<u16>(128)?.upload_ranges(&ranges, [&mut keys, &mut values], &stream)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyRange {
    /// The elements of the host buffer.
    pub host: Range<usize>,
    /// Which of the device buffers, counted from 0.
    pub buffer: usize,
    /// Where the range starts in that device buffer.
    pub offset: usize,
}

/// A rectangle to copy between two row-major buffers. All figures count elements.
///
/// ```
/// // A 64 x 48 tile at (x 10, y 20) of a frame 1920 wide, to a tightly packed device buffer.
/// let tile = pinpool::Pitched::new(64, 48).host(20 * 1920 + 10, 1920);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pitched {
    width: usize,
    rows: usize,
    /// The offset and pitch on each side.
    host: (usize, usize),
    device: (usize, usize),
}

impl Pitched {
    /// `rows` rows of `width` elements, packed tightly from the start of both buffers.
    pub fn new(width: usize, rows: usize) -> Pitched {
        Pitched { width, rows, host: (0, width), device: (0, width) }
    }

    /// Where the first row starts in the host buffer, and how far apart the rows' starts are.
    #[must_use]
    pub fn host(self, offset: usize, pitch: usize) -> Pitched {
        Pitched { host: (offset, pitch), ..self }
    }

    /// Where the first row starts in the device buffer, and how far apart the rows' starts are.
    #[must_use]
    pub fn device(self, offset: usize, pitch: usize) -> Pitched {
        Pitched { device: (offset, pitch), ..self }
    }

    /// One row: `host` of the host buffer, and as much from `offset` of the device buffer.
    #[inline]
    pub(crate) fn row(host: Range<usize>, offset: usize) -> Pitched {
        Pitched::new(host.len(), 1).host(host.start, host.len()).device(offset, host.len())
    }

    /// Fails unless the rectangle lies within buffers of these lengths.
    #[inline]
    pub(super) fn check(&self, host_len: usize, device_len: usize) -> Result<()> {
        let sides =
            [("host buffer", self.host, host_len), ("device buffer", self.device, device_len)];
        for (side, (offset, pitch), len) in sides {
            if pitch < self.width {
                return Err(Error::invalid(format!(
                    "the {side}'s pitch of {pitch} is less than the width of {}, so rows overlap",
                    self.width
                )));
            }
            let extent = self.rows.checked_sub(1).map_or(0, |before_last| {
                before_last.saturating_mul(pitch).saturating_add(self.width)
            });
            Error::check_len(side, len, offset.saturating_add(extent))?;
        }
        Ok(())
    }

    /// The rectangle in bytes, for buffers that it was [checked](Self::check) against.
    #[inline]
    pub(super) fn at<T>(&self, host: usize, device: u64) -> Rows {
        let size = size_of::<T>();
        // The check does not bound unused values: a single row's pitch, or the width if there are no rows.
        Rows {
            host: host + self.host.0 * size,
            host_pitch: self.host.1.saturating_mul(size),
            device: device + (self.device.0 * size) as u64,
            device_pitch: self.device.1.saturating_mul(size),
            width: self.width.saturating_mul(size),
            rows: self.rows,
            managed: false,
        }
    }
}

/// The elements that `bounds` names in a buffer of `len`.
#[inline]
pub(crate) fn resolve(bounds: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        return Ok(start..end);
    }
    Err(Error::invalid(format!("the range {start}..{end} is not within the {len} elements")))
}
