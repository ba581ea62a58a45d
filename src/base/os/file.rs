//! Positioned and unbuffered reads and writes.

#[cfg(windows)]
use std::os::windows::{fs::FileExt, io::AsRawHandle};
use std::{
    fs::{File, OpenOptions},
    io,
    path::Path,
};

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
    direct().read(true).open(path)
}

/// Creates or empties a file whose writes bypass the page cache, for [`Pool::download_file`].
///
/// All that [`open_direct`] says holds for this too.
///
/// [`Pool::download_file`]: crate::Pool::download_file
pub fn create_direct(path: impl AsRef<Path>) -> io::Result<File> {
    direct().read(true).write(true).create(true).truncate(true).open(path)
}

fn direct() -> OpenOptions {
    #[allow(unused_mut, reason = "only Linux has the flag")]
    let mut options = File::options();
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_DIRECT);
    options
}

/// Makes an open file like one from [`open_direct`]. Opening its path again could give another file.
#[cfg(feature = "safetensors")]
pub(crate) fn make_direct(_file: &File) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    control(_file, libc::F_SETFL, control(_file, libc::F_GETFL, 0)? | libc::O_DIRECT)?;
    Ok(())
}

/// Whether the descriptor of a newly opened file is below half of the process's limit. The system
/// hands out the lowest free descriptor, so keeping only such files leaves the other half free.
#[cfg(feature = "safetensors")]
pub(crate) fn leaves_descriptors_to_spare(_file: &File) -> bool {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` outlives the call, which only writes to it.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        (std::os::fd::AsRawFd::as_raw_fd(_file) as libc::rlim_t) < limit.rlim_cur / 2
    }
    #[cfg(not(unix))]
    true
}

/// One read at `offset`, which several threads may make on one file at once. The file's position stays.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    // Reads of one handle take turns, and move its position. Its owner may have forbidden a second.
    #[cfg(windows)]
    return super::windows::reopen_to_read(file)
        .and_then(|own| own.seek_read(buffer, offset))
        .or_else(|_| keeping_position(file, || file.seek_read(buffer, offset)));
}

/// One write at `offset`.
pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_at(file, bytes, offset);
    #[cfg(windows)]
    return keeping_position(file, || file.seek_write(bytes, offset));
}

/// A second handle would not do for writes, since a virus scanner reads the file whenever one closes.
#[cfg(windows)]
fn keeping_position(
    mut file: &File,
    call: impl FnOnce() -> io::Result<usize>,
) -> io::Result<usize> {
    use std::io::{Seek, SeekFrom};
    // Another thread may be using the same handle. Few handles share each of these.
    static TURNS: [parking_lot::Mutex<()>; 61] = [const { parking_lot::Mutex::new(()) }; _];
    let _turn = TURNS[file.as_raw_handle().addr() % TURNS.len()].lock();
    let (position, result) = (file.stream_position()?, call());
    file.seek(SeekFrom::Start(position)).and(result)
}

/// As [`write_at`], through the page cache even if the file is direct, so that any length works.
pub(crate) fn write_buffered_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(target_os = "linux")]
    {
        // The flag belongs to the open file, which another thread may be writing in the same way.
        static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let (turn, flags) = (TURN.lock(), control(file, libc::F_GETFL, 0)?);
        if flags & libc::O_DIRECT != 0 {
            control(file, libc::F_SETFL, flags & !libc::O_DIRECT)?;
            let written = write_at(file, bytes, offset);
            return control(file, libc::F_SETFL, flags).and(written);
        }
        drop(turn);
    }
    write_at(file, bytes, offset)
}

/// Whether every write goes to the end of the file, whatever offset it names.
pub(crate) fn appends(file: &File) -> io::Result<bool> {
    #[cfg(unix)]
    return Ok(control(file, libc::F_GETFL, 0)? & libc::O_APPEND != 0);
    #[cfg(windows)]
    {
        use windows_sys::Win32::Storage::FileSystem::{FILE_APPEND_DATA, FILE_WRITE_DATA};
        Ok(super::windows::access(file)? & (FILE_APPEND_DATA | FILE_WRITE_DATA) == FILE_APPEND_DATA)
    }
}

/// Reads or sets the flags of an open file.
#[cfg(unix)]
fn control(file: &File, command: libc::c_int, flags: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the descriptor is open, and both commands that this gets take an integer or nothing.
    match unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), command, flags) } {
        -1 => Err(io::Error::last_os_error()),
        flags => Ok(flags),
    }
}
