//! Positioned and unbuffered reads.

use std::{fs::File, io, path::Path};

/// Opens a file so that reads bypass the page cache, for [`Pool::upload_file`].
///
/// This is `O_DIRECT`. It suits a file that is read once and is not cached yet. On systems other
/// than Linux the file is opened in the ordinary way.
///
/// The source of NVIDIA's drivers up to 535 marks pinned memory in a way that makes the kernel
/// refuse direct reads into it. There, expect `upload_file` to fail with
/// [`Error::File`](crate::Error::File) and "Bad address" (`EFAULT`). Open the file in the ordinary
/// way, or use [`Source::HugePages`](crate::Source::HugePages), which the driver does not map.
/// Direct reads have been tried only on driver 580, where they work with every source.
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
