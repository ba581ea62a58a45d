//! Files that change while they are opened or loaded give one whole version, or an error.

use std::{
    fs::File,
    io::Write,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use super::*;

/// Two versions of one length, in which the tensors lie in opposite orders.
fn versions() -> [Model; 2] {
    [(Dtype::I8, Dtype::U8, 1), (Dtype::U8, Dtype::I8, 3)].map(|(a, b, byte)| {
        let tensor = |dtype, byte| (dtype, vec![2 * MIB], vec![byte; 2 * MIB]);
        Model::from([("a".into(), tensor(a, byte)), ("b".into(), tensor(b, byte + 1))])
    })
}

fn overwrite(path: &Path, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all(bytes).unwrap();
}

/// As `cp -p` does, from a file of the same age.
fn overwrite_and_restore_the_time(path: &Path, bytes: &[u8]) {
    let modified = path.metadata().unwrap().modified().unwrap();
    overwrite(path, bytes);
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

fn rename_over(path: &Path, bytes: &[u8]) {
    let mut new = Replacement::new(path).unwrap();
    new.write(bytes).and_then(|()| new.commit()).unwrap();
}

fn open(path: &Path, is_direct: bool) -> Result<Checkpoint> {
    if is_direct { Checkpoint::open_direct(path) } else { Checkpoint::open(path) }
}

/// Loads a file that `change` is applied to, before the load or after its first piece.
fn load_with(change: impl Fn(&Path), is_direct: bool, is_during: bool) -> Result<Model> {
    let ((pool, stream), folder) = (setup(MIB), new_folder());
    let (device, path) = (device_pool(stream.context(), GIB), folder.path().join("weights"));
    fs::write(&path, file_with(&versions()[0])).unwrap();
    let (checkpoint, mut pending) = (open(&path, is_direct).unwrap(), Some(change));
    let mut apply = || pending.take().into_iter().for_each(|change| change(&path));
    if !is_during {
        apply();
    }
    let loaded = checkpoint.load(&pool, &device, &stream, |_| apply());
    let loaded = loaded.map(|tensors| back(&tensors, &stream));
    assert_eq!(device.stats().leased, 0);
    loaded
}

const WAYS: [(bool, bool); 4] = [(false, false), (false, true), (true, false), (true, true)];

tests!(
    #[needs(Driver)]
    fn a_file_that_is_overwritten_after_open_is_an_error() {
        let [old, new] = versions().map(|version| file_with(&version));
        assert_eq!(old.len(), new.len());
        for (is_direct, is_during) in WAYS {
            for write in [overwrite, overwrite_and_restore_the_time] {
                let loaded = load_with(|path| write(path, &new), is_direct, is_during);
                assert_says(&refused!(loaded, Error::Checkpoint { .. }), &["weights", "changed"]);
            }
        }
    }

    #[needs(Driver)]
    fn a_file_that_is_replaced_moved_or_removed_after_open_gives_the_version_that_was_opened() {
        let [old, new] = versions();
        let changes: [&dyn Fn(&Path); 4] = [
            &|path| rename_over(path, &file_with(&new)),
            &|path| fs::remove_file(path).unwrap(),
            &|path| fs::rename(path, path.with_extension("moved")).unwrap(),
            &|path| fs::hard_link(path, path.with_extension("linked")).unwrap(),
        ];
        for (is_direct, is_during) in WAYS {
            for change in changes {
                assert!(load_with(change, is_direct, is_during).unwrap() == old);
            }
        }
    }

    #[needs(Driver, Links)]
    fn a_file_that_is_replaced_during_open_is_never_a_mixture() {
        let ((pool, stream), folder, versions) = (setup(MIB), new_folder(), versions());
        let (device, at) = (device_pool(stream.context(), GIB), |name| folder.path().join(name));
        for (name, version) in ["first", "second"].into_iter().zip(&versions) {
            fs::write(at(name), file_with(version)).unwrap();
        }
        // A link is what is replaced, so the files keep their times and every load must succeed.
        let point_at = |name| {
            symlink(name, at("next")).unwrap();
            fs::rename(at("next"), at("latest")).unwrap();
        };
        point_at("first");
        let is_done = AtomicBool::new(false);
        let opened = thread::scope(|scope| {
            let names = ["second", "first"].into_iter().cycle();
            scope.spawn(|| names.take_while(|_| !is_done.load(SeqCst)).for_each(point_at));
            // Linux can fail to follow a link at the instant that it is replaced.
            let tries = (0..1000).filter_map(|turn| open(&at("latest"), turn % 4 > 0).ok());
            let opened = Vec::from_iter(tries.take(100));
            is_done.store(true, SeqCst);
            opened
        });
        assert_eq!(opened.len(), 100);
        for checkpoint in opened {
            let tensors = checkpoint.load(&pool, &device, &stream, |_| ()).unwrap();
            assert!(versions.contains(&back(&tensors, &stream)));
        }
    }

    #[needs(Driver, FileLimits)]
    fn more_shards_than_descriptors_load() {
        quiet_child("with_1024_descriptors", &[]);
    }

    #[needs(Child)]
    fn with_1024_descriptors() {
        #[cfg(unix)]
        // SAFETY: the call only changes a setting of this process.
        unsafe {
            let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
            assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
        }
        let (folder, mut model) = (new_folder(), Model::new());
        let names =
            Vec::from_iter((1..=1100).map(|n| format!("model-{n:05}-of-01100.safetensors")));
        for (name, seed) in names.iter().zip(0..) {
            fs::write(folder.path().join(name), file_with(&one_tensor(name, seed))).unwrap();
            model.extend(one_tensor(name, seed));
        }
        let index = index_of(names.iter().map(|name| (&**name, &**name)));
        fs::write(folder.path().join(INDEX), index).unwrap();

        // Several are open at once, as for several GPUs, and a relative path outlasts its meaning.
        std::env::set_current_dir(&folder).unwrap();
        let all = [false, true, false].map(|is_direct| open(Path::new("."), is_direct).unwrap());
        std::env::set_current_dir("..").unwrap();
        let _the_programs_own = Vec::from_iter((0..300).map(|_| File::open(&folder).unwrap()));
        all.iter().for_each(|checkpoint| assert!(load(checkpoint) == model));

        let ((pool, stream), last) = (setup(MIB), &names[1099]);
        rename_over(&folder.path().join(last), &file_with(&one_tensor(last, 0)));
        let loaded = all[0].load_slices(&pool, &stream, |_| ());
        assert_says(&refused!(loaded, Error::Checkpoint { .. }), &[last, "changed"]);
    }
);
