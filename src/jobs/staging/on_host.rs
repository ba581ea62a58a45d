//! Reading ranges of files into ordinary memory, on the crew's threads.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::file_io::Named;
use crate::base::{
    error::{Error, Result},
    os::{self, backoff::Backoff, crew},
    sizes::MIB,
};

/// Two huge pages, so that few are cleared by two threads at once.
const PIECE: usize = 4 * MIB;
/// Enough pieces to keep every thread busy, and few enough that an error soon stops the rest.
const MOST_WAITING: usize = 4 * crew::MOST_THREADS;

/// Reads each range into the start of its buffer. `progress` gets the length of each piece that is read.
pub(crate) fn read_each<'a, B: AsMut<[u8]> + 'a>(
    ranges: impl Iterator<Item = Result<(Named<'a>, Range<u64>, &'a mut B)>>,
    total: usize,
    mut progress: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let read = |(file, start, piece): &mut (Named<'a>, u64, &'a mut [u8])| {
        let len = piece.len();
        file.read(*start, piece, len, *start + len as u64).map(|()| len)
    };
    crew::with_crew(total / PIECE, read, |jobs| {
        let mut outstanding = 0;
        let mut collect = |jobs: &mut crew::Jobs<'_, _, Result<usize>>, added, most| {
            let backoff = Backoff::new();
            outstanding += added;
            while outstanding > most {
                if let Some((_, len)) = jobs.take_ended() {
                    outstanding -= 1;
                    progress(len?)?;
                } else if !jobs.help(usize::MAX) {
                    backoff.pause_for_result();
                }
            }
            Ok::<_, Error>(())
        };
        for range in ranges {
            let (file, bytes, buffer) = range?;
            let (buffer, len) = (buffer.as_mut(), (bytes.end - bytes.start) as usize);
            Error::check_len("buffer", buffer.len(), len)?;
            if len >= PIECE {
                os::memory::prefer_huge_pages(buffer.as_ptr().addr()..buffer.as_ptr().addr() + len);
            }
            for (start, piece) in bytes.step_by(PIECE).zip(buffer[..len].chunks_mut(PIECE)) {
                jobs.give((file, start, piece));
                collect(jobs, 1, MOST_WAITING)?;
            }
        }
        collect(jobs, 0, 0)
    })
}
