//! Parsing JSON with no tree of values, which would take up to forty times the room of its text.

use std::{
    fmt,
    io::{self, Read},
    mem,
    path::Path,
};

use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, Visitor};

use super::{malformed, open_regular};

/// Room for an index of a million tensors, with names as long as the largest models have.
const LONGEST_FILE: u64 = 120_000_000;

/// The text of a JSON file, without a byte order mark.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = open_regular(path)?;
    let len = file.metadata()?.len();
    if len > LONGEST_FILE {
        return Err(malformed(format_args!(
            "it has {len} bytes, and the limit for an index or other JSON file is {LONGEST_FILE}"
        )));
    }
    let mut text = Vec::with_capacity(len as usize);
    file.take(len).read_to_end(&mut text)?;
    if text.starts_with("\u{FEFF}".as_bytes()) {
        text.drain(..3);
    }
    Ok(text)
}

/// Parses an object. Fields that `T` lacks are skipped without recursion, however deep they are.
pub(super) fn object<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    // A derived struct would take an array of its fields too.
    match text.trim_ascii_start().first() {
        Some(b'{') => serde_json::from_slice(text),
        _ => Err(de::Error::custom("it does not begin with `{`")),
    }
}

/// Passes each entry of an object of strings to `take`, which may refuse it with a reason.
pub(super) fn for_each_pair<'de, D: Deserializer<'de>>(
    object: D,
    take: impl FnMut(String, String) -> Result<(), String>,
) -> Result<(), D::Error> {
    object.deserialize_any(Pairs(take))
}

/// Sorts an object's entries by key. Of two with one key the later counts, as it does in Python.
pub(super) fn sort_and_keep_later<K: Ord, V>(entries: &mut Vec<(K, V)>) {
    entries.sort_by(|(first, _), (second, _)| first.cmp(second));
    entries.dedup_by(|later, kept| (later.0 == kept.0).then(|| mem::swap(later, kept)).is_some());
}

struct Pairs<F>(F);

impl<'de, F: FnMut(String, String) -> Result<(), String>> Visitor<'de> for Pairs<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0(key, value).map_err(de::Error::custom)?;
        }
        Ok(())
    }

    /// The usual error would quote all of the string.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<(), E> {
        Err(E::invalid_type(de::Unexpected::Other("string"), &self))
    }
}
