//! From the path that a user gives to the files of a checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use super::{cannot_load, malformed};
use crate::Result;

const USUAL_INDEX: &str = "model.safetensors.index.json";

pub(super) struct Shards {
    pub(super) paths: Vec<PathBuf>,
    /// If there is an index, the position in `paths` that it gives for each tensor.
    pub(super) homes: BTreeMap<String, usize>,
}

pub(super) fn shards(path: &Path) -> Result<Shards> {
    let is_index = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let failed = |cause| cannot_load(path, cause);
    if path.is_dir() {
        let names = visible_names(path).map_err(failed)?;
        match index_among(&names).map_err(failed)? {
            Some(index) => shards(&path.join(index)),
            None => without_index(path, &names).map_err(failed),
        }
    } else if is_index {
        from_index(path).map_err(failed)
    } else {
        Ok(Shards { paths: vec![path.into()], homes: BTreeMap::new() })
    }
}

/// Hidden files are left out, such as the `._model.safetensors` that macOS adds to a copy.
fn visible_names(folder: &Path) -> io::Result<BTreeSet<String>> {
    let names =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names
        .filter(|name: &io::Result<String>| !name.as_ref().is_ok_and(|name| name.starts_with('.')))
        .collect()
}

fn index_among(names: &BTreeSet<String>) -> io::Result<Option<&str>> {
    let is_index = |name: &&str| name.ends_with(".safetensors.index.json") || *name == "index.json";
    match Vec::from_iter(names.iter().map(String::as_str).filter(is_index))[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        _ if names.contains(USUAL_INDEX) => Ok(Some(USUAL_INDEX)),
        ref several => Err(malformed(format!("it has the indexes {several:?}; name one of them"))),
    }
}

fn without_index(folder: &Path, names: &BTreeSet<String>) -> io::Result<Shards> {
    let stems =
        BTreeSet::from_iter(names.iter().filter_map(|name| name.strip_suffix(".safetensors")));
    if stems.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the folder has no .safetensors file"));
    }
    if let Some(missing) = stems.iter().find_map(|stem| missing_sibling(stem, &stems)) {
        return Err(missing_shard(&format!("{missing}.safetensors")));
    }
    let paths = stems.iter().map(|stem| folder.join(format!("{stem}.safetensors"))).collect();
    Ok(Shards { paths, homes: BTreeMap::new() })
}

/// For a name such as `model-00002-of-00003`, the first of its series that is not there.
fn missing_sibling(stem: &str, stems: &BTreeSet<&str>) -> Option<String> {
    let (front, count) = stem.rsplit_once("-of-")?;
    let (series, number) = front.rsplit_once('-')?;
    let width = number.parse::<u32>().ok().map(|_| number.len())?;
    let name = |number: u32| format!("{series}-{number:0width$}-of-{count}");
    // Some series count from zero, and some of those end at the count itself.
    let count: u32 = count.parse().ok()?;
    let last = if stems.contains(&*name(0)) { count.saturating_sub(1) } else { count };
    (1..=last).map(name).find(|name| !stems.contains(&**name))
}

fn from_index(path: &Path) -> io::Result<Shards> {
    let not_an_index = |problem: &dyn std::fmt::Display| {
        malformed(format!(
            "it is not an index of shards, which is JSON in UTF-8 with a `weight_map`: {problem}"
        ))
    };
    let bytes = fs::read(path)?;
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    let mut index: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(text).map_err(|error| not_an_index(&error))?;
    let map = index.remove("weight_map").ok_or_else(|| not_an_index(&"it has none"))?;
    let map: BTreeMap<String, String> =
        serde_json::from_value(map).map_err(|error| not_an_index(&error))?;

    let names = Vec::from_iter(BTreeSet::from_iter(map.values().cloned()));
    let locate = |name: &String| {
        // Only the text is judged, since Hugging Face's cache links every file to another folder.
        if name.starts_with(['/', '\\'])
            || name.contains(':')
            || name.split(['/', '\\']).any(|part| part == "..")
        {
            return Err(malformed(format!("the shard {name:?} is outside the index's folder")));
        }
        let shard = path.with_file_name(name);
        if shard.try_exists()? { Ok(shard) } else { Err(missing_shard(name)) }
    };
    let paths = names.iter().map(locate).collect::<io::Result<_>>()?;
    let home =
        |(tensor, shard): (String, String)| (tensor, names.partition_point(|name| *name < shard));
    Ok(Shards { paths, homes: map.into_iter().map(home).collect() })
}

fn missing_shard(name: &str) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("the shard {name:?} is missing; download it"))
}
