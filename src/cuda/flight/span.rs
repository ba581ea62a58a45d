//! One range of a scattered copy, and how well the copy kernel can move it.

use crate::base::sizes::KIB;
use crate::cuda::driver::copy::Direction;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub(super) host: usize,
    pub(super) device: u64,
    pub(super) bytes: usize,
    /// Whether it does not go on from the one before, in one allocation of the host's.
    pub(super) starts_run: bool,
}

impl Span {
    /// The widest word that the kernel can move it in.
    #[inline]
    pub(super) fn word(self) -> usize {
        match (self.host | self.device as usize | self.bytes).trailing_zeros() {
            4.. => 16,
            2.. => 4,
            _ => 1,
        }
    }

    /// Whether the kernel moves it over the link faster than a copy of its own would.
    #[inline]
    pub(super) fn suits_kernel(self, direction: Direction) -> bool {
        let longest = match self.word() {
            16 if direction == Direction::Up => 512 * KIB,
            16 => 256 * KIB,
            4 => 64 * KIB,
            _ => 8 * KIB,
        };
        self.bytes <= longest
    }
}
