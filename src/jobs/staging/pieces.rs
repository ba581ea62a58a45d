//! Cutting ranges of files into pieces that fit a lease, and copying one piece.

use std::{ops::Range, ptr};

use super::file_io::Named;
use crate::base::error::Result;
use crate::cuda::{
    Direction,
    flight::{HostBuffer, Launch, Scatter},
};
use crate::heap::carve::PAGE;
use crate::pools::host::Lease;

/// Bytes of a file, and the address on the device of the first of them.
pub(super) struct Extent<'a> {
    pub(super) file: Named<'a>,
    pub(super) bytes: Range<u64>,
    pub(super) device: u64,
}

/// Bytes of a file that lie together in a lease, each as far into its page as it is in the file.
pub(super) struct Window<'a> {
    pub(super) file: Named<'a>,
    pub(super) bytes: Range<u64>,
    /// Where the first byte's page is in the lease.
    page_at: usize,
    /// Where the last extent in the window ends in the file.
    pub(super) extent_end: u64,
}

impl Window<'_> {
    pub(super) fn first_page(&self) -> u64 {
        self.bytes.start - self.bytes.start % PAGE as u64
    }

    /// Where this offset of the file is in the lease.
    pub(super) fn place(&self, offset: u64) -> usize {
        self.page_at + (offset - self.first_page()) as usize
    }

    /// The whole pages that it takes in the lease.
    pub(super) fn pages(&self) -> Range<usize> {
        self.page_at..self.place(self.bytes.end).next_multiple_of(PAGE)
    }

    /// Whether the extent starts in the window's pages, or straight after them.
    fn adjoins(&self, extent: &Extent<'_>) -> bool {
        let reach = self.bytes.start..=self.bytes.end.next_multiple_of(PAGE as u64);
        ptr::eq(self.file.file, extent.file.file) && reach.contains(&extent.bytes.start)
    }
}

#[derive(Default)]
pub(super) struct Piece<'a> {
    pub(super) windows: Vec<Window<'a>>,
    /// The bytes of the lease and the device address of each copy.
    copies: Vec<(Range<usize>, u64)>,
}

impl<'a> Piece<'a> {
    pub(super) fn len(&self) -> usize {
        self.copies.iter().map(|(host, _)| host.len()).sum()
    }

    /// Takes as much from the start of the extent as fits in a lease of `size` bytes.
    fn take_from(&mut self, extent: &mut Extent<'a>, size: usize) {
        let Extent { file, bytes: Range { start, end }, device } = *extent;
        if !self.windows.last().is_some_and(|last| last.adjoins(extent)) {
            let page_at = self.windows.last().map_or(0, |last| last.pages().end);
            if page_at == size {
                return;
            }
            self.windows.push(Window { file, bytes: start..start, page_at, extent_end: end });
        }
        let window = self.windows.last_mut().expect("there is one now");
        let at = window.place(start);
        let len = (end - start).min((size - at) as u64);
        if len > 0 {
            window.bytes.end = window.bytes.end.max(start + len);
            window.extent_end = window.extent_end.max(end);
            self.copies.push((at..at + len as usize, device));
            (extent.bytes.start, extent.device) = (start + len, device + len);
        }
    }

    /// # Safety
    ///
    /// The lease is as long as the piece was cut for. Each extent lies in a device buffer that is kept
    /// in order for this direction until the copy has ended, and no two overlap if they are written.
    pub(super) unsafe fn queue(
        &self,
        direction: Direction,
        launch: &mut Launch<'_, Lease<u8>>,
    ) -> Result<()> {
        let (lease, submission, queued) = launch.parts();
        let mut scatter = Scatter::new(direction, self.copies.len());
        for (host, device) in &self.copies {
            scatter.push(lease.extent().0 + host.start, *device, host.len(), false);
        }
        // A pool has tables only if kernels see its memory at the host's own addresses.
        let kernel = || Some((lease.tables()?, 0));
        // SAFETY: the copies were cut to lie within the lease, which the flight owns. The caller
        // answers for the device's side.
        unsafe { scatter.queue(kernel, |_| lease.is_managed(), submission, queued) }.map(drop)
    }
}

/// Cuts the extents into pieces for leases of `size` bytes, a whole number of pages. An extent is
/// asked for only when a piece has room for it.
pub(super) fn cut<'a>(
    mut extents: impl Iterator<Item = Result<Extent<'a>>>,
    size: usize,
) -> impl Iterator<Item = Result<Piece<'a>>> {
    let mut left_over = None;
    let mut next = move || {
        let mut piece = Piece::default();
        while let Some(mut extent) =
            left_over.take().map(Ok).or_else(|| extents.next()).transpose()?
        {
            if !extent.bytes.is_empty() {
                piece.take_from(&mut extent, size);
            }
            if !extent.bytes.is_empty() {
                left_over = Some(extent);
                break;
            }
        }
        Ok(Some(piece).filter(|piece| !piece.copies.is_empty()))
    };
    std::iter::from_fn(move || next().transpose())
}
