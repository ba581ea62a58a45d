//! Telling from a file's metadata whether its bytes have changed.

use std::{
    fs::Metadata,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// File times come from a clock that steps every 10 ms at most on Linux, and 16 ms on Windows.
const CLOCK_STEP: Duration = Duration::from_millis(20);

/// A file's metadata at one moment. What a system does not report is the same in every stamp.
#[derive(Debug)]
pub(crate) struct Stamp {
    pub(crate) len: u64,
    modified: Option<SystemTime>,
    /// The device and the inode.
    identity: [u64; 2],
    /// When the bytes or the metadata last changed. No program can set this back, as it can `modified`.
    changed: Option<SystemTime>,
    /// The count of links, the mode, the owner and the group.
    attributes: [u64; 4],
}

impl Stamp {
    pub(crate) fn of(file: &Metadata) -> Stamp {
        let modified = file.modified().ok();
        #[cfg(unix)]
        let (identity, changed, attributes) = {
            use std::os::unix::fs::MetadataExt;
            let since = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
            let attributes =
                [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()];
            ([file.dev(), file.ino()], UNIX_EPOCH.checked_add(since), attributes)
        };
        #[cfg(not(unix))]
        let (identity, changed, attributes) = ([0; 2], modified, [0; 4]);
        Stamp { len: file.len(), modified, identity, changed, attributes }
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
