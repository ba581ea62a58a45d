//! Saves that are watched, failed or killed at each sync.

use std::{
    cell::RefCell,
    fs::File,
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    path::PathBuf,
    rc::Rc,
    time::SystemTime,
};

use super::{saves::*, *};

/// It is given what is about to be synced, and returns an error number to fail with, if any.
type SyncHook = Box<dyn FnMut(fs::Metadata) -> Option<i32>>;

thread_local!(static SYNC_HOOK: RefCell<Option<SyncHook>> = const { RefCell::new(None) });

/// Takes the place of the C library's, so that a test can stop a save at each sync.
// SAFETY: it has the signature of the function that it replaces, and with no hook does the same.
#[unsafe(no_mangle)]
extern "C" fn fsync(file: libc::c_int) -> libc::c_int {
    if let Some(mut hook) = SYNC_HOOK.take() {
        let failure = hook(fs::metadata(format!("/proc/self/fd/{file}")).unwrap());
        SYNC_HOOK.set(Some(hook));
        if let Some(number) = failure {
            // SAFETY: this is the calling thread's own `errno`.
            unsafe { *libc::__errno_location() = number };
            return -1;
        }
    }
    // SAFETY: the call takes only a descriptor.
    unsafe { libc::syscall(libc::SYS_fsync, file) as libc::c_int }
}

fn on_sync(hook: impl FnMut(fs::Metadata) -> Option<i32> + 'static) {
    SYNC_HOOK.set(Some(Box::new(hook)));
}

fn has_unnamed_files(folder: &Path) -> bool {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).is_ok()
}

tests!(
    #[needs(Driver)]
    fn the_file_is_synced_before_it_takes_its_place_and_the_folder_after() {
        either_way(|folder| {
            for has_older in [false, true] {
                let (path, syncs) = (folder.join("w"), Rc::new(RefCell::new(Vec::new())));
                if has_older {
                    fs::write(&path, "older").unwrap();
                }
                let (seen, watched) = (Rc::clone(&syncs), path.clone());
                on_sync(move |synced| {
                    seen.borrow_mut().push((synced, is_new(&watched)));
                    None
                });
                save_new(&path, &format()).unwrap();
                let (syncs, saved) = (syncs.take(), path.metadata().unwrap());
                let [(first, was_in_place), .., (last, is_in_place)] = &syncs[..] else {
                    panic!("there were {} syncs", syncs.len());
                };
                assert_eq!((first.ino(), first.len()), (saved.ino(), saved.len()));
                assert_eq!(last.ino(), folder.metadata().unwrap().ino());
                assert!(!was_in_place && *is_in_place);
                assert_eq!(names(folder), ["w"]);
            }
        });
    }

    #[needs(Driver)]
    fn a_failed_sync_is_an_error_and_leaves_a_whole_file() {
        either_way(|folder| {
            let path = folder.join("w");
            fs::write(&path, "older").unwrap();
            on_sync(|_| Some(libc::EIO));
            refused!(save_new(&path, &format()), Error::Checkpoint { .. });
            assert_eq!(fs::read(&path).unwrap(), b"older");
            assert_eq!(names(folder), ["w"]);

            on_sync(|synced| synced.is_dir().then_some(libc::EIO));
            refused!(save_new(&path, &format()), Error::Checkpoint { .. });
            assert!(is_new(&path));
            // This is the answer of a file system that has no sync for folders.
            on_sync(|synced| synced.is_dir().then_some(libc::EINVAL));
            save_new(&path, &format()).unwrap();
        });
    }

    /// The child inherits this thread's filter.
    #[needs(Driver)]
    fn a_killed_save_leaves_nothing_for_good() {
        either_way(|folder| {
            fs::write(folder.join("w"), "older").unwrap();
            for name in ["w", "other"] {
                let path = folder.join(name);
                let output = child("killed_while_saving", &[("FILE", path.to_str().unwrap())]);
                assert_eq!(output.status.signal(), Some(libc::SIGKILL));
                assert_eq!(names(folder).len(), if has_unnamed_files(folder) { 1 } else { 2 });
            }
            assert_eq!(fs::read(folder.join("w")).unwrap(), b"older");
            save_new(&folder.join("later"), &format()).unwrap();
            assert_eq!(names(folder), ["later", "w"]);
        });
    }

    #[needs(Child)]
    fn killed_while_saving() {
        // SAFETY: the signal goes to this process alone.
        on_sync(|_| Some(unsafe { libc::raise(libc::SIGKILL) }));
        save_new(&PathBuf::from(std::env::var_os("FILE").unwrap()), &format()).unwrap();
    }

    #[needs(Driver)]
    fn a_save_removes_no_file_that_another_may_be_writing() {
        either_way(|folder| {
            let (path, elsewhere) = (folder.join("w"), ".pinpool-save-elsewhere-busy");
            for (name, hours) in [(elsewhere, 0), (".pinpool-save-elsewhere-idle", 2), (".own", 2)]
            {
                let written = SystemTime::now() - Duration::from_secs(3600 * hours);
                File::create(folder.join(name)).unwrap().set_modified(written).unwrap();
            }
            fs::write(&path, "older").unwrap();
            let mut meanwhile = Some(path.clone());
            on_sync(move |_| {
                save_new(&meanwhile.take()?, &HashMap::new()).unwrap();
                None
            });
            save_new(&path, &format()).unwrap();
            assert!(is_new(&path));
            assert_eq!(names(folder), [".own", elsewhere, "w"]);
        });
    }
);
