//! A new file that takes the place of a path only when it is whole and on the disk.
//!
//! Where it can, the file has no name while it is written, so a process that is killed leaves nothing.
//! Elsewhere it has a hidden name, as it also has for an instant if it replaces a file. It is locked
//! meanwhile, which is how a later save tells that a hidden file was abandoned, and removes it.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
    time::Duration,
};

use tempfile::{NamedTempFile, TempPath};

use super::shard::open_regular;
use crate::base::os::durable;

const HIDDEN_PREFIX: &str = ".pinpool-save-";
/// Another machine's lock may not be visible, so its file counts as abandoned only after this long
/// without a write. That is far longer than a sync takes, or than clocks differ.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

pub(super) struct Replacement<'a> {
    pub(super) file: File,
    /// The file's name, if it has one. Dropping this removes it.
    hidden: Option<TempPath>,
    path: &'a Path,
    folder: &'a Path,
}

impl<'a> Replacement<'a> {
    /// An empty file in the folder of `path`, with the permissions that `path` has or would get.
    pub(super) fn new(path: &'a Path) -> io::Result<Replacement<'a>> {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let problem = "it exists, and is not a regular file";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        let unnamed = durable::create_unnamed(folder);
        // Only a save that needs a hidden name can leave one, so the others need not list the folder.
        if unnamed.is_none() || path.symlink_metadata().is_ok() {
            remove_abandoned(folder);
        }
        let (file, hidden) = match unnamed {
            Some(file) => (file, None),
            None => {
                let (file, name) = with_hidden_name(folder, create_locked)?.into_parts();
                (file, Some(name))
            }
        };
        old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        Ok(Replacement { file, hidden, path, folder })
    }

    /// Syncs the file, puts it in its place, and syncs the folder.
    pub(super) fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        match self.hidden.take() {
            Some(name) => self.rename(name)?,
            None => {
                self.link()?;
                // The first sync stored a file with no links, which a repair of the disk would free.
                self.file.sync_all()?;
            }
        }
        durable::sync_folder(self.folder)
    }

    fn link(&self) -> io::Result<()> {
        match durable::link(&self.file, self.path) {
            // A link cannot replace a file. Only a rename can.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                _ = self.file.try_lock();
                let name = with_hidden_name(self.folder, |name| durable::link(&self.file, name))?;
                self.rename(name.into_temp_path())
            }
            result => result,
        }
    }

    fn rename(&self, name: TempPath) -> io::Result<()> {
        name.persist(self.path)?;
        // Closing the file would not release the lock if a forked child had the descriptor too.
        _ = self.file.unlock();
        Ok(())
    }
}

fn own_prefix() -> String {
    format!("{HIDDEN_PREFIX}{}-", durable::lock_domain())
}

/// Calls `make` with random names until it gives anything but `AlreadyExists`.
fn with_hidden_name<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(&own_prefix()).make_in(folder, make)
}

/// On a file system without locks the file stays unlocked, and other saves go by its age.
fn create_locked(name: &Path) -> io::Result<File> {
    let file = File::create_new(name)?;
    // Until it is locked, another save can take it for abandoned. That one then removes it.
    match matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !name.try_exists()? {
        true => Err(io::ErrorKind::AlreadyExists.into()),
        false => Ok(file),
    }
}

/// Removes what killed saves have left. What cannot be removed is no reason for this save to fail.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str()
            && name.starts_with(HIDDEN_PREFIX)
            && let Ok(file) = open_regular(&entry.path())
        {
            let modified = file.metadata().and_then(|file| file.modified());
            let is_old =
                modified.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > ABANDONED_AFTER));
            let is_abandoned = match file.try_lock_shared() {
                Ok(()) => is_old || name.starts_with(&own_prefix()),
                Err(TryLockError::WouldBlock) => false,
                Err(TryLockError::Error(_)) => is_old,
            };
            if is_abandoned {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
