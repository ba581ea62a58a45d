//! Loading and saving safetensors, against the reference library.

pub mod changes;
#[cfg(target_os = "linux")]
pub mod cold;
pub mod folders;
pub mod saves;
pub mod sizes;
#[cfg(target_os = "linux")]
pub mod syncs;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use pinpool::checkpoint::{Checkpoint, Dtype, Replacement, Tensor, save, snapshot};
use safetensors::{SafeTensors, tensor::TensorView};

use crate::support::*;

type Model = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn model() -> Model {
    let tensors = [
        ("halves", Dtype::F16, &[3][..]),
        ("scalar", Dtype::F32, &[]),
        ("matrix", Dtype::F32, &[700, 1001]),
        ("empty", Dtype::I64, &[0, 5]),
        ("nibbles", Dtype::F4, &[4, 3]),
        ("durée \"quoted\"\n", Dtype::BOOL, &[5]),
    ];
    let small = (0..40).map(|index| (format!("bias.{index}"), Dtype::BF16, vec![index * 50]));
    let all = tensors
        .into_iter()
        .map(|(name, dtype, shape)| (name.into(), dtype, shape.to_vec()))
        .chain(small);
    let filled =
        all.zip(0..).map(|((name, dtype, shape), seed): ((String, Dtype, Vec<usize>), _)| {
            let bytes = random(seed, shape.iter().product::<usize>() * dtype.bitsize() / 8);
            (name, (dtype, shape, bytes))
        });
    filled.collect()
}

fn format() -> HashMap<String, String> {
    HashMap::from([("format".into(), "pt".into())])
}

fn file_with<'a>(
    tensors: impl IntoIterator<Item = (&'a String, &'a (Dtype, Vec<usize>, Vec<u8>))>,
) -> Vec<u8> {
    let views = tensors.into_iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, Some(format())).unwrap()
}

fn one_tensor(name: &str, seed: u64) -> Model {
    Model::from([(name.into(), (Dtype::U8, vec![100], random(seed, 100)))])
}

/// The text of an index, from the name of each tensor and of its shard.
fn index_of<'a>(homes: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
    serde_json::json!({ "weight_map": BTreeMap::from_iter(homes) }).to_string().into()
}

/// Beside the test binary, since `/tmp` is often a file system without direct reads.
fn new_folder() -> tempfile::TempDir {
    tempfile::tempdir_in(std::env::current_exe().unwrap().with_file_name("")).unwrap()
}

/// A folder with three shards and their index.
fn sharded(model: &Model) -> tempfile::TempDir {
    let folder = new_folder();
    let mut map = BTreeMap::new();
    for shard in 0..3 {
        let (name, tensors) = (
            format!("model-0000{}-of-00003.safetensors", shard + 1),
            model.iter().skip(shard).step_by(3),
        );
        map.extend(tensors.clone().map(|(tensor, _)| (tensor, name.clone())));
        fs::write(folder.path().join(name), file_with(tensors)).unwrap();
    }
    let index = serde_json::json!({ "metadata": { "total_size": 1 }, "weight_map": map });
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    folder
}

const INDEX: &str = "model.safetensors.index.json";

fn back<D: DevicePtr<u8>>(
    tensors: &BTreeMap<String, Tensor<D>>,
    stream: &Arc<CudaStream>,
) -> Model {
    let copy = |(name, Tensor { dtype, shape, data }): (&String, &Tensor<D>)| {
        assert_eq!(data.device_ptr(stream).0 % 256, 0, "{name}");
        (
            name.clone(),
            (*dtype, shape.clone(), if data.is_empty() { vec![] } else { read(stream, data) }),
        )
    };
    tensors.iter().map(copy).collect()
}

fn load(checkpoint: &Checkpoint) -> Model {
    let (pool, stream) = setup(MIB);
    let (device, mut reports) = (device_pool(stream.context(), GIB), vec![0]);
    let tensors = checkpoint.load(&pool, &device, &stream, |bytes| reports.push(bytes)).unwrap();
    assert!(reports.is_sorted() && reports.last() == Some(&checkpoint.bytes()));
    back(&tensors, &stream)
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, words: &[&str]) {
    assert_says(&refused!(Checkpoint::open(path), Error::Checkpoint { .. }), words);
}

tests!(
    #[needs(Driver)]
    fn a_file_a_folder_and_an_index_give_the_same_owned_and_aligned_tensors() {
        let model = model();
        let (file, folder) = (file_of(&file_with(&model)), sharded(&model));
        let index = folder.path().join(INDEX);
        fs::write(folder.path().join("._model.safetensors"), "a resource fork").unwrap();
        for path in [file.path(), folder.path(), &index] {
            assert!(load(&Checkpoint::open(path).unwrap()) == model);
            assert!(load(&Checkpoint::open_direct(path).unwrap()) == model);
            assert_eq!(Checkpoint::open(path).unwrap().metadata(), Some(&format()));
        }
        fs::write(&index, format!("\u{FEFF}{}\r\n", fs::read_to_string(&index).unwrap())).unwrap();
        assert!(load(&Checkpoint::open(&index).unwrap()) == model);
        fs::remove_file(index).unwrap();
        assert!(load(&Checkpoint::open(&folder).unwrap()) == model);
    }

    #[needs(Driver, Links)]
    fn a_folder_of_links_loads_as_in_hugging_faces_cache() {
        let (blobs, snapshot) = (sharded(&model()), tempfile::tempdir().unwrap());
        for entry in fs::read_dir(&blobs).unwrap().map(Result::unwrap) {
            symlink(entry.path(), snapshot.path().join(entry.file_name())).unwrap();
        }
        assert!(load(&Checkpoint::open(&snapshot).unwrap()) == model());
    }

    #[needs(Driver)]
    fn tensors_and_rows_can_be_chosen() {
        let (mut model, folder) = (model(), sharded(&model()));
        let mut checkpoint = Checkpoint::open(&folder).unwrap();
        checkpoint.retain(|name| !name.starts_with("bias"));
        model.retain(|name, _| !name.starts_with("bias"));
        for (name, rows, bytes) in [
            ("matrix", 3..600, 12_012..2_402_400),
            ("matrix", 1..500, 4004..2_002_000),
            ("nibbles", 2..4, 3..6),
            ("halves", 1..1, 0..0),
        ] {
            checkpoint.keep_rows(name, rows.clone()).unwrap();
            let (_, shape, data) = model.get_mut(name).unwrap();
            (shape[0], *data) = (rows.len(), data[bytes].to_vec());
        }
        for (name, rows, why) in [
            ("bias.1", 0..1, "no such"),
            ("scalar", 0..1, "[]"),
            ("matrix", 0..500, "[499, 1001]"),
            ("nibbles", 0..1, "whole bytes"),
        ] {
            assert_says(&checkpoint.keep_rows(name, rows).unwrap_err(), &[name, why]);
        }
        assert!(
            checkpoint
                .tensors()
                .eq(model.iter().map(|(name, (dtype, shape, _))| (&**name, *dtype, &**shape)))
        );
        assert!(load(&checkpoint) == model);
        checkpoint.retain(|name| name == "empty");
        assert_eq!(load(&checkpoint).len(), 1);
    }

    #[needs(Driver)]
    fn tensors_can_be_cudarcs_own_slices_of_their_type() {
        let ((pool, stream), model) = (setup(MIB), model());
        let checkpoint = Checkpoint::open(file_of(&file_with(&model))).unwrap();
        let mut tensors = checkpoint.load_slices(&pool, &stream, |_| ()).unwrap();
        assert!(back(&tensors, &stream) == model);
        let mut error = tensors.remove("matrix").unwrap().into_slice::<u16>().unwrap_err();
        let matrix: Tensor<CudaSlice<u8>> = error.take_buffer().unwrap();
        let address = matrix.data.device_ptr(&stream).0;
        let floats = matrix.into_slice::<f32>().unwrap();
        assert_eq!(floats.device_ptr(&stream).0, address);
        assert!(
            bytemuck::cast_slice::<_, u8>(&read(&another(&stream), &floats)) == model["matrix"].2
        );
        assert!(tensors.remove("empty").unwrap().into_slice::<i64>().unwrap().is_empty());
    }

    #[needs(Driver)]
    fn a_failed_load_gives_everything_back() {
        let ((pool, stream), file) = (setup(MIB), file_of(&file_with(&model())));
        let checkpoint = Checkpoint::open(&file).unwrap();
        let (small, large) =
            (device_pool(stream.context(), 2752 * KIB), device_pool(stream.context(), GIB));
        refused!(checkpoint.load(&pool, &small, &stream, |_| ()), Error::Exhausted { .. });
        file.as_file().set_len(1 << 20).unwrap();
        let error = refused!(checkpoint.load(&pool, &large, &stream, |_| ()), Error::File { .. });
        assert_says(&error, &[file.path().to_str().unwrap(), "ends there"]);
        assert_eq!([small.stats().leased, large.stats().leased, pool.stats().leased], [0; 3]);
    }

    #[needs(Driver)]
    fn a_saved_file_is_what_the_reference_library_writes() {
        let ((pool, stream), model, folder) = (setup(MIB), model(), sharded(&model()));
        let (checkpoint, path) = (Checkpoint::open(&folder).unwrap(), folder.path().join("all"));
        let mut tensors =
            checkpoint.load(&pool, &device_pool(stream.context(), GIB), &stream, |_| ()).unwrap();
        let permissions = || path.metadata().unwrap().permissions();
        save(&path, &tensors, checkpoint.metadata(), &pool, &stream).unwrap();
        assert!(fs::read(&path).unwrap() == file_with(&model));
        assert_eq!(permissions(), folder.path().join(INDEX).metadata().unwrap().permissions());

        let refuse = |path: &Path, names: &[&str], tensor: &Tensor, words: &[&str]| {
            let named = names.iter().map(|name| (name, tensor));
            assert_says(&save(path, named, None, &pool, &stream).unwrap_err(), words);
        };
        refuse(&path, &["a", "a"], &tensors["halves"], &["\"a\" is taken"]);
        refuse(&path, &["__metadata__"], &tensors["halves"], &["is taken"]);
        refuse(folder.path(), &["a"], &tensors["halves"], &["not a regular file"]);
        refuse(
            &path.with_file_name("no/such"),
            &["a"],
            &tensors["halves"],
            &["cannot save", "no/such"],
        );
        tensors.get_mut("halves").unwrap().shape = vec![4];
        refuse(&path, &["a"], &tensors["halves"], &["6 bytes", "[4] of F16"]);
        assert!(fs::read(&path).unwrap() == file_with(&model));

        tensors.clear();
        save(&path, &tensors, Some(&HashMap::new()), &pool, &stream).unwrap();
        assert!(SafeTensors::deserialize(&fs::read(&path).unwrap()).unwrap().is_empty());
    }

    #[needs(Driver)]
    fn a_snapshot_has_the_tensors_as_they_were_and_another_thread_writes_it() {
        let ((pool, stream), model, folder) = (setup(16 * MIB), model(), sharded(&model()));
        let (checkpoint, path) = (Checkpoint::open(&folder).unwrap(), folder.path().join("all"));
        let mut tensors = checkpoint.load_slices(&pool, &stream, |_| ()).unwrap();
        let (other, gate) = (another(&stream), Gate::shut(&stream));
        let flight = snapshot(&tensors, checkpoint.metadata(), &pool, &stream).unwrap();
        assert!(!flight.is_done().unwrap());
        let matrix = &mut tensors.get_mut("matrix").unwrap().data;
        filled(&pool, 7, MIB).upload(matrix, &other).unwrap();
        gate.holds_back(|| {
            let mut file = Replacement::new(&path).unwrap();
            file.write(&flight.wait().unwrap()).unwrap();
            assert!(!path.exists());
            file.commit().unwrap();
        });
        Replacement::new(&path).unwrap().write(b"never committed").unwrap();
        assert!(fs::read(&path).unwrap() == file_with(&model));
        let small = setup(MIB).0;
        assert!(matches!(snapshot(&tensors, None, &small, &stream), Err(Error::TooLarge { .. })));
    }

    #[needs(Nothing)]
    fn a_load_on_the_host_has_every_byte_and_stops_at_the_callers_error() {
        pinpool::assume_cores(16);
        let mut model = model();
        model.insert("long".into(), (Dtype::U8, vec![9 * MIB + 1], random(99, 9 * MIB + 1)));
        let folder = sharded(&model);
        let (checkpoint, mut done) = (Checkpoint::open(&folder).unwrap(), 0);
        let allocate = |_: &str, len| Ok(vec![0; len]);
        let progress = |bytes| {
            done = bytes;
            Ok(())
        };
        let loaded = checkpoint.load_on_host(allocate, progress).unwrap().into_iter();
        assert!(
            Model::from_iter(loaded.map(|(name, t)| (name, (t.dtype, t.shape, t.data)))) == model
        );
        assert_eq!(done, checkpoint.bytes());

        assert_says(
            &checkpoint.load_on_host(allocate, |_| Err("stop".into())).unwrap_err(),
            &["stop"],
        );
        let short = checkpoint.load_on_host(|_, len| Ok(vec![0; len / 2]), |_| Ok(()));
        assert_says(&short.unwrap_err(), &["buffer"]);
        let direct = Checkpoint::open_direct(&folder).unwrap().load_on_host(allocate, |_| Ok(()));
        assert_says(&refused!(direct, Error::Invalid { .. }), &["direct reads"]);
    }

    #[needs(Driver)]
    fn a_load_to_the_gpu_stops_at_the_callers_error_and_gives_its_leases_back() {
        let ((pool, stream), folder, mut reports) = (setup(MIB), sharded(&model()), 0);
        let allocate = |_: &str, len: usize| Ok(stream.alloc_zeros::<u8>(len.max(1))?);
        let stop = |_| {
            reports += 1;
            Err("stop".into())
        };
        let loaded = Checkpoint::open(&folder).unwrap().load_into(allocate, &pool, &stream, stop);
        assert_says(&refused!(loaded, Error::Work { .. }), &["stop"]);
        assert_eq!((reports, pool.stats().leased), (1, 0));
    }

    #[needs(Nothing)]
    fn a_header_is_refused_if_its_lengths_overflow() {
        let (names, len) = (Vec::from_iter((0..17).map(|n| n.to_string())), usize::MAX / 16);
        let long = || Tensor { dtype: Dtype::U8, shape: vec![len], data: len };
        let header = pinpool::checkpoint::header(names.iter().map(|name| (&**name, long())), None);
        assert_says(&refused!(header, Error::Invalid { .. }), &["overflow"]);
    }

    #[needs(Nothing)]
    fn a_malformed_file_gets_a_message_that_names_the_cause() {
        let good = file_with(&model());
        let cases: [(&[u8], &[&str]); 8] = [
            (&good[..good.len() - 1], &["truncated", "promises"]),
            (&good[..100], &["truncated", "header alone"]),
            (&[], &["truncated", "only 0 bytes"]),
            (&[&good[..], &[0; 8]].concat(), &["too long", "8 bytes follow"]),
            (b"version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]),
            (b"PK\x03\x04\0\0\x08\x08", &["zip"]),
            (b"# Just some text\n", &["not a safetensors file"]),
            (b"\x02\0\0\0\0\0\0\0[]", &["its header"]),
        ];
        cases.into_iter().for_each(|(bytes, words)| assert_refused(file_of(bytes), words));
        assert_refused("no-such.safetensors", &["no-such.safetensors"]);
    }

    #[needs(Nothing)]
    fn a_missing_or_misplaced_shard_is_named() {
        let folder = sharded(&model());
        let at = |name: &str| folder.path().join(name);
        let (index, first) = (at("other.json"), "model-00001-of-00003.safetensors");
        let with_index = |text: &str, words: &[&str]| {
            fs::write(&index, text).unwrap();
            assert_refused(&index, words);
        };
        let map = |shard: &str| serde_json::json!({ "weight_map": { "w": shard } }).to_string();
        let absolute = at(first).display().to_string();
        for name in ["../x.safetensors", "a/../../x", "..\\x", "C:\\x", &absolute] {
            with_index(&map(name), &["outside the index's folder"]);
        }
        with_index(&map(first), &[first, "lacks the tensor \"w\""]);
        with_index("{}", &["weight_map"]);
        with_index("{\"weight_map\": {", &["not an index"]);

        fs::remove_file(at("model-00002-of-00003.safetensors")).unwrap();
        assert_refused(&folder, &["model-00002-of-00003.safetensors", "missing"]);
        fs::remove_file(at(INDEX)).unwrap();
        assert_refused(&folder, &["model-00002-of-00003.safetensors", "missing"]);
        fs::copy(at(first), at("model-00002-of-00003.safetensors")).unwrap();
        assert_refused(&folder, &[first, "00002-of", "too"]);
        assert_refused(tempfile::tempdir().unwrap(), &["no .safetensors file"]);
    }
);
