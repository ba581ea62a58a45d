//! A file that forked children do not keep open.
//!
//! A file's space on the disk comes back only when its last descriptor closes. A loader's workers that
//! are forked during a save would otherwise hold that checkpoint's space for as long as they live.

use std::{fs::File, io, ops::Deref};

/// In a forked child it stands for `/dev/null`, which cannot be written.
#[derive(Debug)]
pub(crate) struct Uninherited(Option<File>);

impl Uninherited {
    /// A fork waits while `open` runs.
    pub(crate) fn new(open: impl FnOnce() -> io::Result<File>) -> io::Result<Uninherited> {
        #[cfg(unix)]
        let open = || unix::list(open);
        open().map(|file| Uninherited(Some(file)))
    }
}

impl Deref for Uninherited {
    type Target = File;

    fn deref(&self) -> &File {
        self.0.as_ref().expect("present until dropped")
    }
}

#[cfg(unix)]
mod unix {
    use std::{
        cell::Cell,
        fs::File,
        io,
        os::fd::{AsRawFd, RawFd},
        sync::{Mutex, MutexGuard, Once, PoisonError},
    };

    type Listed = MutexGuard<'static, Vec<RawFd>>;

    // The forking thread holds the lock across the fork, so the child's list is exact. The standard
    // library's lock has no queue outside itself, so the child can release it.
    thread_local!(static FORKING: Cell<Option<Listed>> = const { Cell::new(None) });

    fn listed() -> Listed {
        static LISTED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
        LISTED.lock().unwrap_or_else(PoisonError::into_inner)
    }

    extern "C" fn before_fork() {
        _ = FORKING.try_with(|held| held.set(Some(listed())));
    }

    extern "C" fn in_parent() {
        _ = FORKING.try_with(Cell::take);
    }

    /// Each number stays taken, since the child may yet drop the `File` that has it.
    extern "C" fn in_child() {
        let Ok(Some(listed)) = FORKING.try_with(Cell::take) else { return };
        for &descriptor in listed.iter() {
            // SAFETY: the path is a C string, and the only descriptors that are closed are the new one
            // and a listed one, which its `Uninherited` owns. A forked child may make all these calls.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY);
                libc::dup2(null, descriptor);
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                libc::close(null);
            }
        }
    }

    pub(super) fn list(open: impl FnOnce() -> io::Result<File>) -> io::Result<File> {
        static WATCH: Once = Once::new();
        // SAFETY: the child's handler allocates nothing, and waits for no lock.
        WATCH.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut listed = listed();
        open().inspect(|file| listed.push(file.as_raw_fd()))
    }

    impl Drop for super::Uninherited {
        fn drop(&mut self) {
            let (mut listed, file) = (listed(), self.0.take());
            listed.retain(|&each| Some(each) != file.as_ref().map(File::as_raw_fd));
            drop(file);
        }
    }
}
