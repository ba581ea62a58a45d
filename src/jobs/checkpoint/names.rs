//! What the names of the files in a folder say about them.
//!
//! A family is all the ways to store one set of weights. Its name is that of its single file without
//! the ending, such as `model` or `model.fp16`: a base, and perhaps a variant.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::Path,
};

/// An index whose name does not say which family it belongs to. It is listed as one of its own.
pub(super) const BARE_INDEX: &str = "index.json";

#[derive(Default)]
pub(super) struct Family {
    /// Such as `model.fp16.safetensors`.
    pub(super) single: Option<String>,
    /// Such as `model.fp16-00001-of-00002.safetensors` or `model-00001-of-00002.fp16.safetensors`.
    pub(super) shards: BTreeSet<String>,
    /// Such as `model.safetensors.index.fp16.json` or `model.safetensors.fp16.index.json`.
    pub(super) indexes: BTreeSet<String>,
}

impl Family {
    /// The files that hold tensors.
    pub(super) fn files(&self) -> impl Iterator<Item = &String> {
        self.single.iter().chain(&self.shards)
    }
}

/// A family's name without its variant.
pub(super) fn base(family: &str) -> &str {
    family.split_once('.').map_or(family, |(base, _)| base)
}

/// Hidden files are left out, such as the `._model.safetensors` that macOS adds to a copy.
pub(super) fn families(folder: &Path) -> io::Result<BTreeMap<String, Family>> {
    let mut families = BTreeMap::<String, Family>::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') {
            continue;
        }
        if let Some(family) = family_of_index(&name) {
            families.entry(family).or_default().indexes.insert(name);
        } else if let Some(stem) = name.strip_suffix(".safetensors") {
            match Numbered::parse(stem) {
                Some(Numbered { front, back, .. }) => {
                    families.entry([front, back].concat()).or_default().shards.insert(name);
                }
                None => families.entry(stem.into()).or_default().single = Some(name.clone()),
            }
        }
    }
    Ok(families)
}

fn family_of_index(name: &str) -> Option<String> {
    if name == BARE_INDEX {
        return Some(name.into());
    }
    let (front, back) = name.strip_suffix(".json")?.rsplit_once(".safetensors.")?;
    if back == "index" {
        return Some(front.into());
    }
    let variant = back.strip_prefix("index.").or_else(|| back.strip_suffix(".index"))?;
    Some(format!("{front}.{variant}"))
}

/// The parts of `{front}-{number}-of-{count}{back}`.
struct Numbered<'a> {
    front: &'a str,
    number: u32,
    width: usize,
    count: &'a str,
    back: &'a str,
}

impl Numbered<'_> {
    fn parse(name: &str) -> Option<Numbered<'_>> {
        let (before, after) = name.rsplit_once("-of-")?;
        let (front, digits) = before.rsplit_once('-')?;
        let back = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = &after[..after.len() - back.len()];
        count.parse::<u32>().ok()?;
        Some(Numbered { front, number: digits.parse().ok()?, width: digits.len(), count, back })
    }
}

/// Among names such as `model-00002-of-00003.safetensors`, the first that a series lacks.
pub(super) fn first_gap<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let mut series = BTreeMap::<_, BTreeMap<u32, usize>>::new();
    for shard in names.into_iter().filter_map(|name| Numbered::parse(name)) {
        let Numbered { front, number, width, count, back } = shard;
        series.entry((front, count, back)).or_default().insert(number, width);
    }
    series.into_iter().find_map(|((front, count, back), widths)| {
        // Some series count from zero, and some of those end at the count itself.
        let last = count.parse::<u32>().ok()?.saturating_sub(widths.contains_key(&0).into());
        let number = (1..=last).find(|number| !widths.contains_key(number))?;
        let width = *widths.values().min()?;
        Some(format!("{front}-{number:0width$}-of-{count}{back}"))
    })
}
