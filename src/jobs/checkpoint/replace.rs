//! A new file that takes the place of a path only when it is whole and on the disk.
//!
//! Where it can, the file has no name while it is written, so a process that is killed leaves nothing.
//! Elsewhere it has a hidden name, as it also has for an instant if it replaces a file. It is locked
//! meanwhile, which is how a later save tells that a hidden file was abandoned, and removes it.

use std::{
    fs::{self, File, TryLockError},
    io,
    ops::Range,
    path::{self, Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use cudarc::driver::{CudaStream, DevicePtr};
use tempfile::{NamedTempFile, TempPath};

use super::open_regular;
use crate::base::{
    error::{Error, Result},
    os::{durable, stamp::Stamp, uninherited::Uninherited},
    sizes::MIB,
};
use crate::jobs::staging::Named;
use crate::pools::host::Pool;

const HIDDEN_PREFIX: &str = ".pinpool-save-";
/// Another machine's lock may not be visible, so its file counts as abandoned only after this long
/// without a write. That is far longer than a sync takes, or than clocks differ.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

/// Writing back to the disk starts after each step of this size, so the final sync has little left
/// to do. A step is large enough for the file system to keep the file contiguous.
const WRITE_BACK_STEP: usize = 16 * MIB;

/// A new file that takes the place of a path when it is committed, with all the promises of
/// [`save`](super::save). If it is dropped instead, the path stays as it was. It can be in any format.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("step.txt");
/// let mut file = pinpool::checkpoint::Replacement::new(&path)?;
/// file.write(b"1200")?;
/// file.commit()?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug)]
pub struct Replacement {
    file: Uninherited,
    len: u64,
    /// The file's name, if it has one. Dropping this removes it.
    hidden: Option<TempPath>,
    /// As it was given, for errors, and as it holds if the working directory changes.
    given: PathBuf,
    path: PathBuf,
}

/// What a path held at one moment, or that it held nothing. A save that is written later notes this when
/// it takes its [`snapshot`](super::snapshot), and ends with [`Replacement::commit_over`].
#[derive(Debug)]
pub struct Occupant(Option<Stamp>);

impl Occupant {
    /// If the file has only just been written, this waits until the file system's clock has moved on,
    /// which is 20 ms on most. A further write could otherwise leave no trace.
    pub fn of(path: impl AsRef<Path>) -> Occupant {
        let stamp = Stamp::at(path.as_ref(), false).ok();
        thread::sleep(stamp.as_ref().map_or(Duration::ZERO, Stamp::time_until_distinct));
        Occupant(stamp)
    }

    /// Whether `path` has another file now, or this one with other bytes.
    fn is_superseded_at(&self, path: &Path) -> bool {
        let now = Stamp::at(path, false);
        now.is_ok_and(|now| !self.0.as_ref().is_some_and(|then| then.is_same_file(&now)))
    }

    /// The same, once a writer that is still inside `open` has had up to a second to empty the file.
    fn is_about_to_be_superseded_at(&self, path: &Path) -> bool {
        if let Ok(file) = Uninherited::new(|| open_regular(path)) {
            let is_opening = |_: &_| durable::has_writer(&file) && !self.is_superseded_at(path);
            (0..1000).take_while(is_opening).for_each(|_| thread::sleep(Duration::from_millis(1)));
        }
        self.is_superseded_at(path)
    }
}

fn cannot_save(path: &Path, cause: io::Error) -> Error {
    Error::Checkpoint { action: "save", path: path.into(), cause }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl Replacement {
    /// An empty file in the folder of `path`, with the permissions that `path` has or would get.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if no file can be made there, or if `path` is not a regular file.
    pub fn new(path: impl AsRef<Path>) -> Result<Replacement> {
        Replacement::create(path.as_ref()).map_err(|cause| cannot_save(path.as_ref(), cause))
    }

    /// Adds bytes at the end. A full disk is [`Error::File`], and adds nothing.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut end = self.len;
        for step in bytes.chunks(WRITE_BACK_STEP) {
            self.named().write_plainly(end, step)?;
            self.write_back(end..end + step.len() as u64);
            end += step.len() as u64;
        }
        self.len = end;
        Ok(())
    }

    /// Adds device buffers at the end, through `pool`, as [`Pool::download_file`] does. A failure adds nothing.
    pub fn download<D: DevicePtr<u8>>(
        &mut self,
        buffers: &[&D],
        pool: &Pool,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        pool.download_each(buffers, self.named(), self.len, stream, |range| {
            self.write_back(range)
        })?;
        self.len += buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        Ok(())
    }

    /// Syncs the file, puts it in its place, and syncs the folder.
    pub fn commit(mut self) -> Result<()> {
        self.put_in_place(None).map(drop).map_err(|cause| cannot_save(&self.given, cause))
    }

    /// As [`commit`](Self::commit), unless anyone has written to the path since `earlier` was noted.
    /// Their file is then the later one, so it stays, and this returns `false`.
    pub fn commit_over(mut self, earlier: &Occupant) -> Result<bool> {
        self.put_in_place(Some(earlier)).map_err(|cause| cannot_save(&self.given, cause))
    }

    fn named(&self) -> Named<'_> {
        Named { file: &self.file, path: Some(&self.given), cache: None }
    }

    fn write_back(&self, written: Range<u64>) {
        let [start, end] = [written.start, written.end].map(|at| at - at % WRITE_BACK_STEP as u64);
        if start < end {
            durable::start_write_back(&self.file, start..end);
        }
    }

    fn create(given: &Path) -> io::Result<Replacement> {
        let path = path::absolute(given)?;
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let problem = "it exists, and is not a regular file";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let folder = folder_of(&path);
        let unnamed = Uninherited::new(|| durable::create_unnamed(folder)).ok();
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
        Ok(Replacement { file, len: 0, hidden, given: given.into(), path })
    }

    fn put_in_place(&mut self, earlier: Option<&Occupant>) -> io::Result<bool> {
        // A write that failed may have left some of its bytes.
        if self.file.metadata()?.len() > self.len {
            self.file.set_len(self.len)?;
        }
        self.file.sync_all()?;
        let is_placed = match self.hidden.take() {
            Some(name) => self.rename(name, earlier)?,
            None => self.link(earlier)?,
        };
        // The first sync may have stored a file with no links, which a repair of the disk would free. And
        // Windows keeps a name with its file.
        if is_placed {
            self.file.sync_all()?;
        }
        durable::sync_folder(folder_of(&self.path)).map(|()| is_placed)
    }

    fn link(&self, earlier: Option<&Occupant>) -> io::Result<bool> {
        match durable::link(&self.file, &self.path) {
            // A link cannot replace a file. Only a rename can.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                _ = durable::try_lock(&self.file);
                let name = with_hidden_name(folder_of(&self.path), |name| {
                    durable::link(&self.file, name)
                })?;
                self.rename(name.into_temp_path(), earlier)
            }
            result => result.map(|()| true),
        }
    }

    fn rename(&self, mut name: TempPath, earlier: Option<&Occupant>) -> io::Result<bool> {
        let is_placed = match earlier {
            Some(earlier) if earlier.is_superseded_at(&self.path) => false,
            // A writer may open the old file just after that look. Swapping allows a second look.
            Some(earlier) if durable::exchange(&name, &self.path).is_ok() => {
                !earlier.is_about_to_be_superseded_at(&name)
                    || durable::exchange(&name, &self.path).map(|()| false)?
            }
            _ => {
                // If it cannot be removed while it is in use, a later save will find it by this name.
                let discard =
                    |old: &Path| _ = with_hidden_name(folder_of(old), |to| fs::rename(old, to));
                durable::replace(&name, &self.path, discard)?;
                name.disable_cleanup(true);
                true
            }
        };
        _ = self.file.unlock();
        Ok(is_placed)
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
fn create_locked(name: &Path) -> io::Result<Uninherited> {
    let file = Uninherited::new(|| File::create_new(name))?;
    // Until it is locked, another save can take it for abandoned. That one then removes it.
    match matches!(durable::try_lock(&file), Err(TryLockError::WouldBlock)) || !name.try_exists()? {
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
