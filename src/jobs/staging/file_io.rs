//! Reads and writes at an offset, with errors that name it.

#![forbid(unsafe_code)]

use std::{fs::File, io, path::Path};

use crate::base::{
    error::{Error, Result},
    os::{self, page_cache::PageCache},
};

/// A file, with its path if that is known, and a way into its cache if much of it will be read.
#[derive(Clone, Copy)]
pub(crate) struct Named<'a> {
    pub(crate) file: &'a File,
    pub(crate) path: Option<&'a Path>,
    pub(crate) cache: Option<&'a PageCache>,
}

impl<'a> From<&'a File> for Named<'a> {
    fn from(file: &'a File) -> Named<'a> {
        Named { file, path: None, cache: None }
    }
}

impl Named<'_> {
    pub(super) fn error(self, action: &'static str, offset: u64, cause: io::Error) -> Error {
        Error::File { action, path: self.path.map(Into::into), offset, cause }
    }

    pub(super) fn too_short(self, offset: u64, end: u64) -> Error {
        let message = format!("it ends there, but the range goes on to {end}");
        self.error("read", offset, io::Error::new(io::ErrorKind::UnexpectedEof, message))
    }

    /// Reads at least `needed` bytes from `start`, for a range that goes on to `end`.
    pub(super) fn read(self, start: u64, buffer: &mut [u8], needed: usize, end: u64) -> Result<()> {
        self.cache.inspect(|cache| cache.fetch(start, needed));
        let mut filled = 0;
        while filled < needed {
            let offset = start + filled as u64;
            match os::file::read_at(self.file, &mut buffer[filled..], offset) {
                Ok(0) => return Err(self.too_short(offset, end)),
                Ok(count) => filled += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.error("read", offset, cause)),
            }
        }
        Ok(())
    }

    /// Writes bytes that lie as far into their page as `start` does. Direct writes take only whole
    /// pages, so the odd bytes at either end go through the page cache. These are the system's pages, since
    /// writing one back from the cache would undo a direct write to another part of it.
    pub(super) fn write(self, start: u64, bytes: &[u8]) -> Result<()> {
        let page = os::memory::page_size();
        let (head, rest) = bytes.split_at((start.wrapping_neg() as usize % page).min(bytes.len()));
        let (pages, tail) = rest.split_at(rest.len() / page * page);
        self.write_all(start, head, os::file::write_buffered_at)?;
        self.write_all(start + head.len() as u64, pages, os::file::write_at)?;
        self.write_all(start + (bytes.len() - tail.len()) as u64, tail, os::file::write_buffered_at)
    }

    /// Writes bytes from anywhere in memory to a file that is not direct.
    #[cfg(feature = "safetensors")]
    pub(crate) fn write_plainly(self, start: u64, bytes: &[u8]) -> Result<()> {
        self.write_all(start, bytes, os::file::write_at)
    }

    fn write_all(
        self,
        mut offset: u64,
        mut bytes: &[u8],
        mut write: fn(&File, &[u8], u64) -> io::Result<usize>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            match write(self.file, bytes, offset) {
                Ok(0) => return Err(self.error("write", offset, io::ErrorKind::WriteZero.into())),
                Ok(count) => (offset, bytes) = (offset + count as u64, &bytes[count..]),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.error("write", offset, cause)),
            }
            // What a short write leaves is not whole pages, and the next must give the real cause.
            write = os::file::write_buffered_at;
        }
        Ok(())
    }
}
