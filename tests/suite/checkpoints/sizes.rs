//! Indexes and headers that are very large, endless or empty.

use std::fmt::Write;

use super::*;

/// `count` items with commas between them.
fn list(count: usize, item: impl Fn(&mut String, usize) -> std::fmt::Result) -> String {
    let mut text = String::new();
    (0..count).try_for_each(|n| item(&mut text, n).and_then(|()| text.write_char(','))).unwrap();
    text.pop();
    text
}

fn with_header(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[track_caller]
fn assert_refused_in_256_mib(name: &str, bytes: impl AsRef<[u8]>, words: &str) {
    let folder = new_folder();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    let path = path.to_str().unwrap();
    quiet_child("open_in_256_mib", &[("SUITE_DRIVER", "none"), ("FILE", path), ("WORDS", words)]);
}

tests!(
    #[needs(AddressLimit)]
    fn a_large_file_that_is_no_index_is_refused_in_little_memory() {
        let refuse = |text: String, words| assert_refused_in_256_mib("big.json", text, words);
        let records = "{\"a\":[0]},".repeat(4_700_000) + "0";
        refuse(format!("[{records}]"), "not an index");
        refuse(format!("{{\"images\":[{records}]}}"), "missing field `weight_map`");
        refuse(format!("{{\"weight_map\":{{\"w\":[{records}]}}}}"), "expected a string");
        refuse(format!("{{\"weight_map\":\"{}\"}}", "x".repeat(47_000_000)), "an object");
        refuse(format!("{{\"deep\":{}", "[".repeat(47_000_000)), "not an index");
        let tensors = list(3_000_000, |text, n| write!(text, "\"{n}\":\"x\""));
        refuse(format!("{{\"weight_map\":{{{tensors}}}}}"), "2000000 tensors");
        let shards = list(200_000, |text, n| write!(text, "\"{n}\":\"{n}\""));
        refuse(format!("{{\"weight_map\":{{{shards}}}}}"), "100000 shards");
    }

    #[needs(AddressLimit)]
    fn a_large_header_that_is_not_one_is_refused_in_little_memory() {
        let refuse =
            |text: String, words| assert_refused_in_256_mib("big", with_header(&text), words);
        let zeros = "0,".repeat(23_500_000) + "0";
        refuse(format!("{{\"w\":{{\"other\":[{zeros}]}}}}"), "missing field");
        refuse(format!("{{\"w\":{{\"shape\":[{zeros}]}}}}"), "256 axes");
        refuse(format!("{{\"w\":\"{zeros}\"}}"), "its header");
        refuse(format!("{{\"w\":{{\"deep\":{}", "[".repeat(47_000_000)), "its header");
        let entries = list(3_000_000, |text, n| write!(text, "\"{n}\":\"x\""));
        refuse(format!("{{\"__metadata__\":{{{entries}}}}}"), "1000000 entries");
    }

    #[needs(Child)]
    fn open_in_256_mib() {
        #[cfg(target_os = "linux")]
        {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
            let kib: u64 = size.trim_end_matches("kB").trim().parse().unwrap();
            let most = (kib << 10) + (256 << 20);
            let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
            // SAFETY: the call only changes a setting of this process.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        }
        let [path, words] = ["FILE", "WORDS"].map(|name| std::env::var(name).unwrap());
        let error = refused!(Checkpoint::open(&path), Error::Checkpoint { .. });
        assert!(error.to_string().len() < 4000);
        assert_says(&error, &[&path, &words]);
    }

    #[needs(Nothing)]
    fn a_file_over_the_limit_is_refused_by_its_length() {
        let folder = new_folder();
        fs::File::create(folder.path().join(INDEX)).unwrap().set_len(120_000_001).unwrap();
        assert_refused(folder, &[INDEX, "120000001 bytes", "120000000"]);
        let header = [&100_000_001_u64.to_le_bytes()[..], b"{"].concat();
        assert_refused(file_of(&header), &["limit of 100000000"]);
    }

    #[needs(Nothing)]
    fn three_hundred_thousand_tensors_open() {
        const COUNT: usize = 300_000;
        let name = |n| format!("model.layers.{}.mlp.experts.{}.down_proj.weight", n / 999, n % 999);
        let tensors = list(COUNT, |text, n| {
            let (name, end) = (name(n), n + 1);
            write!(text, r#""{name}":{{"dtype":"U8","shape":[1],"data_offsets":[{n},{end}]}}"#)
        });
        let (folder, shard) = (new_folder(), "model-00001-of-00001.safetensors");
        let bytes = [with_header(&format!("{{{tensors}}}")), vec![0; COUNT]].concat();
        fs::write(folder.path().join(shard), bytes).unwrap();
        let homes = list(COUNT, |text, n| write!(text, "\n    \"{}\": \"{shard}\"", name(n)));
        fs::write(folder.path().join(INDEX), format!("{{\"weight_map\": {{{homes}}}}}")).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        assert_eq!((checkpoint.tensors().len(), checkpoint.bytes()), (COUNT, COUNT));
    }

    #[needs(Nothing)]
    fn an_index_of_no_tensors_is_an_error() {
        let folder = sharded(&model());
        let index = folder.path().join(INDEX);
        for text in ["{\"weight_map\": {}}", "{\"weight_map\": null}", "[{\"w\": \"x\"}]", ""] {
            fs::write(&index, text).unwrap();
            assert_refused(&index, &[INDEX, "weight_map"]);
            assert_refused(&folder, &[INDEX, "weight_map"]);
        }
    }

    #[needs(Nothing)]
    fn a_header_is_judged_as_the_reference_library_judges_it() {
        let tensor = |name: &str, dtype: &str, shape: &str, start: u64, end: u64| {
            format!(
                r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{start},{end}]}}"#
            )
        };
        let first = tensor("a", "U8", "4", 0, 4);
        let seconds = [
            (tensor("b", "F32", "", 4, 8), true),
            (tensor("b", "F32", "1", 4, 8) + "," + &tensor("c", "F32", "0", 4, 4), true),
            (tensor("b", "F4", "8", 4, 8) + ",\"__metadata__\":null", true),
            (tensor("a", "U8", "8", 0, 8), true),
            (tensor("b", "U8", "3", 5, 8), false),
            (tensor("b", "U8", "5", 3, 8), false),
            (tensor("b", "F32", "2", 4, 8), false),
            (tensor("b", "F4", "9", 4, 8), false),
            (tensor("b", "U8", "4", 4, 0), false),
            (tensor("b", "U8", "4611686018427387905,4", 4, 8), false),
            (tensor("b", "F33", "1", 4, 8), false),
            (tensor("b", "F32", "1", 4, 8) + ",\"__metadata__\":{\"n\":1}", false),
        ];
        for (second, is_valid) in seconds {
            let bytes = [with_header(&format!("{{{first},{second}}}  ")), vec![0; 8]].concat();
            assert_eq!(SafeTensors::deserialize(&bytes).is_ok(), is_valid, "{second}");
            assert_eq!(Checkpoint::open(file_of(&bytes)).is_ok(), is_valid, "{second}");
        }
    }

    #[needs(SpecialFiles)]
    fn a_pipe_or_a_device_is_refused_wherever_it_stands() {
        #[cfg(target_os = "linux")]
        for is_pipe in [true, false] {
            let replace = |path: &Path| {
                _ = fs::remove_file(path);
                match is_pipe {
                    true => rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into()).unwrap(),
                    false => symlink("/dev/zero", path).unwrap(),
                }
            };
            for name in [INDEX, "model-00002-of-00003.safetensors", "model.safetensors"] {
                let folder =
                    if name == "model.safetensors" { new_folder() } else { sharded(&model()) };
                replace(&folder.path().join(name));
                replace(&folder.path().join("config.json"));
                for path in [folder.path(), &folder.path().join(name)] {
                    assert_refused(path, &[name, "not a regular file"]);
                    refused!(Checkpoint::open_direct(path), Error::Checkpoint { .. });
                }
            }
        }
    }
);
