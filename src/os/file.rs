//! Positioned and unbuffered reads.

use std::{fs::File, io, path::Path};

/// Opens a file so that reads bypass the page cache, for [`Pool::upload_file`].
///
/// This is `O_DIRECT`. It suits a file that is read once and is not cached yet. On systems other
/// than Linux the file is opened in the ordinary way.
///
/// # Errors
///
/// As [`File::open`]. A file system without direct reads gives `InvalidInput`.
///
/// [`Pool::upload_file`]: crate::Pool::upload_file
pub fn open_direct(path: impl AsRef<Path>) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_DIRECT);
    options.read(true).open(path)
}

/// One read at `offset`, which several threads may make on one file at once.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}
