//! What a save leaves on the disk.

use std::fs::File;

use super::*;

/// Makes this thread's file systems seem to lack `O_TMPFILE`, as NFS does.
#[cfg(target_os = "linux")]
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

/// Runs `test` in a new folder as the file system is, and again as if it had no `O_TMPFILE`.
pub(super) fn either_way(test: impl Fn(&Path)) {
    test(new_folder().path());
    #[cfg(target_os = "linux")]
    if Needs::Seccomp.if_unmet(true).is_none() {
        forbid_unnamed_files();
        test(new_folder().path());
    }
}

pub(super) fn save_new(path: &Path, metadata: &HashMap<String, String>) -> Result<()> {
    let ((pool, stream), (dtype, shape, bytes)) = (setup(MIB), new_model().remove("w").unwrap());
    let tensor = Tensor { dtype, shape, data: on_device(&stream, &bytes) };
    save(path, [("w", &tensor)], Some(metadata), &pool, &stream)
}

fn new_model() -> Model {
    one_tensor("w", 1)
}

pub(super) fn is_new(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == file_with(&new_model()))
}

pub(super) fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|e| e.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn protect(path: &Path) -> std::io::Result<()> {
    let mut permissions = path.metadata()?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(path, permissions)
}

tests!(
    #[needs(Driver)]
    fn a_file_that_is_open_mapped_or_protected_is_replaced_and_its_users_keep_the_old_bytes() {
        either_way(|folder| {
            let (path, old) = (folder.join("w"), one_tensor("old", 2));
            fs::write(&path, file_with(&old)).unwrap();
            let checkpoint = Checkpoint::open(&path).unwrap();
            save_new(&path, &format()).unwrap();
            assert!(is_new(&path) && load(&checkpoint) == old);

            // SAFETY: nothing writes to that file.
            let map = unsafe { memmap2::Mmap::map(&File::open(&path).unwrap()) }.unwrap();
            save_new(&path, &HashMap::new()).unwrap();
            assert!(!is_new(&path) && *map == file_with(&new_model()));
            drop((checkpoint, map));

            protect(&path).unwrap();
            save_new(&path, &format()).unwrap();
            assert!(is_new(&path) && path.metadata().unwrap().permissions().readonly());
            assert_eq!(names(folder), ["w"]);
        });
    }

    /// That is how Python's `open` and virus scanners hold a file.
    #[needs(Driver, Windows)]
    fn a_file_that_is_not_shared_for_deletion_is_waited_for_and_then_left_whole() {
        #[cfg(windows)]
        {
            use std::os::windows::fs::OpenOptionsExt;
            let folder = new_folder();
            let path = folder.path().join("w");
            fs::write(&path, "older").unwrap();
            let held = File::options().read(true).share_mode(3).open(&path).unwrap();
            let error = refused!(save_new(&path, &format()), Error::Checkpoint { .. });
            assert_says(&error, &["holds open"]);
            assert_eq!(
                (fs::read(&path).unwrap(), names(folder.path())),
                (b"older".into(), vec!["w".into()])
            );
            let mut file = Replacement::new(&path).unwrap();
            file.write(b"newer").unwrap();
            thread::spawn(|| (thread::sleep(Duration::from_millis(200)), drop(held)));
            file.commit().unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"newer");
        }
    }

    #[needs(Driver)]
    fn long_paths_in_any_script_are_saved_and_loaded() {
        either_way(|folder| {
            let deep = folder.join(format!("{}/", "модель 模型 🦀".repeat(4)).repeat(10));
            fs::create_dir_all(&deep).unwrap();
            let path = deep.join("modèle.safetensors");
            (0..2).for_each(|_| save_new(&path, &format()).unwrap());
            assert!(load(&Checkpoint::open(&deep).unwrap()) == new_model());
            assert_eq!(names(&deep), ["modèle.safetensors"]);
        });
    }

    #[needs(Nothing)]
    fn a_save_removes_what_an_ended_process_left_and_not_what_is_being_written() {
        either_way(|folder| {
            fs::write(folder.join("w"), "older").unwrap();
            let mut busy = Replacement::new(folder.join("busy")).unwrap();
            busy.write(b"busy").unwrap();
            let path = folder.join("w");
            let variables = [("SUITE_DRIVER", "none"), ("FILE", path.to_str().unwrap())];
            quiet_child("exits_while_saving", &variables);
            Replacement::new(&path).unwrap().commit().unwrap();
            busy.commit().unwrap();
            assert_eq!(names(folder), ["busy", "w"]);
        });
    }

    #[needs(Child)]
    fn exits_while_saving() {
        let mut file = Replacement::new(std::env::var_os("FILE").unwrap()).unwrap();
        file.write(b"half").unwrap();
        std::process::exit(0);
    }

    #[needs(Nothing)]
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
            (protect, b"ours"),
            (|path| fs::hard_link(path, path.with_extension("best")), b"ours"),
        ];
        either_way(|folder| {
            for has_older in [false, true] {
                for (meanwhile, expected) in cases {
                    let path = folder.join("w");
                    _ = fs::remove_file(&path);
                    has_older.then(|| fs::write(&path, "older").unwrap());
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

    #[needs(Fork, Proc)]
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

    #[needs(Driver, Links)]
    fn a_link_is_replaced_and_the_blob_that_it_led_to_is_left_alone() {
        either_way(|folder| {
            let (blob, longest) = (folder.join("blob"), "w".repeat(255));
            fs::write(&blob, "shared").unwrap();
            protect(&blob).unwrap();
            for (name, target) in [(&*longest, "blob"), ("dangling", "none")] {
                symlink(target, folder.join(name)).unwrap();
                save_new(&folder.join(name), &format()).unwrap();
                assert!(is_new(&folder.join(name)) && !folder.join(name).is_symlink());
            }
            assert!(folder.join(&longest).metadata().unwrap().permissions().readonly());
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
