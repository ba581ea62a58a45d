//! Telling from a file's metadata whether its bytes have changed.

use std::{
    fs::File,
    io,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// File times come from a clock that steps every 10 ms at most on Linux, and 16 ms on Windows.
const CLOCK_STEP: Duration = Duration::from_millis(20);

/// A file's metadata at one moment. What a system does not report is the same in every stamp.
#[derive(Debug)]
pub(crate) struct Stamp {
    pub(crate) len: u64,
    modified: Option<SystemTime>,
    /// The device, and the file's number on it.
    identity: [u64; 2],
    /// When the bytes or the metadata last changed. No program can set this back, as it can `modified`.
    changed: Option<SystemTime>,
    /// The count of links, the mode, the owner and the group.
    attributes: [u64; 4],
}

impl Stamp {
    #[cfg(unix)]
    pub(crate) fn of(file: &File) -> io::Result<Stamp> {
        file.metadata().map(Stamp::from_metadata)
    }

    #[cfg(unix)]
    pub(crate) fn at(path: &Path, follows_link: bool) -> io::Result<Stamp> {
        if follows_link { path.metadata() } else { path.symlink_metadata() }
            .map(Stamp::from_metadata)
    }

    #[cfg(unix)]
    fn from_metadata(file: std::fs::Metadata) -> Stamp {
        use std::os::unix::fs::MetadataExt;
        let since = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        Stamp {
            len: file.len(),
            modified: file.modified().ok(),
            identity: [file.dev(), file.ino()],
            changed: UNIX_EPOCH.checked_add(since),
            attributes: [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()],
        }
    }

    #[cfg(windows)]
    pub(crate) fn of(file: &File) -> io::Result<Stamp> {
        /// Windows counts steps of 100 ns from 1601.
        const STEPS_TO_1970: i64 = 116_444_736_000_000_000;
        let time = |steps: i64| {
            let steps = u64::try_from(steps.checked_sub(STEPS_TO_1970)?).ok()?;
            UNIX_EPOCH.checked_add(Duration::from_nanos(steps) * 100)
        };
        let (facts, times) = (super::windows::facts(file)?, super::windows::times(file)?);
        Ok(Stamp {
            len: u64::from(facts.nFileSizeHigh) << 32 | u64::from(facts.nFileSizeLow),
            modified: time(times.LastWriteTime),
            // Wine finds the volume by the file's name, and so gives none for a file that has moved.
            identity: [0, super::windows::number(&facts)],
            // FAT keeps no such time.
            changed: time(times.ChangeTime).or(time(times.LastWriteTime)),
            attributes: [facts.nNumberOfLinks.into(), times.FileAttributes.into(), 0, 0],
        })
    }

    /// A handle that asks for no access is given whoever else has the file, and hinders nobody.
    #[cfg(windows)]
    pub(crate) fn at(path: &Path, follows_link: bool) -> io::Result<Stamp> {
        use std::os::windows::fs::OpenOptionsExt;

        use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_OPEN_REPARSE_POINT;
        let flags = if follows_link { 0 } else { FILE_FLAG_OPEN_REPARSE_POINT };
        Stamp::of(&File::options().access_mode(0).custom_flags(flags).open(path)?)
    }

    /// How much longer a write could get the same time as the last one, and so go unnoticed. It is
    /// zero unless the file has only just been written.
    pub(crate) fn time_until_distinct(&self) -> Duration {
        let remaining = self.changed.and_then(|changed| {
            // Some file systems, such as Lustre, keep only whole seconds.
            let is_coarse = changed.duration_since(UNIX_EPOCH).ok()?.subsec_nanos() == 0;
            let step = CLOCK_STEP + Duration::from_secs(is_coarse.into());
            step.checked_sub(changed.elapsed().ok()?)
        });
        remaining.unwrap_or_default()
    }

    pub(crate) fn is_same_file(&self, other: &Stamp) -> bool {
        (self.identity, self.len, self.modified) == (other.identity, other.len, other.modified)
    }

    /// Renaming, removing, linking and `chmod` all set `changed` and leave the bytes alone. If none of
    /// them explains a new time, the file was written and `modified` was put back, as `cp -p` can do.
    pub(crate) fn has_same_bytes(&self, later: &Stamp, has_moved: impl FnOnce() -> bool) -> bool {
        self.is_same_file(later)
            && (self.changed == later.changed || self.attributes != later.attributes || has_moved())
    }
}
