//! One file of a checkpoint, held to the version that its header was read from.

use std::{
    fs::File,
    io,
    path::{self, Path, PathBuf},
    sync::Arc,
    thread,
};

use super::{
    cannot_load,
    header::{self, Header},
    malformed, open_regular,
};
use crate::base::{
    error::Result,
    os::{self, stamp::Stamp},
};

/// How many files a checkpoint keeps open even if the process is short of descriptors, and how many
/// more it opens at a time during a load. The link idles briefly between one such group and the next.
pub(super) const FEW_FILES: usize = 8;

pub(super) struct Shard {
    pub(super) path: PathBuf,
    /// The same path, which holds if the working directory changes.
    absolute: PathBuf,
    stamp: Stamp,
    pub(super) is_direct: bool,
    /// An open file can still be read after it is removed or replaced. One that was closed to save
    /// descriptors is opened again for each load.
    kept: Option<Arc<File>>,
}

impl Shard {
    /// Reads the header of the checkpoint's file number `position`.
    pub(super) fn open(path: &Path, position: usize, is_direct: bool) -> Result<(Shard, Header)> {
        let open = || {
            let (file, absolute) = (open_regular(path)?, path::absolute(path)?);
            let stamp = Stamp::of(&file)?;
            thread::sleep(stamp.time_until_distinct());
            let header = header::read(&file, stamp.len)?;
            let mut shard = Shard { path: path.into(), absolute, stamp, is_direct, kept: None };
            shard.prepare(&file)?;
            if position < FEW_FILES || os::file::leaves_descriptors_to_spare(&file) {
                shard.kept = Some(Arc::new(file));
            }
            Ok((shard, header))
        };
        open().map_err(|cause| cannot_load(path, cause))
    }

    pub(super) fn is_kept_open(&self) -> bool {
        self.kept.is_some()
    }

    /// The file to read tensors from. Pass it to [`check`](Self::check) afterwards.
    pub(super) fn file(&self) -> Result<Arc<File>> {
        let reopen = || {
            let file = open_regular(&self.absolute)?;
            self.prepare(&file).map(|()| Arc::new(file))
        };
        self.kept.clone().map_or_else(reopen, Ok).map_err(|cause| cannot_load(&self.path, cause))
    }

    /// Fails unless all that was read from `file` so far belongs with the header.
    pub(super) fn check(&self, file: &File) -> Result<()> {
        self.compare(file).map_err(|cause| cannot_load(&self.path, cause))
    }

    /// Fails if the path leads to another file by now.
    pub(super) fn check_path(&self) -> Result<()> {
        if self.has_moved() { Err(cannot_load(&self.path, changed())) } else { Ok(()) }
    }

    fn prepare(&self, file: &File) -> io::Result<()> {
        self.compare(file)?;
        if self.is_direct { os::file::make_direct(file) } else { Ok(()) }
    }

    fn compare(&self, file: &File) -> io::Result<()> {
        let now = Stamp::of(file)?;
        if self.stamp.has_same_bytes(&now, || self.has_moved()) { Ok(()) } else { Err(changed()) }
    }

    fn has_moved(&self) -> bool {
        !Stamp::at(&self.absolute, true).is_ok_and(|there| self.stamp.is_same_file(&there))
    }
}

fn changed() -> io::Error {
    malformed("it has changed since its header was read; open the checkpoint again")
}
