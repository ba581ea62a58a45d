//! Reading an index, which says which shard has each tensor.

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer};

use super::{cannot_load, json, malformed, missing_shard};
use crate::base::error::Result;

/// These two bound the memory that an index of very short names can take.
const MOST_TENSORS: usize = 2_000_000;
const MOST_SHARDS: usize = 100_000;
/// Linux opens no longer path.
const LONGEST_PATH: usize = 4096;

/// The files of a checkpoint.
pub(super) struct Files {
    pub(super) paths: Vec<PathBuf>,
    /// If there is an index, the position in `paths` that it gives for each tensor, in order of name.
    pub(super) homes: Vec<(Box<str>, usize)>,
}

impl Files {
    pub(super) fn without_index(paths: Vec<PathBuf>) -> Files {
        Files { paths, homes: Vec::new() }
    }

    pub(super) fn home_of(&self, tensor: &str) -> Option<usize> {
        let found = self.homes.binary_search_by(|(name, _)| (**name).cmp(tensor));
        found.ok().map(|at| self.homes[at].1)
    }
}

pub(super) struct Index {
    pub(super) path: PathBuf,
    pub(super) files: Files,
    /// The names of the shards that are not there.
    absent: Vec<String>,
}

impl Index {
    pub(super) fn read(path: &Path) -> Result<Index> {
        Index::parse(path).map_err(|cause| cannot_load(path, cause))
    }

    fn parse(path: &Path) -> io::Result<Index> {
        let Document { weight_map: WeightMap { shards, mut homes } } = json::object(&json::read(
            path,
        )?)
        .map_err(|error| {
            malformed(format_args!(
                "it is not an index of shards, which is JSON in UTF-8 with a `weight_map`: {error}"
            ))
        })?;
        if homes.is_empty() {
            return Err(malformed("its `weight_map` is empty, so it names no tensors"));
        }
        let mut shards = Vec::from_iter(shards);
        shards.sort_unstable();
        let (mut paths, mut absent, mut positions) = (vec![], vec![], vec![0; shards.len()]);
        for (name, number) in shards {
            let shard = beside(path, &name)?;
            if !shard.try_exists()? {
                absent.push(name);
            }
            positions[number] = paths.len();
            paths.push(shard);
        }
        homes.iter_mut().for_each(|(_, home)| *home = positions[*home]);
        json::sort_and_keep_later(&mut homes);
        Ok(Index { path: path.into(), files: Files { paths, homes }, absent })
    }

    /// Whether any of its shards is there. Downloads and saves often leave an index with none.
    pub(super) fn has_shards(&self) -> bool {
        self.absent.len() < self.files.paths.len()
    }

    /// Its files, or an error that names the first one that is missing.
    pub(super) fn whole(self) -> Result<Files> {
        match self.absent.first() {
            Some(name) => Err(cannot_load(&self.path, missing_shard(name))),
            None => Ok(self.files),
        }
    }
}

/// The path of a file that the one at `path` names.
pub(super) fn beside(path: &Path, name: &str) -> io::Result<PathBuf> {
    // Only the text is judged, since Hugging Face's cache links every file to another folder.
    if name.starts_with(['/', '\\'])
        || name.contains(':')
        || name.split(['/', '\\']).any(|part| part == "..")
    {
        return Err(malformed(format_args!("the shard {name:?} is outside the index's folder")));
    }
    Ok(path.with_file_name(name))
}

#[derive(Deserialize)]
struct Document {
    weight_map: WeightMap,
}

#[derive(Default)]
struct WeightMap {
    /// Each shard's name, and a number that `homes` knows it by.
    shards: HashMap<String, usize>,
    homes: Vec<(Box<str>, usize)>,
}

impl<'de> Deserialize<'de> for WeightMap {
    fn deserialize<D: Deserializer<'de>>(object: D) -> Result<WeightMap, D::Error> {
        let mut map = WeightMap::default();
        json::for_each_pair(object, |tensor, shard| {
            if shard.is_empty() || shard.len() > LONGEST_PATH {
                return Err(format!("a shard's name has {} bytes", shard.len()));
            }
            let next = map.shards.len();
            map.homes.push((tensor.into(), *map.shards.entry(shard).or_insert(next)));
            match map.homes.len() > MOST_TENSORS || map.shards.len() > MOST_SHARDS {
                true => Err(format!("the limit is {MOST_TENSORS} tensors in {MOST_SHARDS} shards")),
                false => Ok(()),
            }
        })?;
        Ok(map)
    }
}
