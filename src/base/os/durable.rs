//! Getting a new file onto the disk, and giving it a name only then.

use std::{fs::File, io, ops::Range, path::Path};

/// A file in `folder` that has no name, and so vanishes with the process unless [`link`] gives it one.
/// There is none if the system or the file system cannot do that.
pub(crate) fn create_unnamed(_folder: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::OpenOptionsExt;
        let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(_folder).ok()?;
        path_in_proc(&file).exists().then_some(file)
    }
    #[cfg(not(target_os = "linux"))]
    None
}

/// Names a file from [`create_unnamed`]. It fails with `AlreadyExists` if the name is taken.
pub(crate) fn link(_file: &File, _path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, linkat};
        Ok(linkat(CWD, path_in_proc(_file), CWD, _path, AtFlags::SYMLINK_FOLLOW)?)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

/// The file's path under `/proc`. Anyone may link that, whereas linking the descriptor itself takes
/// a privilege before Linux 6.10.
#[cfg(target_os = "linux")]
fn path_in_proc(file: &File) -> std::path::PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}

/// Starts writing these bytes to the disk, and does not wait. A later sync reports any failure.
pub(crate) fn start_write_back(_file: &File, _bytes: Range<u64>) {
    #[cfg(target_os = "linux")]
    {
        let (file, len) = (std::os::fd::AsRawFd::as_raw_fd(_file), _bytes.end - _bytes.start);
        // SAFETY: the descriptor is open, and the call touches none of this process's memory.
        unsafe {
            libc::sync_file_range(file, _bytes.start as _, len as _, libc::SYNC_FILE_RANGE_WRITE)
        };
    }
}

/// Waits until the names in a folder are on the disk, wherever that can be asked for.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    // Windows opens no folder in this way, and Unix none that may only be written. Some network file
    // systems have no sync for folders.
    File::open(folder).and_then(|folder| folder.sync_all()).or_else(|error| match error.kind() {
        PermissionDenied | InvalidInput | Unsupported => Ok(()),
        _ => Err(error),
    })
}

/// A name that processes share only if they see each other's file locks, even on a network file system
/// that keeps locks to each machine.
pub(crate) fn lock_domain() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let name = boot.or_else(|| sysinfo::System::host_name().ok()).unwrap_or_default();
    name.chars().filter(char::is_ascii_alphanumeric).take(64).collect()
}
