//! Getting a new file onto the disk, and giving it a name only then.

use std::{
    fs::{self, File, TryLockError},
    io,
    ops::Range,
    path::Path,
};

/// A file in `folder` that has no name, and so vanishes with the process unless [`link`] gives it one.
/// It fails if the system or the file system cannot do that.
pub(crate) fn create_unnamed(_folder: &Path) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::OpenOptionsExt;
        let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(_folder)?;
        path_in_proc(&file).metadata().map(|_| file)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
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

/// Swaps two names in one step. It fails if either is missing, or if the file system cannot do that.
pub(crate) fn exchange(_first: &Path, _second: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        Ok(renameat_with(CWD, _first, CWD, _second, RenameFlags::EXCHANGE)?)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

/// Renames `new` over `path`.
#[cfg(unix)]
pub(crate) fn replace<T>(new: &Path, path: &Path, _discard: T) -> io::Result<()> {
    fs::rename(new, path)
}

/// Renames `new` over `path`, in one step where Windows allows that.
///
/// NTFS does so even for an open file, but not for a read-only one, nor always for a mapped one. Such a
/// file can still be moved aside, and is given to `discard` once the new one is in place. One that its user
/// has not shared for deletion cannot, so this waits for the likes of a virus scanner to let go.
#[cfg(windows)]
pub(crate) fn replace(new: &Path, path: &Path, discard: impl Fn(&Path)) -> io::Result<()> {
    use std::time::{Duration, Instant};

    use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};
    const IN_USE: [i32; 2] = [ERROR_ACCESS_DENIED as i32, ERROR_SHARING_VIOLATION as i32];
    const PATIENCE: Duration = Duration::from_secs(2);
    let start = Instant::now();
    loop {
        let refusal = match fs::rename(new, path) {
            Err(error) if error.raw_os_error().is_some_and(|code| IN_USE.contains(&code)) => error,
            result => return result,
        };
        let mut aside = tempfile::Builder::new();
        aside.prefix("pinpool-older-").disable_cleanup(true);
        if path.is_file()
            && let Ok(old) = aside.make_in(path.with_file_name(""), |to| fs::rename(path, to))
        {
            if fs::rename(new, path).is_ok() {
                discard(old.path());
                return Ok(());
            }
            fs::rename(old.path(), path)?;
        }
        if start.elapsed() > PATIENCE {
            let advice = "Windows replaces no file that a program holds open; close it, or save under another name";
            return Err(io::Error::new(refusal.kind(), format!("{refusal}; {advice}")));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Takes a lock that [`File::try_lock_shared`] sees, and that keeps nobody from reading the file.
pub(crate) fn try_lock(file: &File) -> Result<(), TryLockError> {
    #[cfg(unix)]
    return file.try_lock();
    #[cfg(windows)]
    super::windows::lock_past_end(file).map_err(|error| {
        let is_held = windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION as i32;
        match error.raw_os_error() == Some(is_held) {
            true => TryLockError::WouldBlock,
            false => TryLockError::Error(error),
        }
    })
}

/// Whether anyone has this file open for writing. It is false where that cannot be told.
pub(crate) fn has_writer(_file: &File) -> bool {
    #[cfg(target_os = "linux")]
    {
        // The libc crate lacks this number.
        const F_SETSIG: i32 = 10;
        let file = std::os::fd::AsRawFd::as_raw_fd(_file);
        // Only a file with no writer can be leased. Whoever opens it meanwhile signals this process,
        // so the signal is first changed to one that is ignored by default.
        // SAFETY: the descriptor is open, and the calls touch none of this process's memory.
        unsafe {
            libc::fcntl(file, F_SETSIG, libc::SIGURG) == 0
                && match libc::fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
                    0 => libc::fcntl(file, libc::F_SETLEASE, libc::F_UNLCK) != 0,
                    _ => io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock,
                }
        }
    }
    #[cfg(not(target_os = "linux"))]
    false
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
    #[cfg(unix)]
    let folder = File::open(folder);
    #[cfg(windows)]
    let folder = {
        use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_BACKUP_SEMANTICS as FOR_A_FOLDER;
        std::os::windows::fs::OpenOptionsExt::custom_flags(
            File::options().write(true),
            FOR_A_FOLDER,
        )
        .open(folder)
    };
    // Unix opens no folder that may only be written. Some network file systems have no sync for folders,
    // and Windows has many codes for that. There, the file's own sync has stored its name.
    folder.and_then(|folder| folder.sync_all()).or_else(|error| match error.kind() {
        PermissionDenied | InvalidInput | Unsupported => Ok(()),
        _ if cfg!(windows) => Ok(()),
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
