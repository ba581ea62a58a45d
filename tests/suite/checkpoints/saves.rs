//! What a save leaves on the disk when it ends, fails or is killed.

use std::{
    cell::RefCell,
    fs::File,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, symlink},
        process::ExitStatusExt,
    },
    path::PathBuf,
    rc::Rc,
    time::SystemTime,
};

use super::*;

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

/// Makes this thread's file systems seem to lack `O_TMPFILE`, as NFS does.
fn forbid_unnamed_files() {
    use libc::*;
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let flags = std::mem::offset_of!(seccomp_data, args) + 2 * size_of::<u64>();
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, flags as u32, 0),
        step(BPF_JMP | BPF_JSET | BPF_K, (O_TMPFILE & !O_DIRECTORY) as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP as u32, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, and only narrows what this thread may do.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as usize, &raw const program), 0);
    }
}

fn has_unnamed_files(folder: &Path) -> bool {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).is_ok()
}

/// Runs `test` in a new folder as the file system is, and again as if it had no `O_TMPFILE`.
fn either_way(test: impl Fn(&Path)) {
    test(new_folder().path());
    forbid_unnamed_files();
    test(new_folder().path());
}

fn save_new(path: &Path, metadata: &HashMap<String, String>) -> Result<()> {
    let ((pool, stream), (dtype, shape, bytes)) = (setup(MIB), new_model().remove("w").unwrap());
    let tensor = Tensor { dtype, shape, data: on_device(&stream, &bytes) };
    save(path, [("w", &tensor)], Some(metadata), &pool, &stream)
}

fn new_model() -> Model {
    one_tensor("w", 1)
}

fn is_new(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == file_with(&new_model()))
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|e| e.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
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

    #[needs(Linux)]
    fn a_late_commit_leaves_what_was_written_since_and_replaces_all_else() {
        type Meanwhile = fn(&Path) -> std::io::Result<()>;
        let cases: [(Meanwhile, &[u8]); 6] = [
            (|path| fs::write(path, "later"), b"later"),
            (
                |path| {
                    fs::write(path.with_extension("new"), "later")
                        .and(fs::rename(path.with_extension("new"), path))
                },
                b"later",
            ),
            (|_| Ok(()), b"ours"),
            (|path| fs::remove_file(path), b"ours"),
            (|path| fs::set_permissions(path, fs::Permissions::from_mode(0o600)), b"ours"),
            (|path| fs::hard_link(path, path.with_extension("best")), b"ours"),
        ];
        either_way(|folder| {
            for has_older in [false, true] {
                for (meanwhile, expected) in cases {
                    let path = folder.join("w");
                    _ = if has_older { fs::write(&path, "older") } else { fs::remove_file(&path) };
                    let (earlier, mut file) = (
                        pinpool::checkpoint::Occupant::of(&path),
                        Replacement::new(&path).unwrap(),
                    );
                    _ = meanwhile(&path);
                    file.write(b"ours").unwrap();
                    assert_eq!(file.commit_over(&earlier).unwrap(), expected == b"ours");
                    assert_eq!(fs::read(&path).unwrap(), expected);
                    _ = fs::remove_file(path.with_extension("best"));
                    assert_eq!(names(folder), ["w"]);
                }
            }
        });
    }

    #[needs(Linux)]
    fn a_forked_child_does_not_keep_the_new_file_open() {
        either_way(|folder| {
            let has_it = || {
                let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
                open.filter_map(|each| each.path().read_link().ok())
                    .any(|to| to.starts_with(folder))
            };
            let mut file = Replacement::new(folder.join("w")).unwrap();
            assert!(
                has_it()
                    && crate::environment::in_fork(|| !has_it() && file.write(b"child").is_err())
            );
            file.write(b"parent").and_then(|()| file.commit()).unwrap();
            assert_eq!(fs::read(folder.join("w")).unwrap(), b"parent");
        });
    }

    #[needs(Driver)]
    fn a_link_is_replaced_and_the_blob_that_it_led_to_is_left_alone() {
        either_way(|folder| {
            let (blob, longest) = (folder.join("blob"), "w".repeat(255));
            fs::write(&blob, "shared").unwrap();
            fs::set_permissions(&blob, fs::Permissions::from_mode(0o640)).unwrap();
            for (name, target) in [(&*longest, "blob"), ("dangling", "none")] {
                symlink(target, folder.join(name)).unwrap();
                save_new(&folder.join(name), &format()).unwrap();
                assert!(is_new(&folder.join(name)) && !folder.join(name).is_symlink());
            }
            assert_eq!(folder.join(&longest).metadata().unwrap().mode() & 0o777, 0o640);
            assert_eq!(fs::read(blob).unwrap(), b"shared");
            assert_eq!(names(folder), ["blob", "dangling", &longest]);
        });
    }

    #[needs(Driver)]
    fn a_bare_name_is_saved_in_the_working_directory() {
        either_way(|folder| {
            quiet_child("save_to_a_bare_name", &[("FOLDER", folder.to_str().unwrap())]);
            assert!(is_new(&folder.join("w")));
        });
    }

    #[needs(Child)]
    fn save_to_a_bare_name() {
        std::env::set_current_dir(std::env::var_os("FOLDER").unwrap()).unwrap();
        (0..2).for_each(|_| save_new(Path::new("w"), &format()).unwrap());

        // The name keeps its meaning if the program moves on before the commit.
        let (folder, elsewhere) = (std::env::current_dir().unwrap(), new_folder());
        let mut file = Replacement::new("later").unwrap();
        std::env::set_current_dir(&elsewhere).unwrap();
        file.write(b"bytes").and_then(|()| file.commit()).unwrap();
        assert_eq!(fs::read(folder.join("later")).unwrap(), b"bytes");
    }

    #[needs(Driver)]
    fn the_same_metadata_always_gives_the_same_bytes() {
        let folder = new_folder();
        let path = folder.path().join("w");
        for entries in [0, 20] {
            let saves = [(); 5].map(|()| {
                let metadata = (0..entries).map(|n| (format!("key \"{n}\""), format!("é{n}")));
                let metadata = HashMap::from_iter(metadata);
                save_new(&path, &metadata).unwrap();
                let bytes = fs::read(&path).unwrap();
                let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
                assert_eq!(header.metadata().as_ref(), Some(&metadata));
                assert_eq!(Checkpoint::open(&path).unwrap().metadata(), Some(&metadata));
                bytes
            });
            assert!(saves.iter().all(|bytes| *bytes == saves[0]));
        }
    }

    #[needs(Driver)]
    fn a_save_writes_nothing_that_open_would_refuse() {
        let ((pool, stream), folder) = (setup(MIB), new_folder());
        let path = folder.path().join("w");
        let with_axes = |axes| {
            let tensor = Tensor { dtype: Dtype::U8, shape: vec![1; axes], data: zeros(&stream, 1) };
            save(&path, [("w", &tensor)], None, &pool, &stream)
        };
        with_axes(256).unwrap();
        assert_says(&refused!(with_axes(257), Error::Invalid { .. }), &["257 axes"]);
        let metadata = HashMap::from_iter((0..1_000_001).map(|n| (n.to_string(), String::new())));
        assert_says(&save_new(&path, &metadata).unwrap_err(), &["1000001 entries"]);
        assert_eq!(Checkpoint::open(&path).unwrap().tensors().next().unwrap().2.len(), 256);
    }
);
