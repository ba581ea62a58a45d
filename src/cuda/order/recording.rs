//! Putting work into a graph that this thread is capturing.

use std::{ops::Deref, sync::Arc};

use cudarc::driver::CudaStream;

use crate::base::error::{Error, Result};
use crate::cuda::driver::{
    self, Scope,
    copy::{self, Direction, Rows},
    graph::{CaptureState, StreamCapture},
    stream,
};

/// A capture whose work is checked to go into its own graph, rather than run or go into another.
///
/// Its `unsafe` methods have one contract: the ranges stay valid, and free of conflicting use, whenever
/// the graph runs.
pub(crate) struct Recording<'a>(StreamCapture<'a>);

impl<'a> Recording<'a> {
    pub(crate) fn begin(stream: &'a Arc<CudaStream>) -> Result<Recording<'a>> {
        if stream::is_default(stream) && !stream::is_per_thread(stream) {
            let reason = "the legacy default stream cannot be captured; use one from `new_stream`";
            return Err(Error::unsupported(reason));
        }
        Ok(Recording(StreamCapture::begin(stream)?))
    }

    pub(crate) unsafe fn transfer(&self, direction: Direction, rows: Rows) -> Result<()> {
        // SAFETY: the copy only goes into the graph, for which the caller keeps both sides.
        Ok(unsafe { copy::transfer(direction, rows, self.stream.into(), &self.enter()?) }?)
    }

    pub(crate) unsafe fn fill(&self, address: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the fill only goes into the graph, for which the caller keeps the range.
        Ok(unsafe { copy::fill(address, byte, bytes, self.stream.into(), &self.enter()?) }?)
    }

    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the copy only goes into the graph, for which the caller keeps both ranges.
        Ok(unsafe { copy::on_device(to, from, bytes, self.stream.into(), &self.enter()?) }?)
    }

    pub(crate) fn check_not_taken(&self) -> Result<()> {
        driver::check_process()?;
        match self.state()? {
            CaptureState::Recording | CaptureState::Ruined => Ok(()),
            CaptureState::Taken => Err(Error::invalid(
                "other code has ended this capture, so its buffers leak; end it with `finish`",
            )),
        }
    }

    fn enter(&self) -> Result<Scope<'a>> {
        self.check_not_taken()?;
        Ok(Scope::enter(self.0.stream.context())?)
    }
}

impl<'a> Deref for Recording<'a> {
    type Target = StreamCapture<'a>;

    fn deref(&self) -> &StreamCapture<'a> {
        &self.0
    }
}
