//! From the path that a user gives to the files of a checkpoint.
//!
//! In a folder the choice is that of transformers and diffusers. They look for fixed names and ignore
//! the rest, so they can load what an earlier save left behind. Here that is an error.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    cannot_load,
    index::{self, Files, Index},
    json, malformed, missing_shard,
    names::{self, BARE_INDEX, Family, base},
};
use crate::base::error::{Error, Result};

/// The families that transformers and diffusers load when they are asked for no variant.
const USUAL: [&str; 2] = ["model", "diffusion_pytorch_model"];

pub(super) fn files(path: &Path) -> Result<Files> {
    if !path.is_dir() {
        return file_or_index(path);
    }
    let config = path.join("config.json");
    if let Some(named) = named_by(&config).map_err(|cause| cannot_load(&config, cause))? {
        return file_or_index(&named);
    }
    let families = names::families(path).map_err(|cause| cannot_load(path, cause))?;
    let mut folder = Folder { path, families: &families, passed_over: None };
    if let Some(files) = folder.usual()? {
        return Ok(files);
    }
    folder.other_index()?.map_or_else(|| folder.without_index(), Ok)
}

fn file_or_index(path: &Path) -> Result<Files> {
    match path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        true => Index::read(path)?.whole(),
        false => Ok(Files::without_index(vec![path.into()])),
    }
}

/// The file that a model's configuration tells transformers to load, if it names one.
fn named_by(config: &Path) -> io::Result<Option<PathBuf>> {
    #[derive(Deserialize)]
    struct Config {
        transformers_weights: Option<String>,
    }
    // Few configurations have the key, and the rest need not be readable or valid JSON. Python
    // writes `Infinity`, for one.
    let text = json::read(config).unwrap_or_default();
    if !str::from_utf8(&text).is_ok_and(|text| text.contains("\"transformers_weights\"")) {
        return Ok(None);
    }
    let Config { transformers_weights } = json::object(&text).map_err(|error| {
        malformed(format_args!("its `transformers_weights` cannot be read: {error}"))
    })?;
    transformers_weights.map(|name| index::beside(config, &name)).transpose()
}

/// The order of preference among families that are known to be separate checkpoints. `consolidated`
/// is the same model in Mistral's layout, and an adapter is not the model at all.
fn rank(family: &str) -> Option<usize> {
    match base(family) {
        base if USUAL.contains(&base) => Some(0),
        "consolidated" => Some(1),
        "adapter_model" => Some(2),
        _ => None,
    }
}

struct Folder<'a> {
    path: &'a Path,
    families: &'a BTreeMap<String, Family>,
    /// The first index that was found to have none of its shards, and its family.
    passed_over: Option<(&'a str, Index)>,
}

/// The files of one family, and the name of the single file or the index that stands for them.
type Choice<'a> = (&'a str, Files);

impl<'a> Folder<'a> {
    /// What transformers or diffusers would load, if either would find anything.
    fn usual(&mut self) -> Result<Option<Files>> {
        let Some((name, files)) = self.one_of(|family, _| USUAL.contains(&family))? else {
            return Ok(None);
        };
        if files.homes.is_empty() {
            if let Ok(index) = Index::read(&self.path.join(BARE_INDEX))
                && index.has_shards()
                && index.files.paths != files.paths
            {
                return Err(self.stale(name, BARE_INDEX));
            }
            let unknown = self.families.iter().filter(|(family, _)| rank(family).is_none());
            let left_out = Vec::from_iter(unknown.flat_map(|(_, family)| family.files()));
            if !left_out.is_empty() {
                tracing::warn!(folder = ?self.path, ?left_out, "only {name} is loaded");
            }
        }
        Ok(Some(files))
    }

    /// What the folder's one index of any other name stands for.
    fn other_index(&mut self) -> Result<Option<Files>> {
        let is_other =
            |name: &str, family: &Family| !USUAL.contains(&name) && !family.indexes.is_empty();
        let Some((name, files)) = self.one_of(is_other)? else { return Ok(None) };
        if name != BARE_INDEX {
            self.check_stand_ins([name])?;
        }
        // Another variant of the model has as good a claim, though it has no index.
        let chosen = BTreeSet::from_iter(&files.paths);
        let variants = self
            .families
            .iter()
            .filter(|(variant, family)| rank(variant) == Some(0) && !family.indexes.contains(name));
        let mut rivals = variants.flat_map(|(_, family)| family.files());
        match rivals.find(|rival| !chosen.contains(&self.path.join(rival))) {
            Some(rival) => Err(self.ambiguous(name, rival)),
            None => Ok(Some(files)),
        }
    }

    /// All the files together, except those that are known to be another checkpoint.
    fn without_index(mut self) -> Result<Files> {
        let present = self.families.iter().filter(|(_, family)| family.files().next().is_some());
        let best = present.clone().filter_map(|(name, _)| rank(name)).min();
        let chosen = present.filter(|(name, _)| rank(name).is_none() || rank(name) == best);
        let names = BTreeSet::from_iter(chosen.clone().flat_map(|(_, family)| family.files()));

        for (_, family) in chosen.clone().filter(|(name, _)| rank(name).is_some()) {
            if let Some((single, shard)) = family.single.as_ref().zip(family.shards.first()) {
                return Err(self.stale(single, shard));
            }
        }
        let [first, second] = USUAL.map(|usual| {
            let (_, family) = chosen.clone().find(|(name, _)| base(name) == usual)?;
            family.files().next()
        });
        if let Some((first, second)) = first.zip(second) {
            return Err(self.ambiguous(first, second));
        }
        self.check_stand_ins(chosen.map(|(name, _)| &**name))?;
        if names.is_empty() {
            let cause =
                io::Error::new(io::ErrorKind::NotFound, "the folder has no .safetensors file");
            return Err(cannot_load(self.path, cause));
        }
        match names::first_gap(names.iter().copied()) {
            Some(name) => Err(cannot_load(self.path, missing_shard(&name))),
            None => {
                Ok(Files::without_index(names.iter().map(|name| self.path.join(name)).collect()))
            }
        }
    }

    /// An index with none of its shards may be skipped only if these families are the same model in
    /// another form. Otherwise this fails, saying that the index's shards are missing.
    fn check_stand_ins<'b>(&mut self, families: impl IntoIterator<Item = &'b str>) -> Result<()> {
        let Some((absent, index)) = self.passed_over.take() else { return Ok(()) };
        let is_model = |name: &str| matches!(rank(name), Some(0 | 1)) || base(name) == base(absent);
        let mut families = families.into_iter().peekable();
        if families.peek().is_some() && families.all(is_model) {
            Ok(())
        } else {
            index.whole().map(drop)
        }
    }

    /// The files of whichever of the wanted families has any. It is an error if two have.
    fn one_of(&mut self, wanted: impl Fn(&str, &Family) -> bool) -> Result<Option<Choice<'a>>> {
        let mut found: Option<Choice<'a>> = None;
        for (name, family) in self.families.iter().filter(|(name, family)| wanted(name, family)) {
            match (&found, self.choose_within(name, family)?) {
                (Some((first, _)), Some((second, _))) => return Err(self.ambiguous(first, second)),
                (_, choice) => found = found.or(choice),
            }
        }
        Ok(found)
    }

    /// A family's single file, or else the shards of its index.
    fn choose_within(&mut self, name: &'a str, family: &'a Family) -> Result<Option<Choice<'a>>> {
        let mut indexed: Option<(&str, Index)> = None;
        for file in &family.indexes {
            let index = Index::read(&self.path.join(file))?;
            match &indexed {
                _ if !index.has_shards() => _ = self.passed_over.get_or_insert((name, index)),
                Some((other, first)) if first.files.paths != index.files.paths => {
                    return Err(self.stale(other, file));
                }
                _ => indexed = Some((file, index)),
            }
        }
        let Some(single) = &family.single else {
            return indexed.map(|(file, index)| Ok((file, index.whole()?))).transpose();
        };
        let paths = vec![self.path.join(single)];
        match (indexed, family.shards.first()) {
            (Some((file, index)), _) if index.files.paths != paths => Err(self.stale(single, file)),
            (None, Some(shard)) => Err(self.stale(single, shard)),
            _ => Ok(Some((single, Files::without_index(paths)))),
        }
    }

    fn stale(&self, first: &str, second: &str) -> Error {
        let problem = format_args!(
            "it has both {first:?} and {second:?}, and either may be left from an older save; \
             remove the older files, or name the file or the index to load"
        );
        cannot_load(self.path, malformed(problem))
    }

    fn ambiguous(&self, first: &str, second: &str) -> Error {
        let problem = format_args!("it has both {first:?} and {second:?}; name one of them");
        cannot_load(self.path, malformed(problem))
    }
}
