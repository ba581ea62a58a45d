//! Which files of a folder are the checkpoint.

use super::*;

/// Each entry is a file of tensors, or `index=shard,shard` for an index. Every file has a tensor of
/// its own, so a wrong choice would merge in silence.
fn folder_of(entries: &[&str]) -> tempfile::TempDir {
    let folder = new_folder();
    for entry in entries {
        let (name, bytes) = match entry.split_once('=') {
            Some((index, shards)) => (index, index_of(shards.split(',').map(|name| (name, name)))),
            None => (*entry, file_with(&one_tensor(entry, 0))),
        };
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

#[track_caller]
fn assert_chosen(folder: impl AsRef<Path>, expected: &[&str]) {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let files = checkpoint.files().map(|path| path.file_name().unwrap().to_str().unwrap());
    assert_eq!(Vec::from_iter(files), expected);
    assert_eq!(Vec::from_iter(checkpoint.tensors().map(|(name, ..)| name)), expected);
}

/// The single file, the index and two shards, in each way that transformers and diffusers name them.
fn spellings() -> Vec<[String; 4]> {
    let mut all = Vec::new();
    for base in ["model", "diffusion_pytorch_model"] {
        let mut add = |variant: &str, index: &str, [front, back]: [&str; 2]| {
            let shard = |number| format!("{base}{front}-0000{number}-of-00002{back}.safetensors");
            let (single, index) =
                (format!("{base}{variant}.safetensors"), format!("{base}{index}"));
            all.push([single, index, shard(1), shard(2)]);
        };
        add("", ".safetensors.index.json", ["", ""]);
        for variant in [".fp16", ".bf16", ".non_ema"] {
            add(variant, &format!(".safetensors.index{variant}.json"), [variant, ""]);
            add(variant, &format!(".safetensors.index{variant}.json"), ["", variant]);
            add(variant, &format!(".safetensors{variant}.index.json"), ["", variant]);
        }
    }
    all
}

const SINGLE: &str = "model.safetensors";
const FP16: &str = "model.fp16.safetensors";
const ADAPTER: &str = "adapter_model.safetensors";
const CONSOLIDATED: &str = "consolidated.safetensors";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

tests!(
    #[needs(Nothing)]
    fn a_single_file_beside_shards_of_its_name_is_an_error_that_names_both() {
        for [single, index, first, second] in &spellings() {
            let listed = &format!("{index}={first},{second}");
            assert_refused(folder_of(&[single, listed, first, second]), &[single, index]);
            assert_refused(folder_of(&[single, listed, second]), &[single, index]);
            assert_refused(folder_of(&[single, first, second]), &[single, first]);
            let with_more = format!("{index}={single},more.safetensors");
            assert_refused(folder_of(&[single, &with_more, "more.safetensors"]), &[single, index]);

            assert_chosen(folder_of(&[single, &format!("{index}={single}")]), &[single]);
            assert_chosen(folder_of(&[single, &format!("{index}=./{single}")]), &[single]);
            assert_chosen(folder_of(&[single, listed]), &[single]);
            let both = folder_of(&[single, listed, first, second]);
            assert_chosen(both.path().join(single), &[single]);
            assert_chosen(both.path().join(index), &[first, second]);
        }
        let bare = folder_of(&[SINGLE, "index.json=a.safetensors", "a.safetensors"]);
        assert_refused(&bare, &[SINGLE, "index.json"]);
        fs::write(bare.path().join("index.json"), "[\"something else\"]").unwrap();
        assert_chosen(bare, &[SINGLE]);
    }

    #[needs(Nothing)]
    fn a_missing_shard_is_named_in_every_spelling() {
        for [_, index, first, second] in &spellings() {
            let listed = &format!("{index}={first},{second}");
            assert_chosen(folder_of(&[listed, first, second, ADAPTER]), &[first, second]);
            assert_chosen(folder_of(&[first, second, CONSOLIDATED]), &[first, second]);
            assert_refused(folder_of(&[listed, first]), &[second, "missing"]);
            assert_refused(folder_of(&[listed, first, CONSOLIDATED]), &[second, "missing"]);
            assert_refused(folder_of(&[first]), &[second, "missing"]);
            assert_refused(folder_of(&[second]), &[first, "missing"]);
            assert_refused(folder_of(&[listed]), &[first, "missing"]);
        }
        let unpadded = Vec::from_iter((1..=12).map(|n| format!("part-{n}-of-12.safetensors")));
        let folder = folder_of(&Vec::from_iter(unpadded.iter().map(String::as_str)));
        assert_eq!(Checkpoint::open(&folder).unwrap().files().len(), 12);
        fs::remove_file(folder.path().join(&unpadded[2])).unwrap();
        assert_refused(folder, &[&unpadded[2], "missing"]);
        let from_zero = ["w-00-of-02.safetensors", "w-01-of-02.safetensors"];
        assert_chosen(folder_of(&from_zero), &from_zero);
    }

    #[needs(Nothing)]
    fn the_usual_name_is_preferred_to_all_that_lies_beside_it() {
        let indexed = "model.safetensors.index.fp16.json=model.fp16-1-of-1.safetensors";
        let others: [&[&str]; 5] = [
            &[CONSOLIDATED],
            &[ADAPTER],
            &[FP16, "model.bf16.safetensors"],
            &[indexed, "model.fp16-1-of-1.safetensors"],
            &["model-00001-of-00002.fp16.safetensors"],
        ];
        let listed = format!("{INDEX}={}", SHARDS.join(","));
        for others in others {
            for single in [SINGLE, "diffusion_pytorch_model.safetensors"] {
                assert_chosen(folder_of(&[&[single], others].concat()), &[single]);
            }
            assert_chosen(folder_of(&[&[&*listed], &SHARDS[..], others].concat()), &SHARDS);
        }
        let unknown = folder_of(&[SINGLE, "head.safetensors"]);
        assert_says(&logs(|| assert_chosen(&unknown, &[SINGLE])), &["WARN", "head.safetensors"]);
    }

    #[needs(Nothing)]
    fn a_folder_without_a_usual_name_is_all_its_files_but_other_checkpoints() {
        let parts = ["decoder.safetensors", "encoder.safetensors"];
        assert_chosen(folder_of(&parts), &parts);
        assert_chosen(folder_of(&[ADAPTER]), &[ADAPTER]);
        assert_chosen(folder_of(&[CONSOLIDATED, ADAPTER]), &[CONSOLIDATED]);
        assert_chosen(folder_of(&[FP16, CONSOLIDATED, ADAPTER]), &[FP16]);
        for index in ["index.json", "weights.safetensors.index.json"] {
            let listed = format!("{index}={}", parts[0]);
            assert_chosen(folder_of(&[&listed, parts[0], parts[1]]), &parts[..1]);
        }
    }

    #[needs(Nothing)]
    fn two_equal_claims_are_an_error_that_names_both() {
        let [new, old] = ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"];
        let (bf16, other) = ("model.bf16.safetensors", "model.safetensors.index.bf16.json");
        for (first, second) in [(new, old), (new, other)] {
            let entries = [&*format!("{first}=a"), "a", &format!("{second}=b"), "b"];
            assert_refused(folder_of(&entries), &[first, second]);
        }
        assert_chosen(folder_of(&[&format!("{new}=a"), &format!("{old}=a"), "a"]), &["a"]);
        assert_refused(folder_of(&[&format!("{new}=a"), "a", bf16]), &[new, bf16]);
        for names in [
            [SINGLE, "diffusion_pytorch_model.safetensors"],
            [FP16, "diffusion_pytorch_model.fp16.safetensors"],
        ] {
            assert_refused(folder_of(&names), &names);
        }
        let variants = folder_of(&[FP16]);
        fs::copy(variants.path().join(FP16), variants.path().join(bf16)).unwrap();
        assert_refused(variants, &[FP16, bf16]);
    }

    #[needs(Nothing)]
    fn an_index_with_none_of_its_shards_gives_way_only_to_the_model() {
        let listed = &format!("{INDEX}={}", SHARDS.join(","));
        for stand_in in [FP16, CONSOLIDATED, "model-00001-of-00001.safetensors"] {
            assert_chosen(folder_of(&[listed, stand_in]), &[stand_in]);
        }
        assert_chosen(folder_of(&[listed, "model.safetensors.index.fp16.json=a", "a"]), &["a"]);
        let others: [&[&str]; 3] =
            [&[ADAPTER], &["head.safetensors"], &["head.safetensors.index.json=a", "a"]];
        for others in others {
            assert_refused(folder_of(&[&[&**listed], others].concat()), &[SHARDS[0], "missing"]);
        }
    }

    #[needs(Nothing)]
    fn a_configuration_can_name_the_weights() {
        let folder = folder_of(&[SINGLE, CONSOLIDATED]);
        let configure = |text: &str| fs::write(folder.path().join("config.json"), text).unwrap();
        for silent in ["{\"limit\": Infinity}", "{\"transformers_weights\": null}"] {
            configure(silent);
            assert_chosen(&folder, &[SINGLE]);
        }
        configure("{\"transformers_weights\": \"consolidated.safetensors\"}");
        assert_chosen(&folder, &[CONSOLIDATED]);
        configure("{\"transformers_weights\": \"gone.safetensors\"}");
        assert_refused(&folder, &["gone.safetensors"]);
        configure("{\"transformers_weights\": \"../model.safetensors\"}");
        assert_refused(&folder, &["config.json", "outside"]);
    }

    #[needs(Links)]
    fn a_link_to_a_blob_that_was_never_downloaded_is_a_missing_file() {
        let listed = format!("{INDEX}={}", SHARDS.join(","));
        for (entries, link) in [([&*listed, SHARDS[0]], SHARDS[1]), ([FP16, ADAPTER], SINGLE)] {
            let folder = folder_of(&entries);
            symlink("../blobs/none", folder.path().join(link)).unwrap();
            assert_refused(folder, &[link]);
        }
    }
);
